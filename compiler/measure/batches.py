"""Decides from a model's graph whether its rows can be served one at a time.

The model is read for a batch of several rows. Every element is then given a set of bits, one for each row that it
depends on, and one for the size of the batch. An output's row may have only its own bit.
"""

from collections.abc import Mapping
from functools import reduce

import numpy as np

from icosa.frontend.source import Source
from icosa.frontend.tensors import declared_shape, graph_inputs
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program, ancestors, evaluate
from icosa.ir.types import F32, Array, Shape
from icosa.measure.evaluation import walk

FEW_ROWS, _MANY_ROWS = 3, 31
_SMALL_NODES, _SMALL_VALUES = 300, 1 << 16  # a model within these is also read for many rows
_COMPARED_VALUES = 1024  # larger constants are weights, which the size of the batch does not change


def _small_floats(program: Program) -> list[Node]:
    return [x for x in program.nodes if x.data is not None and x.dtype == F32 and x.size <= _COMPARED_VALUES]


def _joined(bits: Array, *axes: int) -> Array:
    return np.asarray(np.bitwise_or.reduce(bits, axes, keepdims=True))


def _plausible_indices(index: Node) -> Array:
    """An index's values when every run-time number in it is 0, and when every one is 1.

    Rows that are flattened into one table are read at a constant offset for the row, plus such numbers.
    """
    nodes = ancestors([index])
    unknown = {
        x for x in nodes if x.data is None and (not x.inputs or x.op == "opaque" or x.inputs[-1].dtype == F32)
    } | {x for x in nodes if x.op in ("take", "take_along") and x.inputs[1].data is None}
    nodes = ancestors([index], stop=unknown)
    given = {x: np.stack([np.zeros(x.shape, np.int64), np.ones(x.shape, np.int64)]) for x in nodes if x in unknown}
    return evaluate(nodes, given)[index]


class _Dependence:
    """Gives the bits of each node in turn. Arrays have the leading axis of samples that `Node.evaluate` takes."""

    def __init__(self, rows: int, batched: set[str], single: Program) -> None:
        self.rows, self.batched = rows, batched
        self.dtype = np.min_scalar_type(1 << rows)
        self.row_bits = (1 << np.arange(rows)).astype(self.dtype)
        self.known_floats = np.concatenate([np.zeros(0), *(x.array.ravel() for x in _small_floats(single))])

    def __call__(self, node: Node, operands: list[Array]) -> Array:
        return np.broadcast_to(self._bits(node, operands), (1, *node.shape))

    def _leaf(self, node: Node) -> Array:
        if node.data is None and node.name in self.batched:
            return self.row_bits.reshape(-1, *(1,) * (len(node.shape) - 1))
        if node.data is not None and node.dtype == F32 and node.size <= _COMPARED_VALUES:
            is_new = ~np.isin(node.array, self.known_floats) & ~np.isnan(node.array)
            return np.asarray(is_new.astype(self.dtype) << self.rows)
        return np.zeros((), self.dtype)

    def _read(self, node: Node, table: Array, index: Array) -> Array:
        """A read at a run-time index depends on that index, and on the rows of the table that it can reach."""
        axis, size = node.attributes["axis"], node.inputs[0].shape[node.attributes["axis"]]
        if node.op == "take":
            index = index.reshape(1, *(1,) * axis, *index.shape[1:], *(1,) * (table.ndim - axis - 2))
        bits = index & (1 << self.rows) - 1  # an offset into the table may well depend on the batch's size
        if node.inputs[0].data is None:
            for places in _plausible_indices(node.inputs[1]):
                bits = bits | node.evaluate([table, places.clip(-size, size - 1)[None]])
        return np.asarray(bits)

    def _bits(self, node: Node, operands: list[Array]) -> Array:
        if not node.inputs:
            return self._leaf(node)
        if node.elementwise:
            return np.asarray(reduce(np.bitwise_or, (x[0] for x in operands)))
        if node.rearranges:
            return node.rearrange(operands[0][0])
        match node.op:
            case "concat":
                return node.evaluate(operands)
            case "take" | "take_along":
                return self._read(node, *operands)
            case "reduce_sum" | "reduce_max":
                return _joined(operands[0][0], *node.attributes["axes"])
            case "top_k":
                return _joined(operands[0], -1)
            case "matmul":
                return np.asarray(_joined(operands[0], -1) | _joined(operands[1], -2))
        return np.asarray(reduce(np.bitwise_or, (np.bitwise_or.reduce(x, None) for x in operands)))


def refusal(name: str, fault: str) -> IcosaError:
    return IcosaError(
        f"output {name} {fault}, and each row is served alone: export the model with its first axis fixed in size"
    )


def _check(single: Program, batch: Program, rows: int, batched: set[str]) -> None:
    dependence = _Dependence(rows, batched, single)
    # A state that has no batch axis makes the rows consecutive steps.
    shared_states = {f"next_{x.name}" for x in single.states if x.name not in batched}
    for name, bits in walk(batch, dependence).items():
        size = single.outputs[name].size
        if name in shared_states or (bits.size == size and not bits.any()):
            continue
        foreign = bits.reshape(rows, size) & ~dependence.row_bits[:, None] if bits.size == rows * size else None
        if foreign is None or (foreign & (1 << rows) - 1).any():
            raise refusal(name, "mixes the rows of a batch, or does not keep them on its first axis")
        if foreign.any():
            raise refusal(name, "depends on the size of the batch")


def checked_batch(source: Source, single: Program, shapes: Mapping[str, Shape] | None) -> Program | None:
    """The model read for `FEW_ROWS` rows, or None if it takes no such batch. It refuses one whose rows interact.

    `single` is the model as it was imported, for one row.
    """
    inputs = [] if isinstance(source.model, Program) else graph_inputs(source.model.graph)
    batched = {value.name for value in inputs if declared_shape(value)[:1] == [None]}
    values = sum(node.size for node in single.nodes if node.data is None)
    is_small = len(single.nodes) <= _SMALL_NODES and values <= _SMALL_VALUES
    batches = {}
    for rows in (FEW_ROWS, _MANY_ROWS)[: 1 + is_small] if batched else ():
        try:
            batches[rows] = source.read(shapes, rows).program
        except IcosaError:
            continue  # its shapes do not fit this many rows
        _check(single, batches[rows], rows, batched)
    return batches.get(FEW_ROWS)
