"""Table reads on AVX-512, by word permutes."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Memory, Value
from icosa.backends.kernels.across_rows import BlockFields
from icosa.backends.kernels.maps import MapKernel, bit_fields
from icosa.backends.kernels.tiled import RowTile
from icosa.backends.kernels.x86 import X86Kernel, permute_words
from icosa.ir.encodings import kernel
from icosa.ir.graph import Node
from icosa.ir.types import Array


def _records(axes: Sequence[Array], shift: Array, *masks: Array) -> Array:
    words = bit_fields((axes[0], 6), (axes[1], 6), (shift, 4)).astype("<u2").view(np.uint8)
    return np.hstack([words, *(np.packbits(bits != 0, -1, "little") for bits in masks), *axes[2:]])


class Avx512Kernel(X86Kernel):
    """Each component has its own table of 64 words, in two registers. One permute reads it for 32 blocks.

    A record is 32 words (axis, axis, shift), and 32-bit masks for the mantissa's bits and each term's sign. That is
    20 bits a pair. A triple's record ends with a byte for each third axis.
    """

    lanes, table_size = 32, 4 * kernel.TABLE_SIZE
    record_sizes: ClassVar[dict[int, int]] = {2: 80, 3: 116}

    def row_tiles(self) -> list[RowTile]:
        """A quaternion map's components share the work of decoding here, so it gains nothing."""
        return [RowTile(lanes=32, fewest=26)] if self.components == 1 else []

    def pack(self, codes: Array) -> Array:
        axes, negative, opposed, m, shift = kernel.decode(codes, self.alphabet)
        return _records(axes, shift, m & 2, m & 1, negative, *opposed)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for start in (0, 32):
            entries = self.table_entries(planes, kernel.table_terms()[start : start + 32])
            for c in range(self.components):
                table.store(c * kernel.TABLE_SIZE + start, entries.shuffled(self.component_order(c, 32), -entries))

    def _loaded(self, record: Memory) -> tuple[list[Value], Value, list[Value]]:
        """Each term's axis, in the low six bits of a word, then the shift and the masks."""
        word = record.of(16).load(0, 32)
        axes = [word, word.logical_shift(6)]
        if self.alphabet.terms == 3:
            axes.append(record.load(self.record_size - 32, 32).resized(16, signed=False))
        masks = [record.of(32).load(16 + n).viewed(1) for n in range(2 + self.alphabet.terms)]
        return axes, word.logical_shift(12), masks

    def block_fields(self, record: Memory) -> BlockFields:
        axes, shift, masks = self._loaded(record)
        high, low, negative, *opposed = (mask.resized(16) for mask in masks)
        e = shift - self.alphabet.shifts[-1]
        return BlockFields([axis & 63 for axis in axes], [e & 0, *opposed], negative, (high << 1) | low, e)

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        """Each stage is emitted for all four components before the next, which the processor overlaps better."""
        axes, shift, (high, low, negative, *opposed) = self._loaded(record)
        tables = [[table.load(c * kernel.TABLE_SIZE + start, 32) for start in (0, 32)] for c in range(self.components)]
        first, *later = ([permute_words(a, b, i) for a, b in tables] for i in axes)
        first = [self.first_signed(record, v) for v in first]
        later = [[differs.choose(-v, v) for v in term] for term, differs in zip(later, opposed, strict=True)]
        products = [self.alphabet.weighted(entries) for entries in zip(first, *later, strict=True)]
        terms = [self.divided(product, shift) for product in products]
        return [negative.choose(-term, term) for term in terms], high, low

    def first_signed(self, record: Memory, value: Value) -> Value:
        """Gives g1's entry its sign. Here each component's table holds its signs already."""
        return value


class NarrowAvx512Kernel(Avx512Kernel):
    """For groups that would leave most of a vector empty. Each component of each output has a lane to itself.

    All read the first component's table, which takes half as long to build. One more mask holds g1's sign in it.
    """

    table_size = kernel.TABLE_SIZE
    record_sizes: ClassVar[dict[int, int]] = {2: 84, 3: 120}

    def row_tiles(self) -> list[RowTile]:
        return []

    def regroup(self) -> None:
        """A code carries its lane's component above its own bits."""
        tags = np.arange(4, dtype=np.uint32)[:, None] << self.alphabet.bits
        self.codes = (self.codes[:, None] | tags).reshape(4 * self.outputs, -1)
        self.outputs, self.components = 4 * self.outputs, 1

    def pack(self, codes: Array) -> Array:
        c, own_codes = np.divmod(codes, 1 << self.alphabet.bits)
        axes, negative, opposed, m, shift = kernel.decode(own_codes, self.alphabet)
        first, *later = (kernel.COMPONENT_SIGNS[c, axis & 3] < 0 for axis in axes)
        entries = [axis ^ c.astype(np.uint8) for axis in axes]
        return _records(entries, shift, m & 2, m & 1, negative, *np.bitwise_xor(opposed, later), first)

    def first_signed(self, record: Memory, value: Value) -> Value:
        return record.of(32).load(18 + self.alphabet.terms).viewed(1).choose(-value, value)


def avx512_kernel(node: Node, parts: int, rows: int) -> MapKernel:
    outputs = node.weights.shape[0]
    width = outputs // node.route.shape[0] if node.attributes["route"] == "static" else outputs
    narrow = node.attributes["components"] == 4 and min(outputs, 8) <= width <= 24  # narrower groups are merged
    return (NarrowAvx512Kernel if narrow else Avx512Kernel)(node, parts, rows)
