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
_VALUE_BITS, _RISE_BITS, _EXPONENT_BITS = 14, 10, 8  # of an entry, from its top
_VALUE_SHIFT = _RISE_BITS + _EXPONENT_BITS
_RISE_MASK, _RISE_BIAS, _EXPONENT_MASK = (1 << _RISE_BITS) - 1, 1 << (_RISE_BITS - 1), (1 << _EXPONENT_BITS) - 1
_SMALL_TABLE, _MANY_ELEMENTS = 2048, 32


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
    # What cancels in float32 cancels in float64 too, further out, where the two then agree on a wrong value.
    cancels = noise > TOLERANCE / 4 * np.abs(values).max(-1, keepdims=True)
    noise = np.maximum(noise, np.maximum.accumulate(noise * cancels, 1))
    for first in range(values.shape[1] - 3):
        anchor = values[:, first : first + 2]  # the two octaves that the rest must repeat
        steps = np.arange(values.shape[1] - first)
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
    survey = _Samples(chain, signs, _octaves(_LOWEST, _HIGHEST - 1, _SURVEY_BITS))
    one = -_LOWEST  # the octave that starts at 1
    inner, shrinkage = _tail(survey.values[:, one::-1], survey.noise[:, one::-1])
    outer, growth = _tail(survey.values[:, one:], survey.noise[:, one:])
    return -inner - 1, outer + 2, -shrinkage, growth


class _Curve:
    """The chain, sampled finely in each row of a table, with the size that each error is measured against.

    That is the value. Where the function is steep or crosses zero, it is a quarter of `x f'(x)`, which is less than
    a map's noise in x would change it by.
    """

    def __init__(self, chain: Chain, signs: Array, low: int, high: int, reads_row_zero: bool) -> None:
        steps = np.linspace(0, 1, (1 << _PROBE_BITS) + 1)
        x = np.concatenate([np.ldexp(steps, low)[None], np.ldexp(1 + steps, np.arange(low, high)[:, None])])
        samples = _Samples(chain, signs, x)
        self.with_ends = samples.values  # [sides, rows, samples + 1]
        self.values = samples.values[..., :-1]
        steepness = np.abs(np.diff(samples.values) / np.diff(x) * x[:, :-1])
        self.scale = np.maximum(np.abs(self.values), steepness / 4) + samples.noise / TOLERANCE
        self.judged = np.abs(self.values) <= _HUGE / 16  # the kink where it becomes infinite is not
        self.judged[:, 0] &= reads_row_zero

    def lines(self, segment_bits: int) -> tuple[Array, Array, float]:
        """The start and rise of each segment's line, and the largest error."""
        step = 1 << (_PROBE_BITS - segment_bits)
        ends = self.with_ends[..., ::step]
        starts, rises = ends[..., :-1], np.diff(ends)
        chords = starts[..., None] + rises[..., None] * np.arange(step) / step
        errors = chords - self.values.reshape(chords.shape)
        # A chord lies to one side of its curve, and the fraction is rounded down: move each line to make up for both.
        bias = errors.mean(-1)
        bias[:, 0, 0] = 0
        centred = starts - bias + rises / (2 << _FRACTION_BITS)
        centred[:, 0, 0] = starts[:, 0, 0]  # zero gives exactly the function's value there
        if self.with_ends.min() >= 0:
            centred = np.maximum(centred, 0)
        relative = np.abs(errors - bias[..., None]).reshape(self.scale.shape) / self.scale
        return centred, rises, float(relative.max(initial=0, where=self.judged))


def fit(chain: Chain, signed: bool) -> Table | None:
    """The smallest table within tolerance, if there is one."""
    signs = np.array([1.0, -1.0] if signed else [1.0])
    low, high, below, above = _extent(chain, signs)
    if high - low > _MOST_OCTAVES:
        return None
    folds_below = bool(below.any())  # then only zero itself reads row 0
    curve = _Curve(chain, signs, low, high, reads_row_zero=not folds_below)
    for bits in _SEGMENT_BITS:
        starts, rises, error = curve.lines(bits)
        if error <= TOLERANCE:
            if folds_below:
                rises[:, 0] = 0
            return Table(starts.reshape(len(signs), -1), rises.reshape(len(signs), -1), low, bits, error, below, above)
    return None


def pays(table: Table, elements: int) -> bool:
    """Whether the time that a table saves on this many elements is worth its size, beside a function's own 6 KB."""
    return table.starts.size <= _SMALL_TABLE or elements >= _MANY_ELEMENTS


def _entries(table: Table) -> tuple[Array, int]:
    """The packed words, and the exponent that their last field is subtracted from."""
    largest_value, largest_rise = (1 << (_VALUE_BITS - 1)) - 1, _RISE_BIAS - 1
    size = np.maximum(np.abs(table.starts) / largest_value, np.abs(table.rises) / largest_rise)
    exponent = np.frexp(size)[1]
    top = int(exponent.max(where=size > 0, initial=-200))
    lowest = top - _EXPONENT_MASK
    exponent = np.where(size > 0, exponent, lowest).clip(lowest)
    value, rise = (np.rint(np.ldexp(part, -exponent)).astype(np.int64) for part in (table.starts, table.rises))
    words = (value << _VALUE_SHIFT) | ((rise + _RISE_BIAS) << _EXPONENT_BITS) | (top - exponent)
    return words.ravel(), top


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


def _folded(table: Table, x: Scaled, size: Node, row: Node) -> tuple[Node, Node]:
    """Brings a row from beyond either end of the table back in, and gives what that adds to the result's exponent."""
    growth = constant(0)
    if table.growth_below.any():
        folds = build.select(size, build.minimum(row, 0) >> 1, 0)
        row, growth = row - (folds << 1), _growth(folds, table.growth_below, x)
    if table.growth_above.any():
        folds = build.select(size, build.maximum(row - (table.rows - 3), 0) >> 1, 0)
        row, growth = row - (folds << 1), _growth(folds, table.growth_above, x) + growth
    return row, growth


def _position(table: Table, x: Scaled) -> tuple[Node, Node]:
    """Where `|x|` lies on one side of the table, as a segment's number with a fraction, and the growth from folding."""
    bits = table.segment_bits + _FRACTION_BITS  # of a position within its row
    size = abs(x.m)
    shift = make("headroom", size)
    # Rows are counted from 0 here for the first whole octave, whose leading bit adds one more below.
    row, growth = _folded(table, x, size, offset(x.e, WIDTH - 1 - table.low) - shift)
    spare = WIDTH - 1 - bits
    within = (size << shift) >> build.clamp(spare - row, spare, 31)
    position = build.select(size, (build.clamp(row, 0, table.rows) << bits) + within, 0)
    return build.minimum(position, (table.rows << bits) - 1), growth


def look_up(table: Table, x: Scaled, name: str) -> Scaled:
    position, growth = _position(table, x)
    index = position >> _FRACTION_BITS
    if len(table.starts) == 2:
        index = build.select(x.m < 0, index + (table.rows << table.segment_bits), index)
    words, top = _entries(table)
    word = build.take(constant(words, name), index)

    # The value and the rise are both moved up to the full width.
    spare = WIDTH - _VALUE_BITS
    rise_in_place = (word & (_RISE_MASK << _EXPONENT_BITS)) - (_RISE_BIAS << _EXPONENT_BITS)
    rise = rise_in_place << (spare - _EXPONENT_BITS)
    value = (word >> _VALUE_SHIFT) << spare
    m = value + make("product", rise, position & ((1 << _FRACTION_BITS) - 1), shift=_FRACTION_BITS)
    if table.starts.min() >= 0:
        m = build.maximum(m, 0)
    return Scaled(m, offset(growth, top - spare) - (word & _EXPONENT_MASK), slack=2)
