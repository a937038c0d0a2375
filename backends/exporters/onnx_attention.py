"""Attention as ONNX: the float op, and its two integer products by shifts and adds. All places are computed."""

import numpy as np

from icosa.backends.exporters.onnx_builder import INT64, UINT64, Value
from icosa.backends.exporters.onnx_products import rounded_product
from icosa.backends.exporters.onnx_writer import Writer
from icosa.ir.graph import Node
from icosa.ir.ops import magnitude
from icosa.ir.ops.attention import FRACTION_BITS, FRACTIONS, GUARD_BITS, HALF_BITS, TOP_LEVEL

# Terms are laid out as `[batch, groups, heads, terms, columns]`.
_TERMS_AXIS, _COLUMNS_AXIS = 3, 4


def _halves(writer: Writer, cache: Node, axis: int, drop: int) -> Value:
    """The elements of a cache, laid out as terms. Its `axis`, counted without the batch, becomes twice as long."""
    words = writer.batched(cache).signed()
    halves = [(words << HALF_BITS).signed() >> (HALF_BITS + drop), words >> (HALF_BITS + drop)]
    groups, *sizes = (2 * size if own == axis else size for own, size in enumerate(cache.shape))
    pairs = writer.builder.concat([half.op("Unsqueeze", [axis + 2]) for half in halves], axis + 2)
    return pairs.reshape(0, groups, 1, *sizes)


def key_scores(writer: Writer, node: Node) -> Value:
    (query, cache), drop = node.inputs, int(node.attributes["drop"])
    largest_key, largest_query = 1 << (HALF_BITS - 1 - drop), magnitude(query.bounds)
    keys, factors = _halves(writer, cache, 1, drop), writer.batched(query).op("Unsqueeze", [_COLUMNS_AXIS])
    ranges = (-largest_key, largest_key), (-largest_query, largest_query)
    return rounded_product(keys, factors, ranges, 0, _COLUMNS_AXIS).sum(_TERMS_AXIS)


def value_sum(writer: Writer, node: Node) -> Value:
    builder, drop = writer.builder, int(node.attributes["drop"])
    weights = writer.batched(node.inputs[0]).op("Unsqueeze", [_COLUMNS_AXIS])
    shifts = builder.value(TOP_LEVEL) - (weights >> FRACTION_BITS)
    halves = (builder.value(1).to(UINT64) << shifts) >> 1
    terms = ((_halves(writer, node.inputs[1], 2, 0) << GUARD_BITS).signed() + halves.signed()) >> shifts
    largest = 1 << (HALF_BITS - 1 + GUARD_BITS)
    ranges = (-largest, largest), (FRACTIONS, 2 * FRACTIONS - 1)
    products = rounded_product(terms, (weights & FRACTIONS - 1) + FRACTIONS, ranges, 0, _COLUMNS_AXIS)
    exact = products.to(INT64).op("ReduceSum", [_TERMS_AXIS], keepdims=0)
    return exact.op("Add", builder.value((1 << drop) >> 1).to(INT64)).convert(UINT64) >> drop


def attention(writer: Writer, node: Node) -> Value:
    builder, (query, keys, values, bias, cap, count) = writer.builder, node.inputs
    scores = writer.batched(query).op("MatMul", writer.batched(keys).transpose(0, 2, 3, 1))
    if cap.array:
        scores = scores.op("Tanh").op("Mul", builder.constant(cap.array))
    is_live = builder.compare("Less", builder.range(0, keys.shape[0]), writer.aligned(count, 3))
    scores = builder.where(is_live, scores.op("Add", writer.aligned(bias, 3)), builder.constant(np.float32(-np.inf)))
    return scores.op("Softmax").op("MatMul", writer.batched(values).transpose(0, 2, 1, 3))
