"""The maps as ONNX: a table for each input block, two reads of it for each weight block, and a sum.

Weights are stored packed. The nodes that unpack them read only constants, so a runtime folds them when it loads.
Terms are laid out as `[batch, rows, fan_in, parts, outputs]`, where the parts are the values of one output block.
"""

from functools import cache
from typing import Any, cast

import numpy as np

from icosa.backends.exporters.onnx_builder import INT32, UINT32, Builder, Value
from icosa.geometry.icosian import alphabet
from icosa.geometry.icosian.alphabet import Blocks
from icosa.ir.encodings import cayley, kernel, mantissa
from icosa.ir.graph import Node
from icosa.ir.types import Array

_WORD_BITS = alphabet.EXPONENT_AT
_PER_WORD = 30 // alphabet.EXPONENT_BITS  # exponents in an int32
_INDICES = np.arange(alphabet.ZERO + 1)
_BIAS = 1 << kernel.TABLE_LIMIT.bit_length()  # it makes an entry positive, and no term's shift rounds it


def _stored_blocks(builder: Builder, codes: Array) -> tuple[Value, ...]:
    """The fields of `codes`, from a 16-bit word for each block, and exponents packed ten to a word."""
    words = builder.literal(codes.astype(np.uint16)).to(UINT32)
    places = alphabet.EXPONENT_BITS * np.arange(_PER_WORD)
    exponents = np.pad(Blocks.of(codes).e.ravel(), (0, -codes.size % _PER_WORD)).reshape(-1, _PER_WORD)
    packed = builder.constant((exponents << places).sum(1, keepdims=True))
    e = (packed >> builder.constant(places) & alphabet.MAX_SHIFT).reshape(-1).op("Slice", [0], [codes.size])
    unpacked: Any = words + (e.reshape(*codes.shape) << _WORD_BITS)
    return cast(tuple[Value, ...], Blocks.of(unpacked))


class _Map:
    """One map's weights and route, as tensors that broadcast against its terms."""

    def __init__(self, builder: Builder, node: Node, route: Value, parts: int) -> None:
        x, weights, routes = node.inputs
        self.builder, self.parts, self.rows, self.blocks = builder, parts, x.shape[0], x.shape[1] // 4
        self.outputs, self.fan_in = weights.shape[0], routes.shape[1]
        self.g1, self.g2, self.m, self.e = _stored_blocks(builder, weights.array.T[:, None])
        if node.attributes["route"] == "static":
            groups = routes.shape[0]
            shared = route.reshape(groups, -1, 1).transpose(1, 0, 2).op("Expand", [self.outputs // groups])
            self.choices, self.columns = None, shared.reshape(self.fan_in, 1, self.outputs)
        else:
            self.choices = route.reshape(-1, self.rows, self.fan_in)
            self.columns = builder.constant(np.arange(self.fan_in).reshape(-1, 1, 1))

    def routed(self, field: Value) -> Value:
        """Of something known for every stored block, that of the blocks which the route meets."""
        return field if self.choices is None else field.take(self.choices)

    def read(self, tables: Value, entries: Array, g: Value) -> Value:
        """What each term reads of `tables [batch, rows, entries, blocks]`. Part p of icosian g is `entries[p, g]`."""
        starts = self.builder.constant(entries * self.blocks).take(g.reshape(0, -1), 1).transpose(1, 0, 2)
        places = self.routed(starts) + self.columns
        index = places.reshape(-1, 1 if self.choices is None else self.rows, self.fan_in * self.parts * self.outputs)
        read = tables.reshape(0, 0, -1).op("GatherElements", self.builder.spread(index, (self.rows, 1)), axis=2)
        return read.reshape(0, 0, self.fan_in, self.parts, self.outputs)

    def mantissa_masks(self) -> list[Value]:
        return list(map(self.routed, mantissa.bit_masks(self.m)))

    def total(self, terms: Value) -> Value:
        return terms.sum(2).transpose(0, 1, 3, 2).reshape(0, 0, -1)


@cache
def _table_places() -> Array:
    """`[4, entries]`: where a table's terms lie among the parts that `_icosian_tables` lists for each component."""
    places = np.full((4, kernel.TABLE_SIZE), 6)
    for entry, terms in enumerate(kernel.table_terms()):
        places[: len(terms), entry] = [7 * component + kind + 3 * (sign < 0) for kind, component, sign in terms]
    return places


def _icosian_tables(x: Value, blocks: int) -> Value:
    """`[batch, rows, entries, blocks]`: each block's table, and then its negative."""
    builder, limit = x.builder, kernel.INPUT_LIMIT
    # Every input's scalings are folded into one constant, where a negative index counts from the end.
    ramps = [builder.emit("Range", [*map(builder.value, (*ends, 1))], INT32) for ends in ((0, limit + 1), (-limit, 0))]
    inputs = builder.concat(ramps, 0).reshape(-1, 1)
    scalings = kernel.scalings(inputs)
    parts = builder.concat([*scalings, *(-part for part in scalings), inputs & 0], 1).take(x)
    terms = parts.reshape(0, 0, blocks, -1).transpose(0, 1, 3, 2).take(builder.constant(_table_places()), 2)
    table = terms.sum(2)
    return builder.concat([table, -table], 2)


def icosian_map(builder: Builder, node: Node, x: Value, route: Value) -> Value:
    """The kernel takes s1 after the shift. Here the tables hold it, as `-(v >> n)` is `(2^n - 1 - v) >> n`."""
    map_ = _Map(builder, node, route, components := node.attributes["components"])
    axis, _, negative, *_ = kernel.decode(_INDICES)
    c = np.arange(components)[:, None]
    entries = (axis ^ c) + kernel.TABLE_SIZE * (negative ^ (kernel.COMPONENT_SIGNS[c, axis & 3] < 0))
    shifts = kernel.decode(np.arange(alphabet.MAX_SHIFT + 1) << _WORD_BITS)[-1]

    tables = (_icosian_tables(x, map_.blocks) + _BIAS).assume(natural=True).to(UINT32)
    first = map_.read(tables << 1 << 1, entries, map_.g1)
    second = map_.read(tables, entries, map_.g2)
    shift = builder.constant(shifts).take(map_.e)
    rounding = builder.constant((1 << shifts) - 1).take(map_.e) & -builder.constant(negative).take(map_.g1)
    biased = first + second + map_.routed(rounding.to(UINT32)) >> map_.routed(shift.to(UINT32))
    terms = biased - map_.routed((builder.value(5 * _BIAS) >> shift).signed())
    return map_.total(mantissa.times(terms, map_.mantissa_masks()))


def cayley_map(builder: Builder, node: Node, x: Value, route: Value) -> Value:
    """A block's table holds its exact product with every icosian."""
    map_ = _Map(builder, node, route, parts := 2 * node.attributes["components"])
    products, coordinates = cayley.tables()
    fields = x.reshape(0, 0, -1, 4) & builder.constant(cayley.FIELD_MASKS)
    h1, h2, n, f = (fields.take(builder.value(field), 3) for field in range(4))
    by_input = builder.constant(products[_INDICES].T)
    points = builder.constant(coordinates.reshape(len(coordinates), -1)[:, :parts])
    first, second = (points.take(by_input.take(h)).reshape(0, 0, 0, -1).transpose(0, 1, 3, 2) for h in (h1, h2))
    tables = mantissa.times((first << 1 << 1) + second, mantissa.bit_masks(n.reshape(0, 0, 1, -1)))

    entries = np.arange(len(_INDICES) * parts).reshape(-1, parts).T
    first, second = (map_.read(tables, entries, g) for g in (map_.g1, map_.g2))
    terms = mantissa.times((first << 1 << 1) + second, map_.mantissa_masks())
    shifts = map_.routed(map_.e) + f.take(map_.columns, 2)
    return map_.total(terms << cayley.headroom(map_.fan_in) >> shifts)
