"""Whether a sampled function is a known shape, after a scale and a shift on both sides."""

from collections.abc import Callable
from functools import cache

import numpy as np

from icosa.ir.ops import OPS
from icosa.ir.types import Array

type Function = Callable[[Array], Array]
WINDOW = np.linspace(-6, 6, 49)
EXPONENTIAL = "an exponential"
ERF = "an erf, as in GELU"
_HOPELESS = 0.1  # a coarse fit worse than this is not refined
_ROUNDS = 6


def _sigmoid(x: Array) -> Array:
    return OPS["sigmoid"].meaning(x)


def _softplus(x: Array) -> Array:
    return OPS["softplus"].meaning(x)


BANNED: dict[str, Function] = {
    "a sigmoid or tanh": _sigmoid,
    "a softplus": _softplus,
    "a GELU": lambda x: x * _sigmoid(1.5957691 * x + 0.0713548 * x**3),
    "a SiLU": lambda x: x * _sigmoid(x),
    "a Mish": lambda x: x * np.tanh(_softplus(x)),
}
ALLOWED: dict[str, Function] = {
    "a clamp": lambda x: x.clip(-2, 2),
    "a ReLU": lambda x: x.clip(0),
    "a squared ReLU": lambda x: x.clip(0) ** 2,
    "an algebraic gate": lambda x: x / (1 + np.abs(x)),
    "a square-root gate": lambda x: x / np.sqrt(1 + x * x),
    EXPONENTIAL: lambda x: np.exp(x.clip(max=80)),
}


def _standardised(y: Array) -> Array:
    centred = y - y.mean(-1, keepdims=True)
    size = np.linalg.norm(centred, axis=-1, keepdims=True)
    flat = size <= 1e-9 * np.abs(y).max(-1, keepdims=True)  # what is left is rounding noise
    return np.asarray(np.nan_to_num(np.where(flat, 0, centred / size)))


def _errors(targets: Array, tried: Array) -> Array:
    """`[trials, targets]`: the RMS residual of a straight-line fit, as a share of the target's spread."""
    return np.asarray(np.sqrt((1 - (_standardised(tried) @ targets.T) ** 2).clip(0)))


def line_error(target: Array, tried: Array) -> float:
    """The least of those errors, over the rows of `tried`."""
    with np.errstate(all="ignore"):
        return float(_errors(_standardised(target[None]), tried).min())


def _search(targets: Array, family: Callable[[Array, Array], Array], octaves: Array, shifts: Array) -> Array:
    """The least error against each target, over `family(scale, shift)` with scales of either sign."""
    sign, octave, shift = (axis.ravel() for axis in np.meshgrid([1, -1], octaves, shifts))
    around = np.stack(np.meshgrid(*[np.linspace(-1, 1, 7)] * 2)).reshape(2, -1)
    with np.errstate(all="ignore"):
        targets = _standardised(targets)
        coarse = _errors(targets, family((sign * 2.0**octave)[:, None], shift[:, None]))
        least = coarse.min(0)
        for target in np.flatnonzero(least < _HOPELESS):
            best = coarse[:, target].argmin()
            centre, steps = np.array([[octave[best]], [shift[best]]]), np.diff([octaves[:2], shifts[:2]])
            for _ in range(_ROUNDS):
                trials = centre + steps * around
                errors = _errors(targets[[target]], family(sign[best] * 2.0 ** trials[0, :, None], trials[1, :, None]))
                centre, steps, least[target] = trials[:, [errors.argmin()]], steps / 2, errors.min()
    return np.asarray(least)


@cache
def _banned_shapes() -> Array:
    return np.array([function(WINDOW) for function in BANNED.values()])


def banned_function(function: Function, tolerance: float) -> str | None:
    """The banned function that some stretch of `function` follows, over the banned one's own -6 to 6."""
    octaves, shifts = np.linspace(-8, 8, 33), np.linspace(-3, 3, 7)
    errors = _search(_banned_shapes(), lambda scale, shift: function(scale * (WINDOW + shift)), octaves, shifts)
    return list(BANNED)[errors.argmin()] if errors.min() <= tolerance else None


def tabulated_function(entries: Array, tolerance: float) -> str | None:
    """The shape that a table follows, allowing for its rounding. Of two that fit equally, the allowed one."""
    steps = np.diff(np.unique(entries).astype(np.float64))  # in float32, a ratio of two could overflow
    if len(steps) < 4 or not np.isfinite(entries).all():
        return None
    on_grid = np.allclose(steps / steps.min(), np.rint(steps / steps.min()), atol=1e-3)
    tolerance += on_grid * steps.min() / 12**0.5 / entries.std()
    kept = np.linspace(0, len(entries) - 1, min(len(entries), 256)).astype(int)
    target, places = entries[kept][None].astype(float), np.linspace(-1, 1, len(entries))[kept]

    def error(function: Function) -> float:
        octaves, shifts = np.linspace(1.5, 5.5, 9), np.linspace(-1, 1, 17)  # the table spans at least 4 units
        return float(_search(target, lambda scale, shift: function(scale * (places + shift)), octaves, shifts)[0])

    errors = {name: error(function) for name, function in (ALLOWED | BANNED).items()}
    best = min(errors, key=lambda name: errors[name] * (0.9 if name in ALLOWED else 1) + 1e-4 * (name in BANNED))
    return best if errors[best] <= tolerance else None
