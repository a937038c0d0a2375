"""What the x86 kernels share: the instructions that LLVM must be told by name, and the gathers of other steps."""

import numpy as np

from icosa.backends.codegen.code import Code, Memory, Value, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.tiled import RowTile, TiledKernel


def _instruction(name: str, first: Value, *rest: Value | Memory) -> Value:
    return first.code.call(f"llvm.x86.{name}", first.raw.type, first, *rest)


def shuffle_bytes(table: Value, index: Value) -> Value:
    return _instruction("avx512.pshuf.b.512" if table.lanes == 64 else "avx2.pshuf.b", table, index)


def permute_words(low: Value, high: Value, index: Value) -> Value:
    """Reads two AVX-512 registers as one table of 64 words."""
    return _instruction("avx512.vpermi2var.hi.512", low, index, high)


def average(first: Value, second: Value) -> Value:
    """The mean of unsigned 16-bit lanes, rounded up."""
    return _instruction("avx2.pavg.w", first, second)


def low_then_high_bytes(words: Value) -> Value:
    """A table of 16 words, as two that a byte shuffle can read."""
    return words.viewed(8).shuffled(np.arange(32).reshape(16, 2).T.ravel()).viewed(16)


def unpacked(low: Value, high: Value, half: int) -> Value:
    """Words from the first or the second eight bytes in each 128-bit lane of the two vectors."""
    order = np.array([[byte, 32 + byte] for byte in (*range(8), *range(16, 24))]).ravel()
    return low.shuffled(order + 8 * half, high).viewed(16)


def signed(value: Value, word: Value, bit: int = 15) -> Value:
    """Negates the lanes whose word has this bit set. No word may be zero at and below that bit."""
    return _instruction("avx2.psign.w", value, word << (15 - bit))


def divided(value: Value, even_count: Value, odd_count: Value, unbiased: bool) -> Value:
    """Shifts each 16-bit lane right. AVX2 has no count for each, so even and odd lanes are shifted as 32-bit ones.

    An even lane's count is 16 more than its shift. If `unbiased`, all are one less, which leaves a bit to round with.
    """
    even, odd = (value.viewed(32) << 16) >> even_count, value.viewed(32) >> odd_count
    shifted = even.viewed(16).shuffled([i + 16 * (i & 1) for i in range(16)], odd.viewed(16))
    return (shifted + 1) >> 1 if unbiased else shifted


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


class X86Kernel(TiledKernel):
    def plane_lookup(self, plane: Memory, order: list[int]) -> Value:
        index = self.byte_order(plane.code, order)
        return shuffle_bytes(joined([plane.load(0, 8)] * (len(order) // 8)).viewed(8), index).viewed(16)


class Avx2Reads(X86Kernel):
    """What the AVX2 kernels for real and quaternion maps share."""

    def row_tiles(self) -> list[RowTile]:
        return [RowTile(lanes=32, fewest=22), RowTile(lanes=16, fewest=9)]

    def shifted_alike(self, vector: Value, count: Memory) -> Value:
        """The instruction takes its count from memory as it is, where LLVM would first clear the upper bits."""
        registers = (vector.shuffled(range(start, start + 16)) for start in range(0, vector.lanes, 16))
        return joined([_instruction("avx2.psra.w", register, count.of(16).load(0, 8)) for register in registers])

    def exponent(self, count: Value) -> Value:
        """A block's e, from a word whose low four bits are its count for `divided`."""
        return (count & 15) - (self.alphabet.shifts[-1] - self.unbiased)
