"""The nearest triple, from a table.

The 14,400 symmetries of the icosians carry every quaternion into one thin cone next to 1, the chamber. The triple that
is nearest to a point of the chamber lies in it too, and it holds only a few hundred in each octave. A grid over
direction and scale lists the nearest few for each cell. The best of those is carried back by the same symmetry.
For about 3 blocks in 100, that is a triple which is only nearly the nearest. Arrays here hold one component to a row.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import INDEX_BITS, MANTISSA_BITS, TRIPLES, ZERO
from icosa.geometry.icosian.nearest import best_row, padded_cayley, sign_bits, turned

type Array = NDArray[Any]

_INSIDE = np.array([0.17, 0.12, 0.98])  # the imaginary part of some point that is well inside the chamber
_CELLS_PER_UNIT = 64  # of an imaginary component, over the real one
_GRID = (11, 10, 25)  # so many cells along i, j and k cover the chamber
_OCTAVE_BITS = 5  # an octave of the real component has 2^5 cells
_LISTED = 4  # triples for each cell
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127  # of a float32
_TOLERANCE = 1e-6  # a point this near to a wall of the chamber lies on it
_TINY = np.float32(1e-9)  # keeps a distance of zero from being divided by


class _Chambers(NamedTuple):
    """The 15 images of the chamber that lie next to 1 and have no negative component."""

    centres: Array  # [15, 3]: the image of `_INSIDE`
    folds: Array  # [3, 3, 15]: the matrix that takes the imaginary parts of each to those of the chamber
    unfolded: Array  # [15 * 8 * 128]: by image, signs and icosian, the icosian that the fold takes to that one


@cache
def _chambers() -> _Chambers:
    roots = icosians.roots()
    units = roots[icosians.axes()][:, None]
    rotations = icosians.hamilton(icosians.hamilton(units, np.eye(4)[1:]), icosians.conjugate(units))[..., 1:]
    symmetries = np.concatenate([rotations, -rotations])
    folds = symmetries[(_INSIDE @ symmetries > 0).all(1)]
    signs = 1 - 2 * ((np.arange(8)[:, None] >> np.arange(3)) & 1)
    imaginary = (roots[:, 1:] @ folds)[:, None] * signs[:, None]
    cosines = imaginary @ roots[:, 1:].T + np.outer(roots[:, 0], roots[:, 0])
    unfolded = np.pad(cosines.argmax(-1), ((0, 0), (0, 0), (0, (1 << INDEX_BITS) - ZERO)), constant_values=ZERO)
    return _Chambers(
        (_INSIDE @ folds).astype(np.float32),
        np.ascontiguousarray(folds.transpose(1, 2, 0), np.float32),
        unfolded.astype(np.int32).ravel(),
    )


@cache
def _directions_in_chamber() -> Array:
    """`[3, n]`: the indices of every sum of three that lies in the chamber. Those with fewer terms come first."""
    roots = icosians.roots()
    near_one = np.flatnonzero(roots[:, 0] > 0.8)  # the other terms turn a sum by 22 degrees at most
    later = np.arange(ZERO, -1, -1)
    indices = np.stack(np.meshgrid(near_one, later, later, indexing="ij")).reshape(3, -1)
    sums = TRIPLES.directions(indices)
    positive = np.flatnonzero((sums > -_TOLERANCE).all(1))
    real, imaginary = sums[positive, 0], sums[positive, 1:]
    is_next_to_one = (sums[positive] @ roots.T).max(1) < real + _TOLERANCE
    is_unfolded = (imaginary @ _chambers().centres.T).max(1) < imaginary @ _INSIDE + _TOLERANCE
    inside = indices[:, positive[is_next_to_one & is_unfolded]]
    return np.asarray(inside[:, np.argsort((inside != ZERO).sum(0), kind="stable")])


class _Table(NamedTuple):
    fields: Array  # [5, n]: of the triples in the chamber whose real part is from about 1 to about 2
    points: Array  # [4, n]: their values
    listed: Array  # [_LISTED, cells]: the nearest of them to the middle of each cell


@cache
def _table(mantissa_bits: int) -> _Table:
    from scipy.spatial import KDTree  # which takes long to import, and only this needs

    directions = _directions_in_chamber()
    mantissas = np.arange(0, 1 << MANTISSA_BITS, 1 << (MANTISSA_BITS - mantissa_bits))
    which, m, e = np.reshape(np.meshgrid(range(directions.shape[1]), mantissas, (1, 0, -1), indexing="ij"), (3, -1))
    fields = np.vstack([directions[:, which], m, e])
    values: Array = TRIPLES.values(fields).round(9)
    points, first = np.unique(values, return_index=True, return_inverse=False, return_counts=False, axis=0)

    *slopes, scale = np.indices((*_GRID, 1 << _OCTAVE_BITS)).reshape(4, -1) + 0.5
    real = 1 + scale / (1 << _OCTAVE_BITS)
    middles = np.stack([real, *(real * slope / _CELLS_PER_UNIT for slope in slopes)], 1)
    listed = KDTree(points).query(middles, _LISTED)[1]
    return _Table(
        np.ascontiguousarray(fields[:, first], np.int32),
        np.ascontiguousarray(points.T, np.float32),
        np.ascontiguousarray(listed.T, np.int16),
    )


def nearest_triple(q: Array, mantissa_bits: int = MANTISSA_BITS) -> list[Array]:
    """The fields of a triple for each nonzero column of float32 `q [4, n]`, of ordinary size."""
    chambers, table = _chambers(), _table(mantissa_bits)
    turn, real, imaginary = turned(q)
    magnitudes = np.abs(imaginary)
    chamber = best_row(chambers.centres @ magnitudes)[1]
    slopes = (chambers.folds.take(chamber, axis=2) * magnitudes).sum(1) / real

    bits = real.view(np.int32)
    octave, fraction = (bits >> _FRACTION_BITS) - _EXPONENT_BIAS, bits & ((1 << _FRACTION_BITS) - 1)
    cell = np.zeros_like(turn)
    for slope, cells in zip(slopes, _GRID, strict=True):
        cell = cell * cells + np.minimum((slope * _CELLS_PER_UNIT).astype(np.int32), cells - 1)
    cell = (cell << _OCTAVE_BITS) | (fraction >> (_FRACTION_BITS - _OCTAVE_BITS))

    listed = table.listed.take(cell, axis=1).astype(np.intp)
    significand = (fraction | (_EXPONENT_BIAS << _FRACTION_BITS)).view(np.float32)
    misses = table.points.take(listed, axis=1)
    misses -= np.vstack([significand, slopes * significand])[:, None]
    misses *= misses
    nearest = best_row(1 / (misses.sum(0) + _TINY))[1]
    *indices, m, e = table.fields.take(listed.ravel().take(nearest * len(turn) + np.arange(len(turn))), axis=1)

    symmetry = ((chamber << 3) | sign_bits(imaginary)) << INDEX_BITS
    turn <<= INDEX_BITS
    return [*(padded_cayley().take(turn | chambers.unfolded.take(symmetry | h)) for h in indices), m, e - octave]
