"""The maps as ONNX. A served one is a table for each input block, a read of it for each term of a weight, and a sum.

Weights are stored packed. The nodes that unpack them read only constants, so a runtime folds them when it loads.
Terms are laid out as `[batch, rows, fan_in, parts, outputs]`, where the parts are the values of one output block.
"""

from functools import cache

import numpy as np

from icosa.backends.exporters.onnx_builder import UINT32, Value
from icosa.backends.exporters.onnx_writer import Writer
from icosa.geometry.icosian import alphabet, icosians
from icosa.ir.encodings import ENCODINGS, cayley, kernel, mantissa
from icosa.ir.graph import Node
from icosa.ir.types import Array

_INDICES = np.arange(alphabet.ZERO + 1)  # every icosian, and zero
_BIAS = 1 << kernel.TABLE_LIMIT.bit_length()  # it makes an entry positive, and no term's shift rounds it
_SCALINGS = 3  # of each input, from `kernel.scalings`


def _times_four(x: Value) -> Value:
    """By two adds, which need no cast to an unsigned type as a shift would."""
    doubled = x + x
    return doubled + doubled


class _Map:
    """One served map's weights and route, as tensors that broadcast against its terms."""

    def __init__(self, writer: Writer, node: Node, parts: int) -> None:
        builder, route = writer.builder, writer.value(node.route)
        self.writer, self.parts = writer, parts
        self.rows, self.blocks = node.shape[0], node.inputs[0].shape[1] // 4
        self.outputs, self.fan_in = node.weights.shape[0], node.route.shape[1]
        self.alphabet = ENCODINGS[node.weights.dtype].alphabet
        codes = writer.value(node.weights).transpose(1, 0).reshape(-1, 1, self.outputs)
        *self.indices, self.m, self.e = self.alphabet.fields(codes)
        self.choices: Value | None = None  # for a dynamic route, the stored weights that each input block meets
        self.columns: Value  # the input block that each term reads
        if node.attributes["route"] == "static":
            groups = node.route.shape[0]
            by_group = route.reshape(groups, -1, 1).transpose(1, 0, 2)
            self.columns = by_group.op("Expand", [self.outputs // groups]).reshape(self.fan_in, 1, self.outputs)
        else:
            self.choices = route.reshape(-1, self.rows, self.fan_in)
            self.columns = builder.constant(np.arange(self.fan_in).reshape(-1, 1, 1))

    def routed(self, field: Value) -> Value:
        """Given a value for every stored block, picks those of the blocks that the route meets."""
        return field if self.choices is None else field.take(self.choices)

    def read(self, tables: Value, entries: Array, g: Value) -> Value:
        """What each term reads of `tables [batch, rows, entries, blocks]`. Part p of icosian g is `entries[p, g]`."""
        starts = self.writer.builder.constant(entries * self.blocks).take(g.reshape(0, -1), 1).transpose(1, 0, 2)
        places = self.routed(starts) + self.columns
        index = places.reshape(-1, 1 if self.choices is None else self.rows, self.fan_in * self.parts * self.outputs)
        read = tables.reshape(0, 0, -1).op("GatherElements", self.writer.spread(index, (self.rows, 1)), axis=2)
        return read.reshape(0, 0, self.fan_in, self.parts, self.outputs)

    def times_mantissas(self, terms: Value) -> Value:
        scaled: Value = mantissa.times(terms, [self.routed(mask) for mask in mantissa.bit_masks(self.m)])
        return scaled

    def total(self, terms: Value) -> Value:
        return terms.sum(2).transpose(0, 1, 3, 2).reshape(0, 0, -1)


@cache
def _table_places() -> Array:
    """`[4, entries]`: where each entry's terms lie in the list of parts that `_icosian_tables` makes for a block.

    For each of the four components, the list has its scalings, their negatives, and a zero.
    """
    zero, per_component = 2 * _SCALINGS, 2 * _SCALINGS + 1
    places = np.full((4, kernel.TABLE_SIZE), zero)
    for entry, terms in enumerate(kernel.table_terms()):
        for term, (scaling, component, sign) in enumerate(terms):
            places[term, entry] = per_component * component + scaling + _SCALINGS * (sign < 0)
    return places


def _icosian_tables(x: Value, blocks: int, unbiased: bool) -> Value:
    """`[batch, rows, entries, blocks]`: each block's table, and then its negative."""
    builder, limit = x.builder, kernel.INPUT_LIMIT
    # The parts of every possible input are folded into one constant, where a negative index counts from the end.
    possible = builder.concat([builder.range(0, limit + 1), builder.range(-limit, 0)], 0).reshape(-1, 1)
    scalings = kernel.scalings(possible, unbiased)
    parts = builder.concat([*scalings, *(-part for part in scalings), possible & 0], 1).take(x)
    terms = parts.reshape(0, 0, blocks, -1).transpose(0, 1, 3, 2).take(builder.constant(_table_places()), 2)
    table = terms.sum(2)
    return builder.concat([table, -table], 2)


def icosian_map(writer: Writer, node: Node) -> Value:
    """The kernel takes s1 after the shift. Here the tables hold it, and `kernel.roundings` makes up for that."""
    builder, components = writer.builder, node.attributes["components"]
    map_ = _Map(writer, node, components)
    axes, is_negative = icosians.axis_and_sign()
    component = np.arange(components)[:, None]
    is_negated = is_negative ^ (kernel.COMPONENT_SIGNS[component, axes & 3] < 0)
    entries = (axes ^ component) + kernel.TABLE_SIZE * is_negated

    unbiased = kernel.PRODUCTS[node.op].unbiased
    signed_tables = _icosian_tables(writer.batched(node.inputs[0]), map_.blocks, unbiased)
    tables = (signed_tables + _BIAS).assume(non_negative=True).to(UINT32)
    last_shift, scaled = map_.alphabet.shifts[-1], [tables]  # the tables times each power of two
    for _ in range(last_shift):
        scaled.append(scaled[-1] + scaled[-1])
    terms = zip(map_.alphabet.shifts, map_.indices, strict=True)
    first, *later = (map_.read(scaled[last_shift - shift], entries, g) for shift, g in terms)
    product = sum(later, first)
    product_bias = builder.value(map_.alphabet.weighted([_BIAS] * map_.alphabet.terms))

    shifts = np.arange(alphabet.MAX_SHIFT + 1) + last_shift
    shift = builder.constant(shifts).take(map_.e)
    first_of_sign = builder.constant(is_negative * len(shifts)).take(map_.indices[0])
    rounding = builder.constant(kernel.roundings(map_.alphabet, unbiased).ravel()).take(first_of_sign + map_.e)
    biased = (product + map_.routed(rounding.to(UINT32))) >> map_.routed(shift.to(UINT32))
    return map_.total(map_.times_mantissas(biased - map_.routed((product_bias >> shift).signed())))


def cayley_map(writer: Writer, node: Node) -> Value:
    """A block's table holds its exact product with every icosian."""
    builder, parts = writer.builder, cayley.PRODUCT.parts * node.attributes["components"]
    map_ = _Map(writer, node, parts)
    products, coordinates = cayley.tables()
    fields = writer.batched(node.inputs[0]).reshape(0, 0, -1, 4) & builder.constant(cayley.FIELD_MASKS)
    h1, h2, n, f = (fields.take(builder.value(field), 3) for field in range(4))  # as `cayley.py` names them
    by_input = builder.constant(products[_INDICES].T)
    points = builder.constant(coordinates.reshape(len(coordinates), -1)[:, :parts])
    first, second = (points.take(by_input.take(h)).reshape(0, 0, 0, -1).transpose(0, 1, 3, 2) for h in (h1, h2))
    tables = mantissa.times(_times_four(first) + second, mantissa.bit_masks(n.reshape(0, 0, 1, -1)))

    entries = np.arange(len(_INDICES) * parts).reshape(-1, parts).T
    first, second = (map_.read(tables, entries, g) for g in map_.indices)
    terms = map_.times_mantissas(_times_four(first) + second)
    shifts = map_.routed(map_.e) + f.take(map_.columns, 2)
    return map_.total((terms << cayley.headroom(map_.fan_in)) >> shifts)


def quaternion_map(writer: Writer, node: Node, weights: Array | None = None) -> Value:
    """The float map, as a MatMul of the blocks that its route picks. `weights` take the place of its own."""
    builder, x = writer.builder, writer.batched(node.inputs[0])
    (rows, width), components = node.shape, node.attributes["components"]
    blocks = node.weights.array if weights is None else weights
    matrices = icosians.left_matrix(blocks.astype(np.float32))[:, :, :components]  # [outputs, blocks, components, 4]
    if node.attributes["route"] == "dynamic":
        by_choice = builder.constant(matrices.transpose(1, 3, 0, 2).reshape(-1, 4, width))
        chosen = by_choice.take(writer.batched(node.route)).reshape(0, rows, -1, width)
        return builder.apply("MatMul", x.reshape(0, rows, 1, -1), chosen).reshape(0, rows, width)
    groups, fan_in = node.route.shape
    by_group = matrices.reshape(groups, -1, fan_in, components, 4).transpose(0, 2, 4, 1, 3)
    seen = x.reshape(0, rows, -1, 4).take(writer.value(node.route), 2).reshape(0, rows, groups, -1)
    y = builder.apply("MatMul", seen.transpose(0, 2, 1, 3), builder.constant(by_group.reshape(groups, 4 * fan_in, -1)))
    return y.transpose(0, 2, 1, 3).reshape(0, rows, width)


FORMS = {**dict.fromkeys(kernel.PRODUCTS, icosian_map), "cayley_map": cayley_map}  # of the served ops
