"""A float tensor as integers and exponents, and the ways to normalise it, align it and move its elements.

Nothing here is calibrated. Exponents are found at run time, and every shift that could overflow is sized from proved
ranges, so no input can saturate this arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from icosa.ir import build, ports
from icosa.ir.graph import Node, constant, make
from icosa.ir.ops import magnitude
from icosa.ir.types import LIMIT, Array, Shape

WIDTH = LIMIT.bit_length()
UNKNOWN = WIDTH  # the slack of a value whose size cannot be guessed
ROUGH_SLACK = 8  # leaves 22 bits, twice what a map's result is good for
SMALLEST = ports.EXPONENT_RANGE[0]  # the exponent of a zero
_WIDEST_EXPONENT = 1 << 12  # a chain of products doubles an exponent's proved range, so it is cut back to this


def offset(exponent: Node, amount: int) -> Node:
    """`exponent + amount`, folded into a constant that was added before."""
    if exponent.op == "add" and exponent.inputs[1].data is not None:
        return exponent.inputs[0] + (exponent.inputs[1] + amount)
    return exponent + amount


def rounded_shift(x: Node, bits: int) -> Node:
    """`x / 2^bits`, with halves rounded up."""
    half = (1 << bits) // 2
    return (x + half) >> bits


def shifted_down(x: Node, bits: Node) -> Node:
    """`x / 2^bits`, rounded down, for any `bits`. A negative count shifts nothing."""
    return x >> build.clamp(bits, 0, 31)


def shifted_to_nearest(x: Node, bits: Node) -> Node:
    """`x / 2^bits`, with halves rounded up, for any `bits` that is not negative."""
    return build.select(bits, rounded_shift(shifted_down(x, bits - 1), 1), x)


class Origin(NamedTuple):
    """A value whose elements were moved, and the op that moved them."""

    source: Scaled
    move: Callable[[Node], Node]


@dataclass(eq=False)
class Scaled:
    """The values `m * 2^e`, where `e` broadcasts against `m`. `slack` counts the unused high bits of `m`.

    Normally each element stands alone, as a float does. `slack` then bounds every element's, and unless it is
    `UNKNOWN`, a zero has a very small exponent.

    A `rough` value comes from a map, or from a table of 16-bit weights, so its error is relative to its largest
    elements. They may share an exponent at no loss, and `slack` only estimates that of the largest.
    """

    m: Node
    e: Node
    slack: int
    rough: bool = False
    values: Array | None = None  # of a constant
    origin: Origin | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if len(self.e.shape) > len(self.m.shape):
            self.e = build.reshape(self.e, *self.e.shape[len(self.e.shape) - len(self.m.shape) :])

    @staticmethod
    def constant(values: Array | float, name: str = "", bits: int = WIDTH, axes: Sequence[int] = ()) -> Scaled:
        """With `bits` of magnitude, and one exponent along `axes`."""
        numbers = np.nan_to_num(np.asarray(values, np.float64), nan=0.0, posinf=ports.INFINITY, neginf=-ports.INFINITY)
        peak = np.abs(numbers).max(tuple(axes), keepdims=True)
        exponent = np.where(peak > 0, np.frexp(peak)[1] - bits, SMALLEST)
        m = np.rint(np.ldexp(numbers, -exponent)).clip(1 - 2**bits, 2**bits - 1).astype(np.int64)
        e = constant(exponent, name and f"{name}.exponent")
        return Scaled(constant(m, name), e, WIDTH - bits, bool(axes), numbers)

    @staticmethod
    def of_integers(m: Node, e: Node, slack: int, rough: bool = False) -> Scaled:
        """Moves `m` up as far as its proved range allows."""
        room = WIDTH - magnitude(m.bounds).bit_length()
        if room >= 0:
            return Scaled(m << room, offset(e, -room), slack, rough)
        excess = 1 - room  # one more than it is too wide, since rounding down can reach the next power of two
        return Scaled(m >> excess, offset(e, excess), slack, rough)

    @property
    def is_zero(self) -> bool:
        return self.m.bounds == (0, 0)

    @property
    def is_signed(self) -> bool:
        return self.m.bounds[0] < 0

    def varies_along(self, axes: Sequence[int]) -> bool:
        shape = (1,) * (len(self.m.shape) - len(self.e.shape)) + self.e.shape
        return any(shape[axis] > 1 for axis in axes)

    @property
    def shares_exponents(self) -> bool:
        """Whether each row has one exponent, at no loss."""
        return self.rough and not self.varies_along(ports.row_axes(self.m.shape))

    def moved(self, move: Callable[[Node], Node], merge_rows: bool = False) -> Scaled:
        """Applies an op that only moves elements. With `merge_rows`, rough rows that become one share an exponent."""
        m = move(self.m)
        by_rows = self.e.size > 1 and self.e.shape == ports.exponent_shape(self.m.shape)
        becomes_one_row = m.size == self.m.size and math.prod(ports.exponent_shape(m.shape)) == 1
        if merge_rows and self.rough and by_rows and becomes_one_row and self.slack <= ROUGH_SLACK:
            return self.aligned(range(len(self.m.shape))).moved(move)
        if m.size > 2 * self.m.size and self.slack and not self.rough:  # once, rather than for each copy
            return self.normal.moved(move)
        e = self.e if self.e.size == 1 else move(build.broadcast(self.e, self.m.shape))
        result = Scaled(m, e, self.slack, self.rough)
        result.origin = Origin(self, move)
        return result

    def aligned(self, axes: Sequence[int], shift: Callable[[Node, Node], Node] = shifted_down) -> Scaled:
        """The same values with one exponent along `axes`, which costs the smaller ones their low bits."""
        if not self.varies_along(axes):
            return self
        x = self.normal if self.slack > ROUGH_SLACK else self
        e = build.reshape(x.e, *(1,) * (len(x.m.shape) - len(x.e.shape)), *x.e.shape)
        top = build.reduce_max(e, axes)
        return Scaled(shift(x.m, top - e), top, x.slack + 1, rough=True)

    def normalised(self, axes: Sequence[int], zero_is_smallest: bool = False) -> Scaled:
        """The same values with one exponent along `axes`, and the largest at full width."""
        x = self.aligned(axes)
        peak = build.reduce_max(abs(x.m), axes)
        shift = make("headroom", peak)
        e = x.e - shift
        if magnitude(e.bounds) > 4 * _WIDEST_EXPONENT:
            e = build.clamp(e, -_WIDEST_EXPONENT, _WIDEST_EXPONENT)
        return Scaled(x.m << shift, build.select(peak, e, SMALLEST) if zero_is_smallest else e, 0, bool(axes))

    @cached_property
    def normal(self) -> Scaled:
        """The same values, each at full width."""
        return self.normalised((), zero_is_smallest=True) if self.rough or self.slack else self

    def ready(self, slack: int, may_share: bool = False) -> Scaled:
        """The same values with at most `slack`. They stay rough only if they `may_share` exponents."""
        if self.slack <= slack and (may_share or not self.rough):
            return self
        return self.normalised(ports.row_axes(self.m.shape)) if may_share and self.shares_exponents else self.normal

    def stored(self, exponent_shape: Shape | None = None) -> tuple[Node, Node]:
        """The integers, and exponents within the range that state and ports allow: by default, one for each."""
        e = build.clamp(self.e, *ports.EXPONENT_RANGE)
        return self.m, build.broadcast(e, self.m.shape if exponent_shape is None else exponent_shape)

    def doubled(self, times: int) -> Scaled:
        """The values times 2^`times`."""
        return replace(self, e=offset(self.e, times), values=None)

    def __neg__(self) -> Scaled:
        negated = replace(self, m=-self.m, values=None if self.values is None else -self.values)
        if self.normal is not self:  # it is dropped with all other unused nodes, unless something reads it
            negated.normal = -self.normal
        return negated

    def __abs__(self) -> Scaled:
        return replace(self, m=abs(self.m), values=None)


def select(condition: Node, a: Scaled, b: Scaled) -> Scaled:
    """Each element keeps its own exponent, so that a huge constant costs its neighbours nothing."""
    m, slack, rough = build.select(condition, a.m, b.m), max(a.slack, b.slack), a.rough or b.rough
    if rough and (a.is_zero or b.is_zero):
        return Scaled(m, b.e if a.is_zero else a.e, slack, rough)
    return Scaled(m, a.e if a.e is b.e else build.select(condition, a.e, b.e), slack, rough)


def concat(parts: Sequence[Scaled], axis: int) -> Scaled:
    m, live = build.concat([part.m for part in parts], axis), [part for part in parts if not part.is_zero] or parts
    slack, rough = max(part.slack for part in live), any(part.rough for part in live)
    if rough and live[0].e.size == 1 and all(part.e is live[0].e for part in live):
        return Scaled(m, live[0].e, slack, rough)
    return Scaled(m, build.concat([build.broadcast(part.e, part.m.shape) for part in parts], axis), slack, rough)
