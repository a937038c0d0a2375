"""The quantiser that is fitted to calibration rows: it keeps each map's outputs close, and not its weights."""

import math
from collections.abc import Mapping

import numpy as np

from icosa.geometry.icosian.snap import SnappedMap
from icosa.ir.encodings.encoding import Encoding
from icosa.ir.types import Array
from icosa.quantise.basis import Basis
from icosa.quantise.moments import Moments
from icosa.quantise.quantiser import Method, Quantiser
from icosa.quantise.sites import Site
from icosa.quantise.weights import EncodedLevel, Snapper

# By the most multiply-adds in one pass over all the weights: (scales tried, refining passes).
_EFFORTS = {1 << 30: (8, 2), 1 << 33: (4, 1), math.inf: (1, 0)}
_KERNEL_NOISE = (
    1.0  # the energy that rounding adds for each channel of a block that is not zero, in squared input units
)
_WIDE_ABOVE = 2  # a second read doubles a map's time, so the input's noise must be this many times the weights'


class CalibratedQuantiser(Quantiser):
    def __init__(self, method: Method, moments: Mapping[Site, Moments]) -> None:
        super().__init__(method)
        self._moments = moments
        work = sum(16 * site.blocks * site.route.shape[1] for site in moments)
        self._effort = next(effort for most, effort in _EFFORTS.items() if work <= most)

    def _mean_squares(self, site: Site) -> Array | None:
        return self._moments[site].mean_squares if site in self._moments else None

    def _is_wide(self, site: Site, basis: Basis, level: EncodedLevel) -> bool:
        """Whether rounding the input's rows to 11 bits would cost much more than rounding the weights."""
        if site not in self._moments:
            return super()._is_wide(site, basis, level)
        sample = self._moments[site].sample.astype(np.float64)
        x = basis.of_inputs(sample.reshape(*sample.shape[:2], -1, 4), site.route)
        peaks = np.abs(x).max((2, 3) if site.wants_groups_apart else (0, 2, 3), keepdims=True)
        limit = level.encoding.products["integer"].input_limit
        assert limit
        units = x * limit / np.where(peaks > 0, peaks, 1)
        return bool(_KERNEL_NOISE * 4 * units.any(-1).sum() > _WIDE_ABOVE * level.noise * np.square(units).sum())

    def _last_snap(self, site: Site, basis: Basis, level: EncodedLevel) -> Snapper:
        hessian = self._moments[site].hessian(basis) if site in self._moments else None
        if hessian is None:
            return self._plain_snap
        scales, passes = self._effort if level.parts == 1 else _EFFORTS[math.inf]  # the kernel's noise would hide more

        def with_feedback(encoding: Encoding, weights: Array) -> SnappedMap:
            return encoding.calibrated_snap(weights, hessian, self.method.snap, scales, passes)

        return with_feedback
