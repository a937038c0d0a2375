"""A thin layer over ONNX's integer ops, so that an export reads as the arithmetic that it emits.

ONNX shifts only unsigned types. So an integer is held as int32, as uint32 if it cannot be negative, or as uint64 in
two's complement, and stays in the type of its last op until another needs a cast.
"""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from icosa.ir.artifact.container import narrowest
from icosa.ir.errors import IcosaError

BOOL, INT32, INT64 = TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64
UINT32, UINT64 = TensorProto.UINT32, TensorProto.UINT64
FILE_LIMIT = (1 << 31) - 1  # the largest message that protobuf reads


def check_size(size: int) -> None:
    if size > FILE_LIMIT:
        raise IcosaError("this model is too large for ONNX: one file holds at most 2 GB")


@dataclass(frozen=True)
class Value:
    """A tensor of the graph. Operators emit nodes, and their results must fit 32 bits unless they are in 64."""

    builder: Builder
    name: str
    kind: int
    natural: bool = False  # it is known not to be negative
    number: int | None = None  # of a scalar constant

    def to(self, kind: int) -> Value:
        return self.builder.cast(self, kind)

    def signed(self) -> Value:
        return self.to(INT32)

    def assume(self, natural: bool) -> Value:
        return replace(self, natural=self.natural or natural)

    def op(self, op: str, *operands: Value | Sequence[int], **attributes: Any) -> Value:
        """An op that keeps this operand's type and sign. A list of numbers is a shape or axes."""
        others = (x if isinstance(x, Value) else self.builder.literal(np.array(x, np.int64)) for x in operands)
        return self.builder.emit(op, [self, *others], self.kind, **attributes).assume(self.natural)

    def reshape(self, *shape: int) -> Value:
        """A size of 0 keeps that axis."""
        return self.op("Reshape", shape)

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)

    def take(self, index: Value, axis: int = 0) -> Value:
        return self.op("Gather", index.signed(), axis=axis)

    def sum(self, axis: int) -> Value:
        return self.signed().op("ReduceSum", [axis], keepdims=0)

    def __add__(self, other: Value | int) -> Value:
        a, b = self.builder.alike(self, other)
        return self.builder.emit("Add", [a, b], a.kind).assume(a.natural and b.natural)

    def __sub__(self, other: Value | int) -> Value:
        return self.builder.emit("Sub", [self.signed(), self.builder.value(other).signed()], INT32)

    def __neg__(self) -> Value:
        return self.builder.emit("Neg", [self.signed()], INT32)

    def __and__(self, other: Value | int) -> Value:
        a, b = self.builder.alike(self, other)
        return self.builder.emit("BitwiseAnd", [a, b], a.kind).assume(a.natural or b.natural)

    def __lshift__(self, amount: Value | int) -> Value:
        return self + self if self.builder.value(amount).number == 1 else self.shift("LEFT", amount)

    def __rshift__(self, amount: Value | int) -> Value:
        """Of a negative value, the low 32 bits of the unsigned shift are those of the arithmetic one."""
        shifted = self.shift("RIGHT", amount)
        return shifted if self.natural else shifted.signed()

    def shift(self, direction: str, amount: Value | int) -> Value:
        x = self.to(UINT32 if self.natural and self.kind != UINT64 else UINT64)
        return x.op("BitShift", self.builder.value(amount).to(x.kind), direction=direction)


class Builder:
    """Equal constants and equal nodes are emitted once. No name that it makes is an input's or an output's."""

    def __init__(self, inputs: Sequence[str], outputs: Iterable[str]) -> None:
        reserved = (*inputs, *outputs)
        self.prefix = "_" * (1 + max((len(name) - len(name.lstrip("_")) for name in reserved), default=0))
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._known: dict[Hashable, Value] = {}
        self._uncast: dict[str, Value] = {}
        self._bytes = 0
        self._batch = self.emit("Shape", [Value(self, inputs[0], INT32)], INT64, end=1) if inputs else self.literal([1])

    def _new(self, key: Hashable, kind: int) -> Value:
        self._known[key] = Value(self, f"{self.prefix}{len(self._known):x}", kind)
        return self._known[key]

    def emit(self, op: str, operands: Sequence[Value], kind: int, **attributes: Any) -> Value:
        """A node's last result, which has the type `kind`."""
        names = tuple(x.name for x in operands)
        if (key := (op, names, *attributes.items())) not in self._known:
            name = self._new(key, kind).name
            results = [f"{name}.values", name] if op == "TopK" else [name]
            self.nodes.append(helper.make_node(op, names, results, **attributes))
        return self._known[key]

    def literal(self, array: Any) -> Value:
        """A constant in exactly the array's type."""
        array = np.asarray(array)
        if (key := (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())) not in self._known:
            self._bytes += array.nbytes
            check_size(self._bytes)
            name = self._new(key, helper.np_dtype_to_tensor_dtype(array.dtype)).name
            self.tensors.append(numpy_helper.from_array(array, name))
        return replace(self._known[key], natural=bool((array >= 0).all()), number=None if array.ndim else int(array))

    def constant(self, values: Any) -> Value:
        """An int32 constant, stored as narrowly as it can be."""
        array = np.asarray(values)
        stored = narrowest((int(array.min()), int(array.max()))) if array.ndim else np.int32
        return self.literal(array.astype(stored)).signed()

    def value(self, x: Value | int) -> Value:
        return x if isinstance(x, Value) else self.constant(x)

    def cast(self, x: Value, kind: int) -> Value:
        if x.kind == kind:
            return x
        if x.number is not None:
            return self.literal(np.array(x.number, np.int64).astype(helper.tensor_dtype_to_np_dtype(kind)))
        source = self._uncast.get(x.name, x)
        y = source if source.kind == kind else self.emit("Cast", [source], kind, to=kind)
        if y is not source and kind != BOOL and source.kind not in (INT64, UINT64):  # the cast lost nothing
            self._uncast[y.name] = source
        return y.assume(x.natural or x.kind == BOOL)

    def alike(self, *operands: Value | int) -> list[Value]:
        """The operands in one type: an unsigned one if that saves a cast and none can be negative, or else int32."""
        values = list(map(self.value, operands))
        kinds = {x.kind for x in values if x.number is None}
        unsigned = kinds in ({UINT32}, {UINT64}) and all(x.natural for x in values)
        kind = kinds.pop() if unsigned else INT32
        return [x.to(kind) for x in values]

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = self.alike(*parts)
        return self.emit("Concat", parts, parts[0].kind, axis=axis).assume(all(x.natural for x in parts))

    def spread(self, x: Value, shape: Sequence[int]) -> Value:
        """Broadcast against `[batch, *shape]`."""
        sizes = [self._batch, self.literal(np.array(shape, np.int64))] if shape else [self._batch]
        return x.op("Expand", self.emit("Concat", sizes, INT64, axis=0))

    def graph(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
        """With only what the outputs need."""
        needed, nodes = {value.name for value in outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        return helper.make_graph(nodes[::-1], "served", inputs, outputs, [x for x in self.tensors if x.name in needed])
