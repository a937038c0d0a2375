"""Folds every constant, and merges nodes that compute the same thing."""

from collections.abc import Hashable, Mapping

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program, fold
from icosa.ir.verify import SERVED

_MERGED_WEIGHTS = 4096  # larger ones are not compared, so that they need not be read


def _plain(node: Node) -> Node:
    """A move that keeps every element in order is a reshape, and a product with 1 is nothing."""
    moves_all = node.rearranges and node.op != "reshape" and node.size == node.inputs[0].size
    if moves_all and np.array_equal(node.rearrange(build.positions(node.inputs[0])), build.positions(node)):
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
        if node.data is not None and (node.size <= _MERGED_WEIGHTS or stage == SERVED):
            twin = known.setdefault((node.type, hash(node.array.tobytes())), node)
            return twin if twin is node or twin.array.tobytes() == node.array.tobytes() else node
        if not node.inputs or node.op == "opaque":
            return node
        return known.setdefault((node.op, node.inputs, *sorted(node.attributes.items())), node)

    return program.rewrite(stage, merged)
