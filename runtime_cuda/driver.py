"""One GPU. Every driver call goes through `Device._call`, which turns a failure into an error that names it."""

import copy
import ctypes
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from icosa.ir.errors import IcosaError
from icosa.ir.types import Array

OLDEST_CAPABILITY = (8, 0)
_NO_GPU = "the cuda backend needs an NVIDIA GPU"
_OLD_DRIVER = "the NVIDIA driver is older than the CUDA release of ptxas: upgrade it"
_CAUSES = {
    "CUDA_ERROR_NO_DEVICE": f"{_NO_GPU}, and the driver found none",
    "CUDA_ERROR_STUB_LIBRARY": f"{_NO_GPU}, and only a stub of its driver is installed",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the NVIDIA driver's library and kernel module differ in version: reboot",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not work in a forked process: start workers with spawn",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "another process has the GPU to itself",
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
    "CUDA_ERROR_INVALID_IMAGE": _OLD_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _OLD_DRIVER,
}
type Rows = tuple[int, int]  # an address, and the bytes from one row to the next


class Kernel(NamedTuple):
    function: Any
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int


def _parameters(arguments: Sequence[int]) -> tuple[tuple[Any, ...], ...]:
    """Packs a launch's arguments. Every parameter of our kernels is 64 bits wide."""
    return tuple(map(int, arguments)), (ctypes.c_ulonglong,) * len(arguments)


def bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise IcosaError(f"{_NO_GPU} and cuda-bindings: install icosa with its cuda extra") from None


class Device:
    """The first visible GPU, in its primary context, which other libraries in the process share.

    All work goes in order on one stream of its own. `close` frees whatever it made.
    """

    def __init__(self) -> None:
        self._api = bindings()
        try:
            self._call("cuInit", 0)
        except RuntimeError, OSError:
            raise IcosaError(f"{_NO_GPU}, and no driver for one is installed") from None
        self._device = self._call("cuDeviceGet", 0)
        capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = f"sm_{capability[0]}{capability[1]}"
        if capability < OLDEST_CAPABILITY:
            raise IcosaError(f"this GPU is {self.architecture}, and the cuda backend needs sm_80 or newer")
        self.release = int(self._call("cuDriverGetVersion")) // 1000  # the newest CUDA that the driver serves
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self._context: Any = None
        self._owned: dict[str, tuple[str, Any]] = {}  # by name: the call that frees it, and its handle
        self._sizes: dict[str, int] = {}

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise IcosaError(f"{_CAUSES.get(status.name, 'the CUDA driver failed')} ({name}: {status.name})")
        return results[0] if results else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

    def _own(self, name: str, destroy: str, create: str, *arguments: Any) -> Any:
        """Creates a resource of the driver, and frees the one that had this name."""
        if name in self._owned:
            self._call(*self._owned.pop(name))
        self._owned[name] = destroy, self._call(create, *arguments)
        return self._owned[name][1]

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's context current, as the methods below need, and then restores the thread's own."""
        if self._context is None:
            self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    @property
    def _stream(self) -> Any:
        if "stream" not in self._owned:
            self._own("stream", "cuStreamDestroy", "cuStreamCreate", self._api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return self._owned["stream"][1]

    def load(self, cubin: bytes, kernels: Sequence[tuple[str, int]]) -> list[Any]:
        """Loads a module and gives its functions, from each one's name and the shared memory that it asks for."""
        module = self._own("module", "cuModuleUnload", "cuModuleLoadData", cubin)
        limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        functions = [self._call("cuModuleGetFunction", module, name.encode()) for name, _ in kernels]
        for function, (_, shared_bytes) in zip(functions, kernels, strict=True):
            self._call("cuFuncSetAttribute", function, limit, shared_bytes)
        return functions

    def buffer(self, name: str, size: int) -> int:
        """The address of at least `size` bytes. A buffer is kept under its name, and replaced when it must grow."""
        if name not in self._owned or self._sizes[name] < size:
            self._own(name, "cuMemFree", "cuMemAlloc", max(size, 1))
            self._sizes[name] = size
        return int(self._owned[name][1])

    def upload(self, name: str, array: Array) -> int:
        """Copies an array to the GPU. If it is in pageable memory, it may be changed once this returns."""
        address = self.buffer(name, array.nbytes)
        self._call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)
        return address

    def download(self, address: int, array: Array) -> None:
        """Queues a copy from the GPU. The array is filled only after `wait`."""
        self._call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream)

    def copy_rows(self, target: Rows, source: Rows, size: int, count: int) -> None:
        if count == 1 or target[1] == source[1] == size:
            self._call("cuMemcpyDtoDAsync", target[0], source[0], size * count, self._stream)
            return
        rows = self._api.CUDA_MEMCPY2D()
        rows.srcMemoryType = rows.dstMemoryType = self._api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        (rows.dstDevice, rows.dstPitch), (rows.srcDevice, rows.srcPitch) = target, source
        rows.WidthInBytes, rows.Height = size, count
        # Only this call takes any pitch. It goes on the default stream, which does not wait for ours.
        self.wait()
        self._call("cuMemcpy2DUnaligned", rows)
        self.wait(everything=True)

    def holds(self, address: int) -> bool:
        ordinal = self._api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, found = self._api.cuPointerGetAttribute(ordinal, address)
        return not status and int(found) == 0

    def launch(self, kernel: Kernel, arguments: Sequence[int]) -> None:
        shape = *kernel.grid, kernel.threads, 1, 1, kernel.shared_bytes
        self._call("cuLaunchKernel", kernel.function, *shape, self._stream, _parameters(arguments), 0)

    def record(self, name: str, kernels: Sequence[Kernel], arguments: Sequence[int]) -> None:
        """Chains kernels as a graph that `replay` runs. Capturing a stream would fail if another thread waited."""
        graph, last = self._own("graph", "cuGraphDestroy", "cuGraphCreate", 0), list[Any]()
        for kernel in kernels:
            node = self._api.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.sharedMemBytes, node.kernelParams = (
                kernel.function,
                kernel.shared_bytes,
                _parameters(arguments),
            )
            node.gridDimX, node.gridDimY, node.gridDimZ = kernel.grid
            node.blockDimX, node.blockDimY, node.blockDimZ = kernel.threads, 1, 1
            last = [self._call("cuGraphAddKernelNode", graph, last, len(last), node)]
        self._own(name, "cuGraphExecDestroy", "cuGraphInstantiate", graph, 0)

    def replay(self, name: str, times: int) -> None:
        for _ in range(times):
            self._call("cuGraphLaunch", self._owned[name][1], self._stream)

    def wait(self, everything: bool = False) -> None:
        """Waits for the work on this stream, or for other libraries' work as well."""
        self._call("cuCtxSynchronize") if everything else self._call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        """Frees every resource. Statuses are ignored: after a failed launch every call repeats that failure."""
        if self._context is not None:
            self._api.cuCtxPushCurrent(self._context)
            for destroy, handle in reversed(self._owned.values()):
                getattr(self._api, destroy)(handle)
            self._api.cuCtxPopCurrent()
            self._api.cuDevicePrimaryCtxRelease(self._device)
            self._context, self._owned = None, {}

    def sibling(self) -> Device:
        """Another handle to the same GPU, for resources that must outlive this one."""
        other = copy.copy(self)
        other._context, other._owned, other._sizes = None, {}, {}
        return other
