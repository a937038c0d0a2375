"""What has no integer form, found without lowering, so that `lint` is quick. The lowering shares these rules."""

from collections.abc import Iterator, Sequence
from typing import Any

from icosa.ir.errors import IRError
from icosa.ir.graph import CONST, INPUT, Node, Program, constant, current_location, make, placeholder, prove
from icosa.ir.ops import OPS, magnitude
from icosa.ir.ops.declaration import hull
from icosa.ir.types import F32, LIMIT, Bounds

TRUNCATION_LIMIT = 1 << 24  # a float that becomes an integer is kept within this
_ARITHMETIC = ("add", "sub", "mul", "and", "shl", "shr")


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
            elif user.op == "update" and user.inputs[2] is value:
                table, rows = (x.shape[user.attributes["axis"]] for x in user.inputs[:2])
                low, high = max(low, 0), min(high, table - rows)
    return low, high


class _Bound(Node):
    """A constant that was cut to 30 bits, so no arithmetic may use it."""


def integer_constant(node: Node) -> Node:
    """A lone number beyond 30 bits may only be a bound, such as the largest int64."""
    if node.size != 1 or magnitude(node.bounds) <= LIMIT:
        return node
    cut = constant(node.array.clip(-LIMIT, LIMIT))
    return _Bound(CONST, (), {}, cut.type, node.name, cut.data, cut.proven)


def _proved_op(op: str, operands: Sequence[Node], attributes: Any) -> Node:
    if op in _ARITHMETIC and any(isinstance(x, _Bound) for x in operands):
        raise IRError("it computes with a constant of over 30 bits")
    if op == "mul":
        a, b = sorted(operands, key=lambda operand: -magnitude(operand.bounds))
        bits = max(magnitude(b.bounds).bit_length(), 1)
        prove("shl", (a, constant(bits)), {})
        op, operands, attributes = "product", (a << bits, b), {"shift": bits}
    prove(op, operands, attributes)
    return make(op, *operands, **attributes)


def integer_op(op: str, operands: Sequence[Node], attributes: Any) -> Node:
    """The op on integers, if it provably fits 32 bits. A multiply becomes an exact product."""
    try:
        return _proved_op(op, operands, attributes)
    except IRError as error:
        raise IRError(f"{op} at {current_location()} cannot be served: {error}") from None


def _ranged(program: Program, node: Node, integers: dict[Node, Node]) -> Node:
    """An integer node, or a placeholder for it, with the range that it will have when served."""
    if node.op == CONST and node.data is not None:
        return integer_constant(node)
    if node.inputs and node.op != "opaque" and all(x.dtype != F32 for x in node.inputs):
        if node.op == "update":
            return placeholder("", node.type, hull([integers[x].bounds for x in node.inputs[:2]]))
        if node.op not in ("take", "take_along"):
            return _proved_op(node.op, [integers[x] for x in node.inputs], node.attributes)
        return placeholder("", node.type, integers[node.inputs[0]].bounds)
    if node.op == INPUT:
        return placeholder("", node.type, input_range(program, node))
    return placeholder(
        "", node.type, (-TRUNCATION_LIMIT, TRUNCATION_LIMIT) if node.op == "to_int" else node.proven or (0, 1)
    )


def _is_integer_form(program: Program) -> bool:
    """Whether it has only integer primitives already, as an exported artifact has."""
    return all(node.dtype != F32 and (not node.inputs or OPS[node.op].bounds) for node in program.nodes)


def obstacles(program: Program) -> Iterator[tuple[Node, str]]:
    """A program in integer form needs no lowering to obey the rule. Its ranges are proved only if it is compiled."""
    integers: dict[Node, Node] = {}
    needs_lowering = not _is_integer_form(program)
    for node in program.nodes:
        if not node.size and node.op != "opaque":
            yield node, "it has no elements"
        elif node.op == "pow" and len({x for x in node.inputs if x.op != CONST or x.size > 1}) > 1:
            yield node, "it is a function of two tensors"
        if needs_lowering and node.dtype != F32:
            try:
                integers[node] = _ranged(program, node, integers)
            except IRError as error:
                integers[node] = placeholder("", node.type, (0, 1))
                if node.size:
                    yield node, str(error)
