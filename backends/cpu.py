"""Runs emitted code in this process. Threads share out the streams."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
from llvmlite import binding

from icosa.backends.emitter.code import ALIGNMENT
from icosa.backends.emitter.entry import ENTRY, run_counts
from icosa.backends.engine import Engine, Sampling
from icosa.backends.targets import Binary, Target, target_machine
from icosa.ir.graph import Program
from icosa.ir.types import Array


def _aligned(size: int, content: bytes = b"") -> ctypes.c_void_p:
    """Bytes that start on a cache line, and live as long as the pointer."""
    block = np.zeros(size + ALIGNMENT, np.uint8)
    pointer = block[-block.ctypes.data % ALIGNMENT :].ctypes.data_as(ctypes.c_void_p)
    ctypes.memmove(pointer, content, len(content))
    return pointer


class Cpu(Engine):
    def __init__(self, program: Program, target: Target, binary: Binary, threads: int = 1) -> None:
        super().__init__(program)
        self._jit = binding.create_lljit_compiler(target_machine(target), use_jit_link=True)
        self._library = (
            binding.JITLibraryBuilder().add_object_img(binary.code).export_symbol(ENTRY).link(self._jit, ENTRY)
        )
        self._run = ctypes.CFUNCTYPE(None)(self._library[ENTRY])  # its arguments are converted once, by `bind`
        self._constants = _aligned(len(binary.constants), binary.constants)
        self._arenas = [_aligned(4 * binary.arena_size) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(max(threads - 1, 1))

    def bind(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> Callable[[], None]:
        counts = run_counts(inputs, outputs, sampling, forced)
        workers = min(len(self._arenas), len(states))
        shares: list[Callable[[], None]] = []
        for worker, arena in enumerate(self._arenas[:workers]):
            first, stop = (len(states) * n // workers for n in (worker, worker + 1))
            # These pointers keep their arrays alive.
            pointers = [x[..., first:, :].ctypes.data_as(ctypes.c_void_p) for x in (states, inputs, outputs)]
            sizes = map(ctypes.c_int64, (stop - first, *counts))
            shares.append(partial(self._run, self._constants, arena, *pointers, *sizes))
        return shares[0] if workers == 1 else partial(self._together, shares)

    def _together(self, shares: list[Callable[[], None]]) -> None:
        jobs = [self._pool.submit(share) for share in shares[1:]]
        try:
            shares[0]()
        finally:
            wait(jobs)
