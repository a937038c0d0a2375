"""A map's sums, with two 16-bit components to a 32-bit word, as `65536 upper + lower`.

Shifting a word shifts both of its halves, once the bits that would cross between them are cleared.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from icosa.backends.codegen.code import Code, Value
from icosa.backends.kernels.maps import BIAS, with_mantissas
from icosa.ir.encodings.kernel import RUN

_BOTH = 0x10001  # a one in each half
ENTRY_BIAS = (7 << 9) * _BOTH  # keeps the halves of a table entry positive, and survives the longest shift whole
PRODUCT_BIAS = 5 * ENTRY_BIAS  # of 4 V1 + V2


class BlockTerms(NamedTuple):
    """What one block adds to its output before the mantissa, and the mantissa's two bits."""

    pairs: list[Value]
    high: Value
    low: Value


def shifted_terms(products: Iterable[Value], shift: Value, negative: Value) -> list[Value]:
    """Each product has `PRODUCT_BIAS`, and its term has none. `negative` is a mask of all ones or all zeros."""
    kept = shift.code.constant(1 << 16) - (shift.code.constant(_BOTH) << shift)
    zero = (negative ^ PRODUCT_BIAS) & kept
    return [(((product ^ negative) & kept) - zero) >> shift for product in products]


def sum_blocks(code: Code, blocks: Iterator[BlockTerms], count: int, pairs: int) -> list[Value]:
    """The sum of `count` blocks, with a word for each component."""
    runs = -(-count // RUN)
    both, upper = ([code.constant(start)] * pairs for start in (-7 * BIAS * runs, 0))
    for _ in range(runs):
        sums = [[code.constant(BIAS)] * 3] * pairs
        for terms, high, low in islice(blocks, RUN):
            sums = [
                [a + term, high.choose(b + term, b), low.choose(c + term, c)]
                for (a, b, c), term in zip(sums, terms, strict=True)
            ]
        both = [total + with_mantissas(*three) for total, three in zip(both, sums, strict=True)]
        upper = [total + with_mantissas(*(x >> 16 for x in three)) for total, three in zip(upper, sums, strict=True)]
    return [half for whole, top in zip(both, upper, strict=True) for half in (whole - (top << 16), top)]
