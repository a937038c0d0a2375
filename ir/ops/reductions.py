"""Sums, maxima and top-k."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from icosa.ir.ops.declaration import (
    OTHER,
    Ranges,
    Types,
    declare,
    replaced,
    require,
)
from icosa.ir.types import I32, Array, Attributes, Bounds, Type


def _reduce_type(types: Types, a: Attributes) -> Type:
    result = types[0]
    require(len(set(a["axes"])) == len(a["axes"]), "it repeats an axis")
    for axis in a["axes"]:
        result = replaced(result, axis, 1)
    return result


def _sum_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    count = math.prod(types[0].shape[axis] for axis in a["axes"])
    return ranges[0][0] * count, ranges[0][1] * count


def _reduce(name: str, function: Callable[..., Array], bounds: Any) -> None:
    def meaning(x: Array, axes: tuple[int, ...]) -> Array:
        return function(x, tuple(axis + 1 for axis in axes), keepdims=True)

    declare(name, 1, {"axes": tuple}, OTHER, _reduce_type, meaning, bounds)


def _top_k_type(types: Types, a: Attributes) -> Type:
    require(types[0].shape and 1 <= a["k"] <= types[0].shape[-1], f"{types[0]} has no top {a['k']}")
    return Type(I32, (*types[0].shape[:-1], a["k"]))


def _top_k(x: Array, k: int) -> Array:
    """The indices of the largest values on the last axis, largest first, ties to the lowest index."""
    return np.argsort(-x, kind="stable")[..., :k]


_reduce("reduce_sum", np.sum, _sum_bounds)
_reduce("reduce_max", np.max, lambda ranges, *_: ranges[0])
declare("top_k", 1, {"k": int}, OTHER, _top_k_type, _top_k, lambda _, types, a: (0, types[0].shape[-1] - 1))
