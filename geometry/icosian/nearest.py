"""The nearest pair, exactly and without a search.

The alphabet has the symmetry of the icosians. A left product with the nearest icosian turns a quaternion next to 1, and
there the points `1 + h/4` fall into a few orbits, each with its imaginary part towards the vertices of an icosahedron,
a dodecahedron or an icosidodecahedron. The nearest vertex of each follows from magnitudes and signs. That leaves one
candidate an orbit, whose best scale is a rounding. Arrays here hold one component to a row.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import ZERO, Blocks

type Array = NDArray[Any]


def best_row(scores: Array) -> tuple[Array, Array]:
    """The largest of up to 32 rows of float32 scores, and its row, which rides in the lowest bits."""
    marked = scores.view(np.int32)
    marked &= -32
    marked |= np.arange(len(scores), dtype=np.int32)[:, None]
    top = marked.max(0)  # the largest score is never negative, so the order of the bits is theirs
    return top.view(np.float32), top & 31


def sign_bits(q: Array) -> Array:
    """For each column, a number whose bit r is set if row r is negative."""
    bits = q.view(np.uint32) >> 31
    bits <<= np.arange(len(q), dtype=np.uint32)[:, None]
    return np.asarray(np.bitwise_or.reduce(bits).view(np.int32))


def _corner(points: Array) -> Array:
    return np.asarray(points[(points >= 0).all(1)], np.float32)


def _images(corner: Array, points: Array) -> Array:
    """Which of the unit `points` each corner point becomes under every change of signs."""
    signs = 1 - 2 * ((np.arange(1 << points.shape[1])[:, None] >> np.arange(points.shape[1])) & 1)
    return np.asarray(((corner[:, None] * signs) @ points.T).argmax(-1).ravel(), np.int32)


@cache
def _roots_octant() -> tuple[Array, Array]:
    corner = _corner(icosians.roots())
    return corner, _images(corner, icosians.roots())


def nearest_icosian(q: Array) -> Array:
    """The index of the icosian at the smallest angle from each column of float32 `q [4, n]`."""
    corner, images = _roots_octant()
    return np.asarray(images.take((best_row(corner @ np.abs(q))[1] << 4) | sign_bits(q)))


def turned(q: Array) -> tuple[Array, Array, Array]:
    """The nearest icosian g to each column, and the real and imaginary parts of `conj(g) (x) q`, which is next to 1."""
    turn = nearest_icosian(q)
    a, b, c, d = icosians.roots().T.astype(np.float32).take(turn, axis=1)
    w, x, y, z = q
    imaginary = np.stack([a * x - b * w - c * z + d * y, a * y + b * z - c * w - d * x, a * z - b * y + c * x - d * w])
    return turn, a * w + b * x + c * y + d * z, imaginary


@cache
def padded_cayley() -> Array:
    """The Cayley table, flat, with 128 entries in each row. The spare ones give zero."""
    return np.pad(icosians.cayley(), ((0, 0), (0, 128 - ZERO)), constant_values=ZERO).ravel()


class _Orbits(NamedTuple):
    vertices: list[Array]  # of each solid, those in the positive octant, as unit vectors
    projections: Array  # [orbits, 4]: gives an orbit's best scale, from the real part and the three solids' scores
    sizes: Array  # [orbits, 1]: squared norms
    solid: Array  # of each orbit
    members: Array  # [orbits * 64]: h, by vertex and signs


@cache
def _orbits() -> _Orbits:
    roots, reals = icosians.roots(), icosians.roots()[:, 0].round(9)
    vertices: dict[int, Array] = {}
    rows, members, solids = [np.eye(4)[0]], [np.full(64, ZERO)], [0]
    for real in np.unique(reals):
        h = np.flatnonzero(reals == real)
        sine, solid, row = np.linalg.norm(roots[h[0], 1:]), {12: 0, 20: 1, 30: 2}.get(len(h), 0), np.zeros(4)
        row[0], row[1 + solid] = 1 + roots[h[0], 0] / 4, sine / 4
        images = np.zeros(64, np.int32)
        if len(h) > 1:
            units = roots[h, 1:] / sine
            corner = vertices.setdefault(solid, _corner(units))
            images[: 8 * len(corner)] = _images(corner, units)
        rows.append(row)
        members.append(h[images])
        solids.append(solid)
    sizes = (np.array(rows) ** 2).sum(1, keepdims=True)
    return _Orbits(
        [vertices[solid] for solid in range(3)],
        (np.array(rows) / sizes).astype(np.float32),
        sizes.astype(np.float32),
        np.array(solids, np.int32),
        np.concatenate(members).astype(np.int32),
    )


def nearest(q: Array, mantissa_bits: int = 2, pairs: bool = True, by_direction: bool = False) -> Blocks:
    """For each nonzero column of float32 `q [4, n]`, of ordinary size.

    Without `pairs`, g2 is zero. `by_direction` picks the pair before its scale is rounded.
    """
    orbits, scores = _orbits(), np.empty_like(q)
    turn, scores[0], imaginary = turned(q)
    size, corners = np.abs(imaginary), np.zeros_like(turn)
    for solid, vertices in enumerate(orbits.vertices):
        scores[1 + solid], corner = best_row(vertices @ size)
        corners |= corner << (3 * solid)

    count, dropped = len(orbits.sizes) if pairs else 1, 23 - mantissa_bits
    ideal = orbits.projections[:count] @ scores
    scales = (ideal.view(np.int32) + (1 << (dropped - 1))) & (-1 << dropped)
    used = ideal.copy() if by_direction else scales.view(np.float32)
    ideal += ideal
    ideal -= used
    ideal *= used
    ideal *= orbits.sizes[:count]  # now how much of the squared norm each candidate explains
    orbit = best_row(ideal)[1]
    scale = scales.ravel().take(orbit * len(orbit) + np.arange(len(orbit)))
    h = orbits.members.take(
        (orbit << 6) | (((corners >> (3 * orbits.solid.take(orbit))) & 7) << 3) | sign_bits(imaginary)
    )
    return Blocks(turn, padded_cayley().take((turn << 7) | h), (scale >> 21) & 3, 127 - (scale >> 23))
