"""Converters for quantised ops, as the float arithmetic that they stand for."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError, converts
from icosa.frontend.onnx_arithmetic import as_type, rounded
from icosa.frontend.tensors import integer_range, ir_dtype
from icosa.ir import build
from icosa.ir.graph import Node, make
from icosa.ir.types import F32, I32


def _along(parameter: Node, x: Node, axis: int, block: int = 0) -> Node:
    """A scale or zero point, spread along its axis of `x`."""
    parameter = as_type(parameter, F32)
    if parameter.size == 1:
        return build.reshape(parameter)
    axis %= len(x.shape)
    if block:
        return build.take(parameter, np.arange(x.shape[axis]) // block, axis)
    return build.reshape(parameter, -1, *(1,) * (len(x.shape) - axis - 1)) if len(parameter.shape) == 1 else parameter


def dequantised(x: Node, scale: Node | None, zero: Node | None, axis: int = 1, block: int = 0) -> Node:
    y = as_type(x, F32) - _along(zero, x, axis, block) if zero else as_type(x, F32)
    return y * _along(scale, x, axis, block) if scale else y


def quantised(call: Call, x: Node, position: int) -> Node:
    """`x` on the grid of the scale at `position`, and of the zero point after it."""
    axis, block, zero = call.get("axis", 1), call.get("block_size", 0), call.optional(position + 1)
    kind = call.get("output_dtype") or (call.element_type(position + 1) if zero else TensorProto.UINT8)
    y = x / _along(call[position], x, axis, block)
    if not kind or ir_dtype(kind) == F32:
        raise UnsupportedError("a float or unknown target type", reads=[as_type(y, zero.dtype if zero else F32)])
    y = rounded(y) + _along(zero, x, axis, block) if zero else rounded(y)
    return build.clamp(make("to_int", y), *integer_range(kind))


def as_op(call: Call, op: str, *operands: Node | None) -> Node:
    """Another op's converter, with this call's attributes."""
    y = CONVERTERS[op](replace(call, op=op, operands=operands, results=1))
    return y if isinstance(y, Node) else y[0]


@converts("DequantizeLinear", "com.microsoft::DequantizeLinear")
def _dequantise(call: Call) -> Node:
    return dequantised(call[0], call[1], call.optional(2), call.get("axis", 1), call.get("block_size", 0))


@converts("QuantizeLinear", "com.microsoft::QuantizeLinear")
def _quantise(call: Call) -> Node:
    return quantised(call, as_type(call[0], F32), 1)


@converts("DynamicQuantizeLinear")
def _dynamic_quantise(call: Call) -> list[Node]:
    x = call[0]
    high, low = (build.maximum(build.reshape(build.reduce_max(y, range(len(x.shape)))), 0) for y in (x, -x))
    scale = build.select(high + low > 0, (high + low) / 255, 1)
    zero = rounded(low / scale)
    y, zero = (build.clamp(make("to_int", value), 0, 255) for value in (rounded(x / scale) + zero, zero))
    return [y, scale, zero]


@converts("MatMulInteger", "ConvInteger")
def _integer_product(call: Call) -> Node:
    conv = call.op == "ConvInteger"
    x = dequantised(call[0], None, call.optional(2), -2)
    weights = dequantised(call[1], None, call.optional(3), 0 if conv else -1)
    return as_type(as_op(call, "Conv" if conv else "MatMul", x, weights), I32)


@converts("QLinearMatMul", "QLinearConv", "com.microsoft::QLinearAdd", "com.microsoft::QLinearMul")
def _scaled_pair(call: Call) -> Node:
    op, axis = call.op.removeprefix("QLinear"), 0 if call.op == "QLinearConv" else -1
    x, weights = (
        dequantised(call[0], call[1], call.optional(2), -2),
        dequantised(call[3], call[4], call.optional(5), axis),
    )
    bias = call.optional(8)
    biases = [as_type(bias, F32) * call[1] * call[4]] if bias else []
    return quantised(call, as_op(call, op, x, weights, *biases), 6)
