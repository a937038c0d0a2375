"""CUDA's machines: a warp, a thread block, and the whole grid."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce

from llvmlite import ir

from icosa.backends.codegen.code import Code, Isa, Memory, Value, Variable, integer_type
from icosa.backends.codegen.machine import Body, Combine, Machine, Size, Sizes, Stream, Term

THREADS, WARP = 256, 32
IN_FLIGHT = 4  # positions that a thread of a long loop loads before it stores any
MOST_TURNS = 8  # a loop that gives a thread no more positions than this is unrolled
TABLE_BYTES = 33_408  # the tables of 32 inputs
_PARTIAL_BYTES = 8 * WARP  # for a 64-bit value from each warp
_SHARED = 3  # the address space
ISA = Isa(index_bits=32, address_space=1, is_ptx=True)
_MOST_BLOCKS = 1 << 11  # along one axis of a launch: several for each multiprocessor of the largest GPU
_LIVE_THREADS = 2048  # for a row whose length is known only at run time
_PIECE_BITS = 22  # a third of a 64-bit value
_SIGN = -(1 << 31)
_BARRIER = "llvm.nvvm.barrier0"
_REDUCTIONS: dict[Combine, str] = {Value.__add__: "add", Value.maximum: "max", Value.minimum: "min"}


def register(code: Code, name: str) -> Value:
    return code.call(f"llvm.nvvm.read.ptx.sreg.{name}", integer_type(32))


def shared_array(code: Code, name: str, size: int) -> Memory:
    """`size` bytes of the block's shared memory. With none, those that the launch provides."""
    if name not in code.module.globals:
        array = ir.GlobalVariable(code.module, ir.ArrayType(ir.IntType(8), size), name, _SHARED)
        array.linkage, array.align = "internal" if size else "external", 128
        array.type = ir.PointerType(addrspace=_SHARED)
    return Memory(code, code.module.globals[name])


def table_memory(code: Code) -> Memory:
    """The shared memory that every map uses in turn."""
    return shared_array(code, "tables", TABLE_BYTES)


def exchanged(value: Value, distance: int) -> Value:
    """The word of the thread whose number differs from this one's in the bit `distance`. Whole warps must ask."""
    everyone, *where = map(value.code.constant, (-1, distance, WARP - 1))
    return value.code.call("llvm.nvvm.shfl.sync.bfly.i32", value.raw.type, everyone, value, *where)


class Warp(Machine):
    """Threads that take every `threads`-th position, starting at their own number."""

    def __init__(self, code: Code, thread: Value, threads: int = WARP) -> None:
        super().__init__(code)
        self.thread, self.threads = thread, threads
        self.turn = 0  # in an unrolled loop, how many positions this thread has taken before the present one

    @contextmanager
    def once(self) -> Iterator[None]:
        with self.code.when(self.thread.equals(0)):
            yield

    def sweep(self, size: Size, body: Body, lanes: int | None = None) -> None:
        """A thread takes `lanes` positions at once, so that it waits for their loads together.

        Unless `lanes` is 1, the body must not branch, nor read what it writes.
        """
        code, in_flight = self.code, lanes or IN_FLIGHT
        if isinstance(size, Value):  # a warp is a vector here, so its threads stay together
            with code.loop((size + (WARP - 1)) & -WARP, self.threads, self.thread) as position:
                body(position, 1)
            return

        def take(first: Value, turns: Sequence[int]) -> None:
            with code.stores_last() if len(turns) > 1 else nullcontext():
                for self.turn in turns:
                    body(first + self.turn * self.threads, 1)

        looped = size - size % (in_flight * self.threads) if size > (lanes or MOST_TURNS) * self.threads else 0
        if in_flight == 1 and looped:
            looped = size
        if looped:
            with code.loop(looped, in_flight * self.threads, self.thread) as first:
                take(first, range(in_flight))
        whole_turns, rest = divmod(size - looped, self.threads)
        for turn in range(0, whole_turns, in_flight):
            take(self.thread + looped, range(turn, min(turn + in_flight, whole_turns)))
        if rest:
            with code.when(self.thread < rest):
                take(self.thread + looped, [whole_turns])

    def accumulate(self, total: Memory, value: Value) -> None:
        self.code.builder.atomic_rmw("add", total.raw, value.raw, "monotonic")

    def _across_warp(self, value: Value, combine: Combine) -> Value:
        code, everyone = self.code, self.code.constant(-1)
        if value.bits == 32:
            return code.call(f"llvm.nvvm.redux.sync.{_REDUCTIONS[combine]}", value.raw.type, value, everyone)
        if combine is Value.__add__:  # in pieces whose sums fit 32 bits
            mask = (1 << _PIECE_BITS) - 1
            pieces = {shift: (value >> shift).resized(32) & mask for shift in range(0, 64, _PIECE_BITS)}
            first, *others = (self._across_warp(x, combine).resized(64) << shift for shift, x in pieces.items())
            return sum(others, first)
        assert combine is Value.maximum
        high, low = (value >> 32).resized(32), value.resized(32) ^ _SIGN
        top = self._across_warp(high, combine)
        rest = self._across_warp(high.equals(top).choose(low, _SIGN), combine) ^ _SIGN
        return (top.resized(64) << 32) | rest.resized(64, signed=False)

    def fold(self, size: Size, term: Term, combine: Combine, neutral: Value) -> Value:
        partial = Variable(neutral)

        def body(position: Value, _: int) -> None:
            partial.value = combine(partial.value, term(position, 1))

        self.sweep(size, body)
        return self._across_warp(partial.value, combine)

    def compact(self, size: int, chosen: Callable[[Value], Value], target: Memory) -> None:
        code, count = self.code, Variable(self.code.constant(0))
        with code.when(self.thread < WARP), code.loop(size, WARP) as start:
            position = start + self.thread
            mine = chosen(position.minimum(size - 1)) & (position < size)
            votes = code.call("llvm.nvvm.vote.ballot.sync", integer_type(32), code.constant(-1), mine)
            before = count.advance(votes.ones()) + (votes & (code.constant(1) << self.thread) - 1).ones()
            with code.when(mine):
                target.store(before, position)


class _Thread(Machine):
    """One of many. It must not write beyond its own row."""

    def compact(self, size: int, chosen: Callable[[Value], Value], target: Memory) -> None:
        count = Variable(self.code.index(0))
        with self.code.loop(size) as position, self.code.when(chosen(position)):
            target.store(count.advance(1), position)


class Block(Warp):
    """It serves a stream by itself. Under the narrow schedule, state and working memory are in shared memory."""

    def __init__(self, code: Code, threads: int) -> None:
        super().__init__(code, register(code, "tid.x"), threads)
        self.blocks = {"x": 1, "z": 1}  # that a launch needs along those axes
        self._partials = Variable(code.constant(0))  # folds take two buffers in turn, so each needs one barrier

    def _annotate(self, name: str, value: int) -> None:
        code = self.code
        code.module.add_named_metadata("nvvm.annotations", [code.function, name, code.constant(value).raw])

    def declare_threads(self) -> None:
        """Makes the function a kernel, and holds ptxas to the registers that so many threads can have."""
        self.code.function.calling_convention = "ptx_kernel"
        self._annotate("maxntidx", self.threads)
        self._annotate("minctasm", 1)  # or it would spill to fit a second block

    def finish(self) -> None:
        self.code.finish()
        self.declare_threads()

    @contextmanager
    def streams(self, count: Value, arena: Memory, states: Memory, sizes: Sizes) -> Iterator[Stream]:
        code, work = self.code, shared_array(self.code, "arena", 0)

        def copy(source: Memory, target: Memory) -> None:
            self.sweep(sizes[1], lambda i, _: target.store(i, source.load(i)))
            self.barrier()

        with code.loop(count, register(code, "nctaid.x"), register(code, "ctaid.x")) as number:
            stream = number.resized(64)
            saved, state = states + stream.times(sizes[1]), work + sizes[0]
            copy(saved, state)
            yield stream, work, state
            copy(state, saved)

    def _just_called(self, name: str) -> bool:
        """Whether nothing has touched memory since a call of this intrinsic."""
        earlier = reversed(self.code.builder.block.instructions)
        last = next((x for x in earlier if x.opname in ("load", "store", "call", "atomicrmw")), None)
        return bool(last and last.opname == "call" and getattr(last.callee, "name", None) == name)

    def barrier(self) -> None:
        if not self._just_called(_BARRIER):
            self.code.call(_BARRIER, None)

    def _crews(self, count: int, size: int, first: Value, threads: Value) -> Iterator[tuple[Machine, Value, Value]]:
        """A warp for each long row, and a thread for each short one."""
        bits = 5 if size >= WARP else 0
        with self.code.loop(count, threads >> bits, first >> bits) as number:
            yield Warp(self.code, self.thread & WARP - 1) if bits else _Thread(self.code), number, number.times(size)

    @contextmanager
    def rows(self, count: int, size: int) -> Iterator[tuple[Machine, Value, Value]]:
        if count == 1:
            yield self, self.code.index(0), self.code.index(0)
        else:
            yield from self._crews(count, size, self.thread, self.code.index(self.threads))

    def fold(self, size: Size, term: Term, combine: Combine, neutral: Value) -> Value:
        value = super().fold(size, term, combine, neutral)
        self._partials.value ^= _PARTIAL_BYTES
        partials = (shared_array(self.code, "partials", 2 * _PARTIAL_BYTES).of(8) + self._partials.value).of(value.bits)
        with self.code.when((self.thread & WARP - 1).equals(0)):
            partials.store(self.thread >> 5, value)
        self.barrier()
        busy = self.threads if isinstance(size, Value) else min(self.threads, size)
        return self._across_warps(partials, -(-busy // WARP), combine, neutral)

    def _across_warps(self, partials: Memory, warps: int, combine: Combine, neutral: Value) -> Value:
        """Combines the results of the first `warps`. Those of the others are neutral."""
        if warps > 8:
            lane = self.thread & WARP - 1
            return self._across_warp((lane < warps).choose(partials.load(lane.minimum(warps - 1)), neutral), combine)
        group = min(warps & -warps, 128 // partials.bits)  # as many as one load can bring
        loads = [partials.load(first, group, aligned=True) for first in range(0, warps, group)]
        results = [load.lane(n) for load in loads for n in range(group)]
        return reduce(combine, results)


class Grid(Block):
    """Every block of a launch works on one step of one stream."""

    def __init__(self, code: Code) -> None:
        super().__init__(code, THREADS)

    def _along(self, axis: str, wanted: int) -> tuple[Value, Value]:
        """How many blocks there are along an axis, and this one's number."""
        self.blocks[axis] = max(self.blocks[axis], min(wanted, _MOST_BLOCKS))
        return register(self.code, f"nctaid.{axis}"), register(self.code, f"ctaid.{axis}")

    def _threads(self, wanted: int) -> tuple[Value, Value]:
        count, number = self._along("x", -(-wanted // self.threads))
        bits = self.code.constant(self.threads.bit_length() - 1)
        return count.hidden_shift(bits), (number << bits) + self.thread

    def barrier(self) -> None:
        """The end of the launch is the barrier."""

    def sweep(self, size: Size, body: Body, lanes: int | None = None) -> None:
        stop, wanted = ((size + (WARP - 1)) & -WARP, _LIVE_THREADS) if isinstance(size, Value) else (size, size)
        with self.code.loop(stop, *self._threads(wanted)) as position:
            body(position, 1)

    @contextmanager
    def rows(self, count: int, size: int) -> Iterator[tuple[Machine, Value, Value]]:
        threads, first = self._threads(count * (WARP if size >= WARP else 1))
        yield from self._crews(count, size, first, threads)

    @contextmanager
    def map_tiles(self, count: int) -> Iterator[Value]:
        with self.code.loop(count, *self._along("z", count)) as tile:
            yield tile

    @contextmanager
    def passes(self, count: int) -> Iterator[tuple[Machine, Value]]:
        with self.code.loop(count, *self._along("x", count)) as number:
            yield Block(self.code, self.threads), number
