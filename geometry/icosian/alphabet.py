"""The alphabets of weights. A block is `(1 + m/4) * 2^-e` times a sum of icosians, under one exponent for each output.

In a pair that sum is `g1 + g2/4`, and in a triple it is `g1 + g2/4 + g3/8`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian import icosians

ZERO = icosians.ORDER  # the index that stands for zero, one past the last icosian
INDEX_BITS, MANTISSA_BITS, EXPONENT_BITS = 7, 2, 3
MAX_SHIFT = (1 << EXPONENT_BITS) - 1

type Fields = Sequence[NDArray[Any]] | NDArray[Any]  # one array, or one row of an array, for each field


@cache
def _points(shift: int) -> NDArray[np.float64]:
    """Every icosian and then zero, divided by `2^shift`."""
    return np.asarray(np.ldexp(np.vstack([icosians.roots(), np.zeros(4)]), -shift))


@dataclass(frozen=True)
class Alphabet:
    """A block's fields are each term's icosian, then m, then e. Its code holds them from the lowest bit."""

    shifts: tuple[int, ...]  # each term is divided by 2 to this power

    @property
    def terms(self) -> int:
        return len(self.shifts)

    @property
    def widths(self) -> tuple[int, ...]:
        """The bits of each field."""
        return *(INDEX_BITS,) * self.terms, MANTISSA_BITS, EXPONENT_BITS

    @property
    def starts(self) -> list[int]:
        """The bit at which each field starts."""
        return [sum(self.widths[:field]) for field in range(len(self.widths))]

    @property
    def bits(self) -> int:
        return sum(self.widths)

    @property
    def zero_block(self) -> int:
        return sum(ZERO << start for start in self.starts[: self.terms])

    def fields(self, code: Any) -> list[Any]:
        """Unpacks a code, which may be a NumPy array, an IR node, an ONNX tensor or a value in emitted code."""
        *lower, e = (code >> start if start else code for start in self.starts)
        return [*(field & ((1 << width) - 1) for field, width in zip(lower, self.widths, strict=False)), e]

    def codes(self, fields: Fields) -> NDArray[np.uint32]:
        codes = np.zeros(np.broadcast_shapes(*(field.shape for field in fields)), np.uint32)
        for field, start in zip(fields, self.starts, strict=True):
            codes |= field.astype(np.uint32) << start
        return codes

    def directions(self, indices: Fields) -> NDArray[np.float64]:
        """The sums of icosians, `[..., 4]`."""
        first, *others = (_points(shift).take(g, axis=0) for g, shift in zip(indices, self.shifts, strict=True))
        return np.asarray(sum(others, first))

    def values(self, fields: Fields) -> NDArray[np.float64]:
        """The quaternions, `[..., 4]`."""
        *indices, m, e = fields
        scale = np.ldexp(1 + m / 4, -e.astype(np.int32))
        return np.asarray(scale[..., None] * self.directions(indices))

    def weighted(self, terms: Sequence[Any]) -> Any:
        """A sum with a block's weights, made whole: `4 a + b` for a pair, and `8 a + 2 b + c` for a triple."""
        total = terms[0]
        for term, before, shift in zip(terms[1:], self.shifts, self.shifts[1:], strict=False):
            total = (total << (shift - before)) + term
        return total


PAIRS, TRIPLES = Alphabet((0, 2)), Alphabet((0, 2, 3))


class Blocks(NamedTuple):
    """The fields of an array of pairs."""

    g1: NDArray[Any]
    g2: NDArray[Any]
    m: NDArray[Any]
    e: NDArray[Any]

    @staticmethod
    def of(codes: NDArray[Any]) -> Blocks:
        return Blocks(*PAIRS.fields(codes))

    def codes(self) -> NDArray[np.uint32]:
        return PAIRS.codes(self)

    def values(self) -> NDArray[np.float64]:
        return PAIRS.values(self)


def pair(g1: NDArray[Any], g2: NDArray[Any]) -> NDArray[np.float64]:
    """`g1 + g2/4` for arrays of indices."""
    return PAIRS.directions([g1, g2])
