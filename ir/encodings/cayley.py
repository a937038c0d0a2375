"""The op `cayley_map`: the exact-set product of pair weights and inputs that are points of the alphabet too.

An input block is four fields (h1, h2, n, f), which stand for `(1 + n/4) * 2^-f * (h1 + h2/4)`. Its product with a
weight block is four reads of the Cayley table, and is exact in Z[phi]: an output is a pair (a, b), with the value
`(a + b phi) / 2^(SCALE_BITS + headroom)`. Only a term with `e + f` above the headroom is rounded, and that is down.
"""

from functools import cache

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import EXPONENT_BITS, INDEX_BITS, MANTISSA_BITS, ZERO, Blocks
from icosa.ir.encodings import mantissa
from icosa.ir.encodings.encoding import Array, Product

SCALE_BITS = 9  # doubled coordinates, two quarters and two mantissas
TERM_LIMIT = 2 * 25 * mantissa.LARGEST**2  # a doubled coordinate, times 16 + 4 + 4 + 1, times both mantissas
FIELD_MASKS = tuple((1 << bits) - 1 for bits in (INDEX_BITS, INDEX_BITS, MANTISSA_BITS, EXPONENT_BITS))


def headroom(fan_in: int) -> int:
    """How far terms are shifted up, leaving two bits for `a + b phi`."""
    return max(0, min(14, 28 - (TERM_LIMIT * fan_in).bit_length()))


@cache
def tables() -> tuple[Array, Array]:
    """The Cayley table `[128, 128]` and the coordinates `[128, 4, 2]`. Spare indices give zero."""
    spare = (0, (1 << INDEX_BITS) - ZERO)
    products = np.pad(icosians.cayley(), spare, constant_values=ZERO)
    return products, np.pad(icosians.exact_roots(), (spare, (0, 0), (0, 0)))


def cayley_map(x: Array, codes: Array, columns: Array, components: int) -> Array:
    """One row: fields `x [blocks, 4]` and `codes [outputs, fan_in]`, where `[j, k]` reads block `columns[j, k]`."""
    (products, coordinates), weights = tables(), Blocks.of(codes.astype(np.int64))
    inputs = Blocks(*np.moveaxis((x & FIELD_MASKS)[columns], -1, 0))
    pairs = (
        (16, weights.g1, inputs.g1),
        (4, weights.g1, inputs.g2),
        (4, weights.g2, inputs.g1),
        (1, weights.g2, inputs.g2),
    )
    terms = sum(factor * coordinates[products[g, h], :components] for factor, g, h in pairs)
    mantissas, shifts = mantissa.factor(weights.m) * mantissa.factor(inputs.m), weights.e + inputs.e
    scaled = ((terms * mantissas[..., None, None]) << headroom(codes.shape[1])) >> shifts[..., None, None]
    return np.asarray(scaled.sum(1).reshape(-1))


PRODUCT = Product(
    "cayley_map",
    cayley_map,
    largest_sum=lambda fan_in: (TERM_LIMIT * fan_in) << headroom(fan_in),
    parts=2,
)
