"""Converters that read an image between its pixels, at places that are known only at run time."""

import math
from typing import NamedTuple

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.frontend.onnx_arithmetic import mean
from icosa.frontend.onnx_resize import cubic_pieces
from icosa.ir import build
from icosa.ir.graph import Node, constant, make

_CUBIC = -0.75


class _Taps(NamedTuple):
    """The pixels that each point reads, and their weights. Both are `[images, points, taps]`."""

    places: Node
    weights: Node


def _reflected(x: Node, low: float, high: float) -> Node:
    """Folds `x` into a range, as two mirrors at its ends would."""
    if low == high:
        return build.clamp(x, low, high)
    period = 2 * (high - low)
    return abs(x - low - make("round", (x - low) / period) * period) + low


def _filter(x: Node, mode: str) -> _Taps:
    """The taps along one axis, for coordinates `[images, points, 1]`. Their places are still floats."""
    if mode == "nearest":
        return _Taps(make("round", x), build.broadcast(constant(1.0), x.shape))
    below = make("floor", x)
    fraction = x - below
    if mode in ("linear", "bilinear"):
        return _Taps(below + constant([0.0, 1.0]), build.concat([1 - fraction, fraction], 2))
    if mode not in ("cubic", "bicubic"):
        raise ValueError(f"there is no mode {mode!r}")
    offsets = constant([-1.0, 0.0, 1.0, 2.0])
    return _Taps(below + offsets, build.select(constant([0, 1, 1, 0]), *cubic_pieces(abs(fraction - offsets), _CUBIC)))


def _inside(taps: _Taps, size: int) -> _Taps:
    """Makes each place an integer, at the nearest pixel that the axis has."""
    whole = make("to_int", build.clamp(taps.places, 0, size - 1))
    return _Taps(build.clamp(whole, 0, size - 1), taps.weights)


def _weighted_pixels(images: Node, axes: list[_Taps]) -> Node:
    """`[images, channels, points, taps]`: each pixel that a point reads, times its weight."""
    count, channels, *sizes = images.shape
    index, weights = axes[0]
    points = index.shape[1]
    for size, axis in zip(sizes[1:], axes[1:], strict=True):
        index = build.reshape(index, count, points, -1, 1) * size + build.reshape(axis.places, count, points, 1, -1)
        weights = build.reshape(weights, count, points, -1, 1) * build.reshape(axis.weights, count, points, 1, -1)
    index = build.reshape(index, count, 1, -1)
    index = build.broadcast(index, (count, channels, index.shape[2]))
    pixels = make("take_along", build.reshape(images, count, channels, -1), index, axis=2)
    return build.reshape(pixels, count, channels, points, -1) * build.reshape(weights, count, 1, points, -1)


def _grid_taps(call: Call, x: Node, size: int) -> _Taps:
    """The taps along an axis, for coordinates that run from -1 to 1 across it."""
    mode, beyond = call.get("mode", "linear"), call.get("padding_mode", "zeros")
    if beyond not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no padding_mode {beyond!r}")
    low, high = (0, size - 1) if call.get("align_corners") else (-0.5, size - 0.5)
    x = (x + 1) * ((high - low) / 2) + low
    if beyond == "reflection":
        taps = _filter(_reflected(x, low, high), mode)
        return _inside(_Taps(make("round", _reflected(taps.places, low, high)), taps.weights), size)
    index, weights = _filter(x, mode)
    if beyond == "zeros":
        weights = build.select(build.maximum(index < 0, index > size - 1), 0, weights)
    return _inside(_Taps(index, weights), size)


@converts("GridSample", "com.microsoft::GridSample")
def _grid_sample(call: Call) -> Node:
    """The grid lists each point's coordinates from the last axis to the first."""
    images, grid = call[0], call[1]
    points, sizes = build.reshape(grid, grid.shape[0], -1, grid.shape[-1]), images.shape[2:]
    columns = (build.sliced(points, 2, n, n + 1) for n in reversed(range(grid.shape[-1])))
    terms = _weighted_pixels(images, [_grid_taps(call, x, size) for x, size in zip(columns, sizes, strict=True)])
    return build.reshape(build.reduce_sum(terms, [3]), *images.shape[:2], *grid.shape[1:-1])


@converts("RoiAlign")
def _align_regions(call: Call) -> Node:
    """Each bin pools `sampling_ratio` squared points. As ONNX defines it, `max` takes the largest weighted pixel."""
    images, ratio = build.take(call[0], call[2]), call.get("sampling_ratio", 0)
    bins, takes_max = (call.get("output_height", 1), call.get("output_width", 1)), call.get("mode", "avg") == "max"
    default = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    is_centred = call.get("coordinate_transformation_mode", default) == "half_pixel"
    corners = call[1] * call.get("spatial_scale", 1.0) - 0.5 * is_centred
    if ratio <= 0:
        raise UnsupportedError("a sampling_ratio that depends on the data")
    axes, steps = [], np.indices((*bins, ratio, ratio)).reshape(2, 2, -1, 1)
    for axis, size in enumerate(images.shape[2:]):
        start, end = (build.reshape(build.sliced(corners, 1, n, n + 1), -1, 1, 1) for n in (1 - axis, 3 - axis))
        extent = end - start if is_centred else build.maximum(end - start, 1)
        x = start + extent * constant((steps[0, axis] + (steps[1, axis] + 0.5) / ratio) / bins[axis])
        index, weights = _filter(build.clamp(x, 0, size - 1), "linear")
        axes.append(_inside(_Taps(index, build.select(build.maximum(x < -1, x > size), 0, weights)), size))
    terms = build.reshape(_weighted_pixels(images, axes), *images.shape[:2], math.prod(bins), ratio * ratio, -1)
    pooled = build.reduce_max(terms, [3, 4]) if takes_max else mean(build.reduce_sum(terms, [4]), [3])
    return build.reshape(pooled, *images.shape[:2], *bins)
