"""Measures what serving each map as pairs costs the model's outputs, in a bounded number of trials."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from icosa import progress
from icosa.ir.types import Array
from icosa.quantise.sites import Site

_MOST_ROLES, _BANDS = 10, 14
_FITTING_ROUNDS = 20
_LEAST_DAMAGE = 1e-12  # keeps the order of maps that did no harm on these rows, by their size


def _roles(sites: list[Site]) -> Array:
    """Numbers the sites so that those alike but for their layer share a number. Rare kinds share the last."""
    kinds = [(re.sub(r"\d+", "", site.place), site.weights.shape) for site in sites]
    blocks = Counter[object]()
    for kind, site in zip(kinds, sites, strict=True):
        blocks[kind] += site.blocks
    numbers = {kind: number for number, (kind, _) in enumerate(blocks.most_common(_MOST_ROLES - 1))}
    return np.array([numbers.get(kind, len(numbers)) for kind in kinds])


def damages(sites: list[Site], damage_of: Callable[[list[Site]], float]) -> dict[Site, float]:
    """`damage_of` runs a trial with those sites as pairs.

    A few sites are tried one by one. Many are tried in bands of adjacent ones, and again by their role in a layer,
    and each then gets the product of a factor for its band and one for its role that fits all those totals.
    """
    positions = np.arange(len(sites))
    is_many = len(sites) > _MOST_ROLES + _BANDS
    partitions = [_roles(sites), positions * _BANDS // len(sites)] if is_many else [positions]
    groups = [np.flatnonzero(numbers == number) for numbers in partitions for number in np.unique(numbers)]
    totals = [
        max(damage_of([sites[member] for member in group]), _LEAST_DAMAGE)
        for group in progress.tracked(groups, "measuring what each map's rounding costs")
    ]
    shares = np.ones(len(sites))
    for _ in range(_FITTING_ROUNDS):
        for group, total in zip(groups, totals, strict=True):
            shares[group] *= total / shares[group].sum()
    return dict(zip(sites, shares.tolist(), strict=True))
