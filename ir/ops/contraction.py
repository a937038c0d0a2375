"""Matrix products of two run-time tensors: `[g, m, k]` with `[g, k, n]` gives `[g, m, n]`.

    contract_max ea, eb            the largest of ea + eb over k
    contract a, b, ea, eb, top     the sum over k of product(b, a, shift) >> (top - ea - eb), divided by 2^drop

Together they multiply floats whose exponents are `ea` and `eb`: each term is brought to the exponent `top`. A term's
shift is kept from 0 to 31. The sum is exact, and its quotient is rounded with halves up.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from icosa.ir.ops.declaration import OTHER, Ranges, Types, common_dtype, declare, magnitude, require
from icosa.ir.ops.elementwise import product_bounds, rounded_product
from icosa.ir.types import I32, LIMIT, Array, Attributes, Bounds, Type

MOST_TERMS = 1 << 12
_MOST_DROPPED = 16  # bits, so that those of every term can be summed in one word


def _matmul_type(types: Types, _: Attributes) -> Type:
    a, b = (t.shape for t in types)
    require(len(a) == len(b) == 3 and a[0] == b[0] and a[2] == b[1], "it needs [g,m,k] and [g,k,n]")
    return Type(common_dtype(types), (a[0], a[1], b[2]))


def _integer_type(types: Types, a: Attributes) -> Type:
    result = _matmul_type(types[:2], a)
    require(result.dtype == I32, "it takes integers")
    require(1 <= types[0].shape[2] <= MOST_TERMS, f"it takes 1 to {MOST_TERMS} terms")
    return result


def _contract_type(types: Types, a: Attributes) -> Type:
    result = _integer_type(types, a)
    require(tuple(types[2:]) == (*types[:2], result), "its exponents must match its operands and its result")
    return result


def _terms(left: Array, right: Array) -> Iterator[tuple[Array, Array]]:
    """For each k, a column of `left` and a row of `right`, which broadcast to the result's shape."""
    for k in range(left.shape[-1]):
        yield left[..., k, None], right[..., None, k, :]


def _contract_max(left: Array, right: Array) -> Array:
    return reduce(np.maximum, (column + row for column, row in _terms(left, right)))


def _contract(a: Array, b: Array, ea: Array, eb: Array, top: Array, shift: int, drop: int) -> Array:
    total = 1 << drop >> 1
    for (multiplier, multiplicand), (column, row) in zip(_terms(a, b), _terms(ea, eb), strict=True):
        total = total + (rounded_product(multiplicand, multiplier, shift) >> (top - column - row).clip(0, 31))
    return np.asarray(total >> drop)


def _contract_max_bounds(ranges: Ranges, *_: object) -> Bounds:
    left, right = ranges
    return left[0] + right[0], left[1] + right[1]


def _contract_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    multiplier, multiplicand, *exponents = ranges
    count, drop = types[0].shape[2], a["drop"]
    require(sum(map(magnitude, exponents)) <= LIMIT, "its exponents may overflow")
    require(1 <= drop <= _MOST_DROPPED and count <= 1 << drop, "it drops too few bits for its terms, or too many")
    low, high = product_bounds(multiplicand, multiplier, a["shift"])
    half = 1 << drop >> 1
    return (count * min(low, 0) + half) >> drop, (count * max(high, 0) + half) >> drop


declare("matmul", 2, {}, OTHER, _matmul_type, np.matmul)
declare("contract_max", 2, {}, OTHER, _integer_type, _contract_max, _contract_max_bounds)
declare("contract", 5, {"shift": int, "drop": int}, OTHER, _contract_type, _contract, _contract_bounds)
