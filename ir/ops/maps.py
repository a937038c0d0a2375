"""The maps: stages of quaternion weights, in float and in their two served forms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.ir.encodings import cayley, kernel
from icosa.ir.ops.declaration import OTHER, Ranges, Types, declare, magnitude, per_sample, require
from icosa.ir.types import F32, I32, ICOSIAN, Array, Attributes, Bounds, Share, Type

# A map takes rows of blocks, weights and a route, and gives `components` values for each output block.
#   static:  weights [outputs, fan_in], route [groups, fan_in]. Equal runs of outputs share a list of input blocks.
#   dynamic: weights [outputs, choices], route [rows, k]. Input block s meets the weights of choice route[s].
# `terms` and `fan_in` record the source's density: real terms in an output, and the share of its input that it reads.
# `masked` says that the source computed it as a full product.
_MAP_ATTRIBUTES: dict[str, type] = {"route": str, "fan_in": Share, "terms": int, "components": int, "masked": int}


def _map_type(
    dtype: str, weight_dtype: str, block: tuple[int, ...], parts: int = 1
) -> Callable[[Types, Attributes], Type]:
    def infer(types: Types, a: Attributes) -> Type:
        x, weights, route = (t.shape for t in types)
        require([t.dtype for t in types] == [dtype, weight_dtype, I32], f"it takes {dtype}, {weight_dtype} and i32")
        require(len(x) == len(route) == 2 <= len(weights) and weights[2:] == block, "an operand has the wrong rank")
        require(min(*x, *weights, *route) > 0 and x[1] % 4 == 0, "it needs whole blocks")
        require(a["components"] in (1, 4) and a["route"] in ("static", "dynamic"), "unknown components or route")
        if a["route"] == "static":
            require(weights[0] % route[0] == 0 and weights[1] == route[1], "its route does not fit its weights")
        else:
            require(route == (x[0], x[1] // 4), "its route does not fit its input")
        return Type(dtype, (x[0], weights[0] * a["components"] * parts))

    return infer


def _map_meaning(one_row: Callable[[Array, Array, Array, int], Array]) -> Callable[..., Array]:
    def meaning(x: Array, weights: Array, routes: Array, route: str, components: int, **_: Any) -> Array:
        blocks = x.reshape(len(x), x.shape[1], -1, 4)
        if route == "static":
            columns = routes[0].repeat(weights.shape[1] // routes.shape[1], 0)
            return np.array([[one_row(row, weights[0], columns, components) for row in rows] for rows in blocks])
        columns = np.arange(routes.shape[2])[None]
        samples = zip(*per_sample([blocks, routes]), strict=True)
        return np.array(
            [[one_row(row, weights[0][:, r], columns, components) for row, r in zip(*s, strict=True)] for s in samples]
        )

    return meaning


def _quaternion_map(x: Array, weights: Array, routes: Array, route: str, components: int, **rest: Any) -> Array:
    def matrices(blocks: Array, groups: int) -> Array:
        grouped = icosians.left_matrix(blocks)[:, :, :components].reshape(groups, -1, blocks.shape[1], components, 4)
        return grouped.transpose(0, 2, 4, 1, 3).reshape(groups, 4 * blocks.shape[1], -1)

    if route == "dynamic":
        one_row = _map_meaning(lambda row, blocks, *_: row.reshape(-1) @ matrices(blocks, 1)[0])
        return one_row(x, weights, routes, route, components)
    groups = routes.shape[1]
    rows = x.reshape(-1, x.shape[2] // 4, 4)[:, routes[0]].reshape(x.shape[0] * x.shape[1], groups, -1)
    return np.asarray(rows.swapaxes(0, 1) @ matrices(weights[0], groups)).swapaxes(0, 1).reshape(*x.shape[:2], -1)


def _check_route(ranges: Ranges, types: Types, a: Attributes) -> None:
    choices = types[0].shape[1] // 4 if a["route"] == "static" else types[1].shape[1]
    require(ranges[2][0] >= 0 and ranges[2][1] < choices, "its route may be out of bounds")


def _icosian_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    _check_route(ranges, types, a)
    require(magnitude(ranges[0]) <= kernel.INPUT_LIMIT, f"its input may exceed {kernel.INPUT_LIMIT}")
    largest = 7 * kernel.TERM_LIMIT * types[2].shape[1]
    return -largest, largest


def _cayley_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    _check_route(ranges, types, a)
    largest = cayley.TERM_LIMIT * types[2].shape[1] << cayley.headroom(types[2].shape[1])
    return -largest, largest


declare("quaternion_map", 3, _MAP_ATTRIBUTES, OTHER, _map_type(F32, F32, (4,)), _quaternion_map)
declare(
    "icosian_map",
    3,
    _MAP_ATTRIBUTES,
    OTHER,
    _map_type(I32, ICOSIAN, ()),
    _map_meaning(kernel.icosian_map),
    _icosian_bounds,
)
declare(
    "cayley_map",
    3,
    _MAP_ATTRIBUTES,
    OTHER,
    _map_type(I32, ICOSIAN, (), 2),
    _map_meaning(cayley.cayley_map),
    _cayley_bounds,
)
MAPS = ("quaternion_map", "icosian_map", "cayley_map")
