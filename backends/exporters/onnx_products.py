"""Products of two run-time integers as ONNX, by shifts and adds: `product`, the contractions, and `headroom`."""

from collections.abc import Callable, Sequence

import numpy as np

from icosa.backends.exporters.onnx_builder import INT64, UINT64, Value
from icosa.backends.exporters.onnx_writer import Writer
from icosa.ir.graph import Node
from icosa.ir.ops import magnitude
from icosa.ir.types import LIMIT, Array, Bounds

_EXACT_SUM_BITS = 52  # ONNX Runtime's ReduceSum rounds larger sums
_TERMS_AT_ONCE = 1 << 16  # a contraction with more is done row by row, since each bit of a term takes 8 bytes


def _along_new_axis(values: Sequence[int], rank: int) -> Array:
    """`values` on an axis that broadcasting puts before a batch axis and `rank` others."""
    return np.array(values, np.int64).reshape(-1, *(1,) * (rank + 1))


def headroom(writer: Writer, node: Node) -> Value:
    """Counts the powers of two above the operand, of those that its range leaves open."""
    builder, (least, most) = writer.builder, node.bounds
    highest = (LIMIT + 1) >> 1
    powers = _along_new_axis([highest >> count for count in range(least, most)] or [0], len(node.shape))
    count = builder.compare("Less", writer.value(node.inputs[0]), builder.constant(powers)).sum(0)
    return count + least if least else count


def rounded_product(a: Value, b: Value, ranges: Sequence[Bounds], shift: int, rank: int) -> Value:
    """`a * b / 2^shift`, for operands of `rank` axes and a batch. It sums `a << k` over the set bits k of b.

    `-(b & 2^k)` is zero, or has every bit from k up, so it masks `a << k`. The sign bit of b counts negatively.
    """
    builder, (a_range, b_range) = a.builder, ranges
    low, high = b_range
    width = max(high.bit_length(), (~low).bit_length() if low < 0 else 1)
    bits_in_one_sum = _EXACT_SUM_BITS - magnitude(a_range).bit_length()

    def sum_over(bits: Sequence[int]) -> Value:
        places = _along_new_axis(bits, rank)
        masks = builder.emit("BitwiseAnd", [b.to(INT64), builder.literal(1 << places)], INT64).op("Neg")
        shifted = a.to(UINT64).shift("LEFT", builder.literal(places.astype(np.uint64)))
        return shifted.to(INT64).op("BitwiseAnd", masks).op("ReduceSum", [0], keepdims=0)

    total = builder.value((1 << shift) >> 1).to(INT64)
    for start in range(0, width, bits_in_one_sum):
        total = total.op("Add", sum_over(range(start, min(start + bits_in_one_sum, width))))
    if low < 0:
        total = total.op("Sub", sum_over([width]))
    lowest = min(a * b for a in a_range for b in b_range) + ((1 << shift) >> 1)
    return total.convert(UINT64).assume(lowest >= 0) >> shift


def product(writer: Writer, node: Node) -> Value:
    rank = len(node.shape)
    a, b = (writer.aligned(x, rank) for x in node.inputs)
    return rounded_product(a, b, [x.bounds for x in node.inputs], node.attributes["shift"], rank)


# A contraction's terms are laid out as `[batch, groups, rows, terms, columns]`.
_ROWS_AXIS, _TERMS_AXIS, _COLUMNS_AXIS = 2, 3, 4


def _with_unit_axis(writer: Writer, node: Node, axis: int) -> Value:
    """An operand of a contraction, with a size of 1 on the axis that it lacks."""
    return writer.batched(node).op("Unsqueeze", [axis])


def _by_rows(node: Node, compute: Callable[..., Value], *operands: Value) -> Value:
    """`compute(*operands)`, given all of their rows at once or, if that would take much memory, one in each turn."""
    builder, (groups, rows, columns) = operands[0].builder, node.shape
    if rows == 1 or node.size * node.inputs[0].shape[2] <= _TERMS_AT_ONCE:
        return compute(*operands)
    turn = builder.parameter(INT64)
    row = compute(*(x.take(turn.reshape(1), _ROWS_AXIS) for x in operands))
    (stacked,) = builder.loop(builder.value(rows), turn, stacked=[row.signed()])
    return stacked.reshape(rows, -1, groups, columns).transpose(1, 2, 0, 3)


def contract_max(writer: Writer, node: Node) -> Value:
    left, right = node.inputs

    def largest(rows: Value) -> Value:
        sums = rows + _with_unit_axis(writer, right, _ROWS_AXIS)
        return sums.signed().op("ReduceMax", [_TERMS_AXIS], keepdims=0)

    return _by_rows(node, largest, _with_unit_axis(writer, left, _COLUMNS_AXIS))


def contract(writer: Writer, node: Node) -> Value:
    a, b, a_exponents, b_exponents, top = node.inputs
    shift, drop = int(node.attributes["shift"]), int(node.attributes["drop"])
    multiplicand, column_exponents = (_with_unit_axis(writer, x, _ROWS_AXIS) for x in (b, b_exponents))

    def total(multiplier: Value, row_exponents: Value, top_exponents: Value) -> Value:
        products = rounded_product(multiplicand, multiplier, [b.bounds, a.bounds], shift, rank=_COLUMNS_AXIS)
        terms = products >> (top_exponents - row_exponents - column_exponents).clip(0, 31)
        exact = terms.to(INT64).op("ReduceSum", [_TERMS_AXIS], keepdims=0)
        half = writer.builder.value((1 << drop) >> 1).to(INT64)
        return exact.op("Add", half).convert(UINT64) >> drop

    rows = [_with_unit_axis(writer, x, _COLUMNS_AXIS) for x in (a, a_exponents)]
    return _by_rows(node, total, *rows, _with_unit_axis(writer, top, _TERMS_AXIS))
