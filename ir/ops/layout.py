"""Ops that only move values, in a way that is fixed at compile time."""

import math
from typing import Any

import numpy as np

from icosa.ir.ops.declaration import (
    LAYOUT,
    Types,
    align_rank,
    checked_axis,
    declare,
    hull,
    per_sample,
    replaced,
    require,
)
from icosa.ir.strided import Strided
from icosa.ir.types import Array, Attributes, Type


def _reshape_type(types: Types, a: Attributes) -> Type:
    require(math.prod(a["shape"]) == types[0].size, f"{types[0]} does not fit {list(a['shape'])}")
    return Type(types[0].dtype, a["shape"])


def _transpose_type(types: Types, a: Attributes) -> Type:
    require(sorted(a["order"]) == list(range(len(types[0].shape))), "its order is no permutation of the axes")
    return Type(types[0].dtype, tuple(types[0].shape[axis] for axis in a["order"]))


def _broadcast_type(types: Types, a: Attributes) -> Type:
    require(np.broadcast_shapes(types[0].shape, a["shape"]) == a["shape"], f"{types[0]} is larger than its result")
    return Type(types[0].dtype, a["shape"])


def _slice_type(types: Types, a: Attributes) -> Type:
    require(0 <= a["start"] <= a["stop"] <= types[0].shape[checked_axis(types[0], a["axis"])], "it is out of bounds")
    return replaced(types[0], a["axis"], a["stop"] - a["start"])


def _concat_type(types: Types, a: Attributes) -> Type:
    require(len({replaced(t, a["axis"], 1) for t in types}) == 1, "operands differ off its axis")
    return replaced(types[0], a["axis"], sum(t.shape[a["axis"]] for t in types))


def _view_type(types: Types, a: Attributes) -> Type:
    require(len(a["shape"]) == len(a["strides"]), "it needs a stride for each axis")
    result = Type(types[0].dtype, a["shape"])
    first, last = Strided(**a).reach
    require(result.size and first >= 0 and last < types[0].size, "it is out of bounds")
    return result


def _view(x: Array, **attributes: Any) -> Array:
    return np.asarray(x.reshape(len(x), -1)[:, Strided(**attributes).indices()])


def _layout(name: str, operands: int | None, attributes: dict[str, type], infer: Any, meaning: Any) -> None:
    declare(name, operands, attributes, LAYOUT, infer, meaning, lambda ranges, *_: hull(ranges))


_layout("reshape", 1, {"shape": tuple}, _reshape_type, lambda x, shape: x.reshape(len(x), *shape))
_layout("transpose", 1, {"order": tuple}, _transpose_type, lambda x, order: x.transpose(0, *(a + 1 for a in order)))
_layout(
    "broadcast",
    1,
    {"shape": tuple},
    _broadcast_type,
    lambda x, shape: np.broadcast_to(align_rank(x, len(shape)), (len(x), *shape)),
)
_layout(
    "slice",
    1,
    {"axis": int, "start": int, "stop": int},
    _slice_type,
    lambda x, axis, start, stop: x[(slice(None),) * (axis + 1) + (slice(start, stop),)],
)
_layout("concat", None, {"axis": int}, _concat_type, lambda *xs, axis: np.concatenate(per_sample(xs), axis + 1))
# A view reads its operand as a flat tensor, at the positions that `Strided` defines.
_layout("view", 1, {"shape": tuple, "strides": tuple, "offset": int}, _view_type, _view)
