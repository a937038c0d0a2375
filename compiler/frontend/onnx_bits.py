"""Converters for bitwise ops and shifts."""

from functools import reduce

from onnx import TensorProto

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.frontend.onnx_widths import top_bit, within, wrapped
from icosa.frontend.tensors import integer_range
from icosa.ir import build
from icosa.ir.graph import Node, make
from icosa.ir.types import LIMIT


def _and(a: Node, b: Node) -> Node:
    """Bitwise and, built from the `and` primitive, whose mask must not be negative."""
    mask, x = sorted((a, b), key=lambda y: y.bounds[1] if within(y, 0, 1 << 63) else 1 << 64)
    if within(mask, 0, LIMIT) and x.data is not None:
        x &= LIMIT
    if within(mask, 0, 1 << 63):
        return x & mask
    x, mask = (b, a) if a.data is not None else (a, b)
    if mask.data is not None and mask.bounds[1] < 0:
        return x - (x & -1 - mask)
    return build.select(mask < 0, x - (x & build.maximum(-1 - mask, 0)), x & build.maximum(mask, 0))


@converts("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _bitwise(call: Call) -> Node:
    a, b = call[0], call[1]
    both = _and(a, b)
    if call.op == "BitwiseAnd":
        return both
    result = (a - both) + (b if call.op == "BitwiseOr" else b - both)
    if within(a, 0, LIMIT) and within(b, 0, LIMIT):  # ranges alone do not show that there is no carry
        return build.clamp(result, 0, (1 << max(a.bounds[1], b.bounds[1]).bit_length()) - 1)
    return result


def _kind(call: Call) -> int:
    if kind := call.element_type(0) or call.element_type(1):
        return kind
    raise UnsupportedError("an operand of unknown width")


@converts("BitwiseNot")
def _not(call: Call) -> Node:
    return wrapped(-1 - call[0], _kind(call))


def _steps(amount: Node, width: int) -> list[Node]:
    """Splits a shift into shifts of at most 31 bits. A negative or oversized shift moves every bit out."""
    if within(amount, 0, 31):
        return [amount]
    amount = build.select(amount < 0, width, amount)
    return [build.clamp(amount - done, 0, min(31, width - done)) for done in range(0, width, 31)]


@converts("BitShift")
def _shift(call: Call) -> Node:
    x, kind = call[0], _kind(call)
    low, high = integer_range(kind)
    op, steps = {"LEFT": "shl", "RIGHT": "shr"}[call.get("direction")], _steps(call[1], (high - low).bit_length())

    def shifted(y: Node) -> Node:
        return reduce(lambda moved, step: make(op, moved, step), steps, y)

    if op == "shl":
        return wrapped(shifted(x), kind)
    if kind != TensorProto.UINT64 or within(x, 0, high):
        return shifted(x)
    return shifted(x) - (shifted(top_bit(x)) << 1)  # without the copies of that bit
