"""Comparing scaled values, and making them whole. Both first round to float32, so a tie there is a tie here."""

from collections.abc import Sequence

from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.lowering.scaled import SMALLEST, UNKNOWN, WIDTH, Scaled, offset, select, shifted_down

_FLOAT_BITS = 24  # of float32's significand
_SPARE_BITS = WIDTH - _FLOAT_BITS
_LEAST_EXPONENT, _FLOAT_OCTAVES = -125 - WIDTH, 254  # of a full-width mantissa that is a normal float32


def _as_float32(m: Node) -> Node:
    """A full-width mantissa's top 24 bits, rounded to the nearest, with ties to even."""
    is_odd = (m >> _SPARE_BITS) & 1
    return (m + is_odd + ((1 << (_SPARE_BITS - 1)) - 1)) >> _SPARE_BITS


def _order_key(x: Scaled) -> Node:
    """The bits of the nearest float32's magnitude, with its sign. They are in the same order as the values."""
    if x.origin and (x.origin.source.m.data is not None or x.origin.source.m.size <= x.m.size):
        return x.origin.move(_order_key(x.origin.source))  # once for a table, rather than for each read of it
    x = x.normal
    octave = offset(x.e, -_LEAST_EXPONENT)
    significand = _as_float32(shifted_down(abs(x.m), -octave))
    size = (build.clamp(octave, 0, _FLOAT_OCTAVES - 1) << (_FLOAT_BITS - 1)) + significand
    size = build.select(octave < _FLOAT_OCTAVES, size, (_FLOAT_OCTAVES + 1) << (_FLOAT_BITS - 1))
    return build.select(x.m < 0, -size, size) if x.is_signed else size


def order_key(x: Scaled, axes: Sequence[int]) -> Node:
    """Integers that are in the same order along `axes` as the values."""
    return _order_key(x) if x.varies_along(axes) else x.m


def _mantissas_compare(a: Scaled, b: Scaled) -> bool:
    return a.is_zero or b.is_zero or a.e is b.e


def compare(op: str, a: Scaled, b: Scaled) -> Node:
    """`less` or `equal`."""
    return make(op, a.m, b.m) if _mantissas_compare(a, b) else make(op, _order_key(a), _order_key(b))


def extreme(op: str, a: Scaled, b: Scaled) -> Scaled:
    """`min` or `max`."""
    if _mantissas_compare(a, b):
        m, live = make(op, a.m, b.m), b if a.is_zero else a
        keeps_exponent = live.rough or live.slack >= UNKNOWN
        e = live.e if keeps_exponent else build.select(m, live.e, SMALLEST)
        return Scaled(m, e, max(a.slack, b.slack), a.rough or b.rough)
    chosen = select(compare("less", a, b), *((b.normal, a.normal) if op == "max" else (a.normal, b.normal)))
    if op == "max" and not (a.is_signed and b.is_signed):
        chosen.m = build.maximum(chosen.m, 0)
    return chosen


def largest(x: Scaled, axes: Sequence[int]) -> Scaled:
    if not x.varies_along(axes):
        return Scaled(build.reduce_max(x.m, axes), x.e, UNKNOWN)
    # The winner's sign and exponent come first, and then its mantissa.
    x = x.normal
    size = build.select(x.m, x.e - (x.e.bounds[0] - 1), 0)
    octave = build.select(x.m < 0, -size, size) if x.is_signed else size
    wins = make("equal", octave, build.reduce_max(octave, axes))
    m, e = (build.reduce_max(build.select(wins, part, part.bounds[0]), axes) for part in (x.m, x.e))
    return Scaled(m, e, 0)


def floor(x: Scaled) -> Scaled:
    m, e = _as_float32(x.normal.m), offset(x.normal.e, _SPARE_BITS)
    return Scaled(shifted_down(m, -e), build.maximum(e, 0), UNKNOWN)


def rounded(x: Scaled) -> Scaled:
    """The nearest whole numbers, with ties to even."""
    m, e = _as_float32(x.normal.m), offset(x.normal.e, _SPARE_BITS)
    shift = build.clamp(-e, 0, _FLOAT_BITS + 2)
    almost_half = (constant(1) << shift) - 1  # of a unit, for the doubled mantissa
    whole = ((m << 1) + almost_half + ((m >> shift) & 1)) >> (shift + 1)
    return Scaled(whole, build.maximum(e, 0), UNKNOWN)


def truncated(x: Scaled, limit: int) -> Node:
    """Whole numbers, rounded towards zero. Any beyond `limit`, which is at most 2^24, stay beyond it."""
    e = offset(x.normal.e, _SPARE_BITS)
    whole = shifted_down(_as_float32(abs(x.normal.m)), -e) << build.clamp(e, 0, 2)
    size = build.minimum(whole, limit + 1)
    return build.select(x.m < 0, -size, size) if x.is_signed else size
