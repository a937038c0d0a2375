"""The maps: stages of quaternion weights, in float and in the served forms that the weight encodings define."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.ir.encodings import ENCODINGS
from icosa.ir.encodings.encoding import Product
from icosa.ir.ops.declaration import OTHER, Ranges, Types, declare, magnitude, per_sample, require
from icosa.ir.types import F32, I32, Array, Attributes, Bounds, Share, Type

# A map takes rows of blocks, weights and a route, and gives `components` values for each output block.
#   static:  weights [outputs, fan_in], route [groups, fan_in]. Equal runs of outputs share a list of input blocks.
#   dynamic: weights [outputs, choices], route [rows, k]. Input block s meets the weights of choice route[s].
# `terms` and `fan_in` record the source's density: real terms in an output, and the share of its input that it reads.
# `masked` says that the source computed it as a full product.
_MAP_ATTRIBUTES: dict[str, type] = {"route": str, "fan_in": Share, "terms": int, "components": int, "masked": int}
_MOST_COPIES = 8  # of each input, for overlapping routes to gather. Beyond that, many rows go faster as a full product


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
            groups = routes.shape[1]
            columns = routes[0].repeat(weights.shape[1] // groups if groups > 1 else 1, 0)
            return np.array([[one_row(row, weights[0], columns, components) for row in rows] for rows in blocks])
        columns = np.arange(routes.shape[2])[None]
        samples = zip(*per_sample([blocks, routes]), strict=True)
        return np.array(
            [[one_row(row, weights[0][:, r], columns, components) for row, r in zip(*s, strict=True)] for s in samples]
        )

    return meaning


def routed_rows(x: Array, route: Array) -> Array:
    """What each group of a static `route [groups, fan_in]` reads of the rows in `x`, as `[groups, rows, channels]`."""
    blocks = x.reshape(-1, x.shape[-1] // 4, 4)
    if not np.array_equal(route.ravel(), np.arange(blocks.shape[1])):
        blocks = blocks.take(route, 1)
    return blocks.reshape(len(blocks), len(route), -1).swapaxes(0, 1)


def _on_one_route(weights: Array, route: Array, count: int) -> tuple[Array, Array]:
    """The same map with every output reading all `count` blocks, and so with zeros for those that it skipped."""
    full = np.zeros((len(weights), count, 4), weights.dtype)
    np.add.at(full, (np.arange(len(weights))[:, None], route.repeat(len(weights) // len(route), 0)), weights)
    return full[None], np.arange(count)[None, None]


def _quaternion_map(x: Array, weights: Array, routes: Array, route: str, components: int, **rest: Any) -> Array:
    def matrices(blocks: Array, groups: int) -> Array:
        grouped = icosians.left_matrix(blocks)[:, :, :components].reshape(groups, -1, blocks.shape[1], components, 4)
        return grouped.transpose(0, 2, 4, 1, 3).reshape(groups, 4 * blocks.shape[1], -1)

    if route == "dynamic":
        one_row = _map_meaning(lambda row, blocks, *_: row.reshape(-1) @ matrices(blocks, 1)[0])
        return one_row(x, weights, routes, route, components)
    count = x.shape[2] // 4
    if routes.size > _MOST_COPIES * count and x.shape[0] * x.shape[1] > weights.shape[1] and np.isfinite(x).all():
        weights, routes = _on_one_route(weights[0], routes[0], count)
    rows = routed_rows(x, routes[0])
    if components == 4:
        by_group = matrices(weights[0], len(rows))
    else:  # the real part of `w (x) x` is `w . conj(x)`, and the smaller operand takes the signs
        signs = np.tile(icosians.SIGNS[0], routes.shape[2]).astype(np.float32)
        by_group = weights[0].reshape(len(rows), -1, rows.shape[2])
        rows, by_group = (rows * signs, by_group.mT) if rows.size < by_group.size else (rows, (by_group * signs).mT)
    return np.asarray(rows @ by_group).swapaxes(0, 1).reshape(*x.shape[:2], -1)


def _map_bounds(product: Product) -> Callable[[Ranges, Types, Attributes], Bounds]:
    def bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
        (x, weights, route), (x_range, _, (first_choice, last_choice)) = types, ranges
        choices = x.shape[1] // 4 if a["route"] == "static" else weights.shape[1]
        require(first_choice >= 0 and last_choice < choices, "its route may be out of bounds")
        if product.input_limit is not None:
            require(magnitude(x_range) <= product.input_limit, f"its input may exceed {product.input_limit}")
        largest = product.largest_sum(route.shape[1])
        return -largest, largest

    return bounds


def _declare_served_maps() -> Iterator[str]:
    """Declares an op for each product of each encoding, and yields its name."""
    for encoding in ENCODINGS.values():
        for product in dict.fromkeys(encoding.products.values()):
            infer, meaning = _map_type(I32, encoding.dtype, (), product.parts), _map_meaning(product.reference)
            declare(product.op, 3, _MAP_ATTRIBUTES, OTHER, infer, meaning, _map_bounds(product))
            yield product.op


declare("quaternion_map", 3, _MAP_ATTRIBUTES, OTHER, _map_type(F32, F32, (4,)), _quaternion_map)
MAPS = ("quaternion_map", *_declare_served_maps())
