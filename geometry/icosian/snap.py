"""Snaps: from float quaternions to the alphabet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import MAX_SHIFT, PAIRS, TRIPLES, ZERO, Alphabet, Blocks, pair
from icosa.geometry.icosian.nearest import nearest, nearest_icosian
from icosa.geometry.icosian.nearest_triple import nearest_triple

type Array = NDArray[Any]
METHODS = ("nearest", "greedy", "single", "direction")
GAIN_BITS = 3  # an output's scale is 2^exponent * (1 + gain / 2^GAIN_BITS)
_CHUNK = 1 << 13  # blocks at a time, so that the work stays in cache
_DEAD = 40  # an output whose blocks all have an `e` this large is zero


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

    `direction` takes the nearest direction and then the nearest scale, as served activations do. The variants
    are defined only for pairs, so every method takes the nearest triple.
    """

    method: str = "nearest"
    mantissa_bits: int = 2

    def __post_init__(self) -> None:
        if self.method not in METHODS or self.mantissa_bits not in (0, 1, 2):
            raise ValueError(f"a snap is one of {', '.join(METHODS)}, with 0, 1 or 2 mantissa bits")

    def __call__(self, rows: Array) -> Blocks:
        """Snaps `rows [n, 4]` to pairs."""
        return Blocks(*self.fields(rows, PAIRS))

    def fields(self, rows: Array, alphabet: Alphabet) -> Array:
        """Snaps `rows [n, 4]`, whose sizes are within about 2^40 of 1. A zero row gets a very large `e`."""
        fields = np.empty((len(alphabet.widths), len(rows)), np.int16)
        for start in range(0, len(rows), _CHUNK):
            q = np.ascontiguousarray(rows[start : start + _CHUNK].T, np.float32)
            q[0] += np.float32(2.0**-60)
            for field, values in zip(fields, self._search(q, alphabet), strict=True):
                field[start : start + _CHUNK] = values
        return fields

    def _search(self, q: Array, alphabet: Alphabet) -> Sequence[Array]:
        if alphabet == TRIPLES:
            return nearest_triple(q, self.mantissa_bits)
        if self.method == "greedy":
            return greedy(q, self.mantissa_bits)
        return nearest(q, self.mantissa_bits, self.method != "single", self.method == "direction")


def row_slices(rows: int, blocks_in_row: int, blocks: int = 4 * _CHUNK) -> Iterator[slice]:
    """Cuts a map into runs of whole rows, each with about this many `blocks`, to bound the working memory."""
    step = max(blocks // max(blocks_in_row, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


@cache
def _every_pair() -> NDArray[np.float32]:
    """The value of each code. One read of this table is five times as fast as decoding."""
    first, second, m, e = PAIRS.fields(np.arange(1 << PAIRS.bits))
    return PAIRS.values([first.clip(max=ZERO), second.clip(max=ZERO), m, e]).astype(np.float32)


class SnappedMap(NamedTuple):
    """Block `[j, k]` stands for the value of `codes[j, k]`, times `2^exponents[j] * (1 + gains[j] / 8)`.

    Its codes are pairs. A subclass has another alphabet.
    """

    codes: NDArray[np.uint32]
    exponents: NDArray[np.int32]
    gains: NDArray[np.int32]

    @staticmethod
    def alphabet() -> Alphabet:
        return PAIRS

    def _values_of(self, rows: slice, dtype: DTypeLike = np.float64) -> Array:
        alphabet, codes = self.alphabet(), self.codes[rows]
        scales = np.ldexp(1 + self.gains[rows] / (1 << GAIN_BITS), self.exponents[rows])[:, None, None]
        fits_float32 = np.dtype(dtype) == np.float32 and scales.max() <= np.finfo(np.float32).max
        if alphabet is PAIRS and self.codes.size >= _CHUNK and fits_float32:
            return np.asarray(_every_pair().take(codes, 0) * scales.astype(np.float32))
        return np.asarray(alphabet.values(alphabet.fields(codes)) * scales)

    def values(self, dtype: DTypeLike = np.float64) -> Array:
        values = np.empty((*self.codes.shape, 4), dtype)
        for rows in row_slices(*self.codes.shape):
            values[rows] = self._values_of(rows, dtype)
        return values

    def error(self, weights: Array) -> float:
        """The relative RMS distance from `weights`."""
        missed = whole = 0.0
        for rows in row_slices(*self.codes.shape):
            exact = weights[rows].astype(np.float64)
            miss = self._values_of(rows) - exact
            missed, whole = missed + np.vdot(miss, miss), whole + np.vdot(exact, exact)
        return float(np.sqrt(missed / (whole or 1)))


class SnappedTriples(SnappedMap):
    __slots__ = ()

    @staticmethod
    def alphabet() -> Alphabet:
        return TRIPLES


def normalised(weights: Array) -> tuple[Array, Array]:
    """Float32 `weights [outputs, inputs, 4]` with each output's largest near 1, and the exponents taken out."""
    flat = weights.reshape(len(weights), -1)
    exponents = np.frexp(np.maximum(flat.max(1), -flat.min(1)))[1]
    return np.ldexp(weights, -exponents[:, None, None]).astype(np.float32, copy=False), exponents


class MapBuilder:
    """Collects a map's snapped blocks, some outputs at a time."""

    def __init__(self, kind: type[SnappedMap], outputs: int, inputs: int) -> None:
        self.snapped = kind(np.empty((outputs, inputs), np.uint32), *np.zeros((2, outputs), np.int32))
        self.is_live = np.zeros(outputs, bool)

    def add(self, outputs: slice | Array, fields: Array, exponents: Array, gains: Array | int = 0) -> None:
        """Puts each output's blocks under its largest exponent. A block too small for that range becomes zero."""
        alphabet, (*others, e) = self.snapped.alphabet(), fields
        top = e.min(1)
        shift, is_live = e - top[:, None], top < _DEAD
        kept = (shift <= MAX_SHIFT) & is_live[:, None] & (others[0] != ZERO)
        self.snapped.codes[outputs] = np.where(kept, alphabet.codes([*others, shift]), np.uint32(alphabet.zero_block))
        self.snapped.exponents[outputs] = exponents - top
        self.snapped.gains[outputs] = gains
        self.is_live[outputs] = is_live

    def finished(self) -> SnappedMap:
        """An output of zeros takes the largest exponent of the others, so that it widens no range."""
        exponents = self.snapped.exponents
        exponents[~self.is_live] = exponents[self.is_live].max(initial=-126) * self.is_live.any()
        return self.snapped


def snap_map(weights: Array, snap: Snap = Snap(), kind: type[SnappedMap] = SnappedMap) -> SnappedMap:
    """Snaps each block of `weights [outputs, inputs, 4]` by itself, to the alphabet of `kind`."""
    outputs, inputs, _ = weights.shape
    builder = MapBuilder(kind, outputs, inputs)
    for rows in row_slices(outputs, inputs):
        unit, exponents = normalised(weights[rows])
        fields = snap.fields(unit.reshape(-1, 4), kind.alphabet())
        builder.add(rows, fields.reshape(-1, *unit.shape[:2]), exponents)
    return builder.finished()
