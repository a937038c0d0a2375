"""The calibrated snap: it keeps a map's outputs close on typical inputs, and not its weights one by one.

Blocks are snapped in turn, and each one's error is passed to those that remain, as GPTQ does. Each is snapped again,
given all the others. That is tried at several scales for each output, and the best is kept.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from icosa.geometry.icosian.alphabet import MAX_SHIFT, ZERO, Alphabet
from icosa.geometry.icosian.snap import GAIN_BITS, MapBuilder, Snap, SnappedMap, normalised, row_slices

type Array = NDArray[Any]
_PANEL = 16  # blocks whose errors are passed on in one matrix product
_SLICE_BLOCKS = 1 << 20  # blocks that are worked on at once, counting each scale that is tried
_TINY = 60  # the `e` of a zero block


class _Grid:
    """Snaps within each row's range of exponents, and keeps blocks that were zero at zero."""

    def __init__(self, weights: Array, snap: Snap, alphabet: Alphabet) -> None:
        self.snap, self.alphabet, self.live = snap, alphabet, np.asarray(weights.any(-1))
        self.least = np.linalg.norm(weights, axis=-1).max(-1) * 2.0 ** (1 - MAX_SHIFT)
        self.fields = np.zeros((len(alphabet.widths), *weights.shape[:-1]), np.int16)

    def place(self, k: Any, wanted: Array) -> Array:
        """Snaps block k of every row, and gives its value."""
        fields = self.snap.fields(wanted.reshape(-1, 4), self.alphabet)
        dropped = ~(self.live[..., k] & (np.abs(wanted).max(-1) * 4 > self.least)).ravel()
        fields[: self.alphabet.terms, dropped] = ZERO
        fields[-1, dropped] = _TINY
        self.fields[..., k] = fields.reshape(self.fields.shape[:-1])
        return self.alphabet.values(fields).reshape(wanted.shape).astype(np.float32)


def _inverse_factor(hessian: Array) -> Array:
    """The upper Cholesky factor of H^-1. It is the inverse of H's own factor, taken with the axes reversed."""
    from scipy.linalg.lapack import dtrtri  # serving must not import SciPy

    factors = np.linalg.cholesky(hessian[:, ::-1, ::-1])
    return np.stack([dtrtri(factor, lower=1)[0] for factor in factors])[:, ::-1, ::-1]


def _in_turn(weights: Array, factor: Array, grid: _Grid) -> Array:
    """`weights [g, rows, f, 4]`, snapped with error feedback. `factor` is from `_inverse_factor`."""
    count = weights.shape[2]
    work = weights.reshape(*weights.shape[:2], -1).copy()
    for start in range(0, 4 * count, 4 * _PANEL):
        stop = min(start + 4 * _PANEL, 4 * count)
        errors = np.empty_like(work[..., start:stop])
        for at in range(start, stop, 4):
            own, done = slice(at, at + 4), slice(0, at - start)
            wanted = work[..., own] - errors[..., done] @ factor[:, start:at, own]
            work[..., own] = grid.place(at // 4, wanted)
            errors[..., at - start : at - start + 4] = (wanted - work[..., own]) @ np.linalg.inv(factor[:, own, own])
        work[..., stop:] -= errors @ factor[:, start:stop, stop:]
    return work


def _refine(weights: Array, snapped: Array, hessian: Array, grid: _Grid) -> None:
    """One pass that moves each block to its best place, given all the others."""
    errors = snapped - weights.reshape(snapped.shape)
    for k in range(weights.shape[2]):
        own = slice(4 * k, 4 * k + 4)
        wanted = snapped[..., own] - errors @ hessian[:, :, own] @ np.linalg.inv(hessian[:, own, own])
        snapped[..., own] = grid.place(k, wanted)
        errors[..., own] = snapped[..., own] - weights[:, :, k]


def snap_with_feedback(
    weights: Array, hessian: Array, snap: Snap, scales: int = 8, passes: int = 2, kind: type[SnappedMap] = SnappedMap
) -> SnappedMap:
    """`weights [outputs, f, 4]`, in equal groups of outputs that each share one of `hessian [g, 4f, 4f]`."""
    groups, (outputs, count, _) = len(hessian), weights.shape
    # The blocks whose inputs matter most go first, while there are many others to absorb their errors.
    order = np.argsort(-hessian.diagonal(axis1=1, axis2=2).reshape(groups, count, 4).sum(-1), kind="stable")
    columns = (4 * order[..., None] + np.arange(4)).reshape(groups, -1)
    hessian = hessian[np.arange(groups)[:, None, None], columns[:, :, None], columns[:, None]]
    factor = _inverse_factor(hessian).astype(np.float32, order="C")
    hessian = hessian.astype(np.float32)
    gains = np.arange(scales) * (1 << GAIN_BITS) // scales
    factors = (1 + gains / (1 << GAIN_BITS)).astype(np.float32)

    builder, by_group = MapBuilder(kind, outputs, count), np.arange(outputs).reshape(groups, -1)
    for rows in row_slices(outputs // groups, groups * scales * count, _SLICE_BLOCKS):
        chosen = by_group[:, rows].ravel()
        unit, exponents = normalised(weights[chosen])
        unit = np.take_along_axis(unit.reshape(groups, -1, 1, count, 4), order[:, None, None, :, None], 3)
        tried = (unit / factors[:, None, None]).reshape(groups, -1, count, 4)
        grid = _Grid(tried, snap, kind.alphabet())
        snapped = _in_turn(tried, factor, grid)
        for _ in range(passes):
            _refine(tried, snapped, hessian, grid)

        best = np.zeros(len(chosen), int)
        if scales > 1:
            errors = snapped - tried.reshape(snapped.shape)
            best = (((errors @ hessian) * errors).sum(-1).reshape(-1, scales) * factors**2).argmin(1)
        fields = grid.fields.reshape(-1, len(chosen), scales, count)[:, np.arange(len(chosen)), best]
        restore = order.argsort().repeat(len(chosen) // groups, 0)
        builder.add(chosen, np.take_along_axis(fields, restore[None], 2), exponents, gains[best])
    return builder.finished()
