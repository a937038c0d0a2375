"""Rows as lines through the origin: the antipodal collapse, and the nearest axis.

The collapse is from AbstractPhil's geolip-svae work. Nothing here holds all pairwise cosines.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians

type Array = NDArray[Any]
THRESHOLD = -0.9
_TIE = 1e-14  # what rounding may leave between cosines that are equal
_COSINES = 1 << 17  # how many cosines are held at a time, so that they stay in the cache
_LEAF = 256


def as_real(value: Any, name: str = "the rows") -> Array:
    """Converts an array, nested lists or a torch tensor to a real array, and refuses values that are not finite."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} hold {array.dtype}, not real numbers")
    if not (finite := np.isfinite(array)).all():
        place = [int(i) for i in np.unravel_index(finite.argmin(), array.shape)]
        raise ValueError(f"{name} have a NaN or an infinite value, first at {place}")
    return array


def unit(rows: Array) -> Array:
    """Normalises rows in float64, without overflow at any size. A zero row stays zero."""
    rows = rows.astype(np.float64)
    peak = np.abs(rows).max(-1, keepdims=True)
    rows /= np.where(peak > 0, peak, 1)
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True).clip(1)
    return rows


def unit_rows(value: Any, name: str = "the rows") -> Array:
    rows = as_real(value, name)
    if rows.ndim != 2 or not len(rows) or rows.shape[1] < 2:
        raise ValueError(f"{name} must be [V, D], with V at least 1 and D at least 2, not {list(rows.shape)}")
    if not rows.any():
        raise ValueError(f"{name} are all zero, so they have no direction")
    return unit(rows)


def unit_axes(value: Any) -> Array:
    axes = unit_rows(value, "the axes")
    if not (live := axes.any(1)).all():
        raise ValueError(f"axis {live.argmin()} is zero, so it has no direction")
    return axes


def icosian_axes() -> Array:
    """The codebook that the kernel's table is built on, `[60, 4]`, in the table's order."""
    return icosians.roots()[icosians.axes()]


def signed(axes: Array) -> Array:
    """Expands axes to signed codewords: row 2a is axis a, and row 2a + 1 is its opposite."""
    return np.stack([axes, -axes], 1).reshape(-1, axes.shape[1])


def _scan(points: Array, queries: Array) -> tuple[Array, Array]:
    """For each query, the point with the largest product, the lowest on a tie, and that product."""
    found, best, step = np.empty(len(queries), np.int64), np.empty(len(queries)), max(1, _COSINES // len(points))
    for start in range(0, len(queries), step):
        part = slice(start, start + step)
        cosines = queries[part] @ points.T
        best[part] = cosines.max(1)
        found[part] = (cosines >= best[part, None] - _TIE).argmax(1)
    return found, best


def _leaves(points: Array, index: Array) -> list[Array]:
    """Splits `index` into small sorted groups of points that lie close together."""
    if len(index) <= _LEAF:
        return [np.sort(index)]
    chosen, half = points[index], len(index) // 2
    index = index[chosen[:, chosen.var(0).argmax()].argpartition(half)]
    return _leaves(points, index[:half]) + _leaves(points, index[half:])


def _nearest(points: Array, queries: Array, floor: float = -1) -> Array:
    """For each unit query, the unit point with the largest cosine: the lowest index on a tie.

    Where no cosine reaches `floor`, it is any point.
    A query scans the leaf that it points to, and then only leaves whose ball reaches as near as its best so far. A k-d
    tree is many times slower than a full scan on tight clusters or in many dimensions, and this is not.
    """
    if len(points) <= _LEAF:
        return _scan(points, queries)[0]
    leaves = _leaves(points, np.unique(points, axis=0, return_index=True)[1])
    centres = np.array([points[leaf].mean(0) for leaf in leaves])
    found, best = np.zeros(len(queries), np.int64), np.full(len(queries), floor - 2 * _TIE)
    reach = np.sqrt(2 - 2 * best)

    def visit(leaf: Array, asking: Array) -> None:
        index, cosines = _scan(points[leaf], queries[asking])
        better = cosines > best[asking] + np.where(leaf[index] < found[asking], -_TIE, _TIE)
        winners = asking[better]
        found[winners], best[winners] = leaf[index[better]], cosines[better]
        reach[winners] = np.sqrt(2 - 2 * best[winners].clip(max=1) + 4 * _TIE)

    home = _scan(unit(centres), queries)[0]
    for number, leaf in enumerate(leaves):
        visit(leaf, np.flatnonzero(home == number))
    for number, (leaf, centre) in enumerate(zip(leaves, centres, strict=True)):
        radius = np.linalg.norm(points[leaf] - centre, axis=1).max()
        near = 1 + centre @ centre - queries @ (2 * centre) <= (reach + radius) ** 2
        visit(leaf, np.flatnonzero(near & (home != number)))
    return found


def nearest_axis(rows: Array, axes: Array) -> tuple[Array, Array]:
    """For each unit row, the unit axis with the largest absolute cosine, and that cosine. A zero row gets axis 0."""
    index = _nearest(signed(axes), rows) >> 1
    return index, np.einsum("ij,ij->i", rows, axes[index]).clip(-1, 1)


class Collapse(NamedTuple):
    axes: Array  # [pairs + unpaired, D], the pairs' first
    pairs: Array  # [pairs, 2]: their rows, in the order in which they were accepted
    unpaired: Array  # the rows that are their own axes


def collapse(rows: Any, threshold: float = THRESHOLD, mutual: bool = False) -> Collapse:
    """Merges rows `[V, D]` that point in opposite directions. Zero rows have no direction, and are left out.

    Each row nominates its most opposite row, if their cosine is below `threshold`. Nominations are accepted by
    ascending (cosine, i, j) while both rows are free. With `mutual`, the two must have nominated each other.
    """
    if not -1 <= threshold <= 0:
        raise ValueError(f"the threshold is a cosine from -1 to 0, not {threshold}")
    units = unit_rows(rows)
    live = np.flatnonzero(units.any(1))
    units = units[live]
    nominee = _nearest(units, -units, -threshold)
    cosines = np.einsum("ij,ij->i", units, units[nominee]).clip(-1)
    wanted = cosines < threshold
    if mutual:
        wanted &= nominee[nominee] == np.arange(len(units))
    order = cosines.round(14).argsort(kind="stable")
    order = order[wanted[order]]
    free, accepted = [True] * len(units), []
    for i, j in zip(order.tolist(), nominee[order].tolist(), strict=True):
        if free[i] and free[j]:
            free[i] = free[j] = False
            accepted.append((i, j))
    pairs = np.array(accepted, np.int64).reshape(-1, 2)
    axes = np.vstack([unit(units[pairs[:, 0]] - units[pairs[:, 1]]), units[free]])
    leading = axes[np.arange(len(axes)), (np.abs(axes) > 1e-6).argmax(1)]
    return Collapse(axes * np.sign(leading)[:, None] + 0.0, live[pairs], live[free])
