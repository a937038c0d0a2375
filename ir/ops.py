"""Every op, declared once: its operands, attributes, type, meaning and range.

Checking, printing, parsing, constant folding and the NumPy reference all derive from this table. A meaning takes
arrays with one extra leading axis, of independent samples, so attribute axes are shifted by one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from icosa.geometry import icosians
from icosa.ir import cayley, kernel
from icosa.ir.errors import IRError
from icosa.ir.types import F32, I32, ICOSIAN, LIMIT, Array, Attributes, Bounds, Share, Type

ELEMENTWISE, LAYOUT, OTHER = "elementwise", "layout", "other"
type Types = Sequence[Type]
type Ranges = Sequence[Bounds]


@dataclass(frozen=True)
class Op:
    """An op with a `bounds` rule is an integer primitive: it alone may appear in a served program."""

    name: str
    operands: int | None  # None: one or more
    attributes: dict[str, type]
    kind: str
    infer: Callable[[Types, Attributes], Type]
    meaning: Callable[..., Array]
    bounds: Callable[[Ranges, Types, Attributes], Bounds] | None = None


OPS: dict[str, Op] = {}


def _declare(*fields: Any) -> None:
    OPS[fields[0]] = Op(*fields)


def require(condition: object, message: str) -> None:
    if not condition:
        raise IRError(message)


def _common(types: Types) -> str:
    require(len({t.dtype for t in types}) == 1, "operands differ in type")
    return types[0].dtype


def _elementwise(
    name: str,
    operands: int,
    meaning: Callable[..., Array],
    bounds: Callable[..., Bounds] | None = None,
    takes: str | None = None,
    gives: str | None = None,
    attributes: dict[str, type] | None = None,
) -> None:
    def infer(types: Types, _: Attributes) -> Type:
        dtype = _common(types[1:] if name == "select" else types)
        require(dtype == takes if takes else dtype != ICOSIAN, f"it does not take {dtype}")
        require(name != "select" or types[0].dtype == I32, "its condition must be an integer")
        return Type(gives or dtype, np.broadcast_shapes(*(t.shape for t in types)))

    ranges = (lambda operand_ranges, _, attributes: bounds(*operand_ranges, **attributes)) if bounds else None
    _declare(name, operands, attributes or {}, ELEMENTWISE, infer, meaning, ranges)


def _corners(function: Callable[..., int]) -> Callable[..., Bounds]:
    """The range of a function that is monotonic in each operand."""

    def bounds(*ranges: Bounds) -> Bounds:
        values = [function(*corner) for corner in product(*ranges)]
        return min(values), max(values)

    return bounds


def _hull(ranges: Ranges) -> Bounds:
    return min(r[0] for r in ranges), max(r[1] for r in ranges)


def magnitude(bounds: Bounds) -> int:
    return max(-bounds[0], bounds[1])


def _shift_bounds(function: Callable[[int, int], int]) -> Callable[..., Bounds]:
    def bounds(x: Bounds, amount: Bounds) -> Bounds:
        require(amount[0] >= 0 and amount[1] <= 31, "its shift may be outside 0 to 31")
        return _corners(function)(x, amount)

    return bounds


def _and_bounds(x: Bounds, mask: Bounds) -> Bounds:
    require(mask[0] >= 0, "its mask may be negative")
    return 0, mask[1]


def _headroom_bounds(x: Bounds) -> Bounds:
    require(x[0] >= 0 and x[1] <= LIMIT, "its operand may be negative or over 30 bits")
    return 30 - x[1].bit_length(), 30 - x[0].bit_length()


def _rounded_product(a: Any, b: Any, shift: int) -> Any:
    return (a * b + (1 << shift >> 1)) >> shift


def _product_bounds(a: Bounds, b: Bounds, shift: int) -> Bounds:
    require(1 <= shift <= 30 and magnitude(a) <= LIMIT, "its shift or multiplicand is over 30 bits")
    require(-(1 << shift) <= b[0] and b[1] < 1 << shift, "its multiplier may be wider than its shift")
    return _corners(lambda a, b: _rounded_product(a, b, shift))(a, b)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


_elementwise("add", 2, np.add, _corners(lambda a, b: a + b))
_elementwise("sub", 2, np.subtract, _corners(lambda a, b: a - b))
_elementwise("neg", 1, np.negative, _corners(lambda a: -a))
_elementwise("abs", 1, np.abs, lambda x: (max(x[0], -x[1], 0), magnitude(x)))
_elementwise("min", 2, np.minimum, _corners(min))
_elementwise("max", 2, np.maximum, _corners(max))
_elementwise("less", 2, lambda a, b: (a < b).astype(np.int64), _corners(lambda a, b: int(a < b)), gives=I32)
_elementwise("equal", 2, lambda a, b: (a == b).astype(np.int64), lambda a, b: (0, 1), gives=I32)
_elementwise("select", 3, np.where, lambda _, a, b: _hull([a, b]))
_elementwise("and", 2, np.bitwise_and, _and_bounds, I32)
_elementwise("shl", 2, np.left_shift, _shift_bounds(lambda a, n: a << n), I32)
_elementwise("shr", 2, np.right_shift, _shift_bounds(lambda a, n: a >> n), I32)
# headroom: the left shift that brings a magnitude to 30 bits. product: a * b / 2^shift, halves rounded up.
_elementwise("headroom", 1, lambda x: 30 - np.frexp(x)[1].astype(np.int64), _headroom_bounds, I32)
_elementwise("product", 2, _rounded_product, _product_bounds, I32, attributes={"shift": int})

_elementwise("mul", 2, np.multiply)
_elementwise("div", 2, np.divide, takes=F32)
_elementwise("pow", 2, np.power, takes=F32)
_elementwise("to_float", 1, lambda x: x.astype(np.float32), takes=I32, gives=F32)
_elementwise("to_int", 1, lambda x: x.astype(np.int64), takes=F32, gives=I32)
_elementwise("sigmoid", 1, _sigmoid, takes=F32)
_elementwise("softplus", 1, lambda x: np.logaddexp(0, x), takes=F32)
_elementwise("erf", 1, np.vectorize(math.erf, otypes=[float]), takes=F32)
for _name in ("floor", "sqrt", "exp", "log", "tanh", "sin", "cos", "atan", "asinh"):
    _elementwise(_name, 1, getattr(np, _name), takes=F32)


def _axis(t: Type, axis: int) -> int:
    require(0 <= axis < len(t.shape), f"{t} has no axis {axis}")
    return axis


def _replaced(t: Type, axis: int, *sizes: int) -> Type:
    return Type(t.dtype, (*t.shape[: _axis(t, axis)], *sizes, *t.shape[axis + 1 :]))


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
    require(0 <= a["start"] <= a["stop"] <= types[0].shape[_axis(types[0], a["axis"])], "it is out of bounds")
    return _replaced(types[0], a["axis"], a["stop"] - a["start"])


def _concat_type(types: Types, a: Attributes) -> Type:
    require(len({_replaced(t, a["axis"], 1) for t in types}) == 1, "operands differ off its axis")
    return _replaced(types[0], a["axis"], sum(t.shape[a["axis"]] for t in types))


def align_rank(x: Array, rank: int) -> Array:
    """`x` with unit axes inserted after the sample axis, so that it broadcasts against values of `rank` axes."""
    return x.reshape(len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:])


def _per_sample(arrays: Sequence[Array]) -> list[Array]:
    count = max(map(len, arrays))
    return [np.broadcast_to(x, (count, *x.shape[1:])) for x in arrays]


def _layout(name: str, operands: int | None, attributes: dict[str, type], infer: Any, meaning: Any) -> None:
    _declare(name, operands, attributes, LAYOUT, infer, meaning, lambda ranges, *_: _hull(ranges))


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
_layout("concat", None, {"axis": int}, _concat_type, lambda *xs, axis: np.concatenate(_per_sample(xs), axis + 1))


def _take_type(types: Types, a: Attributes) -> Type:
    require(types[1].dtype == I32, "its index must be an integer")
    return _replaced(types[0], a["axis"], *types[1].shape)


def _take_along_type(types: Types, a: Attributes) -> Type:
    expected = _replaced(Type(I32, types[0].shape), a["axis"], 1)
    require(_replaced(types[1], a["axis"], 1) == expected, "its index must be an integer that matches off its axis")
    return Type(types[0].dtype, types[1].shape)


def _take(x: Array, index: Array, axis: int) -> Array:
    if len(x) == 1:
        return np.asarray(np.moveaxis(x[0].take(index, axis), axis, 0))
    if len(index) == 1:
        return np.asarray(x.take(index[0], axis + 1))
    return np.stack([row.take(i, axis) for row, i in zip(x, index, strict=True)])


def _read_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    require(ranges[1][0] >= 0 and ranges[1][1] < types[0].shape[a["axis"]], "its index may be outside the table")
    return ranges[0]


def _take_along(x: Array, index: Array, axis: int) -> Array:
    return np.take_along_axis(x, index, axis + 1)


_declare("take", 2, {"axis": int}, OTHER, _take_type, _take, _read_bounds)
_declare("take_along", 2, {"axis": int}, OTHER, _take_along_type, _take_along, _read_bounds)


def _reduce_type(types: Types, a: Attributes) -> Type:
    result = types[0]
    require(len(set(a["axes"])) == len(a["axes"]), "it repeats an axis")
    for axis in a["axes"]:
        result = _replaced(result, axis, 1)
    return result


def _sum_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    count = math.prod(types[0].shape[axis] for axis in a["axes"])
    return ranges[0][0] * count, ranges[0][1] * count


def _reduce(name: str, function: Callable[..., Array], bounds: Any) -> None:
    def meaning(x: Array, axes: tuple[int, ...]) -> Array:
        return function(x, tuple(axis + 1 for axis in axes), keepdims=True)

    _declare(name, 1, {"axes": tuple}, OTHER, _reduce_type, meaning, bounds)


def _top_k_type(types: Types, a: Attributes) -> Type:
    require(types[0].shape and 1 <= a["k"] <= types[0].shape[-1], f"{types[0]} has no top {a['k']}")
    return Type(I32, (*types[0].shape[:-1], a["k"]))


def _top_k(x: Array, k: int) -> Array:
    """The indices of the largest values on the last axis, largest first, ties to the lowest index."""
    return np.argsort(-x, kind="stable")[..., :k]


_reduce("reduce_sum", np.sum, _sum_bounds)
_reduce("reduce_max", np.max, lambda ranges, *_: ranges[0])
_declare("top_k", 1, {"k": int}, OTHER, _top_k_type, _top_k, lambda _, types, a: (0, types[0].shape[-1] - 1))


def _matmul_type(types: Types, _: Attributes) -> Type:
    a, b = (t.shape for t in types)
    require(len(a) == len(b) == 3 and a[0] == b[0] and a[2] == b[1], "it needs [g,m,k] and [g,k,n]")
    return Type(_common(types), (a[0], a[1], b[2]))


_declare("matmul", 2, {}, OTHER, _matmul_type, np.matmul)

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
        samples = zip(*_per_sample([blocks, routes]), strict=True)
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


_declare("quaternion_map", 3, _MAP_ATTRIBUTES, OTHER, _map_type(F32, F32, (4,)), _quaternion_map)
_declare(
    "icosian_map",
    3,
    _MAP_ATTRIBUTES,
    OTHER,
    _map_type(I32, ICOSIAN, ()),
    _map_meaning(kernel.icosian_map),
    _icosian_bounds,
)
_declare(
    "cayley_map",
    3,
    _MAP_ATTRIBUTES,
    OTHER,
    _map_type(I32, ICOSIAN, (), 2),
    _map_meaning(cayley.cayley_map),
    _cayley_bounds,
)
MAPS = ("quaternion_map", "icosian_map", "cayley_map")


def _no_meaning(*_: Array, name: str, **__: Any) -> Array:
    raise IRError(f"{name} cannot be evaluated")


# A source op with no form here. `reason` is "unknown" (its inside cannot be seen), "unsupported", or "inherited"
# (it only stands for a value whose shape one of those left unknown).
_declare(
    "opaque",
    None,
    {"name": str, "reason": str, "dtype": str, "shape": tuple},
    OTHER,
    lambda _, a: Type(a["dtype"], a["shape"]),
    _no_meaning,
)
