"""The team of threads that shares one stream's work on a CPU.

The thread that runs the stream posts a job's number in each helper's slot. Whoever clears a slot first does that part,
so a helper that is asleep or late costs nothing. The slots, and each part's scratch, follow the arena.
"""

from collections.abc import Callable

from llvmlite import ir

from icosa.backends.codegen.code import Memory, Operand, Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.kernels.maps import rounded_up

_SLOT = 32  # words: two cache lines
_DONE, _TAKEN = 0, -1
_PATIENCE = 1 << 14  # an idle helper sleeps after this many pauses, of about 15 ns each
type Job = Callable[[Memory, Memory, Value], None]  # emits one part of it, given the constants, the arena and the part


def read_atomically(slot: Memory) -> Value:
    return Value(slot.code, slot.code.builder.load_atomic(slot.raw, "acquire", 4, typ=ir.IntType(32)))


def _write(slot: Memory, value: Value) -> None:
    builder = slot.code.builder  # its own store_atomic does not take an opaque pointer
    builder._insert(ir.StoreAtomicInstr(builder.block, value.raw, slot.raw, "release", 4))


def _claim(slot: Memory, job: Value, mark: int) -> Value:
    """Atomically replaces `job` in a slot by `mark`, and says whether it was still there."""
    builder = slot.code.builder
    outcome = builder.cmpxchg(slot.raw, job.raw, slot.code.constant(mark).raw, "acquire", "acquire")
    return Value(slot.code, builder.extract_value(outcome, 1))


class Team:
    """Slot 0 is set while the stream runs, to keep the helpers awake."""

    def __init__(self, threads: int, start: int, scratch_size: int) -> None:
        """The slots begin `start` words into the arena."""
        self.threads, self._start = threads, start
        self.stride = _SLOT + rounded_up(scratch_size, _SLOT)  # words for each thread
        self.end = start + threads * self.stride
        self.jobs: list[Job] = []

    def _slot(self, arena: Memory, part: Value) -> Memory:
        return arena + self._start + part.times(self.stride)

    def scratch(self, arena: Memory, part: Value) -> Memory:
        return self._slot(arena, part) + _SLOT

    def _do_part(self, data: Memory, arena: Memory, job: Value, part: Value) -> None:
        for number, emit in enumerate(self.jobs, 1):
            with data.code.when(job.equals(number)):
                emit(data, arena, part)

    def _run_part(self, data: Memory, arena: Memory, job: Value, part: Value) -> None:
        data.code.outlined("icosa_part", self._do_part, data, arena, job, part)

    def _share_out(self, data: Memory, arena: Memory, job: Value, parts: Value) -> None:
        code, number = data.code, job.resized(32)
        with code.loop(parts, 1, 1) as part:
            _write(self._slot(arena, part), number)
        self._run_part(data, arena, job, code.index(0))
        with code.loop(parts, 1, 1) as part, code.when(_claim(self._slot(arena, part), number, _DONE)):
            self._run_part(data, arena, job, part)
        with code.loop(parts, 1, 1) as part, code.repeat() as again:
            again.value = read_atomically(self._slot(arena, part)).nonzero()

    def share(self, data: Memory, arena: Memory, job: int, parts: Operand) -> None:
        """Does the job at that place in `jobs`, which must all be listed by now."""
        code = data.code
        code.outlined("icosa_share", self._share_out, data, arena, code.index(job + 1), code.index(parts))

    def set_running(self, arena: Memory, is_running: bool) -> None:
        _write(self._slot(arena, arena.code.index(0)), arena.code.constant(is_running))

    def emit_helper(self, machine: Machine) -> None:
        """Fills the function that does part n of each job, until it has been idle for a while."""
        code = machine.code
        (data, arena), (part,) = code.pointers, code.integers
        slot, idle = self._slot(arena, part), Variable(code.constant(0))
        with code.repeat() as again:
            job = read_atomically(slot)
            with code.when(job > 0), code.when(_claim(slot, job, _TAKEN)):
                self._run_part(data, arena, job, part)
                _write(slot, code.constant(_DONE))
            machine.pause()
            busy = (job | read_atomically(self._slot(arena, code.index(0)))).nonzero()
            idle.value = busy.choose(code.constant(0), idle.value + 1)
            again.value = idle.value < _PATIENCE
        code.finish()
