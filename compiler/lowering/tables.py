"""One-input functions as interpolated tables.

Segments are spaced evenly within each octave of the input, so one table serves every input scale. An entry is one
32-bit word: 14 bits of value, 10 of slope and 8 of exponent.
"""

from dataclasses import dataclass

import numpy as np

from icosa.ir import build
from icosa.ir.chains import Function
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import Array
from icosa.lowering.scaled import WIDTH, Scaled, offset

TOLERANCE = 2.0**-10
_LOWEST, _HIGHEST = -96, 128  # the octaves of input that are resolved: up to the largest float32
_SEGMENT_BITS = range(2, 9)
_PROBE_BITS = 10
_FRACTION_BITS = 8
_CORE = 6  # a lone op must meet the tolerance up to 2^6; beyond that its domain may end
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Table:
    """Row 0 of each side covers 0 to 2^low, and row r the octave from 2^(low + r - 1)."""

    values: Array  # [sides, segments + 1] at the ends of the segments: positive inputs, then negative ones
    low: int
    segment_bits: int
    error: float  # the largest that was measured, relative to the function's size nearby
    saturates: bool  # whether the function still changes beyond the last row

    @property
    def rows(self) -> int:
        return int(self.values.shape[1]) >> self.segment_bits


def _grid(low: int, high: int, bits: int) -> Array:
    steps = np.arange(1 << bits) / (1 << bits)
    octaves = np.ldexp(1 + steps, np.arange(low, high)[:, None]).ravel()
    return np.concatenate([np.ldexp(steps, low), octaves, [2.0**high]])


def fit(function: Function, signed: bool, lone_op: bool) -> Table | None:
    """The smallest table within tolerance. A longer chain that has none gives None, and is then lowered op by op."""
    signs = np.array([[1.0], [-1.0]][: 1 + signed])
    with np.errstate(all="ignore"):
        at_zero = np.nan_to_num(function(signs * 0.0))

        def sample(x: Array) -> Array:
            y = function(signs * x)
            return np.asarray(np.where(np.isnan(y), at_zero, y).clip(-_LARGEST, _LARGEST))

        x = _grid(_LOWEST, _HIGHEST, _PROBE_BITS)
        y = sample(x)
    octave = np.frexp(x)[1] - 1
    near_zero = (np.abs(y - y[:, :1]) <= np.abs(y[:, :1]) / 64).all(0) | (x < 2.0**_LOWEST)
    settled = (np.abs(y - y[:, -1:]) <= np.abs(y[:, -1:]) * 2.0**-14 + 1e-45).all(0)
    low = int(octave[~near_zero].min(initial=0))
    high = int(octave[~settled & (x > 0)].max(initial=low)) + 1
    ordinary = np.abs(y[:, (x >= 1 / 8) & (x <= 4)])
    usual = float(np.median(ordinary[ordinary > 0])) if ordinary.any() else 0.0

    exact = sample(_grid(low, high, _PROBE_BITS))
    size = np.abs(exact[:, :-1]).reshape(len(signs), -1, 1 << _PROBE_BITS)
    scale = np.maximum(size, np.minimum(size.max(-1, keepdims=True), usual) / 16).clip(max(usual * 2.0**-16, 1e-45))
    judged = slice(low == _LOWEST, max(_CORE - low + 1, 2) if lone_op else None)
    for bits in _SEGMENT_BITS:
        ends, step = exact[:, :: 1 << _PROBE_BITS - bits], 1 << _PROBE_BITS - bits
        lines = ends[:, :-1, None] + np.diff(ends)[..., None] * np.arange(step) / step
        errors = np.abs(lines.reshape(size.shape) - exact[:, :-1].reshape(size.shape)) / scale * (size < 1e30)
        error = float(errors[:, judged].max(initial=0))
        if error <= TOLERANCE or (lone_op and bits == _SEGMENT_BITS[-1]):
            failing = np.quantile(errors, 0.9, axis=-1).max(0) > 16 * TOLERANCE
            rows = next((int(row) for row in np.flatnonzero(failing) if row + low > _CORE), len(failing))
            return Table(ends[:, : (rows << bits) + 1], low, bits, error, saturates=rows < len(failing))
    return None


def _entries(table: Table) -> tuple[Array, int]:
    """The packed words, and the exponent that their last field is subtracted from."""
    start, slope = table.values[:, :-1], np.diff(table.values)
    size = np.maximum(np.abs(start) / 8191, np.abs(slope) / 511)
    exponent = np.frexp(size)[1]
    top = int(exponent.max(where=size > 0, initial=-200))
    exponent = np.where(size > 0, exponent, -500).clip(top - 255)
    value, rise = (np.rint(np.ldexp(part, -exponent)).astype(np.int64) for part in (start, slope))
    return (value << 18 | rise + 512 << 8 | top - exponent).ravel(), top


def look_up(table: Table, x: Scaled, name: str) -> tuple[Scaled, Node | None]:
    """The function's values, and which inputs lie beyond the table's domain."""
    bits = table.segment_bits + _FRACTION_BITS
    size = abs(x.m)
    shift = make("headroom", size)
    row = offset(x.e, WIDTH - 1 - table.low) - shift
    within = (size << shift) >> build.clamp(WIDTH - 1 - bits - row, WIDTH - 1 - bits, 31)
    position = build.select(size, (build.clamp(row, 0, table.rows) << bits) + within, 0)
    last = (table.rows << bits) - 1
    beyond, position = position > last, build.minimum(position, last)
    index = position >> _FRACTION_BITS
    if len(table.values) == 2:
        index = build.select(x.m < 0, index + (table.rows << table.segment_bits), index)

    words, top = _entries(table)
    word = build.take(constant(words, name), index)
    slope = (word & 0x3FF00) - (512 << 8) << 8
    m = (word >> 18 << 16) + make("product", slope, position & (1 << _FRACTION_BITS) - 1, shift=_FRACTION_BITS)
    if table.values.min() >= 0:
        m = build.maximum(m, 0)
    return Scaled(m, top - 16 - (word & 255), 2), beyond if table.saturates else None
