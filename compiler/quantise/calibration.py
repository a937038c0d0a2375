"""The quantiser that is fitted to calibration rows: it keeps each map's outputs close, and not its weights."""

import math
from collections.abc import Mapping

from icosa.ir.types import Array
from icosa.quantise.basis import MIXING_GAIN, Basis, Channels, mixing_helps_weights
from icosa.quantise.moments import Moments
from icosa.quantise.quantiser import Method, Quantiser
from icosa.quantise.sites import Site
from icosa.quantise.weights import EncodedLevel, Snapper

# By the most multiply-adds in one pass over all the weights: (scales tried, refining passes).
_EFFORTS = {1 << 30: (8, 2), 1 << 33: (4, 1), math.inf: (1, 0)}


class CalibratedQuantiser(Quantiser):
    def __init__(self, method: Method, moments: Mapping[Site, Moments]) -> None:
        super().__init__(method)
        self._moments = moments
        work = sum(16 * site.blocks * site.route.shape[1] for site in moments)
        self._effort = next(effort for most, effort in _EFFORTS.items() if work <= most)

    def _mean_squares(self, site: Site) -> Array | None:
        return self._moments[site].mean_squares if site in self._moments else None

    def _should_mix(self, site: Site, channels: Channels, mixed: Basis, level: EncodedLevel) -> bool:
        if site not in self._moments:
            return super()._should_mix(site, channels, mixed, level)
        before, after = (level.noise + self._moments[site].input_noise(x) for x in (Basis(mixed.shifts), mixed))
        return mixing_helps_weights(channels, mixed) or after < MIXING_GAIN * before

    def _is_wide(self, site: Site, basis: Basis, level: EncodedLevel) -> bool:
        if site not in self._moments:
            return super()._is_wide(site, basis, level)
        return self._moments[site].needs_wide_input(basis, level)

    def _last_snap(self, site: Site, basis: Basis, level: EncodedLevel) -> Snapper:
        hessian = self._moments[site].hessian(basis) if site in self._moments else None
        scales, passes = self._effort if level.parts == 1 else _EFFORTS[math.inf]  # the kernel's noise would hide more
        return self._feedback_snap(hessian, scales, passes)
