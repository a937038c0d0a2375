"""Table reads on AArch64: a byte lookup in four registers, once for the low bytes and once for the high."""

import numpy as np

from icosa.backends.codegen.code import Memory, Value, integer_type
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import bit_fields
from icosa.backends.kernels.tiled import TiledKernel
from icosa.ir.encodings import kernel
from icosa.ir.types import Array

_LOW, _HIGH, _NEGATIVE, _OPPOSED = range(4, 8)  # the bits of a block's third byte, above its shift


def _lookup(index: Value, *registers: Value) -> Value:
    """Reads the registers as one table of bytes. An index beyond them gives zero."""
    return index.code.call(f"llvm.aarch64.neon.tbl{len(registers)}.v16i8", integer_type(8, 16), *registers, index)


class NeonMachine(Machine):
    def pause(self) -> None:
        self.code.call("llvm.aarch64.hint", None, self.code.constant(1))


class NeonKernel(TiledKernel):
    """Each component has its own table. A record has a byte for g1, g2 and the rest of each of 8 blocks."""

    lanes, table_size, record_size = 8, 4 * kernel.TABLE_SIZE, 24

    def pack(self, codes: Array) -> Array:
        first, second, negative, opposed, m, shift = kernel.decode(codes)
        return np.hstack([first, second, bit_fields((shift, 4), (m, 2), (negative, 1), (opposed, 1)).astype(np.uint8)])

    def plane_lookup(self, plane: Memory, order: list[int]) -> Value:
        return _lookup(self.byte_order(plane.code, order), plane.of(8).load(0, 16)).viewed(16)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for start in range(0, kernel.TABLE_SIZE, 16):
            parts = [self.table_entries(planes, range(first, first + 8)) for first in (start, start + 8)]
            registers = [x.viewed(8) for x in (*parts, *(-part for part in parts))]
            for c, byte in np.ndindex(self.components, 2):
                index = table.code.vector(2 * self.component_order(c, 16) + byte, 8)
                table.of(8).store((2 * c + byte) * kernel.TABLE_SIZE + start, _lookup(index, *registers))

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        index, word = record.load(0, 16), record.load(16, 8).resized(16, signed=False)
        terms = []
        for c in range(self.components):
            starts = ((2 * c + byte) * kernel.TABLE_SIZE for byte in (0, 1))
            low, high = (_lookup(index, *(table.of(8).load(at + 16 * n, 16) for n in range(4))) for at in starts)
            v1, v2 = (low.shuffled((np.arange(8)[:, None] + [g, g + 16]).ravel(), high).viewed(16) for g in (0, 8))
            term = ((v1 << 2) + word.has_bit(_OPPOSED).choose(-v2, v2)) >> (word & 15)
            terms.append(word.has_bit(_NEGATIVE).choose(-term, term))
        return terms, word.has_bit(_HIGH), word.has_bit(_LOW)
