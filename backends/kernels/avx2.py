"""A quaternion map's table reads on AVX2, by byte shuffles. A real map's are in avx2_real.py."""

from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Memory, Value, joined
from icosa.backends.kernels.across_rows import BlockFields
from icosa.backends.kernels.maps import bit_fields
from icosa.backends.kernels.x86 import Avx2Reads, divided, low_then_high_bytes, shuffle_bytes, signed, unpacked
from icosa.ir.encodings import kernel
from icosa.ir.types import Array

_SHIFT, _MANTISSA, _NEGATIVE, _FIRST_SIGNS, _SECOND_SIGNS = 1, 5, 7, 8, 12  # where the fields of a word start


def _negated_components(axis: Array) -> Array:
    """Bit c says that component c of the product with this axis is a negated table entry."""
    masks = ((kernel.COMPONENT_SIGNS < 0) << np.arange(4)[:, None]).sum(0).astype(np.uint8)
    return np.asarray(masks[axis & 3])


def _swapped(reads: list[Value], index: Value) -> list[Value]:
    """Given the bytes read for each unit, gives those of each component. Bits 5 and 6 of an index byte are its unit."""
    for bit in (0, 1):
        swap = (index.viewed(16) << (2 - bit)).viewed(8) < 0
        reads = [swap.choose(reads[unit ^ (1 << bit)], reads[unit]) for unit in range(4)]
    return reads


def _side_by_side(first: Array, second: Array) -> Array:
    """Two sets of 16 bytes, as `unpacked` takes them apart."""
    return np.stack([first.reshape(-1, 2, 8), second.reshape(-1, 2, 8)], 2).reshape(-1, 32)


class Avx2Kernel(Avx2Reads):
    """A byte shuffle has 16 entries, so it picks the coset, and two conditional swaps apply its unit.

    A record is 32 index bytes, for g1 and g2 of 16 blocks, and 16 words of signs, mantissa and shift. A triple's then
    has g3's index bytes beside bytes of its signs.
    """

    lanes, table_size = 16, kernel.TABLE_SIZE
    record_sizes: ClassVar[dict[int, int]] = {2: 64, 3: 96}

    def pack(self, codes: Array) -> Array:
        axes, negative, opposed, m, shift = kernel.decode(codes, self.alphabet)
        indices = [(axis >> 2) | ((axis & 3) << 5) for axis in axes]
        signs = [
            _negated_components(axis) ^ (np.uint8(15) * flip)
            for axis, flip in zip(axes, [np.zeros_like(negative), *opposed], strict=True)
        ]
        # The lowest bit is always set: vpsignw would take a zero word to mean zero.
        words = bit_fields(
            (np.ones_like(m), 1), (shift - self.unbiased, 4), (m, 2), (negative, 1), (signs[0], 4), (signs[1], 4)
        )
        parts = [_side_by_side(*indices[:2]), words.astype("<u2").view(np.uint8)]
        if self.alphabet.terms == 3:
            parts.append(_side_by_side(indices[2], (signs[2] << 4) | 1))
        return np.hstack(parts)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for unit in range(4):
            entries = self.table_entries(planes, kernel.table_terms()[unit::4])
            table.store(16 * unit, low_then_high_bytes(entries))

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        def read(index: Value, byte: int) -> list[Value]:
            return [shuffle_bytes(joined([table.of(8).load(32 * u + 16 * byte, 16)] * 2), index) for u in range(4)]

        thirds: list[list[Value]] = [[]] * 4  # they come first, which spills fewer registers
        if self.alphabet.terms == 3:  # a lone term fills half a vector of bytes, so it is swapped as words
            index = record.load(64, 32)
            words = [unpacked(*both, 0).viewed(8) for both in zip(read(index, 0), read(index, 1), strict=True)]
            by_component, signs = _swapped(words, unpacked(index, index, 0)), unpacked(index, index, 1)
            thirds = [[signed(v3.viewed(16), signs, _SECOND_SIGNS + c)] for c, v3 in enumerate(by_component)]

        index, word = record.load(0, 32), record.of(16).load(16, 16)
        lows, highs = (_swapped(read(index, byte), index) for byte in (0, 1))
        entries = []  # of each component, for each term
        for c, third in enumerate(thirds):
            v1, v2 = (unpacked(lows[c], highs[c], half) for half in (0, 1))
            entries.append(
                [signed(v1, word, _FIRST_SIGNS + c) if c else v1, signed(v2, word, _SECOND_SIGNS + c), *third]
            )

        pairs = word.viewed(32)
        counts = ((pairs >> _SHIFT) & 15) + 16, (pairs >> (16 + _SHIFT)) & 15
        terms = [
            signed(divided(self.alphabet.weighted(own), *counts, self.unbiased), word, _NEGATIVE) for own in entries
        ]
        high, low = ((word << (15 - bit)) >> 15 for bit in (_MANTISSA + 1, _MANTISSA))
        return terms, high, low

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        return total + (term & condition)

    def block_fields(self, record: Memory) -> BlockFields:
        """The first component's entries are never negated, so its signs are the terms' own."""
        index, word = record.load(0, 32), record.of(16).load(16, 16)
        indices, signs = [unpacked(index, index, half) for half in (0, 1)], [word & 0, word]
        if self.alphabet.terms == 3:
            third = record.load(64, 32)
            indices.append(unpacked(third, third, 0))
            signs.append(unpacked(third, third, 1))
        axes = [((index & 15) << 2) | ((index >> 5) & 3) for index in indices]
        negated = [(sign >> _SECOND_SIGNS) & 1 for sign in signs]
        return BlockFields(
            axes, negated, (word >> _NEGATIVE) & 1, (word >> _MANTISSA) & 3, self.exponent(word >> _SHIFT)
        )
