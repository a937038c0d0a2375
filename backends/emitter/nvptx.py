"""CUDA's machines: a warp, a thread block, and the whole grid."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from llvmlite import ir

from icosa.backends.emitter.code import Code, Isa, Memory, Value, Variable, integer_type
from icosa.backends.emitter.machine import Body, Combine, Machine, Sizes, Stream, Term

THREADS, WARP = 256, 32
IN_FLIGHT = 4  # positions that a thread of a long loop loads before it stores any
_SHARED = 3  # the address space
ISA = Isa(index_bits=32, address_space=1, is_ptx=True)
_MOST_BLOCKS = 1 << 11  # along one axis of a launch: several for each multiprocessor of the largest GPU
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


class Warp(Machine):
    """Threads that take every `threads`-th position, starting at their own number."""

    def __init__(self, code: Code, thread: Value, threads: int = WARP) -> None:
        super().__init__(code)
        self.thread, self.threads = thread, threads

    @contextmanager
    def once(self) -> Iterator[None]:
        with self.code.when(self.thread.equals(0)):
            yield

    def sweep(self, size: int, body: Body, lanes: int | None = None) -> None:
        """A thread takes several positions at once, unless `lanes` is 1, so that it waits for their loads together."""
        code, in_flight = self.code, min(lanes or IN_FLIGHT, size // self.threads)
        whole = size - size % (in_flight * self.threads) if in_flight > 1 else 0
        if whole:
            with code.loop(whole, in_flight * self.threads, self.thread) as first, code.stores_last():
                for turn in range(in_flight):
                    body(first + turn * self.threads, 1)
        if size - whole > self.threads:
            with code.loop(size, self.threads, self.thread + whole) as position:
                body(position, 1)
        elif size > whole:
            with code.when(self.thread < size - whole):
                body(self.thread + whole, 1)

    def accumulate(self, total: Memory, value: Value) -> None:
        self.code.builder.atomic_rmw("add", total.raw, value.raw, "monotonic")

    def _across_warp(self, value: Value, combine: Combine) -> Value:
        code, everyone = self.code, self.code.constant(-1)
        if value.bits == 32:
            return code.call(f"llvm.nvvm.redux.sync.{_REDUCTIONS[combine]}", value.raw.type, value, everyone)
        for distance in (16, 8, 4, 2, 1):
            where = code.constant(distance), code.constant(WARP - 1)
            low, high = (
                code.call("llvm.nvvm.shfl.sync.bfly.i32", integer_type(32), everyone, half.resized(32), *where)
                for half in (value, value >> 32)
            )
            value = combine(value, high.resized(64) << 32 | low.resized(64, signed=False))
        return value

    def fold(self, size: int, term: Term, combine: Combine, neutral: Value) -> Value:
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
    """It serves a stream by itself, with state and working memory in shared memory."""

    def __init__(self, code: Code, threads: int = THREADS) -> None:
        super().__init__(code, register(code, "tid.x"), threads)

    def declare_threads(self) -> None:
        """Makes the function a kernel, and holds ptxas to the registers that so many threads can have."""
        code = self.code
        code.function.calling_convention = "ptx_kernel"
        code.module.add_named_metadata("nvvm.annotations", [code.function, "maxntidx", code.constant(self.threads).raw])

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

    def barrier(self) -> None:
        name, block = "llvm.nvvm.barrier0", self.code.builder.block
        last = next(
            (x for x in reversed(block.instructions) if x.opname in ("load", "store", "call", "atomicrmw")), None
        )
        if not (last and last.opname == "call" and last.callee.name == name):
            self.code.call(name, None)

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

    def fold(self, size: int, term: Term, combine: Combine, neutral: Value) -> Value:
        value = super().fold(size, term, combine, neutral)
        partials = shared_array(self.code, "partials", 8 * WARP).of(neutral.bits)
        lane, warps = self.thread & WARP - 1, -(-min(self.threads, size) // WARP)
        with self.code.when(lane.equals(0)):
            partials.store(self.thread >> 5, value)
        self.barrier()
        if warps > 8:
            result = self._across_warp((lane < warps).choose(partials.load(lane.minimum(warps - 1)), neutral), combine)
        else:
            result = reduce(combine, [partials.load(warp) for warp in range(warps)])
        self.barrier()
        return result


class Grid(Block):
    """Every block of a launch works on one step of one stream. `blocks` says how many it needs along x and z."""

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self.blocks = {"x": 1, "z": 1}

    def _along(self, axis: str, wanted: int) -> tuple[Value, Value]:
        """How many blocks there are along an axis, and this one's number."""
        self.blocks[axis] = max(self.blocks[axis], min(wanted, _MOST_BLOCKS))
        return register(self.code, f"nctaid.{axis}"), register(self.code, f"ctaid.{axis}")

    def _threads(self, wanted: int) -> tuple[Value, Value]:
        count, number = self._along("x", -(-wanted // self.threads))
        return count.times(self.threads), number.times(self.threads) + self.thread

    def barrier(self) -> None:
        """The end of the launch is the barrier."""

    def sweep(self, size: int, body: Body, lanes: int | None = None) -> None:
        with self.code.loop(size, *self._threads(size)) as position:
            body(position, 1)

    @contextmanager
    def rows(self, count: int, size: int) -> Iterator[tuple[Machine, Value, Value]]:
        threads, first = self._threads(count * (WARP if size >= WARP else 1))
        yield from self._crews(count, size, first, threads)

    @contextmanager
    def map_rows(self, count: int) -> Iterator[Value]:
        with self.code.loop(count, *self._along("z", count)) as row:
            yield row

    @contextmanager
    def passes(self, count: int) -> Iterator[tuple[Machine, Value]]:
        with self.code.loop(count, *self._along("x", count)) as number:
            yield Block(self.code), number
