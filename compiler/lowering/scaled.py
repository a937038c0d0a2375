"""Arithmetic on integer vectors that share an exponent, built from the integer primitives.

Nothing here is calibrated. Exponents are found at run time, and every shift that could overflow is sized from proved
ranges, so no input can saturate this arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from icosa.ir import build, ports
from icosa.ir.graph import Node, constant, make
from icosa.ir.ops import magnitude
from icosa.ir.types import LIMIT, Array

WIDTH = LIMIT.bit_length()
PRODUCT_BITS = 12  # of a multiplier
FEEDBACK_BITS = 18  # of a constant multiplier inside a recurrence, where errors build up
_TABLE_BITS = 14  # of a run-time one there: a gate from a table has no more
UNKNOWN = WIDTH  # the slack of a value whose size cannot be guessed
_SMALLEST = ports.EXPONENT_RANGE[0]
_SUM_SLACK, _PRODUCT_SLACK = 8, 14
_MASK_SIZE = 2.0**13  # a constant this large may be a mask, beside which small values must survive


def offset(exponent: Node, amount: int) -> Node:
    if exponent.op == "add" and exponent.inputs[1].data is not None:
        return exponent.inputs[0] + (exponent.inputs[1] + amount)
    return exponent + amount


def rounded_shift(x: Node, bits: int) -> Node:
    return (x + (1 << bits >> 1)) >> bits


@dataclass(eq=False)
class Scaled:
    """The values `m * 2^e`, where `e` broadcasts against `m`.

    `slack` estimates the unused high bits of the largest `m`. It only decides where to normalise.
    """

    m: Node
    e: Node
    slack: int
    values: Array | None = None  # of a constant
    _normal: Scaled | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if len(self.e.shape) > len(self.m.shape):
            self.e = build.reshape(self.e, *self.e.shape[len(self.e.shape) - len(self.m.shape) :])

    @staticmethod
    def constant(values: Array, name: str = "", bits: int = WIDTH, axes: Sequence[int] | None = None) -> Scaled:
        """With `bits` of magnitude, and one exponent along `axes`. By default that is all, unless sizes vary widely."""
        values = np.nan_to_num(values, nan=0.0).astype(np.float64)
        size = np.abs(values)
        if axes is None:
            axes = () if size.max() > max(_MASK_SIZE, _MASK_SIZE * size.min()) else range(values.ndim)
        peak = size.max(tuple(axes), keepdims=True)
        exponent = np.where(peak > 0, np.frexp(peak)[1] - bits, _SMALLEST)
        m = np.rint(np.ldexp(values, -exponent)).clip(1 - 2**bits, 2**bits - 1).astype(np.int64)
        return Scaled(constant(m, name), constant(exponent, name and f"{name}.exponent"), WIDTH - bits, values)

    @staticmethod
    def of_integers(m: Node, e: Node, slack: int) -> Scaled:
        """Moves `m` up as far as its proved range allows."""
        room = WIDTH - magnitude(m.bounds).bit_length()
        return Scaled(m << room if room >= 0 else m >> 1 - room, offset(e, -room + (room < 0)), slack)

    @property
    def is_zero(self) -> bool:
        return self.m.bounds == (0, 0)

    def varies_along(self, axes: Sequence[int]) -> bool:
        shape = (1,) * (len(self.m.shape) - len(self.e.shape)) + self.e.shape
        return any(shape[axis] > 1 for axis in axes)

    def moved(self, move: Callable[[Node], Node]) -> Scaled:
        """Applies an op that only moves elements. Rows that become one row come to share its exponent."""
        m, by_rows = move(self.m), self.e.size > 1 and self.e.shape == ports.exponent_shape(self.m.shape)
        if (
            by_rows
            and m.size == self.m.size
            and math.prod(ports.exponent_shape(m.shape)) == 1
            and self.slack <= _SUM_SLACK
        ):
            return self.aligned(range(len(self.m.shape))).moved(move)
        return Scaled(m, self.e if self.e.size == 1 else move(build.broadcast(self.e, self.m.shape)), self.slack)

    def aligned(self, axes: Sequence[int]) -> Scaled:
        """The same values with one exponent along `axes`."""
        if not self.varies_along(axes):
            return self
        x = self.ready(_SUM_SLACK, ())
        e = build.reshape(x.e, *(1,) * (len(x.m.shape) - len(x.e.shape)), *x.e.shape)
        top = build.reduce_max(e, axes)
        return Scaled(x.m >> build.clamp(top - e, 0, 31), top, x.slack + 1)

    def normalised(self, axes: Sequence[int], zero_is_smallest: bool = False) -> Scaled:
        """The same values, with the largest along `axes` at full width."""
        x = self.aligned(axes)
        peak = build.reduce_max(abs(x.m), axes)
        shift = make("headroom", peak)
        e = x.e - shift
        if magnitude(e.bounds) > 1 << 14:
            e = build.clamp(e, -(1 << 12), 1 << 12)
        return Scaled(x.m << shift, build.select(peak, e, _SMALLEST) if zero_is_smallest or not axes else e, 0)

    def ready(self, slack: int, axes: Sequence[int] | None = None) -> Scaled:
        """The same values with at most `slack`, normalising them once if they need it."""
        if self._normal is None and self.slack > slack:
            rows = ports.row_axes(self.m.shape)
            if axes is not None or self.varies_along(rows):
                return self.normalised(())
            self._normal = self.normalised(rows)
        return self._normal or self

    def __neg__(self) -> Scaled:
        return Scaled(-self.m, self.e, self.slack)

    def __abs__(self) -> Scaled:
        return Scaled(abs(self.m), self.e, self.slack)


def _common(a: Scaled, b: Scaled, guard: int = 0) -> tuple[Node, Node, Node]:
    """Both mantissas at the larger exponent plus `guard`, and that exponent."""
    if a.is_zero or b.is_zero or a.e is b.e:
        return a.m >> guard, b.m >> guard, offset(b.e if a.is_zero else a.e, guard)
    gap = a.e - b.e
    shifts = (build.clamp(guard - gap, guard, 31), build.clamp(gap + guard, guard, 31))
    return a.m >> shifts[0], b.m >> shifts[1], offset(build.maximum(a.e, b.e), guard)


def add(a: Scaled, b: Scaled, op: str = "add") -> Scaled:
    a, b = a.ready(_SUM_SLACK), b.ready(_SUM_SLACK)
    sizes = magnitude(a.m.bounds), magnitude(b.m.bounds)
    guard = next(bits for bits in range(3) if sum(-(-size >> bits) for size in sizes) <= LIMIT)
    x, y, e = _common(a, b, guard)
    # A small sum of large operands has no more to give than they had, so slack does not grow with cancellation.
    return Scaled(make(op, x, y), e, max(a.slack, b.slack) + guard)


def compare(op: str, a: Scaled, b: Scaled) -> Node:
    if not (a.is_zero or b.is_zero):
        a, b = a.ready(_SUM_SLACK), b.ready(_SUM_SLACK)
    return make(op, *_common(a, b)[:2])


def select(condition: Node, a: Scaled, b: Scaled) -> Scaled:
    """Each element keeps its own exponent, so that a huge constant costs its neighbours nothing."""
    m = build.select(condition, a.m, b.m)
    if a.is_zero or b.is_zero or a.e is b.e:
        return Scaled(m, b.e if a.is_zero else a.e, max(a.slack, b.slack))
    return Scaled(m, build.select(condition, a.e, b.e), max(a.slack, b.slack))


def extreme(op: str, a: Scaled, b: Scaled) -> Scaled:
    """`min` or `max`."""
    if a.is_zero or b.is_zero or a.e is b.e:
        x, y, e = _common(a, b)
        return Scaled(make(op, x, y), e, max(a.slack, b.slack))
    a, b = a.ready(_SUM_SLACK), b.ready(_SUM_SLACK)
    chosen = select(compare("less", a, b), *((b, a) if op == "max" else (a, b)))
    if op == "max" and max(a.m.bounds[0], b.m.bounds[0]) >= 0:
        chosen.m = build.maximum(chosen.m, 0)
    return chosen


def _times_constant(a: Scaled, values: Array, name: str, bits: int) -> Scaled:
    fraction, exponent = np.frexp(values)
    if (fraction == 0.5).all():
        m, slack = a.m, a.slack
        exponent = exponent - 1
    else:
        a, bits = a.ready(_PRODUCT_SLACK - 2), bits if values.size > 1 else FEEDBACK_BITS
        multiplier = np.rint(np.ldexp(fraction, bits)).astype(np.int64).clip(max=2**bits - 1)
        m, slack = make("product", a.m, constant(multiplier, name), shift=bits), a.slack + 1
    exponent = np.where(values == 0, exponent.max(where=values != 0, initial=-150), exponent)
    top = int(exponent.max())
    if np.abs(values).max() >= _MASK_SIZE or top - exponent.min() > 16:
        return Scaled(m, a.e + constant(exponent, name and f"{name}.exponent"), slack).normalised(())
    shifts = constant(top - exponent, name and f"{name}.shift")
    return Scaled(m >> shifts, offset(a.e, top), slack + min(shifts.bounds[1], 1 + shifts.bounds[1] // 4))


def multiply(a: Scaled, b: Scaled, bits: int = PRODUCT_BITS) -> Scaled:
    """One operand keeps its full width. The other is rounded to `bits` significant bits, element by element."""
    if (a.values is None, a.m.size) < (b.values is None, b.m.size):
        a, b = b, a
    if b.values is not None:
        return _times_constant(a, b.values, b.m.name, bits)
    own_exponents, bits = b.e.size == b.m.size, min(bits, _TABLE_BITS)
    if a is b:
        a = b = a.ready(0)
    elif own_exponents:
        a = a.ready(_PRODUCT_SLACK - 1)
    elif a.ready(UNKNOWN).slack + b.ready(UNKNOWN).slack > _PRODUCT_SLACK:
        a, b = a.ready(_PRODUCT_SLACK // 2), b.ready(_PRODUCT_SLACK // 2)
    square, a, b = a is b, a.ready(UNKNOWN), b.ready(UNKNOWN)
    x, y = (abs(a.m),) * 2 if square else (a.m, b.m)
    shift = make("headroom", abs(y))
    multiplier = build.minimum(rounded_shift(y << shift, WIDTH - bits), 2**bits - 1)
    m, e = make("product", x, multiplier, shift=bits), offset(a.e + b.e, WIDTH)
    if own_exponents:
        return Scaled(m, e - shift, a.slack + 1)
    return Scaled(m >> shift, e, a.slack + b.slack + 2)


def floor(x: Scaled) -> Scaled:
    x = x.ready(_SUM_SLACK)
    return Scaled(x.m >> build.clamp(-x.e, 0, 31), build.maximum(x.e, 0), UNKNOWN)


def truncated(x: Scaled, limit: int) -> Node:
    """Whole numbers, rounded towards zero. Any beyond `limit` stay beyond it."""
    x = x.normalised(())
    size = build.minimum(abs(x.m) >> build.clamp(-x.e, 0, 31), limit + 1)
    return build.select(x.m < 0, -size, size)


def total(x: Scaled, axes: Sequence[int]) -> Scaled:
    bits = (math.prod(x.m.shape[axis] for axis in axes) - 1).bit_length()
    x = x.ready(max(13 - bits, 2)).aligned(axes)
    summed = build.reduce_sum(rounded_shift(x.m, bits + 1), axes)
    return Scaled(summed, offset(x.e, bits + 1), x.slack + bits + 1 if bits <= 4 else UNKNOWN)


def order_key(x: Scaled, axes: Sequence[int]) -> Node:
    """Integers that are in the same order along `axes` as the values."""
    if not x.varies_along(axes):
        return x.m
    x = x.normalised(())
    size = (build.clamp(x.e + 256, 0, 511) << 21) + (abs(x.m) >> WIDTH - 21)
    return build.select(x.m < 0, -size, size)


def largest(x: Scaled, axes: Sequence[int]) -> Scaled:
    if not x.varies_along(axes):
        return Scaled(build.reduce_max(x.m, axes), x.e, x.slack + 2)
    key, x = order_key(x, axes), x.normalised(())
    wins = make("equal", key, build.reduce_max(key, axes))
    m, e = (build.reduce_max(build.select(wins, part, part.bounds[0]), axes) for part in (x.m, x.e))
    return Scaled(m, e, 0)


def concat(parts: Sequence[Scaled], axis: int) -> Scaled:
    m, live = build.concat([part.m for part in parts], axis), [part for part in parts if not part.is_zero] or parts
    slack = max(part.slack for part in live)
    if live[0].e.size == 1 and all(part.e is live[0].e for part in live):
        return Scaled(m, live[0].e, slack)
    return Scaled(m, build.concat([build.broadcast(part.e, part.m.shape) for part in parts], axis), slack)
