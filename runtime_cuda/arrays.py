"""Arrays that stay on the GPU, taken and given through the CUDA array interface."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.types import Array, Shape
from icosa.runtime_cuda.driver import Device


@dataclass(frozen=True)
class DeviceArray:
    """A C-contiguous array on the GPU. `torch.as_tensor(x, device="cuda")` and `cupy.asarray(x)` do not copy it."""

    device: Device
    address: int
    dtype: np.dtype[Any]
    shape: Shape

    @staticmethod
    def allocate(device: Device, dtype: np.dtype[Any], shape: Shape) -> DeviceArray:
        """Allocates an array that owns its memory, and so can outlive the session that made it."""
        own = device.sibling()
        try:
            with own.current():
                array = DeviceArray(own, own.buffer("array", dtype.itemsize * math.prod(shape)), dtype, shape)
        except IcosaError:
            own.close()
            raise
        weakref.finalize(array, own.close)
        return array

    @staticmethod
    def borrow(device: Device, name: str, value: Any) -> DeviceArray | None:
        """A view of another library's array, once that library's work has finished. None if it is on no GPU."""
        interface = getattr(value.detach() if hasattr(value, "detach") else value, "__cuda_array_interface__", None)
        if interface is None:
            return None
        array = DeviceArray(device, interface["data"][0], np.dtype(interface["typestr"]), tuple(interface["shape"]))
        dense = [array.dtype.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        steps = zip(array.shape, interface.get("strides") or dense, dense, strict=True)
        if interface.get("mask") is not None or any(size > 1 and found != wanted for size, found, wanted in steps):
            raise IcosaError(f"input {name} is on the GPU, where it must be contiguous and have no mask")
        with device.current():
            if array.size and not device.holds(array.address):
                raise IcosaError(f"input {name} is not on the first GPU, which icosa uses: set CUDA_VISIBLE_DEVICES")
            device.wait(everything=True)
        return array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (self.address, False)}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be read without a copy")
        array = np.empty(self.shape, self.dtype)
        with self.device.current():
            self.device.download(self.address, array)
            self.device.wait()
        return array.astype(dtype or self.dtype, copy=False)
