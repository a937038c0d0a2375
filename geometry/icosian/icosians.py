"""The binary icosahedral group, built exactly over Z[phi].

An exact quaternion is an integer array `[..., 4, 2]`: component k is `(a + b phi) / 2` for `a, b = q[k]`.
"""

from functools import cache
from itertools import permutations, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

PHI = (1 + 5**0.5) / 2
ORDER = 120
AXES = 60

# Component c of p (x) q is the sum over u of SIGNS[c][u] * p[u] * q[u ^ c].
SIGNS = np.array([[1, -1, -1, -1], [1, 1, 1, -1], [1, -1, 1, 1], [1, 1, -1, 1]])
EVEN_PERMUTATIONS = np.array(
    [p for p in permutations(range(4)) if sum(p[i] > p[j] for j in range(4) for i in range(j)) % 2 == 0]
)


def left_matrix(p: NDArray[Any]) -> NDArray[Any]:
    """`[..., 4]` quaternions as the `[..., 4, 4]` matrices M with `M @ q = p (x) q`."""
    rows, columns = np.indices((4, 4))
    matrix: NDArray[Any] = p[..., rows ^ columns] * SIGNS[rows, rows ^ columns].astype(p.dtype)
    return matrix


def hamilton(p: NDArray[Any], q: NDArray[Any]) -> NDArray[Any]:
    """The Hamilton product of quaternions (w, x, y, z) on the last axis."""
    result: NDArray[Any] = np.einsum("...ij,...j->...i", left_matrix(p), q)
    return result


def conjugate(q: NDArray[Any]) -> NDArray[Any]:
    conjugated: NDArray[Any] = q * SIGNS[0].astype(q.dtype)
    return conjugated


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.setflags(write=False)
    return array


@cache
def exact_roots() -> NDArray[np.int64]:
    """The icosians in index order, `[120, 4, 2]`."""
    roots = np.zeros((ORDER, 4, 2), np.int64)
    for axis in range(4):
        roots[2 * axis : 2 * axis + 2, axis, 0] = (-2, 2)
    roots[8:24, :, 0] = 2 * ((np.arange(16)[:, None] >> np.arange(4)) & 1) - 1
    golden = [[(0, 0), (s1, 0), (0, s2), (-s3, s3)] for s1, s2, s3 in product((-1, 1), repeat=3)]
    roots[24:] = np.array(golden)[:, EVEN_PERMUTATIONS].swapaxes(0, 1).reshape(96, 4, 2)
    return _frozen(roots)


@cache
def roots() -> NDArray[np.float64]:
    """The icosians in index order as floats, `[120, 4]`."""
    return _frozen((exact_roots() * (1, PHI)).sum(-1) / 2)


@cache
def cayley() -> NDArray[np.uint8]:
    """`cayley()[g, h]` is the index of `g (x) h`."""
    a, b = np.moveaxis(exact_roots(), -1, 0)
    # (a + b phi)(c + d phi) = ac + bd + (ad + bc + bd) phi, since phi^2 = phi + 1.
    ac, ad, bc, bd = (hamilton(p[:, None], q[None]) for p in (a, b) for q in (a, b))
    products = np.stack([ac + bd, ad + bc + bd], -1) // 2

    def key(exact: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(((exact.reshape(-1, 8) + 2) << (3 * np.arange(8))).sum(-1))

    keys = key(exact_roots())
    order = keys.argsort()
    return _frozen(order[keys[order].searchsorted(key(products))].reshape(ORDER, ORDER).astype(np.uint8))


@cache
def axes() -> NDArray[np.uint8]:
    """The index of each of the 60 axes `A[4r + u] = e_u (x) c_r`.

    The `c_r` represent the 15 cosets of the quaternion group, and `e = (1, i, j, k)`. The 12 cosets with golden
    coordinates come first.
    """
    found: list[int] = []
    seen: set[int] = set()
    for g in reversed(range(ORDER)):
        if g not in seen:
            found += cayley()[1:8:2, g].tolist()
            seen |= set(cayley()[:8, g].tolist())
    return _frozen(np.array(found, np.uint8))


@cache
def axis_and_sign() -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """For each index, its axis and whether it is that axis negated. The spare index 120 has the spare axis 60."""
    axis, negated = np.full(ORDER + 1, AXES, np.uint8), np.zeros(ORDER + 1, bool)
    opposites = cayley()[0, axes()]
    axis[axes()] = axis[opposites] = np.arange(AXES)
    negated[opposites] = True
    return _frozen(axis), _frozen(negated)
