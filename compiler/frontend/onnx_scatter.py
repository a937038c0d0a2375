"""Converters for ops that write into a tensor at given indices."""

import math
from typing import Any

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.frontend.onnx_arithmetic import REDUCTIONS
from icosa.frontend.onnx_layout import flat_index, one_hot
from icosa.ir import build, loop_building
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32, Array

_MOST_WRITES = 256  # at run-time indices, that are spelled out one by one
_MOST_COPIED = 1 << 30  # elements, over all turns of a loop of writes
_MOST_PAIRS = 1 << 24  # of a place and an update that may be meant for it
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin", "mean": "ReduceSum"}


def writers(places: Array, size: int) -> Array:
    """For each of `size` places, the flat positions at which `places` names it. Rows are filled with `places.size`."""
    order = np.argsort(places, axis=None, kind="stable")
    ordered = places.ravel()[order]
    ranks = np.arange(places.size) - np.searchsorted(ordered, ordered)
    table = np.full((size, ranks.max() + 1), places.size)
    table[ordered, ranks] = order
    return table


def _reduced(x: Node, index: Node, updates: Node, axis: int, reduction: str) -> Node:
    """Combines each element of `x` with the updates whose `index` names its place along `axis`."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"there is no reduction {reduction!r}")
    own = build.reshape(x, *x.shape[: axis + 1], 1, *x.shape[axis + 1 :])
    if index.data is not None and index.size == index.shape[axis]:  # each place reads only its own updates
        sources = writers(index.array % x.shape[axis], x.shape[axis])
        terms = build.take(updates, sources.clip(max=index.size - 1), axis)
        hits = constant((sources < index.size).reshape(*sources.shape, *(1,) * (len(x.shape) - axis - 1)))
    elif updates.size * x.shape[axis] <= _MOST_PAIRS:
        terms = build.reshape(updates, *updates.shape[:axis], 1, *updates.shape[axis:])
        hits = one_hot(index, x.shape[axis], axis)
    else:
        raise UnsupportedError(f"a reduction over more than {_MOST_PAIRS:,} pairs of a place and an update")
    terms = build.select(hits, terms, {"add": 0, "mean": 0, "mul": 1}.get(reduction, own))
    y = REDUCTIONS[_REDUCTIONS[reduction]](build.concat([own, terms], axis + 1), [axis + 1])
    if reduction == "mean":
        if x.dtype != F32:
            raise UnsupportedError("an integer mean")
        counts = build.reduce_sum(build.broadcast(hits, terms.shape), [axis + 1])
        y = y / make("to_float", counts + 1)
    return build.reshape(y, *x.shape)


def _overwrite(x: Node, updates: Node, places: Any) -> Node:
    """`x` with constant `places` taken from `updates`."""
    index = build.positions(x)
    index[places] = x.size + build.positions(updates)
    return build.select_elements(build.concat([build.reshape(x, -1), build.reshape(updates, -1)], 0), index)


def _written_in_a_loop(table: Node, rows: Node, places: Node) -> Node:
    """Writes one row a turn. Machine code does so in place, but the reference copies the table each time."""
    if table.dtype != F32 or places.size * table.size > _MOST_COPIED:
        raise UnsupportedError(f"over {_MOST_WRITES} indices that depend on the data, into integers or a large tensor")
    turn = make("loop", constant(places.size))
    old = loop_building.carry(table, turn)
    new = make("update", old, build.take(rows, build.reshape(turn, 1)), build.take(places, turn), axis=0)
    return loop_building.after(old, loop_building.end_loop(turn, {old: new}))


@converts("ScatterND")
def _scatter_nd(call: Call) -> Node:
    x, index, updates = call[0], call[1], call[2]
    if (reduction := call.get("reduction", "none")) != "none":
        table = build.reshape(x, math.prod(x.shape[: index.shape[-1]]), -1)
        places, rows = build.reshape(flat_index(index, x.shape), -1, 1), build.reshape(updates, -1, table.shape[1])
        return build.reshape(_reduced(table, places, rows, 0, reduction), *x.shape)
    if index.data is not None:
        return _overwrite(x, updates, tuple(np.moveaxis(index.array, -1, 0)))
    places, row_shape = build.reshape(flat_index(index, x.shape), -1), x.shape[index.shape[-1] :]
    table, rows = build.reshape(x, -1, *row_shape), build.reshape(updates, -1, *row_shape)
    if places.size > _MOST_WRITES:
        return build.reshape(_written_in_a_loop(table, rows, places), *x.shape)
    for n in range(places.size):
        table = make("update", table, build.sliced(rows, 0, n, n + 1), build.take(places, np.array(n)), axis=0)
    return build.reshape(table, *x.shape)


@converts("TensorScatter")
def _tensor_scatter(call: Call) -> Node:
    """A key-value cache's write: each row of the batch has its own start."""
    cache, rows, axis = call[0], call[1], call.axis(-2)
    if call.get("mode", "linear") != "linear" or axis == 0:
        raise UnsupportedError("a circular cache, or a write along the batch")
    starts = call.optional(2) or constant(np.zeros(cache.shape[0], np.int64))
    return _written_by_row(cache, rows, starts, axis)


def _written_by_row(table: Node, rows: Node, starts: Node, axis: int) -> Node:
    """Each row of the batch is written from its own start."""
    written = []
    for n in range(table.shape[0]):
        own_table, own_rows = (build.sliced(x, 0, n, n + 1) for x in (table, rows))
        written.append(make("update", own_table, own_rows, build.take(starts, np.array(n)), axis=axis))
    return build.concat(written, 0)


def _place_of_each_row(index: Node) -> Node | None:
    """One value for each row of the batch, if `index` only broadcasts those."""
    rows, source = index.shape[0], index.inputs[0] if index.op == "broadcast" else index
    has_one_a_row = len(source.shape) == len(index.shape) and source.size == source.shape[0] == rows
    return build.reshape(source, rows) if has_one_a_row else None


@converts("ScatterElements", "Scatter")
def _scatter_elements(call: Call) -> Node:
    x, index, updates, axis = call[0], call[1], call[2], call.axis(0)
    if any(a != axis and m != n for a, (m, n) in enumerate(zip(x.shape, index.shape, strict=True))):
        raise UnsupportedError("indices that do not span the other axes")
    if (reduction := call.get("reduction", "none")) != "none":
        return _reduced(x, index, updates, axis, reduction)
    if index.shape[axis] == 1 and (place := build.single_value(index)):
        return make("update", x, updates, place, axis=axis)
    if index.shape[axis] == 1 and axis > 0 and x.shape[0] <= _MOST_WRITES and (places := _place_of_each_row(index)):
        return _written_by_row(x, updates, places, axis)
    # The last update of each place, counted from 1, or 0 where there is none.
    hits = one_hot(index, x.shape[axis], axis)
    order = np.arange(1, index.shape[axis] + 1).reshape(-1, *(1,) * (len(x.shape) - axis - 1))
    last = build.reshape(build.reduce_max(build.select(hits, constant(order), 0), [axis + 1]), *x.shape)
    return build.select(last, make("take_along", updates, build.maximum(last - 1, 0), axis=axis), x)
