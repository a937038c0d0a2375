"""Converters for support vector machines, with libsvm's layout of coefficients and its votes."""

import math
from itertools import combinations, pairwise

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError
from icosa.frontend.onnx_arithmetic import as_type, mean
from icosa.frontend.onnx_ml import (
    affine,
    best_class,
    both_signs,
    class_labels,
    converts_ml,
    feature_rows,
    floats,
    label_of,
    transformed,
)
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32, Array, Type

_LEAST_PROBABILITY = 1e-7
_NO_BIAS = np.zeros(0)


def _kernels(call: Call, kind: str, x: Node, vectors: Array) -> Node:
    """The kernel of each row with each support vector."""
    gamma, offset, degree = call.get("kernel_params") or (0.0, 0.0, 0.0)
    if kind == "RBF":  # as differences, since |x|^2 - 2 x.v + |v|^2 cancels for the vectors that matter most
        differences = build.reshape(x, x.shape[0], 1, -1) - constant(vectors, "support_vectors")
        return make("exp", build.reshape(build.reduce_sum(differences * differences, [2]), x.shape[0], -1) * -gamma)
    products = affine(x, vectors, _NO_BIAS, "support_vectors") * gamma + offset
    if kind == "POLY":
        return make("pow", products, degree)
    if kind == "SIGMOID":
        return make("tanh", products)
    raise ValueError(f"there is no kernel_type {kind!r}")


def _decisions(call: Call, coefficients: Array) -> Node:
    """Each row's decision values, for `coefficients [decisions, support vectors]`."""
    x, kind, rho = feature_rows(call), call.get("kernel_type", "LINEAR"), floats(call, "rho")[: len(coefficients)]
    vectors = floats(call, "support_vectors").reshape(coefficients.shape[1], x.shape[1])
    if kind == "LINEAR":
        call.ignore("kernel_params")
        return affine(x, coefficients.astype(np.float64) @ vectors, rho, "coefficients")
    # A decision's coefficients sum to about zero. With the kernels' mean taken out, their rounding costs far less.
    kernels = _kernels(call, kind, x, vectors)
    centre = mean(kernels, [1])
    totals = constant(coefficients.sum(1, np.float64), "coefficients.total")
    return affine(kernels - centre, coefficients, rho, "coefficients") + centre * totals


def _linear_scores(call: Call, count: int) -> Node:
    """The scores of a model that has no support vectors, and so is linear."""
    call.ignore("kernel_type", "kernel_params", "support_vectors")
    weights = floats(call, "coefficients").reshape(count, -1)
    return affine(feature_rows(call), weights, floats(call, "rho")[:1], "coefficients")


@converts_ml("SVMRegressor")
def _regressor(call: Call) -> Node:
    has_vectors = call.get("n_supports", 0) > 0
    y = _decisions(call, floats(call, "coefficients")[None]) if has_vectors else _linear_scores(call, 1)
    if call.get("post_transform", "NONE") != "NONE":
        raise UnsupportedError("a post_transform", reads=[y])
    return as_type(build.select(y > 0, 1, -1), F32) if call.get("one_class") else y


def _pair_coefficients(coefficients: Array, counts: list[int]) -> Array:
    """A row for each pair of classes, which is zero for the vectors of every other class."""
    own = [slice(*ends) for ends in pairwise(np.cumsum([0, *counts]))]
    stored = coefficients.reshape(len(counts) - 1, sum(counts))
    rows = np.zeros(Type(F32, (math.comb(len(counts), 2), sum(counts))).shape, np.float32)
    for row, (first, second) in zip(rows, combinations(range(len(counts)), 2), strict=True):
        row[own[first]], row[own[second]] = stored[second - 1, own[first]], stored[first, own[second]]
    return rows


def _by_opponent(first: Node, second: Node, classes: int) -> Node:
    """`[rows, classes, classes]`, from what each pair gives its `first` class and its `second`. The diagonal is 0."""
    pairs, above = first.shape[1], np.triu_indices(classes, 1)
    places = np.full((classes, classes), 2 * pairs)
    places[above], places.T[above] = np.arange(pairs), pairs + np.arange(pairs)
    zeros = constant(np.zeros((first.shape[0], 1)), dtype=first.dtype)
    return build.take(build.concat([first, second, zeros], 1), places, 1)


def _coupled(wins: Node, classes: int) -> Node:
    """Class probabilities from those of each pair, by the second method of Wu, Lin and Weng.

    libsvm iterates to within 0.005 of the minimum of p'Qp. This solves (Q + 1)p = 1, whose solution is proportional.
    """
    rows, identity = wins.shape[0], np.eye(classes, dtype=np.int64)
    beats = _by_opponent(wins, 1 - wins, classes)
    loses = build.transpose(beats, 0, 2, 1)
    q = build.select(constant(identity), build.reduce_sum(loses * loses, [2]), -(beats * loses))
    system = build.concat([q + 1, constant(np.ones((rows, classes, 1)))], 2)
    for pivot in range(classes):  # Gauss-Jordan elimination, which a positive definite matrix allows in any order
        column = build.sliced(system, 2, pivot, pivot + 1)
        row = build.sliced(system, 1, pivot, pivot + 1) / build.sliced(column, 1, pivot, pivot + 1)
        system = build.select(constant(identity[:, pivot, None]), row, system - column * row)
    solution = build.maximum(build.reshape(build.sliced(system, 2, classes, classes + 1), rows, classes), 0)
    return solution / build.reduce_sum(solution, [1])


@converts_ml("SVMClassifier")
def _classifier(call: Call) -> list[Node]:
    labels, counts, transform = class_labels(call), call.get("vectors_per_class"), call.get("post_transform", "NONE")
    if not counts or not sum(counts):
        raise UnsupportedError("no support vectors", reads=[_linear_scores(call, len(labels))])
    if len(counts) != len(labels):
        raise ValueError(f"it has {len(labels)} labels, and support vectors for {len(counts)}")
    decisions = _decisions(call, _pair_coefficients(floats(call, "coefficients"), counts))
    wins = decisions > 0
    votes = build.reshape(build.reduce_sum(_by_opponent(wins, 1 - wins, len(labels)), [2]), -1, len(labels))
    slopes, offsets = floats(call, "prob_a"), floats(call, "prob_b")
    if slopes.size:
        chances = make("sigmoid", -(decisions * constant(slopes) + constant(offsets)))
        scores = _coupled(build.clamp(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), len(labels))
    elif len(labels) == 2 and transform != "NONE":
        raise UnsupportedError("a post_transform of one score", reads=[decisions])
    else:
        scores = both_signs(decisions) if len(labels) == 2 else decisions
    return [label_of(call, labels, best_class(votes)), transformed(call, scores, transform)]
