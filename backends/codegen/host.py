"""The functions that Python calls on a CPU, and the team of threads that shares one stream's wide maps.

    icosa_call(arguments)            `icosa_run`, with its arguments in one array, which ctypes passes faster
    icosa_help(constants, arena, n)  does part n of each wide map, until it has been idle for a while

The thread that runs the stream posts a map's number in each helper's slot. Whoever clears a slot first does that part,
so a helper that is asleep or late costs nothing. The slots, and each part's scratch, follow the arena.
"""

from collections.abc import Callable, Mapping
from functools import partial

from llvmlite import ir

from icosa.backends.codegen.code import Code, Isa, Memory, Value, Variable
from icosa.backends.codegen.entry import ENTRY, INTEGERS, POINTERS, emit_entry, entry_code
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.step import Plan, StepEmitter
from icosa.backends.kernels.maps import divided_up, rounded_up
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import Map

CALL, HELP = "icosa_call", "icosa_help"
SHARED_BLOCKS = 1 << 14  # a map that reads fewer blocks takes less time than handing it over
HELPED_BLOCKS = 1 << 17  # a step that reads fewer blocks takes less time than waking the helpers
LARGEST_FRAME = 1 << 15  # bytes of stack for one function; beyond this, LLVM calls a library on Windows
_TOUCH_STRIDE = 4096 - 64  # bytes: less than a page, and never the same cache set twice
_SLOT = 32  # words: two cache lines
_DONE, _TAKEN = 0, -1
_PATIENCE = 1 << 14  # an idle helper sleeps after this many pauses, of about 15 ns each


def _read(slot: Memory) -> Value:
    return Value(slot.code, slot.code.builder.load_atomic(slot.raw, "acquire", 4, typ=ir.IntType(32)))


def _write(slot: Memory, value: int) -> None:
    builder = slot.code.builder  # its own store_atomic does not take an opaque pointer
    builder._insert(ir.StoreAtomicInstr(builder.block, slot.code.constant(value).raw, slot.raw, "release", 4))


def _claim(slot: Memory, job: Value, mark: int) -> Value:
    """Atomically replaces `job` in a slot by `mark`, and says whether it was still there."""
    builder = slot.code.builder
    outcome = builder.cmpxchg(slot.raw, job.raw, slot.code.constant(mark).raw, "acquire", "acquire")
    return Value(slot.code, builder.extract_value(outcome, 1))


def _grow_stack(code: Code) -> None:
    """Touches the pages that the functions below will use. Windows's `__chkstk` would, but that is a library call."""
    if code.isa.grows_stack:
        top = Memory(code, code.call("llvm.stacksave.p0", ir.PointerType()).raw, 8)
        for depth in range(_TOUCH_STRIDE, 2 * LARGEST_FRAME, _TOUCH_STRIDE):
            _read(top + -depth)  # an atomic load, which LLVM neither drops nor reorders


def _emit_rows(emitter: StepEmitter, vector: Map, first: Value, stop: Value, scratch: Memory) -> None:
    """Computes a range of a map's rows that is known only at run time: whole tiles, and then single rows."""
    code, next_row = emitter.code, Variable(first)
    for size in sorted({vector.kernel.tile_rows, 1}, reverse=True):
        with code.loop(stop - (size - 1), size, next_row.value) as row:
            emitter.map_tile(vector, row, size, scratch)
            next_row.value = row + size


class Team:
    """The threads that share a stream's wide maps. Slot 0 is set while the stream runs, to keep the helpers awake."""

    def __init__(self, plan: Plan, make_machine: Callable[[Code], Machine], threads: int) -> None:
        self.plan, self.make_machine, self.threads = plan, make_machine, threads
        maps = (step.vector for step in plan.schedule.steps if isinstance(step.vector, Map))
        self.jobs = [vector for vector in maps if self._parts(vector) > 1]
        scratch = max((job.kernel.scratch_size for job in self.jobs), default=0)
        self.share = _SLOT + rounded_up(scratch, _SLOT)  # words for each thread
        self.arena_size = plan.arena.size + threads * self.share * bool(self.jobs)

    def _parts(self, vector: Map) -> int:
        """How many threads share a map. They split its rows if it has enough, and otherwise each row."""
        kernel = vector.kernel
        if kernel.work < SHARED_BLOCKS:
            return 1
        return self.threads if kernel.rows >= self.threads else kernel.parts

    def slot(self, arena: Memory, part: Value) -> Memory:
        return arena + self.plan.arena.size + part.times(self.share)

    def _do_part(self, data: Memory, arena: Memory, job: Value, part: Value) -> None:
        code = data.code
        emitter = StepEmitter(self.make_machine(code), self.plan, {"constants": data, "arena": arena})
        for number, vector in enumerate(self.jobs, 1):
            rows, scratch = vector.kernel.rows, self.slot(arena, part) + _SLOT
            with code.when(job.equals(number)):
                if rows < self.threads:  # every thread computes its part of every row
                    with code.loop(rows) as row:
                        emitter.map_tile(vector, row, 1, scratch, part)
                else:
                    share = divided_up(rows, self.threads)
                    first = part.times(share)
                    _emit_rows(emitter, vector, first, (first + share).minimum(rows), scratch)

    def run_part(self, data: Memory, arena: Memory, job: Value, part: Value) -> None:
        data.code.outlined("icosa_part", self._do_part, data, arena, job, part)

    def share_map(self, machine: Machine, data: Memory, arena: Memory, vector: Map) -> None:
        code, parts, number = machine.code, self._parts(vector), self.jobs.index(vector) + 1
        with code.loop(parts, 1, 1) as part:
            _write(self.slot(arena, part), number)
        self.run_part(data, arena, code.constant(number), code.index(0))
        with code.loop(parts, 1, 1) as part, code.when(_claim(self.slot(arena, part), code.constant(number), _DONE)):
            self.run_part(data, arena, code.constant(number), part)
        with code.loop(parts, 1, 1) as part, code.repeat() as again:
            again.value = _read(self.slot(arena, part)).nonzero()

    def emit_helper(self, module: ir.Module, isa: Isa) -> None:
        code = Code(module, isa, HELP, 2, 1)
        (data, arena), (part,) = code.pointers, code.integers
        _grow_stack(code)
        slot, idle = self.slot(arena, part), Variable(code.constant(0))
        with code.repeat() as again:
            job = _read(slot)
            with code.when(job > 0), code.when(_claim(slot, job, _TAKEN)):
                self.run_part(data, arena, job, part)
                _write(slot, _DONE)
            self.make_machine(code).pause()
            busy = (job | _read(self.slot(arena, code.index(0)))).nonzero()
            idle.value = busy.choose(code.constant(0), idle.value + 1)
            again.value = idle.value < _PATIENCE
        code.finish()


class _TeamEmitter(StepEmitter):
    def __init__(self, team: Team, machine: Machine, plan: Plan, memories: Mapping[str, Memory]) -> None:
        super().__init__(machine, plan, memories)
        self.team = team

    def map(self, step: Task, vector: Map) -> None:
        if vector in self.team.jobs:
            self.team.share_map(self.machine, self.memories["constants"], self.memories["arena"], vector)
        else:
            super().map(step, vector)


def emit_host(module: ir.Module, isa: Isa, plan: Plan, make_machine: Callable[[Code], Machine], threads: int) -> Team:
    team, entry = Team(plan, make_machine, threads), entry_code(module, isa)
    entry.function.linkage = "internal"
    emit_entry(make_machine(entry), plan, partial(_TeamEmitter, team))
    code = Code(module, isa, CALL, 1, 0)
    _grow_stack(code)
    words = [code.pointers[0].of(isa.address_bits).load(n) for n in range(POINTERS + INTEGERS)]
    pointers = [Memory(code, code.builder.inttoptr(word.raw, ir.PointerType())) for word in words[:POINTERS]]
    if team.jobs:
        _write(team.slot(pointers[1], code.index(0)), 1)
    code.call(ENTRY, None, *pointers, *words[POINTERS:])
    if team.jobs:
        _write(team.slot(pointers[1], code.index(0)), 0)
        team.emit_helper(module, isa)
    code.finish()
    return team
