"""A map's sums, with two 16-bit components to a 32-bit word, as `65536 upper + lower`.

Shifting a word shifts both of its halves, once the bits that would cross between them are cleared.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from icosa.backends.codegen.code import Code, Value
from icosa.backends.kernels.maps import BIAS, divided_up
from icosa.geometry.icosian.alphabet import Alphabet
from icosa.ir.encodings import mantissa
from icosa.ir.encodings.kernel import RUN

_BOTH = 0x10001  # a one in each half
PRODUCT_BIAS = BIAS * _BOTH  # keeps the halves of a block's product positive, and survives the longest shift whole


def entry_bias(alphabet: Alphabet) -> int:
    """What each table entry must carry, modulo 2^32, so that a block's weighted sum of them carries `PRODUCT_BIAS`."""
    weight: int = alphabet.weighted([1] * alphabet.terms)
    return PRODUCT_BIAS * pow(weight, -1, 1 << 32) % (1 << 32)


class BlockTerms(NamedTuple):
    """What one block adds to its output before the mantissa, and the mantissa's two bits."""

    pairs: list[Value]
    high: Value
    low: Value


def shifted_terms(products: Iterable[Value], shift: Value, negative: Value, unbiased: bool) -> list[Value]:
    """Shifts each product right, gives it its sign, and removes `PRODUCT_BIAS`. `negative` is all ones or all zeros."""
    divisors = shift.code.constant(_BOTH) << shift
    kept = shift.code.constant(1 << 16) - divisors
    if unbiased:
        products = (product + (divisors >> 1) for product in products)
    zero = (negative ^ PRODUCT_BIAS) & kept
    return [(((product ^ negative) & kept) - zero) >> shift for product in products]


def sum_blocks(code: Code, blocks: Iterator[BlockTerms], count: int, pairs: int) -> list[Value]:
    """The sum of `count` blocks, with a word for each component."""
    runs = divided_up(count, RUN)
    # `both` sums whole words, modulo 2^32, and `upper` only their upper halves. The lower halves follow from those.
    both, upper = ([code.constant(start)] * pairs for start in (-mantissa.LARGEST * BIAS * runs, 0))
    for _ in range(runs):
        sums = [[code.constant(BIAS)] * 3] * pairs
        for terms, high, low in islice(blocks, RUN):
            sums = [
                [every + term, high.choose(if_high + term, if_high), low.choose(if_low + term, if_low)]
                for (every, if_high, if_low), term in zip(sums, terms, strict=True)
            ]
        both = [total + mantissa.combined(*three) for total, three in zip(both, sums, strict=True)]
        upper = [total + mantissa.combined(*(x >> 16 for x in three)) for total, three in zip(upper, sums, strict=True)]
    return [half for whole, top in zip(both, upper, strict=True) for half in (whole - (top << 16), top)]
