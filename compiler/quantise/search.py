"""Finds the plan with the fewest bytes that passes a test, among those that spend each byte where it does most good."""

import math
from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from icosa import progress
from icosa.quantise.quantiser import Plan, levels_of
from icosa.quantise.sites import Site
from icosa.quantise.weights import PAIR, Level

_RESOLUTION = 0.01  # the search stops within this share of the bytes of all upgrades


class _Upgrade(NamedTuple):
    site: Site
    level: Level
    bits: int  # that it adds
    gain: float  # the damage that it removes


def expected_damage(as_pairs: float, level: Level) -> float:
    return as_pairs * level.noise / PAIR.noise


def _upgrades(damages: Mapping[Site, float]) -> list[_Upgrade]:
    """Every step from one precision to the next, with the most gain for a bit first."""
    steps = [
        _Upgrade(
            site,
            finer,
            site.blocks * (finer.bits - coarser.bits),
            expected_damage(damage, coarser) - expected_damage(damage, finer),
        )
        for site, damage in damages.items()
        for coarser, finer in pairwise(levels_of(site))
    ]
    return sorted(steps, key=lambda step: -step.gain / step.bits)


def fewest_bytes(coarsest: Plan, damages: Mapping[Site, float], passes: Callable[[Plan], bool]) -> Plan:
    """Bisects on the upgrades to `coarsest`, which does not pass. If none passes, it gives the finest."""
    upgrades = _upgrades(damages)
    bits = np.array([0, *accumulate(step.bits for step in upgrades)])

    def plan(count: int) -> Plan:
        return {**coarsest, **{step.site: step.level for step in upgrades[:count]}}

    failing, passing = 0, len(upgrades)
    for _ in progress.tracked(range(math.ceil(-math.log2(_RESOLUTION))), "choosing each map's precision"):
        if passing - failing < 2:
            break
        halfway = bits.searchsorted((bits[failing] + bits[passing]) / 2)
        count = int(np.clip(halfway, failing + 1, passing - 1))
        failing, passing = (failing, count) if passes(plan(count)) else (count, passing)
    return plan(passing)
