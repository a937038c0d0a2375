"""Runs a program in one launch: a thread block for each stream, with the token loop and sampler on the device."""

import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from icosa.backends.emitter import nvptx
from icosa.backends.emitter.entry import ENTRY, run_counts
from icosa.backends.engine import Engine, Sampling
from icosa.backends.targets import Binary
from icosa.ir.graph import Program
from icosa.ir.types import Array
from icosa.runtime_cuda.driver import Device

_BLOCKS_PER_MULTIPROCESSOR = 4


class Cuda(Engine):
    """It owns `device`. `binary` holds a cubin for that device's architecture."""

    def __init__(self, program: Program, binary: Binary, device: Device) -> None:
        super().__init__(program)
        self._device = device
        weakref.finalize(self, device.close)
        arena = 4 * binary.arena_size
        self._shared_bytes, self._global_bytes = (arena, 0) if nvptx.fits_shared(binary.arena_size) else (0, arena)
        with device.current():
            self._function = device.load(binary.code, ENTRY, self._shared_bytes)
            self._constants = device.upload("constants", np.frombuffer(binary.constants, np.uint8))

    def bind(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> Callable[[], None]:
        return partial(self._execute, states, inputs, outputs, sampling, forced)

    def _execute(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> None:
        device = self._device
        blocks = min(len(states), _BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors)
        arrays = {"states": states, "inputs": inputs, "outputs": outputs}
        with device.current():
            arena = device.buffer("arena", blocks * self._global_bytes)
            pointers = [self._constants, arena, *(device.upload(name, array) for name, array in arrays.items())]
            counts = [len(states), *run_counts(inputs, outputs, sampling, forced)]
            device.launch(self._function, blocks, nvptx.THREADS, self._shared_bytes, pointers + counts)
            for name, array in arrays.items():
                if sampling or name != "inputs":
                    device.download(name, array)
