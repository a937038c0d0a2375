"""What has no integer form, found without lowering, so that `lint` is quick. The lowering shares these rules."""

from collections.abc import Iterator, Sequence
from typing import Any

from icosa.ir.errors import IRError
from icosa.ir.graph import CONST, INPUT, Node, Program, constant, make, placeholder, prove
from icosa.ir.ops import magnitude
from icosa.ir.types import F32, LIMIT, Bounds

TRUNCATION_LIMIT = 1 << 24  # a float that becomes an integer is kept within this


def input_range(program: Program, node: Node) -> Bounds:
    """An integer input that indexes tables must lie inside the smallest of them."""
    low, high = node.proven or (-LIMIT, LIMIT)
    pending = [node]
    for value in pending:
        for user in program.users[value]:
            if user.rearranges:
                pending.append(user)
            elif user.op in ("take", "take_along") and user.inputs[1] is value:
                low, high = max(low, 0), min(high, user.inputs[0].shape[user.attributes["axis"]] - 1)
    return low, high


def integer_constant(node: Node) -> Node:
    """A lone number beyond 30 bits is only ever a bound, such as the largest int64."""
    return constant(node.array.clip(-LIMIT, LIMIT), node.name) if node.size == 1 else node


def integer_op(op: str, operands: Sequence[Node], attributes: Any) -> Node:
    """The op on integers, if it provably fits 32 bits. A multiply becomes an exact product."""
    if op == "mul":
        a, b = sorted(operands, key=lambda operand: -magnitude(operand.bounds))
        bits = max(magnitude(b.bounds).bit_length(), 1)
        prove("shl", (a, constant(bits)), {})
        op, operands, attributes = "product", (a << bits, b), {"shift": bits}
    prove(op, operands, attributes)
    return make(op, *operands, **attributes)


def _ranged(program: Program, node: Node, integers: dict[Node, Node]) -> Node:
    """An integer node, or a placeholder for it, with the range that it will have when served."""
    if node.op == CONST and node.data is not None:
        return integer_constant(node)
    if node.inputs and node.op != "opaque" and all(x.dtype != F32 for x in node.inputs):
        if node.op not in ("take", "take_along"):
            return integer_op(node.op, [integers[x] for x in node.inputs], node.attributes)
        return placeholder("", node.type, integers[node.inputs[0]].bounds)
    if node.op == INPUT:
        return placeholder("", node.type, input_range(program, node))
    return placeholder(
        "", node.type, (-TRUNCATION_LIMIT, TRUNCATION_LIMIT) if node.op == "to_int" else node.proven or (0, 1)
    )


def obstacles(program: Program) -> Iterator[tuple[Node, str]]:
    integers: dict[Node, Node] = {}
    for node in program.nodes:
        if not node.size and node.op != "opaque":
            yield node, "it has no elements"
        elif node.op == "pow" and len({x for x in node.inputs if x.op != CONST or x.size > 1}) > 1:
            yield node, "it is a function of two tensors"
        if node.dtype != F32:
            try:
                integers[node] = _ranged(program, node, integers)
            except IRError as error:
                integers[node] = placeholder("", node.type, (0, 1))
                if node.size:
                    yield node, str(error)
