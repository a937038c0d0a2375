"""A quaternion map as an icosian map.

before:  %y = quaternion_map %x, @w, @route
after:   each row of %x is brought to the kernel's input range, then  %y = icosian_map %rows, @codes, @route
"""

import numpy as np

from icosa.geometry.snap import SnappedMap
from icosa.ir import build, kernel
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import ICOSIAN
from icosa.lowering.scaled import WIDTH, Scaled, offset

_INPUT_BITS = kernel.INPUT_LIMIT.bit_length()


def lower_map(node: Node, x: Scaled, route: Node, snapped: SnappedMap) -> Scaled:
    x = x.aligned([1])
    peak = build.reduce_max(abs(x.m), [1])
    shift = make("headroom", peak)
    extra = (peak << shift) > kernel.INPUT_LIMIT << WIDTH - _INPUT_BITS
    halves = (x.m << shift) >> extra + (WIDTH - _INPUT_BITS - 1)
    rows = build.clamp(halves + 1 >> 1, -kernel.INPUT_LIMIT, kernel.INPUT_LIMIT)

    name, top = node.inputs[1].name, int(snapped.exponents.max())
    sums = make("icosian_map", rows, constant(snapped.codes, name, ICOSIAN), route, **node.attributes)
    e = offset(x.e - shift + extra, WIDTH - _INPUT_BITS - kernel.GAIN_BITS + top)
    y = Scaled.of_integers(sums, e, 4 + route.shape[1].bit_length() // 2)

    shifts = top - snapped.exponents[:, None]
    blocks = build.reshape(y.m, y.m.shape[0], len(shifts), -1)
    if shifts.max() > 12:  # outputs of very different sizes keep their own exponents
        e = build.reshape(y.e, -1, 1, 1) - constant(shifts, f"{name}.shift")
        return Scaled(blocks, e, y.slack).moved(lambda part: build.reshape(part, *node.shape))
    m = build.reshape(blocks >> constant(shifts, f"{name}.shift"), *node.shape)
    return Scaled(m, y.e, y.slack + int(np.median(shifts)) // 2)
