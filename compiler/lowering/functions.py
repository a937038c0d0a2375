"""Each one-input function for any input, about as finely as float32 gives it.

The input is first brought to one short interval, where the function is smooth, and is read from a table of parabolas.
There is no NaN: the square root of a negative number is zero, and its logarithm is minus infinity.
"""

import math
from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from icosa.ir import build
from icosa.ir.chains import Function
from icosa.ir.graph import Node, constant, make
from icosa.ir.ops import OPS
from icosa.ir.types import LIMIT, Array
from icosa.lowering.arithmetic import add, multiply, times_constant
from icosa.lowering.ordering import compare, extreme, floor
from icosa.lowering.scaled import UNKNOWN, WIDTH, Scaled, offset, select, shifted_down

ERROR = 2.0**-22  # the most, relative to the value, that the tests allow these functions
PERIODIC_LIMIT = 17  # beyond 2^17, the phase of a sine is off by more than 0.1%
_SEGMENT_BITS = 9
_FRACTION_BITS = WIDTH - _SEGMENT_BITS
_CURVE_BITS = 14  # of the fraction, for the small second-order term
_HALF = 1 << (WIDTH - 1)  # of the interval, as a position; and one, as a value
_WHOLE_BITS = 8  # of an exponential's argument
_UNDERFLOW, _OVERFLOW = -150, 128  # the powers of two at which float32 gives zero and infinity
_LINEAR = 2.0**-10  # below this, tanh and asinh equal their argument
_number = Scaled.constant

# Each is for the interval from 0 to 1, and gives values from 1/4 to 2.
_SMOOTH: dict[str, Function] = {
    "exp2": np.exp2,
    "reciprocal": lambda u: 1 / (1 + u),
    "sqrt": lambda u: 2 * np.sqrt(np.maximum(u, 0.25)),
    "log2": lambda u: np.log1p(u - 0.25 + 1e-30) / (u - 0.25 + 1e-30) / np.log(2),
    "sin": lambda u: np.pi / 2 * np.sinc(np.minimum(u, 0.75)),
    "atan": lambda u: 2 * np.arctan(u + 1e-30) / (u + 1e-30) * (1 - 2.0**-WIDTH),
    "erf": lambda u: OPS["erf"].meaning(4 * u + 1e-30) / (4 * u + 1e-30),
}


@cache
def _parabolas(name: str) -> list[Array]:
    """The three coefficients of the parabola through each segment's start, middle and end."""
    points = _SMOOTH[name](np.linspace(0, 1, (2 << _SEGMENT_BITS) + 1)) * _HALF
    start, middle, end = points[:-1:2], points[1::2], points[2::2]
    coefficients = start, 4 * middle - 3 * start - end, 2 * (start + end) - 4 * middle
    return [np.rint(x).astype(np.int64) for x in coefficients]


def _smooth(name: str, position: Node, exponent: Node | int = 0) -> Scaled:
    """The named function of `position / 2^30`, times 2^`exponent`."""
    segment, fraction = position >> _FRACTION_BITS, position & (1 << _FRACTION_BITS) - 1
    tables = (constant(x, f"table.{name}.{power}") for power, x in enumerate(_parabolas(name)))
    value, slope, curve = (build.take(table, segment) for table in tables)
    slope += make("product", curve, fraction >> (_FRACTION_BITS - _CURVE_BITS), shift=_CURVE_BITS)
    m = build.clamp(value + make("product", slope, fraction, shift=_FRACTION_BITS), 0, LIMIT)
    return Scaled(m, offset(exponent if isinstance(exponent, Node) else constant(exponent), 1 - WIDTH), 2)


def _position(x: Scaled) -> Node:
    """`|x| * 2^30`, or the last position if that is beyond it."""
    x = x.normal
    return build.select(x.e > -WIDTH, LIMIT, shifted_down(abs(x.m), -WIDTH - x.e))


def _negated_where(condition: Node, x: Scaled) -> Scaled:
    return Scaled(build.select(condition, -x.m, x.m), x.e, x.slack)


def _with_sign(size: Scaled, x: Scaled) -> Scaled:
    return _negated_where(x.m < 0, size) if x.is_signed else size


def at_least(x: Scaled, power: int) -> Node:
    """Whether `|x|` is 2^`power` or more."""
    return x.normal.e > power - WIDTH


def reciprocal(x: Scaled) -> Scaled:
    x = x.normal
    position = build.maximum(abs(x.m) - _HALF, 0) << 1
    size = _smooth("reciprocal", position, (1 - WIDTH) - x.e)
    # Zero's small exponent makes its reciprocal infinite.
    return select(at_least(x, 2 * _OVERFLOW), _number(0.0), _with_sign(size, x))


def sqrt(x: Scaled) -> Scaled:
    x = x.normal
    is_odd = x.e & 1
    root = _smooth("sqrt", build.maximum(x.m, 0) >> is_odd, offset((x.e + is_odd) >> 1, WIDTH // 2 - 1))
    return select(x.m > 0, select(at_least(x, _OVERFLOW), _number(np.inf), root), _number(0.0))


def _exp2(x: Scaled) -> Scaled:
    x, fraction_bits = x.normal, WIDTH - _WHOLE_BITS
    fixed = shifted_down(x.m, -fraction_bits - x.e)
    below_one = shifted_down(x.m, -WIDTH - x.e) & LIMIT
    position = build.select(at_least(x, 0), (fixed & (1 << fraction_bits) - 1) << _WHOLE_BITS, below_one)
    whole = fixed >> fraction_bits
    in_range = build.select(at_least(x, _WHOLE_BITS), 0, whole > _UNDERFLOW - 1)
    return select(in_range, _smooth("exp2", position, whole), select(x.m > 0, _number(np.inf), _number(0.0)))


def exp(x: Scaled) -> Scaled:
    return _exp2(times_constant(x, math.log2(math.e)))


def _log2(x: Scaled) -> Scaled:
    """With x as `2^whole (1 + d)` and d from -1/4 to 1/2, it is `whole + d g(d)`, which is as fine near 1."""
    x = x.normal
    m = build.maximum(x.m, _HALF)
    is_halved = m > _HALF + _HALF // 2 - 1
    d = build.select(is_halved, m - _HALF - _HALF, (m - _HALF) << 1)
    whole = Scaled(offset(x.e, WIDTH - 1) + is_halved, constant(0), UNKNOWN)
    ratio = _smooth("log2", build.clamp(d + _HALF // 2, 0, LIMIT))
    finite = add(whole, multiply(ratio, Scaled(d, constant(-WIDTH), UNKNOWN)))
    return select(x.m > 0, select(at_least(x, _OVERFLOW), _number(np.inf), finite), _number(-np.inf))


def log(x: Scaled) -> Scaled:
    return times_constant(_log2(x), math.log(2))


def _sine_of_half_turns(t: Scaled) -> Scaled:
    nearest = add(t, _number(0.5)).normal
    whole = shifted_down(nearest.m, -nearest.e)
    rest = add(t, -Scaled(whole, build.maximum(nearest.e, 0), UNKNOWN))
    return _negated_where(whole & 1, multiply(rest, _smooth("sin", _position(rest), 1)))


def sin(x: Scaled) -> Scaled:
    return _sine_of_half_turns(times_constant(x, 1 / math.pi))


def cos(x: Scaled) -> Scaled:
    return _sine_of_half_turns(add(times_constant(x, 1 / math.pi), _number(0.5)))


def atan(x: Scaled) -> Scaled:
    is_large = at_least(x, 0)
    small = select(is_large, reciprocal(abs(x.normal)), abs(x.normal))
    angle = multiply(small, _smooth("atan", _position(small), -1))
    return _with_sign(select(is_large, add(_number(math.pi / 2), -angle), angle), x)


def erf(x: Scaled) -> Scaled:
    size = multiply(abs(x.normal), _smooth("erf", _position(x.normal.doubled(-2))))
    return _with_sign(select(at_least(x, 2), _number(1.0), size), x)


def linear_near_zero(x: Scaled, y: Scaled, limit: float, slope: float = 1) -> Scaled:
    """`y`, but `x * slope` where `|x|` is below `limit`, which is a power of two."""
    chosen = select(at_least(x, round(math.log2(limit))), y, multiply(x.normal, _number(slope)))
    if not y.is_signed:
        chosen.m = build.maximum(chosen.m, 0)
    return chosen


def sigmoid(x: Scaled) -> Scaled:
    return reciprocal(add(exp(-x), _number(1.0)))


def tanh(x: Scaled) -> Scaled:
    return linear_near_zero(x, add(sigmoid(x.doubled(1)).doubled(1), _number(-1.0)), _LINEAR)


def _log1p(x: Scaled) -> Scaled:
    """For an x that is not negative."""
    y = linear_near_zero(x, log(add(x, _number(1.0))), 2.0**-15)
    return extreme("max", y, _number(0.0))


def softplus(x: Scaled) -> Scaled:
    return add(extreme("max", x.normal, _number(0.0)), _log1p(exp(-abs(x))))


def asinh(x: Scaled) -> Scaled:
    # Halved, so that neither the square nor the sum reaches float32's infinity.
    root = select(at_least(x, WIDTH), abs(x.normal), sqrt(add(multiply(x, x), _number(1.0))))
    size = add(log(add(abs(x), root).doubled(-1)), _number(math.log(2)))
    return linear_near_zero(x, _with_sign(size, x), _LINEAR)


def power(base: Scaled, exponent: Scaled) -> Scaled:
    """One of the two is a single constant."""
    if exponent.values is not None and (fixed := float(exponent.values.item())) in (*range(-8, 9), 0.5, -0.5):
        factors = [base if fixed % 2 else abs(base)] * int(abs(fixed))
        size = sqrt(base) if fixed % 1 else reduce(multiply, factors) if factors else _number(1.0)
        return reciprocal(size) if fixed < 0 else size
    size = _exp2(multiply(exponent, _log2(abs(base))))
    if not base.is_signed or (exponent.values is not None and exponent.values.item() % 2 != 1):
        return size
    is_even = compare("equal", floor(exponent.doubled(-1)).doubled(1), exponent)
    return _negated_where(build.select(is_even, 0, base.m < 0), size)


FUNCTIONS: dict[str, Callable[[Scaled], Scaled]] = {
    function.__name__: function for function in (asinh, atan, cos, erf, exp, log, sigmoid, sin, softplus, sqrt, tanh)
}
