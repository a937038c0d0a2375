"""A program's CUDA kernels, under one of two schedules. Every kernel takes the arguments of `entry.py`.

Narrow: one kernel, in which a block serves a stream for all of its steps, in shared memory.

Wide, if a step has much work or a stream outgrows shared memory: a kernel for each such step, spread over the grid,
and one between them for the small steps, on one block. The grid's y is the stream. The first kernel rewinds each
stream and begins its first step. The rest finish that step and begin the next, so they are replayed as a graph.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import groupby
from typing import NamedTuple

from llvmlite import ir

from icosa.backends.binary import Launch
from icosa.backends.emitter import block_kernel, entry
from icosa.backends.emitter.code import Code, Isa, Memory, Value
from icosa.backends.emitter.flat import MAP, REDUCE, TOP_K, Vector
from icosa.backends.emitter.nvptx import THREADS, Block, Grid, register
from icosa.backends.emitter.schedule import Step
from icosa.backends.emitter.step import Plan, StepEmitter
from icosa.ir.graph import CONST

SHARED_WORDS = 15 << 10  # beside the tables, a block can have this many on every architecture from sm_80
WIDE_ELEMENTS = 1 << 14  # a step with fewer takes one block less time than a launch
_NARROW_THREADS = 1024
_CURSOR = 16  # words: a cache line, for a `_Position` of three 64-bit values


def _is_wide(step: Step) -> bool:
    if step.vector.op == MAP:
        return step.work >= block_kernel.WIDE_BLOCKS
    rows = step.vector.size // step.vector.details.get("k", 1)
    return step.work >= WIDE_ELEMENTS and (step.vector.op not in (REDUCE, TOP_K) or rows > 1)


def _stream(code: Code) -> Value:
    return register(code, "ctaid.y").resized(64)


class _Position(NamedTuple):
    """How far a stream has come: the steps taken, and the words to its inputs and outputs. The cursor holds it."""

    steps: Value
    inputs: Value
    outputs: Value

    @staticmethod
    def load(cursor: Memory) -> _Position:
        return _Position(*map(cursor.load, range(3)))

    def next(self) -> _Position:
        *_, input_stride, output_stride = self.steps.code.integers
        return _Position(self.steps + 1, self.inputs + input_stride, self.outputs + output_stride)

    def if_unfinished(self) -> AbstractContextManager[None]:
        code = self.steps.code
        *_, lengths = code.pointers
        return code.when(self.steps < lengths.load(_stream(code)))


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
        if len(self.phases) == 1:  # the first phase and the last are always on one block, and are never the same
            self.phases.append([])
        self.kept = dict.fromkeys(x for phase in self.phases for x in self._inherited(phase))
        self.cursor = plan.schedule.arena_size + -(-len(self.kept) // _CURSOR) * _CURSOR
        self.arena_size = self.cursor + _CURSOR
        self.launches: list[Launch] = []

    @staticmethod
    def _inherited(phase: list[Step]) -> list[Vector]:
        own = {step.vector for step in phase}
        return [x for step in phase for x in step.reads if x.in_register and x.op != CONST and x not in own]

    @contextmanager
    def _kernel(self, wide: bool) -> Iterator[tuple[Block, Memory]]:
        """A new kernel's machine, and its stream's cursor."""
        code = entry.entry_code(self.module, self.isa, f"{entry.ENTRY}_{len(self.launches)}")
        machine = Grid(code) if wide else Block(code, _NARROW_THREADS)
        yield machine, (self._arena(code) + self.cursor).of(64)
        code.finish()
        machine.declare_threads()
        blocks, rows = machine.blocks.values() if isinstance(machine, Grid) else (1, 1)
        self.launches.append(Launch(code.function.name, blocks, rows, machine.threads, 0))

    def _arena(self, code: Code) -> Memory:
        return code.pointers[1] + _stream(code).times(self.arena_size)

    def emit(self) -> None:
        first, *middle, last = self.phases
        with self._kernel(wide=False) as (machine, cursor):
            self._begin_step(machine, cursor, _Position(*[machine.code.constant(0, 64)] * 3), first)
        for phase in middle:
            with self._kernel(wide=any(map(_is_wide, phase))) as (machine, cursor):
                position = _Position.load(cursor)
                with position.if_unfinished():
                    self._emit_phase(self._emitter(machine, position), phase)
        with self._kernel(wide=False) as (machine, cursor):
            position = _Position.load(cursor)
            with position.if_unfinished():
                self._end_step(self._emitter(machine, position), last)
                self._begin_step(machine, cursor, position.next(), first)

    def _emitter(self, machine: Block, position: _Position) -> StepEmitter:
        code, records, stream = machine.code, self.plan.records, _stream(machine.code)
        data, _, states, inputs, outputs, _ = code.pointers
        memories = {
            "constants": data,
            "arena": self._arena(code),
            "states": states + stream.times(records.states.size),
            "inputs": inputs + position.inputs + stream.times(records.inputs.size),
            "outputs": outputs + position.outputs + stream.times(records.outputs.size),
        }
        return StepEmitter(machine, self.plan, memories)

    def _emit_phase(self, emitter: StepEmitter, phase: list[Step]) -> None:
        kept = emitter.memories["arena"] + self.plan.schedule.arena_size
        slots = {x: kept + slot for slot, x in enumerate(self.kept)}
        emitter.registers = {x: slots[x].load() for x in self._inherited(phase)}
        emitter.emit(phase)
        for step in (step for step in phase if step.vector in slots):
            with emitter.machine.once():
                slots[step.vector].store(0, emitter.registers[step.vector])

    def _begin_step(self, machine: Block, cursor: Memory, position: _Position, phase: list[Step]) -> None:
        with machine.once():
            for word, value in enumerate(position):
                cursor.store(word, value)
        with position.if_unfinished():
            emitter = self._emitter(machine, position)
            entry.take_floats(emitter, mode=machine.code.integers[1])
            self._emit_phase(emitter, phase)

    def _end_step(self, emitter: StepEmitter, phase: list[Step]) -> None:
        _, mode, input_stride, _ = emitter.code.integers
        following = emitter.memories["inputs"] + input_stride
        self._emit_phase(emitter, phase)
        with emitter.code.when(entry.next_is_given(emitter, mode, following).equals(0)):
            entry.sample(emitter, mode, following)
        entry.give_floats(emitter, mode)
        emitter.machine.barrier()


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
