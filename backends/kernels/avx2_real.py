"""A real map's table reads on AVX2, for 32 blocks at once.

A byte shuffle reads 16 entries, and a table has 60. So an entry is taken as the sum of two from the short tables of
geometry/icosian/grids.py: four shuffles give both bytes of both, for 32 blocks.

A record has 32 control bytes, and then 32 bytes for each term. Signs are applied by vpsignw, which looks at the top
bit of a word. A load from one byte earlier brings the other 16 bytes of a vector to that place, at no cost.
"""

from collections.abc import Callable
from functools import cache
from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Memory, Value, joined
from icosa.backends.kernels.across_rows import BlockFields
from icosa.backends.kernels.x86 import (
    Avx2Reads,
    average,
    divided,
    low_then_high_bytes,
    shuffle_bytes,
    signed,
    unpacked,
)
from icosa.geometry.icosian.grids import grids
from icosa.ir.encodings import kernel
from icosa.ir.types import Array

# A term's byte is a cell of the grids, under a bit that says to negate it. A control byte has these bits, above a count
# for `divided`. The last two are set where the mantissa's bit is clear.
_NEGATIVE, _NOT_HIGH, _NOT_LOW = 7, 6, 5
_COUNT_MASK = 31


def _in_cell_order(lanes: Array) -> Array:
    """A byte for each of 32 lanes, with each put where `unpacked` takes it from."""
    return lanes.view(np.uint64).take([0, 2, 1, 3], -1).view(np.uint8)


def _in_flag_order(lanes: Array) -> Array:
    """The same, with lane n in the upper byte of word n, and lane 16 + n in the lower one."""
    return np.asarray((lanes[..., :16].astype("<u2") << 8) | lanes[..., 16:]).view(np.uint8)


def _halves(vector: Value) -> list[Value]:
    return [vector.shuffled(range(start, start + 16)) for start in (0, 16)]


@cache
def _short_tables() -> list[list[list[kernel.Term]]]:
    return [kernel.real_part_terms(entries) for entries in (grids().rows, grids().columns)]


class RealAvx2Kernel(Avx2Reads):
    lanes, table_size = 32, 32
    record_sizes: ClassVar[dict[int, int]] = {2: 96, 3: 128}

    def cells(self) -> tuple[Array, Array]:
        return grids().cells, grids().flipped

    def pack(self, codes: Array) -> Array:
        axes, negative, opposed, m, shift = kernel.decode(codes, self.alphabet)
        count = shift.astype(np.uint8) - self.unbiased
        count[:, ::2] += 16
        control = count | ((m.astype(np.uint8) ^ 3) << _NOT_LOW) | (negative.view(np.uint8) << _NEGATIVE)
        planes = [_in_flag_order(control)]
        for axis, differs in zip(axes, [np.zeros_like(negative), *opposed], strict=True):
            cells, is_flipped = (kernel.looked_up(table, axis) for table in self.cells())
            planes.append(_in_cell_order(cells) | _in_flag_order((is_flipped ^ differs).view(np.uint8) << 7))
        return np.hstack(planes)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for start, entries in zip((0, 16), _short_tables(), strict=True):
            table.store(start, low_then_high_bytes(self.table_entries(planes, entries)))

    def _entries(self, plane: Memory, table: Memory) -> list[Value]:
        """One term's signed entries, for each half of the lanes."""
        cells = plane.load(0, 32)
        parts = []
        for start, index in ((0, cells), (32, cells.viewed(16).logical_shift(3).viewed(8))):
            low, high = (shuffle_bytes(joined([table.of(8).load(start + at, 16)] * 2), index & 15) for at in (0, 16))
            parts.append([unpacked(low, high, half) for half in (0, 1)])
        return [signed(parts[0][half] + parts[1][half], (plane + -half).of(16).load(0, 16)) for half in (0, 1)]

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        """The mantissa's conditions are words whose sign is negative where the bit is clear."""
        entries = [self._entries(record + 32 * (1 + term), table) for term in range(self.alphabet.terms)]
        control = record.of(16).load(0, 16)
        flags = joined([control, control << 8])
        terms = []
        for half, own_flags in enumerate(_halves(flags)):
            even, odd = ((record + (at - half)).of(32).load(0, 8) & _COUNT_MASK for at in (1, 3))
            product = self.alphabet.weighted([term[half] for term in entries])
            terms.append(signed(divided(product, even, odd, self.unbiased), own_flags))
        return [joined(terms)], flags << (_NEGATIVE - _NOT_HIGH), flags << (_NEGATIVE - _NOT_LOW)

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        """It subtracts the term where the condition fails, which takes no mask. `run_sums` makes up for that."""
        return total + joined([signed(*half) for half in zip(_halves(term), _halves(condition), strict=True)])

    def run_sums(self, every: Value, if_high: Value, if_low: Value) -> list[Value]:
        """The mean of every term's sum and a signed sum is the sum of the terms that were added to both."""
        odd_lanes = every.code.constant(-1 << 31, 32, 16).viewed(16)  # they take the bias that even lanes have
        unsigned = [_halves(part ^ odd_lanes) for part in (every, if_high, if_low)]
        means = (joined([average(*half) for half in zip(unsigned[0], part, strict=True)]) for part in unsigned[1:])
        return [every, *(mean ^ odd_lanes for mean in means)]

    def block_fields(self, record: Memory) -> BlockFields:
        def in_lanes(vector: Value, order: Callable[[Array], Array]) -> Value:
            return vector.shuffled(order(np.arange(32, dtype=np.uint8)).argsort()).resized(16, signed=False)

        control, *planes = (record.load(32 * n, 32) for n in range(1 + self.alphabet.terms))
        flags = in_lanes(control, _in_flag_order)
        cells = [in_lanes(plane, _in_cell_order) & 127 for plane in planes]
        signs = [in_lanes(plane, _in_flag_order) >> 7 for plane in planes]
        m, e = ((flags >> _NOT_LOW) & 3) ^ 3, self.exponent(flags)
        return BlockFields(cells, signs, flags >> _NEGATIVE, m, e)
