"""Converters for quantised ops, as the float arithmetic that they stand for."""

import numpy as np
from onnx import TensorProto

from icosa.frontend.converters import Call, UnsupportedError, as_op, converts, normal_axis
from icosa.frontend.onnx_arithmetic import as_type
from icosa.frontend.tensors import integer_range, ir_dtype
from icosa.ir import build
from icosa.ir.graph import Node, make
from icosa.ir.types import F32, I32


def _along(parameter: Node, x: Node, axis: int, block: int = 0) -> Node:
    """Reshapes a scale or zero point to broadcast along its axis of `x`."""
    parameter = as_type(parameter, F32)
    if parameter.size == 1:
        return build.reshape(parameter)
    axis = normal_axis(axis, len(x.shape))
    if block:
        return build.take(parameter, np.arange(x.shape[axis]) // block, axis)
    return build.reshape(parameter, -1, *(1,) * (len(x.shape) - axis - 1)) if len(parameter.shape) == 1 else parameter


def dequantised(x: Node, scale: Node | None, zero: Node | None, axis: int = 1, block: int = 0) -> Node:
    y = as_type(x, F32) - _along(zero, x, axis, block) if zero else as_type(x, F32)
    return y * _along(scale, x, axis, block) if scale else y


def _quantised(x: Node, scale: Node, zero: Node | None, kind: int | None, axis: int = 1, block: int = 0) -> Node:
    """Quantises `x`, and saturates it to the type `kind`."""
    y = x / _along(scale, x, axis, block)
    if not kind or ir_dtype(kind) == F32:
        raise UnsupportedError("a float or unknown target type", reads=[as_type(y, zero.dtype if zero else F32)])
    y = make("round", y) + _along(zero, x, axis, block) if zero else make("round", y)
    if y.data is not None:  # a served cast saturates, but a folded one overflows
        y = build.clamp(y, *integer_range(kind))
    return build.clamp(make("to_int", y), *integer_range(kind))


def requantised(call: Call, y: Node, position: int) -> Node:
    """Quantises a fused op's result, with the scale at operand `position` and the zero point after it.

    With no zero point, it has the type of the op's first operand.
    """
    kind = call.element_type(position + 1) or call.element_type(0)
    return call.types.assign(_quantised(y, call[position], call.optional(position + 1), kind), kind)


@converts("DequantizeLinear", "com.microsoft::DequantizeLinear")
def _dequantise(call: Call) -> Node:
    call.ignore("output_dtype")  # a float precision
    return dequantised(call[0], call[1], call.optional(2), call.get("axis", 1), call.get("block_size", 0))


@converts("QuantizeLinear", "com.microsoft::QuantizeLinear")
def _quantise(call: Call) -> Node:
    call.ignore("precision")  # a float precision
    call.ignore("saturate")  # it only applies to 8-bit floats, which are refused
    zero = call.optional(2)
    kind = call.get("output_dtype") or (call.element_type(2) if zero else TensorProto.UINT8)
    y = _quantised(as_type(call[0], F32), call[1], zero, kind, call.get("axis", 1), call.get("block_size", 0))
    return call.types.assign(y, kind)


@converts("DynamicQuantizeLinear")
def _dynamic_quantise(call: Call) -> list[Node]:
    x = call[0]
    high, low = (build.maximum(build.reshape(build.reduce_max(y, range(len(x.shape)))), 0) for y in (x, -x))
    scale = build.select(high + low > 0, (high + low) / 255, 1)
    zero = make("round", low / scale)
    y, zero = (build.clamp(make("to_int", value), 0, 255) for value in (make("round", x / scale) + zero, zero))
    return [y, scale, zero]


@converts("MatMulInteger", "ConvInteger")
def _integer_product(call: Call) -> Node:
    conv = call.op == "ConvInteger"
    x = dequantised(call[0], None, call.optional(2), -2)
    weights = dequantised(call[1], None, call.optional(3), 0 if conv else -1)
    return as_type(as_op(call, "Conv" if conv else "MatMul", x, weights), I32)


@converts("QLinearMatMul", "QLinearConv", "com.microsoft::QLinearAdd", "com.microsoft::QLinearMul")
def scaled_pair(call: Call) -> Node:
    op, axis = call.op.removeprefix("QLinear"), 0 if call.op == "QLinearConv" else -1
    x, weights = (
        dequantised(call[0], call[1], call.optional(2), -2),
        dequantised(call[3], call[4], call.optional(5), axis),
    )
    bias = call.optional(8)
    biases = [as_type(bias, F32) * call[1] * call[4]] if bias else []
    return requantised(call, as_op(call, op, x, weights, *biases), 6)
