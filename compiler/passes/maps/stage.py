"""A linear value as one matrix, applied to every row of its source, and how much of that source an output reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from icosa.ir import build
from icosa.ir.graph import Node, constant
from icosa.ir.types import Array, Shape, Share
from icosa.passes.linear.value import Linear
from icosa.passes.maps.origins import element_origins, may_hold_copies
from icosa.passes.sparse_rows import Csr, group_equal_rows, row_lengths, shifted_rows


class _Grid(NamedTuple):
    """A form's elements as rows and outputs. Element i has `base[i] = row_base[row[i]] + output_base[output[i]]`."""

    row: Array
    output: Array
    row_base: Array
    output_base: Array
    output_pattern: Array


def _repeated_rows(pattern: Array, base: Array) -> _Grid | None:
    """Makes an output of each pattern. None unless every row then has every output."""
    first, output = group_equal_rows(pattern[:, None])
    output_count = len(first)
    output_base = np.full(output_count, base.max())
    np.minimum.at(output_base, output, base)
    row_base, row = np.unique(base - output_base[output], return_inverse=True)
    cells = len(row_base) * output_count
    if cells > base.size or not np.bincount(row * output_count + output, minlength=cells).all():
        return None
    return _Grid(row, output, row_base, output_base, pattern[first])


def _single_row(pattern: Array, base: Array) -> _Grid:
    """Makes an output of each distinct element."""
    first, output = group_equal_rows(np.stack([pattern, base], 1))
    return _Grid(np.zeros_like(output), output, np.zeros(1, np.int64), base[first], pattern[first])


def _without_empty_columns(matrix: Csr) -> tuple[Csr, Array]:
    """Drops zero weights, and then empty columns. Returns the matrix, and the columns kept: at least one."""
    if not matrix.data.all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    used = np.zeros(matrix.indices.max(initial=0) + 1, bool)
    used[matrix.indices if matrix.nnz else 0] = True
    columns = matrix.indices
    if not used.all():
        new_column = used.cumsum(dtype=columns.dtype) - 1
        columns = new_column[columns]
    kept = np.flatnonzero(used)
    return sparse.csr_array((matrix.data, columns, matrix.indptr), shape=(matrix.shape[0], len(kept))), kept


def _unbroadcast(values: Array) -> Array:
    """Shrinks each axis along which the values are constant to length one."""
    parts = [slice(None) if np.ptp(values, axis).any() else slice(1) for axis in range(values.ndim)]
    return np.asarray(values[tuple(parts)])


@dataclass(frozen=True)
class Reads:
    """What a stage reads of its source: input k of row r is at the flat position `row_starts[r] + columns[k]`."""

    linear: Linear
    row_starts: Array
    columns: Array
    has_rows: bool  # if not, the rows could not be told apart, and all are treated as one

    @property
    def reads(self) -> Array:
        """Those positions, as `[rows, inputs]`."""
        return np.asarray(self.row_starts[:, None] + self.columns)

    @property
    def _first_row(self) -> Array:
        return np.asarray(self.row_starts[0] + self.columns)

    def _channel_axes(self, columns: Array | slice) -> tuple[Shape, list[int]] | None:
        """A shape of the source, and its channel axes: those that vary among `columns`, and not from row to row."""
        for shape in filter(None, (self.linear.source.shape, self.linear.unflattened)):
            across_rows = np.unravel_index(self.row_starts + self.columns[0], shape)
            within_row = np.unravel_index(self._first_row[columns], shape)
            axes = [axis for axis in range(len(shape)) if np.ptp(within_row[axis]) and not np.ptp(across_rows[axis])]
            if axes:
                return shape, axes
        return None

    def _column_channels(self, shape: Shape, axes: list[int]) -> tuple[Array, int]:
        """The channel that each column of the matrix reads, or -1 for padding, and how many channels there are."""
        coordinates = np.unravel_index(self._first_row, shape)
        sizes = [shape[axis] for axis in axes]
        channel = np.ravel_multi_index([coordinates[axis] for axis in axes], sizes)
        if not may_hold_copies(self.linear.source):
            return channel, math.prod(sizes)
        other_axes = tuple(axis for axis in range(len(shape)) if axis not in axes)
        origins = element_origins(self.linear.source).reshape(shape).max(other_axes).ravel()
        return origins[channel], max(1, len(np.unique(origins[origins >= 0])))

    def channels(self, starts: Array, columns: Array) -> Share:
        """The most channels that one output reads, out of all the source's. `starts` and `columns` are CSR arrays.

        Axes along which rows differ (batch, time, space) are ignored, and so are padding and copies.
        """
        lengths = np.diff(starts)
        fullest = lengths.argmax()
        found = self._channel_axes(slice(None) if self.has_rows else columns[starts[fullest] : starts[fullest + 1]])
        if found is None:
            return Share(1, 1)
        channel, channel_count = self._column_channels(*found)
        distinct, channel = np.unique(channel, return_inverse=True)
        is_real = distinct >= 0
        if lengths.max() == len(channel):  # some output reads every column
            return Share(int(is_real.sum()), channel_count)
        channels_read = sparse.csr_array((is_real[channel[columns]], channel[columns], starts.copy()))
        channels_read.sum_duplicates()
        channels_read.eliminate_zeros()
        return Share(int(row_lengths(channels_read).max()), channel_count)


@dataclass(frozen=True)
class Stage(Reads):
    """A stage's reads, and where its results go."""

    row: Array  # for each element of the result, its row
    output: Array  # for each element of the result, its row of the matrix
    bias: Array | None

    @staticmethod
    def of(linear: Linear) -> tuple[Stage, Csr]:
        """The stage, and its matrix `[outputs, inputs]`."""
        form = linear.form()
        pattern, base = form.pattern.ravel(), form.base.ravel()
        repeated = None if linear.index else _repeated_rows(pattern, base)
        grid = repeated or _single_row(pattern, base)
        matrix, columns = _without_empty_columns(shifted_rows(form.matrix, grid.output_pattern, grid.output_base))
        stage = Stage(
            linear,
            row_starts=grid.row_base,
            columns=columns,
            row=grid.row.reshape(form.base.shape),
            output=grid.output.reshape(form.base.shape),
            bias=form.bias,
            has_rows=repeated is not None,
        )
        return stage, matrix

    def result(self, y: Node, outputs: Array) -> Node:
        """Rearranges a map's result `y` into the value that the stage stands for, and adds the bias.

        `outputs` gives the row of the matrix for each column of `y`.
        """
        column = outputs.ravel().argsort()[self.output]
        y = build.select_elements(y, self.row * outputs.size + column)
        if self.bias is None:
            return y
        return y + constant(_unbroadcast(self.bias), f"{self.linear.name}.bias")
