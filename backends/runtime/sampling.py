"""Temperature, top-k and top-p in integers. This NumPy form defines the tokens that the machine code must choose.

Each score becomes a weight, which is 2^30 for the best. Top-k and then top-p set the others' weights to zero, and one
random word draws a token by weight. Logits are weighed by a table of 2^-x. A model's own weights are raised to the
power 1 / temperature, through that table and one of logarithms, so they meet no softmax.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from icosa.backends.runtime.engine import next_random
from icosa.ir.types import Array

WEIGHT_BITS = 30
OCTAVE_BITS = 20  # the fraction bits of a base-2 logarithm
TABLE_BITS = 12  # how many of those index a table
FACTOR_BITS = 16
LARGEST_GAP = (64 << OCTAVE_BITS) - 1  # a score this far below the best has no weight
_LOG2_E = Fraction(3_098_164_009, 1 << 31)
_EXACT_BITS = 64  # the fraction bits with which the tables are worked out


@dataclass(frozen=True)
class Scores:
    """The form of a language model's output."""

    size: int
    are_logits: bool  # otherwise they are weights, which are not negative and share their exponent
    share_exponent: bool


class Settings(NamedTuple):
    """The caller's choices as integers. Scores are scaled by `factor * 2^(shift - FACTOR_BITS)` to give octaves."""

    shift: int
    factor: int  # 0 leaves a model's own weights as they are
    top_k: int  # 0 keeps every token
    top_p: int  # in units of 2^-30; 0 keeps every token

    @staticmethod
    @lru_cache
    def of(scores: Scores, temperature: float, top_k: int | None, top_p: float) -> Settings:
        scale = (_LOG2_E if scores.are_logits else 1) / Fraction(temperature)
        shift = scale.numerator.bit_length() - scale.denominator.bit_length()
        shift += scale >= Fraction(2) ** shift
        factor = 0 if scale == 1 else int(scale * Fraction(2) ** (FACTOR_BITS - shift))
        share = math.ceil(Fraction(top_p) * (1 << WEIGHT_BITS)) % (1 << WEIGHT_BITS)
        return Settings(shift, factor, top_k if top_k and top_k < scores.size else 0, share)


@cache
def powers() -> Array:
    """2^30 * 2^-x, for x from 0 to 1. Only integers make it, so no machine's library can round it differently."""
    step = 1 << (_EXACT_BITS - 1)
    for _ in range(TABLE_BITS):
        step = math.isqrt(step << _EXACT_BITS)
    table = [1 << _EXACT_BITS]
    while len(table) < 1 << TABLE_BITS:
        table.append((table[-1] * step) >> _EXACT_BITS)
    return np.array([x >> (_EXACT_BITS - WEIGHT_BITS) for x in table], np.int32)


@cache
def logarithms() -> Array:
    """log2(x), for x from 1 to 2. Each squaring gives one more bit."""
    x = np.arange(1 << TABLE_BITS, 2 << TABLE_BITS, dtype=np.int64) << (WEIGHT_BITS - TABLE_BITS)
    table = np.zeros_like(x)
    for _ in range(OCTAVE_BITS):
        x = (x * x) >> WEIGHT_BITS
        bit = x >> (WEIGHT_BITS + 1)
        x, table = x >> bit, 2 * table + bit
    return table.astype(np.int32)


def _log2(weights: Array) -> Array:
    whole = np.frexp(np.maximum(weights, 1))[1] - 1
    leading = (weights << TABLE_BITS) >> whole
    return np.asarray((whole << OCTAVE_BITS) + logarithms()[leading % (1 << TABLE_BITS)], np.int64)


def _tempered(values: Array, exponents: Array | int, settings: Settings) -> Array:
    """The weights of the logarithms `values * 2^exponents`."""
    shifts = np.asarray(exponents + settings.shift + OCTAVE_BITS)
    levels = (values >> (-shifts).clip(0, 31)) << shifts.clip(0, 31)
    octaves = (np.minimum(levels.max() - levels, LARGEST_GAP) * settings.factor) >> FACTOR_BITS
    steps = ((octaves >> (OCTAVE_BITS - TABLE_BITS - 1)) + 1) >> 1
    return np.asarray(powers()[steps % (1 << TABLE_BITS)] >> np.minimum(steps >> TABLE_BITS, 31))


def weigh(scores: Scores, settings: Settings, values: Array, exponents: Array) -> Array:
    """Each token's weight. Among equal scores, top-k and top-p keep the lowest tokens."""
    values, exponents = values.astype(np.int64), exponents.astype(np.int64)
    if scores.are_logits:
        weights = _tempered(values, exponents, settings)
    elif settings.factor:
        weights = np.where(values, _tempered(_log2(values), -OCTAVE_BITS, settings), 0)
    else:
        weights = values
    if settings.top_k or settings.top_p:
        with np.errstate(over="ignore"):
            keys = values if scores.share_exponent else np.ldexp(values, exponents).astype(np.float32)
        ranked = np.argsort(-keys, kind="stable")
        ranked = ranked[weights[ranked] > 0]
        if settings.top_k:
            weights[ranked[settings.top_k :]] = 0
        if settings.top_p:
            needed = -((-int(weights.sum()) * settings.top_p) >> WEIGHT_BITS)
            weights[ranked[np.searchsorted(weights[ranked].cumsum(), needed) + 1 :]] = 0
    return weights.astype(np.int32)


def draw(weights: Array, random: Array) -> Array:
    """Draws a token for each row of weights, and advances that row's four `random` words."""
    draws, following = next_random(list(random.astype(np.uint32).T))
    random[:] = np.array(following).T.astype(np.int32)
    sums = weights.cumsum(1, dtype=np.int64)
    thresholds = np.array([(int(total) * int(word)) >> 32 for total, word in zip(sums[:, -1], draws, strict=True)])
    return np.asarray((sums[:, :-1] <= thresholds[:, None]).sum(1))
