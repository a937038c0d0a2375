"""Table reads on AArch64: a byte lookup in four registers, once for the low bytes and once for the high."""

from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Memory, Value
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.across_rows import BlockFields
from icosa.backends.kernels.maps import bit_fields
from icosa.backends.kernels.tiled import RowTile, TiledKernel
from icosa.ir.encodings import kernel
from icosa.ir.types import Array

_LOW, _HIGH, _NEGATIVE, _OPPOSED = range(3, 7)  # the bits of a block's last byte, above e. Each later term has a sign


def _lookup(index: Value, *registers: Value) -> Value:
    """Reads the registers as one table of bytes. An index beyond them gives zero."""
    return index.code.call(f"llvm.aarch64.neon.tbl{len(registers)}.{index.suffix}", index.raw.type, *registers, index)


class NeonMachine(Machine):
    def pause(self) -> None:
        self.code.call("llvm.aarch64.hint", None, self.code.constant(1))


class NeonKernel(TiledKernel):
    """Each component has its own table. A record has a byte for each term, and one for the rest, of 8 blocks."""

    lanes, table_size = 8, 4 * kernel.TABLE_SIZE
    record_sizes: ClassVar[dict[int, int]] = {2: 24, 3: 32}

    def row_tiles(self) -> list[RowTile]:
        return [RowTile(lanes=16, fewest=9)]

    def pack(self, codes: Array) -> Array:
        axes, negative, opposed, m, shift = kernel.decode(codes, self.alphabet)
        rest = bit_fields((shift - self.alphabet.shifts[-1], 3), (m, 2), *((sign, 1) for sign in (negative, *opposed)))
        return np.hstack([*axes, rest.astype(np.uint8)])

    def plane_lookup(self, plane: Memory, order: list[int]) -> Value:
        return _lookup(self.byte_order(plane.code, order), plane.of(8).load(0, 16)).viewed(16)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for start in range(0, kernel.TABLE_SIZE, 16):
            parts = [
                self.table_entries(planes, kernel.table_terms()[first : first + 8]) for first in (start, start + 8)
            ]
            registers = [x.viewed(8) for x in (*parts, *(-part for part in parts))]
            for c, byte in np.ndindex(self.components, 2):
                index = table.code.vector(2 * self.component_order(c, 16) + byte, 8)
                table.of(8).store((2 * c + byte) * kernel.TABLE_SIZE + start, _lookup(index, *registers))

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        size = 8 * self.alphabet.terms
        indices = [record.load(start, min(size - start, 16)) for start in range(0, size, 16)]  # of two terms or one
        word = record.load(size, 8).resized(16, signed=False)
        shift = (word & 7) + self.alphabet.shifts[-1]
        terms = []
        for c in range(self.components):
            starts = ((2 * c + byte) * kernel.TABLE_SIZE for byte in (0, 1))
            halves = [[table.of(8).load(at + 16 * n, 16) for n in range(4)] for at in starts]
            entries = []
            for index in indices:
                low, high = (_lookup(index, *registers) for registers in halves)
                orders = np.arange(index.lanes).reshape(-1, 8, 1) + np.array([0, index.lanes])
                entries += [low.shuffled(order.ravel(), high).viewed(16) for order in orders]
            signed = [word.has_bit(bit).choose(-v, v) for bit, v in enumerate(entries[1:], _OPPOSED)]
            term = self.divided(self.alphabet.weighted([entries[0], *signed]), shift)
            terms.append(word.has_bit(_NEGATIVE).choose(-term, term))
        return terms, word.has_bit(_HIGH), word.has_bit(_LOW)

    def block_fields(self, record: Memory) -> BlockFields:
        *axes, rest = (record.load(8 * n, 8).resized(16, signed=False) for n in range(self.alphabet.terms + 1))
        negative, *opposed = ((rest >> bit) & 1 for bit in range(_NEGATIVE, _NEGATIVE + len(axes)))
        return BlockFields(axes, [rest & 0, *opposed], negative, (rest >> _LOW) & 3, rest & 7)
