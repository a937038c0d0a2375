"""Reads back the function that an integer table holds, in the forms that a compiled program uses.

A packed table has a word for each straight segment: 14 bits of value, 10 of rise and 8 of exponent. Segments are spaced
evenly within each octave of the input. If there is a half for negative inputs, it comes second.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from icosa.ir.ops import OPS
from icosa.ir.types import Array
from icosa.rules.nonlinear import fitting, growth

_SEGMENT_BITS = range(2, 9)
_MOST_ROWS = 256  # one for each octave of float32
_JOINED = 0.6  # the share of its segments that must start where the one before ends
_SEARCHED_OCTAVES = 12  # that one fit covers
_ERF_SPANS = np.geomspace(2.5, 8, 256)[:, None]  # over less, erf(x) / x looks like other even functions


def _knots(segments: int, bits: int) -> Array:
    """Where the segments of one half start and end. The first row covers 0 to 1."""
    row, step = np.divmod(np.arange(segments + 1), 1 << bits)
    return np.where(row, np.ldexp(1 + step / (1 << bits), row - 1), step / (1 << bits))


def _roughness(rises: Array, bits: int) -> float:
    """How much the slope jumps from segment to segment. It is least for the spacing that the table has."""
    slopes = rises / np.diff(_knots(rises.shape[1], bits))
    sizes = np.abs(slopes[:, 1:]) + np.abs(slopes[:, :-1])
    return float((np.abs(np.diff(slopes)) / np.where(sizes, sizes, 1)).sum())


def unpacked(words: Array) -> tuple[Array, Array] | None:
    """Rising inputs and their values, each up to a scale, if the words are a packed table."""
    unit = np.ldexp(1.0, -(words & 255))
    starts, rises = (words >> 18) * unit, (((words >> 8) & 1023) - 512) * unit
    slack = 4 * np.maximum(unit[1:], unit[:-1]) + np.abs(starts[1:]) / 256
    joins = np.abs((starts + rises)[:-1] - starts[1:]) <= slack
    if len(words) % 4 or joins.mean() < _JOINED or np.abs(words).max() < 1 << 28:
        return None
    halves = 1 if joins[len(words) // 2 - 1] or len(words) % 8 else 2
    starts, rises = starts.reshape(halves, -1), rises.reshape(halves, -1)
    segments = starts.shape[1]
    spacings = [bits for bits in _SEGMENT_BITS if segments % (1 << bits) == 0 and segments >> bits <= _MOST_ROWS]
    if not spacings:
        return None
    x = _knots(segments, min(spacings, key=partial(_roughness, rises)))[:-1]
    if halves == 1:
        return x, starts[0]
    return np.concatenate([-x[:0:-1], x]), np.concatenate([starts[1, :0:-1], starts[0]])


def _through(x: Array, y: Array) -> fitting.Function:
    return lambda inputs: np.asarray(np.interp(inputs, x, y))


def _packed_verdicts(x: Array, y: Array, tolerance: float) -> Iterator[str | None]:
    for octave in range(0, int(np.log2(x[-1])) + _SEARCHED_OCTAVES // 2, _SEARCHED_OCTAVES):
        yield fitting.banned_function(_through(np.ldexp(x, -octave), y), tolerance)
    for sign in (1, -1):
        if growth.outruns_powers(_through(x, y), sign * x[-1]):
            yield fitting.EXPONENTIAL


def _plain_verdict(entries: Array, tolerance: float) -> str | None:
    """After range reduction, a table holds one octave of an exponential, or erf(x) / x."""
    if entries.min() <= 0:
        return None
    line = np.linspace(0, 1, len(entries))
    if entries.max() > 1.5 * entries.min() and fitting.line_error(np.log(entries), line[None]) <= tolerance:
        return fitting.EXPONENTIAL
    kept = slice(1, None, max(1, len(entries) // 32))
    erfs = OPS["erf"].meaning(_ERF_SPANS * line[kept])
    return fitting.ERF if fitting.line_error((entries * line)[kept], erfs) <= tolerance else None


def function(entries: Array, tolerance: float) -> str | None:
    """The banned function, or the exponential, that a one-dimensional integer table holds."""
    if points := unpacked(entries):
        return next(filter(None, _packed_verdicts(*points, tolerance)), None)
    return _plain_verdict(entries, tolerance)
