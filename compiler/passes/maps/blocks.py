"""Finds Hamilton blocks in a sparse real matrix, or cuts it into real blocks of four weights.

A Hamilton block is the 4x4 matrix of a product with one quaternion. Its rows and columns need not be adjacent.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from icosa.geometry.icosian import icosians
from icosa.ir.types import Array
from icosa.passes.sparse_rows import Csr, row_lengths, row_totals

# Channel orders: (w, x, y, z) and (x, y, z, w). Swapping two imaginary parts turns a right product into a left one.
_COMPONENT_ORDERS = ([0, 1, 2, 3], [0, 2, 1, 3], [3, 0, 1, 2], [3, 1, 0, 2])
TOLERANCE = 1e-5


class BlockMatrix(NamedTuple):
    """Output block j sums `weights[n] (x) input block columns[n]` for n from `starts[j]` to `starts[j + 1]`."""

    outputs: Array  # [blocks, 4 or 1]: the matrix row of each component
    inputs: Array  # [blocks, 4]: the matrix column of each component; those past the last are zero padding
    weights: Array
    columns: Array
    starts: Array

    @property
    def components(self) -> int:
        """Values in an output block: 4 for quaternion weights, 1 for real ones."""
        return int(self.outputs.shape[1])

    def dense_weights(self) -> Array:
        """The weights as `[output blocks, input blocks, 4]`, with zeros where none is stored."""
        dense = np.zeros((len(self.outputs), len(self.inputs), 4), np.float32)
        output_block = np.arange(len(self.outputs)).repeat(np.diff(self.starts))
        dense[output_block, self.columns] = self.weights
        return dense

    def source_positions(self, reads: Array) -> Array:
        """Regroups a stage's `[rows, columns]` source positions as `[rows, input blocks, 4]`. Padding is -1."""
        rows, columns = reads.shape
        padding = np.full((rows, self.inputs.size - columns), -1)
        return np.hstack([reads, padding])[:, self.inputs]


def _magnitude_hashes(matrix: Csr) -> Array:
    """A hash of each row that ignores order and signs, so that the four rows of a Hamilton block share it."""
    bits = np.abs(matrix.data).astype(np.float32).view(np.int32).astype(np.int64)
    running_total = np.concatenate([[0], (bits * (bits >> 7)).cumsum()])
    return np.asarray(np.diff(running_total[matrix.indptr]))


def _groupings(matrix: Csr) -> Iterator[Array]:
    """Ways to put the rows in fours: adjacent, a quarter of the matrix apart, and by equal magnitudes."""
    rows = np.arange(matrix.shape[0])
    yield rows.reshape(-1, 4)
    yield rows.reshape(4, -1).T
    fours = _magnitude_hashes(matrix).argsort(kind="stable").reshape(-1, 4)
    yield fours[fours[:, 0].argsort()]


def _as_blocks(matrix: Csr, outputs: Array, inputs: Array) -> Any:
    """The matrix in block sparse row form, with its rows and columns grouped as given."""
    rows = matrix[outputs.ravel()]
    new_column = inputs.ravel().argsort()
    reordered = sparse.csr_array((rows.data, new_column[rows.indices], rows.indptr), shape=(outputs.size, inputs.size))
    blocks = reordered.tobsr((outputs.shape[1], 4))
    blocks.sort_indices()
    return blocks


def _is_hamilton(blocks: Array) -> bool:
    """Whether each 4x4 block is the matrix of a left product with its own first column."""
    error = np.abs(icosians.left_matrix(blocks[:, :, 0]) - blocks).max((1, 2))
    largest = np.abs(blocks).max((1, 2))
    return bool((error <= TOLERANCE * largest).all())


def _may_be_hamilton(matrix: Csr) -> bool:
    """Cheap tests that rule out most real matrices."""
    height, width = matrix.shape
    if height % 4 or width % 4 or not matrix.nnz:
        return False
    has_imaginary_parts = 4 * matrix.nnz > height * width
    if has_imaginary_parts and matrix.data.min() > 0:  # they would appear with both signs
        return False
    # The four rows of a block have the same total magnitude.
    totals = row_totals(matrix, np.abs(matrix.data), np.float64)
    fullest = totals[row_lengths(matrix).argmax()]
    return bool(np.count_nonzero(np.abs(totals - fullest) <= 8 * TOLERANCE * fullest) >= 4)


def hamilton_blocks(matrix: Csr, adjacent_inputs: bool = False) -> BlockMatrix | None:
    """The matrix as quaternion blocks, if some order of its channels makes it so."""
    if not _may_be_hamilton(matrix):
        return None
    fullest_row = row_lengths(matrix).argmax()
    adjacent = np.arange(matrix.shape[1]).reshape(-1, 4)
    column_groupings = [adjacent] if adjacent_inputs else _groupings(matrix.T.tocsr())
    for row_fours, column_fours, order in product(_groupings(matrix), column_groupings, _COMPONENT_ORDERS):
        outputs, inputs = row_fours[:, order], column_fours[:, order]
        one_output = outputs[(outputs == fullest_row).any(1)]  # tried first, since most groupings fail
        if not _is_hamilton(_as_blocks(matrix, one_output, inputs).data):
            continue
        blocks = _as_blocks(matrix, outputs, inputs)
        if _is_hamilton(blocks.data):
            return BlockMatrix(outputs, inputs, blocks.data[:, :, 0], blocks.indices, blocks.indptr)
    return None


def real_blocks(matrix: Csr) -> BlockMatrix:
    """Each block is four adjacent weights, conjugated so that the real part of its product is a dot product."""
    height, width = matrix.shape
    blocks_per_row = math.ceil(width / 4)
    outputs = np.arange(height)[:, None]
    inputs = np.arange(4 * blocks_per_row).reshape(-1, 4)
    if matrix.nnz == height * inputs.size:  # a full matrix needs no sparse conversion
        weights = icosians.conjugate(matrix.toarray().reshape(-1, 4))
        columns = np.arange(len(weights)) % blocks_per_row
        return BlockMatrix(outputs, inputs, weights, columns, np.arange(height + 1) * blocks_per_row)
    blocks = _as_blocks(matrix, outputs, inputs)
    return BlockMatrix(outputs, inputs, icosians.conjugate(blocks.data[:, 0]), blocks.indices, blocks.indptr)
