"""The ops `pair_map`, `triple_map` and `icosian_map`: weights times integer inputs, by table reads.

Every backend must give exactly these integers.

For an input block x, the table holds `T[a] = Re(A[a] (x) x)` for the 60 axes A, and component c of `A[a] (x) x` is
`COMPONENT_SIGNS[c][a & 3] * T[a ^ c]`. With V1, V2 and V3 so read for the axes of g1, g2 and g3, and s1, s2 and s3
their signs, a block adds this to its output:

    a pair:    (4 + m) * s1 * ((4 V1 + s1 s2 V2) / 2^(e + 2))
    a triple:  (4 + m) * s1 * ((8 V1 + 2 s1 s2 V2 + s1 s3 V3) / 2^(e + 3))

The quotient is rounded to the nearest, with halves up. `icosian_map` is for pairs too, and rounds it down instead. That
gives each output a small offset, which a model that was trained with the snap keeps, so that its bits never change.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import MAX_SHIFT, PAIRS, TRIPLES, Alphabet
from icosa.geometry.icosian.snap import row_slices
from icosa.ir.encodings import mantissa
from icosa.ir.encodings.encoding import Array, Product

type Term = tuple[int, int, int]  # which of `scalings`, the component of x, and the sign

INPUT_LIMIT = 1636  # the largest magnitude of an input
TRIPLE_INPUT_LIMIT = 1440  # the same for triples, whose 11 table entries must stay 2^10 short of 16 bits
TABLE_LIMIT = 3276  # the largest magnitude of a table entry: two inputs and their rounding
TERM_LIMIT = 4095  # the largest magnitude of a term, before its mantissa multiplies it
RUN = 8  # this many terms can be summed in 16 bits
TABLE_SIZE = 64  # the four spare entries are zero

COMPONENT_SIGNS = np.array([[1, 1, 1, 1], [-1, 1, -1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1]])


def scalings(x: Any, unbiased: bool) -> tuple[Any, Any, Any]:
    """`x/2`, `x phi/2` and `x/(2 phi)`, rounded. It serves NumPy arrays and emitted 16-bit values alike.

    Half of an odd x is rounded to even if `unbiased`, and otherwise up.
    """
    wide = x << 4
    reciprocal = (wide >> 1) + (wide >> 3) - (wide >> 7) + (wide >> 10)  # 16 x / phi
    half, small = (x + ((x >> 1) & 1 if unbiased else 1)) >> 1, (reciprocal + 16) >> 5
    return half, half + small, small


def roundings(alphabet: Alphabet, unbiased: bool) -> Array:
    """`[whether s1 is negative, e]`: what to add before the shift, to a sum of entries that carry s1 already.

    It follows from `-(v >> n) = (2^n - 1 - v) >> n`.
    """
    divisors = 1 << (np.arange(MAX_SHIFT + 1) + alphabet.shifts[-1])
    half = divisors // 2 * unbiased
    return np.stack([half, divisors - 1 - half])


def dot_terms(root: list[list[int]]) -> list[Term]:
    """The dot product of x with an exact quaternion, in few terms: the third scaling is the second less the first."""
    terms: list[Term] = []
    for component, (a, b) in enumerate(root):
        counts = min(((a + n, b - n, n) for n in (0, 1, -1)), key=lambda counts: sum(map(abs, counts)))
        for kind, count in enumerate(counts):
            terms += [(kind, component, 1 if count > 0 else -1)] * abs(count)
    return terms


def real_part_terms(quaternions: Array) -> list[list[Term]]:
    """The terms of `Re(q (x) x)` for each exact quaternion: it is the dot product with q's conjugate."""
    return [dot_terms(conjugate) for conjugate in (quaternions * icosians.SIGNS[0][:, None]).tolist()]


@cache
def table_terms() -> list[list[Term]]:
    """The terms of each table entry."""
    return real_part_terms(icosians.exact_roots()[icosians.axes()]) + [[]] * (TABLE_SIZE - icosians.AXES)


class Decoded(NamedTuple):
    """Blocks as a table kernel reads them."""

    axes: list[Array]  # of each term
    negative: Array  # whether s1 is negative
    opposed: list[Array]  # for each later term, whether its sign and s1 differ
    m: Array
    shift: Array  # e + 2 for a pair, and e + 3 for a triple


def looked_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, for a table of at most 256 bytes. It is several times faster than NumPy's own."""
    found = indices.astype(np.uint8, copy=False).tobytes().translate(table.tobytes().ljust(256))
    return np.frombuffer(found, table.dtype).reshape(indices.shape)


def decode(codes: Array, alphabet: Alphabet) -> Decoded:
    *indices, m, e = alphabet.fields(codes)
    axis, negated = icosians.axis_and_sign()
    negative, *later = (looked_up(negated, g) for g in indices)
    opposed = [negative ^ sign for sign in later]
    return Decoded([looked_up(axis, g) for g in indices], negative, opposed, m, e + alphabet.shifts[-1])


def _products(x: Array, unbiased: bool = False) -> Array:
    """`[..., 4]` blocks as `[..., 64, 4]`: the product with every axis."""
    coefficients = np.zeros((3, 4, TABLE_SIZE), np.int32)
    for entry, terms in enumerate(table_terms()):
        for kind, component, sign in terms:
            coefficients[kind, component, entry] += sign
    table = np.concatenate(scalings(x.astype(np.int32), unbiased), -1) @ coefficients.reshape(12, TABLE_SIZE)
    a, c = np.indices((TABLE_SIZE, 4))
    return np.asarray(table[..., a ^ c] * COMPONENT_SIGNS[c, a & 3].astype(np.int32))


def _signs(is_negative: Array) -> Array:
    return np.asarray(1 - 2 * is_negative.view(np.int8))


def icosian_map(
    x: Array, codes: Array, columns: Array, components: int, alphabet: Alphabet = PAIRS, unbiased: bool = False
) -> Array:
    """One row: `x [blocks, 4]` and `codes [outputs, fan_in]`, where code `[j, k]` reads block `columns[j, k]`."""
    products = np.ascontiguousarray(_products(x, unbiased).reshape(-1, 4)[:, :components])
    tables = np.broadcast_to(columns * TABLE_SIZE, codes.shape)
    sums = np.empty((len(codes), 1, components), np.int64)
    for outputs in row_slices(*codes.shape):
        axes, negative, opposed, m, shift = decode(codes[outputs], alphabet)
        first, *later = (products.take(tables[outputs] + axis, axis=0) for axis in axes)
        signed = [v * _signs(differs)[..., None] for v, differs in zip(later, opposed, strict=True)]
        shift = shift[..., None].astype(np.int32)
        terms = (alphabet.weighted([first, *signed]) + (int(unbiased) << (shift - 1))) >> shift
        sums[outputs] = (_signs(negative) * mantissa.factor(m.astype(np.int64)))[:, None] @ terms
    return sums.reshape(-1)


def _product(op: str, alphabet: Alphabet, input_limit: int, unbiased: bool) -> Product:
    return Product(
        op,
        partial(icosian_map, alphabet=alphabet, unbiased=unbiased),
        largest_sum=lambda fan_in: mantissa.LARGEST * TERM_LIMIT * fan_in,
        input_limit=input_limit,
        fraction_bits=2,  # the mantissa is taken as 4 + m, and not as 1 + m/4
        unbiased=unbiased,
    )


ICOSIAN_MAP = _product("icosian_map", PAIRS, INPUT_LIMIT, unbiased=False)
PAIR_MAP = _product("pair_map", PAIRS, INPUT_LIMIT, unbiased=True)
TRIPLE_MAP = _product("triple_map", TRIPLES, TRIPLE_INPUT_LIMIT, unbiased=True)
PRODUCTS = {product.op: product for product in (ICOSIAN_MAP, PAIR_MAP, TRIPLE_MAP)}
