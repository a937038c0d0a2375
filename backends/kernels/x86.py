"""Table reads on x86: word permutes on AVX-512, byte shuffles on AVX2."""

import numpy as np

from icosa.backends.codegen.code import Code, Memory, Value, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import MapKernel, bit_fields
from icosa.backends.kernels.tiled import TiledKernel
from icosa.geometry.icosian.alphabet import BITS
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


def _records(first: Array, second: Array, shift: Array, *masks: Array) -> Array:
    words = bit_fields((first, 6), (second, 6), (shift, 4)).astype("<u2").view(np.uint8)
    return np.hstack([words, *(np.packbits(bits != 0, -1, "little") for bits in masks)])


class Avx512Kernel(_X86Kernel):
    """Each component has its own table of 64 words, in two registers. One permute reads it for 32 blocks.

    A record is 32 words (axis, axis, shift) and four 32-bit masks: 20 bits a block.
    """

    lanes, table_size, record_size = 32, 4 * kernel.TABLE_SIZE, 80

    def pack(self, codes: Array) -> Array:
        first, second, negative, opposed, m, shift = kernel.decode(codes)
        return _records(first, second, shift, negative, opposed, m & 2, m & 1)

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for start in (0, 32):
            entries = self.table_entries(planes, range(start, start + 32))
            for c in range(self.components):
                table.store(c * kernel.TABLE_SIZE + start, entries.shuffled(self.component_order(c, 32), -entries))

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        """Each stage is emitted for all four components before the next, which the processor overlaps better."""
        word = record.of(16).load(0, 32)
        negative, opposed, high, low = (record.of(32).load(16 + mask).viewed(1) for mask in range(4))
        second, shift = word.logical_shift(6), word.logical_shift(12)
        tables = [[table.load(c * kernel.TABLE_SIZE + start, 32) for start in (0, 32)] for c in range(self.components)]
        v1, v2 = ([_instruction("avx512.vpermi2var.hi.512", a, i, b) for a, b in tables] for i in (word, second))
        v1, v2 = [self.first_signed(record, v) << 2 for v in v1], [opposed.choose(-v, v) for v in v2]
        terms = [term >> shift for term in [a + b for a, b in zip(v1, v2, strict=True)]]
        return [negative.choose(-term, term) for term in terms], high, low

    def first_signed(self, record: Memory, value: Value) -> Value:
        """Gives g1's entry its sign. Here each component's table holds its signs already."""
        return value


class NarrowAvx512Kernel(Avx512Kernel):
    """For groups that would leave most of a vector empty. Each component of each output has a lane to itself.

    All read the first component's table, which takes half as long to build. A fifth mask holds g1's sign in it.
    """

    table_size, record_size = kernel.TABLE_SIZE, 84

    def regroup(self) -> None:
        """A code carries its lane's component above its own bits."""
        tags = np.arange(4, dtype=np.uint32)[:, None] << BITS
        self.codes = (self.codes[:, None] | tags).reshape(4 * self.outputs, -1)
        self.outputs, self.components = 4 * self.outputs, 1

    def pack(self, codes: Array) -> Array:
        c = codes >> BITS
        first, second, negative, opposed, m, shift = kernel.decode(codes & ((1 << BITS) - 1))
        negated = [kernel.COMPONENT_SIGNS[c, axis & 3] < 0 for axis in (first, second)]
        return _records(first ^ c, second ^ c, shift, negative, opposed ^ negated[1], m & 2, m & 1, negated[0])

    def first_signed(self, record: Memory, value: Value) -> Value:
        return record.of(32).load(20).viewed(1).choose(-value, value)


def avx512_kernel(node: Node, parts: int) -> MapKernel:
    outputs = node.weights.shape[0]
    width = outputs // node.route.shape[0] if node.attributes["route"] == "static" else outputs
    narrow = node.attributes["components"] == 4 and min(outputs, 8) <= width <= 24  # narrower groups are merged
    return (NarrowAvx512Kernel if narrow else Avx512Kernel)(node, parts)


class Avx2Kernel(_X86Kernel):
    """A byte shuffle has 16 entries, so it picks the coset, and two conditional swaps apply its unit.

    A record is 32 index bytes, for g1 and g2 of 16 blocks, and 16 words of signs, mantissa and shift.
    """

    lanes, table_size, record_size = 16, kernel.TABLE_SIZE, 64

    def rows_worth_sharing(self) -> int:
        """A quaternion map's twelve sums leave no registers for a second row."""
        return 2 if self.components == 1 else 1

    def pack(self, codes: Array) -> Array:
        first, second, negative, opposed, m, shift = kernel.decode(codes)
        axes = np.stack([first.reshape(-1, 2, 8), second.reshape(-1, 2, 8)], 2).reshape(-1, 32)
        signs = _negated_components(first), _negated_components(second) ^ (15 * opposed)
        # The lowest bit is always set: vpsignw would take a zero word to mean zero.
        words = bit_fields((np.ones_like(m), 1), (shift, 4), (m, 2), (negative, 1), (signs[0], 4), (signs[1], 4))
        return np.hstack([(axes >> 2) | ((axes & 3) << 5), words.astype("<u2").view(np.uint8)])

    def store_table(self, planes: list[Memory], table: Memory) -> None:
        for unit in range(4):
            entries = self.table_entries(planes, range(unit, kernel.TABLE_SIZE, 4)).viewed(8)
            table.store(16 * unit, entries.shuffled(np.arange(32).reshape(16, 2).T.ravel()).viewed(16))

    def terms(self, record: Memory, table: Memory) -> tuple[list[Value], Value, Value]:
        index, word = record.load(0, 32), record.of(16).load(16, 16)
        swaps = [(index.viewed(16) << (2 - bit)).viewed(8) < 0 for bit in (0, 1)]
        halves = []
        for byte in (0, 1):
            read = [_shuffle_bytes(joined([table.of(8).load(32 * u + 16 * byte, 16)] * 2), index) for u in range(4)]
            for bit, swap in enumerate(swaps):
                read = [swap.choose(read[u ^ (1 << bit)], read[u]) for u in range(4)]
            halves.append(read)

        def signed(value: Value, bit: int) -> Value:
            """Negates the lanes whose word has this bit set."""
            return _instruction("avx2.psign.w", value, word << (15 - bit))

        # AVX2 has no shift by a different count in each 16-bit lane, so even and odd lanes are shifted as 32-bit ones.
        pairs = word.viewed(32)
        even_shift, odd_shift = ((pairs >> _SHIFT) & 15) + 16, (pairs >> (16 + _SHIFT)) & 15
        unpack = np.array([[byte, 32 + byte] for byte in (*range(8), *range(16, 24))]).ravel()
        terms = []
        for c in range(self.components):
            v1, v2 = (halves[0][c].shuffled(unpack + start, halves[1][c]).viewed(16) for start in (0, 8))
            both = ((signed(v1, _FIRST_SIGNS + c) if c else v1) << 2) + signed(v2, _SECOND_SIGNS + c)
            even, odd = (both.viewed(32) << 16) >> even_shift, both.viewed(32) >> odd_shift
            shifted = even.viewed(16).shuffled([i + 16 * (i & 1) for i in range(16)], odd.viewed(16))
            terms.append(signed(shifted, _NEGATIVE))
        high, low = ((word << (15 - bit)) >> 15 for bit in (_MANTISSA + 1, _MANTISSA))
        return terms, high, low

    def add_if(self, condition: Value, total: Value, term: Value) -> Value:
        return total + (term & condition)
