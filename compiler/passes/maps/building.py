"""Builds the nodes of a map, for each of the rewrites that find one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import Array, Shape, Share

EXACT_TERMS = 8  # a real stage with no more terms than this is not snapped


class Rewrite(NamedTuple):
    """How to replace a node."""

    reads: list[Node]  # the nodes of the old program that the replacement needs
    apply: Callable[..., Node]  # builds the replacement, given the new nodes for `reads`


def read_positions(source: Node, positions: Array) -> Node:
    """Gathers flat positions of `source`. Position -1 gives zero."""
    rows = positions.reshape(len(positions), -1)
    width = int((rows[0] >= 0).sum())
    if len(rows) > 1 and 0 < width < rows.shape[1] and (rows[:, :width] >= 0).all() and (rows[:, width:] < 0).all():
        zeros = build.broadcast(constant(np.zeros((1, 1))), (len(rows), rows.shape[1] - width))
        padded = build.concat([build.select_elements(source, rows[:, :width]), zeros], 1)  # so the rest has strides
        return build.reshape(padded, *positions.shape)
    if positions.min() < 0:
        source = build.concat([build.reshape(source, -1), constant(np.zeros(1))], 0)
    return build.select_elements(source, positions % source.size)


def read_grid(source: Node, starts: Array, offsets: Array, shape: Shape) -> Node:
    """Gathers the flat positions `starts[i] + offsets[j]`. If they are all of `source` in order, none is listed."""
    rows_in_order = np.array_equal(starts, np.arange(0, source.size, len(offsets)))
    if rows_in_order and np.array_equal(offsets, np.arange(len(offsets))) and math.prod(shape) == source.size:
        return build.reshape(source, *shape)
    return build.select_elements(source, (starts[:, None] + offsets).reshape(shape))


def _fan_in(channels: Share, components: int) -> Share:
    """Counts in blocks if a quaternion map reads several whole ones, and otherwise in channels."""
    whole_blocks = channels.part % 4 == 0 and channels.whole % 4 == 0
    if components == 4 and whole_blocks and channels.part > 4:
        return Share(channels.part // 4, channels.whole // 4)
    return channels


def make_map(
    x: Node, weights: Node, route: Node, *, components: int, channels: Share, terms: int, masked: bool
) -> Node:
    """A `quaternion_map`. Its route is static if it is a constant."""
    return make(
        "quaternion_map",
        build.reshape(x, x.shape[0], -1),
        weights,
        route,
        route="dynamic" if route.data is None else "static",
        fan_in=_fan_in(channels, components),
        terms=terms,
        components=components,
        masked=int(masked),
    )
