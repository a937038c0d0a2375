"""A tensor as a linear function of another, by index tracking.

The cost follows the weights and not the rows: rows and window positions that use the same weights share one sparse
pattern, and differ only in where they start reading.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from icosa.ir.types import Array, Shape


@lru_cache(maxsize=64)
def _hash_weights(count: int) -> Array:
    return np.random.default_rng(0).integers(1 << 63, size=count, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


def classes(rows: Array) -> tuple[Array, Array]:
    """Numbers the distinct integer rows in order of appearance. Gives each class's first row and each row's class."""
    if (rows == rows[0]).all():
        return np.zeros(1, np.int64), np.zeros(len(rows), np.int64)
    mixed = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    _, first, inverse = np.unique(mixed @ _hash_weights(rows.shape[1]), return_index=True, return_inverse=True)
    order = first.argsort()
    return first[order], order.argsort()[inverse]


def shifted_rows(matrix: Any, rows: Array, shifts: Array) -> Any:
    """The chosen rows of a sparse matrix, each moved right by its shift."""
    chosen = matrix if np.array_equal(rows, np.arange(matrix.shape[0])) else matrix[rows]
    if not shifts.any():
        return chosen
    columns = chosen.indices + np.repeat(shifts.astype(chosen.indices.dtype), np.diff(chosen.indptr))
    return sparse.csr_array((chosen.data, columns, chosen.indptr), shape=chosen.shape)


def _bits(values: Array) -> Array:
    return np.ascontiguousarray(values).view(f"i{values.itemsize}")


@lru_cache(maxsize=64)
def _first_element(size: int) -> Any:
    return sparse.csr_array(
        (np.ones(1, np.float32), np.zeros(1, np.int32), np.arange(2, dtype=np.int32)), shape=(1, size)
    )


def _rows_of(weights: Array, columns: Array, width: int) -> Any:
    """`weights [u, k, n]` as `u * n` sparse rows, in which weight `[u, k]` has the column `columns[u, k]`."""
    count, inner, outputs = weights.shape
    index = np.int32 if weights.size < 1 << 31 else np.int64
    columns = np.broadcast_to(columns.astype(index)[:, None], (count, outputs, inner))
    parts = weights.swapaxes(1, 2).flatten(), columns.flatten(), np.arange(count * outputs + 1, dtype=index) * inner
    matrix = sparse.csr_array(parts, shape=(count * outputs, width))
    matrix.eliminate_zeros()
    return matrix


@dataclass(frozen=True)
class Form:
    """Element i is `bias[i]` plus the sum over j of `matrix[pattern[i], j] * source.flat[base[i] + j]`."""

    pattern: Array
    base: Array
    matrix: Any
    bias: Array | None = None

    @staticmethod
    def identity(shape: Shape) -> Form:
        base = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        return Form(np.zeros_like(base), base, _first_element(base.size))

    @staticmethod
    def joined(forms: Sequence[Form], axis: int) -> Form:
        starts = np.cumsum([0] + [form.matrix.shape[0] for form in forms])
        biases = [np.broadcast_to(0.0, form.base.shape) if form.bias is None else form.bias for form in forms]
        return Form(
            np.concatenate([form.pattern + start for form, start in zip(forms, starts, strict=False)], axis),
            np.concatenate([form.base for form in forms], axis),
            sparse.vstack([form.matrix for form in forms], "csr"),
            np.concatenate(biases, axis) if any(form.bias is not None for form in forms) else None,
        )

    def moved(self, move: Callable[[Array], Array]) -> Form:
        return Form(move(self.pattern), move(self.base), self.matrix, None if self.bias is None else move(self.bias))

    def spread(self, shape: Shape) -> Form:
        return self.moved(lambda array: np.broadcast_to(array, shape))

    def shifted(self, amounts: Array) -> Form:
        bias = amounts if self.bias is None else self.bias + amounts
        return Form(self.pattern, self.base, self.matrix, np.broadcast_to(bias, self.base.shape))

    def scaled(self, factors: Array) -> Form:
        form = self.spread(np.broadcast_shapes(self.base.shape, factors.shape))
        values = np.broadcast_to(factors, form.base.shape)
        first, inverse = classes(np.stack([form.pattern.ravel(), _bits(values).ravel()], 1))
        matrix = self.matrix[form.pattern.ravel()[first]].astype(np.result_type(self.matrix.dtype, factors), copy=False)
        matrix.data *= values.ravel()[first].repeat(np.diff(matrix.indptr))
        return Form(inverse.reshape(values.shape), form.base, matrix, None if form.bias is None else form.bias * values)

    def contracted(self, weights: Array) -> Form:
        """`[g, m, k]` values times `[g, k, n]` weights."""
        (groups, rows, inner), columns = self.base.shape, weights.shape[2]
        pattern, base = self.pattern.reshape(-1, inner), self.base.reshape(-1, inner)
        start = base.min(1, keepdims=True)
        group = classes(_bits(weights).reshape(groups, -1))[1] if groups > 1 else np.zeros(1, np.int64)
        first, inverse = classes(np.hstack([group.repeat(rows)[:, None], pattern, base - start]))
        offsets, chosen, width = (base - start)[first], weights[first // rows], self.matrix.shape[1]
        if self.matrix is _first_element(width) and (np.diff(offsets) > 0).all():  # each weight meets its own element
            matrix = _rows_of(chosen, offsets, width)
        else:
            mixing = _rows_of(chosen, np.arange(offsets.size).reshape(offsets.shape), offsets.size)
            matrix = mixing @ shifted_rows(self.matrix, pattern[first].ravel(), offsets.ravel())
        shape = (groups, rows, columns)
        return Form(
            (inverse[:, None] * columns + np.arange(columns)).reshape(shape),
            np.broadcast_to(start.reshape(groups, rows, 1), shape),
            matrix,
            None if self.bias is None else self.bias @ weights,
        )

    def times(self, weights: Array, on_left: bool) -> Form:
        if not on_left:
            return self.contracted(weights)
        return self.moved(np.matrix_transpose).contracted(weights.mT).moved(np.matrix_transpose)

    def summed(self, axes: Sequence[int]) -> Form:
        shape = [1 if axis in axes else n for axis, n in enumerate(self.base.shape)]
        rows = self.moved(lambda a: np.moveaxis(a, axes, range(-len(axes), 0)).reshape(1, int(np.prod(shape)), -1))
        return rows.contracted(np.ones((1, rows.base.shape[2], 1), np.float32)).moved(lambda a: a.reshape(shape))

    def plus(self, other: Form, shape: Shape) -> Form:
        both = Form.joined([form.spread(shape).moved(lambda array: array[None]) for form in (self, other)], 0)
        return both.summed([0]).moved(lambda array: array[0])
