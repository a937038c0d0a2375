"""A linear value as one matrix, applied to every row of its source, and how much of that source an output reads."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from icosa.ir import build
from icosa.ir.graph import CONST, Node, constant
from icosa.ir.types import Array, Share
from icosa.passes.forms import classes, shifted_rows
from icosa.passes.linear import Linear

_LOOK_BACK = 16  # ops searched for the padding or copy that a source comes from


def _passes_on(node: Node) -> Node | None:
    """The one operand whose elements this node moves, or changes one by one."""
    variables = [x for x in node.inputs if x.op != CONST]
    alike = node.elementwise and len(variables) == 1 and variables[0].shape == node.shape
    return node.inputs[0] if node.rearranges else variables[0] if alike else None


def _origins(node: Node, starts: dict[Node, int], depth: int = _LOOK_BACK) -> Array:
    """A number for each element: the same for copies of one value, and -1 for padding."""
    if node.op == CONST:
        return np.full(node.shape, -1)
    if depth and node.op == "concat":
        return np.concatenate([_origins(x, starts, depth // 2) for x in node.inputs], node.attributes["axis"])
    if depth and (operand := _passes_on(node)):
        numbers = _origins(operand, starts, depth - 1)
        return node.rearrange(numbers) if node.rearranges else numbers
    return starts.setdefault(node, len(starts) << 32) + build.positions(node)


def _may_be_diluted(node: Node | None) -> bool:
    for _ in range(_LOOK_BACK):
        if node and (node.op == "concat" or (node.rearranges and node.size > node.inputs[0].size)):
            return True
        node = node and _passes_on(node)
    return False


@dataclass(frozen=True)
class Stage:
    linear: Linear
    reads: Array  # [rows, inputs]: flat positions in the source
    row: Array  # for each element of the result, its row
    output: Array  # and its output
    bias: Array | None
    gridded: bool  # if not, the rows could not be told apart, and all are treated as one

    @staticmethod
    def of(linear: Linear) -> tuple[Stage, Any]:
        """The stage, and its matrix `[outputs, inputs]`."""
        form = linear.form()
        pattern, base = form.pattern.ravel(), form.base.ravel()
        first, output = classes(pattern[:, None])
        start = np.full(len(first), base.max())
        np.minimum.at(start, output, base)
        rows, row = np.unique(base - start[output], return_inverse=True)
        cells = len(rows) * len(first)
        gridded = (
            not linear.index
            and cells <= base.size
            and bool(np.bincount(row * len(first) + output, minlength=cells).all())
        )
        if not gridded:
            first, output = classes(np.stack([pattern, base], 1))
            start, rows, row = base[first], np.zeros(1, np.int64), np.zeros_like(output)
        matrix = shifted_rows(form.matrix, pattern[first], start)
        if not matrix.data.all():
            matrix = matrix.copy()
            matrix.eliminate_zeros()
        used = np.zeros(matrix.indices.max(initial=0) + 1, bool)
        used[matrix.indices if matrix.nnz else 0] = True
        columns = matrix.indices if used.all() else (used.cumsum(dtype=matrix.indices.dtype) - 1)[matrix.indices]
        matrix = sparse.csr_array((matrix.data, columns, matrix.indptr), shape=(len(first), int(used.sum())))
        reads, shape = rows[:, None] + np.flatnonzero(used), form.base.shape
        return Stage(linear, reads, row.reshape(shape), output.reshape(shape), form.bias, gridded), matrix

    def channels(self, starts: Array, columns: Array) -> Share:
        """The most channels that a row of the matrix reads, given as CSR.

        Axes along which rows differ (batch, time, space) are ignored, and so are padding and copies.
        """
        source, lengths = self.linear.source, np.diff(starts)
        fullest = lengths.argmax()
        sample = slice(None) if self.gridded else columns[starts[fullest] : starts[fullest + 1]]
        for shape in filter(None, (source.shape, self.linear.unflattened)):
            across_rows, in_row = (np.unravel_index(part, shape) for part in (self.reads[:, 0], self.reads[0]))
            varying = [np.ptp(along[sample]) for along in in_row]
            if axes := [axis for axis in range(len(shape)) if varying[axis] and not np.ptp(across_rows[axis])]:
                break
        else:
            return Share(1, 1)
        sizes = [shape[axis] for axis in axes]
        channel, whole = np.ravel_multi_index([in_row[axis] for axis in axes], sizes), math.prod(sizes)
        if _may_be_diluted(source):
            origins = _origins(source, {}).reshape(shape).max(tuple(set(range(len(shape))) - set(axes))).ravel()
            channel, whole = origins[channel], max(1, len(np.unique(origins[origins >= 0])))
        distinct, channel = np.unique(channel, return_inverse=True)
        if lengths.max() == len(channel):  # a row that reads every column
            return Share(int((distinct >= 0).sum()), whole)
        reads = sparse.csr_array((distinct[channel[columns]] >= 0, channel[columns], starts.copy()))
        reads.sum_duplicates()
        reads.eliminate_zeros()
        return Share(int(np.diff(reads.indptr).max()), whole)

    def result(self, y: Node, outputs: Array) -> Node:
        """Puts the map's rows, whose columns are the matrix rows `outputs`, in the shape that the source had."""
        y = build.select_elements(y, self.row * outputs.size + outputs.ravel().argsort()[self.output])
        if self.bias is None:
            return y
        repeated = (slice(1) if not np.ptp(self.bias, axis).any() else slice(None) for axis in range(self.bias.ndim))
        return y + constant(self.bias[tuple(repeated)], f"{self.linear.name}.bias")
