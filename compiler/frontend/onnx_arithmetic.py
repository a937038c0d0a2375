"""Converters for elementwise ops, reductions and selection. Booleans are the integers 0 and 1."""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise

import numpy as np
from onnx import TensorProto

from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError, converts, normal_axis
from icosa.frontend.onnx_types import REAL_TYPES
from icosa.frontend.onnx_widths import unsigned, within, wrapped, wrapped_if_needed
from icosa.frontend.tensors import integer_range, ir_dtype, type_name
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32

_EXACT_IN_FLOAT = 1 << 24


def as_type(x: Node, dtype: str) -> Node:
    """An integer that has only passed through a float, as a class label may, is that integer again."""
    if x.dtype == dtype:
        return x
    source = x.inputs[0] if x.op == "reshape" else x
    if source.op == "to_float" and within(source.inputs[0], -_EXACT_IN_FLOAT, _EXACT_IN_FLOAT):
        return build.reshape(source.inputs[0], *x.shape)
    return make("to_float" if dtype == F32 else "to_int", x)


def plus(x: Node, bias: Node | None) -> Node:
    return x + bias if bias else x


@converts(*"Add Sub Mul Neg Abs Sqrt Exp Log Tanh Sigmoid Softplus Erf Sin Cos Atan Asinh".split())  # noqa: SIM905
@converts("Floor", "Round", "Less", "Equal")
def _same_name(call: Call) -> Node:
    return make(call.op.lower(), *call.operands)


@converts("Expm1", "Log1p", "Sinh")
def _exact_near_zero(call: Call) -> Node:
    """Expands functions whose formulas cancel near zero. The lowering detects that, and uses a line there."""
    x = call[0]
    if x.data is not None:  # it would be folded in float32
        with np.errstate(all="ignore"):
            return constant(getattr(np, call.op.lower())(x.array), x.name)
    if call.op == "Expm1":
        return make("exp", x) - 1
    if call.op == "Log1p":
        return make("log", x + 1)
    return (make("exp", x) - make("exp", -x)) * 0.5


def _cosine_from_sine(x: Node) -> Node:
    return make("sqrt", (1 - x) * (1 + x))


def _leak(x: Node, slope: Node | float) -> Node:
    return build.maximum(x, 0) + build.minimum(x, 0) * slope


def _elu(x: Node, alpha: float) -> Node:
    return build.maximum(x, 0) + (make("exp", build.minimum(x, 0)) - 1) * alpha


CONVERTERS.update(
    {
        "Acos": lambda c: make("atan", make("sqrt", (1 - c[0]) / (1 + c[0]))) * 2,
        "Acosh": lambda c: make("asinh", make("sqrt", c[0] - 1) * make("sqrt", c[0] + 1)),
        "Asin": lambda c: make("atan", c[0] / _cosine_from_sine(c[0])),
        "Atanh": lambda c: make("asinh", c[0] / _cosine_from_sine(c[0])),
        "Tan": lambda c: make("sin", c[0]) / make("cos", c[0]),
        "And": lambda c: build.minimum(c[0], c[1]),
        "Ceil": lambda c: -make("floor", -c[0]),
        "Cosh": lambda c: (make("exp", c[0]) + make("exp", -c[0])) * 0.5,
        "Elu": lambda c: _elu(c[0], c.get("alpha", 1.0)),
        "Greater": lambda c: c[0] > c[1],
        "GreaterOrEqual": lambda c: 1 - (c[0] < c[1]),
        "HardSigmoid": lambda c: build.clamp(c[0] * c.get("alpha", 0.2) + c.get("beta", 0.5), 0, 1),
        "Identity": lambda c: [c.operands[0]],
        "IsInf": lambda c: (
            make("equal", c[0], math.inf) * c.get("detect_positive", 1)
            + make("equal", c[0], -math.inf) * c.get("detect_negative", 1)
        ),
        "IsNaN": lambda c: 1 - make("equal", c[0], c[0]),
        "LeakyRelu": lambda c: _leak(c[0], c.get("alpha", 0.01)),
        "LessOrEqual": lambda c: 1 - (c[0] > c[1]),
        "Max": lambda c: reduce(build.maximum, c.operands),
        "Mean": lambda c: reduce(Node.__add__, c.operands) / len(c.operands),
        "Min": lambda c: reduce(build.minimum, c.operands),
        "Not": lambda c: 1 - c[0],
        "Or": lambda c: build.maximum(c[0], c[1]),
        "PRelu": lambda c: _leak(c[0], c[1]),
        "Reciprocal": lambda c: 1 / c[0],
        "Relu": lambda c: build.maximum(c[0], 0),
        "Sign": lambda c: as_type((c[0] > 0) - (c[0] < 0), c[0].dtype),
        "Softsign": lambda c: c[0] / (1 + abs(c[0])),
        "Sum": lambda c: reduce(Node.__add__, c.operands),
        "Where": lambda c: build.select(c[0], c[1], c[2]),
        "Xor": lambda c: abs(c[0] - c[1]),
    }
)


@converts("Pow")
def _pow(call: Call) -> Node:
    x, power = call[0], as_type(call[1], F32)
    if power.data is not None and power.size == 1 and len(power.shape) <= len(x.shape) and power.array.item() == 2:
        return x * x
    if x.dtype != F32:
        raise UnsupportedError("an integer power")
    if len({y for y in (x, power) if y.data is None or y.size > 1}) < 2 or all(y.data is not None for y in (x, power)):
        return make("pow", x, power)
    size = make("exp", make("log", abs(x)) * power)
    is_odd = 1 - make("equal", make("floor", power * 0.5) * 2, power)
    return build.select(make("equal", power, 0), 1, build.select(build.minimum(x < 0, is_odd), -size, size))


@converts("Clip")
def _clip(call: Call) -> Node:
    x = call[0]
    for position, attribute, bound in ((1, "min", build.maximum), (2, "max", build.minimum)):
        limit = call.optional(position) or call.get(attribute)
        if limit is not None:
            x = bound(x, limit)
    return x


def _cast_to(x: Node, source: int | None, target: int) -> Node:
    if target == TensorProto.BOOL:
        return x if within(x, 0, 1) else 1 - make("equal", x, 0)
    if ir_dtype(target) == F32:
        y = as_type(unsigned(x) if source == TensorProto.UINT64 else x, F32)
        if target not in REAL_TYPES:
            raise UnsupportedError(f"a cast to {type_name(target)}", reads=[] if y.data is not None else [y])
        return y
    y = as_type(x, ir_dtype(target))
    if x.dtype == F32 and integer_range(target)[1] < 127:  # ONNX Runtime rounds, and ONNX's evaluator truncates
        raise UnsupportedError(f"a cast of a float to {type_name(target)}, whose rounding is not specified", reads=[y])
    if x.dtype == F32:  # the cast of a float outside the type's range is undefined
        return wrapped_if_needed(y, target, may_be_negative=False)
    if source in (TensorProto.UINT32, TensorProto.UINT64):
        return wrapped(y, target)
    return wrapped_if_needed(y, target, may_be_negative=True)


@converts("Cast", "CastLike")
def _cast(call: Call) -> Node:
    call.ignore("saturate", "round_mode")  # they only apply to 8-bit floats, which are refused
    if call.op == "Cast":
        target = call.get("to")
    else:
        target = call.element_type(1) or (TensorProto.FLOAT if call[1].dtype == F32 else TensorProto.INT64)
    return call.types.assign(_cast_to(call[0], call.element_type(0), target), target)


@converts("Dropout")
def _dropout(call: Call) -> list[Node]:
    call.ignore("ratio", "seed")  # they only apply in training
    if any(call.integers(2) or ()):
        raise UnsupportedError("dropout in training mode")
    kept = constant(1 if call.opset >= 10 else 1.0)  # the mask had the data's type before it was boolean
    return [call[0], build.broadcast(kept, call[0].shape)]


def mean(x: Node, axes: list[int]) -> Node:
    if x.dtype != F32:
        raise UnsupportedError("an integer mean")
    return build.reduce_sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _l2_norm(x: Node, axes: list[int]) -> Node:
    if x.dtype != F32:
        raise UnsupportedError("an integer norm")
    return make("sqrt", build.reduce_sum(x * x, axes))


def _log_sum(x: Node, axes: list[int]) -> Node:
    if x.dtype != F32:
        raise UnsupportedError("an integer logarithm")
    return make("log", build.reduce_sum(x, axes))


def _log_of_total(shifted: Node, axes: list[int]) -> Node:
    """The log-sum-exp of values whose largest is 0."""
    return make("log", build.reduce_sum(make("exp", shifted), axes))


def _log_sum_exp(x: Node, axes: list[int]) -> Node:
    real = as_type(x, F32)
    peak = build.reduce_max(real, axes)
    y = peak + _log_of_total(real - peak, axes)
    if x.dtype != F32:
        raise UnsupportedError("an integer log-sum-exp", reads=[as_type(y, x.dtype)])
    return y


def product(x: Node, axes: list[int]) -> Node:
    """Multiplies the two halves of each axis, until one element is left."""
    for axis in axes:
        if not x.shape[axis]:
            raise UnsupportedError("a product of no elements")
        while (size := x.shape[axis]) > 1:
            first, second, odd = (build.sliced(x, axis, *ends) for ends in pairwise((0, size // 2, size & ~1, size)))
            x = build.concat([first * second, odd], axis)
    return x


REDUCTIONS: dict[str, Callable[[Node, list[int]], Node]] = {
    "ReduceL1": lambda x, axes: build.reduce_sum(abs(x), axes),
    "ReduceL2": _l2_norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": build.reduce_max,
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: -build.reduce_max(-x, axes),
    "ReduceProd": product,
    "ReduceSum": build.reduce_sum,
    "ReduceSumSquare": lambda x, axes: build.reduce_sum(x * x, axes),
}


def _drop_axes(call: Call, x: Node, axes: list[int]) -> Node:
    return x if call.get("keepdims", 1) else build.reshape(x, *(n for a, n in enumerate(x.shape) if a not in axes))


@converts(*REDUCTIONS)
def _reduction(call: Call) -> Node:
    rank, dynamic = len(call[0].shape), call.optional(1)
    if dynamic and dynamic.data is None:
        whole = build.broadcast(call[0], (1, *call[0].shape))
        raise UnsupportedError(
            "axes that depend on the data", reads=[REDUCTIONS[call.op](whole, list(range(rank + 1)))]
        )
    default = [] if call.get("noop_with_empty_axes") else range(rank)
    given = call.integers(1, "axes") or default
    axes = sorted(normal_axis(axis, rank) for axis in given)
    return _drop_axes(call, REDUCTIONS[call.op](call[0], axes), axes)


@converts("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Node:
    x = call[0]
    axes = [call.axis(-1)] if call.opset >= 13 else list(range(call.axis(1), len(x.shape)))
    shifted = x - build.reduce_max(x, axes)
    if call.op == "LogSoftmax":
        return shifted - _log_of_total(shifted, axes)
    weights = make("exp", shifted)
    return weights / build.reduce_sum(weights, axes)


def top_indices(x: Node, axis: int, k: int, largest: bool) -> Node:
    return build.move_axis(make("top_k", build.move_axis(x if largest else -x, axis, -1), k=k), -1, axis)


@converts("TopK")
def _top_k(call: Call) -> list[Node]:
    call.ignore("sorted")  # without it, any order will do
    axis, (k,) = call.axis(-1), call.integers(1, "k") or []
    indices = top_indices(call[0], axis, k, call.get("largest", 1))
    return [make("take_along", call[0], indices, axis=axis), indices]


@converts("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Node:
    x, axis = call[0], call.axis(0)
    last, from_end = x.shape[axis] - 1, call.get("select_last_index")
    x = build.take(x, np.arange(last, -1, -1), axis) if from_end else x
    index = top_indices(x, axis, 1, call.op == "ArgMax")
    return _drop_axes(call, last - index if from_end else index, [axis])


@converts("Hardmax")
def _hardmax(call: Call) -> Node:
    """Before opset 13, the axes from `axis` on count as one."""
    x, axis = call[0], call.axis(-1 if call.opset >= 13 else 1)
    rows = x if call.opset >= 13 else build.reshape(x, *x.shape[:axis], -1)
    places = np.arange(rows.shape[axis]).reshape(-1, *(1,) * (len(rows.shape) - axis - 1))
    hot = make("equal", top_indices(rows, axis, 1, largest=True), constant(places))
    return build.reshape(as_type(hot, x.dtype), *x.shape)
