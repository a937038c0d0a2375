"""How far one array of outputs is from another, measured so that large values cannot hide the errors of small ones.

Arrays are `[rows, columns]`, where a column is one element of an output.
"""

from collections.abc import Iterator

import numpy as np

from icosa.ir.types import Array

LARGEST_ERROR = 1e9
_LARGEST_FLOAT = np.finfo(np.float32).max
_FEWEST_VALUES = 8  # with fewer, a column's or a row's size is mostly chance
_SPARSE = 0.25  # a column with a smaller share of non-zero values has no size of its own
_SMALLEST_INTEGER_SIZE = 4  # so that being one unit out is not a large error
_SMALLEST_MASK_OCTAVE = 7  # a mask's magnitude is at least 64
_GAP_OCTAVES, _GAP_EVIDENCE = 3, 24


def finite(x: Array) -> Array:
    """Replaces each infinity with the largest float32 of its sign, as the served program may."""
    return x if x.dtype.kind != "f" or np.isfinite(x).all() else x.clip(-_LARGEST_FLOAT, _LARGEST_FLOAT)


def squares(before: Array, after: Array) -> Array:
    """The sums of the squares of the difference, and of `before`. Those of several parts can be added."""
    before = finite(before).astype(np.float64).ravel()
    difference = finite(after).ravel() - before
    return np.array([difference @ difference, before @ before])


def error_of_squares(sums: Array) -> float:
    error, size = np.sqrt(sums).tolist()
    if np.isnan(error):
        return LARGEST_ERROR
    return float(min(error / size, LARGEST_ERROR) if size else error > 0)


def relative_error(before: Array, after: Array) -> float:
    """The RMS of the difference, over the RMS of `before`."""
    return error_of_squares(squares(before, after))


def cosines(before: Array, after: Array) -> Array:
    """The cosine between each pair of rows. It is 1 for two rows of zeros, and 0 for one."""
    before, after = before.astype(np.float64), after.astype(np.float64)
    sizes = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
    result: Array = (before == after).all(1).astype(float)
    np.divide((before * after).sum(1), sizes, out=result, where=sizes > 0)
    return result


def _without_masks(x: Array) -> Iterator[Array]:
    """Yields selections of `x`: all of it, then what remains as each band of far larger values is set aside.

    A band lies above several empty octaves. The chance of such a gap above n values is 2^(-n * octaves), so it takes
    a wide gap or many values.
    """
    yield np.ones(x.shape, bool)
    octaves, counts = np.unique(np.frexp(x[x != 0])[1], return_counts=True)
    for lower, upper, below in zip(octaves, octaves[1:], counts.cumsum(), strict=False):
        empty = int(upper - lower) - 1
        if upper >= _SMALLEST_MASK_OCTAVE and empty >= _GAP_OCTAVES and empty * below >= _GAP_EVIDENCE:
            yield np.abs(x) < 2.0 ** int(lower)


def _column_error(before: Array, after: Array, kept: Array, least_size: float) -> float:
    """The RMS, over columns, of each one's relative error on its `kept` values. A column's error counts up to 1."""
    counts = kept.sum(0)
    usable = counts >= _FEWEST_VALUES
    if not usable.any():
        return 0.0
    sizes, errors = (np.sqrt((x**2).sum(0, where=kept)[usable] / counts[usable]) for x in (before, after - before))
    dense = ((before != 0) & kept).sum(0)[usable] >= _SPARSE * counts[usable]
    typical = np.quantile(sizes[dense], 0.5, method="lower") if dense.any() else np.sqrt(np.mean(sizes**2))
    sizes = np.where(dense, sizes, np.maximum(sizes, typical)).clip(max(least_size, np.finfo(float).tiny))
    return float(np.sqrt(np.mean((np.minimum(errors, sizes) / sizes) ** 2)))


def _median_row_error(before: Array, after: Array) -> float:
    """The median, over the rows that are not all zero, of each one's relative error."""
    sizes, errors = np.linalg.norm(before, axis=1), np.linalg.norm(after - before, axis=1)
    if before.shape[1] < _FEWEST_VALUES or not sizes.any():
        return 0.0
    return float(np.median(np.minimum(errors, sizes)[sizes > 0] / sizes[sizes > 0]))


def holds_shares(x: Array) -> bool:
    """Whether the last axis is a probability distribution, in which a small share matters little."""
    return bool(x.shape[-1] > 1 and x.min() >= 0 and x.max() <= 1 and np.allclose(x.sum(-1), 1, atol=1e-2))


def holds_quantised_shares(x: Array) -> bool:
    """Whether the last axis is a probability distribution in 256ths, held as int8 or uint8."""
    if x.dtype.kind == "f" or x.shape[-1] < 2:
        return False
    counts = x.astype(np.int64) + 128 * (x.min() < 0)
    return bool(counts.min() >= 0 and (np.abs(counts.sum(-1) - 256) <= x.shape[-1] / 2 + 1).all())


def _integer_error(before: Array, after: Array) -> float:
    """The column error of integers. If they fit a byte they are quantised, so the zero point is taken off."""
    if np.ptp(before) < 256:
        zero_point = np.median(before)
        return _column_error(
            before - zero_point, after - zero_point, np.ones(before.shape, bool), _SMALLEST_INTEGER_SIZE
        )
    return max(_column_error(before, after, kept, _SMALLEST_INTEGER_SIZE) for kept in _without_masks(before))


def balanced_error(before: Array, after: Array, by_column: bool = True) -> float:
    """The largest relative RMS error that is found by setting masks aside, and by weighing columns, or rows, alike."""
    whole, is_integer = relative_error(before, after), before.dtype.kind != "f"
    if whole == LARGEST_ERROR:
        return whole
    before, after = finite(before).astype(np.float64), finite(after).astype(np.float64)
    if is_integer:
        return max(whole, _integer_error(before, after))
    errors = [whole, _median_row_error(before, after) if by_column else 0]
    for kept in _without_masks(before):
        errors.append(relative_error(before[kept], after[kept]))
        if by_column:
            errors.append(_column_error(before, after, kept, 0))
    return max(errors)
