"""Converters for the preprocessing and linear models of `ai.onnx.ml`, and what its classifiers share.

Where ONNX's text leaves the result open, these give what ONNX Runtime gives. Strings and ZipMap never reach them:
`onnx_plain.py` has replaced those.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from icosa.frontend.converters import Call, Converter, UnsupportedError, as_op, converts
from icosa.frontend.onnx_arithmetic import REDUCTIONS, as_type, top_indices
from icosa.frontend.onnx_contraction import matmul
from icosa.frontend.onnx_layout import pad
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32, I32, Array

_NEARLY_ZERO = 1e-7  # SOFTMAX_ZERO leaves out a score that is no larger


def converts_ml[Registered: Converter](*ops: str) -> Callable[[Registered], Registered]:
    return converts(*(f"ai.onnx.ml::{op}" for op in ops))


def numbers(call: Call, *names: str) -> Array:
    """The values of whichever of these attributes the node has, as a list or as a tensor. They may be none."""
    given = [value for value in map(call.get, names) if value is not None]
    values = next((x.array if isinstance(x, Node) else np.asarray(x) for x in given), np.zeros(0))
    if values.dtype.kind not in "fiu":
        raise UnsupportedError("strings")
    return values.ravel()


def floats(call: Call, name: str) -> Array:
    """A float attribute that may also be given as a tensor."""
    values = numbers(call, name, f"{name}_as_tensor").astype(np.float32)
    if np.isnan(values).any():
        raise ValueError(f"its {name} contain NaN")
    return values


def feature_rows(call: Call) -> Node:
    """The first operand as floats, `[rows, features]`."""
    x = as_type(call[0], F32)
    return x if len(x.shape) == 2 else build.reshape(x, -1, x.shape[-1] if x.shape else 1)


def _probit(p: Node) -> Node:
    """The normal quantile, by Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    x = p * 2 - 1
    logarithm = make("log", (1 - x) * (1 + x))
    middle = logarithm * 0.5 + 2 / (math.pi * 0.147)
    size = make("sqrt", build.maximum(make("sqrt", middle * middle - logarithm / 0.147) - middle, 0) * 2)
    return build.select(x < 0, -size, size)


def transformed(call: Call, scores: Node, transform: str) -> Node:
    """Applies a `post_transform` to `[rows, scores]`."""
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return make("sigmoid", scores)
        case "PROBIT":
            return _probit(scores)
        case "SOFTMAX":
            return as_op(call.with_attributes(axis=1), "Softmax", scores)
        case "SOFTMAX_ZERO":
            weights = make("exp", scores - build.reduce_max(scores, [1]))
            weights = build.select(abs(scores) > _NEARLY_ZERO, weights, 0)
            return weights / build.reduce_sum(weights, [1])
    raise ValueError(f"there is no post_transform {transform!r}")


def class_labels(call: Call) -> Array:
    return numbers(call, "classlabels_ints", "classlabels_int64s", "classlabels_strings").astype(np.int64)


def label_of(call: Call, labels: Array, position: Node) -> Node:
    """The class label at each row's `position`, as a vector."""
    return call.types.assign(build.take(constant(labels), build.reshape(position, -1)), TensorProto.INT64)


def best_class(scores: Node) -> Node:
    """The position of each row's highest score. A tie goes to the first."""
    return top_indices(scores, 1, 1, largest=True)


def both_signs(score: Node) -> Node:
    """The scores of two classes, from that of the second."""
    return build.concat([-score, score], 1)


def affine(x: Node, weights: Array, bias: Array, name: str) -> Node:
    """`x [rows, features]` times `weights [outputs, features]`, plus any bias."""
    y = matmul(x, constant(weights.T, name))
    return y + constant(bias, f"{name}.bias") if bias.size else y


@converts_ml("LinearRegressor")
def _linear_regressor(call: Call) -> Node:
    weights = floats(call, "coefficients").reshape(call.get("targets", 1), -1)
    y = affine(feature_rows(call), weights, floats(call, "intercepts"), "coefficients")
    transform = call.get("post_transform", "NONE")
    return transformed(call, y, transform) if y.shape[1] > 1 or transform == "PROBIT" else y


@converts_ml("LinearClassifier")
def _linear_classifier(call: Call) -> list[Node]:
    call.ignore("multi_class")  # it only records how the model was fitted
    x, labels, transform = feature_rows(call), class_labels(call), call.get("post_transform", "NONE")
    weights, bias = floats(call, "coefficients").reshape(-1, x.shape[1]), floats(call, "intercepts")
    if len(weights) == 1:
        score = affine(x, weights, bias, "coefficients")
        if transform != "NONE":
            raise UnsupportedError("a post_transform of one score", reads=[score])
        if len(labels) != 2:
            return [label_of(call, np.arange(2), score > 0), score]
        return [label_of(call, labels, score > 0), build.concat([1 - score, score], 1)]
    if len(labels) != len(weights):
        raise ValueError(f"it has {len(labels)} labels, and coefficients for {len(weights)}")
    if len(weights) == 2 and not weights.sum(0).any() and not bias.sum():  # as scikit-learn writes two classes
        scores = both_signs(affine(x, weights[1:], bias[1:], "coefficients"))
    else:
        scores = affine(x, weights, bias, "coefficients")
    return [label_of(call, labels, best_class(scores)), transformed(call, scores, transform)]


@converts_ml("Scaler")
def _scaler(call: Call) -> Node:
    x, offset, scale = as_type(call[0], F32), floats(call, "offset"), floats(call, "scale")
    x = x - constant(offset, "offset") if offset.size else x
    return x * constant(scale, "scale") if scale.size else x


@converts_ml("Normalizer")
def _normaliser(call: Call) -> Node:
    """A row whose norm is zero is left as it is."""
    x, norm = as_type(call[0], F32), call.get("norm", "MAX")
    if norm not in ("MAX", "L1", "L2"):
        raise ValueError(f"there is no norm {norm!r}")
    size = REDUCTIONS["ReduceMax" if norm == "MAX" else f"Reduce{norm}"](x, [len(x.shape) - 1])
    return x / build.select(make("equal", size, 0), 1, size)


@converts_ml("Binarizer")
def _binariser(call: Call) -> Node:
    return as_type(as_type(call[0], F32) > call.get("threshold", 0.0), call[0].dtype)


@converts_ml("Imputer")
def _imputer(call: Call) -> Node:
    """Serving refuses an input that has a NaN, so there is never one to replace."""
    x = call[0]
    values = constant(numbers(call, "imputed_value_floats", "imputed_value_int64s"), "imputed", x.dtype)
    missing = {F32: call.get("replaced_value_float", 0.0), I32: call.get("replaced_value_int64", 0)}[x.dtype]
    return x if math.isnan(missing) else build.select(make("equal", x, missing), values, x)


def _equals_each(x: Node, keys: Array) -> Node:
    """Whether each element equals each key, along a new last axis."""
    known = constant(keys)
    x = as_type(x, F32) if known.dtype == F32 else x
    return make("equal", build.reshape(x, *x.shape, 1), known)


@converts_ml("OneHotEncoder")
def _one_hot_encoder(call: Call) -> Node:
    call.ignore("zeros")  # without it, an unknown category is an error, and so any result will do
    return as_type(_equals_each(as_type(call[0], I32), numbers(call, "cats_int64s", "cats_strings")), F32)


def _forms(prefix: str, types: Sequence[str]) -> list[str]:
    return [f"{prefix}_{name}" for name in (*types, "tensor")]


@converts_ml("LabelEncoder")
def _label_encoder(call: Call) -> Node:
    """Finds the last key that matches, counted from 1, and reads a table that starts with the default."""
    keys, values = (numbers(call, *_forms(side, ("int64s", "floats", "strings"))) for side in ("keys", "values"))
    if call.get("classes_strings") or len(keys) != len(values):
        raise UnsupportedError("strings, or keys and values that differ in number")
    defaults: dict[bool, Any] = {True: call.get("default_float", 0.0), False: call.get("default_int64", -1)}
    call.ignore("default_string")  # it only applies to values that are strings
    default = [*numbers(call, "default_tensor"), defaults[values.dtype.kind == "f"]][0]
    is_number = ~np.isnan(keys)  # serving refuses a NaN
    keys, values = keys[is_number], values[is_number]
    matches = build.select(_equals_each(call[0], keys), constant(np.arange(1, len(keys) + 1)), 0)
    position = build.reshape(build.reduce_max(matches, [len(call[0].shape)]), *call[0].shape)
    return build.take(constant(np.concatenate([[default], values]).astype(values.dtype), "values"), position)


@converts_ml("ArrayFeatureExtractor")
def _array_feature_extractor(call: Call) -> Node:
    x = call[0] if len(call[0].shape) > 1 else build.reshape(call[0], 1, -1)
    return call.types.assign(build.take(x, build.reshape(call[1], -1), len(x.shape) - 1), call.element_type(0))


@converts_ml("FeatureVectorizer")
def _feature_vectoriser(call: Call) -> Node:
    rows = (as_type(build.reshape(x, x.shape[0] if len(x.shape) > 1 else 1, -1), F32) for x in call.operands)
    pairs = zip(rows, call.get("inputdimensions"), strict=True)
    return build.concat([pad(x, 1, 0, size - x.shape[1], constant(0.0)) for x, size in pairs], 1)
