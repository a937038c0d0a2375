"""Finds Hamilton blocks in a sparse real matrix, or cuts it into real blocks of four weights."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from icosa.geometry.icosian import icosians
from icosa.ir.types import Array

# Channel orders: (w, x, y, z) and (x, y, z, w). Swapping two imaginary parts turns a right product into a left one.
_COMPONENT_ORDERS = ([0, 1, 2, 3], [0, 2, 1, 3], [3, 0, 1, 2], [3, 1, 0, 2])
_TOLERANCE = 1e-5


class BlockMatrix(NamedTuple):
    """Output block j sums `weights[n] (x) input block columns[n]` for n from `starts[j]` to `starts[j + 1]`."""

    outputs: Array  # [blocks, 4 or 1]: the matrix row of each component
    inputs: Array  # [blocks, 4]: the matrix column of each component; those past the last are zero padding
    weights: Array
    columns: Array
    starts: Array


def _groupings(matrix: Any) -> Iterator[Array]:
    """Ways to put the rows in fours: adjacent, planar, and by the magnitudes that a block's four rows share."""
    rows = np.arange(matrix.shape[0])
    yield rows.reshape(-1, 4)
    yield rows.reshape(4, -1).T
    magnitudes = np.abs(matrix.data).astype(np.float32).view(np.int32).astype(np.int64)
    totals = np.diff(np.concatenate([[0], (magnitudes * (magnitudes >> 7)).cumsum()])[matrix.indptr])
    fours = totals.argsort(kind="stable").reshape(-1, 4)
    yield fours[fours[:, 0].argsort()]


def _as_blocks(matrix: Any, outputs: Array, inputs: Array) -> Any:
    rows = matrix[outputs.ravel()]
    moved = (rows.data, inputs.ravel().argsort()[rows.indices], rows.indptr)
    blocks = sparse.csr_array(moved, shape=(outputs.size, inputs.size)).tobsr((outputs.shape[1], 4))
    blocks.sort_indices()
    return blocks


def _is_hamilton(blocks: Array) -> bool:
    error = np.abs(icosians.left_matrix(blocks[:, :, 0]) - blocks).max((1, 2))
    return bool((error <= _TOLERANCE * np.abs(blocks).max((1, 2))).all())


def hamilton_blocks(matrix: Any, adjacent_inputs: bool = False) -> BlockMatrix | None:
    """The matrix as quaternion blocks, if some order of its channels makes it so."""
    if matrix.shape[0] % 4 or matrix.shape[1] % 4 or not matrix.nnz:
        return None
    if 4 * matrix.nnz > matrix.shape[0] * matrix.shape[1] and matrix.data.min() > 0:  # imaginary parts have both signs
        return None
    row = np.diff(matrix.indptr).argmax()
    sizes = np.add.reduceat(np.abs(matrix.data), matrix.indptr[:-1].clip(max=matrix.nnz - 1), dtype=np.float64)
    if np.count_nonzero(np.abs(sizes - sizes[row]) <= 8 * _TOLERANCE * sizes[row]) < 4:  # a block's rows weigh the same
        return None
    column_fours = [np.arange(matrix.shape[1]).reshape(-1, 4)] if adjacent_inputs else _groupings(matrix.T.tocsr())
    for outputs, inputs, order in product(_groupings(matrix), column_fours, _COMPONENT_ORDERS):
        outputs, inputs = outputs[:, order], inputs[:, order]
        if _is_hamilton(_as_blocks(matrix, outputs[(outputs == row).any(1)], inputs).data):
            blocks = _as_blocks(matrix, outputs, inputs)
            if _is_hamilton(blocks.data):
                return BlockMatrix(outputs, inputs, blocks.data[:, :, 0], blocks.indices, blocks.indptr)
    return None


def real_blocks(matrix: Any) -> BlockMatrix:
    """Each block is the conjugate of four adjacent weights, so that the real part of its product is their sum."""
    outputs, inputs = np.arange(matrix.shape[0])[:, None], np.arange(-(-matrix.shape[1] // 4) * 4).reshape(-1, 4)
    if matrix.nnz == len(outputs) * inputs.size:
        weights, count = icosians.conjugate(matrix.toarray().reshape(-1, 4)), len(inputs)
        return BlockMatrix(
            outputs, inputs, weights, np.arange(len(weights)) % count, np.arange(len(outputs) + 1) * count
        )
    blocks = _as_blocks(matrix, outputs, inputs)
    return BlockMatrix(outputs, inputs, icosians.conjugate(blocks.data[:, 0]), blocks.indices, blocks.indptr)


def padded(values: Array, starts: Array, fill: int = 0) -> Array:
    """Ragged rows, filled to the length of the longest."""
    lengths = np.diff(starts)
    if lengths.min() == lengths.max() > 0:
        return values.reshape(len(lengths), -1, *values.shape[1:])
    result = np.full((len(lengths), max(lengths.max(), 1), *values.shape[1:]), fill, values.dtype)
    result[np.arange(result.shape[1]) < lengths[:, None]] = values
    return result
