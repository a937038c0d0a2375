"""Helpers for the rows of matrices, dense or in compressed sparse row (CSR) form."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from icosa.ir.types import Array

type Csr = Any  # a scipy.sparse.csr_array, which has no type annotations


@lru_cache(maxsize=64)
def _odd_multipliers(count: int) -> Array:
    drawn = np.random.default_rng(0).integers(1 << 63, size=count, dtype=np.uint64)
    return drawn * np.uint64(2) + np.uint64(1)


def _row_hashes(rows: Array) -> Array:
    mixed = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    return np.asarray(mixed @ _odd_multipliers(rows.shape[1]))


def group_equal_rows(rows: Array) -> tuple[Array, Array]:
    """Groups integer rows by a 64-bit hash. Returns each group's first row, and each row's group.

    Groups are numbered in order of appearance.
    """
    if (rows == rows[0]).all():
        return np.zeros(1, np.int64), np.zeros(len(rows), np.int64)
    _, first, group = np.unique(_row_hashes(rows), return_index=True, return_inverse=True)
    by_appearance = first.argsort()
    return first[by_appearance], by_appearance.argsort()[group]


def row_lengths(matrix: Csr) -> Array:
    """How many entries each row stores."""
    return np.asarray(np.diff(matrix.indptr))


def row_totals(matrix: Csr, values: Array, dtype: type) -> Array:
    """Sums `values`, one for each stored entry, by row. The total of an empty row is arbitrary."""
    starts = matrix.indptr[:-1].clip(max=matrix.nnz - 1)
    return np.asarray(np.add.reduceat(values, starts, dtype=dtype))


def shifted_rows(matrix: Csr, rows: Array, shifts: Array) -> Csr:
    """The chosen rows of a sparse matrix, each moved right by its shift."""
    takes_all = np.array_equal(rows, np.arange(matrix.shape[0]))
    chosen = matrix if takes_all else matrix[rows]
    if not shifts.any():
        return chosen
    columns = chosen.indices + np.repeat(shifts.astype(chosen.indices.dtype), row_lengths(chosen))
    return sparse.csr_array((chosen.data, columns, chosen.indptr), shape=chosen.shape)


def padded_rows(values: Array, starts: Array) -> Array:
    """Splits `values` into rows at `starts`, and pads each with zeros to the length of the longest."""
    lengths = np.diff(starts)
    longest = lengths.max()
    if longest > 0 and lengths.min() == longest:
        return values.reshape(len(lengths), -1, *values.shape[1:])
    width = max(longest, 1)
    result = np.zeros((len(lengths), width, *values.shape[1:]), values.dtype)
    result[np.arange(width) < lengths[:, None]] = values
    return result
