"""How evenly a codebook's axes are spread, against exact baselines and against chance."""

import math
from typing import Any, NamedTuple

import numpy as np

from icosa.geometry.codebooks.projective import THRESHOLD, Array, Collapse, collapse, nearest_axis, unit_axes, unit_rows

MAX_DEVIATION, MIN_UTILISATION, MAX_SECONDARY_PAIRS = 0.05, 0.95, 3
_EXACT_AXES = 2048  # with more axes, each is paired with a sample of the others
_SIMPLICES = 200
_PROBE_VALUES = 1 << 19  # the total size of the random directions that measure a snap error
_TRIALS, _CONTROL_ROWS = 200, 1 << 14  # large controls vary little, so they get fewer trials


def _generator(seed: int, purpose: int) -> np.random.Generator:
    """A random generator for one purpose, so that it never repeats rows that a user drew with the same seed."""
    if seed < 0:
        raise ValueError(f"the seed must not be negative, but is {seed}")
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0x1C05A, purpose)))


def uniform_angle(dimension: int) -> float:
    """The exact mean angle between uniformly random lines, whose density is sin^(D-2) up to a right angle."""
    if dimension < 2:
        raise ValueError(f"lines need at least 2 dimensions to differ, not {dimension}")
    moment, mass = (1.0, 1.0) if dimension % 2 else (math.pi**2 / 8, math.pi / 2)
    for n in range(2 + dimension % 2, dimension - 1, 2):  # integration by parts
        moment, mass = moment * (n - 1) / n + 1 / n**2, mass * (n - 1) / n
    return moment / mass


def pair_angles(axes: Any) -> Array:
    """The angle in radians between each pair of axes. Beyond about two million pairs, it takes a seeded sample."""
    axes = unit_axes(axes)
    if len(axes) <= _EXACT_AXES:
        cosines = (axes @ axes.T)[~np.tri(len(axes), dtype=bool)]
    else:
        axes = _generator(0, 0).permutation(axes)
        shifts = range(1, 2 + _EXACT_AXES**2 // 2 // len(axes))
        cosines = np.concatenate([np.einsum("ij,ij->i", axes[shift:], axes[:-shift]) for shift in shifts])
    return np.asarray(np.arccos(np.abs(cosines).clip(max=1)))


def deviation(axes: Any) -> float | None:
    """The mean angle between axes, minus that of uniformly random lines. A single axis has none."""
    angles = pair_angles(axes)
    return float(angles.mean()) - uniform_angle(np.shape(axes)[1]) if angles.size else None


def utilisation(axes: Any) -> float:
    """The effective rank over D: the exponential of the entropy of the singular values, as shares of their sum."""
    axes = unit_axes(axes)
    values = np.linalg.svd(axes, compute_uv=False)
    shares = values[values > 0] / values.sum()
    return float(np.exp(-shares @ np.log(shares)) / axes.shape[1])


def pentachoron_cv(rows: Any, seed: int = 0) -> float | None:
    """Standard deviation over mean of the volumes of simplices of five unit rows. None where all are flat."""
    rows, rng = unit_rows(rows), _generator(seed, 1)
    rows = rows[rows.any(1)]
    if len(rows) < 5 or rows.shape[1] < 4:
        return None
    corners = rows[[rng.choice(len(rows), 5, replace=False) for _ in range(_SIMPLICES)]]
    volumes = np.linalg.svd(corners[:, 1:] - corners[:, :1], compute_uv=False).prod(1)
    return float(volumes.std() / volumes.mean()) if volumes.mean() > 1e-12 else None


def _probes(rng: np.random.Generator, axes: Array, trials: int = 1) -> Array:
    """Random directions to measure the snap error with. With many axes, an eighth as many are as precise."""
    values = _PROBE_VALUES // trials // (8 if len(axes) > _EXACT_AXES else 1)
    return rng.normal(size=(1 + values // axes.shape[1], axes.shape[1]))


def _mean_snap_error(codebooks: list[Array], rng: np.random.Generator) -> float:
    return float(np.mean([snap_error(axes, _probes(rng, axes, len(codebooks))) for axes in codebooks]))


def snap_error(axes: Any, rows: Any = None, seed: int = 0) -> float:
    """The mean angle in degrees from a row to its nearest axis. By default the rows are uniform directions."""
    axes = unit_axes(axes)
    rows = unit_rows(_probes(_generator(seed, 2), axes) if rows is None else rows)
    if rows.shape[1] != axes.shape[1]:
        raise ValueError(f"the rows have {rows.shape[1]} dimensions, and the axes {axes.shape[1]}")
    return float(np.degrees(np.arccos(np.abs(nearest_axis(rows[rows.any(1)], axes)[1]))).mean())


class Statistics(NamedTuple):
    pairs: int
    axes: int
    deviation: float | None
    utilisation: float
    secondary_pairs: int  # those that a second collapse finds
    clean: bool


def statistics(found: Collapse, threshold: float = THRESHOLD, mutual: bool = False) -> Statistics:
    """The statistics of a collapse that was made with these settings."""
    off, used = deviation(found.axes), utilisation(found.axes)
    secondary = len(collapse(found.axes, threshold, mutual).pairs)
    even = off is not None and abs(off) < MAX_DEVIATION
    clean = even and used > MIN_UTILISATION and secondary <= MAX_SECONDARY_PAIRS
    return Statistics(len(found.pairs), len(found.axes), off, used, secondary, clean)


def means(trials: list[Statistics]) -> dict[str, Any]:
    """Each statistic's mean over the trials that have it. The mean of `clean` is the share of trials that pass."""
    columns = ([x for x in column if x is not None] for column in zip(*trials, strict=True))
    return {name: float(np.mean(x)) if x else None for name, x in zip(Statistics._fields, columns, strict=True)}


def _trials(rows: int, dimension: int) -> int:
    if rows < 1 or dimension < 2:
        raise ValueError(f"a control needs at least 1 row of 2 dimensions, not {rows} of {dimension}")
    return max(1, min(_TRIALS, _CONTROL_ROWS // rows, 8 * _CONTROL_ROWS // (rows * dimension)))


def random_control(
    rows: int, dimension: int, threshold: float = THRESHOLD, mutual: bool = False, seed: int = 0
) -> dict[str, Any]:
    """The mean statistics of as many uniformly random rows, with their `snap_error` and the number of `trials`."""
    rng, count = _generator(seed, 3), _trials(rows, dimension)
    found = [collapse(rng.normal(size=(rows, dimension)), threshold, mutual) for _ in range(count)]
    error = _mean_snap_error([x.axes for x in found], rng)
    return means([statistics(x, threshold, mutual) for x in found]) | {"snap_error": error, "trials": count}


def random_snap_error(axes: int, dimension: int, seed: int = 0) -> float:
    """The mean snap error of that many uniformly random axes."""
    rng = _generator(seed, 4)
    return _mean_snap_error(list(rng.normal(size=(_trials(axes, dimension), axes, dimension))), rng)
