"""Snaps: from float quaternions to the alphabet."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import MAX_SHIFT, ZERO, ZERO_BLOCK, Blocks, pair
from icosa.geometry.icosian.nearest import nearest, nearest_icosian

type Array = NDArray[Any]
METHODS = ("nearest", "greedy", "single", "direction")
GAIN_BITS = 3  # an output's scale is 2^exponent * (1 + gain / 2^GAIN_BITS)
_CHUNK = 1 << 13  # blocks at a time, so that the work stays in cache


def greedy(q: Array, mantissa_bits: int = 2) -> Blocks:
    """The published snap: g1 nearest the direction, g2 nearest what is left, and the scale nearest in log."""
    size = np.linalg.norm(q, axis=0)
    g1 = nearest_icosian(q)
    g2 = nearest_icosian(np.ascontiguousarray(q / size - icosians.roots()[g1].T, np.float32))
    octaves = np.log2(size / np.linalg.norm(pair(g1, g2), axis=-1))
    steps = np.log2(np.linspace(1, 2, 2**mantissa_bits + 1))
    m = np.searchsorted((steps[:-1] + steps[1:]) / 2, octaves % 1) << (2 - mantissa_bits)
    return Blocks(g1, g2, m % 4, -(np.floor(octaves).astype(np.int64) + m // 4))


@dataclass(frozen=True)
class Snap:
    """`nearest` is the nearest point. `greedy` and `single` (one icosian) are the published variants.

    `direction` takes the nearest direction and then the nearest scale, as served activations do.
    """

    method: str = "nearest"
    mantissa_bits: int = 2

    def __post_init__(self) -> None:
        if self.method not in METHODS or self.mantissa_bits not in (0, 1, 2):
            raise ValueError(f"a snap is one of {', '.join(METHODS)}, with 0, 1 or 2 mantissa bits")

    def __call__(self, rows: Array) -> Blocks:
        """Snaps `rows [n, 4]`, whose sizes are within about 2^40 of 1. A zero row gets a very large `e`."""
        fields = np.empty((4, len(rows)), np.int16)
        for start in range(0, len(rows), _CHUNK):
            q = np.ascontiguousarray(rows[start : start + _CHUNK].T, np.float32)
            q[0] += np.float32(2.0**-60)
            bits = self.mantissa_bits
            found = (
                greedy(q, bits)
                if self.method == "greedy"
                else nearest(q, bits, self.method != "single", self.method == "direction")
            )
            for field, values in zip(fields, found, strict=True):
                field[start : start + _CHUNK] = values
        return Blocks(*fields)


class SnappedMap(NamedTuple):
    """Block `[j, k]` stands for the value of `codes[j, k]`, times `2^exponents[j] * (1 + gains[j] / 8)`."""

    codes: NDArray[np.uint32]
    exponents: NDArray[np.int32]
    gains: NDArray[np.int32]

    def values(self) -> NDArray[np.float64]:
        scales = np.ldexp(1 + self.gains / (1 << GAIN_BITS), self.exponents)
        return np.asarray(Blocks.of(self.codes).values() * scales[:, None, None])

    def error(self, weights: Array) -> float:
        """The relative RMS distance from `weights`."""
        exact = weights.astype(np.float64)
        return float(np.linalg.norm(self.values() - exact) / (np.linalg.norm(exact) or 1))


def normalised(weights: Array) -> tuple[Array, Array]:
    """Float32 `weights [outputs, inputs, 4]` with each output's largest near 1, and the exponents taken out."""
    flat = weights.reshape(len(weights), -1)
    exponents = np.frexp(np.maximum(flat.max(1), -flat.min(1)))[1]
    return np.ldexp(weights, -exponents[:, None, None]).astype(np.float32, copy=False), exponents


def encoded(blocks: Blocks, exponents: Array, gains: Array) -> SnappedMap:
    """Puts each output's blocks under its largest exponent. A block too small for that range becomes zero."""
    top = blocks.e.min(1)
    shift, live = blocks.e - top[:, None], top < 40
    kept = (shift <= MAX_SHIFT) & live[:, None] & (blocks.g1 != ZERO)
    codes = np.where(kept, blocks._replace(e=shift).codes(), np.uint32(ZERO_BLOCK))
    exponents = exponents - top
    return SnappedMap(
        codes,
        np.where(live, exponents, exponents[live].max(initial=-126) * live.any()).astype(np.int32),
        gains.astype(np.int32),
    )


def snap_map(weights: Array, snap: Snap = Snap()) -> SnappedMap:
    """Snaps each block of `weights [outputs, inputs, 4]` by itself."""
    unit, exponents = normalised(weights)
    blocks = Blocks(*(field.reshape(weights.shape[:2]) for field in snap(unit.reshape(-1, 4))))
    return encoded(blocks, exponents, np.zeros(len(weights)))
