"""How alike two codebooks are, whatever the order and signs of their axes and however one is turned.

Procrustes needs to know which axes correspond. A beam search gives guesses: sets of axes in one codebook that have the
angles of a frame in the other. Each guess is improved by matching nearest axes and solving again.
"""

from typing import Any, NamedTuple

import numpy as np

from icosa.geometry.codebooks.projective import Array, nearest_axis, signed, unit_axes

MAX_AXES = 2048
_BEAM, _ROUNDS, _STARTS = 1024, 30, 8
_JUDGES = 64  # how many axes are used to score the starting rotations


class Alignment(NamedTuple):
    similarity: float  # the mean absolute cosine from an axis to the other codebook's nearest, over both directions
    rotation: Array  # orthogonal: `a @ rotation` lies on `b`


def _solve(a: Array, b: Array) -> Array:
    left, _, right = np.linalg.svd(a.mT @ b)
    return np.asarray(left @ right)


def _frame(axes: Array) -> Array:
    """Up to D axes, each as far as can be from the span of those before it."""
    rest, chosen = axes.copy(), []
    while (lengths := np.linalg.norm(rest, axis=1)).max() > 1e-6:
        chosen.append(lengths.argmax())
        direction = rest[chosen[-1]] / lengths.max()
        rest -= np.outer(rest @ direction, direction)
    return axes[chosen]


def _guesses(a: Array, b: Array) -> Array:
    """Starting rotations `[starts, D, D]` for the search."""
    frame, points = _frame(a), signed(b)
    cosines, paths, costs = b @ points.T, 2 * np.arange(len(b))[:, None], np.zeros(len(b))
    for step in range(1, len(frame)):
        totals = costs[:, None].repeat(len(points), 1)
        for earlier, wanted in zip(paths.T, frame @ frame[step], strict=False):
            totals += (cosines[earlier >> 1] - np.where(earlier & 1, -wanted, wanted)[:, None]) ** 2
        kept = totals.ravel().argpartition(min(_BEAM, totals.size) - 1)[:_BEAM]
        paths, costs = np.column_stack([paths[kept // len(points)], kept % len(points)]), totals.ravel()[kept]
    judges, index = a[:: -(-len(a) // _JUDGES)], paths[costs.argsort()[: max(_STARTS, 64 * _BEAM // a.shape[1] ** 2)]]
    rotations = _solve(frame, points[index])
    scores = [np.abs(judges @ rotation @ b.T).max(1).mean() for rotation in rotations]
    return rotations[np.argsort(scores)[-_STARTS:]]


def _refined(a: Array, b: Array, rotation: Array) -> Alignment:
    best = Alignment(-1, rotation)
    for _ in range(_ROUNDS):
        (in_b, forth), (in_a, back) = nearest_axis(a @ rotation, b), nearest_axis(b, a @ rotation)
        if (score := float(np.abs(forth).mean() + np.abs(back).mean()) / 2) <= best.similarity + 1e-12:
            break
        best = Alignment(score, rotation)
        sources = np.vstack([a * np.sign(forth)[:, None] / len(a), a[in_a] * np.sign(back)[:, None] / len(b)])
        rotation = _solve(sources, np.vstack([b[in_b], b]))
    return best


def align(a: Any, b: Any) -> Alignment:
    """Searches for the rotation that best aligns two codebooks, which may differ in size."""
    a, b = unit_axes(a), unit_axes(b)
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"the codebooks have {a.shape[1]} and {b.shape[1]} dimensions, so they cannot be aligned")
    if (count := max(len(a), len(b))) > MAX_AXES:
        raise ValueError(f"a codebook has {count:,} axes, and at most {MAX_AXES:,} can be aligned")
    starts = [*_guesses(a, b), *_guesses(b, a).mT]
    return max((_refined(a, b, start) for start in starts), key=lambda found: found.similarity)


def similarity(a: Any, b: Any) -> float:
    """Scores two aligned codebooks: 1 for equal axes. Unrelated ones score high too, so compare with random axes."""
    return align(a, b).similarity
