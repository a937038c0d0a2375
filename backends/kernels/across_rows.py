"""The kernel for many rows of a map with a static route. Each lane holds a row, so a table read is a plain load.

    turn the inputs, so that each component of each block is one vector
    for each group of outputs that share a route
        for each run of 8 inputs:  build their tables, with a vector for every signed axis
            for each vector of outputs:  decode 8 records into the addresses that their blocks read
                for each of those outputs:  add 8 terms in 16 bits, then widen
        turn the sums back into rows

It reads the records of the one-row kernel that owns it, and writes the same layout, so weights are held once.
"""

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from icosa.backends.codegen.code import Memory, Value, Variable, joined
from icosa.backends.kernels.maps import AddConstant, Row
from icosa.backends.kernels.wide_sums import WideSums
from icosa.geometry.icosian.alphabet import Alphabet
from icosa.ir.encodings import kernel, mantissa
from icosa.ir.encodings.kernel import RUN
from icosa.ir.types import Array

if TYPE_CHECKING:
    from icosa.backends.kernels.tiled import TiledKernel

_SIGN_BIT = 7  # of an entry's number, above its cell
_ENTRIES = (2 << _SIGN_BIT) + 7  # in a table. The odd few keep the tables of a run out of each other's cache sets
_SCALE_WORDS = 8
_SHIFT, _ROUNDING, _HIGH, _LOW = 0, 2, 3, 4  # the words of a scale. The shift takes 64 bits
_AHEAD, _LINE = 2048, 64  # how many bytes ahead the weights are prefetched, and how many at a time


class Groups(NamedTuple):
    """Some adjacent groups of outputs, as the operands of a function that maps share."""

    weights: Memory
    routes: Memory
    number: Value
    runs: Value  # of each group
    size: Value  # the words of a group's results
    weight_bytes: Value  # of each group


class Rows(NamedTuple):
    blocks: Value  # in each row of input
    number: Value  # of rows: at least one, and at most a vector's lanes
    x_stride: Value  # bytes from one row to the next
    y_stride: Value


class BlockFields(NamedTuple):
    """The blocks of a record, each in a 16-bit lane. Flags are 0 or 1."""

    cells: list[Value]  # of each term, as `TiledKernel.cells` numbers them
    negated: list[Value]  # whether each cell's entry is negated, in the sum that is shifted
    negative: Value  # whether that is negated after the shift
    m: Value
    e: Value


@cache
def _scales(alphabet: Alphabet, unbiased: bool) -> Array:
    """`[negative, m, e, word]`: what a block needs besides its entries, with a copy for each half of a word."""
    negative, m, e = np.indices((2, 4, 8))
    scales = np.zeros((*m.shape, _SCALE_WORDS), np.int32)
    scales[..., _SHIFT] = e + alphabet.shifts[-1]
    scales[..., _ROUNDING] = kernel.roundings(alphabet, unbiased)[negative, e] * 0x10001
    scales[..., _HIGH], scales[..., _LOW] = mantissa.bit_masks(m)
    return scales


def _entry(cell: Value, is_negated: Value, component: int) -> Value:
    """The number of the table entry that gives one component of a product. A quaternion map's cells are its axes."""
    for unit in np.flatnonzero(kernel.COMPONENT_SIGNS[component] < 0):
        is_negated ^= (cell & 3).equals(int(unit)).resized(16)
    return (cell ^ component) | (is_negated << _SIGN_BIT)


def _transposed(vectors: list[Value]) -> list[Value]:
    """Four vectors of words, with each 4 x 4 square that lies across them transposed."""
    lanes = vectors[0].lanes
    squares = np.arange(0, lanes, 4)[:, None]

    def mixed(first: Value, second: Value, order: list[int]) -> list[Value]:
        """Takes words from the lower half of each square's row, and then likewise from the upper half."""
        return [first.shuffled((squares + order + start).ravel(), second) for start in (0, 2)]

    by_word, by_two_words = [0, lanes, 1, lanes + 1], [0, 1, lanes, lanes + 1]
    upper, lower = mixed(vectors[0], vectors[1], by_word), mixed(vectors[2], vectors[3], by_word)
    return [*mixed(upper[0], lower[0], by_two_words), *mixed(upper[1], lower[1], by_two_words)]


class AcrossRows:
    """The first half of the rows takes the even lanes, and the second half the odd ones."""

    def __init__(self, owner: TiledKernel, lanes: int) -> None:
        self.owner, self.lanes, self.alphabet = owner, lanes, owner.alphabet
        self.table_size = _ENTRIES * lanes  # 16-bit words
        self.address_size = (self.alphabet.terms + 1) * owner.lanes  # 16-bit words for one component of one record
        addresses = owner.components * self.address_size
        # Scratch holds the tables, addresses and rows' offsets, then a group's sums, then the inputs and a spare one.
        self.fixed_words = RUN * (self.table_size + addresses) // 2 + 4 * lanes
        self.scratch_size = self.fixed_words + lanes * (owner.components * owner.width + 2 * (owner.blocks + 1))

    def emit(self, constant: AddConstant, groups: Groups, first: Row, rows: Rows, scratch: Memory) -> None:
        scales = constant(_scales(self.alphabet, self.owner.unbiased))
        name = f"{type(self.owner).__name__}_{self.owner.kind}_{self.lanes}_rows"
        scratch.code.outlined(name, self._loops, first.x, first.y, scratch, scales, *groups, *rows)

    def _loops(self, x: Memory, y: Memory, scratch: Memory, scales: Memory, *rest: Any) -> None:
        code, groups, rows = x.code, Groups(*rest[: len(Groups._fields)]), Rows(*rest[len(Groups._fields) :])
        tables = scratch.of(16)
        addresses = tables + RUN * self.table_size
        x_offsets = (addresses + self.owner.components * RUN * self.address_size).of(64)
        y_offsets, sums = x_offsets + self.lanes, scratch + self.fixed_words
        inputs = (sums + groups.size.times(self.lanes)).of(16)

        self._store_offsets(x_offsets, rows.x_stride, rows.number)
        self._store_offsets(y_offsets, rows.y_stride, rows.number)
        self._turn_inputs(x, x_offsets, rows.blocks, inputs)
        route_at, weights_at, y_at = (Variable(code.index(0)) for _ in range(3))
        with code.loop(groups.number):
            with code.loop(groups.size) as output:
                self._sums_of(sums, output).start(groups.runs)
            with code.loop(groups.runs):
                route = groups.routes + route_at.advance(RUN)
                with code.loop(RUN) as k:
                    self._store_table(inputs + route.load(k).times(4 * self.lanes), tables + k.times(self.table_size))
                with code.loop(groups.size, self.owner.lanes * self.owner.components) as first_output:
                    self._decode(groups.weights + weights_at.advance(RUN * self.owner.record_size), addresses)
                    self._add_runs(addresses, tables, scales, sums + first_output.times(self.lanes))
            self._turn_sums(sums, groups.size, y + y_at.advance(groups.size), y_offsets)

    def _sums_of(self, sums: Memory, output: Value) -> WideSums:
        return WideSums(sums + output.times(self.lanes), self.lanes)

    def _store_offsets(self, offsets: Memory, stride: Value, count: Value) -> None:
        """The bytes from the first row to each lane's. Spare lanes repeat the last row, which does no harm."""
        code = offsets.code
        offset = Variable(code.index(0))
        with code.loop(self.lanes) as lane:
            offsets.store(lane, offset.advance((lane < count - 1).choose(stride, 0)))

    def _turn_inputs(self, x: Memory, offsets: Memory, blocks: Value, inputs: Memory) -> None:
        code, half = x.code, self.lanes // 2
        with code.loop(blocks) as block:
            own = (x + (block << 2)).of(8)
            by_row = [(own + offsets.load(row)).of(32).load(0, 4) for row in range(self.lanes)]
            even, odd = ([joined(by_row[start + n : start + half : 4]) for n in range(4)] for start in (0, half))
            both = [(lower & 0xFFFF) | (upper << 16) for lower, upper in zip(even, odd, strict=True)]
            for component, vector in enumerate(_transposed(both)):
                inputs.store(((block << 2) + component).times(self.lanes), vector.viewed(16))
        inputs.store(blocks.times(4 * self.lanes), code.constant(0, 16, 4 * self.lanes))

    def _store_table(self, block: Memory, table: Memory) -> None:
        scaled = [kernel.scalings(block.load(c * self.lanes, self.lanes), self.owner.unbiased) for c in range(4)]
        for terms, cell, flipped in zip(kernel.table_terms(), *self.owner.cells(), strict=False):
            entry = table.code.constant(0, 16, self.lanes)
            for kind, component, sign in terms:
                entry = entry + scaled[component][kind] if sign > 0 else entry - scaled[component][kind]
            for is_negated, value in ((flipped, entry), (not flipped, -entry)):
                table.store((int(cell) | (int(is_negated) << _SIGN_BIT)) * self.lanes, value)

    def _decode(self, records: Memory, addresses: Memory) -> None:
        """For each component and record: the byte offsets of each term's entries, and then those of the scales."""
        with records.code.loop(RUN) as k:
            record, own = records + k.times(self.owner.record_size), addresses + k.times(self.address_size)
            for line in range(0, self.owner.record_size, _LINE):
                record.prefetch(_AHEAD + line)
            cells, negated, negative, m, e = self.owner.block_fields(record)
            scale = (((negative << 2) | m) << 3) | e
            for c in range(self.owner.components):
                entries = [_entry(cell, sign ^ negative, c) for cell, sign in zip(cells, negated, strict=True)]
                offsets = [*(entry.times(2 * self.lanes) for entry in entries), scale.times(4 * _SCALE_WORDS)]
                for number, offset in enumerate(offsets):
                    own.store(c * RUN * self.address_size + number * self.owner.lanes, offset)

    def _add_runs(self, addresses: Memory, tables: Memory, scales: Memory, sums: Memory) -> None:
        """Adds a run to the sums of each output of a record. Its even lanes hold the first half of them."""
        code, outputs, components = tables.code, self.owner.lanes, self.owner.components
        with code.loop(components) as c, code.loop(outputs) as lane:
            output = (lane >> 1) + (lane & 1).times(outputs // 2)
            own = addresses + c.times(RUN * self.address_size) + lane
            self._add_run(own, tables, scales, self._sums_of(sums, output.times(components) + c))

    def _add_run(self, addresses: Memory, tables: Memory, scales: Memory, wide: WideSums) -> None:
        every = if_high = if_low = wide.narrow_zero()
        for k in range(RUN):
            places = range(k * self.address_size, (k + 1) * self.address_size, self.owner.lanes)
            *offsets, scale_offset = (addresses.load(place).resized(64, signed=False) for place in places)
            table, scale = (tables + k * self.table_size).of(8), (scales.of(8) + scale_offset).of(32)
            entries = [(table + offset).of(16).load(0, self.lanes) for offset in offsets]
            rounding, high, low = (scale.load(n).spread(self.lanes // 2).viewed(16) for n in (_ROUNDING, _HIGH, _LOW))
            term = self.owner.shifted_alike(self.alphabet.weighted(entries) + rounding, scale + _SHIFT)
            every, if_high, if_low = every + term, if_high + (term & high), if_low + (term & low)
        wide.add([every, if_high, if_low])

    def _turn_sums(self, sums: Memory, outputs: Value, y: Memory, offsets: Memory) -> None:
        half = self.lanes // 2
        with y.code.loop(outputs, 4) as first:
            even, odd = zip(*(self._sums_of(sums, first + n).even_and_odd() for n in range(4)), strict=True)
            for start, vectors in ((0, even), (half, odd)):
                for n, vector in enumerate(_transposed(list(vectors))):
                    for square in range(0, half, 4):
                        row = (y + first).of(8) + offsets.load(start + square + n)
                        row.of(32).store(0, vector.shuffled(range(square, square + 4)))
