"""The CUDA kernel for a small map in which few outputs read each input, so that a whole table would go mostly unread.

Every icosian is the sum of three out of 29 simple quaternions, its parts. The kernel stores only each input's product
with the parts, and a term reads three of those where it would read one table entry.

    for each pass, as many groups as have room
        two threads an input:            store its product with every part
        four or eight threads an output: sum some blocks each, and then trade sums until each has one component
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement, product

import numpy as np

from icosa.backends.codegen.code import Memory, Value
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.nvptx import TABLE_BYTES, THREADS, WARP, exchanged, table_memory
from icosa.backends.kernels.maps import AddConstant, MapKernel, Tile, bit_fields, blocks_read, divided_up, rounded_up
from icosa.backends.kernels.pairs import PRODUCT_BIAS, BlockTerms, shifted_terms, sum_blocks
from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import Alphabet
from icosa.ir.encodings import kernel
from icosa.ir.encodings.kernel import RUN, TABLE_SIZE, Term
from icosa.ir.graph import Node
from icosa.ir.types import Array

type Part = tuple[Term, ...]

_SIGNS = (1, -1)
_PARTS: list[Part] = [
    (),
    *((term,) for term in product(range(3), range(4), _SIGNS)),
    *(((0, 0, a), (0, 1, b)) for a, b in product(_SIGNS, _SIGNS)),  # for the icosians that have four halves
]
WIDEST = 64  # outputs in a group: with more, building tables is quicker
_ENTRY = 8  # bytes of one product
_BANK_SLOTS = 16  # so many slots span the banks of shared memory
_ROW_SLOTS = 32
_ROW_BYTES = _ENTRY * _ROW_SLOTS  # a row holds one part of 32 slots, so an address is two bytes: the slot's and the row
_MOST_SLOTS = TABLE_BYTES // (len(_PARTS) * _ROW_BYTES) * _ROW_SLOTS
_TABLE_COST = 32  # storing an input's parts takes as long as reading this many blocks
_MOST_BLOCKS = 1 << 11  # a thread of a larger map would hold too many weights in its registers


@cache
def _parts_of_axes() -> Array:
    """`[2, TABLE_SIZE, 3]`: the parts that sum to each axis, and to its negative."""
    triples = combinations_with_replacement(range(len(_PARTS)), 3)
    by_terms = {tuple(sorted(term for n in triple for term in _PARTS[n])): triple for triple in triples}
    parts = np.zeros((2, TABLE_SIZE, 3), np.int64)
    for side, sign in enumerate(_SIGNS):
        for axis, root in enumerate((sign * icosians.exact_roots()[icosians.axes()]).tolist()):
            parts[side, axis] = by_terms[tuple(sorted(kernel.dot_terms(root)))]
    return parts


@cache
def _word_offsets() -> dict[tuple[tuple[Term, ...], ...], list[int]]:
    """The words that two adjacent components of x give, as the terms of each half, where a coordinate is 0 or 1.

    With each come the bytes at which it belongs: if those are x's first two components, and if they are its last two.
    """
    offsets: dict[tuple[tuple[Term, ...], ...], list[int]] = {}
    for pair, (row, part) in product(range(2), list(enumerate(_PARTS))[1:]):
        word = pair ^ (part[0][1] >> 1)
        halves = tuple(
            tuple((kind, (u ^ c) & 1, sign * int(icosians.SIGNS[c, u])) for kind, u, sign in part)
            for c in (2 * word, 2 * word + 1)
        )
        offsets.setdefault(halves, []).append(row * _ROW_BYTES + 4 * word)
    return offsets


def _bytes(first: Value, second: Value, selector: int) -> Value:
    """Picks four of the eight bytes of two words, each by a nibble. A nibble plus 8 gives that byte's sign."""
    return first.code.call("llvm.nvvm.prmt", first.raw.type, first, second, first.code.constant(selector))


def _read_block(words: Sequence[Value], table: Memory, alphabet: Alphabet, unbiased: bool) -> BlockTerms:
    """Each term's word has three rows above its low byte, which is the slot's in g1's word and the scale in g2's."""
    zeros, (first, second, *_) = 0x9900, words  # the upper two bytes take the sign of a row's number, which is zero
    terms = []
    for word in words:
        entries = [(table + _bytes(first, word, zeros | (row << 4))).of(32) for row in (5, 6, 7)]
        x, y, z = (entry.load(0, 2, aligned=True) for entry in entries)
        terms.append([x.lane(n) + y.lane(n) + z.lane(n) for n in range(2)])
    products = (alphabet.weighted(pair) + PRODUCT_BIAS for pair in zip(*terms, strict=True))
    shifted = shifted_terms(products, shift=second & 15, negative=_bytes(first, second, 0xCCCC), unbiased=unbiased)
    return BlockTerms(shifted, second.has_bit(5), second.has_bit(4))


def _traded(sums: list[Value], item: Value, bit: int) -> list[Value]:
    """Of every two sums, a thread keeps the one that its bit names, and adds its neighbour's share of that one."""
    odd = item.has_bit(bit)
    pairs = zip(sums[::2], sums[1::2], strict=True)
    return [odd.choose(b, a) + exchanged(odd.choose(a, b), 1 << bit) for a, b in pairs]


class DirectKernel(MapKernel):
    """A slot is one input of one group. The 16 threads that read together take slots in 16 different banks."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.merge_groups(1, _TABLE_COST)
        self.split_groups(1, rounded_up(self.width, WARP // 4), _BANK_SLOTS)
        groups, self.slots = self.route.shape
        fitting = (count for count in range(1, _MOST_SLOTS // self.slots + 1) if groups % count == 0)
        self.together = max(fitting, default=0)  # the groups of a pass
        self.shares = 8 if 8 * self.together * self.width <= THREADS else 4  # the threads of an output
        self.loads = divided_up(self.slots // self.shares * self.alphabet.terms, 4)  # of four words, by each thread

    @staticmethod
    def if_suitable(node: Node) -> DirectKernel | None:
        if (
            node.attributes["route"] != "static"
            or node.attributes["components"] != 4
            or blocks_read(node) > _MOST_BLOCKS
        ):
            return None
        direct = DirectKernel(node)
        return direct if direct.together and direct.width <= WIDEST else None

    @property
    def weight_bytes(self) -> int:
        return 16 * self.loads * self.shares * len(self.codes)

    def _words(self) -> Array:
        """`[pass, load, thread, 4]`. A thread's loads bring a word for each term of each of its blocks."""
        outputs = np.arange(len(self.codes))[:, None]
        order = np.arange(self.slots) ^ (outputs * self.shares % _BANK_SLOTS)
        axes, negative, opposed, m, shift = kernel.decode(np.take_along_axis(self.codes, order, 1), self.alphabet)
        block, slot = np.divmod(outputs // self.width % self.together * self.slots + order, _ROW_SLOTS)
        scale = bit_fields((shift, 4), (m, 3), (negative, 1))
        words: list[Array] = []
        for axis, is_negated in zip(axes, [np.zeros_like(negative), *opposed], strict=True):
            rows = np.moveaxis(_parts_of_axes()[is_negated.astype(int), axis], -1, 0) + block * len(_PARTS)
            words.append(bit_fields((scale if words else slot * _ENTRY, 8), *((row, 8) for row in rows)))
        by_share = np.stack(words, -1).reshape(len(self.codes), -1, self.shares, len(words)).swapaxes(1, 2)
        by_thread = by_share.reshape(len(self.codes) * self.shares, -1)
        padded = np.pad(by_thread, ((0, 0), (0, -by_thread.shape[1] % 4)))
        return np.ascontiguousarray(padded.reshape(len(self.route) // self.together, -1, self.loads, 4).swapaxes(1, 2))

    def emit(self, machine: Machine, constant: AddConstant, tile: Tile) -> None:
        (row,) = tile.rows
        table, words = table_memory(machine.code).of(8), self._words()
        inputs = constant((4 * self.route.clip(max=self.blocks - 1)).astype(np.int32))  # spare slots meet zero blocks
        weights, slots, outputs = constant(words), self.together * self.slots, self.together * self.width
        blocks = self.slots // self.shares  # of one thread
        with machine.passes(len(words)) as (crew, number):

            def store_parts(item: Value, _: int) -> None:
                slot, pair = item >> 1, item & 1
                x = row.x.load(inputs.load(number.times(slots) + slot) + (pair << 1), 2, aligned=True)
                column = (slot >> 5).times(len(_PARTS) * _ROW_BYTES) + (slot & (_ROW_SLOTS - 1)).times(_ENTRY)
                self._store_parts(x, pair, table + column)

            def output(item: Value, _: int) -> None:
                own = weights + number.times(words[0].size) + (item << 2)
                fours = [own.load(n * words[0, 0].size, 4, aligned=True) for n in range(self.loads)]
                own_words, count = [four.lane(n) for four in fours for n in range(4)], self.alphabet.terms
                terms = (
                    _read_block(own_words[count * n :][:count], table, self.alphabet, self.unbiased)
                    for n in range(blocks)
                )
                (total,) = _traded(_traded(sum_blocks(crew.code, terms, blocks, 2), item, 0), item, 1)
                y = row.y + number.times(4 * outputs)
                if self.shares == 4:
                    y.store(item, total)
                else:
                    total += exchanged(total, 4)
                    with crew.code.when((item & 4).equals(0)):
                        y.store(((item >> 3) << 2) + (item & 3), total)

            crew.sweep(2 * slots, store_parts, 1)
            crew.barrier()
            crew.sweep(self.shares * outputs, output, max(RUN // blocks, 1) if self.shares == 4 else 1)
            crew.barrier()

    def _store_parts(self, x: Value, pair: Value, column: Memory) -> None:
        """`x` is the first or the second `pair` of an input's components."""
        code, scaled = x.code, [kernel.scalings(x.lane(n), self.unbiased) for n in range(2)]
        column.of(32).store(pair, code.constant(0))
        for halves, (if_first, if_second) in _word_offsets().items():
            word = code.constant(0)
            for half, terms in enumerate(halves):
                for kind, component, sign in terms:
                    term = scaled[component][kind] << (16 * half)
                    word = word + term if sign > 0 else word - term
            moved = column + pair.nonzero().choose(code.constant(if_second - if_first), 0)
            (moved + if_first).of(32).store(0, word)
