"""Converters for elementwise ops, reductions and selection. Booleans are the integers 0 and 1."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from onnx import TensorProto, helper

from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError, converts, normal_axis
from icosa.ir import build
from icosa.ir.graph import Node, make
from icosa.ir.types import F32, I32


def _as(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else make("to_float" if dtype == F32 else "to_int", x)


@converts(*"Add Sub Mul Neg Abs Sqrt Exp Log Tanh Sigmoid Softplus Erf Sin Cos Atan Asinh Less Equal".split())  # noqa: SIM905
def _same_name(call: Call) -> Node:
    return make(call.op.lower(), *call.operands)


def _leak(x: Node, slope: Node | float) -> Node:
    return build.maximum(x, 0) + build.minimum(x, 0) * slope


def _elu(x: Node, alpha: float) -> Node:
    return build.maximum(x, 0) + (make("exp", build.minimum(x, 0)) - 1) * alpha


CONVERTERS.update(
    {
        "And": lambda c: build.minimum(c[0], c[1]),
        "Elu": lambda c: _elu(c[0], c.get("alpha", 1.0)),
        "Greater": lambda c: c[0] > c[1],
        "GreaterOrEqual": lambda c: 1 - (c[0] < c[1]),
        "HardSigmoid": lambda c: build.clamp(c[0] * c.get("alpha", 0.2) + c.get("beta", 0.5), 0, 1),
        "Identity": lambda c: c[0],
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
        "Sign": lambda c: _as((c[0] > 0) - (c[0] < 0), c[0].dtype),
        "Softsign": lambda c: c[0] / (1 + abs(c[0])),
        "Sum": lambda c: reduce(Node.__add__, c.operands),
        "Where": lambda c: build.select(c[0], c[1], c[2]),
        "Xor": lambda c: abs(c[0] - c[1]),
        "CastLike": lambda c: _as(c[0], c[1].dtype),
    }
)


@converts("Div")
def _div(call: Call) -> Node:
    if call[0].dtype != F32:
        raise UnsupportedError("integer division")
    return call[0] / call[1]


@converts("Pow")
def _pow(call: Call) -> Node:
    x, power = call[0], _as(call[1], F32)
    if power.data is not None and power.size == 1 and len(power.shape) <= len(x.shape) and power.array.item() == 2:
        return x * x
    if x.dtype != F32:
        raise UnsupportedError("an integer power")
    return make("pow", x, power)


@converts("Clip")
def _clip(call: Call) -> Node:
    x = call[0]
    for position, attribute, bound in ((1, "min", build.maximum), (2, "max", build.minimum)):
        limit = call.optional(position) or call.get(attribute)
        if limit is not None:
            x = bound(x, limit)
    return x


@converts("Cast")
def _cast(call: Call) -> Node:
    x, to = call[0], call.get("to")
    if to == TensorProto.BOOL:
        return x if x.proven and x.bounds[0] >= 0 and x.bounds[1] <= 1 else 1 - make("equal", x, 0)
    if to in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16):
        return _as(x, F32)
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind not in "iu":
        raise UnsupportedError(f"a cast to {dtype}")
    x = _as(x, I32)
    if dtype.itemsize < 4 and not (
        x.proven and np.iinfo(dtype).min <= x.bounds[0] <= x.bounds[1] <= np.iinfo(dtype).max
    ):
        raise UnsupportedError(f"a cast to {dtype} that may wrap around")
    return x


@converts("Dropout")
def _dropout(call: Call) -> Node:
    if any(call.integers(2) or ()):
        raise UnsupportedError("dropout in training mode")
    return call[0]


@converts("BatchNormalization")
def _batch_norm(call: Call) -> Node:
    if call.get("training_mode"):
        raise UnsupportedError("batch norm in training mode")
    x = call[0]
    gain, bias, mean, variance = (build.reshape(call[i], -1, *(1,) * (len(x.shape) - 2)) for i in range(1, 5))
    scale = gain / make("sqrt", variance + call.get("epsilon", 1e-5))
    return x * scale + (bias - mean * scale)


def _mean(x: Node, axes: list[int]) -> Node:
    if x.dtype != F32:
        raise UnsupportedError("an integer mean")
    return build.reduce_sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _log_sum_exp(x: Node, axes: list[int]) -> Node:
    peak = build.reduce_max(x, axes)
    return peak + make("log", build.reduce_sum(make("exp", x - peak), axes))


_REDUCTIONS: dict[str, Callable[[Node, list[int]], Node]] = {
    "ReduceL1": lambda x, axes: build.reduce_sum(abs(x), axes),
    "ReduceL2": lambda x, axes: make("sqrt", build.reduce_sum(x * x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": build.reduce_max,
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: -build.reduce_max(-x, axes),
    "ReduceSum": build.reduce_sum,
    "ReduceSumSquare": lambda x, axes: build.reduce_sum(x * x, axes),
}


def _drop_axes(call: Call, x: Node, axes: list[int]) -> Node:
    return x if call.get("keepdims", 1) else build.reshape(x, *(n for a, n in enumerate(x.shape) if a not in axes))


@converts(*_REDUCTIONS)
def _reduction(call: Call) -> Node:
    rank = len(call[0].shape)
    given = call.integers(1, "axes") or ([] if call.get("noop_with_empty_axes") else range(rank))
    axes = sorted(normal_axis(axis, rank) for axis in given)
    return _drop_axes(call, _REDUCTIONS[call.op](call[0], axes), axes)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Node:
    reduction = _REDUCTIONS["ReduceMax" if call.op == "GlobalMaxPool" else "ReduceMean"]
    return reduction(call[0], list(range(2, len(call[0].shape))))


@converts("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Node:
    x = call[0]
    axes = [call.axis(-1)] if call.opset >= 13 else list(range(call.axis(1), len(x.shape)))
    if call.op == "LogSoftmax":
        return x - _log_sum_exp(x, axes)
    weights = make("exp", x - build.reduce_max(x, axes))
    return weights / build.reduce_sum(weights, axes)


def _top_indices(x: Node, axis: int, k: int, largest: bool) -> Node:
    return build.move_axis(make("top_k", build.move_axis(x if largest else -x, axis, -1), k=k), -1, axis)


@converts("TopK")
def _top_k(call: Call) -> list[Node]:
    axis, (k,) = call.axis(-1), call.integers(1, "k") or []
    indices = _top_indices(call[0], axis, k, call.get("largest", 1))
    return [make("take_along", call[0], indices, axis=axis), indices]


@converts("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Node:
    if call.get("select_last_index"):
        raise UnsupportedError("ties to the last index")
    axis = call.axis(0)
    return _drop_axes(call, _top_indices(call[0], axis, 1, call.op == "ArgMax"), [axis])
