"""Converters for normalisations.

Each one subtracts the mean before it squares. ONNX's own function bodies take the variance as E[x^2] - E[x]^2, which
cancels for values far from zero.
"""

import math

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts, normal_axis
from icosa.frontend.onnx_arithmetic import REDUCTIONS, mean, plus
from icosa.frontend.onnx_layout import pad
from icosa.ir import build
from icosa.ir.graph import Node, constant, make

_SMALL_OFFSET = 16  # in standard deviations: scaling before subtracting such a mean loses at most 4 bits


def root_mean_square(x: Node, axes: list[int], epsilon: float) -> Node:
    return make("sqrt", mean(x * x, axes) + epsilon)


def normalised(x: Node, axes: list[int], epsilon: float) -> Node:
    """Scales `x` to a mean square of 1 along `axes`."""
    return x / root_mean_square(x, axes, epsilon)


def standardised(x: Node, axes: list[int], epsilon: float) -> Node:
    """Shifts and scales `x` to a mean of 0 and a variance of 1 along `axes`."""
    return normalised(x - mean(x, axes), axes, epsilon)


def trailing_axes(call: Call) -> list[int]:
    """The first operand's axes from `axis` on."""
    return list(range(call.axis(-1), len(call[0].shape)))


def _by_channel(parameter: Node, x: Node) -> Node:
    """Reshapes a vector to broadcast along axis 1 of `x`."""
    return build.reshape(parameter, -1, *(1,) * (len(x.shape) - 2))


@converts("BatchNormalization")
def _batch_norm(call: Call) -> Node:
    call.ignore("momentum")  # it only updates the statistics in training
    if call.get("training_mode") or (call.opset < 14 and call.results > 1):
        raise UnsupportedError("batch norm in training mode")
    x, spatial = call[0], call.get("spatial", 1)
    gain, bias, centre, variance = (
        _by_channel(call[i], x) if spatial else build.reshape(call[i], *x.shape[1:]) for i in range(1, 5)
    )
    deviation = make("sqrt", variance + call.get("epsilon", 1e-5))
    scale, offset = gain / deviation, abs(centre / deviation)
    if offset.data is not None and (offset.array <= _SMALL_OFFSET).all():
        return x * scale + (bias - centre * scale)  # one op fewer at run time
    return (x - centre) * scale + bias


@converts("InstanceNormalization")
def _instance_norm(call: Call) -> Node:
    x = call[0]
    y = standardised(x, list(range(2, len(x.shape))), call.get("epsilon", 1e-5))
    return y * _by_channel(call[1], x) + _by_channel(call[2], x)


@converts("LayerNormalization")
def _layer_norm(call: Call) -> list[Node]:
    call.ignore("stash_type")  # a float precision
    x, axes = call[0], trailing_axes(call)
    centre = mean(x, axes)
    centred = x - centre
    deviation = root_mean_square(centred, axes, call.get("epsilon", 1e-5))
    return [plus(centred / deviation * call[1], call.optional(2)), centre, 1 / deviation]


@converts("GroupNormalization")
def _group_norm(call: Call) -> Node:
    call.ignore("stash_type")  # a float precision
    x, groups = call[0], call.get("num_groups")
    if x.shape[1] % groups:
        raise ValueError(f"{x.shape[1]} channels do not make {groups} equal groups")
    y = standardised(build.reshape(x, x.shape[0], groups, -1), [2], call.get("epsilon", 1e-5))
    # The gain and bias have a value for each group in opset 18, and for each channel from opset 21.
    y = build.reshape(y, x.shape[0], call[1].size, math.prod(x.shape[1:]) // call[1].size)
    return build.reshape(y * _by_channel(call[1], y) + _by_channel(call[2], y), *x.shape)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(call: Call) -> Node:
    x = call[0]
    given = call.get("axes", [0, 2, 3]) or range(len(x.shape))
    axes = sorted(normal_axis(axis, len(x.shape)) for axis in given)
    centred = x - mean(x, axes)
    epsilon: float = call.get("epsilon", 1e-9)
    return centred / (make("sqrt", mean(centred * centred, axes)) + epsilon)


@converts("LpNormalization")
def _lp_norm(call: Call) -> Node:
    if (p := call.get("p", 2)) not in (1, 2):
        raise ValueError(f"p is {p}, and must be 1 or 2")
    return call[0] / build.maximum(REDUCTIONS[f"ReduceL{p}"](call[0], [call.axis(-1)]), 1e-30)


@converts("LRN")
def _local_response_norm(call: Call) -> Node:
    x, size = call[0], call.get("size")
    squares = pad(x * x, 1, (size - 1) // 2, size // 2, constant(0.0))
    windows = build.take(squares, np.arange(x.shape[1])[:, None] + np.arange(size), 1)
    energy = build.reshape(build.reduce_sum(windows, [2]), *x.shape) * (call.get("alpha", 1e-4) / size)
    return x * make("pow", energy + call.get("bias", 1.0), -call.get("beta", 0.75))
