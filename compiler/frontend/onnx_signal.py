"""Converters for running sums and Fourier transforms. A complex tensor has its two parts on its last axis."""

import math

import numpy as np

from icosa.frontend.converters import Call, UnsupportedError, converts, normal_axis
from icosa.frontend.onnx_layout import pad
from icosa.ir import build
from icosa.ir.graph import Node, constant
from icosa.ir.types import F32, Array, Type


@converts("CumSum", "CumProd")
def _cumulative(call: Call) -> Node:
    """A prefix sum or product in log n rounds: each joins the partial results from twice as far back."""
    x, multiplies = call[0], call.op == "CumProd"
    if call[1].data is None:
        raise UnsupportedError("an axis that depends on the data", reads=[x + build.reduce_sum(x, range(len(x.shape)))])
    axis, neutral = normal_axis(call[1].array.item(), len(x.shape)), constant(int(multiplies), dtype=x.dtype)
    reverse = call.get("reverse")

    def delayed(y: Node, distance: int) -> Node:
        return pad(y, axis, *((-distance, distance) if reverse else (distance, -distance)), neutral)

    x = delayed(x, 1) if call.get("exclusive") else x
    for bit in range((x.shape[axis] - 1).bit_length()):
        x = x * delayed(x, 1 << bit) if multiplies else x + delayed(x, 1 << bit)
    return x


def _times_minus_i(x: Node, factors: Array, name: str) -> Node:
    """Complex `x` times -i, and times real `factors`."""
    return build.take(x, np.array([1, 0]), len(x.shape) - 1) * constant(factors[..., None] * [1, -1], name)


def _circle(turns: Array) -> tuple[Array, Array]:
    """The cosines and sines of these shares of a full turn, with exact zeros."""
    return np.cos(2 * np.pi * turns).round(12), np.sin(2 * np.pi * turns).round(12)


def _butterfly(parts: Node) -> Node:
    """The transform along axis 3, whose length is a prime, with its results on axis 1."""
    radix, first = parts.shape[3], build.sliced(parts, 3, 0, 1)
    if radix == 2:
        second = build.sliced(parts, 3, 1, 2)
        return build.concat([first + second, first - second], 1)
    Type(F32, (radix, radix))  # refuses a large prime before its table is made
    steps = np.arange(1, radix // 2 + 1)
    cosines, sines = _circle((np.arange(radix)[:, None] * steps / radix)[:, None, :, None])
    ahead, behind = build.take(parts, steps, 3), build.take(parts, radix - steps, 3)
    even = build.reduce_sum((ahead + behind) * constant(cosines[..., None], "fourier.cosines"), [3])
    return first + even + build.reduce_sum(_times_minus_i(ahead - behind, sines, "fourier.sines"), [3])


def _fourier(x: Node) -> Node:
    """The transform of `[rows, length, 2]`, with a stage for each prime factor of its length.

    A spectrum's weak bins lie far below its strong ones, so the rounding of one dense map would bury them.
    """
    rows, length, _ = x.shape
    done = 1  # `x` is [rows, bins, sequences, 2]: the transforms, of this length, of interleaved sequences
    while done < length:
        rest = length // done
        radix = next((n for n in range(2, math.isqrt(rest) + 1) if rest % n == 0), rest)
        parts = build.reshape(x, rows, 1, done, radix, -1, 2)
        if done > 1:
            cosines, sines = _circle(np.outer(np.arange(done), np.arange(1, radix))[..., None] / (radix * done))
            later = build.sliced(parts, 3, 1, radix)
            later = later * constant(cosines[..., None], "twiddles.cosines") + _times_minus_i(later, sines, "twiddles")
            parts = build.concat([build.sliced(parts, 3, 0, 1), later], 3)
        x, done = _butterfly(parts), done * radix
    return build.reshape(x, rows, length, 2)


def _complex_rows(x: Node, length: int) -> Node:
    """`[..., samples, parts]` as `[rows, length, 2]`, cut or filled with zeros."""
    rows = build.reshape(x, -1, *x.shape[-2:])
    return pad(pad(rows, 1, 0, length - x.shape[-2], constant(0.0)), 2, 0, 2 - x.shape[-1], constant(0.0))


def _spectrum(x: Node, length: int, is_one_sided: bool) -> Node:
    y = build.sliced(_fourier(_complex_rows(x, length)), 1, 0, length // 2 + 1 if is_one_sided else length)
    return build.reshape(y, *x.shape[:-2], -1, 2)


def _signal(x: Node, length: int, is_one_sided: bool) -> Node:
    """The inverse transform. Half a spectrum stands for that of a real signal, whose other half mirrors it."""
    rows, bins = _complex_rows(x, length), np.arange(length)
    if is_one_sided:
        signs = np.where(2 * bins[:, None] > length, [1.0, -1.0], 1.0)
        rows = build.take(rows, np.minimum(bins, length - bins), 1) * constant(signs)
    y = build.sliced(build.take(_fourier(rows), -bins % length, 1), 2, 0, 1 if is_one_sided else 2)
    return build.reshape(y / length, *x.shape[:-2], length, -1)


@converts("DFT")
def _dft(call: Call) -> Node:
    (given,) = call.integers(2, "axis") or [-2 if call.opset >= 20 else 1]
    axis, is_inverse, is_one_sided = normal_axis(given, len(call[0].shape)), call.get("inverse"), call.get("onesided")
    x = build.move_axis(call[0], axis, -2)
    (length,) = call.integers(1) or [2 * x.shape[-2] - 2 if is_inverse and is_one_sided else x.shape[-2]]
    return build.move_axis((_signal if is_inverse else _spectrum)(x, length, is_one_sided), -2, axis)


@converts("STFT")
def _stft(call: Call) -> Node:
    signal, window, (step,) = call[0], call.optional(2), call.integers(1) or []
    signal = build.reshape(signal, *signal.shape[:2], -1)
    (length,) = call.integers(3) or [window.size if window else signal.shape[1]]
    frames = build.take(signal, np.arange(0, signal.shape[1] - length + 1, step)[:, None] + np.arange(length), 1)
    return _spectrum(frames * build.reshape(window, -1, 1) if window else frames, length, call.get("onesided", 1))
