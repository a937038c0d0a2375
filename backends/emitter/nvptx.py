"""CUDA: one thread block serves a stream, with its state and working memory in shared memory where they fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from llvmlite import ir

from icosa.backends.emitter.code import Code, Memory, Value, Variable, integer_type
from icosa.backends.emitter.machine import Body, Combine, Machine, Term

THREADS, WARP = 256, 32
SHARED_BYTES = 96 * 1024  # a block can ask for this much on every architecture from sm_80
GLOBAL, _SHARED = 1, 3  # address spaces


def fits_shared(words: int) -> bool:
    return 4 * words <= SHARED_BYTES


class Block(Machine):
    threads = THREADS

    def __init__(self, code: Code) -> None:
        super().__init__(code)
        code.function.calling_convention = "ptx_kernel"
        self.thread = self._register("tid.x")
        self._partials = self._shared("partials", 8 * THREADS // WARP)

    def _register(self, name: str) -> Value:
        return self.code.call(f"llvm.nvvm.read.ptx.sreg.{name}", integer_type(32)).resized(64, signed=False)

    def _shared(self, name: str, size: int) -> Memory:
        """With no size, the block that the launch provides."""
        array = ir.GlobalVariable(self.code.module, ir.ArrayType(ir.IntType(8), size), name, _SHARED)
        array.linkage, array.align, array.type = (
            "internal" if size else "external",
            16,
            ir.PointerType(addrspace=_SHARED),
        )
        return Memory(self.code, array)

    def arena(self, memory: Memory, size: int) -> Memory:
        if fits_shared(size):
            return self._shared("arena", 0)
        return memory + self._register("ctaid.x").times(size)

    @contextmanager
    def streams(self, count: Value) -> Iterator[Value]:
        with self.code.loop(count, self._register("nctaid.x"), self._register("ctaid.x")) as stream:
            yield stream

    def barrier(self) -> None:
        self.code.call("llvm.nvvm.barrier.cta.sync.aligned.all", None, self.code.constant(0))

    @contextmanager
    def once(self) -> Iterator[None]:
        with self.code.when(self.thread.equals(0)):
            yield

    @contextmanager
    def rows(self, count: int, size: int) -> Iterator[tuple[Machine, Value, Value]]:
        if count < WARP // 4:
            with super().rows(count, size) as row:
                yield row
        else:
            with self.code.loop(count, THREADS, self.thread) as number:
                yield Machine(self.code), number, number.times(size)

    def sweep(self, size: int, body: Body, lanes: int | None = None) -> None:
        with self.code.loop(size, THREADS, self.thread) as position:
            body(position, 1)

    def _exchanged(self, value: Value, distance: int) -> Value:
        if value.bits == 64:
            low, high = (self._exchanged(part.resized(32), distance) for part in (value, value >> 32))
            return high.resized(64) << 32 | low.resized(64, signed=False)
        everyone, distance_, last = (self.code.constant(n) for n in (-1, distance, WARP - 1))
        return self.code.call("llvm.nvvm.shfl.sync.bfly.i32", value.raw.type, everyone, value, distance_, last)

    def fold(self, size: int, term: Term, combine: Combine, neutral: Value) -> Value:
        partial = Variable(neutral)
        with self.code.loop(size, THREADS, self.thread) as position:
            partial.value = combine(partial.value, term(position, 1))
        value, partials = partial.value, self._partials.of(neutral.bits)
        for distance in (16, 8, 4, 2, 1):
            value = combine(value, self._exchanged(value, distance))
        with self.code.when((self.thread & WARP - 1).equals(0)):
            partials.store(self.thread >> 5, value)
        self.barrier()
        result = reduce(combine, [partials.load(warp) for warp in range(min(THREADS, size + WARP - 1) // WARP)])
        self.barrier()
        return result
