"""The functions that Python calls on a CPU.

icosa_call(arguments)            `icosa_run`, with its arguments in one array, which ctypes passes faster
icosa_help(constants, arena, n)  does part n of each job that the team shares, until it has been idle for a while
"""

from collections.abc import Callable, Mapping
from functools import partial

from llvmlite import ir

from icosa.backends.codegen.code import Code, Isa, Memory, Value
from icosa.backends.codegen.entry import ENTRY, INTEGERS, POINTERS, emit_entry, entry_code
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.places import Plan
from icosa.backends.codegen.step import StepEmitter
from icosa.backends.codegen.team import Team, read_atomically
from icosa.backends.codegen.tiles import emit_tiled_entry
from icosa.backends.kernels.maps import divided_up
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import Map

CALL, HELP = "icosa_call", "icosa_help"
SHARED_BLOCKS = 1 << 14  # a map that reads fewer blocks takes less time than handing it over
HELPED_BLOCKS = 1 << 17  # a step that reads fewer blocks takes less time than waking the helpers
LARGEST_FRAME = 1 << 15  # bytes of stack for one function; beyond this, LLVM calls a library on Windows
_TOUCH_STRIDE = 4096 - 64  # bytes: less than a page, and never the same cache set twice


def _grow_stack(code: Code) -> None:
    """Touches the pages that the functions below will use. Windows's `__chkstk` would, but that is a library call."""
    if code.isa.grows_stack:
        top = Memory(code, code.call("llvm.stacksave.p0", ir.PointerType()).raw, 8)
        for depth in range(_TOUCH_STRIDE, 2 * LARGEST_FRAME, _TOUCH_STRIDE):
            read_atomically(top + -depth)  # an atomic load, which LLVM neither drops nor reorders


def _emit_rows(emitter: StepEmitter, vector: Map, first: Value, stop: Value, scratch: Memory) -> None:
    """Computes a range of a map's rows that is known only at run time."""
    if vector.kernel.tile_rows > 1:
        emitter.map_tile(vector, first, stop - first, scratch)
        return
    with emitter.code.loop(stop, 1, first) as row:
        emitter.map_tile(vector, row, 1, scratch)


class _SharedMaps:
    """The wide maps of a program that takes one step at a time, as the jobs of a team."""

    def __init__(self, plan: Plan, make_machine: Callable[[Code], Machine], threads: int) -> None:
        self.plan, self.make_machine, self.threads = plan, make_machine, threads
        maps = (step.vector for step in plan.schedule.steps if isinstance(step.vector, Map))
        self.maps = [vector for vector in maps if self.parts(vector) > 1]
        scratch = max((vector.kernel.scratch_size for vector in self.maps), default=0)
        self.team = Team(threads * bool(self.maps), plan.arena.size, scratch)
        self.team.jobs += [partial(self._do_part, vector) for vector in self.maps]

    def parts(self, vector: Map) -> int:
        """How many threads share a map. They split its rows if it has enough, and otherwise each row."""
        kernel = vector.kernel
        if kernel.work < SHARED_BLOCKS:
            return 1
        return self.threads if kernel.rows >= self.threads else kernel.parts

    def _do_part(self, vector: Map, data: Memory, arena: Memory, part: Value) -> None:
        emitter = StepEmitter(self.make_machine(data.code), self.plan, {"constants": data, "arena": arena})
        rows, scratch = vector.kernel.rows, self.team.scratch(arena, part)
        if rows < self.threads:  # every thread computes its part of every row
            with data.code.loop(rows) as row:
                emitter.map_tile(vector, row, 1, scratch, part)
        else:
            share = divided_up(rows, self.threads)
            first = part.times(share)
            _emit_rows(emitter, vector, first, (first + share).minimum(rows), scratch)


class _TeamEmitter(StepEmitter):
    def __init__(self, shared: _SharedMaps, machine: Machine, plan: Plan, memories: Mapping[str, Memory]) -> None:
        super().__init__(machine, plan, memories)
        self.shared = shared

    def map(self, step: Task, vector: Map) -> None:
        if vector in self.shared.maps:
            job, parts = self.shared.maps.index(vector), self.shared.parts(vector)
            self.shared.team.share(self.memories["constants"], self.memories["arena"], job, parts)
        else:
            super().map(step, vector)


def emit_host(module: ir.Module, isa: Isa, plan: Plan, make_machine: Callable[[Code], Machine], threads: int) -> Team:
    entry = entry_code(module, isa)
    entry.function.linkage = "internal"
    if plan.stages:
        team = emit_tiled_entry(entry, plan, make_machine, threads)
    else:
        shared = _SharedMaps(plan, make_machine, threads)
        emit_entry(make_machine(entry), plan, partial(_TeamEmitter, shared))
        team = shared.team
    code = Code(module, isa, CALL, 1, 0)
    _grow_stack(code)
    words = [code.pointers[0].of(isa.address_bits).load(n) for n in range(POINTERS + INTEGERS)]
    pointers = list(map(Memory.at, words[:POINTERS]))
    if team.jobs:
        team.set_running(pointers[1], True)
    code.call(ENTRY, None, *pointers, *words[POINTERS:])
    if team.jobs:
        team.set_running(pointers[1], False)
        _grow_stack(helper := Code(module, isa, HELP, 2, 1))
        team.emit_helper(make_machine(helper))
    code.finish()
    return team
