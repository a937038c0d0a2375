"""How a sampled function grows: as an exponential, a power, a reciprocal or a logarithm."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from icosa.ir.chains import Function
from icosa.ir.types import Array

SWEEP = 2.0 ** np.arange(-20, 31)  # the inputs at which a curve is sampled, an octave apart
_STRETCH = 4  # a law must hold over this many successive steps, so that clamps and epsilons do not hide it
_ROUNDING = 0.2  # how far 8-bit rounding moves a measured power
_PRECISION = 0.05  # how closely a reciprocal or a logarithm is followed
_LEAST_POWER = 0.1
_DOUBLING, _STEEP = 1.8, 5  # the least growth of a power that counts as doubling, and the power that it must reach
_E_FOLDS = 6  # over which an exponential must be followed


def _powers(values: Array) -> Array:
    """`[stretches, steps]`: the power of the input that each step between samples implies."""
    with np.errstate(all="ignore"):
        return sliding_window_view(np.log2(values[1:] / values[:-1]), _STRETCH)


def _powers_of_rises(curve: Array) -> Array:
    """The same for the rises between samples, which an offset does not change. Rounding noise is no rise."""
    with np.errstate(all="ignore"):
        rises = np.diff(curve)
        return _powers(np.where(np.abs(rises) > 1e-9 * np.abs(curve[1:]), rises, np.nan))


def _holds(powers: Array, power: Array | float, slack: float) -> bool:
    with np.errstate(all="ignore"):
        return bool((np.abs(powers - power) <= slack).all(1).any())


def is_power(curve: Array) -> bool:
    """Whether some stretch of a curve over `SWEEP` is `a * x^p + b`."""
    powers = _powers_of_rises(curve)
    last = powers[:, -1:]
    return _holds(powers, np.where(np.abs(last) >= _LEAST_POWER, last, np.nan), _ROUNDING)


def is_proportional(curve: Array) -> bool:
    """Whether some stretch is `a * x`."""
    return _holds(_powers(curve), 1, _ROUNDING)


def is_reciprocal(curve: Array) -> bool:
    """Whether some stretch is `a / x^p`, with p at least 1. A norm divides by a root, which has a smaller p."""
    powers = _powers(curve)
    return _holds(powers, np.minimum(powers[:, -1:], -1), _PRECISION)


def is_logarithm(curve: Array) -> bool:
    """Whether some stretch is `a * log(x) + b`."""
    return _holds(_powers_of_rises(curve), 0, _PRECISION)


def grows_as_logarithm(function: Function) -> bool:
    """Whether some stretch is a logarithm, and no power takes over further out, as in `x + log(x)`."""
    curve = function(SWEEP)
    tail = curve[-2 * _STRETCH :]
    return is_logarithm(curve) and not (is_power(tail) and abs(tail[-1]) > 2 * abs(tail[0]))


def is_exponential(function: Function, tolerance: float, up_to_zero: bool = False) -> bool:
    """Whether the function's logarithm is a straight line around zero, at some scale, over six e-folds or more.

    `tolerance` is a share of that logarithm's spread. With `up_to_zero`, only inputs up to zero are tried.
    """
    line = np.linspace(-1, 1, 25)
    shifts = np.array([-1] if up_to_zero else [-0.5, 0, 0.5])
    scales = 2.0 ** np.arange(-12, 12, 1 / 8)
    inputs = scales[:, None, None] * (line + shifts[:, None])
    with np.errstate(all="ignore"):
        logarithms = np.log(np.abs(np.broadcast_to(function(inputs), inputs.shape)))
        centred = logarithms - logarithms.mean(-1, keepdims=True)
        slopes = centred @ line / (line @ line)
        errors = (centred - slopes[..., None] * line).std(-1) / centred.std(-1)
        return bool(((errors <= tolerance) & (2 * np.abs(slopes) >= _E_FOLDS)).any())


def outruns_powers(function: Function, end: float) -> bool:
    """Whether, somewhere between zero and `end`, the function's power doubles from each octave to the next.

    That of an exponential does, and no power's can. It must do so twice, and get steep.
    """
    inputs = end * 2.0 ** -np.arange(0, np.log2(abs(end)) + 1, 1 / 8)[:, None] * 2.0 ** np.arange(-3, 1)
    with np.errstate(all="ignore"):
        powers = np.diff(np.log2(np.abs(function(inputs))))
        doubles = (powers[:, 1:] / powers[:, :-1] >= _DOUBLING).all(1)
        return bool((doubles & (np.abs(powers) >= _STEEP * 2.0 ** np.arange(-2, 1)).all(1)).any())
