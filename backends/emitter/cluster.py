"""CUDA's machine for the steps between wide maps, where those would keep one multiprocessor busy for too long."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from icosa.backends.emitter.code import Code, Memory, Value, integer_type
from icosa.backends.emitter.machine import Combine, Machine
from icosa.backends.emitter.nvptx import WARP, Block, register

BLOCKS = 8  # the most that every GPU with clusters allows
BLOCK_THREADS = 256
_WAIT = "llvm.nvvm.barrier.cluster.wait.aligned"


def _load_remote(memory: Memory, block: Value) -> Value:
    """The value at the same place in another block's shared memory."""
    code, register_class = memory.code, "r" if memory.bits == 32 else "l"
    own = Value(code, code.builder.ptrtoint(memory.raw, integer_type(32)))
    address = code.asm("mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", 32, own, block)
    return code.asm(f"ld.shared::cluster.b{memory.bits} $0, [$1];", f"={register_class},r", memory.bits, address)


class Cluster(Block):
    """Blocks on different multiprocessors that work as one large block. They share barriers, from sm_90 on."""

    def __init__(self, code: Code) -> None:
        super().__init__(code, BLOCK_THREADS)
        self.rank = register(code, "ctaid.x")
        self.thread, self.threads = self.rank.times(BLOCK_THREADS) + self.thread, BLOCKS * BLOCK_THREADS
        self.blocks["x"] = BLOCKS

    def finish(self) -> None:
        """No block may leave while another can still read its shared memory."""
        self._meet("llvm.nvvm.barrier.cluster.arrive.relaxed.aligned")
        super().finish()
        for axis, count in zip("xyz", (BLOCKS, 1, 1), strict=True):
            self._annotate(f"cluster_dim_{axis}", count)

    def _meet(self, arrival: str) -> None:
        self.code.call(arrival, None)
        self.code.call(_WAIT, None)

    def barrier(self) -> None:
        if not self._just_called(_WAIT):
            self._meet("llvm.nvvm.barrier.cluster.arrive.aligned")

    @contextmanager
    def passes(self, count: int) -> Iterator[tuple[Machine, Value]]:
        with self.code.loop(count, BLOCKS, self.rank) as number:
            yield Block(self.code, BLOCK_THREADS), number

    def _across_warps(self, partials: Memory, warps: int, combine: Combine, neutral: Value) -> Value:
        """A lane reads the same warp's result in every block, or in every few."""
        lane, own_warps = self.thread & WARP - 1, BLOCK_THREADS // WARP
        warp, first = lane & own_warps - 1, lane >> own_warps.bit_length() - 1
        results = [_load_remote(partials + warp, first + block) for block in range(0, BLOCKS, WARP // own_warps)]
        return self._across_warp(reduce(combine, results), combine)
