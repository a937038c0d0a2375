"""Runs emitted code in this process. Threads share out the streams."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from llvmlite import binding

from icosa.backends.emitter.code import ALIGNMENT
from icosa.backends.emitter.entry import ENTRY, run_counts
from icosa.backends.engine import Engine, Sampling
from icosa.backends.targets import Binary, Target, target_machine
from icosa.ir.graph import Program
from icosa.ir.types import Array

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_int64] * 6)


class _Block:
    """Bytes that start on a cache line."""

    def __init__(self, size: int, content: bytes = b"") -> None:
        self._owner = np.zeros(size + ALIGNMENT, np.uint8)
        self.address = self._owner.ctypes.data + -self._owner.ctypes.data % ALIGNMENT
        ctypes.memmove(self.address, content, len(content))


class Cpu(Engine):
    def __init__(self, program: Program, target: Target, binary: Binary, threads: int = 1) -> None:
        super().__init__(program)
        self._jit = binding.create_lljit_compiler(target_machine(target), use_jit_link=True)
        self._library = binding.JITLibraryBuilder().add_object_img(binary.code).export_symbol(ENTRY).link(self._jit, ENTRY)
        self._run = _SIGNATURE(self._library[ENTRY])
        self._constants = _Block(len(binary.constants), binary.constants)
        self._arenas = [_Block(4 * binary.arena_size) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(max(threads - 1, 1))
        self._busy = threading.Lock()  # the arenas serve one call at a time

    def execute(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> None:
        counts = run_counts(inputs, outputs, sampling, forced)
        arrays = [(array.ctypes.data, 4 * array.shape[-1]) for array in (states, inputs, outputs)]

        def work(arena: _Block, first: int, stop: int) -> None:
            pointers = [address + first * size for address, size in arrays]
            self._run(self._constants.address, arena.address, *pointers, stop - first, *counts)

        workers = min(len(self._arenas), len(states))
        with self._busy:
            if workers <= 1:
                work(self._arenas[0], 0, len(states))
                return
            shares = pairwise(len(states) * worker // workers for worker in range(workers + 1))
            own, *others = ((arena, *share) for arena, share in zip(self._arenas, shares, strict=False))
            jobs = [self._pool.submit(work, *share) for share in others]
            try:
                work(*own)
            finally:
                for job in jobs:
                    job.result()
