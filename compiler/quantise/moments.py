"""The second moments of each map's inputs on calibration rows, gathered a few streams at a time."""

import math

import numpy as np

from icosa import progress
from icosa.geometry.icosian import icosians
from icosa.ir.graph import Program
from icosa.ir.ops.maps import routed_rows
from icosa.ir.types import Array
from icosa.measure.probes import probed, spread
from icosa.measure.rows import Rows
from icosa.measure.timeline import FloatRun
from icosa.quantise.basis import Basis
from icosa.quantise.sites import Site
from icosa.quantise.weights import FULL, Level

_ROWS = 16384  # about the most input rows that a map with many, such as a convolution, is fitted to
_FEWEST_ROWS = 16  # kept from each sample of such a map
_VALUES = 1 << 25  # the most input values that are held at a time, unless one stream has more
_LARGEST_MATRIX = 1 << 25  # elements: a map with more keeps only the diagonal, and is snapped without feedback
_KEPT_ROWS = 64
_LOUDEST_ROW = 4  # times the median norm: a few huge rows, such as a text's first token, must not decide the fit
_DAMPING = 0.01
_INPUT_UNITS = 1200  # a row's peak, which is shifted to between half of the kernel's limit and all of it
_KERNEL_NOISE = 0.4  # the squared units that rounding adds, for each channel of a block that is not zero
_WIDE_ABOVE = 2


class Moments:
    """Sums of `x x^T` for each group of one map. Each channel is divided by its peak, so that float32 holds them."""

    def __init__(self, site: Site) -> None:
        self._site, (groups, size) = site, (len(site.route), 4 * site.route.shape[1])
        self._peaks = np.full((groups, size), np.finfo(np.float32).tiny, np.float64)
        self._squares = np.zeros((groups, size))
        fits = groups * size**2 <= _LARGEST_MATRIX
        self._products = np.zeros((groups, size, size), np.float32) if fits else None
        self.rows = 0
        self._sample = np.zeros((groups, 0, size), np.float32)  # a few of the rows, as they were given

    def add(self, x: Array) -> None:
        """Adds input rows `[groups, rows, channels]`. Those that are all zero, or not finite, are left out."""
        norms = np.sqrt(np.einsum("grc,grc->r", x, x, dtype=np.float64))
        usable = np.isfinite(norms) & (norms > 0)
        if not usable.any():
            return
        x, norms = x[:, usable], norms[usable]
        if self._sample.shape[1] < _KEPT_ROWS:
            self._sample = np.concatenate([self._sample, x[:, :: math.ceil(len(norms) / _KEPT_ROWS)]], 1)
        x = x * np.minimum(1, _LOUDEST_ROW * np.median(norms) / norms).astype(np.float32)[:, None]
        peaks = np.maximum(self._peaks, np.abs(x).max(1))
        self._squares += np.einsum("grc,grc->gc", x, x, dtype=np.float64)
        if self._products is not None:
            shrink = (self._peaks / peaks).astype(np.float32)
            self._products *= shrink[:, :, None]
            self._products *= shrink[:, None]
            x /= peaks.astype(np.float32)[:, None]
            for products, group in zip(self._products, x, strict=True):
                products += group.T @ group
        self._peaks, self.rows = peaks, self.rows + len(norms)

    @property
    def mean_squares(self) -> Array:
        """`[groups, fan_in, 4]`."""
        return (self._squares / self.rows).reshape(*self._site.route.shape, 4)

    def input_noise(self, basis: Basis) -> float:
        """The energy of the error from rounding input rows to 11 bits, as a share of theirs."""
        sample = self._sample.astype(np.float64)
        x = basis.of_inputs(sample.reshape(*sample.shape[:2], -1, 4), self._site.route)
        peaks = np.abs(x).max((2, 3) if self._site.wants_groups_apart else (0, 2, 3), keepdims=True)
        units = x * _INPUT_UNITS / np.where(peaks > 0, peaks, 1)
        signal = np.square(units).sum()
        return float(_KERNEL_NOISE * 4 * units.any(-1).sum() / signal) if signal else 0

    def needs_wide_input(self, basis: Basis, level: Level) -> bool:
        """Whether the input's rounding costs so much more than the weights' that a second read is worth its time."""
        return self.input_noise(basis) > _WIDE_ABOVE * max(level.noise, FULL.noise)

    def _in_basis(self, moments: Array, basis: Basis) -> Array:
        groups, size, _ = moments.shape
        for _ in range(2):  # the columns, and then the rows
            changed = basis.of_inputs(moments.reshape(groups, size, -1, 4), self._site.route)
            moments = changed.reshape(groups, size, size).mT
        return moments

    def _form(self) -> Array | None:
        """The error of an output as a quadratic form in its weights' errors."""
        if self._products is None:
            return None
        return _in_weights(self._products * self._peaks[:, :, None] * self._peaks[:, None], self._site.components)

    def hessian(self, basis: Basis) -> Array | None:
        """That form in a basis, drawn towards the identity, and more so the fewer rows there are."""
        if (form := self._form()) is None:
            return None
        form = self._in_basis(form, basis)
        size = form.shape[1]
        mean = np.trace(form, axis1=1, axis2=2)[:, None, None] / size
        form /= np.where(mean > 0, mean, 1)
        form[:, *np.diag_indices(size)] += _DAMPING + size / (4 * self.rows * self._site.components)
        return form

    def correlations(self, run: int, damping: float) -> Array | None:
        """That form with every channel brought to the same size, `damping` added to its diagonal, and runs mixed."""
        if (form := self._form()) is None:
            return None
        sizes = np.sqrt(form.diagonal(axis1=1, axis2=2)).clip(np.finfo(float).tiny ** 0.5)
        form /= sizes[:, :, None] * sizes[:, None]
        form[:, *np.diag_indices(form.shape[1])] = 1 + damping
        return self._in_basis(form, Basis(run=run)) / run


def _in_weights(moments: Array, components: int) -> Array:
    """Sums the moments over an output's components. Component c weights input u ^ c by +-q[u]."""
    groups, size, _ = moments.shape
    blocks = moments.reshape(groups, size // 4, 4, size // 4, 4)
    form = np.zeros(blocks.shape)
    for c in range(components):
        order, signs = np.arange(4) ^ c, icosians.SIGNS[c]
        moved = blocks[:, :, order][..., order] if c else blocks
        form += moved * (signs[:, None, None] * signs)
    return form.reshape(moments.shape)


def _by_group(site: Site, x: Array, route: Array) -> Array:
    """`[groups, rows, channels]`: what each group of outputs sees. A block off a dynamic route is zero."""
    if not site.is_static:
        return spread(x, route, site.route.shape[1]).reshape(1, -1, 4 * site.route.shape[1])
    return routed_rows(x, site.route)


def gather_moments(program: Program, sites: list[Site], rows: Rows) -> dict[Site, Moments]:
    """Runs the float program on the rows. A site that met no usable row is left out.

    It raises `IndexError` if the rows index a table out of its range.
    """
    with_inputs, probes = probed(program, max(_FEWEST_ROWS, _ROWS // (rows.steps * rows.streams)))
    site_of = {node: site for site in sites if site.is_static or site.is_dynamic for node in site.maps}
    moments = {site: Moments(site) for site in site_of.values()}
    at_once = max(1, _VALUES // (rows.steps * sum(x.size for x in with_inputs.outputs.values())))
    for start in progress.tracked(range(0, rows.streams, at_once), "reading the calibration rows"):
        values = FloatRun(with_inputs)({name: x[:, start : start + at_once] for name, x in rows.inputs.items()})
        for probe in probes:
            if site := site_of.get(probe.node):
                x, _, route = probe.operands(values)
                stride = math.ceil(x.size // x.shape[-1] * 4 * site.route.size / _VALUES)
                moments[site].add(_by_group(site, x[::stride], route[::stride]))
    return {site: found for site, found in moments.items() if found.rows}
