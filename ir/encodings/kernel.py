"""The ops `icosian_map` and `triple_map`: pairs or triples times integer inputs, by table reads.

Every backend must give exactly these integers.

For an input block x, the table holds `T[a] = Re(A[a] (x) x)` for the 60 axes A, and component c of `A[a] (x) x` is
`COMPONENT_SIGNS[c][a & 3] * T[a ^ c]`. With V1 and V2 so read for the axes of g1 and g2, and s1 and s2 their signs,
a pair adds `(4 + m) * s1 * ((4 V1 + s1 s2 V2) >> (e + 2))` to its output. Taking s1 after the shift keeps the
rounding errors from adding up in one direction. A triple has `(8 V1 + 2 s1 s2 V2 + s1 s3 V3) >> (e + 3)` there.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import PAIRS, TRIPLES, Alphabet
from icosa.ir.encodings import mantissa
from icosa.ir.encodings.encoding import Array, Product

INPUT_LIMIT = 1636  # the largest magnitude of an input
TRIPLE_INPUT_LIMIT = 1440  # the same for triples, whose 11 table entries must stay 2^10 short of 16 bits
TABLE_LIMIT = 3276  # the largest magnitude of a table entry: two inputs and their rounding
TERM_LIMIT = 4095  # the largest magnitude of a term, before its mantissa multiplies it
RUN = 8  # this many terms can be summed in 16 bits
TABLE_SIZE = 64  # the four spare entries are zero

COMPONENT_SIGNS = np.array([[1, 1, 1, 1], [-1, 1, -1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1]])


def scalings(x: Any) -> tuple[Any, Any, Any]:
    """`x/2`, `x phi/2` and `x/(2 phi)`, rounded. It serves NumPy arrays and emitted 16-bit values alike."""
    wide = x << 4
    reciprocal = (wide >> 1) + (wide >> 3) - (wide >> 7) + (wide >> 10)  # 16 x / phi
    half, small = (x + 1) >> 1, (reciprocal + 16) >> 5
    return half, half + small, small


def dot_terms(root: list[list[int]]) -> list[tuple[int, int, int]]:
    """The dot product of x with an exact icosian, as terms (which of `scalings`, component of x, sign)."""
    kinds = {(1, 0): [0], (2, 0): [0, 0], (0, 1): [1], (-1, 1): [2]}
    return [(kind, c, s) for c, (a, b) in enumerate(root) for s in (1, -1) for kind in kinds.get((s * a, s * b), ())]


@cache
def table_terms() -> list[list[tuple[int, int, int]]]:
    """The terms of each table entry: `Re(A (x) x)` is the dot product with A's conjugate."""
    conjugates = icosians.exact_roots()[icosians.axes()] * icosians.SIGNS[0][:, None]
    return [dot_terms(axis) for axis in conjugates.tolist()] + [[]] * (TABLE_SIZE - icosians.AXES)


class Decoded(NamedTuple):
    """Blocks as a table kernel reads them."""

    axes: list[Array]  # of each term
    negative: Array  # whether s1 is negative
    opposed: list[Array]  # for each later term, whether its sign and s1 differ
    m: Array
    shift: Array  # e + 2 for a pair, and e + 3 for a triple


def decode(codes: Array, alphabet: Alphabet) -> Decoded:
    *indices, m, e = alphabet.fields(codes)
    axis, negated = icosians.axis_and_sign()
    negative, *later = (negated.take(g) for g in indices)
    opposed = [negative ^ sign for sign in later]
    return Decoded([axis.take(g) for g in indices], negative, opposed, m, e + alphabet.shifts[-1])


def _products(x: Array) -> Array:
    """`[..., 4]` blocks as `[..., 64, 4]`: the product with every axis."""
    coefficients = np.zeros((3, 4, TABLE_SIZE), np.int32)
    for entry, terms in enumerate(table_terms()):
        for kind, component, sign in terms:
            coefficients[kind, component, entry] += sign
    table = np.concatenate(scalings(x.astype(np.int32)), -1) @ coefficients.reshape(12, TABLE_SIZE)
    a, c = np.indices((TABLE_SIZE, 4))
    return np.asarray(table[..., a ^ c] * COMPONENT_SIGNS[c, a & 3].astype(np.int32))


def icosian_map(x: Array, codes: Array, columns: Array, components: int, alphabet: Alphabet = PAIRS) -> Array:
    """One row: `x [blocks, 4]` and `codes [outputs, fan_in]`, where code `[j, k]` reads block `columns[j, k]`."""
    axes, negative, opposed, m, shift = decode(codes, alphabet)
    products = _products(x).reshape(-1, 4)[:, :components]
    first, *later = (products.take(columns * TABLE_SIZE + axis, axis=0) for axis in axes)
    signed = [np.where(differs[..., None], -v, v) for v, differs in zip(later, opposed, strict=True)]
    terms = alphabet.weighted([first, *signed]) >> shift[..., None].astype(np.int32)
    factors = np.where(negative, -1, 1) * mantissa.factor(m.astype(np.int64))
    return np.asarray(factors[:, None] @ terms).reshape(-1)


def _product(op: str, alphabet: Alphabet, input_limit: int) -> Product:
    return Product(
        op,
        partial(icosian_map, alphabet=alphabet),
        largest_sum=lambda fan_in: mantissa.LARGEST * TERM_LIMIT * fan_in,
        input_limit=input_limit,
        fraction_bits=2,  # the mantissa is taken as 4 + m, and not as 1 + m/4
    )


PAIR_PRODUCT = _product("icosian_map", PAIRS, INPUT_LIMIT)
TRIPLE_PRODUCT = _product("triple_map", TRIPLES, TRIPLE_INPUT_LIMIT)
