"""Converters for ops that only move values: shapes, slices, padding, gathers and scatters."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError, converts, normal_axis
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import Type

CONVERTERS.update(
    {
        "Concat": lambda c: build.concat(c.operands, c.axis(0)),
        "ConstantOfShape": lambda c: build.broadcast(constant(np.ravel(c.get("value", 0.0))[0]), c.integers(0) or ()),
        "Expand": lambda c: build.broadcast(c[0], np.broadcast_shapes(c[0].shape, c.integers(1) or ())),
        "Flatten": lambda c: build.reshape(c[0], math.prod(c[0].shape[: c.get("axis", 1)]), -1),
        "Gather": lambda c: build.take(c[0], c[1], c.axis(0)),
        "Shape": lambda c: constant(np.array(c[0].shape[c.get("start", 0) : c.get("end")], np.int64)),
        "Size": lambda c: constant(c[0].size),
        "Transpose": lambda c: build.transpose(c[0], *c.get("perm", reversed(range(len(c[0].shape))))),
    }
)


@converts("Constant")
def _constant(call: Call) -> Node:
    ((kind, value),) = call.attributes.items()
    if kind.startswith(("value_string", "sparse")):
        raise UnsupportedError(f"a constant of kind {kind}")
    return constant(np.array(value, np.int64) if kind == "value_ints" else value)


@converts("Range")
def _range(call: Call) -> Node:
    if any(x.data is None for x in call.operands):
        raise UnsupportedError("bounds that depend on the data")
    start, stop, step = (x.array.item() for x in call.operands)
    count = Type(call[0].dtype, (max(0, math.ceil((stop - start) / step)),)).size
    return constant(start + step * np.arange(count), dtype=call[0].dtype)


@converts("Reshape")
def _reshape(call: Call) -> Node:
    sizes = enumerate(call.integers(1, "shape") or ())
    return build.reshape(call[0], *(call[0].shape[a] if n == 0 and not call.get("allowzero") else n for a, n in sizes))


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
        kept = range(x.shape[axis])[start:end:step]
        if step == 1:
            x = build.sliced(x, axis, kept.start, kept.start + len(kept))
        else:
            x = build.take(x, np.array(kept, np.int64), axis)
    return x


def _pieces(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    length = x.shape[axis]
    return [build.sliced(x, axis, min(a, length), min(b, length)) for a, b in pairwise(accumulate(sizes, initial=0))]


@converts("Split")
def _split(call: Call) -> list[Node]:
    axis = call.axis(0)
    return _pieces(call[0], axis, call.integers(1, "split") or [-(-call[0].shape[axis] // call.results)] * call.results)


@converts("SplitToSequence")
def _split_to_sequence(call: Call) -> list[Any]:
    x, axis, sizes = call[0], call.axis(0), call.integers(1)
    if sizes is None and not call.get("keepdims", 1):
        return [[build.take(x, np.array(i), axis) for i in range(x.shape[axis])]]
    if sizes is None or call[1].shape == ():
        size = sizes[0] if sizes else 1
        sizes = [size] * -(-x.shape[axis] // size)
    return [_pieces(x, axis, sizes)]


def pad(x: Node, axis: int, before: int, after: int, fill: Node) -> Node:
    """Pads one axis with `fill`. A negative amount crops."""
    x = build.sliced(x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))
    before, after = max(before, 0), max(after, 0)
    borders = [build.broadcast(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in (before, after)]
    return build.concat([borders[0], x, borders[1]], axis)


@converts("Pad")
def _pad(call: Call) -> Node:
    x, amounts, mode = call[0], call.integers(1, "pads") or [], call.get("mode", "constant")
    fill = build.reshape(call.optional(2) or constant(call.get("value", 0), dtype=x.dtype))
    axes = call.integers(3) or range(len(x.shape))
    for given, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        axis = normal_axis(given, len(x.shape))
        if mode == "constant":
            x = pad(x, axis, before, after, fill)
        elif before or after:
            x = build.take(x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)
    return x


@converts("GatherElements")
def _gather_elements(call: Call) -> Node:
    x, index, axis = call[0], call[1], call.axis(0)
    for other, size in enumerate(index.shape):
        x = x if other == axis else build.sliced(x, other, 0, size)
    return make("take_along", x, index, axis=axis)


@converts("GatherND")
def _gather_nd(call: Call) -> Node:
    x, index = call[0], call[1]
    if call.get("batch_dims"):
        raise UnsupportedError("batch_dims")
    depth = index.shape[-1]
    flat, *others = (build.take(index, np.array(axis), len(index.shape) - 1) for axis in range(depth))
    for coordinate, size in zip(others, x.shape[1:depth], strict=True):
        flat = flat * size + coordinate + (coordinate < 0) * size
    return build.take(build.reshape(x, -1, *x.shape[depth:]), flat)


def _overwrite(x: Node, updates: Node, places: Any) -> Node:
    """`x` with constant `places` taken from `updates`."""
    index = build.positions(x)
    index[places] = x.size + build.positions(updates)
    return build.select_elements(build.concat([build.reshape(x, -1), build.reshape(updates, -1)], 0), index)


@converts("ScatterND")
def _scatter_nd(call: Call) -> Node:
    if call[1].data is None or call.get("reduction", "none") != "none":
        raise UnsupportedError("a reduction, or indices that depend on the data")
    return _overwrite(call[0], call[2], tuple(np.moveaxis(call[1].array, -1, 0)))


def _one_hot(index: Node, depth: int, axis: int) -> Node:
    """Whether each index equals its position along a new axis."""
    index = build.reshape(index, *index.shape[:axis], 1, *index.shape[axis:])
    if not index.proven or index.bounds[0] < 0:
        index = build.select(index < 0, index + depth, index)
    return make("equal", index, constant(np.arange(depth).reshape(-1, *(1,) * (len(index.shape) - axis - 1))))


@converts("OneHot")
def _one_hot_values(call: Call) -> Node:
    index, (depth,) = call[0], call.integers(1) or []
    off, on = (build.take(call[2], np.array(i)) for i in (0, 1))
    return build.select(_one_hot(index, depth, call.axis(-1, len(index.shape) + 1)), on, off)


@converts("ScatterElements", "Scatter")
def _scatter_elements(call: Call) -> Node:
    x, index, updates, axis = call[0], call[1], call[2], call.axis(0)
    others_match = all(a == axis or m == n for a, (m, n) in enumerate(zip(x.shape, index.shape, strict=True)))
    if call.get("reduction", "none") != "none" or not others_match:
        raise UnsupportedError("a reduction, or indices that do not span the other axes")
    # The last update of each place, counted from 1, or 0 where there is none.
    hits = _one_hot(index, x.shape[axis], axis)
    order = np.arange(1, index.shape[axis] + 1).reshape(-1, *(1,) * (len(x.shape) - axis - 1))
    last = build.reshape(build.reduce_max(build.select(hits, constant(order), 0), [axis + 1]), *x.shape)
    return build.select(last, make("take_along", updates, build.maximum(last - 1, 0), axis=axis), x)
