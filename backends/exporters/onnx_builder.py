"""A thin layer over ONNX's ops, so that a writer reads as the arithmetic that it emits.

It owns names, constants and subgraphs, and knows nothing of the IR.

ONNX shifts only unsigned types. So an integer is held as int32, as uint32 if it cannot be negative, or as uint64 in
two's complement, and stays in the type of its last op until another needs a cast. A float is always float32.
"""

import hashlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from icosa.ir.artifact.container import narrowest
from icosa.ir.errors import IcosaError

OPSET = 18  # the first with BitwiseAnd
BOOL, FLOAT, INT32, INT64 = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
UINT32, UINT64 = TensorProto.UINT32, TensorProto.UINT64
FILE_LIMIT = (1 << 31) - 1  # the largest message that protobuf reads


def check_size(size: int) -> None:
    if size > FILE_LIMIT:
        raise IcosaError("this model is too large for ONNX: one file holds at most 2 GB")


@dataclass(frozen=True)
class Value:
    """A tensor of the graph. Operators emit nodes, and integer results must fit 32 bits unless they are held in 64."""

    builder: Builder
    name: str
    kind: int  # its ONNX element type
    non_negative: bool = False  # whether it is an integer that is known not to be negative
    number: int | None = None  # its value, if it is one constant integer

    def to(self, kind: int) -> Value:
        """The same integer in another type."""
        return self.builder.cast(self, kind)

    def convert(self, kind: int) -> Value:
        """A Cast that may change the value, so it is never merged with others and keeps nothing that was known."""
        return self.builder.emit("Cast", [self], kind, to=kind)

    def signed(self) -> Value:
        """An integer as int32, or a float as it is."""
        return self if self.kind == FLOAT else self.to(INT32)

    def assume(self, non_negative: bool) -> Value:
        return replace(self, non_negative=self.non_negative or non_negative)

    def op(self, op: str, *operands: Value | Sequence[int], **attributes: Any) -> Value:
        """An op that keeps this operand's type and sign. A list of numbers is a shape or axes."""
        others = (x if isinstance(x, Value) else self.builder.literal(np.array(x, np.int64)) for x in operands)
        return self.builder.emit(op, [self, *others], self.kind, **attributes).assume(self.non_negative)

    def reshape(self, *shape: int) -> Value:
        """A size of 0 keeps that axis."""
        return self.op("Reshape", shape)

    def transpose(self, *order: int) -> Value:
        return self.op("Transpose", perm=order)

    def take(self, index: Value, axis: int = 0) -> Value:
        return self.op("Gather", index.signed(), axis=axis)

    def sum(self, axis: int) -> Value:
        return self.signed().op("ReduceSum", [axis], keepdims=0)

    def clip(self, low: Value | int, high: Value | int) -> Value:
        return self.builder.apply("Clip", self, low, high)

    def __add__(self, other: Value | int) -> Value:
        a, b = self.builder.in_one_type(self, other)
        return self.builder.emit("Add", [a, b], a.kind).assume(a.non_negative and b.non_negative)

    def __sub__(self, other: Value | int) -> Value:
        return self.builder.apply("Sub", self, other)

    def __neg__(self) -> Value:
        return self.builder.apply("Neg", self)

    def __and__(self, other: Value | int) -> Value:
        a, b = self.builder.in_one_type(self, other)
        return self.builder.emit("BitwiseAnd", [a, b], a.kind).assume(a.non_negative or b.non_negative)

    def __lshift__(self, amount: Value | int) -> Value:
        return self + self if self.builder.value(amount).number == 1 else self.shift("LEFT", amount)

    def __rshift__(self, amount: Value | int) -> Value:
        """For a negative value, the low 32 bits of the unsigned shift are those of the arithmetic one."""
        shifted = self.shift("RIGHT", amount)
        return shifted if self.non_negative else shifted.signed()

    def shift(self, direction: str, amount: Value | int) -> Value:
        x = self.to(UINT32 if self.non_negative and self.kind != UINT64 else UINT64)
        return x.op("BitShift", self.builder.value(amount).to(x.kind), direction=direction)


class Carried(NamedTuple):
    """A value that a loop passes from one turn to the next."""

    initial: Value
    current: Value  # the `parameter` that holds it at the start of a turn
    following: Value  # its value for the next turn


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, in its subgraph too."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of the nodes that the outputs depend on."""
    names, needed = set(outputs), []
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            names.update(_reads(node))
            needed.append(node)
    return needed[::-1]


def _declared(x: Value, shape: Sequence[int] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, x.kind, shape)


class Builder:
    """Collects nodes and constants. Equal ones are emitted once. Every name that it makes starts with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._names = (f"{prefix}{number:x}" for number in itertools.count())
        self._emitted: dict[Hashable, Value] = {}
        self._before_cast: dict[str, Value] = {}  # for each cast that lost nothing, its operand
        self._constant_bytes = 0

    def parameter(self, kind: int) -> Value:
        """A new name with no node behind it yet, such as an input of a loop's body."""
        return Value(self, next(self._names), kind)

    def emit(self, op: str, operands: Sequence[Value], kind: int, **attributes: Any) -> Value:
        """A node's last result, which has the type `kind`."""
        names = tuple(x.name for x in operands)
        key = (op, names, *attributes.items())
        if key not in self._emitted:
            result = self._emitted[key] = self.parameter(kind)
            results = [f"{result.name}.values", result.name] if op == "TopK" else [result.name]
            self.nodes.append(helper.make_node(op, names, results, **attributes))
        return self._emitted[key]

    def emit_named(self, name: str, op: str, *operands: Value) -> None:
        """A node whose result has a name that the caller chose, such as an output's."""
        self.nodes.append(helper.make_node(op, [x.name for x in operands], [name]))

    def apply(self, op: str, *operands: Value | int) -> Value:
        """An op whose operands and result are all int32, or all floats."""
        signed = [self.value(x).signed() for x in operands]
        return self.emit(op, signed, signed[0].kind)

    def compare(self, op: str, a: Value, b: Value) -> Value:
        return self.emit(op, [a.signed(), b.signed()], BOOL)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        operands = [condition.to(BOOL), a.signed(), b.signed()]
        return self.emit("Where", operands, operands[-1].kind)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = self.in_one_type(*parts)
        return self.emit("Concat", parts, parts[0].kind, axis=axis).assume(all(x.non_negative for x in parts))

    def range(self, start: int, stop: int, step: int = 1) -> Value:
        return self.apply("Range", start, stop, step)

    def literal(self, values: Any) -> Value:
        """A constant in exactly the array's type."""
        array = np.asarray(values)
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        if key not in self._emitted:
            self._constant_bytes += array.nbytes
            check_size(self._constant_bytes)
            self._emitted[key] = self.parameter(helper.np_dtype_to_tensor_dtype(array.dtype))
            self.tensors.append(numpy_helper.from_array(array, self._emitted[key].name))
        if array.dtype.kind == "f":
            return self._emitted[key]
        number = None if array.ndim else int(array)
        return replace(self._emitted[key], non_negative=bool((array >= 0).all()), number=number)

    def constant(self, values: Any) -> Value:
        """A float32 constant, or an int32 one that is stored as narrowly as it can be."""
        array = np.asarray(values)
        if array.dtype.kind == "f":
            return self.literal(array.astype(np.float32))
        stored = narrowest((int(array.min()), int(array.max()))) if array.ndim else np.int32
        return self.literal(array.astype(stored)).signed()

    def value(self, x: Value | int) -> Value:
        return x if isinstance(x, Value) else self.constant(x)

    def cast(self, x: Value, kind: int) -> Value:
        """Casts an integer. A chain of casts becomes one, or none."""
        if x.kind == kind:
            return x
        if x.number is not None:
            return self.literal(np.array(x.number, np.int64).astype(helper.tensor_dtype_to_np_dtype(kind)))
        source = self._before_cast.get(x.name, x)
        result = source if source.kind == kind else source.convert(kind)
        loses_nothing = kind != BOOL and source.kind not in (INT64, UINT64)
        if result is not source and loses_nothing:
            self._before_cast[result.name] = source
        return result.assume(x.non_negative or x.kind == BOOL)

    def in_one_type(self, *operands: Value | int) -> list[Value]:
        """The operands as they are, if they share an unsigned type and none can be negative, or else signed."""
        values = list(map(self.value, operands))
        kinds = {x.kind for x in values if x.number is None}
        if kinds in ({UINT32}, {UINT64}) and all(x.non_negative for x in values):
            (kind,) = kinds
            return [x.to(kind) for x in values]
        return [x.signed() for x in values]

    def loop(
        self, count: Value, turn: Value, carried: Sequence[Carried] = (), stacked: Sequence[Value] = ()
    ) -> list[Value]:
        """Ends a loop. It gives each carried value after `count` turns, then each of `stacked` with an axis of turns.

        `turn` is an int64 `parameter`. The nodes that depend on it or on a carried value move into the Loop's body.
        All others stay outside, so that they run once.
        """
        goes_on, currents = self.parameter(BOOL), [x.current for x in carried]
        body = self._remove_dependents([turn, *currents])
        given = [goes_on, *(x.following for x in carried), *stacked]
        outputs = [self.parameter(x.kind) for x in given]  # a body must compute each of its outputs itself
        body += [helper.make_node("Identity", [x.name], [y.name]) for x, y in zip(given, outputs, strict=True)]
        subgraph = helper.make_graph(
            _needed(body, (y.name for y in outputs)),
            "turn",
            [_declared(turn, ()), _declared(goes_on, ()), *map(_declared, currents)],
            [_declared(y) for y in outputs],
        )
        operands = [count.to(INT64), self.literal(True), *(x.initial for x in carried)]
        results = [self.parameter(y.kind) for y in outputs[1:]]
        self.nodes.append(
            helper.make_node("Loop", [x.name for x in operands], [y.name for y in results], body=subgraph)
        )
        return results

    def _remove_dependents(self, values: Sequence[Value]) -> list[onnx.NodeProto]:
        """Takes out the nodes that depend on any of the values, and gives them in order."""
        names, dependents, others = {x.name for x in values}, [], []
        for node in self.nodes:
            if names.isdisjoint(_reads(node)):
                others.append(node)
            else:
                names.update(node.output)
                dependents.append(node)
        self.nodes = others
        return dependents

    def graph(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.GraphProto:
        """A graph of the nodes and constants that the outputs need."""
        nodes = _needed(self.nodes, (value.name for value in outputs))
        read = {name for node in nodes for name in _reads(node)}
        return helper.make_graph(nodes, "served", inputs, outputs, [x for x in self.tensors if x.name in read])
