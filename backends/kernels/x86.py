"""Table reads on x86: word permutes on AVX-512, byte shuffles on AVX2."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Code, Memory, Value, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import MapKernel, bit_fields
from icosa.backends.kernels.tiled import TiledKernel
from icosa.ir.encodings import kernel
from icosa.ir.graph import Node
from icosa.ir.types import Array

_SHIFT, _MANTISSA, _NEGATIVE, _FIRST_SIGNS, _SECOND_SIGNS = 1, 5, 7, 8, 12  # where the fields of an AVX2 word start


def _instruction(name: str, first: Value, *rest: Value | Memory) -> Value:
    return first.code.call(f"llvm.x86.{name}", first.raw.type, first, *rest)


def _shuffle_bytes(table: Value, index: Value) -> Value:
    return _instruction("avx512.pshuf.b.512" if table.lanes == 64 else "avx2.pshuf.b", table, index)


def _negated_components(axis: Array) -> Array:
    """Bit c says that component c of the product with this axis is a negated table entry."""
    masks = ((kernel.COMPONENT_SIGNS < 0) << np.arange(4)[:, None]).sum(0).astype(np.uint8)
    return np.asarray(masks[axis & 3])


class X86Machine(Machine):
    """It works on several registers at a time, because a shift-and-add product is one long chain of latencies."""

    def __init__(self, code: Code, register_lanes: int, registers: int) -> None:
        super().__init__(code, register_lanes * registers)
        self.register_lanes = register_lanes

    def pause(self) -> None:
        self.code.call("llvm.x86.sse2.pause", None)

    def gather(self, table: Memory, index: Value) -> Value:
        lanes, code = self.register_lanes, self.code
        if index.lanes % lanes or lanes == 1:
            return super().gather(table, index)
        name, mask_bits = ("avx512.mask.gather.dpi.512", 1) if lanes == 16 else ("avx2.gather.d.d.256", 32)
        mask, scale = code.constant(-1, mask_bits, lanes), code.constant(4, 32 if lanes == 16 else 8)
        parts = (index.shuffled(range(start, start + lanes)) for start in range(0, index.lanes, lanes))
        return joined([_instruction(name, code.constant(0, 32, lanes), table, part, mask, scale) for part in parts])


class _X86Kernel(TiledKernel):
    def plane_lookup(self, plane: Memory, order: list[int]) -> Value:
        index = self.byte_order(plane.code, order)
        return _shuffle_bytes(joined([plane.load(0, 8)] * (self.lanes // 8)).viewed(8), index).viewed(16)


def _records(axes: Sequence[Array], shift: Array, *masks: Array) -> Array:
    words = bit_fields((axes[0], 6), (axes[1], 6), (shift, 4)).astype("<u2").view(np.uint8)
    return np.hstack([words, *(np.packbits(bits != 0, -1, "little") for bits in masks), *axes[2:]])


class Avx512Kernel(_X86Kernel):
    """Each component has its own table of 64 words, in two registers. One permute reads it for 32 blocks.

    A record is 32 words (axis, axis, shift), and 32-bit masks for the mantissa's bits and each term's sign. That is
    20 bits a pair. A triple's record ends with a byte for each third axis.
    """

    lanes, table_size = 32, 4 * kernel.TABLE_SIZE
    record_sizes: ClassVar[dict[int, int]] = {2: 80, 3: 116}

    def pack(self, codes: Array) -> Array:
        axes, negative, opposed, m, shift = kernel.decode(codes, self.alphabet)
        return _records(axes, shift, m & 2, m & 1, negative, *opposed)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for start in (0, 32):
            entries = self.table_entries(planes, range(start, start + 32))
            for c in range(self.components):
                table.store(c * kernel.TABLE_SIZE + start, entries.shuffled(self.component_order(c, 32), -entries))

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        """Each stage is emitted for all four components before the next, which the processor overlaps better."""
        word = record.of(16).load(0, 32)
        high, low, negative, *opposed = (record.of(32).load(16 + n).viewed(1) for n in range(2 + self.alphabet.terms))
        axes, shift = [word, word.logical_shift(6)], word.logical_shift(12)
        if self.alphabet.terms == 3:
            axes.append(record.load(self.record_size - 32, 32).resized(16, signed=False))
        tables = [[table.load(c * kernel.TABLE_SIZE + start, 32) for start in (0, 32)] for c in range(self.components)]
        first, *later = ([_instruction("avx512.vpermi2var.hi.512", a, i, b) for a, b in tables] for i in axes)
        first = [self.first_signed(record, v) for v in first]
        later = [[differs.choose(-v, v) for v in term] for term, differs in zip(later, opposed, strict=True)]
        products = [self.alphabet.weighted(entries) for entries in zip(first, *later, strict=True)]
        terms = [product >> shift for product in products]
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


def avx512_kernel(node: Node, parts: int) -> MapKernel:
    outputs = node.weights.shape[0]
    width = outputs // node.route.shape[0] if node.attributes["route"] == "static" else outputs
    narrow = node.attributes["components"] == 4 and min(outputs, 8) <= width <= 24  # narrower groups are merged
    return (NarrowAvx512Kernel if narrow else Avx512Kernel)(node, parts)


def _swapped(reads: list[Value], index: Value) -> list[Value]:
    """Given the bytes read for each unit, gives those of each component. Bits 5 and 6 of an index byte are its unit."""
    for bit in (0, 1):
        swap = (index.viewed(16) << (2 - bit)).viewed(8) < 0
        reads = [swap.choose(reads[unit ^ (1 << bit)], reads[unit]) for unit in range(4)]
    return reads


def _unpacked(low: Value, high: Value, half: int) -> Value:
    """Words from the first or the second eight bytes in each 128-bit lane of the two vectors."""
    order = np.array([[byte, 32 + byte] for byte in (*range(8), *range(16, 24))]).ravel()
    return low.shuffled(order + 8 * half, high).viewed(16)


def _signed(value: Value, word: Value, bit: int = 15) -> Value:
    """Negates the lanes whose word has this bit set. No word may be zero at and below that bit."""
    return _instruction("avx2.psign.w", value, word << (15 - bit))


def _shifted(value: Value, even_count: Value, odd_count: Value) -> Value:
    """AVX2 has no shift by a different count in each 16-bit lane, so even and odd lanes are shifted as 32-bit ones."""
    even, odd = (value.viewed(32) << 16) >> even_count, value.viewed(32) >> odd_count
    return even.viewed(16).shuffled([i + 16 * (i & 1) for i in range(16)], odd.viewed(16))


def _side_by_side(first: Array, second: Array) -> Array:
    """Two sets of 16 bytes, as `_unpacked` takes them apart."""
    return np.stack([first.reshape(-1, 2, 8), second.reshape(-1, 2, 8)], 2).reshape(-1, 32)


class Avx2Kernel(_X86Kernel):
    """A byte shuffle has 16 entries, so it picks the coset, and two conditional swaps apply its unit.

    A record is 32 index bytes, for g1 and g2 of 16 blocks, and 16 words of signs, mantissa and shift. A triple's then
    has g3's index bytes beside bytes of its signs.
    """

    lanes, table_size = 16, kernel.TABLE_SIZE
    record_sizes: ClassVar[dict[int, int]] = {2: 64, 3: 96}

    def rows_worth_sharing(self) -> int:
        """A quaternion map's twelve sums leave no registers for a second row."""
        return 2 if self.components == 1 else 1

    def pack(self, codes: Array) -> Array:
        axes, negative, opposed, m, shift = kernel.decode(codes, self.alphabet)
        indices = [(axis >> 2) | ((axis & 3) << 5) for axis in axes]
        signs = [
            _negated_components(axis) ^ (np.uint8(15) * flip)
            for axis, flip in zip(axes, [False, *opposed], strict=True)
        ]
        # The lowest bit is always set: vpsignw would take a zero word to mean zero.
        words = bit_fields((np.ones_like(m), 1), (shift, 4), (m, 2), (negative, 1), (signs[0], 4), (signs[1], 4))
        parts = [_side_by_side(*indices[:2]), words.astype("<u2").view(np.uint8)]
        if self.alphabet.terms == 3:
            parts.append(_side_by_side(indices[2], (signs[2] << 4) | 1))
        return np.hstack(parts)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for unit in range(4):
            entries = self.table_entries(planes, range(unit, kernel.TABLE_SIZE, 4)).viewed(8)
            table.store(16 * unit, entries.shuffled(np.arange(32).reshape(16, 2).T.ravel()).viewed(16))

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        def read(index: Value, byte: int) -> list[Value]:
            return [_shuffle_bytes(joined([table.of(8).load(32 * u + 16 * byte, 16)] * 2), index) for u in range(4)]

        index, word = record.load(0, 32), record.of(16).load(16, 16)
        lows, highs = (_swapped(read(index, byte), index) for byte in (0, 1))
        entries = []  # of each component, for each term
        for c in range(self.components):
            v1, v2 = (_unpacked(lows[c], highs[c], half) for half in (0, 1))
            entries.append([_signed(v1, word, _FIRST_SIGNS + c) if c else v1, _signed(v2, word, _SECOND_SIGNS + c)])
        if self.alphabet.terms == 3:  # a lone term fills half a vector of bytes, so it is swapped as words
            index = record.load(64, 32)
            words = [_unpacked(*both, 0).viewed(8) for both in zip(read(index, 0), read(index, 1), strict=True)]
            thirds, signs = _swapped(words, _unpacked(index, index, 0)), _unpacked(index, index, 1)
            for c, own in enumerate(entries):
                own.append(_signed(thirds[c].viewed(16), signs, _SECOND_SIGNS + c))

        pairs = word.viewed(32)
        counts = ((pairs >> _SHIFT) & 15) + 16, (pairs >> (16 + _SHIFT)) & 15
        terms = [_signed(_shifted(self.alphabet.weighted(own), *counts), word, _NEGATIVE) for own in entries]
        high, low = ((word << (15 - bit)) >> 15 for bit in (_MANTISSA + 1, _MANTISSA))
        return terms, high, low

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        return total + (term & condition)
