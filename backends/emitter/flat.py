"""The served program without shapes: flat vectors, in which every layout op has become an index of its reader."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from icosa.backends.emitter.exact_set import CayleyKernel
from icosa.backends.emitter.maps import MapKernel
from icosa.backends.emitter.order import order_matters
from icosa.ir.build import joined_positions
from icosa.ir.graph import CONST, INPUT, Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import Array, Shape

COPY, ZERO, READ, REDUCE, CONCAT, TOP_K, MAP = "copy", "zero", "read", "reduce", "concat", "top_k", "map"
_UNROLLED = 9  # a reduction of up to this many values, in several rows, is done across the rows


@dataclass(eq=False)
class Vector:
    op: str
    size: int
    operands: list[View] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    in_memory: bool = False  # it cannot be left in a register, or fused away

    @property
    def elementwise(self) -> bool:
        return self.op not in (CONST, INPUT, REDUCE, CONCAT, TOP_K, MAP)

    @property
    def in_register(self) -> bool:
        return self.size == 1 and not self.in_memory


@dataclass(frozen=True, eq=False)
class View:
    """Elements of a vector: those at `index`, or with None all of them in order."""

    vector: Vector
    index: Array | None = None

    @property
    def size(self) -> int:
        return self.vector.size if self.index is None else self.index.size

    def moved(self, shape: Shape, move: Callable[[Array], Array]) -> View:
        index = move((np.arange(self.size) if self.index is None else self.index).reshape(shape)).ravel()
        return View(self.vector, None if np.array_equal(index, np.arange(self.vector.size)) else index)


class Flattened:
    def __init__(self, program: Program, kernel: Callable[[Node], MapKernel]) -> None:
        self.program, self.kernel = program, kernel
        self.vectors: list[Vector] = []
        self.views: dict[Node, View] = {}
        for node in program.nodes:
            self.views[node] = self._view(node)

    def add(self, op: str, size: int, *operands: View, in_memory: bool = False, **details: Any) -> View:
        for operand in operands:
            operand.vector.in_memory |= operand.index is not None and operand.vector.size > 1
        in_memory |= op in (INPUT, CONCAT, TOP_K, MAP)
        self.vectors.append(Vector(op, size, list(operands), details, in_memory))
        return View(self.vectors[-1])

    def whole(self, node: Node) -> View:
        """The node's elements, in order, in aligned memory."""
        view = self.views[node]
        if view.index is not None or view.vector.size == 1 or view.vector.op == INPUT:
            return self.add(COPY, view.size, view, in_memory=True)
        view.vector.in_memory = True
        return view

    def _spread(self, node: Node, shape: Shape, own_shape: Shape | None = None) -> View:
        view = self.views[node]
        if view.size == math.prod(shape):
            return view
        if view.vector.size == 1:
            return View(view.vector, np.broadcast_to(np.int64(0), math.prod(shape)))
        return view.moved(own_shape or node.shape, lambda index: np.broadcast_to(index, shape))

    def _view(self, node: Node) -> View:
        if not node.inputs:
            return self.add(node.op, node.size, node=node)
        first = node.inputs[0]
        if node.rearranges:
            return self.views[first] if node.op == "reshape" else self.views[first].moved(first.shape, node.rearrange)
        if node.elementwise:
            details = {"signed": node.inputs[1].bounds[0] < 0} if node.op == "product" else {}
            spread = (self._spread(x, node.shape) for x in node.inputs)
            return self.add(node.op, node.size, *spread, **node.attributes, **details)
        if node.op == "concat":
            _, order = joined_positions(node)
            return self.add(CONCAT, node.size, *map(self.views.__getitem__, node.inputs)).moved((-1,), lambda _: order)
        if node.op == "top_k":
            k, ordered = node.attributes["k"], order_matters(self.program, node)
            return self.add(TOP_K, node.size, self.whole(first), k=k, bounds=first.bounds, ordered=ordered)
        if node.op in MAPS:
            kernel = CayleyKernel(node) if node.op == "cayley_map" else self.kernel(node)
            operands = [first] if kernel.static else [first, node.inputs[2]]
            result = self.add(MAP, first.shape[0] * kernel.row_size, *map(self.whole, operands), kernel=kernel)
            return result.moved((-1, kernel.row_size), lambda index: index[:, kernel.places])
        return self._read(node) if node.op in ("take", "take_along") else self._reduction(node)

    def _read(self, node: Node) -> View:
        """Element i is `table[offsets[i] + index[i] * stride]`."""
        (table, index), axis = node.inputs, node.attributes["axis"]
        stride = math.prod(table.shape[axis + 1 :])
        starts = np.arange(math.prod(table.shape[:axis]))[:, None, None] * stride * table.shape[axis]
        offsets = np.broadcast_to(starts + np.arange(stride), (len(starts), node.size // len(starts) // stride, stride))
        chosen = self._spread(index, offsets.shape, (1, -1, 1)) if node.op == "take" else self.views[index]
        rows = View(self.whole(table).vector, offsets.ravel())
        return self.add(READ, node.size, rows, chosen, stride=stride)

    def _reduction(self, node: Node) -> View:
        x, axes = node.inputs[0], node.attributes["axes"]
        count, op = x.size // node.size, "add" if node.op == "reduce_sum" else "max"
        rows = self.views[x].moved(x.shape, lambda index: np.moveaxis(index, axes, range(-len(axes), 0)))
        if count > _UNROLLED or node.size == 1:
            return self.add(REDUCE, node.size, rows, combine=op)
        columns = [rows.moved((-1, count), partial(np.take, indices=column, axis=1)) for column in range(count)]
        return reduce(lambda a, b: self.add(op, node.size, a, b), columns)
