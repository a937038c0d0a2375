"""Decides from a graph whether the rows of a batch affect each other.

Every element is given a set of bits: one for each row that it depends on, and one for the size of the batch. An
output's row may have only its own bit.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial, reduce

import numpy as np

from icosa.ir.graph import Node, Program, ancestors, evaluate, next_name
from icosa.ir.loop_building import with_first_turns
from icosa.ir.types import F32, Array, Shape
from icosa.measure.evaluation import walk

FEW_ROWS = 3  # enough to show whether rows mix
_TURNS = 3  # of a loop: enough to show what each turn mixes, and what it passes on
_COMPARED_VALUES = 1024  # larger constants are weights, which the size of the batch does not change
_FOLDING_ERROR = 1e-5  # a constant that is folded for more rows may be summed in another order


def _is_small_constant(node: Node) -> bool:
    return node.data is not None and node.size <= _COMPARED_VALUES


def _finite_values(node: Node) -> Array:
    return np.nan_to_num(node.array.astype(np.float64), nan=0, posinf=0, neginf=0)


def _known_values(program: Program, dtype: str) -> Array:
    """Zero, and every value in the small constants of one type, in order."""
    values = (_finite_values(x).ravel() for x in program.nodes if _is_small_constant(x) and x.dtype == dtype)
    return np.unique(np.concatenate([np.zeros(1), *values]))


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


class _Bits:
    """Gives the bits of each node in turn. Arrays have the leading axis of samples that `Node.evaluate` takes."""

    def __init__(self, rows: int, batched: Mapping[str, int], single: Program) -> None:
        self.rows, self.batched = rows, batched
        self.dtype = np.min_scalar_type(1 << rows)
        self.row_bits = np.array([1 << row for row in range(rows)], self.dtype)
        self.known_values = cache(partial(_known_values, single))

    def __call__(self, node: Node, operands: list[Array]) -> Array:
        return np.broadcast_to(self._bits(node, operands), (1, *node.shape))

    def _is_new(self, constant: Node) -> Array:
        """Flags the values that no constant has when there is one row."""
        values, known = _finite_values(constant), self.known_values(constant.dtype)
        margin = _FOLDING_ERROR * np.abs(values).max(initial=0)
        first = np.searchsorted(known, values - margin, "left")
        return np.asarray(first == np.searchsorted(known, values + margin, "right"))

    def _leaf(self, node: Node) -> Array:
        if node.data is None and node.name in self.batched:
            return self.row_bits.reshape(-1, *(1,) * (len(node.shape) - 1 - self.batched[node.name]))
        if _is_small_constant(node):
            return np.asarray(self._is_new(node).astype(self.dtype) << self.rows)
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

    def _write(self, node: Node, table: Array, rows: Array, start: Array) -> Array:
        """The rows that a write can reach depend on what it writes, and on where."""
        last = node.shape[node.attributes["axis"]] - node.inputs[1].shape[node.attributes["axis"]]
        written, bits = rows | start & (1 << self.rows) - 1, table
        for place in _plausible_indices(node.inputs[2]):
            bits = bits | node.evaluate([table, written, place.clip(0, last)[None]])
        return bits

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
            case "update":
                return self._write(node, *operands)
            case "reduce_sum" | "reduce_max":
                return _joined(operands[0][0], *node.attributes["axes"])
            case "top_k":
                return _joined(operands[0], -1)
            case "matmul":
                return np.asarray(_joined(operands[0], -1) | _joined(operands[1], -2))
        return np.asarray(reduce(np.bitwise_or, (np.bitwise_or.reduce(x, None) for x in operands)))


def place_fault(output: str) -> str:
    return f"output {output} depends on a row's place in the batch, or on the batch's size"


@dataclass
class Dependence:
    """How the rows of a batch reach a model's outputs. `single` and `batch` are that model for one row and for all."""

    single: Program
    batch: Program
    rows: int
    axes: dict[str, int] = field(default_factory=dict)  # the axis on which each output has the rows, if it has them
    is_time: bool = False  # whether rows depend on earlier ones, which a state that they share may explain
    fault: str | None = None  # why the rows cannot be served one at a time
    output: str = ""  # the output with that fault


def _grown_axis(single: Shape, batch: Shape) -> int:
    """The axis that grows with the batch. If the rank changes too, as after a Squeeze, it is taken to be the first."""
    pairs = zip(single, batch, strict=True) if len(single) == len(batch) else ()
    return next((axis for axis, (one, many) in enumerate(pairs) if one != many), 0)


def _foreign(bits: Array, axis: int, rows: int) -> Array:
    """For each row on that axis, the bits of its elements other than its own."""
    joined = np.bitwise_or.reduce(np.moveaxis(bits, axis, 0).reshape(rows, -1), 1).astype(np.int64)
    return np.asarray(joined & ~(1 << np.arange(rows)))


def follow_rows(single: Program, batch: Program, rows: int, batched: Mapping[str, int]) -> Dependence:
    """`batch` is `single` read for `rows` (under 63) on one axis of each input in `batched`."""
    found = Dependence(single, batch, rows)
    # A state that has no batch axis makes the rows consecutive steps.
    shared_states = {next_name(x.name) for x in single.states if x.name not in batched}
    bits_of = _Bits(rows, batched, with_first_turns(single, _TURNS))
    for name, (bits,) in walk(with_first_turns(batch, _TURNS), bits_of).items():
        one = single.outputs[name]
        if name in shared_states or (bits.size == one.size and not bits.any()):
            continue
        axis = _grown_axis(one.shape, bits.shape)
        mixing = f"output {name} mixes the rows of a batch"
        if bits.size != rows * one.size:
            return Dependence(single, batch, rows, fault=mixing, output=name)
        foreign = _foreign(bits, axis, rows)
        others = foreign & ((1 << rows) - 1)
        later = others >> np.arange(rows)
        if later.any() or (others.any() and not shared_states):
            return Dependence(single, batch, rows, fault=mixing, output=name)
        if (foreign >> rows).any():
            return Dependence(single, batch, rows, fault=place_fault(name), output=name)
        found.axes[name] = axis
        found.is_time |= bool(others.any())
    return found


def culprit(found: Dependence, batched: Mapping[str, int]) -> Node:
    """The node at which the fault starts: no axis of it keeps the rows apart, as one of each operand's does."""
    program, rows = with_first_turns(found.batch, _TURNS), found.rows
    bits_of, mixed = _Bits(rows, batched, with_first_turns(found.single, _TURNS)), set()

    def noted(node: Node, operands: list[Array]) -> Array:
        bits = bits_of(node, operands)
        if node.data is None and bits.any():
            axes = (axis for axis, size in enumerate(node.shape) if size % rows == 0)
            if all(_foreign(bits[0], axis, rows).any() for axis in axes):
                mixed.add(node)
        return bits

    walk(program, noted)
    node = program.outputs[found.output]
    while earlier := next((x for x in node.inputs if x in mixed), None):
        node = earlier
    return node


def row_fault(single: Program, batch: Program, rows: int, batched: Iterable[str]) -> bool:
    """Whether the rows on the first axis of the `batched` inputs affect each other, or move to another axis."""
    found = follow_rows(single, batch, rows, dict.fromkeys(batched, 0))
    return bool(found.fault or found.is_time or any(found.axes.values()))
