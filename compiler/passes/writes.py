"""A choice by one run-time position is a write at that position, which need not touch the rest of a cache.

before:  %here = equal @range, %position     %y = select %here, %row, %cache
after:   %y = update %cache, %row, %position      (which writes the old row back if the position is outside)
"""

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, ancestors, make
from icosa.ir.ops import align_rank
from icosa.ir.types import I32


def _position_and_axis(condition: Node, rank: int) -> tuple[Node, int] | None:
    """If the condition says whether each place along one axis is a run-time position."""
    comparison = condition
    while comparison.rearranges:
        comparison = comparison.inputs[0]
    if comparison.op != "equal" or comparison.inputs[0].dtype != I32:
        return None
    counted, chosen = sorted(comparison.inputs, key=lambda x: x.data is None)
    if counted.data is None or not (position := build.single_value(chosen)):
        return None
    places = np.broadcast_to(counted.array, comparison.shape)
    for move in (x for x in ancestors([condition], stop=[comparison]) if x.rearranges):
        places = move.rearrange(places)
    places = align_rank(places[None], rank)[0]
    for axis, size in enumerate(places.shape):
        if size > 1 and (np.moveaxis(places, axis, -1) == np.arange(size)).all():
            return position, axis
    return None


def as_write(condition: Node, row: Node, cache: Node) -> Node | None:
    """The `update` that equals `select(condition, row, cache)`, if there is one."""
    shape = cache.shape
    if np.broadcast_shapes(condition.shape, row.shape, shape) != shape:
        return None
    if not (found := _position_and_axis(condition, len(shape))):
        return None
    position, axis = found
    row_shape = (*shape[:axis], 1, *shape[axis + 1 :])
    row = row.inputs[0] if row.op == "broadcast" else row
    if np.broadcast_shapes(row.shape, row_shape) != row_shape:
        return None
    inside = build.clamp(position, 0, shape[axis] - 1)
    old = build.take(cache, build.reshape(inside, 1), axis)
    return make("update", cache, build.select(make("equal", inside, position), row, old), inside, axis=axis)


def untransposed_write(table: Node, rows: Node, start: Node, axis: int) -> Node:
    """The same `update` of a transposed table, made before the transpose. Exporters put the written axis first."""
    order = table.attributes["order"]
    written = make("update", table.inputs[0], build.transpose(rows, *np.argsort(order)), start, axis=order[axis])
    return build.transpose(written, *order)
