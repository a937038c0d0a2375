"""Runs emitted code in this process. Threads share out the streams, or else help with one stream's wide maps."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
from llvmlite import binding

from icosa.backends.codegen.code import ALIGNMENT
from icosa.backends.codegen.host import CALL, HELP
from icosa.backends.runtime.binary import Binary
from icosa.backends.runtime.engine import Engine, Workload, aligned_zeros
from icosa.backends.targets import Target
from icosa.ir.graph import Program

_WORTH_A_THREAD = 1 << 21  # blocks and elements that take about 150 us, several times the cost of waking a thread


def usable_threads(wanted: int) -> int:
    """Limits a thread count to the process's cores, since helpers spin while they wait."""
    return min(wanted, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def loaded(code: bytes, target: Target) -> binding.ExecutionEngine:
    """Links an object file into this process, for as long as the result lives.

    JITLink is missing on Windows. llvmlite's memory manager keeps code and constants within a 32-bit offset.
    """
    jit = binding.create_mcjit_compiler(binding.parse_assembly(""), target.llvm_machine(), use_lmm=True)
    jit.add_object_file(binding.ObjectFileRef.from_data(code))
    jit.finalize_object()
    return jit


class Cpu(Engine):
    def __init__(self, program: Program, target: Target, binary: Binary, threads: int = 1) -> None:
        super().__init__(program)
        self._jit = loaded(binary.code, target)
        address = self._jit.get_function_address
        self._call = ctypes.CFUNCTYPE(None)(address(CALL))
        self._help = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(address(HELP)) if binary.helped else None
        self._constants = np.frombuffer(binary.constants, np.int32)
        if self._constants.ctypes.data % ALIGNMENT:  # it was not mapped from the cache
            self._constants = aligned_zeros(len(self._constants))
            self._constants[:] = np.frombuffer(binary.constants, np.int32)
        self._arenas = [aligned_zeros(binary.arena_size) for _ in range(threads)]
        self._work = binary.work
        self._process = 0

    def _threads(self) -> ThreadPoolExecutor:
        if self._process != os.getpid():  # a forked child has none of its parent's threads
            self._process, self._asleep = os.getpid(), set(range(1, len(self._arenas)))
            self._pool = ThreadPoolExecutor(2 * len(self._arenas))
        return self._pool

    def bind(self, call: Workload) -> Callable[[], None]:
        streams = len(call.states)
        workers = max(1, min(len(self._arenas), streams, self._work * int(call.lengths.sum()) // _WORTH_A_THREAD))
        shares: list[Callable[[], None]] = []
        for worker, arena in enumerate(self._arenas[:workers]):
            first, stop = (streams * n // workers for n in (worker, worker + 1))
            arrays = self._constants, arena, call.states[first:], call.inputs[:, first:], call.outputs[:, first:]
            words = *(x.ctypes.data for x in (*arrays, call.lengths[first:])), stop - first, *call.counts
            arguments = (ctypes.c_uint64 * len(words))(*words)
            arguments.owners = call, self  # type: ignore[attr-defined]
            shares.append(partial(self._call, arguments))
        if workers > 1:
            return partial(self._together, shares)
        return partial(self._helped, shares[0]) if self._help else shares[0]

    def _together(self, shares: list[Callable[[], None]]) -> None:
        jobs = [self._threads().submit(share) for share in shares[1:]]
        try:
            shares[0]()
        finally:
            wait(jobs)

    def _helped(self, run: Callable[[], None]) -> None:
        pool = self._threads()
        while self._asleep:
            pool.submit(self._helper, self._asleep.pop())
        run()

    def _helper(self, part: int) -> None:
        assert self._help
        self._help(self._constants.ctypes.data, self._arenas[0].ctypes.data, part)
        self._asleep.add(part)
