"""A program's CUDA kernels, under one of two schedules. Every kernel takes the arguments of `entry.py`.

Narrow: one kernel, in which a block serves a stream for all of its steps, in shared memory.

Wide, if a step has much work or a stream outgrows shared memory: a kernel for each such step, spread over the grid,
and one between them for the small steps, on one block. The grid's y is the stream. The first kernel
rewinds each stream and begins its first step. The rest finish that step and begin the next, so they are replayed as a
graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

from llvmlite import ir

from icosa.backends.codegen import entry
from icosa.backends.codegen.block_step import BlockEmitter
from icosa.backends.codegen.code import Code, Isa, Memory, Value
from icosa.backends.codegen.nvptx import THREADS, Block, Grid, register
from icosa.backends.codegen.places import Plan
from icosa.backends.codegen.step import StepEmitter
from icosa.backends.kernels import block_kernel
from icosa.backends.runtime.binary import Launch
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import Constant, Field, LoopEnd, Map, Reduction, TopK, Turn, Vector

SHARED_WORDS = 15 << 10  # beside the tables, a block can have this many on every architecture from sm_80
WIDE_ELEMENTS = 1 << 14  # a step with fewer takes one block less time than a launch
_NARROW_THREADS = 1024
_CURSOR = 16  # words: a cache line, for a `_Position` of three 64-bit values


def _has_much_work(step: Task) -> bool:
    match vector := step.vector:
        case Map():
            return step.work >= block_kernel.WIDE_BLOCKS
        case Reduction() | TopK() if vector.size == (vector.k if isinstance(vector, TopK) else 1):
            return False  # one row is one block's work
    return step.work >= WIDE_ELEMENTS


def _wide_steps(steps: list[Task]) -> set[Task]:
    """Those that are spread over the grid. A loop stays within one kernel, so none of its steps is."""
    wide, in_loop = set(), False
    for step in steps:
        if isinstance(step.vector, Turn | LoopEnd):
            in_loop = isinstance(step.vector, Turn)
        elif not in_loop and _has_much_work(step):
            wide.add(step)
    return wide


def _writes_outputs(step: Task) -> bool:
    home = step.vector.home
    return isinstance(home, Field) and home.record == "outputs"


def _stream(code: Code) -> Value:
    return register(code, "ctaid.y").resized(64)


class _Position(NamedTuple):
    """How far a stream has come: the steps taken, and the words to its inputs and outputs. The cursor holds it."""

    steps: Value
    inputs: Value
    outputs: Value

    @staticmethod
    def start(code: Code) -> _Position:
        return _Position(*[code.constant(0, 64)] * 3)

    @staticmethod
    def load(cursor: Memory) -> _Position:
        return _Position(*map(cursor.load, range(3)))

    def next(self) -> _Position:
        *_, input_stride, output_stride = self.steps.code.integers
        return _Position(self.steps + 1, self.inputs + input_stride, self.outputs + output_stride)

    def unfinished(self) -> Value:
        code = self.steps.code
        *_, lengths = code.pointers
        return self.steps < lengths.load(_stream(code))


class _Phases:
    """Emits the wide schedule. Scalars that outlive their kernel are kept after the arena, and then the cursor."""

    def __init__(self, module: ir.Module, isa: Isa, plan: Plan) -> None:
        self.module, self.isa, self.plan = module, isa, plan
        self.phases: list[list[Task]] = [[]]
        self.wide = _wide_steps(plan.schedule.steps)
        for wide, steps in groupby(plan.schedule.steps, self.wide.__contains__):
            if wide:
                self.phases += [*([step] for step in steps), []]
            else:
                self.phases[-1] += steps
        if len(self.phases) == 1:  # the first phase and the last are never wide, and are never the same
            self.phases.append([])
        self.kept = dict.fromkeys(x for phase in self.phases for x in self._inherited(phase))
        self.cursor = plan.arena.size + -(-len(self.kept) // _CURSOR) * _CURSOR
        self.arena_size = self.cursor + _CURSOR
        self.launches: list[Launch] = []

    @staticmethod
    def _inherited(phase: list[Task]) -> list[Vector]:
        own = {step.vector for step in phase}
        return [
            x for step in phase for x in step.reads if x.in_register and not isinstance(x, Constant) and x not in own
        ]

    @contextmanager
    def _kernel(self, wide: bool) -> Iterator[Block]:
        code = entry.entry_code(self.module, self.isa, f"{entry.ENTRY}_{len(self.launches)}")
        machine = Grid(code) if wide else Block(code, _NARROW_THREADS)
        yield machine
        machine.finish()
        blocks = machine.blocks
        self.launches.append(Launch(code.function.name, blocks["x"], blocks["z"], machine.threads, 0))

    def _arena(self, code: Code) -> Memory:
        return code.pointers[1] + _stream(code).times(self.arena_size)

    def _cursor(self, code: Code) -> Memory:
        return (self._arena(code) + self.cursor).of(64)

    def _resume(self, code: Code) -> _Position:
        """Returns from the kernel if the stream has ended."""
        position = _Position.load(self._cursor(code))
        with code.when(position.unfinished().equals(0)):
            code.finish()
        return position

    def emit(self) -> None:
        first, *middle, last = self.phases
        with self._kernel(wide=False) as machine:
            start = _Position.start(machine.code)
            self._take_floats(machine, start)
            machine.barrier()
            self._begin_step(machine, start, first)
        for phase in middle:
            with self._kernel(wide=not self.wide.isdisjoint(phase)) as machine:
                self._emit_phase(self._emitter(machine, self._resume(machine.code), phase), phase)
        with self._kernel(wide=False) as machine:
            position = self._resume(machine.code)
            self._take_floats(machine, position.next())
            self._end_step(self._emitter(machine, position, last), last)
            if any(map(_writes_outputs, first)):
                machine.barrier()  # a sampling call gives every step the same record of outputs
            self._begin_step(machine, position.next(), first)

    def _emitter(self, machine: Block, position: _Position, phase: list[Task]) -> StepEmitter:
        code, records, stream = machine.code, self.plan.records, _stream(machine.code)
        data, _, states, inputs, outputs, _ = code.pointers
        memories = {
            "constants": data,
            "arena": self._arena(code),
            "states": states + stream.times(records.states.size),
            "inputs": inputs + position.inputs + stream.times(records.inputs.size),
            "outputs": outputs + position.outputs + stream.times(records.outputs.size),
        }
        if isinstance(machine, Grid):
            return StepEmitter(machine, self.plan, memories)
        return BlockEmitter(machine, self.plan, memories, phase)

    def _emit_phase(self, emitter: StepEmitter, phase: list[Task]) -> None:
        kept = emitter.memories["arena"] + self.plan.arena.size
        slots = {x: kept + slot for slot, x in enumerate(self.kept)}
        emitter.registers = {x: slots[x].load() for x in self._inherited(phase)}
        emitter.emit(phase)
        for step in (step for step in phase if step.vector in slots):
            with emitter.machine.once():
                slots[step.vector].store(0, emitter.registers[step.vector])

    def _take_floats(self, machine: Block, position: _Position) -> None:
        with machine.code.when(position.unfinished()):
            entry.take_floats(self._emitter(machine, position, []), mode=machine.code.integers[1])

    def _begin_step(self, machine: Block, position: _Position, phase: list[Task]) -> None:
        with machine.once():
            for word, value in enumerate(position):
                self._cursor(machine.code).store(word, value)
        with machine.code.when(position.unfinished()):
            self._emit_phase(self._emitter(machine, position, phase), phase)

    def _end_step(self, emitter: StepEmitter, phase: list[Task]) -> None:
        _, mode, input_stride, _ = emitter.code.integers
        following = emitter.memories["inputs"] + input_stride
        self._emit_phase(emitter, phase)
        emitter.barrier()
        with emitter.code.when(entry.next_is_given(emitter, mode, following).equals(0)):
            entry.sample(emitter, mode, following)
        entry.give_floats(emitter, mode)


def emit_device(module: ir.Module, isa: Isa, plan: Plan) -> tuple[list[Launch], int]:
    """The launches, and the words of global memory that each stream needs."""
    resident = plan.arena.size + plan.records.states.size
    if resident <= SHARED_WORDS and not _wide_steps(plan.schedule.steps):
        entry.emit_entry(machine := Block(entry.entry_code(module, isa), THREADS), plan, BlockEmitter)
        machine.declare_threads()
        return [Launch(entry.ENTRY, 0, 1, THREADS, 4 * resident)], 0
    phases = _Phases(module, isa, plan)
    phases.emit()
    return phases.launches, phases.arena_size
