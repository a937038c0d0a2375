"""Sums and products of scaled values. Each result is finer than float32's, unless a `Precision` asks for less."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import LIMIT, Array
from icosa.lowering.precision import FULL, Precision
from icosa.lowering.scaled import (
    ROUGH_SLACK,
    SMALLEST,
    UNKNOWN,
    WIDTH,
    Scaled,
    concat,
    offset,
    rounded_shift,
    shifted_down,
    shifted_to_nearest,
)

_FINE_SLACK = 2
_PRODUCT_SLACK = 14  # of a rough product
_SCALAR_BITS = 18  # at least, for a factor that is one constant: its error would move every element the same way
_BIAS_SPREAD, _GAIN_SPREAD = 2.0**14, 2.0**10  # the most, from smallest to largest, for constants to share an exponent
_SHORT_SUM, _SHORT_NOISY_SUM = 64, 128  # terms that one word can sum: at 64, each keeps over 20 bits
_LONG_SUM = 4096  # terms that may share an exponent: what that costs them together is below 2^-17 of the largest


def _ready(x: Scaled, precision: Precision) -> Scaled:
    return x.ready(ROUGH_SLACK if precision.noisy else _FINE_SLACK, precision.may_share)


def _is_even(values: Array, spread: float) -> bool:
    return bool(np.abs(values).max() <= spread * np.abs(values).min())


def _dropped_bits(x: Scaled, e: Node) -> Node:
    """What aligning `x` to the exponent `e` loses."""
    return x.m & ((constant(1) << build.clamp(e - x.e, 0, WIDTH)) - 1)


def add(a: Scaled, b: Scaled, precision: Precision = FULL) -> Scaled:
    """Rounds to the nearest. Ties go up, but to even in a recurrence, where that bias would add up."""
    if a.is_zero or b.is_zero:
        return b if a.is_zero else a
    if a.values is not None:
        a, b = b, a
    may_share = a.rough and (precision.may_share or precision.is_mapped)
    if may_share and b.values is not None and _is_even(b.values, _BIAS_SPREAD):
        a, b = a.ready(ROUGH_SLACK, may_share=True), Scaled.constant(b.values, b.m.name, axes=range(b.values.ndim))
    else:
        a, b = _ready(a, precision), _ready(b, precision)
    e = build.maximum(a.e, b.e)
    twice = shifted_down(a.m, e - a.e) + shifted_down(b.m, e - b.e)
    carry = constant(1)
    if precision.recurrent and not (a.rough or b.rough):
        carry = build.select(_dropped_bits(a, e) + _dropped_bits(b, e), 1, (twice >> 1) & 1)
    m = (twice + carry) >> 1
    rough = a.rough or b.rough
    # A small sum of rough operands has no more to give than they had, so its slack does not grow with cancellation.
    can_cancel = not rough and (a.is_signed or b.is_signed)
    return Scaled(m, offset(e, 1), UNKNOWN if can_cancel else max(a.slack, b.slack) + 1, rough)


def times_constant(a: Scaled, values: Array | float, precision: Precision = FULL, name: str = "") -> Scaled:
    numbers = np.asarray(values, np.float64)
    bits = precision.bits if numbers.size > 1 else max(precision.bits, _SCALAR_BITS)
    factor = Scaled.constant(numbers, bits=bits)
    multiplier, exponent = factor.m.array, factor.e.array + bits
    shares = a.rough and (numbers.size == 1 or (precision.may_share and _is_even(numbers[numbers != 0], _GAIN_SPREAD)))
    if (multiplier == 1 << (bits - 1)).all():
        a = a if shares else a.ready(UNKNOWN)
        m, slack, exponent = a.m, a.slack, exponent - 1
    else:
        a = a.ready(_PRODUCT_SLACK - 2, may_share=True) if shares else _ready(a, precision)
        common = int(np.bitwise_or.reduce(multiplier, axis=None)) | 1 << (bits - 1)
        unused = (common & -common).bit_length() - 1  # low bits that no multiplier has
        m, slack = make("product", a.m, constant(multiplier >> unused, name), shift=bits - unused), a.slack + 1
    if not shares:
        return Scaled(m, a.e + constant(exponent, name and f"{name}.exponent"), slack, a.rough)
    top = int(exponent.max())
    shifts = constant(np.where(numbers == 0, 0, top - exponent), name and f"{name}.shift")
    return Scaled(m >> shifts, offset(a.e, top), slack + min(shifts.bounds[1], 1 + shifts.bounds[1] // 4), rough=True)


def _leading_bits(x: Node, bits: int) -> Node:
    """The top `bits` of a full-width mantissa, rounded."""
    return x if bits == WIDTH else build.minimum(rounded_shift(x, WIDTH - bits), (1 << bits) - 1)


def _rough_product(a: Scaled, b: Scaled, bits: int) -> Scaled:
    """Both operands share exponents, and so does the result."""
    if a is b:
        a = b = abs(a.ready(0, may_share=True))
    elif a.slack + b.slack > _PRODUCT_SLACK:
        a, b = (x.ready(_PRODUCT_SLACK // 2, may_share=True) for x in (a, b))
    shift = make("headroom", abs(b.m))
    m = make("product", a.m, _leading_bits(b.m << shift, bits), shift=bits)
    return Scaled(m >> shift, offset(a.e + b.e, WIDTH), a.slack + b.slack + 2, rough=True)


def multiply(a: Scaled, b: Scaled, precision: Precision = FULL) -> Scaled:
    """One operand keeps its full width. The other is rounded to the precision's bits, element by element."""
    if (a.values is None, a.m.size, a.rough) < (b.values is None, b.m.size, b.rough):
        a, b = b, a
    if a.is_zero or b.is_zero:
        return Scaled(constant(0), constant(SMALLEST), 0)
    if b.values is not None:
        return times_constant(a, b.values, precision, b.m.name)
    if precision.may_share and a.shares_exponents and b.shares_exponents and b.m.size > b.e.size:
        return _rough_product(a, b, precision.bits)
    if a is b:
        a = b = abs(a.normal)
    a = a.ready(_PRODUCT_SLACK - 1, may_share=True) if a.rough and precision.may_share else _ready(a, precision)
    m = make("product", a.m, _leading_bits(b.normal.m, precision.bits), shift=precision.bits)
    return Scaled(m, offset(a.e + b.normal.e, WIDTH), a.slack + 1, a.rough)


def matrix_product(a: Scaled, b: Scaled, precision: Precision = FULL) -> Scaled:
    """`[g, m, k]` with `[g, k, n]`. Machine code works along n, so the longer of m and n is put there."""
    if a.m.shape[1] > b.m.shape[2]:
        flipped = partial(Scaled.moved, move=lambda part: build.transpose(part, 0, 2, 1))
        return flipped(matrix_product(flipped(b), flipped(a), precision))
    a, b = a.normal, b.normal
    exponents = [build.broadcast(x.e, x.m.shape) for x in (a, b)]
    top, drop = make("contract_max", *exponents), (a.m.shape[2] - 1).bit_length()
    m = make("contract", _leading_bits(a.m, precision.bits), b.m, *exponents, top, shift=precision.bits, drop=drop)
    return Scaled(m, offset(top, WIDTH + drop), UNKNOWN)


def _long_total(x: Scaled, axes: Sequence[int], precision: Precision) -> Scaled:
    """Sums pieces first, each at its own exponent, so that many tiny terms are not lost beside one large one."""
    kept = [axis for axis in range(len(x.m.shape)) if axis not in axes]
    shape = [size if axis in kept else 1 for axis, size in enumerate(x.m.shape)]
    rows = x.moved(lambda part: build.reshape(build.transpose(part, *kept, *sorted(axes)), math.prod(shape), -1))
    count = rows.m.shape[1]
    piece = next((size for size in range(_LONG_SUM, _LONG_SUM // 16, -1) if count % size == 0), _LONG_SUM)
    if padding := -count % piece:
        rows = concat([rows, Scaled.constant(np.zeros((rows.m.shape[0], padding)))], 1)
    pieces = total(rows.moved(lambda part: build.reshape(part, part.shape[0], -1, piece)), [2], precision)
    return total(pieces, [1]).moved(lambda part: build.reshape(part, *shape))


def total(x: Scaled, axes: Sequence[int], precision: Precision = FULL) -> Scaled:
    """A word cannot hold a sum of many terms, so their high and low bits are summed apart."""
    count = math.prod(x.m.shape[axis] for axis in axes)
    bits = (count - 1).bit_length()
    if count > _LONG_SUM:
        return _long_total(x, axes, precision)
    is_short = count <= (_SHORT_NOISY_SUM if precision.noisy else _SHORT_SUM)
    x = x.ready(13 - bits if is_short and precision.noisy else _FINE_SLACK, precision.may_share)
    if is_short:
        x = x.aligned(axes)
        return Scaled(build.reduce_sum(rounded_shift(x.m, bits + 1), axes), offset(x.e, bits + 1), UNKNOWN)
    x = x.aligned(axes, shifted_to_nearest)
    high = build.clamp(build.reduce_sum(x.m >> bits, axes), -LIMIT, LIMIT)
    low = build.reduce_sum(x.m & ((1 << bits) - 1), axes)
    return add(Scaled(high, offset(x.e, bits), UNKNOWN), Scaled(low, x.e, UNKNOWN))
