"""What a weight encoding is. `ir/types.py` imports the encodings, so they import nothing else of the IR."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import feedback
from icosa.geometry.icosian.alphabet import ZERO, Alphabet
from icosa.geometry.icosian.snap import Snap, SnappedMap, snap_map

type Array = NDArray[Any]
_WORD_BITS = 16
_CHUNK = 1 << 16  # codes at a time, so that the work stays in cache


@dataclass(frozen=True)
class Product:
    """A served op that multiplies an encoding's blocks by rows of integers."""

    op: str
    reference: Callable[[Array, Array, Array, int], Array]  # of one row; see `kernel.icosian_map` for its arguments
    largest_sum: Callable[[int], int]  # the largest magnitude of an output that sums this many blocks
    input_limit: int | None = None  # the largest magnitude of an input, if there is one
    fraction_bits: int = 0  # with integer activations, an output is the float product times 2^fraction_bits
    parts: int = 1  # the integers that make up one output
    unbiased: bool = False  # whether it rounds to the nearest, and not down


def _chunks(count: int) -> list[tuple[slice, slice]]:
    """Runs of codes, each with its bytes in a plane of bits."""
    return [(slice(at, at + _CHUNK), slice(at // 8, (at + _CHUNK) // 8)) for at in range(0, count, _CHUNK)]


@dataclass(frozen=True, eq=False)
class Encoding:
    """One way to hold a block of four weights in a code of up to 32 bits."""

    name: str  # as users know it
    dtype: str  # the IR type of a tensor of codes
    snapped_type: type[SnappedMap]  # what `snap` gives: its `values` are the weights that the codes stand for
    products: Mapping[str, Product]  # "integer" and "rounded" take integer activations, and "icosian" snapped ones

    @property
    def alphabet(self) -> Alphabet:
        return self.snapped_type.alphabet()

    @property
    def bits(self) -> int:
        """The size of a block in an artifact."""
        return self.alphabet.bits

    @property
    def zero_block(self) -> int:
        """The code of four zeros, with which kernels pad."""
        return self.alphabet.zero_block

    def snap(self, weights: Array, method: Snap) -> SnappedMap:
        """Encodes float `weights [outputs, inputs, 4]`."""
        return snap_map(weights, method, self.snapped_type)

    def calibrated_snap(self, weights: Array, hessian: Array, method: Snap, scales: int, passes: int) -> SnappedMap:
        """A snap that keeps the map's outputs close."""
        return feedback.snap_with_feedback(weights, hessian, method, scales, passes, self.snapped_type)

    def _sections(self, stored: Array, count: int) -> tuple[Array, list[tuple[int, Array]], list[tuple[int, Array]]]:
        """The words, planes of bytes and planes of bits in `stored`. Each plane comes with its first bit in a code."""
        whole_bytes = self.bits // 8
        words = stored[: 2 * count].view("<u2")
        byte_planes = stored[2 * count : whole_bytes * count].reshape(whole_bytes - 2, count)
        bit_planes = stored[whole_bytes * count :].reshape(self.bits % 8, -(-count // 8))
        by_byte = zip(range(_WORD_BITS, 8 * whole_bytes, 8), byte_planes, strict=True)
        return words, list(by_byte), list(enumerate(bit_planes, 8 * whole_bytes))

    def pack(self, codes: Array) -> Array:
        """The bytes that an artifact stores: each code's low 16 bits, then a plane for each further byte, then bit."""
        flat = codes.ravel()
        stored = np.empty(self.bits // 8 * flat.size + self.bits % 8 * -(-flat.size // 8), np.uint8)
        words, byte_planes, bit_planes = self._sections(stored, flat.size)
        for run, in_plane in _chunks(flat.size):
            words[run] = flat[run]
            for bit, plane in byte_planes:
                plane[run] = flat[run] >> bit
            for bit, plane in bit_planes:
                plane[in_plane] = np.packbits(flat[run] & (1 << bit) != 0)
        return stored

    def unpack(self, stored: Array, count: int) -> Array:
        """The `count` codes that `pack` was given, as flat uint32."""
        words, byte_planes, bit_planes = self._sections(stored, count)
        codes = words.astype(np.uint32)
        for run, in_plane in _chunks(count):
            own = codes[run]
            for bit, plane in byte_planes:
                own |= plane[run].astype(np.uint32) << bit
            for bit, plane in bit_planes:
                own |= np.unpackbits(plane[in_plane], count=len(own)).astype(np.uint32) << bit
        return codes

    def is_valid(self, codes: Array) -> bool:
        """Whether kernels can read these codes without leaving their tables."""
        flat, alphabet = codes.ravel(), self.alphabet
        indices = (g for run, _ in _chunks(flat.size) for g in alphabet.fields(flat[run])[: alphabet.terms])
        return all(g.max() <= ZERO for g in indices)
