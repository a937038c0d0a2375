"""Stands in for `cuda.bindings.driver`, holds callers to the driver's contract, and interprets launches."""

import ctypes
import re
from collections import Counter
from functools import partial

import numpy as np
import ptx
from cuda.bindings import driver
from cuda.bindings.driver import CUresult

from icosa.backends.targets import nvidia
from icosa.runtime_cuda import driver as seam

OK = CUresult.CUDA_SUCCESS
STATIC_LIMIT, SHARED_LIMIT = 48 * 1024, 99 * 1024  # the second is sm_86's and sm_120's


def host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class SimulatedGpu:
    """`live` holds every handle that has not been destroyed. `failing` maps a call's name to its status."""

    def __init__(self, monkeypatch, capability=(9, 0), memory=1 << 30, version=13000, failing=(), multiplier=False):
        self.capability, self.free, self.version, self.failing = capability, memory, version, dict(failing)
        self.memory, self.multiplier = ptx.Space(1 << 36), multiplier
        self.sources, self.live, self.functions, self.kernels = {}, {}, {}, {}
        self.retained = self.pushed = self.handles = 0
        self.launches, self.calls, self.counts = [], Counter(), None
        self.downloads = []
        assemble = nvidia.assemble

        def remember_source(text, architecture, **options):
            cubin = assemble(text, architecture, **options)
            self.sources[cubin] = text.decode()
            return cubin

        monkeypatch.setattr(nvidia, "assemble", remember_source)
        monkeypatch.setattr(seam, "bindings", lambda: self)
        binaries = {}
        monkeypatch.setattr(
            "icosa.backends.runtime.cache.cached",
            lambda key, make: binaries.get(key) or binaries.setdefault(key, make()),
        )

    def __getattr__(self, name):
        """Types are the real ones. A call must exist in the real bindings too."""
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            self.calls[name] += 1
            assert self.pushed or re.match("cu(Init|Device|Driver|CtxPush)", name), "no context is current"
            if name in self.failing:
                return self.failing[name], None
            result = getattr(type(self), name[2:])(self, *arguments)
            return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

        return call

    def make(self, kind, value):
        self.handles += 1
        self.live[kind, self.handles] = value
        return kind(self.handles)

    def find(self, handle):
        return self.live[type(handle), int(handle)]

    def destroy(self, handle):
        del self.live[type(handle), int(handle)]

    StreamDestroy = ModuleUnload = GraphDestroy = GraphExecDestroy = destroy

    def Init(self, flags):
        assert flags == 0

    def DriverGetVersion(self):
        return self.version

    def DeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def DeviceGetAttribute(self, attribute, device):
        return {"MAJOR": self.capability[0], "MINOR": self.capability[1], "COUNT": 1}[attribute.name.split("_")[-1]]

    def DevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return driver.CUcontext(1)

    def DevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def CtxPushCurrent(self, context):
        self.pushed += 1

    def CtxPopCurrent(self):
        self.pushed -= 1
        return driver.CUcontext(1)

    def StreamCreate(self, flags):
        return self.make(driver.CUstream, flags)

    def ModuleLoadData(self, image):
        return self.make(driver.CUmodule, self.sources[image])

    def ModuleGetFunction(self, module, name):
        key = self.find(module), name.decode()
        assert f".entry {key[1]}(" in key[0]
        self.kernels[key] = self.kernels.get(key) or ptx.Kernel(*key, self.multiplier)
        self.functions[len(self.functions) + 1] = [module, self.kernels[key], 0]
        return driver.CUfunction(len(self.functions))

    def FuncSetAttribute(self, function, attribute, value):
        static = sum(int(size or 0) for _, size in self.functions[int(function)][1].shared)
        assert static <= STATIC_LIMIT
        assert static + value <= SHARED_LIMIT
        self.functions[int(function)][2] = value

    def MemAlloc(self, size):
        assert size > 0
        if size > self.free:
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return driver.CUdeviceptr(self.memory.allocate(size))

    def MemFree(self, address):
        del self.memory.allocations[int(address) // self.memory.spacing]

    def PointerGetAttribute(self, attribute, address):
        known = address // self.memory.spacing in self.memory.allocations
        return 0 if known else (CUresult.CUDA_ERROR_INVALID_VALUE, None)

    def read(self, address, size):
        allocation, (offset,) = self.memory.find(np.array([address]), size)
        return allocation.data[offset : offset + size].copy()

    def write(self, address, content):
        allocation, (offset,) = self.memory.find(np.array([address]), len(content))
        allocation.data[offset : offset + len(content)], allocation.written[offset : offset + len(content)] = (
            content,
            True,
        )

    def MemcpyHtoDAsync(self, target, source, size, stream):
        self.find(stream)
        self.write(target, host(source, size))

    def MemcpyDtoHAsync(self, target, source, size, stream):
        """The host sees nothing until it waits."""
        self.find(stream)
        self.downloads.append((target, self.read(source, size)))

    def MemcpyDtoDAsync(self, target, source, size, stream):
        self.find(stream)
        self.write(target, self.read(source, size))

    def Memcpy2DUnaligned(self, rows):
        assert min(rows.srcPitch, rows.dstPitch) >= rows.WidthInBytes
        for row in range(rows.Height):
            content = self.read(int(rows.srcDevice) + row * rows.srcPitch, rows.WidthInBytes)
            self.write(int(rows.dstDevice) + row * rows.dstPitch, content)

    def work(self, function, grid, block, shared, arguments):
        module, kernel, limit = self.functions[int(function)]
        assert self.find(module)
        assert block == (kernel.threads, 1, 1)
        assert 0 < min(grid) <= max(grid[1:]) < 1 << 16
        assert shared <= limit
        kernel.counts = self.counts
        self.launches.append(grid)
        return partial(kernel.launch, self.memory, grid, block[0], shared, arguments)

    def LaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        self.find(stream)
        assert extra == 0
        self.work(function, (gx, gy, gz), (bx, by, bz), shared, parameters[0])()

    def GraphCreate(self, flags):
        return self.make(driver.CUgraph, [])

    def GraphAddKernelNode(self, graph, dependencies, count, node):
        """It reads the arguments as the driver would, from what the real bindings laid out."""
        chain = self.find(graph)
        assert [int(x) for x in dependencies[:count]] == [len(chain)] * bool(chain)
        places = (ctypes.c_void_p * len(self.functions[int(node.func)][1].parameters)).from_address(node.kernelParams)
        arguments = [ctypes.c_ulonglong.from_address(place).value for place in places]
        grid, block = (tuple(getattr(node, f"{kind}Dim{axis}") for axis in "XYZ") for kind in ("grid", "block"))
        chain.append(self.work(node.func, grid, block, node.sharedMemBytes, arguments))
        return driver.CUgraphNode(len(chain))

    def GraphInstantiate(self, graph, flags):
        return self.make(driver.CUgraphExec, self.find(graph))

    def GraphLaunch(self, graph, stream):
        self.find(stream)
        for launch in self.find(graph):
            launch()

    def CtxSynchronize(self):
        for target, content in self.downloads:
            host(target, len(content))[:] = content
        self.downloads = []

    def StreamSynchronize(self, stream):
        self.find(stream)
        self.CtxSynchronize()

    def leaks(self):
        return [*self.live, *self.memory.allocations, *["context"] * (self.retained + self.pushed)]
