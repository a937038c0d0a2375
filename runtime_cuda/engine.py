"""Runs a program's kernels, under the schedule that the compiler chose. No token makes a round trip to the host."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from icosa.backends.runtime.binary import Binary
from icosa.backends.runtime.engine import Engine, Mode, Record, Results, Workload
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program
from icosa.runtime_cuda.arrays import DeviceArray
from icosa.runtime_cuda.driver import Device, Kernel, Rows

_BLOCKS_PER_MULTIPROCESSOR = 8
_GRAPH_KERNELS = 64
_WAVE_BYTES, _WAVE_STREAMS = 1 << 30, 65535  # the wide schedule serves streams in waves of at most this much


def _field(address: int, record: Record, name: str) -> tuple[Rows, int]:
    """Where a field lies in an array of records, and its bytes."""
    span = record.fields[name]
    return (address + 4 * span.start, 4 * record.size), 4 * (span.stop - span.start)


class Cuda(Engine):
    """Serves a program on `device`, which it owns. `binary` holds a cubin for that device's architecture."""

    def __init__(self, program: Program, binary: Binary, device: Device) -> None:
        super().__init__(program)
        self._device, self._launches, self._arena_bytes = device, binary.launches, 4 * binary.arena_size
        self._recorded: dict[str, list[int]] = {}  # the arguments in each graph
        weakref.finalize(self, device.close)
        with device.current():
            self._functions = device.load(binary.code, [(x.name, x.shared_bytes) for x in binary.launches])
            self._constants = device.upload("constants", np.frombuffer(binary.constants, np.uint8))
            device.wait()

    def bind(self, call: Workload) -> Callable[[], None]:
        return partial(self._execute, call)

    def resident(self, name: str, value: Any) -> Any:
        """Integers come to the host, where their range is checked."""
        array, port = DeviceArray.borrow(self._device, name, value), self.records.interface.inputs.get(name)
        if array is None or not array.size or not (port and port.is_float):
            return np.asarray(array) if array and array.size else None
        if array.dtype != np.float32:
            raise IcosaError(f"input {name} is on the GPU, where it must be float32, not {array.dtype}")
        return array

    def run_resident(self, call: Workload, inputs: Mapping[str, Any], results: Results) -> dict[str, Any]:
        device, records, rows = self._device, self.records, call.inputs[..., 0].size
        given = {name: DeviceArray.allocate(device, *kind) for name, kind in results.items()}
        with device.current():
            whole = len(inputs) == len(records.interface.inputs)
            address = device.buffer("inputs", call.inputs.nbytes) if whole else device.upload("inputs", call.inputs)
            for name, array in inputs.items():
                field, size = _field(address, records.inputs, name)
                device.copy_rows(field, (array.address, size), size, rows)
            outputs = self._run(call, address)
            for name, array in given.items():
                field, size = _field(outputs, records.outputs, name)
                device.copy_rows((array.address, size), field, size, rows)
            device.wait()
        return given

    def _execute(self, call: Workload) -> None:
        device = self._device
        with device.current():
            inputs = device.upload("inputs", call.inputs)
            outputs = self._run(call, inputs)
            device.download(*((inputs, call.inputs) if call.mode & Mode.SAMPLING else (outputs, call.outputs)))
            device.wait()

    def _run(self, call: Workload, inputs: int) -> int:
        """Queues the work and the states' return, and gives the outputs' address."""
        device, records, streams = self._device, self.records, len(call.states)
        wave = max(1, min(_WAVE_BYTES // self._arena_bytes, _WAVE_STREAMS)) if self._arena_bytes else streams
        arena = device.buffer("arena", min(wave, streams) * self._arena_bytes)
        states, outputs = device.upload("states", call.states), device.buffer("outputs", call.outputs.nbytes)
        addresses = states, inputs, outputs, device.upload("lengths", call.lengths)
        sizes = records.states.size, records.inputs.size, records.outputs.size, 1
        for first in range(0, streams, wave):
            lengths = call.lengths[first : first + wave]
            pointers = (address + 4 * first * size for address, size in zip(addresses, sizes, strict=True))
            arguments = [self._constants, arena, *pointers, len(lengths), *call.counts]
            start, *phases = self._kernels(len(lengths))
            device.launch(start, arguments)
            if phases:
                self._replay(phases, arguments, int(lengths.max()))
        device.download(states, call.states)
        return outputs

    def _replay(self, phases: list[Kernel], arguments: list[int], steps: int) -> None:
        """The GPU idles between one graph and the next, so a graph holds several steps where it can."""
        several = max(1, _GRAPH_KERNELS // len(phases))
        for count, times in ((several, steps // several), (1, steps % several)):
            name = f"graph of {count}"
            if times and self._recorded.get(name) != arguments:
                self._recorded.pop(name, None)
                self._device.record(name, phases * count, arguments)
                self._recorded[name] = arguments
            self._device.replay(name, times)

    def _kernels(self, streams: int) -> Iterator[Kernel]:
        most = _BLOCKS_PER_MULTIPROCESSOR * self._device.multiprocessors
        for function, launch in zip(self._functions, self._launches, strict=True):
            grid = (launch.blocks, streams, launch.rows) if launch.blocks else (min(streams, most), 1, 1)
            yield Kernel(function, grid, launch.threads, launch.shared_bytes)
