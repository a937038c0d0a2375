"""Stands in for `cuda.bindings.driver`, and runs each launch in the PTX interpreter."""

import ctypes

import numpy as np
import ptx
from cuda.bindings import driver
from cuda.bindings.driver import CUresult

from icosa.backends import nvidia
from icosa.runtime_cuda import driver as seam

OK = CUresult.CUDA_SUCCESS


def host(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class SimulatedGpu:
    CUdevice_attribute, CUfunction_attribute = driver.CUdevice_attribute, driver.CUfunction_attribute

    def __init__(self, monkeypatch, capability=(9, 0), memory=1 << 30):
        self.capability, self.free, self.memory = capability, memory, ptx.Space(1 << 40)
        self.sources, self.modules, self.shared_limit = {}, {}, 48 * 1024
        self.retained = self.pushed = 0
        self.launches = []
        assemble = nvidia.assemble

        def remember_source(text, architecture):
            cubin = assemble(text, architecture)
            self.sources[cubin] = text.decode()
            return cubin

        monkeypatch.setattr(nvidia, "assemble", remember_source)
        monkeypatch.setattr(seam, "bindings", lambda: self)
        monkeypatch.setattr("icosa.backends.cache.cached", lambda _, make: make())

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, ordinal):
        return OK, driver.CUdevice(ordinal)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, {"MAJOR": self.capability[0], "MINOR": self.capability[1], "COUNT": 1}[attribute.name.split("_")[-1]]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return OK, driver.CUcontext(1)

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.pushed += 1
        return (OK,)

    def cuCtxPopCurrent(self):
        self.pushed -= 1
        return OK, driver.CUcontext(1)

    def cuModuleLoadData(self, image):
        assert self.pushed
        handle = len(self.modules) + 1
        self.modules[handle] = ptx.Kernel(self.sources[image])
        return OK, driver.CUmodule(handle)

    def cuModuleUnload(self, module):
        del self.modules[int(module)]
        return (OK,)

    def cuModuleGetFunction(self, module, name):
        assert any(f".entry {name.decode()}(" in source for source in self.sources.values())
        return OK, driver.CUfunction(int(module))

    def cuFuncSetAttribute(self, function, attribute, value):
        self.shared_limit = max(value, self.shared_limit)
        return (OK,)

    def cuMemAlloc(self, size):
        assert self.pushed
        assert size > 0
        if size > self.free:
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return OK, driver.CUdeviceptr(self.memory.allocate(size))

    def cuMemFree(self, address):
        del self.memory.allocations[address // self.memory.spacing]
        return (OK,)

    def cuMemcpyHtoD(self, target, source, size):
        allocation, _ = self.memory.find(np.array([target]), size)
        allocation.data[:size], allocation.written[:size] = host(source, size), True
        return (OK,)

    def cuMemcpyDtoH(self, target, source, size):
        host(target, size)[:] = self.memory.find(np.array([source]), size)[0].data[:size]
        return (OK,)

    def cuLaunchKernel(self, function, blocks, gy, gz, threads, by, bz, shared, stream, parameters, extra):
        assert self.pushed
        assert (gy, gz, by, bz, extra) == (1, 1, 1, 1, 0)
        assert shared <= self.shared_limit
        self.launches.append((blocks, shared))
        self.modules[int(function)].launch(self.memory, blocks, threads, shared, parameters[0])
        return (OK,)

    def cuStreamSynchronize(self, stream):
        return (OK,)
