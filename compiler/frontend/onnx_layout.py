"""Converters for ops that only move values: shapes, slices, padding and gathers."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from onnx import TensorProto

from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError, converts, normal_axis
from icosa.frontend.onnx_arithmetic import as_type
from icosa.frontend.tensors import ir_dtype
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import I32, Shape, Type

CONVERTERS.update(
    {
        "Concat": lambda c: build.concat(c.operands, c.axis(0)),
        "Expand": lambda c: build.broadcast(c[0], np.broadcast_shapes(c[0].shape, c.integers(1) or ())),
        "Gather": lambda c: build.take(c[0], c[1], c.axis(0)),
        "Shape": lambda c: constant(np.array(c[0].shape[c.get("start", 0) : c.get("end")], np.int64)),
        "Size": lambda c: constant(c[0].size),
        "Transpose": lambda c: build.transpose(c[0], *c.get("perm", reversed(range(len(c[0].shape))))),
    }
)


@converts("Constant")
def _constant(call: Call) -> Node:
    (form,) = call.attributes
    value = call.get(form)
    if isinstance(value, Node):
        return value
    if form in ("value_int", "value_ints"):
        return call.types.assign(constant(value, dtype=I32), TensorProto.INT64)
    if form in ("value_float", "value_floats"):
        return call.types.assign(constant(value), TensorProto.FLOAT)
    raise UnsupportedError(f"a constant of kind {form}")


@converts("ConstantOfShape")
def _constant_of_shape(call: Call) -> Node:
    value = call.get("value", constant(0.0))
    filled = build.broadcast(build.reshape(value), call.integers(0) or ())
    return call.types.assign(filled, call.types.of(value) or TensorProto.FLOAT)


@converts("Flatten")
def _flatten(call: Call) -> Node:
    shape, axis = call[0].shape, call.get("axis", 1)
    axis = axis if axis == len(shape) else normal_axis(axis, len(shape))
    return build.reshape(call[0], math.prod(shape[:axis]), math.prod(shape[axis:]))


@converts("Range")
def _range(call: Call) -> Node:
    call.ignore("stash_type")  # a float precision
    if any(x.data is None for x in call.operands):
        raise UnsupportedError("bounds that depend on the data")
    start, stop, step = (x.array.item() for x in call.operands)
    count = Type(call[0].dtype, (max(0, math.ceil((stop - start) / step)),)).size
    return constant(start + step * np.arange(count), dtype=call[0].dtype)


@converts("Reshape")
def _reshape(call: Call) -> Node:
    sizes, zero_copies = enumerate(call.integers(1, "shape") or ()), not call.get("allowzero")
    return build.reshape(call[0], *(call[0].shape[axis] if n == 0 and zero_copies else n for axis, n in sizes))


@converts("Squeeze")
def _squeeze(call: Call) -> Node:
    shape, given = call[0].shape, call.integers(1, "axes")
    axes = [normal_axis(a, len(shape)) for a in given] if given else [a for a, n in enumerate(shape) if n == 1]
    return build.reshape(call[0], *(n for axis, n in enumerate(shape) if axis not in axes))


@converts("Unsqueeze")
def _unsqueeze(call: Call) -> Node:
    shape, given = list(call[0].shape), call.integers(1, "axes") or []
    for axis in sorted(normal_axis(a, len(shape) + len(given)) for a in given):
        shape.insert(axis, 1)
    return build.reshape(call[0], *shape)


@converts("Tile")
def _tile(call: Call) -> Node:
    x, repeats = call[0], call.integers(1) or []
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = build.broadcast(build.reshape(x, *(n for _, size in pairs for n in (1, size))), sum(pairs, ()))
    return build.reshape(spread, *(count * size for count, size in pairs))


@converts("Slice")
def _slice(call: Call) -> Node:
    x, starts, ends = call[0], call.integers(1, "starts") or [], call.integers(2, "ends") or []
    axes, steps = call.integers(3, "axes") or range(len(starts)), call.integers(4) or [1] * len(starts)
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = normal_axis(given, len(x.shape))
        # A start before the first element means that element. Going backwards, Python would take nothing.
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step == 1:
            x = build.sliced(x, axis, kept.start, kept.start + len(kept))
        else:
            x = build.take(x, np.array(kept, np.int64), axis)
    return x


def _pieces(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"the sizes {list(sizes)} do not add up to {x.shape[axis]}")
    return [build.sliced(x, axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _runs(length: int, size: int, count: int) -> list[int]:
    """The sizes of `count` pieces, each of `size` while `length` lasts."""
    return [max(0, min(size, length - piece * size)) for piece in range(count)]


@converts("Split")
def _split(call: Call) -> list[Node]:
    axis, count = call.axis(0), call.get("num_outputs", call.results)
    length = call[0].shape[axis]
    return _pieces(call[0], axis, call.integers(1, "split") or _runs(length, -(-length // count), count))


@converts("SplitToSequence")
def _split_to_sequence(call: Call) -> list[Any]:
    x, axis, sizes, keeps_axis = call[0], call.axis(0), call.integers(1), call.get("keepdims", 1)
    length = x.shape[axis]
    if sizes is None and not keeps_axis:
        pieces = [build.take(x, np.array(i), axis) for i in range(length)]
    elif sizes is None or call[1].shape == ():
        size = sizes[0] if sizes else 1
        pieces = _pieces(x, axis, _runs(length, size, -(-length // size)))
    else:
        pieces = _pieces(x, axis, sizes)
    return [[call.types.assign(piece, call.element_type(0)) for piece in pieces]]


def _cropped(x: Node, axis: int, before: int, after: int) -> Node:
    """Applies the pads that are negative."""
    return build.sliced(x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))


def pad(x: Node, axis: int, before: int, after: int, fill: Node) -> Node:
    """Pads one axis with `fill`. A negative amount crops."""
    sizes = max(before, 0), max(after, 0)
    borders = [build.broadcast(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in sizes]
    if -min(before, 0) - min(after, 0) > x.shape[axis]:  # the crop reaches into the other border
        return _cropped(build.concat([borders[0], x, borders[1]], axis), axis, before, after)
    return build.concat([borders[0], _cropped(x, axis, before, after), borders[1]], axis)


@converts("Pad")
def _pad(call: Call) -> Node:
    x, amounts, mode = call[0], call.integers(1, "pads") or [], call.get("mode", "constant")
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ValueError(f"there is no mode {mode!r}")
    fill = build.reshape(call.optional(2) or constant(call.get("value", 0), dtype=x.dtype))
    axes = call.integers(3) or range(len(x.shape))
    for given, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        axis = normal_axis(given, len(x.shape))
        if mode == "constant":
            x = pad(x, axis, before, after, fill)
        elif before or after:
            x = _cropped(x, axis, before, after)
            x = build.take(x, np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), mode), axis)
    return x


@converts("GatherElements")
def _gather_elements(call: Call) -> Node:
    x, index, axis = call[0], call[1], call.axis(0)
    for other, size in enumerate(index.shape):
        x = x if other == axis else build.sliced(x, other, 0, size)
    return make("take_along", x, index, axis=axis)


def flat_index(index: Node, shape: Shape) -> Node:
    """Coordinates on the last axis of `index`, as one index into that many leading axes of `shape`."""
    depth = index.shape[-1]
    flat, *others = (build.take(index, np.array(axis), len(index.shape) - 1) for axis in range(depth))
    for coordinate, size in zip(others, shape[1:depth], strict=True):
        flat = flat * size + coordinate + (coordinate < 0) * size
    return flat


@converts("GatherND")
def _gather_nd(call: Call) -> Node:
    x, index, shared = call[0], call[1], call.get("batch_dims", 0)
    indexed, rest = x.shape[shared : shared + index.shape[-1]], x.shape[shared + index.shape[-1] :]
    places = flat_index(index, indexed)
    if not shared:
        return build.take(build.reshape(x, -1, *rest), places)
    table = build.reshape(x, math.prod(x.shape[:shared]), math.prod(indexed), math.prod(rest))
    rows = build.reshape(places, table.shape[0], -1, 1)
    rows = build.broadcast(rows, (*rows.shape[:2], table.shape[2]))
    return build.reshape(make("take_along", table, rows, axis=1), *places.shape, *rest)


def one_hot(index: Node, depth: int, axis: int, negative_from_end: bool = True) -> Node:
    """Whether each index equals its position along a new axis."""
    index = build.reshape(index, *index.shape[:axis], 1, *index.shape[axis:])
    if negative_from_end and (not index.proven or index.bounds[0] < 0):
        index = build.select(index < 0, index + depth, index)
    return make("equal", index, constant(np.arange(depth).reshape(-1, *(1,) * (len(index.shape) - axis - 1))))


@converts("OneHot")
def _one_hot_values(call: Call) -> Node:
    index, (depth,) = as_type(call[0], I32), call.integers(1) or []
    off, on = (build.take(call[2], np.array(i)) for i in (0, 1))
    axis = call.axis(-1, len(index.shape) + 1)
    return build.select(one_hot(index, depth, axis, negative_from_end=call.opset >= 11), on, off)


@converts("Trilu")
def _triangle(call: Call) -> Node:
    x, (rows, columns) = call[0], call[0].shape[-2:]
    diagonal = constant(np.arange(columns) - np.arange(rows)[:, None])
    offset = build.reshape(call.optional(1) or constant(0))
    return build.select(diagonal < offset if call.get("upper", 1) else diagonal > offset, 0, x)


@converts("EyeLike")
def _eye_like(call: Call) -> Node:
    (rows, columns), kind = call[0].shape, call.get("dtype") or call.element_type(0) or TensorProto.FLOAT
    return call.types.assign(constant(np.eye(rows, columns, call.get("k", 0)), dtype=ir_dtype(kind)), kind)


@converts("Compress")
def _compress(call: Call) -> Node:
    if call[1].data is None:
        raise UnsupportedError("a shape that depends on the data")
    x, axis = (call[0], call.axis(0)) if "axis" in call.attributes else (build.reshape(call[0], -1), 0)
    return build.take(x, np.flatnonzero(call[1].array), axis)


@converts("ReverseSequence")
def _reverse_sequence(call: Call) -> Node:
    x, batch_axis, time_axis = call[0], call.get("batch_axis", 1), call.get("time_axis", 0)

    def along(vector: Node, axis: int) -> Node:
        return build.reshape(vector, -1, *(1,) * (len(x.shape) - axis - 1))

    time, length = along(constant(np.arange(x.shape[time_axis])), time_axis), along(call[1], batch_axis)
    source = build.clamp(build.select(time < length, length - 1 - time, time), 0, x.shape[time_axis] - 1)
    return make("take_along", x, build.broadcast(source, x.shape), axis=time_axis)
