"""Finds the plan with the fewest bytes that passes a test, among those that spend each byte where it does most good."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from icosa import progress
from icosa.quantise.quantiser import Plan, levels_of
from icosa.quantise.sites import Site
from icosa.quantise.weights import PAIR, TRIPLE, Level

_TRIALS = 7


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

    # Most models need no more than triples, so their size is tried first, which spares making finer weights.
    failing, passing = 0, len(upgrades)
    guess = sum(site.blocks for site in damages) * (TRIPLE.bits - PAIR.bits)
    for _ in progress.tracked(range(_TRIALS), "choosing each map's precision"):
        if passing - failing < 2:
            break
        count = int(np.clip(bits.searchsorted(guess), failing + 1, passing - 1))
        failing, passing = (failing, count) if passes(plan(count)) else (count, passing)
        guess = int(bits[failing] + bits[passing]) // 2
    return plan(passing)
