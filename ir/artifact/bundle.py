"""Compresses a program's small or regular constants into one tensor: biases, padding, indices and function tables.

The bundle is a deflated safetensors file. Each constant in it is the bytes of its repeated differences, lowest bytes
first, under a key that starts with the number of times that differences were taken.
"""

import zlib
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from icosa.ir.errors import IcosaError
from icosa.ir.types import Array

MOST_BYTES = 1 << 28  # of anything that is inflated
_ORDERS = range(3)
_SAMPLE = 1 << 14  # elements that decide the order. A constant with more is bundled only if that halves it


def deflated(content: bytes) -> Array:
    return np.frombuffer(zlib.compress(content), np.uint8)


def inflated(stored: Array) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(stored.data, MOST_BYTES)
    if not inflater.eof:
        raise IcosaError(f"its program is cut short, or is over the limit of {MOST_BYTES:,} bytes")
    return content


def _planes(values: Array, order: int) -> Array:
    """The bytes `[itemsize, *shape]` of the differences, which wrap around."""
    flat = values.ravel()
    for _ in range(order):
        flat = np.diff(flat, prepend=flat.dtype.type(0))
    planes = flat.astype(flat.dtype.newbyteorder("<")).view(np.uint8).reshape(-1, flat.itemsize).T
    return np.ascontiguousarray(planes).reshape(flat.itemsize, *values.shape)


def _values(planes: Array, order: int) -> Array:
    flat = np.ascontiguousarray(planes.reshape(len(planes), -1).T).view(f"<i{len(planes)}").ravel()
    for _ in range(order):
        flat = np.cumsum(flat, dtype=flat.dtype)
    return flat.reshape(planes.shape[1:])


def bundled(tensors: Mapping[str, Array]) -> tuple[Array, dict[str, Array]]:
    """The bundle of the signed integers that gain by it, and the tensors that are left."""
    inside, left, room = {}, dict(tensors), MOST_BYTES // 2
    for name, values in tensors.items():
        if values.dtype.kind != "i" or not 0 < values.nbytes <= room:
            continue
        sample = values.ravel()[:_SAMPLE]
        size, order = min((len(zlib.compress(_planes(sample, order).data)), order) for order in _ORDERS)
        if values.size <= _SAMPLE or 2 * size <= sample.nbytes:
            inside[f"{order}{name}"] = _planes(left.pop(name), order)
            room -= values.nbytes
    return deflated(safetensors.numpy.save(inside)), left


def unbundled(bundle: Array) -> dict[str, Array]:
    return {key[1:]: _values(x, int(key[0])) for key, x in safetensors.numpy.load(inflated(bundle)).items()}
