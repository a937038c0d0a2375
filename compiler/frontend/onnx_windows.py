"""The sliding windows of convolutions and pools."""

from collections.abc import Sequence

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError
from icosa.frontend.onnx_layout import pad
from icosa.ir import build
from icosa.ir.graph import Node, constant
from icosa.ir.types import Array


def padding(call: Call, count: int) -> tuple[str, list[int]]:
    """The mode of automatic padding, and the explicit pads of `count` axes, which only apply without one."""
    mode, pads = call.get("auto_pad") or "NOTSET", call.get("pads")
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"there is no auto_pad {mode!r}")
    return mode, pads if pads and mode == "NOTSET" else [0] * 2 * count


def axis_pads(call: Call, axis: int, sizes: Sequence[int], reach: int) -> tuple[int, int]:
    """The padding before and after one of the spatial axes of those `sizes`, for windows that span `reach`."""
    mode, pads = padding(call, len(sizes))
    if not mode.startswith("SAME"):
        return pads[axis], pads[axis + len(sizes)]
    size, stride = sizes[axis], call.get("strides", [1] * len(sizes))[axis]
    total = max(0, (size - 1) // stride * stride + reach - size)
    before = (total + (mode == "SAME_LOWER")) // 2
    return before, total - before


def window_indices(call: Call, sizes: Sequence[int], kernel: Sequence[int], ceil_mode: bool = False) -> list[Array]:
    """For each spatial axis, the position `[outputs, taps]` that each tap reads. Padding lies outside the axis."""
    count = len(kernel)
    indices = []
    for axis, (size, taps) in enumerate(zip(sizes, kernel, strict=True)):
        stride, dilation = (call.get(name, [1] * count)[axis] for name in ("strides", "dilations"))
        reach = dilation * (taps - 1) + 1
        before, after = axis_pads(call, axis, sizes, reach)
        stop = min(size, size + after - reach + stride) if ceil_mode else size + after - reach + 1
        if stop <= -before:
            raise ValueError(f"a window of {reach} does not fit an axis of {size} with its padding")
        indices.append(np.arange(-before, stop, stride)[:, None] + dilation * np.arange(taps))
    return indices


def windows_of(x: Node, indices: list[Array], repeat_edges: bool = False) -> Node:
    """`[batch, channels, outputs, taps, outputs, taps, ...]`. Padding is zero, or repeats a tap inside the window."""
    shifted = []
    for axis, index in enumerate(indices, 2):
        size = x.shape[axis]
        if repeat_edges:
            inside = (index >= 0) & (index < size)
            if not inside.any(1).all():
                raise UnsupportedError("a window that holds only padding")
            shifted.append(np.where(inside, index, np.take_along_axis(index, inside.argmax(1)[:, None], 1)))
        else:
            before = max(0, -int(index.min()))
            x = pad(x, axis, before, max(0, int(index.max()) + 1 - size), constant(0, dtype=x.dtype))
            shifted.append(index + before)
    flat = np.zeros((), np.int64)
    for size, index in zip(x.shape[2:], shifted, strict=True):
        flat = flat[..., None, None] * size + index
    return build.take(build.reshape(x, *x.shape[:2], -1), flat, 2)
