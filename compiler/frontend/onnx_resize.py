"""Converters for Resize and Upsample. Each axis is resized in turn, by a few fixed taps for each result."""

import math
from dataclasses import dataclass

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts, normal_axis
from icosa.frontend.onnx_arithmetic import as_type
from icosa.frontend.tensors import integer_range
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import F32, MAX_ELEMENTS, Array, Type

_CROP = "tf_crop_and_resize"
_RADII = {"linear": 1, "bilinear": 1, "cubic": 2}  # of each filter


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized. `start` and `end` are the shares of it at which a crop lies."""

    number: int
    size: int
    new_size: int
    scale: np.float32
    start: np.float32
    end: np.float32

    @property
    def is_unchanged(self) -> bool:
        return bool(self.new_size == self.size and self.scale == 1 and self.start == 0 and self.end == 1)

    def coordinates(self, mode: str) -> Array:
        """Where each result lies in the input. Float32 decides which pixel is nearest, as in ONNX Runtime."""
        place, last = np.arange(self.new_size, dtype=np.float32), self.size - 1
        centred, steps = (place + 0.5) / self.scale - 0.5, max(self.new_size - 1, 1)
        match mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                offset = self.size / 2 * (1 - self.new_size / (self.scale * self.size))
                return (offset + (place.astype(np.float64) + 0.5) / self.scale - 0.5).astype(np.float32)
            case "pytorch_half_pixel":
                return centred if self.new_size > 1 else place
            case "tf_half_pixel_for_nn":
                return (place + 0.5) / self.scale
            case "align_corners":
                return place * last / steps
            case "asymmetric":
                return place / self.scale
            case "tf_crop_and_resize":
                place = place if self.new_size > 1 else place + 0.5
                return self.start * last + place * (self.end - self.start) * last / steps
        raise ValueError(f"there is no coordinate_transformation_mode {mode!r}")


def _values(operand: Node | None) -> Array | None:
    """A constant operand's values. An empty one counts as left out."""
    if operand is None or not operand.size:
        return None
    if operand.data is None:
        raise UnsupportedError("a shape that depends on the data")
    return operand.array.ravel()


def _scales_and_sizes(call: Call, old: Array) -> tuple[Array, Array]:
    """For each axis that is resized, whose sizes are `old`."""
    policy, sizes = call.get("keep_aspect_ratio_policy", "stretch"), _values(call.optional(3))
    if sizes is None:
        scales = _values(call.optional(2 if call.op == "Resize" and call.opset >= 11 else 1))
        scales = np.array(call.get("scales", []), np.float32) if scales is None else scales
        if scales.shape != old.shape or not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(f"it needs {len(old)} sizes, or as many positive scales")
        return scales, np.floor(scales.clip(max=MAX_ELEMENTS + 1) * old)
    scales = sizes.astype(np.float32) / old
    if policy == "stretch":
        return scales, sizes
    scales[:] = {"not_larger": scales.min(), "not_smaller": scales.max()}[policy]
    return scales, np.floor(scales * old + 0.5)


def _axes(call: Call, crops: bool) -> list[_Axis]:
    """The axes that change. Those that shrink come first, so that the others have less to do."""
    shape = call[0].shape
    numbers = [normal_axis(axis, len(shape)) for axis in call.get("axes", range(len(shape)))]
    scales, sizes = _scales_and_sizes(call, np.array([shape[n] for n in numbers], np.float32))
    Type(F32, sizes)  # refuses a result that is too large, before any table is made for it
    region = _values(call.optional(1)) if crops else None
    starts, ends = np.float32([[0], [1]]).repeat(len(numbers), 1) if region is None else region.reshape(2, -1)
    rows = zip(numbers, sizes, scales, starts, ends, strict=True)
    axes = [_Axis(n, shape[n], int(size), *rest) for n, size, *rest in rows]
    return sorted((axis for axis in axes if not axis.is_unchanged), key=lambda axis: axis.scale)


def _nearest(coordinates: Array, mode: str) -> Array:
    below = np.floor(coordinates)
    fraction = coordinates - below
    rounds_up = {
        "round_prefer_floor": fraction > 0.5,
        "round_prefer_ceil": fraction >= 0.5,
        "floor": False,
        "ceil": fraction > 0,
    }
    if mode not in rounds_up:
        raise ValueError(f"there is no nearest_mode {mode!r}")
    return np.asarray(below + rounds_up[mode], np.int64)


def cubic_pieces[Values: (Array, Node)](distance: Values, a: float) -> tuple[Values, Values]:
    """Keys's cubic filter, for a distance of up to 1, and for one from 1 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return near, far


def _taps(call: Call, axis: _Axis, coordinates: Array, radius: int) -> tuple[Array, Array]:
    """The positions and weights `[results, taps]` of a filter. With `antialias`, shrinking widens it."""
    squeeze = min(float(axis.scale), 1) if call.get("antialias") else 1
    reach = math.ceil(radius / squeeze)
    index = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(index - coordinates[:, None].astype(np.float64)) * squeeze
    if radius == 1:
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select([distance <= 1, distance < 2], cubic_pieces(distance, call.get("cubic_coeff_a", -0.75)))
    if call.get("exclude_outside"):
        weights *= (index >= 0) & (index < axis.size)
    totals, is_used = weights.sum(1, keepdims=True), weights.any(0)
    return index[:, is_used], weights[:, is_used] / np.where(totals, totals, 1)


def _along(values: Array, axis: _Axis, x: Node) -> Node:
    """A constant whose leading axis lies along this axis of `x`."""
    return constant(values.reshape(*values.shape, *(1,) * (len(x.shape) - axis.number - 1)))


def _filtered(x: Node, axis: _Axis, index: Array, weights: Array) -> Node:
    terms = build.take(x, index.clip(0, axis.size - 1), axis.number) * _along(weights, axis, x)
    total = build.reduce_sum(terms, [axis.number + 1])
    return build.reshape(total, *x.shape[: axis.number], -1, *x.shape[axis.number + 1 :])


@converts("Resize", "Upsample")
def _resize(call: Call) -> Node:
    call.ignore("antialias", "cubic_coeff_a", "exclude_outside")  # only a filter reads them
    is_old = call.op == "Upsample" or call.opset < 11
    mapping = call.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    mode, rounding = call.get("mode", "nearest"), call.get("nearest_mode", "round_prefer_floor")
    if mode != "nearest" and mode not in _RADII:
        raise ValueError(f"there is no mode {mode!r}")
    x, outside = call[0] if mode == "nearest" else as_type(call[0], F32), constant(0)
    for axis in _axes(call, crops=mapping == _CROP):
        coordinates = axis.coordinates(mapping)
        if mode == "nearest":
            index = _nearest(coordinates, ("ceil" if axis.scale < 1 else "floor") if is_old else rounding)
            x = build.take(x, index.clip(0, axis.size - 1), axis.number)
        else:
            x = _filtered(x, axis, *_taps(call, axis, coordinates, _RADII[mode]))
        if mapping == _CROP:
            outside = build.maximum(outside, _along((coordinates < 0) | (coordinates > axis.size - 1), axis, x))
    fill = call.get("extrapolation_value", 0.0)
    x = build.select(outside, fill, x) if outside.array.any() else x
    if x.dtype == call[0].dtype:
        return x
    y, kind = make("to_int", make("round", x)), call.element_type(0)
    return build.clamp(y, *integer_range(kind)) if kind else y
