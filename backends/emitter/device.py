"""A program's CUDA kernels, under one of two schedules. Every kernel takes the arguments of `entry.py`.

Narrow: one kernel, in which a block serves a stream for all of its steps, in shared memory.

Wide, if a step has much work or a stream outgrows shared memory: a kernel for each such step, spread over the grid,
and one between them for the small steps, on one block. The grid's y is the stream. The first kernel rewinds each
stream, and the rest take one step, so they are replayed as a graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from llvmlite import ir

from icosa.backends.binary import Launch
from icosa.backends.emitter import block_kernel, entry
from icosa.backends.emitter.code import Isa, Memory, Value
from icosa.backends.emitter.flat import MAP, REDUCE, TOP_K, Vector
from icosa.backends.emitter.nvptx import THREADS, Block, Grid, register
from icosa.backends.emitter.schedule import Step
from icosa.backends.emitter.step import Plan, StepEmitter
from icosa.ir.graph import CONST

SHARED_WORDS = 1 << 14  # beside the tables, a block can have this many on every architecture from sm_80
WIDE_ELEMENTS = 1 << 14  # a step with fewer takes one block less time than a launch
_NARROW_THREADS = 1024
_CURSOR = 16  # words: the steps taken, and the offsets of the inputs and outputs, in 64 bits each


def _is_wide(step: Step) -> bool:
    if step.vector.op == MAP:
        return step.work >= block_kernel.WIDE_BLOCKS
    rows = step.vector.size // step.vector.details.get("k", 1)
    return step.work >= WIDE_ELEMENTS and (step.vector.op not in (REDUCE, TOP_K) or rows > 1)


class _Phases:
    """Emits the wide schedule. Scalars that outlive their kernel are kept after the arena, and then the cursor."""

    def __init__(self, module: ir.Module, isa: Isa, plan: Plan) -> None:
        self.module, self.isa, self.plan = module, isa, plan
        self.phases: list[list[Step]] = [[]]
        for wide, steps in groupby(plan.schedule.steps, _is_wide):
            if wide:
                self.phases += [*([step] for step in steps), []]
            else:
                self.phases[-1] += steps
        self.kept = dict.fromkeys(x for phase in self.phases for x in self._inherited(phase))
        self.cursor = plan.schedule.arena_size + -(-len(self.kept) // _CURSOR) * _CURSOR
        self.arena_size = self.cursor + _CURSOR
        self.launches: list[Launch] = []

    @staticmethod
    def _inherited(phase: list[Step]) -> list[Vector]:
        own = {step.vector for step in phase}
        return [x for step in phase for x in step.reads if x.in_register and x.op != CONST and x not in own]

    @contextmanager
    def _kernel(self, wide: bool) -> Iterator[tuple[Block, Value, Memory]]:
        """A new kernel's machine, its stream and that stream's arena."""
        code = entry.entry_code(self.module, self.isa, f"{entry.ENTRY}_{len(self.launches)}")
        machine, stream = Grid(code) if wide else Block(code, _NARROW_THREADS), register(code, "ctaid.y").resized(64)
        yield machine, stream, code.pointers[1] + stream.times(self.arena_size)
        code.finish()
        machine.declare_threads()
        blocks, rows = machine.blocks.values() if isinstance(machine, Grid) else (1, 1)
        self.launches.append(Launch(code.function.name, blocks, rows, machine.threads, 0))

    def emit(self) -> None:
        with self._kernel(wide=False) as (machine, _, arena):
            machine.sweep(_CURSOR, lambda i, _: arena.store(i + self.cursor, machine.code.constant(0)))
        for number, phase in enumerate(self.phases):
            with self._kernel(wide=any(map(_is_wide, phase))) as (machine, stream, arena):
                cursor = (arena + self.cursor).of(64)
                with machine.code.when(cursor.load() < machine.code.pointers[5].load(stream)):
                    self._emit_phase(machine, stream, arena, number)

    def _emit_phase(self, machine: Block, stream: Value, arena: Memory, number: int) -> None:
        code, records, phase = machine.code, self.plan.records, self.phases[number]
        data, _, states, inputs, outputs, _ = code.pointers
        _, mode, *strides = code.integers
        cursor = (arena + self.cursor).of(64)
        position = [cursor.load(word) for word in range(3)]
        row = inputs + position[1] + stream.times(records.inputs.size)
        memories = {"constants": data, "arena": arena, "states": states + stream.times(records.states.size)}
        memories |= {"inputs": row, "outputs": outputs + position[2] + stream.times(records.outputs.size)}
        emitter = StepEmitter(machine, self.plan, memories)
        slots = {x: arena + self.plan.schedule.arena_size + slot for slot, x in enumerate(self.kept)}
        emitter.registers = {x: slots[x].load() for x in self._inherited(phase)}
        if number == 0:
            entry.take_floats(emitter, mode)
        emitter.emit(phase)
        for step in (step for step in phase if step.vector in slots):
            with machine.once():
                slots[step.vector].store(0, emitter.registers[step.vector])
        if number == len(self.phases) - 1:
            with code.when(entry.next_is_given(emitter, mode, row + strides[0]).equals(0)):
                entry.sample(emitter, mode, row + strides[0])
            entry.give_floats(emitter, mode)
            machine.barrier()
            with machine.once():
                for word, (before, step_size) in enumerate(zip(position, (code.constant(1), *strides), strict=True)):
                    cursor.store(word, before + step_size)


def emit_device(module: ir.Module, isa: Isa, plan: Plan) -> tuple[list[Launch], int]:
    """The launches, and the words of global memory that each stream needs."""
    resident = plan.schedule.arena_size + plan.records.states.size
    if resident <= SHARED_WORDS and not any(map(_is_wide, plan.schedule.steps)):
        entry.emit_entry(machine := Block(entry.entry_code(module, isa)), plan)
        machine.declare_threads()
        return [Launch(entry.ENTRY, 0, 1, THREADS, 4 * resident)], 0
    phases = _Phases(module, isa, plan)
    phases.emit()
    return phases.launches, phases.arena_size
