"""The quantiser that is fitted to calibration rows: it keeps each map's outputs close, and not its weights."""

import math
from collections.abc import Mapping

import numpy as np

from icosa.geometry.icosian.snap import SnappedMap
from icosa.ir.encodings.encoding import Encoding
from icosa.ir.types import Array
from icosa.quantise.basis import MIXING_GAIN, Basis, Channels, mixing_helps_weights
from icosa.quantise.moments import Moments
from icosa.quantise.quantiser import Method, Quantiser
from icosa.quantise.sites import Site
from icosa.quantise.weights import FULL, EncodedLevel, Snapper

# By the most multiply-adds in one pass over all the weights: (scales tried, refining passes).
_EFFORTS = {1 << 30: (8, 2), 1 << 33: (4, 1), math.inf: (1, 0)}
_KERNEL_NOISE = 0.7  # the squared input units that rounding adds, for each channel of a block that is not zero
_WIDE_ABOVE = 2  # a second read doubles a map's time, so the input's noise must be this many times the weights'


class CalibratedQuantiser(Quantiser):
    def __init__(self, method: Method, moments: Mapping[Site, Moments]) -> None:
        super().__init__(method)
        self._moments = moments
        work = sum(16 * site.blocks * site.route.shape[1] for site in moments)
        self._effort = next(effort for most, effort in _EFFORTS.items() if work <= most)

    def _mean_squares(self, site: Site) -> Array | None:
        return self._moments[site].mean_squares if site in self._moments else None

    def _input_noise(self, site: Site, basis: Basis, level: EncodedLevel) -> float:
        """The energy of the error from rounding input rows to 11 bits, over that from rounding the weights."""
        sample = self._moments[site].sample.astype(np.float64)
        x = basis.of_inputs(sample.reshape(*sample.shape[:2], -1, 4), site.route)
        peaks = np.abs(x).max((2, 3) if site.wants_groups_apart else (0, 2, 3), keepdims=True)
        limit = level.encoding.products["rounded"].input_limit
        assert limit
        units = x * limit / np.where(peaks > 0, peaks, 1)
        signal = np.square(units).sum()
        return float(_KERNEL_NOISE * 4 * units.any(-1).sum() / (level.noise * signal)) if signal else 0

    def _should_mix(self, site: Site, channels: Channels, mixed: Basis, level: EncodedLevel) -> bool:
        if site not in self._moments:
            return super()._should_mix(site, channels, mixed, level)
        before, after = (self._input_noise(site, basis, level) for basis in (Basis(mixed.shifts), mixed))
        return mixing_helps_weights(channels, mixed) or 1 + after < MIXING_GAIN * (1 + before)

    def _is_wide(self, site: Site, basis: Basis, level: EncodedLevel) -> bool:
        if site not in self._moments:
            return super()._is_wide(site, basis, level)
        return self._input_noise(site, basis, level) * level.noise > _WIDE_ABOVE * max(level.noise, FULL.noise)

    def _last_snap(self, site: Site, basis: Basis, level: EncodedLevel) -> Snapper:
        hessian = self._moments[site].hessian(basis) if site in self._moments else None
        if hessian is None:
            return self._plain_snap
        scales, passes = self._effort if level.parts == 1 else _EFFORTS[math.inf]  # the kernel's noise would hide more

        def with_feedback(encoding: Encoding, weights: Array) -> SnappedMap:
            return encoding.calibrated_snap(weights, hessian, self.method.snap, scales, passes)

        return with_feedback
