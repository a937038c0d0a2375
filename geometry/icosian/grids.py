"""Every axis as the sum of two entries from tables of 16, which is what one byte shuffle can read.

Left and right products with the powers of an icosian of order 5 turn two orthogonal planes independently. They carry
an icosian over a grid of 5 x 5, in which the row gives the part in one plane and the column the part in the other. So
each member is exactly a row's entry plus a column's. Up to sign, the 60 axes are two such grids and 10 more axes.
Each grid is widened by three rows and three columns, to hold five of those and zero.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import ZERO

type Array = NDArray[Any]

_SIDE, _SPARE = 5, 3
_ONE = 1  # the index of the icosian 1


class Grids(NamedTuple):
    """A cell's bits 0 to 3 pick from `rows`, and its bits 3 to 6 from `columns`, so bit 3 names its grid."""

    rows: Array  # [16, 4, 2]: exact quaternions
    columns: Array
    cells: Array  # of each axis, and then of zero. No cell is 0
    flipped: Array  # whether the cell holds the axis negated


def _grid(start: int, powers: Array) -> Array:
    """`[5, 5]`: the icosian `p^(j + k) (x) start (x) p^(j - k)`, where `powers` are those of p."""
    j, k = np.indices((_SIDE, _SIDE))
    cayley = icosians.cayley()
    return np.asarray(cayley[cayley[powers[(j + k) % _SIDE], start], powers[(j - k) % _SIDE]])


@cache
def grids() -> Grids:
    exact = np.pad(icosians.exact_roots(), ((0, 1), (0, 0), (0, 0)))
    axis, negated = icosians.axis_and_sign()
    generator = int(np.flatnonzero(np.isclose(icosians.roots()[:, 0], np.cos(2 * np.pi / _SIDE)))[0])
    powers = [_ONE]
    while len(powers) < _SIDE:
        powers.append(int(icosians.cayley()[powers[-1], generator]))

    orbits = {frozenset(axis[grid].flat): grid for grid in (_grid(g, np.array(powers)) for g in reversed(range(ZERO)))}
    whole = [grid for members, grid in orbits.items() if len(members) == _SIDE**2]
    circles = [np.unique(grid) for members, grid in orbits.items() if len(members) == _SIDE]

    rows, columns = np.zeros((2, 8, 4, 2), np.int64), np.zeros((8, 2, 4, 2), np.int64)
    cells, flipped = np.zeros(icosians.AXES + 1, np.uint8), np.zeros(icosians.AXES + 1, bool)
    for number, (grid, circle) in enumerate(zip(whole, circles, strict=True)):
        others = [*circle, ZERO]
        # The first column of the grid is zero, so the spare rows stand alone there. The first row serves the rest.
        rows[number] = exact[np.concatenate([others[:_SPARE], grid[:, 0]])]
        first_row = np.concatenate([others[_SPARE:], grid[0]])
        columns[:, number] = exact[first_row] - exact[grid[0, 0]]
        held = {(j, _SPARE): others[j] for j in range(_SPARE)} | {
            (_SPARE, k): others[_SPARE + k] for k in range(_SPARE)
        }
        held |= {(_SPARE + j, _SPARE + k): g for (j, k), g in np.ndenumerate(grid)}
        for (j, k), g in held.items():
            cells[axis[g]], flipped[axis[g]] = j | (number << 3) | (k << 4), negated[g]
    return Grids(rows.reshape(16, 4, 2), columns.reshape(16, 4, 2), cells, flipped)
