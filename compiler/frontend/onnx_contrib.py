"""Converters for ONNX Runtime's common fused ops. Any other op of its domain is `unverified`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from icosa.frontend.converters import (
    CONVERTERS,
    Call,
    Converter,
    UnsupportedError,
    as_op,
    converts,
    normal_axis,
    stand_in,
)
from icosa.frontend.onnx_activations import activation_named
from icosa.frontend.onnx_arithmetic import REDUCTIONS, plus
from icosa.frontend.onnx_contraction import matmul
from icosa.frontend.onnx_norms import normalised, standardised, trailing_axes
from icosa.frontend.onnx_quantised import dequantised, requantised, scaled_pair
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32, Type


def _contrib[Registered: Converter](*ops: str) -> Callable[[Registered], Registered]:
    return converts(*(f"com.microsoft::{op}" for op in ops))


@_contrib("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
def _gelu(call: Call) -> Node:
    x = plus(call[0], call.optional(1))
    if call.op == "QuickGelu":
        return x * make("sigmoid", x * call.get("alpha", 1.702))
    if call.op == "FastGelu":
        return x * (make("tanh", x * (x * x * 0.035677408 + 0.7978845608)) + 1) * 0.5
    return x * (make("erf", x * math.sqrt(0.5)) + 1) * 0.5


def _last_axis_norm(call: Call, x: Node, gain: Node, bias: Node | None, centred: bool = True) -> Node:
    """The norm in the fused transformer ops, whose default epsilon is not that of LayerNormalization."""
    norm = standardised if centred else normalised
    return plus(norm(x, [len(x.shape) - 1], call.get("epsilon", 1e-12)) * gain, bias)


@converts("SimplifiedLayerNormalization")
def _simplified_norm(call: Call) -> Node:
    call.ignore("stash_type")  # a float precision
    return normalised(call[0], trailing_axes(call), call.get("epsilon", 1e-5)) * call[1]


@_contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_norm(call: Call) -> list[Node]:
    simplified = "Simplified" in call.op
    x = plus(call[0] + call[1], call.optional(3 if simplified else 4))
    unused = stand_in([x], Type(F32, ()), f"a training result of {call.op}", "unsupported")
    y = _last_axis_norm(call, x, call[2], None if simplified else call.optional(3), centred=not simplified)
    return [y, unused, unused, x]


@_contrib("EmbedLayerNormalization")
def _embed_norm(call: Call) -> list[Node]:
    """Its second result counts each row's tokens that the mask keeps."""
    call.ignore("mask_index_type")  # it only says whether there is that result
    places = call.optional(8) or constant(np.arange(call[0].shape[1]))
    x = build.take(call[2], call[0]) + build.take(call[3], places)
    segments = call.optional(1)
    x = x + build.take(call[4], segments) if segments else x
    mask = call.optional(7) or constant(np.zeros(call[0].shape, np.int64))
    lengths = build.reshape(build.reduce_sum(make("equal", mask, 1), [1]), -1)
    return [_last_axis_norm(call, x, call[5], call[6]), call.types.assign(lengths, TensorProto.INT32), x]


@_contrib("FusedGemm")
def _fused_gemm(call: Call) -> Node:
    activation = activation_named(call.get("activation", "Identity"))
    values = {name: call.get(f"activation_{name}") for name in activation.parameters}
    given = {name: value for name, value in values.items() if value is not None}
    return activation.apply(call, as_op(call, "Gemm", *call.operands), given)


@_contrib("FusedConv")
def _fused_conv(call: Call) -> Node:
    activation = activation_named(call.get("activation", "Identity"))
    given = dict(zip(activation.parameters, call.get("activation_params", []), strict=False))
    return activation.apply(call, plus(as_op(call, "Conv", *call.operands[:3]), call.optional(3)), given)


@_contrib("FusedMatMul", "TransposeMatMul")
def _fused_matmul(call: Call) -> Node:
    a, b = (
        build.move_axis(x, 0, -2) if call.get(f"transBatch{n}") else x for x, n in zip(call.operands, "AB", strict=True)
    )
    a, b = (build.move_axis(x, -1, -2) if call.get(f"trans{n}") else x for x, n in zip((a, b), "AB", strict=True))
    return matmul(a, b) * float(call.get("alpha", 1.0))


@_contrib("DynamicQuantizeMatMul")
def _dynamic_matmul(call: Call) -> Node:
    return plus(matmul(call[0], dequantised(call[1], call[2], call.optional(3), -1)), call.optional(4))


@_contrib("MatMulIntegerToFloat")
def _matmul_to_float(call: Call) -> Node:
    x, weights = (dequantised(call[i], call[i + 2], call.optional(i + 4), i - 2) for i in (0, 1))
    return plus(matmul(x, weights), call.optional(6))


@_contrib("QGemm")
def _quantised_gemm(call: Call) -> Node:
    weights = dequantised(call[3], call[4], call.optional(5), 0 if call.get("transB") else 1)
    y, bias = as_op(call, "Gemm", dequantised(call[0], call[1], call[2]), weights), call.optional(6)
    y = y + dequantised(bias, call[1] * call[4] * call.get("alpha", 1.0), None, -1) if bias else y
    return requantised(call, y, 7) if call.optional(7) else y


@_contrib("QLinearSigmoid", "QLinearLeakyRelu")
def _quantised_function(call: Call) -> Node:
    x = dequantised(call[0], call[1], call.optional(2))
    return requantised(call, as_op(call, call.op.removeprefix("QLinear"), x), 3)


@_contrib("QLinearSoftmax")
def _quantised_softmax(call: Call) -> Node:
    """Softmax in the opset that an attribute names. Here the default axis is the last in every opset."""
    return _quantised_function(replace(call.with_defaults(axis=-1), opset=call.get("opset", call.opset)))


def _channels_last(call: Call, converter: Converter) -> Node:
    """Runs a converter that takes and gives its channels first."""
    x = call.types.assign(build.move_axis(call[0], -1, 1), call.element_type(0))
    y = converter(replace(call, operands=[x, *call.operands[1:]]))
    first = y if isinstance(y, Node) else y[0]
    return call.types.assign(build.move_axis(first, 1, -1), call.types.of(first) or call.element_type(0))


@_contrib("QLinearGlobalAveragePool", "QLinearAveragePool", "QLinearConv")
def _quantised_window(call: Call) -> Node:
    converter = scaled_pair if call.op == "QLinearConv" else _quantised_function
    return _channels_last(call, converter) if call.get("channels_last") else converter(call)


@_contrib("NhwcMaxPool")
def _max_pool_with_channels_last(call: Call) -> Node:
    return _channels_last(call, CONVERTERS["MaxPool"])


def _dequantised_from(call: Call, first: int) -> Node:
    """The operand at `first`, with the scale and zero point that follow it."""
    return dequantised(call[first], call[first + 1], call.optional(first + 2))


@_contrib("QLinearConcat")
def _quantised_concat(call: Call) -> Node:
    parts = (_dequantised_from(call, first) for first in range(2, len(call.operands), 3))
    return requantised(call, as_op(call, "Concat", *parts), 0)


@_contrib("QLinearWhere")
def _quantised_where(call: Call) -> Node:
    return requantised(call, build.select(call[0], _dequantised_from(call, 1), _dequantised_from(call, 4)), 7)


@_contrib("MatMulInteger16")
def _matmul_of_16_bits(call: Call) -> Node:
    return call.types.assign(as_op(call, "MatMulInteger", call[0], call[1]), TensorProto.INT32)


@_contrib("DynamicQuantizeLSTM")
def _quantised_lstm(call: Call) -> Sequence[Node]:
    """An LSTM whose weights are transposed, with a scale for each direction, or for each of its outputs too."""

    def weights(position: int, parameters: int) -> Node:
        scale, zero = (build.reshape(call[i], call[position].shape[0], 1, -1) for i in (parameters, parameters + 1))
        return build.transpose(dequantised(call[position], scale, zero), 0, 2, 1)

    operands = [call[0], weights(1, 8), weights(2, 10), *call.operands[3:8]]
    results = CONVERTERS["LSTM"](replace(call, op="LSTM", operands=operands))
    assert not isinstance(results, Node)
    return results


@_contrib("GatherBlockQuantized")
def _quantised_gather(call: Call) -> Node:
    """Bytes hold several values along the last axis, from their low bits up. Their zero point is half their range."""
    table, zero, bits = call[0], call.optional(3), call.get("bits", 4)
    if call.element_type(0) == TensorProto.UINT8:
        table = _unpacked(table, bits)
        middle, last = constant(2.0 ** (bits - 1)), len(table.shape) - 1
        zero = build.sliced(_unpacked(zero, bits), last, 0, call[2].shape[-1]) if zero else middle
    values = dequantised(table, call[2], zero, call.get("quantize_axis", 1), call.get("block_size", 128))
    return build.take(values, call[1], normal_axis(call.get("gather_axis", 0), len(values.shape)))


@_contrib("CDist")
def _distances(call: Call) -> Node:
    (a, b), metric = call.operands, call.get("metric", "sqeuclidean")
    if metric not in ("euclidean", "sqeuclidean"):
        raise UnsupportedError(f"the metric {metric}")
    differences = build.reshape(a, a.shape[0], 1, -1) - b
    norm = REDUCTIONS["ReduceL2" if metric == "euclidean" else "ReduceSumSquare"]
    return build.reshape(norm(differences, [2]), a.shape[0], -1)


def _unpacked(packed: Node, bits: int) -> Node:
    """The fields of each byte, from its low bits up, along the last axis."""
    fields = packed.array.astype(np.uint8)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return constant((fields & (1 << bits) - 1).reshape(*packed.shape[:-1], -1), packed.name, F32)


@_contrib("MatMulNBits")
def _matmul_n_bits(call: Call) -> Node:
    call.ignore("accuracy_level")  # the least precision that the activations may have
    bits, inputs, outputs, block = call.get("bits", 4), call.get("K"), call.get("N"), call.get("block_size")

    def unpacked(packed: Node) -> Node:
        return _unpacked(build.reshape(packed, outputs, -1), bits)

    if 8 % bits or call.optional(4):
        raise UnsupportedError("grouped indices, or a bit width that does not divide a byte", reason="unknown")
    if call.get("weight_prepacked"):
        raise UnsupportedError("weights in a kernel's own layout", reason="unknown")
    zero = call.optional(3) or constant(2.0 ** (bits - 1))
    zero = unpacked(zero) if zero.dtype != F32 else build.reshape(zero, outputs if zero.shape else 1, -1)
    weights = dequantised(
        build.sliced(unpacked(call[1]), 1, 0, inputs), build.reshape(call[2], outputs, -1), zero, 1, block
    )
    return plus(matmul(call[0], build.transpose(weights, 1, 0)), call.optional(5))


@_contrib("BiasSoftmax")
def _bias_softmax(call: Call) -> Node:
    raise UnsupportedError(reads=[as_op(call, "Softmax", call[0])])


@_contrib("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention", "PackedAttention", "PagedAttention")
def _attention(call: Call) -> Node:
    """Imports only what the rules need to refuse attention: the projections, the scores and a softmax."""
    x = dequantised(call[0], None, None)
    projects = call.op in ("Attention", "QAttention", "PackedAttention")
    y = matmul(x, dequantised(call[1], None, None)) if projects else x
    heads = stand_in([y], Type(F32, (2, x.shape[-1] // call.get("num_heads"))))
    weights = make("exp", matmul(heads, build.transpose(heads, 1, 0)))
    raise UnsupportedError(reads=[stand_in([weights / build.reduce_sum(weights, [1])], x.type)])
