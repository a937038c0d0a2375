"""Converters for pools, and for the ops that put windows back in their places."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts
from icosa.frontend.onnx_arithmetic import REDUCTIONS, top_indices
from icosa.frontend.onnx_layout import pad
from icosa.frontend.onnx_scatter import writers
from icosa.frontend.onnx_windows import axis_pads, padding, window_indices, windows_of
from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import I32, Array, Type

_MOST_PAIRS = 1 << 24  # of a value and a place to which it may be unpooled


def _indices(call: Call) -> list[Array]:
    return window_indices(call, call[0].shape[2:], call.get("kernel_shape"), call.get("ceil_mode"))


def _pooled(reduction: Callable[[Node, list[int]], Node], windows: Node) -> Node:
    """Reduces each window's taps, and drops their axes."""
    y = reduction(windows, list(range(3, len(windows.shape), 2)))
    return build.reshape(y, *y.shape[:2], *y.shape[2::2])


def _taps_last(windows: Node) -> Node:
    """`[batch, channels, *outputs, taps]`."""
    rank = len(windows.shape)
    moved = build.transpose(windows, 0, 1, *range(2, rank, 2), *range(3, rank, 2))
    return build.reshape(moved, *windows.shape[:2], *windows.shape[2::2], -1)


@converts("MaxPool")
def _max_pool(call: Call) -> Node | list[Node]:
    """Its second result is each maximum's flat position in the input, with the spatial axes in `storage_order`."""
    x, indices, is_column_major = call[0], _indices(call), call.get("storage_order")
    windows = windows_of(x, indices, repeat_edges=True)
    y = _pooled(build.reduce_max, windows)
    if call.results == 1:
        return y
    area = math.prod(x.shape[2:])
    plane = constant(np.arange(area).reshape((1, 1, *x.shape[2:]), order="F" if is_column_major else "C"))
    choice = top_indices(_taps_last(windows), len(x.shape), 1, largest=True)
    places = _taps_last(windows_of(plane, indices, repeat_edges=True))
    window_starts = constant(np.arange(0, places.size, places.shape[-1]).reshape(*y.shape[2:], 1))
    found = build.take(build.reshape(places, -1), choice + window_starts)
    plane_starts = np.arange(0, x.size, area).reshape(*x.shape[:2], *(1,) * len(indices))
    return [y, build.reshape(found, *y.shape) + constant(plane_starts)]


@converts("AveragePool")
def _average_pool(call: Call) -> Node:
    """With `count_include_pad` the padding counts, but never what `ceil_mode` adds beyond it."""
    x, indices, counts = call[0], _indices(call), []
    for axis, (size, index) in enumerate(zip(x.shape[2:], indices, strict=True)):
        pads = axis_pads(call, axis, x.shape[2:], int(np.ptp(index[0])) + 1)
        before, after = pads if call.get("count_include_pad") else (0, 0)
        counts.append(((index >= -before) & (index < size + after)).sum(1))
    count = reduce(np.multiply.outer, counts)
    totals = _pooled(build.reduce_sum, windows_of(x, indices))
    is_one_number = call.get("count_include_pad") and not np.ptp(count)  # a model's hash depends on this choice
    return totals / constant(count.flat[0] if is_one_number else count[None, None], dtype=x.dtype)


def _p_norm(call: Call) -> Callable[[Node, list[int]], Node]:
    p = call.get("p", 2)
    if p in (1, 2):
        return REDUCTIONS[f"ReduceL{int(p)}"]
    return lambda x, axes: make("pow", build.reduce_sum(make("pow", abs(x), p), axes), 1 / p)


@converts("LpPool")
def _lp_pool(call: Call) -> Node:
    return _pooled(_p_norm(call), windows_of(call[0], _indices(call)))


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(call: Call) -> Node:
    names = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
    reduction = REDUCTIONS[names[call.op]] if call.op in names else _p_norm(call)
    return reduction(call[0], list(range(2, len(call[0].shape))))


def _unpooled_shape(call: Call) -> Sequence[int]:
    x, kernel = call[0], call.get("kernel_shape")
    pads, strides = padding(call, len(kernel))[1], call.get("strides", [1] * len(kernel))
    axes = enumerate(zip(x.shape[2:], strides, kernel, strict=True))
    sizes = [(size - 1) * stride + taps - sum(pads[axis :: len(kernel)]) for axis, (size, stride, taps) in axes]
    return call.integers(2) or [*x.shape[:2], *sizes]


def _pools_places(index: Node) -> tuple[Array, Array] | None:
    """If these are `_max_pool`'s indices: the start of each plane, and the places `[windows, taps]` within one."""
    if index.op != "add" or index.inputs[1].data is None:
        return None
    found = index.inputs[0].inputs[0] if index.inputs[0].op == "reshape" else index.inputs[0]
    if found.op != "take" or found.table.data is None or found.index.op != "add":
        return None
    choice, window_starts = found.index.inputs
    windows = math.prod(index.shape[2:])
    if choice.op != "top_k" or window_starts.data is None or found.table.size != windows * choice.inputs[0].shape[-1]:
        return None
    starts = np.arange(windows) * choice.inputs[0].shape[-1]
    is_pool = np.array_equal(window_starts.array.ravel(), starts) and index.inputs[1].shape[:2] == index.shape[:2]
    return (index.inputs[1].array.ravel(), found.table.array.reshape(windows, -1)) if is_pool else None


@converts("MaxUnpool")
def _max_unpool(call: Call) -> Node:
    """Each place takes the last value whose index names it. It looks only at the values that can, if that is known."""
    shape, known = _unpooled_shape(call), _pools_places(call[1])
    size, area = math.prod(shape), math.prod(shape[2:])
    if known and np.array_equal(known[0], np.arange(0, size, area)) and known[1].max() < area:
        places = known[1]
        candidates = (writers(places, area) // places.shape[1]).clip(max=len(places) - 1)
    elif size * call[0].size <= _MOST_PAIRS:
        area, candidates = size, np.broadcast_to(np.arange(call[0].size), (size, call[0].size))
    else:
        raise UnsupportedError("so many indices that do not come from a MaxPool of the same shape")
    values, index = (build.reshape(x, size // area, -1) for x in (call[0], call[1]))
    index = index - constant(np.arange(0, size, area)[:, None])
    hits = make("equal", build.take(index, candidates, 1), constant(np.arange(area)[:, None]))
    last = build.reshape(build.reduce_max(build.select(hits, constant(candidates + 1), 0), [2]), -1, area)
    return build.reshape(make("take_along", pad(values, 1, 1, 0, constant(0.0)), last, axis=1), *shape)


@converts("Col2Im")
def _columns_to_image(call: Call) -> Node:
    """Each pixel sums the taps of the windows that cover it."""
    x, sizes, kernel = call[0], call.integers(1) or [], call.integers(2) or []
    numbers = constant(np.arange(1, Type(I32, sizes).size + 1).reshape(1, 1, *sizes))  # the padding is 0
    pixels = _taps_last(windows_of(numbers, window_indices(call, sizes, kernel))).array.reshape(-1, math.prod(kernel)).T
    if x.shape[2] != pixels.shape[1]:
        raise ValueError(f"it has {x.shape[2]} blocks, and its image has {pixels.shape[1]}")
    sources = writers(pixels, numbers.size + 1)[1:]
    sources = sources[:, (sources < pixels.size).any(0)]
    taps = pad(build.reshape(x, x.shape[0], -1, pixels.size), 2, 0, 1, constant(0, dtype=x.dtype))
    return build.reshape(build.reduce_sum(build.take(taps, sources, 2), [3]), x.shape[0], -1, *sizes)
