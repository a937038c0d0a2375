"""A tensor as a linear function of another, by index tracking.

The cost follows the weights and not the rows: rows and window positions that use the same weights share one sparse
pattern, and differ only in where they start reading.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import sparse

from icosa.ir.types import Array, Shape
from icosa.passes.sparse_rows import Csr, group_equal_rows, row_lengths, shifted_rows


def _bits(values: Array) -> Array:
    """Floats viewed as integers, so that they can be hashed."""
    return np.ascontiguousarray(values).view(f"i{values.itemsize}")


@lru_cache(maxsize=64)
def _identity_pattern(width: int) -> Csr:
    """One row, with a 1 in its first column. It is cached, so `is` tells that a form has no weights yet."""
    data, columns, starts = np.ones(1, np.float32), np.zeros(1, np.int32), np.arange(2, dtype=np.int32)
    return sparse.csr_array((data, columns, starts), shape=(1, width))


def _sparse_rows(weights: Array, columns: Array, width: int) -> Csr:
    """Makes row `(u, n)` of a sparse matrix from `weights[u, :, n]`, placed in `columns[u, :]`."""
    count, inner, outputs = weights.shape
    index_type = np.int32 if weights.size < (1 << 31) else np.int64
    columns = np.broadcast_to(columns.astype(index_type)[:, None], (count, outputs, inner))
    data = weights.swapaxes(1, 2).flatten()
    starts = np.arange(count * outputs + 1, dtype=index_type) * inner
    matrix = sparse.csr_array((data, columns.flatten(), starts), shape=(count * outputs, width))
    matrix.eliminate_zeros()
    return matrix


def _equal_matrices(weights: Array) -> Array:
    """Numbers the matrices of a batch, giving equal ones the same number."""
    if len(weights) == 1:
        return np.zeros(1, np.int64)
    _, numbers = group_equal_rows(_bits(weights).reshape(len(weights), -1))
    return numbers


@dataclass(frozen=True)
class Form:
    """Element i is `bias[i]` plus the sum over j of `matrix[pattern[i], j] * source.flat[base[i] + j]`."""

    pattern: Array
    base: Array
    matrix: Csr
    bias: Array | None = None

    @staticmethod
    def identity(shape: Shape) -> Form:
        base = np.arange(math.prod(shape)).reshape(shape)
        return Form(np.zeros_like(base), base, _identity_pattern(base.size))

    @staticmethod
    def concatenated(forms: Sequence[Form], axis: int) -> Form:
        first_patterns = np.cumsum([0] + [form.matrix.shape[0] for form in forms[:-1]])
        patterns = [form.pattern + first for form, first in zip(forms, first_patterns, strict=True)]
        bias = None
        if any(form.bias is not None for form in forms):
            biases = [np.broadcast_to(0.0, form.base.shape) if form.bias is None else form.bias for form in forms]
            bias = np.concatenate(biases, axis)
        return Form(
            np.concatenate(patterns, axis),
            np.concatenate([form.base for form in forms], axis),
            sparse.vstack([form.matrix for form in forms], "csr"),
            bias,
        )

    def moved(self, move: Callable[[Array], Array]) -> Form:
        """Applies a change of layout, such as a transpose or a gather."""
        bias = None if self.bias is None else move(self.bias)
        return Form(move(self.pattern), move(self.base), self.matrix, bias)

    def broadcast(self, shape: Shape) -> Form:
        return self.moved(lambda array: np.broadcast_to(array, shape))

    def biased(self, amounts: Array) -> Form:
        bias = amounts if self.bias is None else self.bias + amounts
        return Form(self.pattern, self.base, self.matrix, np.broadcast_to(bias, self.base.shape))

    def scaled(self, factors: Array) -> Form:
        """Multiplies elementwise. Each distinct pair of a pattern and a factor becomes a new pattern."""
        shape = np.broadcast_shapes(self.base.shape, factors.shape)
        form = self.broadcast(shape)
        factors = np.broadcast_to(factors, shape)
        old_pattern = form.pattern.ravel()
        first, new_pattern = group_equal_rows(np.stack([old_pattern, _bits(factors).ravel()], 1))
        matrix = self.matrix[old_pattern[first]].astype(np.result_type(self.matrix.dtype, factors), copy=False)
        matrix.data *= factors.ravel()[first].repeat(row_lengths(matrix))
        bias = None if form.bias is None else form.bias * factors
        return Form(new_pattern.reshape(shape), form.base, matrix, bias)

    def negated(self) -> Form:
        return self.scaled(np.array(-1, np.float32))

    def _weighted_patterns(self, patterns: Array, offsets: Array, weights: Array) -> Csr:
        """Row `(u, n)` is the sum over k of `weights[u, k, n]` times `patterns[u, k]`, shifted by `offsets[u, k]`."""
        width = self.matrix.shape[1]
        if self.matrix is _identity_pattern(width) and (np.diff(offsets) > 0).all():
            return _sparse_rows(weights, offsets, width)  # each weight meets its own element, so nothing is summed
        terms = shifted_rows(self.matrix, patterns.ravel(), offsets.ravel())
        term_numbers = np.arange(offsets.size).reshape(offsets.shape)
        return _sparse_rows(weights, term_numbers, offsets.size) @ terms

    def contracted(self, weights: Array) -> Form:
        """The matrix product of `[groups, rows, inner]` values and `[groups, inner, columns]` weights."""
        groups, rows, inner = self.base.shape
        columns = weights.shape[2]
        pattern, base = self.pattern.reshape(-1, inner), self.base.reshape(-1, inner)
        row_base = base.min(1, keepdims=True)
        offsets = base - row_base

        # Rows with the same weights, patterns and offsets are of one kind, and share their new patterns.
        row_weights = _equal_matrices(weights).repeat(rows)[:, None]
        first, kind = group_equal_rows(np.hstack([row_weights, pattern, offsets]))
        matrix = self._weighted_patterns(pattern[first], offsets[first], weights[first // rows])

        shape = (groups, rows, columns)
        new_pattern = (kind[:, None] * columns + np.arange(columns)).reshape(shape)
        new_base = np.broadcast_to(row_base.reshape(groups, rows, 1), shape)
        return Form(new_pattern, new_base, matrix, None if self.bias is None else self.bias @ weights)

    def times(self, weights: Array, on_left: bool) -> Form:
        """`weights @ self` if `on_left`, and otherwise `self @ weights`."""
        if not on_left:
            return self.contracted(weights)
        return self.moved(np.matrix_transpose).contracted(weights.mT).moved(np.matrix_transpose)

    def summed(self, axes: Sequence[int]) -> Form:
        """Sums over `axes`, which are kept with length one."""
        shape = [1 if axis in axes else size for axis, size in enumerate(self.base.shape)]
        last_axes = range(-len(axes), 0)
        rows = self.moved(lambda array: np.moveaxis(array, axes, last_axes).reshape(1, math.prod(shape), -1))
        ones = np.ones((1, rows.base.shape[2], 1), np.float32)
        return rows.contracted(ones).moved(lambda array: array.reshape(shape))

    def plus(self, other: Form, shape: Shape) -> Form:
        """Adds a form of the same source, with both broadcast to `shape`."""
        layers = [form.broadcast(shape).moved(lambda array: array[None]) for form in (self, other)]
        return Form.concatenated(layers, 0).summed([0]).moved(lambda array: array[0])
