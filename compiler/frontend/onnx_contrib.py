"""Converters for ONNX Runtime's common fused ops. Any other op of its domain is `unverified`."""

import math
from collections.abc import Callable

import numpy as np

from icosa.frontend.converters import Call, Converter, UnsupportedError, converts, stand_in
from icosa.frontend.onnx_arithmetic import mean, normalised
from icosa.frontend.onnx_contraction import matmul
from icosa.frontend.onnx_quantised import as_op, dequantised, quantised
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32, Type


def _contrib(*ops: str) -> Callable[[Converter], Converter]:
    return converts(*(f"com.microsoft::{op}" for op in ops))


def _plus(x: Node, bias: Node | None) -> Node:
    return x + bias if bias else x


@_contrib("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
def _gelu(call: Call) -> Node:
    x = _plus(call[0], call.optional(1))
    if call.op == "QuickGelu":
        return x * make("sigmoid", x * call.get("alpha", 1.702))
    if call.op == "FastGelu":
        return x * (make("tanh", x * (x * x * 0.035677408 + 0.7978845608)) + 1) * 0.5
    return x * (make("erf", x * math.sqrt(0.5)) + 1) * 0.5


def _norm(call: Call, x: Node, gain: Node, bias: Node | None) -> Node:
    axes = list(range(call.axis(-1, len(x.shape)), len(x.shape)))
    centred = x if "Simplified" in call.op else x - mean(x, axes)
    return _plus(normalised(centred, axes, call.get("epsilon", 1e-12 if call.op[:4] == "Skip" else 1e-5)) * gain, bias)


@converts("SimplifiedLayerNormalization")
def _simplified_norm(call: Call) -> Node:
    return _norm(call, call[0], call[1], None)


@_contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_norm(call: Call) -> list[Node]:
    simplified = "Simplified" in call.op
    x = _plus(call[0] + call[1], call.optional(3 if simplified else 4))
    unused = stand_in([x], Type(F32, ()), f"a training result of {call.op}", "unsupported")
    return [_norm(call, x, call[2], None if simplified else call.optional(3)), unused, unused, x]


@_contrib("EmbedLayerNormalization")
def _embed_norm(call: Call) -> Node:
    places = call.optional(8) or constant(np.arange(call[0].shape[1]))
    x = build.take(call[2], call[0]) + build.take(call[3], places)
    segments = call.optional(1)
    return _norm(call, x + build.take(call[4], segments) if segments else x, call[5], call[6])


@_contrib("FusedGemm", "FusedConv")
def _fused(call: Call) -> Node:
    y = _plus(as_op(call, call.op.removeprefix("Fused"), *call.operands[:3]), call.optional(3))
    y = as_op(call, call.get("activation", "Identity"), y)
    if any(name.startswith("activation_") for name in call.attributes):
        raise UnsupportedError("an activation with parameters", reads=[y])
    return y


@_contrib("FusedMatMul", "TransposeMatMul")
def _fused_matmul(call: Call) -> Node:
    a, b = (
        build.move_axis(x, 0, -2) if call.get(f"transBatch{n}") else x for x, n in zip(call.operands, "AB", strict=True)
    )
    a, b = (build.move_axis(x, -1, -2) if call.get(f"trans{n}") else x for x, n in zip((a, b), "AB", strict=True))
    return matmul(a, b) * float(call.get("alpha", 1.0))


@_contrib("DynamicQuantizeMatMul")
def _dynamic_matmul(call: Call) -> Node:
    return _plus(matmul(call[0], dequantised(call[1], call[2], call.optional(3), -1)), call.optional(4))


@_contrib("MatMulIntegerToFloat")
def _matmul_to_float(call: Call) -> Node:
    x, weights = (dequantised(call[i], call[i + 2], call.optional(i + 4), i - 2) for i in (0, 1))
    return _plus(matmul(x, weights), call.optional(6))


@_contrib("QGemm")
def _quantised_gemm(call: Call) -> Node:
    weights = dequantised(call[3], call[4], call.optional(5), 0 if call.get("transB") else 1)
    y, bias = as_op(call, "Gemm", dequantised(call[0], call[1], call[2]), weights), call.optional(6)
    y = y + dequantised(bias, call[1] * call[4] * call.get("alpha", 1.0), None, -1) if bias else y
    return quantised(call, y, 7) if call.optional(7) else y


@_contrib("QLinearSigmoid", "QLinearSoftmax", "QLinearLeakyRelu", "QLinearGlobalAveragePool", "QLinearAveragePool")
def _quantised_function(call: Call) -> Node:
    x = dequantised(call[0], call[1], call.optional(2))
    y = quantised(call, as_op(call, call.op.removeprefix("QLinear"), x), 3)
    if call.get("channels_last") or call.get("opset", call.opset) // 13 != call.opset // 13:
        raise UnsupportedError("another layout", reads=[y])
    return y


@_contrib("MatMulNBits")
def _matmul_n_bits(call: Call) -> Node:
    bits, inputs, outputs, block = call.get("bits", 4), call.get("K"), call.get("N"), call.get("block_size")

    def unpacked(packed: Node) -> Node:
        fields = packed.array.astype(np.uint8).reshape(outputs, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return constant((fields & (1 << bits) - 1).reshape(outputs, -1), packed.name, F32)

    if 8 % bits or call.optional(4):
        raise UnsupportedError("grouped indices, or bits that fill no byte", reason="unknown")
    zero = call.optional(3) or constant(2.0 ** (bits - 1))
    zero = unpacked(zero) if zero.dtype != F32 else build.reshape(zero, outputs if zero.shape else 1, -1)
    weights = dequantised(
        build.sliced(unpacked(call[1]), 1, 0, inputs), build.reshape(call[2], outputs, -1), zero, 1, block
    )
    return _plus(matmul(call[0], build.transpose(weights, 1, 0)), call.optional(5))


@_contrib("BiasSoftmax")
def _bias_softmax(call: Call) -> Node:
    raise UnsupportedError(reads=[as_op(call, "Softmax", call[0])])


@_contrib("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention", "PackedAttention", "PagedAttention")
def _attention(call: Call) -> Node:
    """It is never lawful, so it is only taken as far as the rules need: projections, scores and a softmax."""
    x = dequantised(call[0], None, None)
    projects = call.op in ("Attention", "QAttention", "PackedAttention")
    y = matmul(x, dequantised(call[1], None, None)) if projects else x
    heads = stand_in([y], Type(F32, (2, x.shape[-1] // call.get("num_heads"))))
    weights = make("exp", matmul(heads, build.transpose(heads, 1, 0)))
    raise UnsupportedError(reads=[stand_in([weights / build.reduce_sum(weights, [1])], x.type)])
