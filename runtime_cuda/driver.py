"""One GPU. Every driver call goes through `Device._call`, which turns a failure into an error that names it."""

import ctypes
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from icosa.ir.errors import IcosaError
from icosa.ir.types import Array

OLDEST_CAPABILITY = (8, 0)
_NO_GPU = "the cuda backend needs an NVIDIA GPU"
_CAUSES = {
    "CUDA_ERROR_NO_DEVICE": f"{_NO_GPU}, and the driver found none",
    "CUDA_ERROR_STUB_LIBRARY": f"{_NO_GPU}, and only a stub of its driver is installed",
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
    "CUDA_ERROR_INVALID_IMAGE": "the driver cannot load ptxas's code: it may be older than that CUDA release",
}


def bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise IcosaError(f"{_NO_GPU} and cuda-bindings: install icosa with its cuda extra") from None


class Device:
    """The first visible GPU, in its primary context, which other libraries in the process share."""

    def __init__(self) -> None:
        self._api = bindings()
        try:
            self._call("cuInit", 0)
        except (RuntimeError, OSError):
            raise IcosaError(f"{_NO_GPU}, and no driver for one is installed") from None
        self._device = self._call("cuDeviceGet", 0)
        capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = f"sm_{capability[0]}{capability[1]}"
        if capability < OLDEST_CAPABILITY:
            raise IcosaError(f"this GPU is {self.architecture}, and the cuda backend needs sm_80 or newer")
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self._context: Any = None
        self._module: Any = None
        self._buffers: dict[str, tuple[int, int]] = {}

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise IcosaError(f"{_CAUSES.get(status.name, 'the CUDA driver failed')} ({name}: {status.name})")
        return results[0] if results else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

    @contextmanager
    def current(self) -> Iterator[None]:
        """The methods below need this. It leaves the calling thread's own context as it was."""
        if self._context is None:
            self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def load(self, cubin: bytes, entry: str, shared_bytes: int) -> Any:
        self._module = self._call("cuModuleLoadData", cubin)
        function = self._call("cuModuleGetFunction", self._module, entry.encode())
        limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", function, limit, shared_bytes)
        return function

    def buffer(self, name: str, size: int) -> int:
        """The address of at least `size` bytes. A buffer is kept under its name, and replaced when it must grow."""
        if name not in self._buffers or self._buffers[name][1] < size:
            if name in self._buffers:
                self._call("cuMemFree", self._buffers.pop(name)[0])
            self._buffers[name] = int(self._call("cuMemAlloc", max(size, 1))), size
        return self._buffers[name][0]

    def upload(self, name: str, array: Array) -> int:
        address = self.buffer(name, array.nbytes)
        if array.nbytes:
            self._call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
        return address

    def download(self, name: str, array: Array) -> None:
        if array.nbytes:
            self._call("cuMemcpyDtoH", array.ctypes.data, self._buffers[name][0], array.nbytes)

    def launch(self, function: Any, blocks: int, threads: int, shared_bytes: int, arguments: Sequence[int]) -> None:
        """Runs a kernel whose parameters are all 64 bits wide, and waits for it."""
        parameters = (tuple(map(int, arguments)), (ctypes.c_ulonglong,) * len(arguments))
        self._call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared_bytes, 0, parameters, 0)
        self._call("cuStreamSynchronize", 0)

    def close(self) -> None:
        """Frees everything. Statuses are ignored: after a failed launch every call repeats that failure."""
        if self._context is not None:
            self._api.cuCtxPushCurrent(self._context)
            for address, _ in self._buffers.values():
                self._api.cuMemFree(address)
            if self._module is not None:
                self._api.cuModuleUnload(self._module)
            self._api.cuCtxPopCurrent()
            self._api.cuDevicePrimaryCtxRelease(self._device)
            self._context, self._module, self._buffers = None, None, {}
