"""Traces a tensor's elements back through padding and copies, which must not count as channels of their own."""

import numpy as np

from icosa.ir import build
from icosa.ir.graph import CONST, Node
from icosa.ir.types import Array

_LOOK_BACK = 16  # how many ops are followed back


def _carried_operand(node: Node) -> Node | None:
    """The one operand whose elements this node moves, or changes one by one."""
    if node.rearranges:
        return node.inputs[0]
    variables = [x for x in node.inputs if x.op != CONST]
    if node.elementwise and len(variables) == 1 and variables[0].shape == node.shape:
        return variables[0]
    return None


def may_hold_copies(node: Node) -> bool:
    """Whether a recent op may have padded `node` or repeated its elements."""
    for _ in range(_LOOK_BACK):
        if node.op == "concat" or (node.rearranges and node.size > node.inputs[0].size):
            return True
        operand = _carried_operand(node)
        if operand is None:
            break
        node = operand
    return False


def element_origins(node: Node) -> Array:
    """A number for each element: the same for copies of one value, and -1 for padding."""
    first_numbers: dict[Node, int] = {}

    def trace(node: Node, depth: int) -> Array:
        if node.op == CONST:
            return np.full(node.shape, -1)
        if depth and node.op == "concat":
            return np.concatenate([trace(x, depth // 2) for x in node.inputs], node.attributes["axis"])
        if depth and (operand := _carried_operand(node)):
            numbers = trace(operand, depth - 1)
            return node.rearrange(numbers) if node.rearranges else numbers
        first_number = first_numbers.setdefault(node, len(first_numbers) << 32)
        return first_number + build.positions(node)

    return trace(node, _LOOK_BACK)
