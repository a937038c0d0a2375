"""The memory-table kernel, for scalar CPUs and CUDA threads: two components to a 32-bit word.

for each task, a run of inputs and the outputs that read it
    build the inputs' tables: every signed axis times the input, as four 16-bit components
    for each output:  a read for each term of each block, and the sums are added to the result
"""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from icosa.backends.codegen.code import Memory, Value, joined
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import AddConstant, MapKernel, Row, Tile, divided_up, rounded_up
from icosa.backends.kernels.pairs import BlockTerms, entry_bias, shifted_terms, sum_blocks
from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import PAIRS
from icosa.geometry.icosian.snap import row_slices
from icosa.ir.encodings import kernel
from icosa.ir.encodings.kernel import RUN, TABLE_SIZE
from icosa.ir.graph import Node
from icosa.ir.types import Array

type Locate = Callable[[Value], tuple[Memory, Memory]]  # from a slot to its input block and its table
COSETS = TABLE_SIZE // 4  # sets of four axes that differ by a unit 1, i, j or k. The last set is zero
_ENTRY_BYTES = 8
_TABLE_BYTES = _ENTRY_BYTES * (2 * TABLE_SIZE + 1)  # the axes, their negatives, and a spare entry to stagger the banks
_BANK_BYTES = 128  # a task's tables start at a multiple of this

# A block is one word. A pair has the byte offsets of its entries, whose three low bits are free for other fields.
# A triple has room only for the number of each entry within its table.
#     pair     bit 0: e      3: g2's offset      16: m      19: g1's offset                      31: g1's sign
#     triple   bit 0: e      7: g2's entry       16: m      18: g1's entry     24: g3's entry    31: g1's sign
_ENTRY_FIELDS = {2: ((19, 12), (3, 13)), 3: ((18, 6), (7, 7), (24, 7))}  # the first bit and the width for each term
_EXPONENT_MASK, _MANTISSA_AT, _SIGN_BIT = 0x7, 16, 31


class TaskOperands(NamedTuple):
    """What one output needs for its share of a task."""

    weights: Memory
    tables: Memory
    choices: Memory  # on a dynamic route, the offset of each slot's weights
    y: Memory
    weight_stride: Value  # on a static route, the words from each four of its blocks to the next four
    skew: Value  # what its order of slots differs by, as an offset between tables


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def multiples(x: Value, unbiased: bool) -> list[Value]:
    """x times each coordinate that an icosian can have: 0, then 1/2, phi/2, 1/(2 phi) and 1, then their negatives."""
    half, golden, small = kernel.scalings(x, unbiased)
    positive = [half, golden, small, half << 1]
    return [x.code.constant(0), *positive, *(-value for value in positive)]


@cache
def coset_coordinates() -> Array:
    """For each coset, the four coordinates of its first axis, as positions in `multiples`."""
    positions = np.zeros((COSETS, 4), np.int64)
    for coset, root in enumerate(icosians.exact_roots()[icosians.axes()[::4]].tolist()):
        for kind, coordinate, sign in kernel.dot_terms(root):
            is_one = positions[coset, coordinate] != 0  # a coordinate of 1 is listed as a half, twice
            position = 4 if is_one else 1 + kind
            positions[coset, coordinate] = position if sign > 0 else position + 4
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
    """A task is `slots` inputs of one group. A pass builds the tables of `together` tasks, and then reads them."""

    accumulates = True
    slots: ClassVar[int] = RUN
    table_cost: ClassVar[int] = 32  # building a table takes as long as reading this many blocks

    def __init__(self, node: Node, slab: int | None = None, together: int = 1, skewed: bool = False) -> None:
        """A task has at most `slab` outputs, and a pass at most `together` tasks.

        If `skewed`, tables are interleaved, and adjacent outputs take the inputs in different orders. The threads
        that serve them then read different banks, whatever their weights are.
        """
        super().__init__(node)
        self.merge_groups(1, self.table_cost)
        slabs = divided_up(self.width, slab or self.width)
        self.split_groups(slabs, divided_up(self.width, slabs), self.slots)
        self.runs = self.route.shape[1] // self.slots  # the tasks of one group
        self.tasks = len(self.route) * self.runs
        self.together = min(together, self.tasks)
        self.passes = divided_up(self.tasks, self.together)
        self.shares = 1  # how many threads split the slots of one output in one task

        self.skewed = skewed and self.static
        self.entry_stride = _ENTRY_BYTES * self.slots if self.skewed else _ENTRY_BYTES
        self.slot_stride = _ENTRY_BYTES if self.skewed else _TABLE_BYTES
        self.offsets_in_words = self.alphabet == PAIRS  # whether a word has room to say which table it reads
        self.task_bytes = rounded_up(self.slots * _TABLE_BYTES + 1, _BANK_BYTES)
        self.scratch_size = self.together * (self.task_bytes // 4 + self.slots)  # the tables, then the choices

    @property
    def weight_bytes(self) -> int:
        return 4 * (self.passes * self.together * self.slots * self.width if self.static else self.codes.size)

    def _in_whole_passes(self, per_task: Array, filler: int) -> Array:
        """Appends spare tasks, to fill the last pass."""
        padding = [(0, -self.tasks % self.together)] + [(0, 0)] * (per_task.ndim - 1)
        return np.pad(per_task, padding, constant_values=filler)

    def _static_words(self) -> Array:
        """`[task, slots / 4, output, 4]`, so that adjacent outputs load adjacent sets of four blocks."""
        by_task = self.codes.reshape(-1, self.width, self.runs, self.slots).swapaxes(1, 2)
        codes = self._in_whole_passes(by_task.reshape(self.tasks, self.width, self.slots), self.zero_block)
        skews = np.arange(self.width) % self.slots if self.skewed else np.zeros(self.width, int)
        slot_order = np.arange(self.slots) ^ skews[:, None]
        task_in_pass = np.arange(len(codes)) % self.together
        words = np.empty((len(codes), self.slots // 4, self.width, 4), np.uint32)
        for tasks in row_slices(len(codes), codes[0].size):
            tables = task_in_pass[tasks, None, None] * self.task_bytes + slot_order * self.slot_stride
            own = self._words(np.take_along_axis(codes[tasks], slot_order[None], 2), tables.astype(np.uint32))
            words[tasks] = own.reshape(len(own), self.width, -1, 4).swapaxes(1, 2)
        return words

    def _dynamic_words(self) -> Array:
        """`[choice, output]`, with a last choice of zero blocks for spare slots."""
        return self._words(np.pad(self.codes.T, ((0, 1), (0, 0)), constant_values=self.zero_block), 0)

    def _words(self, codes: Array, tables: Array | int) -> Array:
        """Each block as a word. `tables` is the byte offset of its input's table."""
        axes, negative, opposed, m, shift = kernel.decode(codes, self.alphabet)
        word = (shift - self.alphabet.shifts[-1]) | (m << _MANTISSA_AT) | (negative.astype(np.uint32) << _SIGN_BIT)
        for axis, is_negated, (start, _) in zip(
            axes, [np.zeros_like(negative), *opposed], _ENTRY_FIELDS[len(axes)], strict=True
        ):
            entry = axis + np.uint32(TABLE_SIZE) * is_negated
            word |= ((tables + entry * self.entry_stride) // _ENTRY_BYTES if self.offsets_in_words else entry) << start
        return np.asarray(word, np.uint32)

    def tables(self, machine: Machine, tile: Tile) -> Memory:
        return tile.scratch

    def emit(self, machine: Machine, constant: AddConstant, tile: Tile) -> None:
        (row,), code, tables = tile.rows, machine.code, self.tables(machine, tile)
        task_inputs = self._in_whole_passes(self.route.reshape(self.tasks, self.slots), self.blocks)
        task_first_outputs = self._in_whole_passes(np.arange(len(self.route)).repeat(self.runs) * self.width, 0)
        inputs, first_outputs = (constant(x.astype(np.int32)) for x in (task_inputs, task_first_outputs))
        words = constant(self._static_words() if self.static else self._dynamic_words())
        choices = tables + self.together * self.task_bytes // 4
        last_block, spare_choice = self.blocks - 1, self.codes.shape[1]

        def table_of(slot: Value) -> Memory:
            task, within_task = slot >> _log2(self.slots), slot & (self.slots - 1)
            return tables.of(8) + task.times(self.task_bytes) + within_task.times(self.slot_stride)

        with machine.passes(self.passes) as (crew, number):
            first_task = number.times(self.together)
            blocks = inputs + first_task.times(self.slots)

            def note_choice(slot: Value, _: int) -> None:
                """Stores where the weights start for the choice that the route makes at this slot."""
                choice = row.route.load(blocks.load(slot).minimum(last_block))
                choice = (blocks.load(slot) < self.blocks).choose(choice, spare_choice)
                choices.store(slot, choice.times(len(self.codes)))

            def locate(slot: Value) -> tuple[Memory, Memory]:
                """A spare slot takes the last input block, which is harmless since its weights are zero."""
                return row.x + (blocks.load(slot).minimum(last_block) << 2), table_of(slot)

            def output(item: Value, _: int) -> None:
                """Items run over the pass's tasks, then a task's shares, then its outputs."""
                shares_passed = (item > n * self.width - 1 for n in range(1, self.together * self.shares))
                share = sum(shares_passed, code.index(0))  # item // width, with no divide
                task, in_group = share >> _log2(self.shares), item - share.times(self.width)
                j = first_outputs.load(first_task + task) + in_group
                first_slot = share.times(self.slots // self.shares)
                own_tables, skew = table_of(first_slot), code.index(0)
                if self.static:
                    weights = words + (first_task.times(self.slots) + first_slot).times(self.width) + (in_group << 2)
                    if self.offsets_in_words:
                        own_tables = tables
                    elif self.skewed:
                        own_tables = table_of(task.times(self.slots))
                        skew = ((first_slot ^ in_group) & (self.slots - 1)).times(self.slot_stride)
                    sources = weights, own_tables, tables  # it has no choices
                else:
                    sources = words + j, own_tables, choices + first_slot
                y = self.destination(row, item, j)
                self.add_task(crew, TaskOperands(*sources, y, code.index(4 * self.width), skew))

            if not self.static:
                crew.sweep(self.together * self.slots, note_choice, 1)
            self.build_tables(crew, locate)
            crew.barrier()
            crew.sweep(self.together * self.shares * self.width, output, 1)
            crew.barrier()
            self.finish_pass(crew, row, first_outputs + first_task)

    def destination(self, row: Row, item: Value, output: Value) -> Memory:
        """Where an item's sums are delivered."""
        return row.y + output.times(self.components)

    def finish_pass(self, machine: Machine, row: Row, first_output: Memory) -> None:
        """Moves the pass's sums to the result, in a kernel that delivered them somewhere else."""

    def build_tables(self, machine: Machine, locate: Locate) -> None:
        def build_table(x: Memory, table: Memory) -> None:
            components = [multiples(x.load(c), self.unbiased) for c in range(4)]
            for coset, coordinates in enumerate(coset_coordinates()):
                scaled = [[component[coordinate] for component in components] for coordinate in coordinates]
                self.store_coset(scaled, table + 4 * coset * self.entry_stride)

        name = f"table_{self.kind}"
        machine.sweep(self.slots, lambda slot, _: machine.code.outlined(name, build_table, *locate(slot)), 1)

    def store_coset(self, scaled: list[list[Value]], entries: Memory) -> None:
        """Stores a coset's four table entries, and their negatives `TABLE_SIZE` entries later."""
        for unit, (w, x, y, z) in enumerate(_coset_entries(scaled)):
            pairs = [w + (x << 16), y + (z << 16)] if self.components > 1 else [w]
            bias = entries.code.constant(entry_bias(self.alphabet))
            positive, negative = [bias + pair for pair in pairs], [bias - pair for pair in pairs]
            for entry, words in ((unit, positive), (unit + TABLE_SIZE, negative)):
                (entries + entry * self.entry_stride).of(32).store(0, joined(words), aligned=True)

    def add_task(self, machine: Machine, operands: TaskOperands) -> None:
        """Calls `add_terms` as a function that all maps of this kind share, to keep the code small."""

        def body(*parameters: Any) -> None:
            own = TaskOperands(*parameters)
            self.add_terms(Machine(own.y.code), own)

        machine.code.outlined(f"sum_{self.kind}", body, *operands)

    def add_terms(self, machine: Machine, operands: TaskOperands) -> None:
        """Sums one output's share of one task."""
        weights, slots, pairs = operands.weights, self.slots // self.shares, divided_up(self.components, 2)
        if self.static:
            fours = [weights.load(operands.weight_stride.times(n), 4, aligned=True) for n in range(slots // 4)]
            words = [four.lane(lane) for four in fours for lane in range(4)]
        else:
            words = [weights.load(operands.choices.load(k)) for k in range(slots)]
        blocks = (self._read_block(word, operands, k, pairs) for k, word in enumerate(words))
        self.deliver(machine, sum_blocks(machine.code, blocks, slots, pairs)[: self.components], operands.y)

    def _read_block(self, word: Value, operands: TaskOperands, k: int, pairs: int) -> BlockTerms:
        """The k-th block of an output's share."""
        high, low = word.has_bit(_MANTISSA_AT + 1), word.has_bit(_MANTISSA_AT)
        shift, negative = (word & _EXPONENT_MASK) + self.alphabet.shifts[-1], word >> _SIGN_BIT
        unit = _log2(_ENTRY_BYTES if self.offsets_in_words else self.entry_stride)
        fields = _ENTRY_FIELDS[self.alphabet.terms]
        offsets = [(word >> (start - unit)) & (((1 << width) - 1) << unit) for start, width in fields]
        table = operands.tables.of(8)
        if self.skewed and not self.offsets_in_words:
            offsets = [offset | (operands.skew ^ (k * self.slot_stride)) for offset in offsets]
        elif not (self.static and self.offsets_in_words):
            table += k * self.slot_stride
        entries = [(table + offset).of(32).load(0, pairs, aligned=True) for offset in offsets]
        products = (self.alphabet.weighted([entry.lane(n) for entry in entries]) for n in range(pairs))
        return BlockTerms(shifted_terms(products, shift, negative, self.unbiased), high, low)

    def deliver(self, machine: Machine, totals: list[Value], y: Memory) -> None:
        for c, total in enumerate(totals):
            machine.accumulate(y + c, total)
