"""A quaternion map as table reads.

before:  %y = quaternion_map %x, @w, @route
after:   %y = icosian_map %rows, @codes, @route     with each row of %x brought to the kernel's input range
or:      %y = cayley_map %fields, @codes, @route    with each block of %x snapped to the alphabet

A map at full precision has twice the outputs, which are added in pairs. One with a wide input is read twice.
"""

import numpy as np

from icosa.geometry.icosian.icosians import PHI, conjugate
from icosa.geometry.icosian.snap import GAIN_BITS
from icosa.ir import build
from icosa.ir.encodings import cayley
from icosa.ir.encodings.encoding import Product
from icosa.ir.graph import Node, constant, make
from icosa.ir.ops.contraction import MOST_TERMS
from icosa.lowering import arithmetic, map_inputs
from icosa.lowering.activations import snapped_blocks
from icosa.lowering.scaled import SMALLEST, WIDTH, Scaled, offset, shifted_down
from icosa.quantise.weights import Encoded

_MOST_SHARED_SHIFT = 12  # outputs whose sizes differ by more octaves than this keep their own exponents


def _table_product(product: Product, node: Node, x: Scaled, codes: Node, route: Node) -> tuple[Node, Node]:
    """Gives the sums and their exponents. Each row is shifted as far up as the product's input limit allows.

    `x` is `[rows, channels]`, or `[rows, groups, channels]` if each group is scaled by itself. So are the sums.
    """
    limit, last_axis = product.input_limit, [len(x.m.shape) - 1]
    assert limit
    spare_bits = WIDTH - limit.bit_length()
    x = x.aligned(last_axis)
    peak = build.reduce_max(abs(x.m), last_axis)
    shift = make("headroom", peak)
    too_large = (peak << shift) > (limit << spare_bits)
    halves = (x.m << shift) >> (too_large + (spare_bits - 1))
    rows = build.clamp((halves + 1) >> 1, -limit, limit)
    sums = make(product.op, build.reshape(rows, node.shape[0], -1), codes, route, **node.attributes)
    e = offset(x.e - shift + too_large, spare_bits - product.fraction_bits)
    return build.reshape(sums, *x.m.shape[:-1], -1), build.select(peak, e, SMALLEST)


def _exact_set_product(product: Product, node: Node, x: Scaled, codes: Node, route: Node) -> tuple[Node, Node]:
    """Gives the sums and their exponents. The op's outputs are pairs (a, b), which stand for `a + b phi`."""
    fields, e = snapped_blocks(x)
    pairs = build.reshape(make(product.op, fields, codes, route, **node.attributes), *node.shape, 2)
    a, b = (build.take(pairs, np.array(part), 2) for part in range(2))
    sums = a + b + make("product", b, round((PHI - 1) * 2**20), shift=20)
    return sums, offset(e, -cayley.SCALE_BITS - cayley.headroom(route.shape[1]))


ACTIVATIONS = {"integer": _table_product, "icosian": _exact_set_product}


def _halved_sum(a: Scaled, b: Scaled) -> Scaled:
    """The sum of two results of one kernel, whose rows each have one exponent."""
    e = build.maximum(a.e, b.e)
    m = (shifted_down(a.m, e - a.e) >> 1) + (shifted_down(b.m, e - b.e) >> 1)
    return Scaled.of_integers(m, offset(e, 1), a.slack + 1, rough=True)


def _sums(node: Node, x: Scaled, route: Node, weights: Encoded, activations: str) -> Scaled:
    """The kernel's result for every row of the snapped weights, at the scale of the largest of those rows."""
    name, reading, encoding = node.weights.name, weights.reading, weights.level.encoding
    codes, top = constant(weights.snapped.codes, name, encoding.dtype), int(weights.snapped.exponents.max())
    x = map_inputs.in_basis(x, reading.basis, name)
    if reading.by_group:
        is_used = (weights.by_part(codes.array) != encoding.zero_block).any((1, 2))
        x, own_route = map_inputs.groups_apart(x, weights.route, is_used)
        route = constant(own_route, route.name)

    kernel = encoding.products["rounded" if reading.rounded else activations]

    def product(rows: Scaled) -> Scaled:
        sums, e = ACTIVATIONS[activations](kernel, node, rows, codes, route)
        return Scaled.of_integers(sums, offset(e, top), 4 + route.shape[1].bit_length() // 2, rough=True)

    if not reading.wide:
        return product(x)
    return _halved_sum(*map(product, map_inputs.bands(x.aligned([len(x.m.shape) - 1]))))


def _with_gains(y: Scaled, gains: Node) -> Scaled:
    if not gains.array.any():
        return y
    half = y.m >> 1
    return Scaled(half + make("product", half, gains, shift=GAIN_BITS), offset(y.e, 1), y.slack + 1, rough=True)


def _parts_added(y: Scaled, shifts: Node) -> Scaled:
    """Adds the two parts of `[rows, groups, parts, outputs, components]`, after shifting each down."""
    first, second = (build.sliced(y.m >> (shifts + 1), 2, part, part + 1) for part in range(2))
    return Scaled.of_integers(first + second, offset(y.e, 1), y.slack + 1, rough=True)


def lower_map(node: Node, x: Scaled, route: Node, weights: Encoded, activations: str) -> Scaled:
    name, snapped, rows = node.weights.name, weights.snapped, node.shape[0]
    gains, exponents = (weights.by_part(per_output[:, None]) for per_output in (snapped.gains, snapped.exponents))
    y = _sums(node, x, route, weights, activations)
    m = build.reshape(y.m, rows, *exponents.shape[:3], -1)
    y = Scaled(m, build.reshape(y.e, rows, -1, 1, 1, 1), y.slack, rough=True)
    y = _with_gains(y, constant(gains, f"{name}.gain"))

    largest = exponents.max(1, keepdims=True)  # of each output's parts
    if weights.level.parts > 1:
        y = _parts_added(y, constant((largest - exponents).clip(0, WIDTH), f"{name}.part_shift"))
    shifts = constant(largest.max() - largest, f"{name}.shift")
    if shifts.bounds[1] > _MOST_SHARED_SHIFT or weights.reading.by_group:
        return Scaled(y.m, y.e - shifts, y.slack, rough=True).moved(lambda part: build.reshape(part, *node.shape))
    slack = y.slack + int(np.median(shifts.array)) // 2
    return Scaled(build.reshape(y.m >> shifts, *node.shape), build.reshape(y.e, rows, 1), slack, rough=True)


def lower_exact_map(node: Node, x: Scaled) -> Scaled:
    """A small real map with a static route, as products at full width and their sums.

    One that reads most of its input becomes a contraction, so that the rules still see a dense sum in what is served.
    """
    rows, (groups, fan_in), name = node.shape[0], node.route.shape, node.weights.name
    positions = (4 * node.route.array[..., None] + np.arange(4)).reshape(groups, -1)
    weights = conjugate(node.weights.array).reshape(groups, -1, 4 * fan_in)
    read, whole = node.attributes["fan_in"]
    if 2 * read > whole and 4 * fan_in <= MOST_TERMS:
        by_group = x.moved(lambda part: build.transpose(build.take(part, positions, 1), 1, 0, 2))
        sums = arithmetic.matrix_product(by_group, Scaled.constant(weights.mT, name))
        sums = sums.moved(lambda part: build.transpose(part, 1, 0, 2))
    else:
        by_weight = x.moved(lambda part: build.take(part, np.broadcast_to(positions[:, None], weights.shape), 1))
        sums = arithmetic.total(arithmetic.times_constant(by_weight, weights, name=name), [3])
    return sums.moved(lambda part: build.reshape(part, rows, -1))
