"""Finds where a view's elements lie, at run time and with no multiply or divide.

A short or irregular view has a table of its places. A long one with strides works each place out from the position.
"""

import math
from collections.abc import Callable

import numpy as np

from icosa.backends.codegen.code import Memory, Value, joined
from icosa.backends.schedule.views import View
from icosa.ir.strided import Strided
from icosa.ir.types import Array

SHORT_TABLE = 1 << 10  # entries: a table this short is always used
LONG_CHUNK = 16  # elements that make it worth a division to find where they start
_LONG_TABLE = 1 << 20  # entries: a longer table is never used, where there are strides


def _divided(x: Value, divisor: int, limit: int) -> tuple[Value, Value]:
    """The quotient and remainder, for an `x` from 0 to `limit`. The quotient is a product with a rounded reciprocal."""
    if divisor.bit_count() == 1:
        return x >> (divisor.bit_length() - 1), x & (divisor - 1)
    shift = limit.bit_length() + divisor.bit_length()
    quotient = (x.resized(64).times(-(-(1 << shift) // divisor)) >> shift).resized(x.bits)
    return quotient, x - quotient.times(divisor)


def _computed_place(places: Strided, position: Value) -> Value:
    place, rest, limit = position.code.index(places.offset), position, places.size
    for axis, (size, stride) in reversed(list(enumerate(places.axes))):
        if not any(places.strides[: axis + 1]):
            break
        rest, coordinate = _divided(rest, size, limit) if axis else (rest, rest)
        limit //= size
        if stride:
            distance = coordinate.times(abs(stride))
            place = place + distance if stride > 0 else place - distance
    return place


class Addresses:
    """For `lanes` positions from `position` on, which lie within one row of `row_size` in a loop over such rows."""

    def __init__(self, constant: Callable[[Array], Memory], position: Value, lanes: int, row_size: int) -> None:
        self.constant, self.position, self.lanes, self.row_size = constant, position, lanes, row_size
        self.alignment = math.gcd(lanes, row_size)  # the position is a multiple of this

    def _chunk(self, places: Strided) -> int:
        """How many of the lanes at a time are sure to lie along the innermost axis."""
        innermost = places.shape[-1]
        return self.lanes if innermost % self.row_size == 0 else math.gcd(self.alignment, innermost)

    def _computes(self, places: Strided, run: int) -> bool:
        entries = places.size // run
        needs_no_division = all(size.bit_count() == 1 for size in places.shape[1:])
        once_a_row = self.row_size >= LONG_CHUNK and places.shape[-1] % self.row_size == 0
        is_cheap = needs_no_division or once_a_row or self._chunk(places) >= LONG_CHUNK
        return entries > (SHORT_TABLE if is_cheap else _LONG_TABLE)

    def starts(self, view: View, run: int) -> list[Value]:
        """The place of the first element of each `run` lanes. `run` is a power of two that divides `alignment`."""
        places = view.places
        if isinstance(places, Strided) and self._computes(places, run):
            chunk, stride = max(self._chunk(places), run), places.strides[-1]
            firsts = (_computed_place(places, self.position + lane) for lane in range(0, self.lanes, chunk))
            return [first + lane * stride for first in firsts for lane in range(0, chunk, run)]
        table = self.constant(view.indices(run).astype(np.int32)) + (self.position >> (run.bit_length() - 1))
        return [table.load(part) for part in range(self.lanes // run)]

    def load(self, memory: Memory, view: View) -> Value:
        """The view's elements, in as few loads as its places allow. A scalar may stand for all of the lanes."""
        if view.start is not None:
            return memory.load(self.position + view.start, self.lanes).resized(32)
        if view.only_place is not None:
            return memory.load(view.only_place).resized(32)
        adjacent, repeated = view.run_length(1, self.alignment), view.run_length(0, self.alignment)
        run, places = max(adjacent, repeated), view.places
        if isinstance(places, Strided) and self._computes(places, run) and self._chunk(places) == self.lanes:
            adjacent, run = {0: (1, self.lanes), 1: (self.lanes, self.lanes)}.get(places.strides[-1], (1, 1))
            first = _computed_place(places, self.position)
            starts = [first + lane * places.strides[-1] for lane in range(0, self.lanes, run)]
        else:
            starts = self.starts(view, run)
        return joined([memory.load(start, adjacent).spread(run) for start in starts]).resized(32)

    def places(self, view: View) -> Value:
        """The place of each lane's element."""
        if isinstance(view.places, Strided) and self._computes(view.places, 1):
            return joined([start.resized(32) for start in self.starts(view, 1)])
        return self.constant(view.indices().astype(np.int32)).load(self.position, self.lanes)
