"""A product with a full real matrix becomes a map straight away, with no sparse matrix in between.

before:  %y = matmul %x, @w
after:   %y = quaternion_map %x, @w, @w.route {route = static, components = 1, ...}

It builds just what `static_map` would, and declines whatever that might treat in another way.
"""

import math

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.ir.graph import Node, constant, remade_constant
from icosa.ir.strided import Strided
from icosa.ir.types import F32, Array, Type
from icosa.passes.linear.analysis import finite_values
from icosa.passes.linear.value import Linear
from icosa.passes.maps.blocks import TOLERANCE
from icosa.passes.maps.building import Rewrite, make_map, read_grid, read_positions
from icosa.passes.maps.stage import Reads
from icosa.passes.maps.top_k_mask import may_be_masked

_TILE = 256  # a transposed matrix is copied in strips of this many inputs, which stay in the cache


def _strides(move: Node) -> Strided | None:
    """Where each element of `move` lies in its first operand. A convolution's windows are a `take` with strides."""
    if move.op != "take":
        return move.strided
    chosen, axis = Strided.of_indices(move.index.array), move.attributes["axis"]
    if chosen is None or move.index.bounds[0] < 0:
        return None
    whole = Strided.whole(move.table.shape)
    unit = whole.strides[axis]
    return Strided(
        (*whole.shape[:axis], *chosen.shape, *whole.shape[axis + 1 :]),
        (*whole.strides[:axis], *(unit * stride for stride in chosen.strides), *whole.strides[axis + 1 :]),
        unit * chosen.offset,
    )


def _positions(operand: Node, source: Node, transposed: bool) -> tuple[Array, Array] | None:
    """How far each row of `operand` lies from the first in `source`, and where the first row's inputs lie.

    None unless strides can say so.
    """
    moves, node = [], operand
    while node is not source:
        if not node.rearranges:
            return None
        moves.append(_strides(node))
        node = node.inputs[0]
    positions: Strided | None = Strided.whole(source.shape)
    for move in reversed(moves):
        positions = positions.select(move) if positions and move else None
    if positions is None:
        return None
    _, height, width = operand.shape
    down, across = positions.select(Strided((height,), (width,))), positions.select(Strided((width,), (1,)))
    if down is None or across is None:
        return None
    rows, inputs = (across, down) if transposed else (down, across)
    return rows.indices().ravel() - rows.offset, inputs.indices().ravel()


def _has_no_gaps(matrix: Array) -> bool:
    """Whether some output reads every input, and every output reads each block of four."""
    is_zero = matrix == 0
    outputs = np.flatnonzero(is_zero.any(1))
    if len(outputs) == len(matrix):
        return False
    block_starts = np.arange(0, matrix.shape[1], 4)
    return not np.logical_and.reduceat(is_zero[outputs], block_starts, 1).any()


def _may_be_hamilton(matrix: Array) -> bool:
    """The four rows of Hamilton blocks hold the same magnitudes, so the first row would have three partners."""
    if len(matrix) % 4 or matrix.shape[1] % 4:
        return False
    peaks = np.maximum(matrix.max(1), -matrix.min(1))
    slack = 4 * TOLERANCE * peaks[0]
    magnitudes = np.sort(np.abs(matrix[np.abs(peaks - peaks[0]) <= slack]))
    return bool(np.count_nonzero(np.abs(magnitudes - magnitudes[0]).max(1) <= slack) >= 4)


def _is_plain(matrix: Array) -> bool:
    """Whether the matrix is full and real, and is certainly no pool of equal weights."""
    return bool(np.ptp(matrix[0])) and _has_no_gaps(matrix) and not _may_be_hamilton(matrix)


def _blocks(matrix: Array) -> Array:
    """`[outputs, inputs]` as conjugated blocks `[outputs, fan_in, 4]`, as `real_blocks` gives them."""
    outputs, inputs = matrix.shape
    blocks = np.zeros((outputs, math.ceil(inputs / 4), 4), np.float32)
    flat = blocks.reshape(outputs, -1)
    signs = icosians.conjugate(np.ones(blocks.shape[1:], np.float32)).ravel()
    step = inputs if matrix.strides[1] == matrix.itemsize else _TILE
    for start in range(0, inputs, step):
        strip = slice(start, min(start + step, inputs))
        np.multiply(matrix[:, strip], signs[strip], out=flat[:, strip])
    return blocks


def _input_blocks(source: Node, reads: Reads) -> Node:
    """The source's elements as `[rows, blocks, 4]`, with zeros to fill the last block."""
    shape = (len(reads.row_starts), -1, 4)
    if padding := -len(reads.columns) % 4:
        return read_positions(source, np.pad(reads.reads, ((0, 0), (0, padding)), constant_values=-1).reshape(shape))
    return read_grid(source, reads.row_starts, reads.columns, (shape[0], len(reads.columns) // 4, 4))


def dense_map(node: Node, linear: Linear, exact_terms: int) -> Rewrite | None:
    """None leaves the stage to the general method."""
    is_one_matrix = node.op == "matmul" and node.shape[0] == 1 and not linear.index
    if not is_one_matrix or linear.span <= exact_terms or may_be_masked(linear.source):
        return None
    on_left = node.inputs[0].data is not None
    operand, weights = node.inputs[::-1] if on_left else node.inputs
    positions = _positions(operand, linear.source, on_left)
    if positions is None:
        return None
    row_starts, row = np.unique(positions[0], return_inverse=True)
    columns, order = np.unique(positions[1], return_index=True)
    reads, inputs = Reads(linear, row_starts, columns, has_rows=True), len(positions[1])
    if len(columns) < inputs:  # weights that meet the same element must be added
        return None
    stored: Array = finite_values(weights)[0] if on_left else finite_values(weights)[0].T

    def matrix() -> Array:
        """The weights as `[outputs, inputs]`, with the inputs in the source's order."""
        return stored if (np.diff(order) > 0).all() else stored[:, order]

    channels = reads.channels(np.array([0, inputs]), np.arange(inputs))
    if channels.part <= 1 or not _is_plain(matrix()):
        return None
    outputs, fan_in = len(stored), math.ceil(inputs / 4)
    blocks = remade_constant(lambda: _blocks(matrix()), Type(F32, (outputs, fan_in, 4)), linear.name)
    route = constant(np.arange(fan_in)[None], f"{linear.name}.route")
    starts, offsets = (np.arange(outputs), row * outputs) if on_left else (row * outputs, np.arange(outputs))

    def apply(source: Node) -> Node:
        x = _input_blocks(source, reads)
        y = make_map(x, blocks, route, components=1, channels=channels, terms=inputs, masked=False)
        return read_grid(y, starts, offsets, node.shape)

    return Rewrite([linear.source], apply)
