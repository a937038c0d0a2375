"""A quaternion map as table reads.

before:  %y = quaternion_map %x, @w, @route
after:   %y = icosian_map %rows, @codes, @route     with each row of %x brought to the kernel's input range
or:      %y = cayley_map %fields, @codes, @route    with each block of %x snapped to the alphabet
"""

import numpy as np

from icosa.geometry.icosian.icosians import PHI
from icosa.geometry.icosian.snap import GAIN_BITS, SnappedMap
from icosa.ir import build
from icosa.ir.encodings import cayley, kernel
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import ICOSIAN
from icosa.lowering.activations import snapped_blocks
from icosa.lowering.scaled import SMALLEST, WIDTH, Scaled, offset

_INPUT_BITS = kernel.INPUT_LIMIT.bit_length()


def _table_product(node: Node, x: Scaled, codes: Node, route: Node) -> tuple[Node, Node]:
    x = x.aligned([1])
    peak = build.reduce_max(abs(x.m), [1])
    shift = make("headroom", peak)
    extra = (peak << shift) > kernel.INPUT_LIMIT << WIDTH - _INPUT_BITS
    halves = (x.m << shift) >> extra + (WIDTH - _INPUT_BITS - 1)
    rows = build.clamp(halves + 1 >> 1, -kernel.INPUT_LIMIT, kernel.INPUT_LIMIT)
    sums = make("icosian_map", rows, codes, route, **node.attributes)
    e = offset(x.e - shift + extra, WIDTH - _INPUT_BITS - kernel.GAIN_BITS)
    return sums, build.select(peak, e, SMALLEST)


def _exact_set_product(node: Node, x: Scaled, codes: Node, route: Node) -> tuple[Node, Node]:
    fields, e = snapped_blocks(x)
    pairs = build.reshape(make("cayley_map", fields, codes, route, **node.attributes), *node.shape, 2)
    a, b = (build.take(pairs, np.array(part), 2) for part in range(2))
    sums = a + b + make("product", b, round((PHI - 1) * 2**20), shift=20)
    return sums, offset(e, -cayley.SCALE_BITS - cayley.headroom(route.shape[1]))


ACTIVATIONS = {"integer": _table_product, "icosian": _exact_set_product}


def lower_map(node: Node, x: Scaled, route: Node, snapped: SnappedMap, activations: str) -> Scaled:
    name, top = node.inputs[1].name, int(snapped.exponents.max())
    sums, e = ACTIVATIONS[activations](node, x, constant(snapped.codes, name, ICOSIAN), route)
    y = Scaled.of_integers(sums, offset(e, top), 4 + route.shape[1].bit_length() // 2, rough=True)
    blocks = build.reshape(y.m, y.m.shape[0], len(snapped.codes), -1)
    if snapped.gains.any():
        half = blocks >> 1
        blocks = half + make("product", half, constant(snapped.gains[:, None], f"{name}.gain"), shift=GAIN_BITS)
        y = Scaled(build.reshape(blocks, *node.shape), offset(y.e, 1), y.slack + 1, rough=True)

    shifts = constant(top - snapped.exponents[:, None], f"{name}.shift")
    if shifts.bounds[1] > 12:  # outputs of very different sizes keep their own exponents
        e = build.reshape(y.e, -1, 1, 1) - shifts
        return Scaled(blocks, e, y.slack, rough=True).moved(lambda part: build.reshape(part, *node.shape))
    slack = y.slack + int(np.median(shifts.array)) // 2
    return Scaled(build.reshape(blocks >> shifts, *node.shape), y.e, slack, rough=True)
