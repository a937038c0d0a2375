"""Snaps: from float quaternions to the alphabet."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry import icosians
from icosa.geometry.alphabet import MAX_SHIFT, ZERO, Blocks, pair
from icosa.geometry.icosians import PHI

Floats = NDArray[np.float64]
_MANTISSAS = np.array([1, 1.25, 1.5, 1.75])
_CHUNK = 1 << 16


@cache
def _permutation_numbers() -> NDArray[np.int64]:
    """For a permutation written in base 4, its place among the even permutations, or -1 if it is odd."""
    numbers = np.full(256, -1)
    numbers[(icosians.EVEN_PERMUTATIONS << (6, 4, 2, 0)).sum(-1)] = np.arange(12)
    return numbers


def nearest_icosian(q: Floats) -> NDArray[np.int64]:
    """The index of the icosian at the smallest angle from each row of `q [n, 4]`.

    The group is closed under sign changes and even permutations, so the answer is one of three candidates (an
    axis, the halves, a golden root) fitted to the sorted magnitudes.
    """
    rows, size, positive = np.arange(len(q))[:, None], np.abs(q), (q > 0).astype(np.int64)
    rank = size.argsort(-1)
    ascending = size[rows, rank]

    # slots[k] is the coordinate that takes b[k], where b = (0, 1/2, phi/2, 1/(2 phi)).
    slots = rank[:, [0, 2, 3, 1]]

    def number(slots: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(_permutation_numbers()[(np.arange(4) << 6 - 2 * slots).sum(-1)])

    # An odd assignment must swap two neighbours in size: the pair whose swap loses least.
    weights = np.array([0, 1 / PHI, 1, PHI]) / 2
    losses = np.diff(ascending) * np.diff(weights)
    odd = number(slots) < 0
    swaps = np.array([[1, 2, 3, 0], [0, 1, 3, 2], [0, 3, 2, 1]])
    slots = np.where(odd[:, None], rank[rows, swaps[losses.argmin(-1)]], slots)

    scores = [ascending[:, 3], ascending.sum(-1) / 2, (ascending * weights).sum(-1) - odd * losses.min(-1)]
    candidates = [
        2 * rank[:, 3] + positive[rows, rank[:, 3:]][:, 0],
        8 + (positive << np.arange(4)).sum(-1),
        24 + 8 * number(slots) + (positive[rows, slots[:, 1:]] << (2, 1, 0)).sum(-1),
    ]
    return np.asarray(np.choose(np.argmax(scores, axis=0), candidates))


def _norm(q: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("...i,...i", q, q)))


def greedy(q: Floats) -> Blocks:
    """The published snap of nonzero rows: g1 nearest the direction, g2 nearest the rest, the scale nearest in log."""
    size = _norm(q)
    unit = q / size[:, None]
    g1 = nearest_icosian(unit)
    g2 = nearest_icosian(unit - icosians.roots()[g1])
    octaves = np.log2(size / _norm(pair(g1, g2)))
    steps = np.log2([*_MANTISSAS, 2])
    m = np.searchsorted((steps[:-1] + steps[1:]) / 2, octaves % 1)
    return Blocks(g1, g2, m % 4, -(np.floor(octaves).astype(np.int64) + m // 4))


@cache
def _cell() -> tuple[Any, Blocks]:
    """Every point that can be nearest to a quaternion of norm 1 to 2 whose nearest icosian is 1."""
    from scipy.spatial import KDTree  # slow to import, and not needed by a lint

    g1, g2, m, e = np.indices((ZERO, ZERO + 1, 4, 3)).reshape(4, -1)
    points = Blocks(g1, g2, m, e - 1).values()
    size = _norm(points)
    # The cell reaches 22.3 degrees from 1, and no quaternion is further than a fifth of its norm from the alphabet.
    near = (points[:, 0] > size * np.cos(np.radians(35))) & (size > 0.8) & (size < 2.4)
    return KDTree(points[near]), Blocks(g1[near], g2[near], m[near], e[near] - 1)


def nearest(q: Floats) -> Blocks:
    """The nearest point of the alphabet to each nonzero row.

    The alphabet is closed under doubling and under left products with icosians, so one small cell is searched.
    """
    turn = nearest_icosian(q)
    octave = np.frexp(_norm(q))[1] - 1
    folded = np.ldexp(icosians.hamilton(icosians.conjugate(icosians.roots()[turn]), q), -octave[:, None])
    tree, cell = _cell()
    found = tree.query(folded, workers=-1)[1]
    table = np.hstack([icosians.cayley(), np.full((ZERO, 1), ZERO)])
    return Blocks(table[turn, cell.g1[found]], table[turn, cell.g2[found]], cell.m[found], cell.e[found] - octave)


SNAPS: dict[str, Callable[[Floats], Blocks]] = {"nearest": nearest, "greedy": greedy}


class SnappedMap(NamedTuple):
    """Block `[j, k]` stands for `2^exponents[j]` times the value of `codes[j, k]`."""

    codes: NDArray[np.uint32]
    exponents: NDArray[np.int32]

    def values(self) -> Floats:
        return np.asarray(np.ldexp(Blocks.of(self.codes).values(), self.exponents[:, None, None]))


def snap_map(weights: NDArray[Any], method: str = "nearest") -> SnappedMap:
    """Snaps `weights [outputs, inputs, 4]`. A block too small for its output's exponent range becomes zero."""
    flat = weights.reshape(-1, 4)
    fields = np.zeros((4, len(flat)), np.int16)
    live = np.asarray(flat.any(-1))
    for start in range(0, len(flat), _CHUNK):
        chosen = start + np.flatnonzero(live[start : start + _CHUNK])
        fields[:, chosen] = SNAPS[method](flat[chosen].astype(np.float64))
    g1, g2, m, e = fields.reshape(4, *weights.shape[:2])
    live = live.reshape(e.shape)
    smallest = e.min(where=live, initial=np.iinfo(e.dtype).max)
    top = np.where(live.any(-1), e.min(-1, where=live, initial=np.iinfo(e.dtype).max), smallest * live.any())
    shift = e - top[:, None]
    kept = live & (shift <= MAX_SHIFT)
    blocks = Blocks(np.where(kept, g1, ZERO), np.where(kept, g2, ZERO), m * kept, shift * kept)
    return SnappedMap(blocks.codes(), -top.astype(np.int32))
