"""A chain of ops on one noisy input, as one interpolated table.

Segments are spaced evenly within each octave of the input. Towards zero and towards infinity, most functions become a
power of their input, so a table ends there, and an input beyond it is folded back in, two octaves at a time.
An entry is one 32-bit word: 14 bits of value, 10 of slope and 8 of exponent.
"""

from dataclasses import dataclass

import numpy as np

from icosa.ir import build
from icosa.ir.chains import Chain
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import Array
from icosa.lowering import obstacles
from icosa.lowering.scaled import WIDTH, Scaled, offset

TOLERANCE = 2.0**-10.5
_LOWEST, _HIGHEST = -126, 128  # float32's octaves
_TINY, _HUGE = 2.0**_LOWEST, 2.0**_HIGHEST
_SEGMENT_BITS = range(2, 9)
_SURVEY_BITS, _PROBE_BITS = 4, 10  # samples an octave: to find where the table ends, and to measure it
_FRACTION_BITS = 8
_MOST_OCTAVES = 64


@dataclass(frozen=True)
class Table:
    """Row 0 of each side covers 0 to 2^low, and row r the octave from 2^(low + r - 1). The positive side is first."""

    starts: Array  # [sides, segments]
    rises: Array
    low: int
    segment_bits: int
    error: float  # the largest that was measured
    growth_below: Array  # for each side, the power of two by which the function grows over two octaves
    growth_above: Array

    @property
    def rows(self) -> int:
        return int(self.starts.shape[1]) >> self.segment_bits


def _octaves(low: int, high: int, bits: int) -> Array:
    return np.ldexp(1 + np.arange(1 << bits) / (1 << bits), np.arange(low, high)[:, None])


class _Samples:
    """The chain's values on each side of zero, within float32's range, and how far float32 itself strays."""

    def __init__(self, chain: Chain, signs: Array, x: Array) -> None:
        points = signs.reshape(-1, *(1,) * x.ndim) * x
        with np.errstate(all="ignore"):
            exact, single = (np.nan_to_num(chain(points.astype(kind))) for kind in (np.float64, np.float32))
        self.values = exact.clip(-_HUGE, _HUGE)
        strays = np.abs(single.astype(np.float64).clip(-_HUGE, _HUGE) - self.values)
        self.noise = strays.max(-1, keepdims=True) + _TINY


def _tail(values: Array, noise: Array) -> tuple[int, Array]:
    """Of octaves that run outwards: the first from which the function is a power, and its growth over two of them."""
    noise = np.maximum.accumulate(noise, 1)  # what cancels in float32 cancels in float64 too, further out
    for first in range(values.shape[1] - 3):
        anchor, steps = values[:, first : first + 2], np.arange(values.shape[1] - first)
        with np.errstate(all="ignore"):
            ratios = np.log2(values[:, first + 2, 0] / anchor[:, 0, 0])
            growth = np.rint(np.nan_to_num(ratios, posinf=0, neginf=0)).astype(np.int64)
            law = np.ldexp(anchor[:, steps % 2], (growth[:, None] * (steps // 2))[..., None]).clip(-_HUGE, _HUGE)
        allowed = TOLERANCE / 4 * np.abs(values[:, first:]) + 2 * noise[:, first:]
        if (np.abs(law - values[:, first:]) <= allowed).all():
            return first, growth
    return values.shape[1], np.zeros(len(values), np.int64)


def _extent(chain: Chain, signs: Array) -> tuple[int, int, Array, Array]:
    """The octaves that a table needs, and the function's growth below and above them."""
    survey, one = _Samples(chain, signs, _octaves(_LOWEST, _HIGHEST - 1, _SURVEY_BITS)), -_LOWEST
    inner, shrinkage = _tail(survey.values[:, one::-1], survey.noise[:, one::-1])
    outer, growth = _tail(survey.values[:, one:], survey.noise[:, one:])
    return -inner - 1, outer + 2, -shrinkage, growth


def fit(chain: Chain, signed: bool) -> Table | None:
    """The smallest table within tolerance, if there is one.

    The tolerance is relative to the value. Where the function is steep or crosses zero, it is relative to a quarter of
    `x f'(x)`, which is less than a map's noise in x would change it by.
    """
    signs = np.array([1.0, -1.0][: 1 + signed])
    low, high, below, above = _extent(chain, signs)
    if high - low > _MOST_OCTAVES:
        return None
    steps = np.arange((1 << _PROBE_BITS) + 1) / (1 << _PROBE_BITS)
    x = np.concatenate([np.ldexp(steps, low)[None], np.ldexp(1 + steps, np.arange(low, high)[:, None])])
    samples = _Samples(chain, signs, x)
    y = samples.values[..., :-1]
    steepness = np.abs(np.diff(samples.values) / np.diff(x) * x[:, :-1])
    scale = np.maximum(np.abs(y), steepness / 4) + samples.noise / TOLERANCE
    judged = np.ones(y.shape, bool)
    judged[:, 0], judged[np.abs(y) > _HUGE / 16] = not below.any(), False  # folded inputs never read row 0
    for bits in _SEGMENT_BITS:
        step = 1 << (_PROBE_BITS - bits)
        ends, segments = samples.values[..., ::step], y.reshape(*y.shape[:2], -1, step)
        starts, rises = ends[..., :-1], np.diff(ends)
        errors = starts[..., None] + rises[..., None] * np.arange(step) / step - segments
        # A chord lies to one side of its curve, and the fraction is rounded down: move each line to make up for both.
        bias = errors.mean(-1)
        bias[:, 0, 0] = 0
        error = float((np.abs(errors - bias[..., None]).reshape(y.shape) / scale).max(initial=0, where=judged))
        if error <= TOLERANCE:
            centred = starts - bias + rises / (2 << _FRACTION_BITS)
            centred[:, 0, 0], rises[:, 0] = starts[:, 0, 0], rises[:, 0] * (not below.any())
            centred = np.maximum(centred, 0) if samples.values.min() >= 0 else centred
            return Table(centred.reshape(len(signs), -1), rises.reshape(len(signs), -1), low, bits, error, below, above)
    return None


def _entries(table: Table) -> tuple[Array, int]:
    """The packed words, and the exponent that their last field is subtracted from."""
    size = np.maximum(np.abs(table.starts) / 8191, np.abs(table.rises) / 511)
    exponent = np.frexp(size)[1]
    top = int(exponent.max(where=size > 0, initial=-200))
    exponent = np.where(size > 0, exponent, -500).clip(top - 255)
    value, rise = (np.rint(np.ldexp(part, -exponent)).astype(np.int64) for part in (table.starts, table.rises))
    return ((value << 18) | ((rise + 512) << 8) | (top - exponent)).ravel(), top


def _growth(folds: Node, growths: Array, x: Scaled) -> Node:
    """What `folds` of two octaves add to the result's exponent."""

    def times(factor: int) -> Node:
        if factor == 0:
            return constant(0)
        if abs(factor).bit_count() != 1:
            return obstacles.integer_op("mul", [folds, constant(factor)], {})
        size = folds << (abs(factor).bit_length() - 1)
        return size if factor > 0 else -size

    positive, negative = int(growths[0]), int(growths[-1])
    return times(positive) if positive == negative else build.select(x.m < 0, times(negative), times(positive))


def look_up(table: Table, x: Scaled, name: str) -> Scaled:
    bits = table.segment_bits + _FRACTION_BITS
    size = abs(x.m)
    shift = make("headroom", size)
    # Rows are counted from 0 here for the first whole octave, whose leading bit adds one more below.
    row, growth = offset(x.e, WIDTH - 1 - table.low) - shift, constant(0)
    if table.growth_below.any():
        folds = build.select(size, build.minimum(row, 0) >> 1, 0)
        row, growth = row - (folds << 1), _growth(folds, table.growth_below, x)
    if table.growth_above.any():
        folds = build.select(size, build.maximum(row - (table.rows - 3), 0) >> 1, 0)
        row, growth = row - (folds << 1), _growth(folds, table.growth_above, x) + growth
    within = (size << shift) >> build.clamp(WIDTH - 1 - bits - row, WIDTH - 1 - bits, 31)
    position = build.select(size, (build.clamp(row, 0, table.rows) << bits) + within, 0)
    position = build.minimum(position, (table.rows << bits) - 1)
    index = position >> _FRACTION_BITS
    if len(table.starts) == 2:
        index = build.select(x.m < 0, index + (table.rows << table.segment_bits), index)

    words, top = _entries(table)
    word = build.take(constant(words, name), index)
    slope = ((word & 0x3FF00) - (512 << 8)) << 8
    m = ((word >> 18) << 16) + make("product", slope, position & (1 << _FRACTION_BITS) - 1, shift=_FRACTION_BITS)
    if table.starts.min() >= 0:
        m = build.maximum(m, 0)
    return Scaled(m, offset(growth, top - 16) - (word & 255), 2)
