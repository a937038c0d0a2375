"""The served primitives as ONNX. Every value that depends on an input has a leading batch axis, and no constant has."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from icosa.backends.exporters import onnx_maps
from icosa.backends.exporters.onnx_builder import BOOL, INT32, INT64, UINT64, Builder, Value
from icosa.ir.graph import Node, Program, fold
from icosa.ir.ops import magnitude
from icosa.ir.types import Array

_EXACT_SUM_BITS = 52  # ONNX Runtime's ReduceSum rounds larger sums
_MAPS = {"icosian_map": onnx_maps.icosian_map, "cayley_map": onnx_maps.cayley_map}
_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "neg": Value.__neg__,
    "and": Value.__and__,
    "shl": Value.__lshift__,
    "shr": Value.__rshift__,
}
_SIGNED = {"abs": "Abs", "min": "Min", "max": "Max", "less": "Less", "equal": "Equal"}


def _along_new_axis(values: Sequence[int], node: Node) -> Array:
    """`values` on an axis that broadcasting puts before the batch axis of `node`."""
    return np.array(values, np.int64).reshape(-1, *(1,) * (len(node.shape) + 1))


def _headroom(node: Node, x: Value) -> Value:
    """Counts the powers of two above x, of those that its range leaves open."""
    least, most = node.bounds
    powers = _along_new_axis([1 << 29 - count for count in range(least, most)] or [0], node)
    count = x.builder.emit("Less", [x.signed(), x.builder.constant(powers)], BOOL).sum(0)
    return count + least if least else count


def _product(node: Node, a: Value, b: Value) -> Value:
    """Sums `a << k` over the set bits k of b, all at once and in 64 bits.

    `-(b & 2^k)` is zero, or has every bit from k up, so it masks `a << k`. The sign bit of b counts negatively.
    """
    builder, shift, (low, high) = a.builder, int(node.attributes["shift"]), node.inputs[1].bounds
    width = max(high.bit_length(), (~low).bit_length() if low < 0 else 1)
    run = _EXACT_SUM_BITS - magnitude(node.inputs[0].bounds).bit_length()

    def terms(bits: Sequence[int]) -> Value:
        places = _along_new_axis(bits, node)
        masks = builder.emit("BitwiseAnd", [b.to(INT64), builder.literal(1 << places)], INT64).op("Neg")
        shifted = a.to(UINT64).shift("LEFT", builder.literal(places.astype(np.uint64)))
        return shifted.to(INT64).op("BitwiseAnd", masks).op("ReduceSum", [0], keepdims=0)

    total = builder.value(1 << shift >> 1).to(INT64)
    for start in range(0, width, run):
        total = total.op("Add", terms(range(start, min(start + run, width))))
    if low < 0:
        total = total.op("Sub", terms([width]))
    return builder.emit("Cast", [total], UINT64, to=UINT64).assume(node.bounds[0] >= 0) >> shift


class Primitives:
    """Emits a program, given its inputs as `[batch, *shape]`."""

    def __init__(self, builder: Builder, program: Program, inputs: dict[Node, Value]) -> None:
        self.builder, self.values = builder, dict(inputs)
        self.constants: dict[Node, Node] = {}
        for node in program.nodes[len(inputs) :]:
            if all(x in self.constants for x in node.inputs):
                self.constants[node] = fold(node.on([self.constants[x] for x in node.inputs]))
            else:
                self.values[node] = self._emit(node).assume(node.bounds[0] >= 0)

    def _value(self, node: Node) -> Value:
        return self.values.get(node) or self.builder.constant(self.constants[node].array)

    def batched(self, node: Node) -> Value:
        """With a batch axis, even if it is constant."""
        return self.values.get(node) or self.builder.spread(self._value(node), node.shape)

    def _aligned(self, node: Node, rank: int) -> Value:
        """In a form that broadcasts against values of `rank` axes and a batch."""
        if node in self.constants:
            array = self.constants[node].array
            return self.builder.constant(array.item() if array.size == 1 else array)
        x = self.values[node]
        return x if len(node.shape) == rank else x.reshape(0, *(1,) * (rank - len(node.shape)), *node.shape)

    def _emit(self, node: Node) -> Value:
        if node.elementwise:
            return self._elementwise(node, [self._aligned(x, len(node.shape)) for x in node.inputs])
        first, attributes = node.inputs[0], node.attributes
        if node.op in _MAPS:
            return _MAPS[node.op](self.builder, node, self.batched(first), self._value(node.inputs[2]))
        match node.op:
            case "reshape":
                return self.values[first].reshape(0, *node.shape)
            case "transpose":
                return self.values[first].transpose(0, *(axis + 1 for axis in attributes["order"]))
            case "broadcast":
                return self._aligned(first, len(node.shape)).op("Expand", [1, *node.shape])
            case "slice":
                limits = [attributes["start"]], [attributes["stop"]], [attributes["axis"] + 1]
                return self.values[first].op("Slice", *limits)
            case "concat":
                return self.builder.concat(list(map(self.batched, node.inputs)), attributes["axis"] + 1)
            case "take":
                return self._take(node, *node.inputs)
            case "take_along":
                x, index = map(self.batched, node.inputs)
                return x.op("GatherElements", index.signed(), axis=attributes["axis"] + 1)
            case "reduce_sum" | "reduce_max":
                op, axes = node.op.title().replace("_", ""), [axis + 1 for axis in attributes["axes"]]
                return self.values[first].signed().op(op, axes) if axes else self.values[first]
            case "top_k":
                count = self.builder.literal([attributes["k"]])
                return self.builder.emit("TopK", [self.values[first].signed(), count], INT64).signed()
        raise NotImplementedError(f"{node.op} has no ONNX form")

    def _elementwise(self, node: Node, operands: list[Value]) -> Value:
        builder, inner = self.builder, node.inputs[0]
        if node.op in _OPERATORS:
            return _OPERATORS[node.op](*operands)
        if node.op == "headroom":
            return _headroom(node, *operands)
        if node.op == "product":
            return _product(node, *operands)
        if node.op == "select":
            return builder.emit("Where", [operands[0].to(BOOL), *(x.signed() for x in operands[1:])], INT32)
        if node.op == "min" and inner.op == "max" and operands[1].number is not None:
            x, low = (self._aligned(operand, len(node.shape)) for operand in inner.inputs)
            if low.number is not None and low.number <= operands[1].number:
                return builder.emit("Clip", [x.signed(), low, operands[1]], INT32)
        compares = node.op in ("less", "equal")
        return builder.emit(_SIGNED[node.op], [x.signed() for x in operands], BOOL if compares else INT32).signed()

    def _take(self, node: Node, table: Node, index: Node) -> Value:
        axis, x, places = node.attributes["axis"], self._value(table), self._value(index)
        if index in self.constants:
            return x.take(places, axis + 1)
        if table in self.constants:
            read = x.take(places, axis)
            return read.transpose(axis, *range(axis), *range(axis + 1, len(node.shape) + 1)) if axis else read
        outer, inner = math.prod(table.shape[:axis]), math.prod(table.shape[axis + 1 :])
        everywhere = places.signed().reshape(0, 1, -1, 1).op("Expand", [outer, 1, inner])
        return x.reshape(0, outer, -1, inner).op("GatherElements", everywhere, axis=2).reshape(0, *node.shape)
