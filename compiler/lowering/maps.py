"""A quaternion map as table reads.

before:  %y = quaternion_map %x, @w, @route
after:   %y = icosian_map %rows, @codes, @route     with each row of %x brought to the kernel's input range
or:      %y = cayley_map %fields, @codes, @route    with each block of %x snapped to the alphabet
"""

import numpy as np

from icosa.geometry.icosian.icosians import PHI
from icosa.geometry.icosian.snap import GAIN_BITS, SnappedMap
from icosa.ir import build
from icosa.ir.encodings import cayley, encoding_of
from icosa.ir.encodings.encoding import Product
from icosa.ir.graph import Node, constant, make
from icosa.lowering.activations import snapped_blocks
from icosa.lowering.scaled import SMALLEST, WIDTH, Scaled, offset

_MOST_SHARED_SHIFT = 12  # outputs whose sizes differ by more octaves than this keep their own exponents


def _table_product(product: Product, node: Node, x: Scaled, codes: Node, route: Node) -> tuple[Node, Node]:
    """Gives the sums and their exponents. Each row is shifted as far up as the product's input limit allows."""
    limit = product.input_limit
    assert limit
    spare_bits = WIDTH - limit.bit_length()
    x = x.aligned([1])
    peak = build.reduce_max(abs(x.m), [1])
    shift = make("headroom", peak)
    too_large = (peak << shift) > (limit << spare_bits)
    halves = (x.m << shift) >> (too_large + (spare_bits - 1))
    rows = build.clamp((halves + 1) >> 1, -limit, limit)
    sums = make(product.op, rows, codes, route, **node.attributes)
    e = offset(x.e - shift + too_large, spare_bits - product.fraction_bits)
    return sums, build.select(peak, e, SMALLEST)


def _exact_set_product(product: Product, node: Node, x: Scaled, codes: Node, route: Node) -> tuple[Node, Node]:
    """Gives the sums and their exponents. The op's outputs are pairs (a, b), which stand for `a + b phi`."""
    fields, e = snapped_blocks(x)
    pairs = build.reshape(make(product.op, fields, codes, route, **node.attributes), *node.shape, 2)
    a, b = (build.take(pairs, np.array(part), 2) for part in range(2))
    sums = a + b + make("product", b, round((PHI - 1) * 2**20), shift=20)
    return sums, offset(e, -cayley.SCALE_BITS - cayley.headroom(route.shape[1]))


ACTIVATIONS = {"integer": _table_product, "icosian": _exact_set_product}


def lower_map(node: Node, x: Scaled, route: Node, snapped: SnappedMap, activations: str) -> Scaled:
    name, top = node.weights.name, int(snapped.exponents.max())
    encoding = encoding_of(snapped)
    codes = constant(snapped.codes, name, encoding.dtype)
    sums, e = ACTIVATIONS[activations](encoding.products[activations], node, x, codes, route)
    y = Scaled.of_integers(sums, offset(e, top), 4 + route.shape[1].bit_length() // 2, rough=True)
    blocks = build.reshape(y.m, y.m.shape[0], len(snapped.codes), -1)
    if snapped.gains.any():
        half = blocks >> 1
        blocks = half + make("product", half, constant(snapped.gains[:, None], f"{name}.gain"), shift=GAIN_BITS)
        y = Scaled(build.reshape(blocks, *node.shape), offset(y.e, 1), y.slack + 1, rough=True)

    shifts = constant(top - snapped.exponents[:, None], f"{name}.shift")
    if shifts.bounds[1] > _MOST_SHARED_SHIFT:
        e = build.reshape(y.e, -1, 1, 1) - shifts
        return Scaled(blocks, e, y.slack, rough=True).moved(lambda part: build.reshape(part, *node.shape))
    slack = y.slack + int(np.median(shifts.array)) // 2
    return Scaled(build.reshape(blocks >> shifts, *node.shape), y.e, slack, rough=True)
