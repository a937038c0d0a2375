"""Ops on each element. Their operands broadcast against each other."""

import math
import operator
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from icosa.ir.ops.declaration import (
    ELEMENTWISE,
    Types,
    common_dtype,
    declare,
    hull,
    magnitude,
    require,
)
from icosa.ir.types import F32, I32, LIMIT, Array, Attributes, Bounds, Type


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
        dtype = common_dtype(types[1:] if name == "select" else types)
        require(dtype == takes if takes else dtype in (F32, I32), f"it does not take {dtype}")
        require(name != "select" or types[0].dtype == I32, "its condition must be an integer")
        return Type(gives or dtype, np.broadcast_shapes(*(t.shape for t in types)))

    ranges = (lambda operand_ranges, _, attributes: bounds(*operand_ranges, **attributes)) if bounds else None
    declare(name, operands, attributes or {}, ELEMENTWISE, infer, meaning, ranges)


# Primitives whose meaning uses only the operators + - & << >>. Machine code and ONNX are made by running that same
# function on their own kinds of value, so such an op needs nothing but its declaration.
BY_OPERATORS: dict[str, Callable[..., Any]] = {}


def _by_operators(
    name: str, operands: int, meaning: Callable[..., Any], bounds: Callable[..., Bounds], takes: str | None = None
) -> None:
    BY_OPERATORS[name] = meaning
    _elementwise(name, operands, meaning, bounds, takes)


def _corners(function: Callable[..., int]) -> Callable[..., Bounds]:
    """The range of a function that is monotonic in each operand."""

    def bounds(*ranges: Bounds) -> Bounds:
        values = [function(*corner) for corner in product(*ranges)]
        return min(values), max(values)

    return bounds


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


def rounded_product(a: Any, b: Any, shift: int) -> Any:
    return (a * b + (1 << shift >> 1)) >> shift


def product_bounds(a: Bounds, b: Bounds, shift: int) -> Bounds:
    require(1 <= shift <= 30 and magnitude(a) <= LIMIT, "its shift or multiplicand is over 30 bits")
    require(-(1 << shift) <= b[0] and b[1] < 1 << shift, "its multiplier may be wider than its shift")
    return _corners(lambda a, b: rounded_product(a, b, shift))(a, b)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


_by_operators("add", 2, operator.add, _corners(lambda a, b: a + b))
_by_operators("sub", 2, operator.sub, _corners(lambda a, b: a - b))
_by_operators("neg", 1, operator.neg, _corners(lambda a: -a))
_elementwise("abs", 1, np.abs, lambda x: (max(x[0], -x[1], 0), magnitude(x)))
_elementwise("min", 2, np.minimum, _corners(min))
_elementwise("max", 2, np.maximum, _corners(max))
_elementwise("less", 2, lambda a, b: (a < b).astype(np.int64), _corners(lambda a, b: int(a < b)), gives=I32)
_elementwise("equal", 2, lambda a, b: (a == b).astype(np.int64), lambda a, b: (0, 1), gives=I32)
_elementwise("select", 3, np.where, lambda _, a, b: hull([a, b]))
_by_operators("and", 2, operator.and_, _and_bounds, I32)
_by_operators("shl", 2, operator.lshift, _shift_bounds(lambda a, n: a << n), I32)
_by_operators("shr", 2, operator.rshift, _shift_bounds(lambda a, n: a >> n), I32)
# headroom: the left shift that brings a magnitude to 30 bits. product: a * b / 2^shift, halves rounded up.
_elementwise("headroom", 1, lambda x: 30 - np.frexp(x)[1].astype(np.int64), _headroom_bounds, I32)
_elementwise("product", 2, rounded_product, product_bounds, I32, attributes={"shift": int})

_elementwise("mul", 2, np.multiply)
_elementwise("div", 2, np.divide, takes=F32)
_elementwise("pow", 2, np.power, takes=F32)
_elementwise("to_float", 1, lambda x: x.astype(np.float32), takes=I32, gives=F32)
_elementwise("to_int", 1, lambda x: x.astype(np.int64), takes=F32, gives=I32)
_elementwise("sigmoid", 1, _sigmoid, takes=F32)
_elementwise("softplus", 1, lambda x: np.logaddexp(0, x), takes=F32)
_elementwise("erf", 1, np.vectorize(math.erf, otypes=[float]), takes=F32)
for _name in ("floor", "round", "sqrt", "exp", "log", "tanh", "sin", "cos", "atan", "asinh"):
    _elementwise(_name, 1, getattr(np, _name), takes=F32)  # `round` takes a tie to the even number
