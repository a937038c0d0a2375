"""The served program without shapes: flat vectors, in which every layout op has become a view in its reader."""

import math
from collections.abc import Callable
from functools import reduce

from icosa.backends.kernels.maps import MapKernel
from icosa.backends.schedule.live import live_counts, start_shows
from icosa.backends.schedule.order import order_matters
from icosa.backends.schedule.vectors import (
    After,
    CacheProduct,
    Carry,
    Constant,
    Contraction,
    Field,
    Joined,
    Live,
    LoopEnd,
    Map,
    Pointwise,
    Reduction,
    TableRead,
    TopK,
    Turn,
    Updated,
    Vector,
)
from icosa.backends.schedule.views import View
from icosa.ir.build import joined_positions, positions
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.strided import Strided
from icosa.ir.types import Shape

_UNROLLED = 9  # a reduction of up to this many values, in several rows, is done across the rows


class Flattened:
    """`vectors` come in an order in which they can be computed, with each loop's own side by side."""

    def __init__(self, program: Program, kernel: Callable[[Node], MapKernel]) -> None:
        self.program, self.kernel = program, kernel
        self.vectors: list[Vector] = []
        self.views: dict[Node, View] = {}
        self._counts = live_counts(program)
        inside = {node for loop in program.loops.values() for node in loop.members}
        for node in program.nodes:
            if node in program.loops:
                self._loop(node)
            elif node not in inside:
                self.views[node] = self._view(node)

    def add(self, vector: Vector) -> View:
        for operand in vector.operands:
            shares_loop = operand.is_whole and operand.vector.live == vector.live
            operand.vector.in_memory |= not shares_loop and operand.vector.size > 1
        self.vectors.append(vector)
        return View.whole(vector)

    def copied(self, view: View) -> View:
        return self.add(Pointwise(view.size, [view], op="copy", in_memory=True))

    def whole(self, node: Node) -> View:
        """The node's elements, in order, in memory."""
        view = self.views[node]
        if not view.is_whole or view.vector.size == 1:
            return self.copied(view)
        view.vector.in_memory = True
        return view

    def aligned(self, node: Node) -> View:
        """The same, starting on a cache line, as a field of a record may not."""
        view = self.whole(node)
        return self.copied(view) if isinstance(view.vector, Field | Updated) else view

    def _spread(self, node: Node, shape: Shape, own_shape: Shape | None = None) -> View:
        view = self.views[node]
        if view.size == math.prod(shape):
            return view
        return view.select(Strided.whole(own_shape or node.shape).broadcast(shape))

    def _live(self, node: Node) -> Live | None:
        rows = node.inputs[0] if node.op in ("reduce_sum", "reduce_max", "value_sum") else node
        return Live(self.views[self._counts[node]], rows.shape[-1]) if node in self._counts else None

    def _view(self, node: Node) -> View:
        if node.op == CONST:
            return self.add(Constant(node.size, node=node))
        if not node.inputs:
            is_state = node in self.program.states
            return self.add(Field(node.size, record="states" if is_state else "inputs", name=node.name))
        first = node.inputs[0]
        if node.rearranges:
            return self.views[first].select(node.strided or node.rearrange(positions(first)))
        if node.elementwise:
            signed = {"signed": node.inputs[1].bounds[0] < 0} if node.op == "product" else {}
            operands = [self._spread(x, node.shape) for x in node.inputs]
            attributes = {**node.attributes, **signed}
            return self.add(Pointwise(node.size, operands, op=node.op, attributes=attributes, live=self._live(node)))
        match node.op:
            case "concat":
                return self._concat(node)
            case "top_k":
                k, ordered = node.attributes["k"], order_matters(self.program, node)
                return self.add(TopK(node.size, [self.aligned(first)], k=k, bounds=first.bounds, ordered=ordered))
            case "take" | "take_along":
                return self._read(node)
            case "update":
                return self._update(node)
            case "contract" | "contract_max":
                return self.add(Contraction(node.size, list(map(self.whole, node.inputs)), node=node))
            case "key_scores" | "value_sum":
                operands = list(map(self.whole, node.inputs))
                return self.add(CacheProduct(node.size, operands, node=node, live=self._live(node)))
            case "after":
                return self.add(After(node.size, [self.views[first]], waits_for=[self.views[node.inputs[1]].vector]))
        return self._map(node) if node.op in MAPS else self._reduction(node)

    def _concat(self, node: Node) -> View:
        joined = self.add(Joined(node.size, [self.views[x] for x in node.inputs]))
        is_end_to_end = math.prod(node.shape[: node.attributes["axis"]]) == 1
        return joined if is_end_to_end else joined.select(joined_positions(node)[1])

    def _map(self, node: Node) -> View:
        x, _, route = node.inputs
        kernel = self.kernel(node)
        operands = [self.aligned(x)] if kernel.static else [self.aligned(x), self.aligned(route)]
        result = self.add(Map(kernel.rows * kernel.row_size, operands, kernel=kernel))
        if row := Strided.of_indices(kernel.places):
            return result.select(Strided((kernel.rows, *row.shape), (kernel.row_size, *row.strides), row.offset))
        return result.select(Strided((kernel.rows, 1), (kernel.row_size, 0)).indices() + kernel.places)

    def _read(self, node: Node) -> View:
        (table, index), axis = node.inputs, node.attributes["axis"]
        blocks, stride = math.prod(table.shape[:axis]), math.prod(table.shape[axis + 1 :])
        shape = blocks, node.size // blocks // stride, stride
        chosen = self._spread(index, shape, (1, index.size, 1)) if node.op == "take" else self.views[index]
        first_rows = Strided(shape, (stride * table.shape[axis], 0, 1)).merged()
        operands = [View(self.whole(table).vector, first_rows), chosen]
        return self.add(TableRead(node.size, operands, stride=stride, live=self._live(node)))

    def _update(self, node: Node) -> View:
        axis, operands = node.attributes["axis"], [self.views[x] for x in node.inputs]
        blocks, stride = math.prod(node.shape[:axis]), math.prod(node.shape[axis + 1 :])
        return self.add(Updated(node.size, operands, blocks=blocks, stride=stride))

    def _reduction(self, node: Node) -> View:
        x, axes = node.inputs[0], node.attributes["axes"]
        count, is_sum = x.size // node.size, node.op == "reduce_sum"
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        rows = self.views[x].select(Strided.whole(x.shape).transposed([*kept, *axes]))
        if count > _UNROLLED or node.size == 1:
            return self.add(Reduction(node.size, [rows], op="add" if is_sum else "max", live=self._live(node)))
        columns = [rows.select(Strided((node.size,), (count,), column)) for column in range(count)]
        return reduce(lambda a, b: self.add(Pointwise(node.size, [a, b], op="add" if is_sum else "max")), columns)

    def _loop(self, end: Node) -> None:
        loop = self.program.loops[end]
        starts = {x: [self._spread(x.inputs[0], x.shape)] for x in loop.carried if start_shows(self.program, loop, x)}
        carries = [Carry(x.size, starts.get(x, [])) for x in loop.carried]
        self.views.update(zip(loop.carried, map(self.add, carries), strict=True))
        outside = set(self.vectors)
        turn = Turn(1, [self.views[loop.count]])
        self.views[loop.turn] = self.add(turn)
        for node in loop.body:
            self.views[node] = self._view(node)
        following = [self.views[x] for x in loop.carried.values()]
        self.views[end] = self.add(LoopEnd(1, following, turn=turn, carries=carries, waits_for=[turn, *carries]))
        for vector in self.vectors[len(outside) :]:
            # What is made before the loop is not fused into it, where it would be made again on each turn.
            for needed in outside.intersection(vector.needs):
                needed.in_memory |= needed.size > 1
