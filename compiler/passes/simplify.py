"""Folds every constant, and merges nodes that compute the same thing."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program, fold, make
from icosa.ir.strided import Strided
from icosa.ir.text import INLINE_ELEMENTS
from icosa.ir.verify import SERVED

_DISTINCT = ("opaque", "loop", "carry")  # two of these differ, even with the same operands
_MERGED_WEIGHTS = 4096  # larger ones are not compared, so that they need not be read


def _keeps_order(move: Node) -> bool:
    if strided := move.strided:
        return strided.merged() == Strided.whole([move.size]).merged()
    return np.array_equal(move.rearrange(build.positions(move.inputs[0])), build.positions(move))


def _as_view(node: Node) -> Node:
    """A read at many constant indices that have strides, as a convolution's windows do, needs no table of them."""
    if node.op != "take" or not node.rearranges or node.inputs[1].size <= INLINE_ELEMENTS:
        return node
    if strided := Strided.of_indices(node.rearrange(build.positions(node.inputs[0]))):
        return build.reshape(make("view", node.inputs[0], **asdict(strided)), *node.shape)
    return node


def _plain(node: Node) -> Node:
    """A move that keeps every element in order is a reshape, and a product with 1 is nothing."""
    if node.rearranges and node.op != "reshape" and node.size == node.inputs[0].size and _keeps_order(node):
        return build.reshape(node.inputs[0], *node.shape)
    if node.op == "reduce_sum" and node.size == node.inputs[0].size:
        return node.inputs[0]
    if node.op == "mul":
        for x, factor in (node.inputs, node.inputs[::-1]):
            if x.type == node.type and factor.data is not None and (factor.array == 1).all():
                return x
    return node


def simplify(program: Program, stage: str) -> Program:
    known: dict[Hashable, Node] = {}

    def merged(node: Node, operands: list[Node], _: Mapping[Node, Node]) -> Node:
        if node.inputs:
            node = _plain(fold(node.on(operands)))
            node = _as_view(node) if stage == SERVED else node
        if node.data is not None and (node.size <= _MERGED_WEIGHTS or stage == SERVED):
            twin = known.setdefault((node.type, hash(node.array.tobytes())), node)
            return twin if twin is node or twin.array.tobytes() == node.array.tobytes() else node
        if not node.inputs or node.op in _DISTINCT:
            return node
        return known.setdefault((node.op, node.inputs, *sorted(node.attributes.items())), node)

    return program.rewrite(stage, merged)
