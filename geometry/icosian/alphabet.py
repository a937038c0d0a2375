"""The alphabet of weights: a block is `(1 + m/4) * 2^-e * (g1 + g2/4)`, under one exponent for each output."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians

ZERO = icosians.ORDER  # the spare index
EXPONENT_BITS = 3
MAX_SHIFT = (1 << EXPONENT_BITS) - 1
BITS = 7 + 7 + 2 + EXPONENT_BITS


class Blocks(NamedTuple):
    """The fields of an array of blocks."""

    g1: NDArray[Any]
    g2: NDArray[Any]
    m: NDArray[Any]
    e: NDArray[Any]

    @staticmethod
    def of(codes: NDArray[Any]) -> Blocks:
        return Blocks(codes & 127, codes >> 7 & 127, codes >> 14 & 3, codes >> 16)

    def codes(self) -> NDArray[np.uint32]:
        g1, g2, m, e = (field.astype(np.uint32) for field in self)
        return np.asarray(g1 | g2 << 7 | m << 14 | e << 16)

    def values(self) -> NDArray[np.float64]:
        """The quaternions, `[..., 4]`."""
        scale = np.ldexp(1 + self.m / 4, -self.e.astype(np.int32))
        return np.asarray(scale[..., None] * pair(self.g1, self.g2))


ZERO_BLOCK = ZERO | ZERO << 7


def pair(g1: NDArray[Any], g2: NDArray[Any]) -> NDArray[np.float64]:
    """`g1 + g2/4` for arrays of indices."""
    points = np.vstack([icosians.roots(), np.zeros(4)])
    return np.asarray(points[g1] + points[g2] / 4)
