"""Snaps a map's input blocks to the alphabet, in integers, for the exact-set product.

g1 is the icosian with the largest dot product. g2 then gives the direction nearest the block's, and the scale is the
block's projection on that direction, rounded to two mantissa bits.
"""

from functools import cache

import numpy as np

from icosa.geometry.icosian import alphabet, icosians
from icosa.geometry.icosian.alphabet import MAX_SHIFT, ZERO
from icosa.ir import build
from icosa.ir.encodings import cayley, kernel
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import Array
from icosa.lowering.scaled import WIDTH, Scaled, offset, rounded_shift

_BITS = 14  # the precision of the inverse norms


@cache
def _dot_terms() -> Array:
    """For each icosian and zero, four places among (x/2, x phi/2, x/(2 phi)), their negatives and a zero."""
    places = np.full((ZERO + 1, 4), 24)
    for row, root in zip(places, icosians.exact_roots().tolist(), strict=False):
        terms = [4 * kind + component + 12 * (sign < 0) for kind, component, sign in kernel.dot_terms(root)]
        row[: len(terms)] = terms
    return places


def _dots(x: Node) -> Node:
    """`[blocks, 4]` as `[blocks, 121]`: the dot product with every icosian, and with zero."""
    inverse = make("product", x, round(2**20 / icosians.PHI), shift=20) >> 1
    parts = build.concat([x >> 1, (x >> 1) + inverse, inverse], 1)
    signed = build.concat([parts, -parts, constant(np.zeros((x.shape[0], 1), np.int64))], 1)
    return build.reshape(build.reduce_sum(build.take(signed, _dot_terms(), 1), [2]), -1, ZERO + 1)


def snapped_blocks(x: Scaled) -> tuple[Node, Node]:
    """The fields of each block of `x [rows, channels]`, and each row's exponent."""
    x, rows = x.normalised([1]), x.m.shape[0]
    dots = _dots(build.reshape(x.m >> 4, -1, 4))
    g1 = make("top_k", build.sliced(dots, 1, 0, ZERO), k=1)
    # For each h, the pair g1 + (g1 h)/4, whose norm depends on h alone.
    seconds = build.take(constant(cayley.tables()[0][:ZERO, : ZERO + 1], "cayley"), build.reshape(g1, -1))
    norms = np.linalg.norm(alphabet.pair(np.array(1), np.arange(ZERO + 1)), axis=-1)
    inverse_norms = constant(np.rint(2 ** (_BITS - 1) / norms).astype(np.int64), "inverse_norms")
    pairs = make("take_along", dots, g1, axis=1) + (make("take_along", dots, seconds, axis=1) >> 2)
    along = make("product", pairs, inverse_norms, shift=_BITS)
    h = make("top_k", along, k=1)
    scale = build.maximum(
        make("product", make("take_along", along, h, axis=1), build.take(inverse_norms, h), shift=_BITS), 0
    )

    shift = make("headroom", scale)
    rounded = rounded_shift(scale << shift, WIDTH - 3)  # from 4 to 8
    octave = build.reshape((rounded >> 3) - shift, rows, -1)
    top = build.reduce_max(octave, [1])
    below = build.reshape(top - octave, -1, 1)
    lost = build.maximum(below > MAX_SHIFT, scale < 1)
    indices = (build.select(lost, ZERO, g) for g in (g1, make("take_along", seconds, h, axis=1)))
    fields = build.concat([*indices, rounded & 3, build.clamp(below, 0, MAX_SHIFT)], 1)
    # The input lost 4 bits, each inverse norm one more, and the scale was moved up to bit 29.
    return build.reshape(fields, rows, -1), offset(x.e + top, 4 + 2 + WIDTH - 1)
