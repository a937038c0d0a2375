"""The alphabet of weights: a block is `(1 + m/4) * 2^-e * (g1 + g2/4)`, under one exponent for each output."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians

ZERO = icosians.ORDER  # the index that stands for zero, one past the last icosian
INDEX_BITS, MANTISSA_BITS, EXPONENT_BITS = 7, 2, 3
MAX_SHIFT = (1 << EXPONENT_BITS) - 1

# A block's code holds g1, g2, m and e, from its lowest bit. These are the bits at which the last three start.
_G2_AT = INDEX_BITS
_MANTISSA_AT = _G2_AT + INDEX_BITS
EXPONENT_AT = _MANTISSA_AT + MANTISSA_BITS
BITS = EXPONENT_AT + EXPONENT_BITS


def fields(code: Any) -> tuple[Any, Any, Any, Any]:
    """Unpacks g1, g2, m and e. `code` may be a NumPy array or a value in emitted code."""
    index_mask, mantissa_mask = (1 << INDEX_BITS) - 1, (1 << MANTISSA_BITS) - 1
    return code & index_mask, (code >> _G2_AT) & index_mask, (code >> _MANTISSA_AT) & mantissa_mask, code >> EXPONENT_AT


class Blocks(NamedTuple):
    """The fields of an array of blocks."""

    g1: NDArray[Any]
    g2: NDArray[Any]
    m: NDArray[Any]
    e: NDArray[Any]

    @staticmethod
    def of(codes: NDArray[Any]) -> Blocks:
        return Blocks(*fields(codes))

    def codes(self) -> NDArray[np.uint32]:
        g1, g2, m, e = (field.astype(np.uint32) for field in self)
        return np.asarray(g1 | (g2 << _G2_AT) | (m << _MANTISSA_AT) | (e << EXPONENT_AT))

    def values(self) -> NDArray[np.float64]:
        """The quaternions, `[..., 4]`."""
        scale = np.ldexp(1 + self.m / 4, -self.e.astype(np.int32))
        return np.asarray(scale[..., None] * pair(self.g1, self.g2))


ZERO_BLOCK = ZERO | (ZERO << _G2_AT)


def pair(g1: NDArray[Any], g2: NDArray[Any]) -> NDArray[np.float64]:
    """`g1 + g2/4` for arrays of indices."""
    points = np.vstack([icosians.roots(), np.zeros(4)])
    return np.asarray(points[g1] + points[g2] / 4)
