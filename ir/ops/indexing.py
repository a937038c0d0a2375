"""Reads and writes at an index that is known only at run time."""

import numpy as np

from icosa.ir.encodings import ENCODINGS
from icosa.ir.ops.declaration import OTHER, Ranges, Types, declare, hull, per_sample, replaced, require
from icosa.ir.types import I32, Array, Attributes, Bounds, Type


def _take_type(types: Types, a: Attributes) -> Type:
    require(types[1].dtype == I32, "its index must be an integer")
    table = Type(I32, types[0].shape) if types[0].dtype in ENCODINGS else types[0]
    return replaced(table, a["axis"], *types[1].shape)


def _take_along_type(types: Types, a: Attributes) -> Type:
    expected = replaced(Type(I32, types[0].shape), a["axis"], 1)
    require(replaced(types[1], a["axis"], 1) == expected, "its index must be an integer that matches off its axis")
    return Type(types[0].dtype, types[1].shape)


def _take(x: Array, index: Array, axis: int) -> Array:
    if len(x) == 1:
        return np.asarray(np.moveaxis(x[0].take(index, axis), axis, 0))
    if len(index) == 1:
        return np.asarray(x.take(index[0], axis + 1))
    return np.stack([row.take(i, axis) for row, i in zip(x, index, strict=True)])


def _read_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    require(ranges[1][0] >= 0 and ranges[1][1] < types[0].shape[a["axis"]], "its index may be outside the table")
    return (0, (1 << ENCODINGS[types[0].dtype].bits) - 1) if types[0].dtype in ENCODINGS else ranges[0]


def _take_along(x: Array, index: Array, axis: int) -> Array:
    return np.take_along_axis(x, index, axis + 1)


# A take from a table of encoded weights gives their codes, as integers.
declare("take", 2, {"axis": int}, OTHER, _take_type, _take, _read_bounds)
declare("take_along", 2, {"axis": int}, OTHER, _take_along_type, _take_along, _read_bounds)


def _update_type(types: Types, a: Attributes) -> Type:
    x, rows, start = types
    require(start == Type(I32, ()), "its start must be one integer")
    require(replaced(x, a["axis"], 1) == replaced(rows, a["axis"], 1), "its rows must match off its axis")
    require(0 < rows.shape[a["axis"]] <= x.shape[a["axis"]], "it has no rows, or too many")
    return x


def _update(x: Array, rows: Array, start: Array, axis: int) -> Array:
    x, rows, start = per_sample([x, rows, start])
    result, count = x.astype(np.result_type(x, rows)), rows.shape[axis + 1]
    for sample, first in enumerate(start):
        np.moveaxis(result[sample], axis, 0)[np.arange(first, first + count)] = np.moveaxis(rows[sample], axis, 0)
    return result


def _update_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    (x, rows, _), (lowest, highest) = types, ranges[2]
    require(lowest >= 0 and highest + rows.shape[a["axis"]] <= x.shape[a["axis"]], "it may write outside its tensor")
    return hull(ranges[:2])


# update x, rows, start: x, with `rows` in place of as many of its own from `start` on. It writes in place if it can.
declare("update", 3, {"axis": int}, OTHER, _update_type, _update, _update_bounds)
