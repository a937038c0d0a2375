"""The memory-table kernel, for scalar CPUs and CUDA threads: two components to a 32-bit word.

for each task, a run of inputs and the outputs that read it
    build the inputs' tables: every signed axis times the input, as four 16-bit components
    for each output:  two reads a block, and the sums are added to the result
"""

from collections.abc import Callable
from functools import cache
from typing import ClassVar

import numpy as np

from icosa.backends.codegen.code import Memory, Value, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import AddConstant, MapKernel, Row
from icosa.backends.kernels.pairs import ENTRY_BIAS, BlockTerms, shifted_terms, sum_blocks
from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import ZERO_BLOCK
from icosa.ir.encodings import kernel
from icosa.ir.encodings.kernel import RUN, TABLE_SIZE
from icosa.ir.graph import Node
from icosa.ir.types import Array

type Locate = Callable[[Value], tuple[Memory, Memory]]
COSETS = TABLE_SIZE // 4  # the last is zero
ENTRY = 8  # bytes


def multiples(x: Value) -> list[Value]:
    """x times each coordinate that an icosian can have: 0, then 1/2, phi/2, 1/(2 phi) and 1, then their negatives."""
    half, golden, small = kernel.scalings(x)
    positive = [half, golden, small, half << 1]
    return [x.code.constant(0), *positive, *(-value for value in positive)]


@cache
def coset_coordinates() -> Array:
    """For each coset, the four coordinates of its first axis, as positions in `multiples`."""
    positions = np.zeros((COSETS, 4), np.int64)
    for coset, root in enumerate(icosians.exact_roots()[icosians.axes()[::4]].tolist()):
        for kind, coordinate, sign in kernel.dot_terms(root):
            is_one = positions[coset, coordinate] != 0  # which comes as a half, twice
            positions[coset, coordinate] = (4 if is_one else 1 + kind) + 4 * (sign < 0)
    return positions


def _coset_entries(scaled: list[list[Value]]) -> list[list[Value]]:
    """The product of x with each of a coset's four axes. `scaled[u]` is x times coordinate u of the first axis."""
    product = [scaled[0][0].code.constant(0)] * 4
    for u in range(4):
        for c in range(4):
            term = scaled[u][u ^ c]
            product[c] = product[c] + term if icosians.SIGNS[c, u] > 0 else product[c] - term
    signs = kernel.COMPONENT_SIGNS
    return [
        [product[u ^ c] if signs[c, u] == icosians.SIGNS[0, u ^ c] else -product[u ^ c] for c in range(4)]
        for u in range(4)
    ]


class PackedKernel(MapKernel):
    """A block is one word. Its lower half is e and where g2's entry is; its upper is m, g1's entry and the sign."""

    accumulates = True
    slots: ClassVar[int] = RUN  # the inputs of a task
    table_cost: ClassVar[int] = 32

    def __init__(self, node: Node, slab: int | None = None, together: int = 1, skewed: bool = False) -> None:
        """A task has at most `slab` outputs, and a pass at most `together` tasks.

        If `skewed`, tables are interleaved, and adjacent outputs take the inputs in different orders. The threads
        that serve them then read different banks, whatever their weights are.
        """
        super().__init__(node)
        self.merge_groups(1, self.table_cost)
        slabs = -(-self.width // (slab or self.width))
        self.split_groups(slabs, -(-self.width // slabs), self.slots)
        runs = self.route.shape[1] // self.slots
        tasks = len(self.route) * runs
        self.together, skewed = min(together, tasks), skewed and self.static
        self.passes, spare = -(-tasks // self.together), (0, -tasks % self.together)
        self.strides = (ENTRY * self.slots, ENTRY) if skewed else (ENTRY, ENTRY * (2 * TABLE_SIZE + 1))  # entry, slot
        self.task_bytes = self.slots * ENTRY * (2 * TABLE_SIZE + 1) // 128 * 128 + 128
        self.shares = 1  # that an output's part of a task is cut into, each for a thread of its own
        self.scratch_size = self.together * (self.task_bytes // 4 + self.slots)
        self.inputs = np.pad(self.route.reshape(tasks, -1), (spare, (0, 0)), constant_values=self.blocks)
        self.firsts = np.pad(np.arange(len(self.route)).repeat(runs) * self.width, spare)  # each task's first output
        if not self.static:
            self.words = self._words(np.pad(self.codes.T, ((0, 1), (0, 0)), constant_values=ZERO_BLOCK), 0)
            return
        codes = self.codes.reshape(-1, self.width, runs, self.slots).swapaxes(1, 2).reshape(tasks, self.width, -1)
        codes = np.pad(codes, (spare, (0, 0), (0, 0)), constant_values=ZERO_BLOCK)
        order = np.arange(self.slots) ^ np.arange(self.width)[:, None] % self.slots * skewed
        places = np.arange(len(codes))[:, None, None] % self.together * self.task_bytes + order * self.strides[1]
        words = self._words(np.take_along_axis(codes, order[None], 2), places.astype(np.uint32))
        self.words = words.reshape(len(words), self.width, -1, 4).swapaxes(1, 2)  # four at a time, output by output

    def _words(self, codes: Array, tables: Array | int) -> Array:
        first, second, negative, opposed, m, shift = (x.astype(np.uint32) for x in kernel.decode(codes))
        one, other = (tables + entry * self.strides[0] for entry in (first, second + TABLE_SIZE * opposed))
        return np.asarray(shift - 2 | other | (m | one) << 16 | negative << 31, np.uint32)

    def tables(self, machine: Machine, row: Row) -> Memory:
        return row.scratch

    def emit(self, machine: Machine, constant: AddConstant, row: Row, part: Value | None = None) -> None:
        code, tables = machine.code, self.tables(machine, row)
        inputs, firsts = (constant(x.astype(np.int32)) for x in (self.inputs, self.firsts))
        words, choices = constant(self.words), tables + self.together * self.task_bytes // 4

        def table_of(slot: Value) -> Memory:
            task, within = slot >> self.slots.bit_length() - 1, slot & self.slots - 1
            return tables.of(8) + task.times(self.task_bytes) + within.times(self.strides[1])

        with machine.passes(self.passes) as (crew, number):
            first_task = number.times(self.together)
            blocks = inputs + first_task.times(self.slots)

            def note_choice(slot: Value, _: int) -> None:
                choice = row.route.load(blocks.load(slot).minimum(self.blocks - 1))
                choice = (blocks.load(slot) < self.blocks).choose(choice, len(self.words) - 1)
                choices.store(slot, choice.times(len(self.codes)))

            def locate(slot: Value) -> tuple[Memory, Memory]:
                """The input block and the table of one of this pass's slots. A spare slot meets only zero blocks."""
                return row.x + (blocks.load(slot).minimum(self.blocks - 1) << 2), table_of(slot)

            def output(item: Value, _: int) -> None:
                """Items run over the pass's tasks, then a task's shares, then its outputs."""
                later = (item > n * self.width - 1 for n in range(1, self.together * self.shares))
                share, share_slots = sum(later, code.index(0)), self.slots // self.shares
                task, own = share >> self.shares.bit_length() - 1, item - share.times(self.width)
                j = firsts.load(first_task + task) + own
                first_slot = share.times(share_slots)
                if self.static:
                    weights = words + (first_task.times(self.slots) + first_slot).times(self.width) + (own << 2)
                    operands = weights, tables, tables
                else:
                    operands = words + j, table_of(first_slot), choices + first_slot
                self.add_task(crew, *operands, self.destination(row, item, j), code.index(4 * self.width))

            if not self.static:
                crew.sweep(self.together * self.slots, note_choice, 1)
            self.build_tables(crew, constant, locate)
            crew.barrier()
            crew.sweep(self.together * self.shares * self.width, output, 1)
            crew.barrier()
            self.finish_pass(crew, row, firsts + first_task)

    def destination(self, row: Row, item: Value, output: Value) -> Memory:
        """Where an item's sums are delivered."""
        return row.y + output.times(self.components)

    def finish_pass(self, machine: Machine, row: Row, first_output: Memory) -> None:
        """For a kernel whose sums are not yet in the result."""

    def build_tables(self, machine: Machine, constant: AddConstant, locate: Locate) -> None:
        def whole(x: Memory, table: Memory) -> None:
            components = [multiples(x.load(c)) for c in range(4)]
            for coset, coordinates in enumerate(coset_coordinates()):
                scaled = [[component[coordinate] for component in components] for coordinate in coordinates]
                self.store_coset(scaled, table + 4 * coset * self.strides[0])

        name = f"icosian_table_{self.components}"
        machine.sweep(self.slots, lambda slot, _: machine.code.outlined(name, whole, *locate(slot)), 1)

    def store_coset(self, scaled: list[list[Value]], entries: Memory) -> None:
        for unit, entry in enumerate(_coset_entries(scaled)):
            pairs = [entry[0] + (entry[1] << 16), entry[2] + (entry[3] << 16)] if self.components > 1 else entry[:1]
            bias = entries.code.constant(ENTRY_BIAS)
            for at, words in ((unit, [bias + x for x in pairs]), (unit + TABLE_SIZE, [bias - x for x in pairs])):
                (entries + at * self.strides[0]).of(32).store(0, joined(words), aligned=True)

    def add_task(self, machine: Machine, *operands: Memory | Value) -> None:
        def body(*own: Memory | Value) -> None:
            self.add_terms(Machine(own[0].code), *own)  # type: ignore[arg-type]

        machine.code.outlined(f"icosian_{'static' if self.static else 'dynamic'}_{self.components}", body, *operands)

    def add_terms(
        self, machine: Machine, weights: Memory, tables: Memory, choices: Memory, y: Memory, stride: Value
    ) -> None:
        """One output's share of one task."""
        tables, slots, pairs = tables.of(8), self.slots // self.shares, (self.components + 1) // 2
        if self.static:
            fours = [weights.load(stride.times(n), 4, aligned=True) for n in range(slots // 4)]
            blocks = [(four.lane(lane), tables) for four in fours for lane in range(4)]
        else:
            blocks = [(weights.load(choices.load(k)), tables + k * self.strides[1]) for k in range(slots)]
        totals = sum_blocks(machine.code, (_read_block(word, table, pairs) for word, table in blocks), slots, pairs)
        self.deliver(machine, totals[: self.components], y)

    def deliver(self, machine: Machine, totals: list[Value], y: Memory) -> None:
        for c, total in enumerate(totals):
            machine.accumulate(y + c, total)


def _read_block(word: Value, table: Memory, pairs: int) -> BlockTerms:
    high, low, shift, negative = word.has_bit(17), word.has_bit(16), (word & 7) + 2, word >> 31
    v1, v2 = ((table + at).of(32).load(0, pairs, aligned=True) for at in (word >> 16 & 0x7FF8, word & 0xFFF8))
    products = ((v1.lane(n) << 2) + v2.lane(n) for n in range(pairs))
    return BlockTerms(shifted_terms(products, shift, negative), high, low)
