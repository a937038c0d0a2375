"""Writes IR of any stage as ONNX, node by node. `onnx_forms.py` has the form of each op.

Every value that depends on an input has a leading batch axis, and no constant has.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from icosa.backends.exporters.onnx_builder import FLOAT, INT32, INT64, UINT32, Builder, Value
from icosa.ir.encodings import ENCODINGS
from icosa.ir.graph import Node, Program, ancestors, fold
from icosa.ir.types import F32, LIMIT, Array

type Form = Callable[[Writer, Node], Value]  # emits one node, and gives its value as `[batch, *shape]`

_INT32_LIMIT = (1 << 31) - 1
_WORD_BITS = 16


def element_type(node: Node) -> int:
    return FLOAT if node.dtype == F32 else INT32


def _stored_codes(builder: Builder, codes: Array, bits: int) -> Value:
    """`codes`, rebuilt from a 16-bit word for each block, and the bits above, packed several to an int32."""
    words, spare_bits = builder.literal(codes.astype(np.uint16)).to(UINT32), bits - _WORD_BITS
    places = spare_bits * np.arange(LIMIT.bit_length() // spare_bits, dtype=np.uint32)
    padded = np.pad(codes.ravel() >> _WORD_BITS, (0, -codes.size % len(places)))
    packed = builder.constant((padded.reshape(-1, len(places)) << places).sum(1, np.int32, keepdims=True))
    unpacked = (packed >> builder.constant(places.astype(np.int32))) & ((1 << spare_bits) - 1)
    upper = unpacked.reshape(-1).op("Slice", [0], [codes.size]).reshape(*codes.shape)
    return words + (upper << _WORD_BITS)


class Writer:
    """Writes a node when its value is first asked for. `batch` is the batch's size, as int64 of shape `[1]`."""

    def __init__(self, program: Program, forms: Mapping[str, Form], batch: Value) -> None:
        self.program, self.builder = program, batch.builder
        self.counters: dict[Node, Value] = {}  # for each `loop`, the input of its body that counts turns
        self.last_values: dict[Node, Value] = {}  # for each `carry`, its value after its loop
        self._forms, self._batch = forms, batch
        self._values: dict[Node, Value] = {}
        self._constants: dict[Node, Node] = {}  # each node that depends on no input, folded
        self._done = ChainMap[Node, Any](self._values, self._constants)

    def bind(self, node: Node, value: Value) -> None:
        """Says that `value` holds the node as `[batch, *shape]`, as the caller must for each input."""
        self._values[node] = value.assume(node.proven is not None and node.bounds[0] >= 0)

    def has(self, node: Node) -> bool:
        return node in self._done

    def is_constant(self, node: Node) -> bool:
        self._write_up_to(node)
        return node in self._constants

    def value(self, node: Node) -> Value:
        """The node as `[batch, *shape]`, or with no batch axis if it is constant."""
        if node.dtype in ENCODINGS:
            return _stored_codes(self.builder, node.array, ENCODINGS[node.dtype].bits)
        return self._constant(self._constants[node].array) if self.is_constant(node) else self._values[node]

    def batched(self, node: Node) -> Value:
        """The node as `[batch, *shape]`, even if it is constant."""
        if node.dtype in ENCODINGS:
            return _stored_codes(self.builder, node.array, ENCODINGS[node.dtype].bits)
        return self.spread(self.value(node), node.shape) if self.is_constant(node) else self._values[node]

    def aligned(self, node: Node, rank: int) -> Value:
        """The node in a form that broadcasts against values of `rank` axes and a batch."""
        if self.is_constant(node):
            array = self._constants[node].array
            return self._constant(array.reshape(()) if array.size == 1 else array)
        missing = rank - len(node.shape)
        return self._values[node].reshape(0, *(1,) * missing, *node.shape) if missing else self._values[node]

    def spread(self, x: Value, shape: Sequence[int]) -> Value:
        """Broadcasts `x` against `[batch, *shape]`."""
        sizes = [self._batch, self.builder.literal(np.array(shape, np.int64))] if shape else [self._batch]
        return x.op("Expand", self.builder.emit("Concat", sizes, INT64, axis=0))

    def _constant(self, array: Any) -> Value:
        """In a program that compiles, an integer beyond 32 bits is only a bound, such as the largest int64."""
        return self.builder.constant(array if array.dtype.kind == "f" else array.clip(-_INT32_LIMIT, _INT32_LIMIT))

    def _write_up_to(self, last: Node) -> None:
        if self.has(last):
            return
        for node in ancestors([last], stop=self._done):
            if self.has(node):
                continue
            if node.op != "loop" and all(x in self._constants for x in node.inputs):
                self._constants[node] = fold(node.on([self._constants[x] for x in node.inputs]))
            else:
                self.bind(node, self._forms[node.op](self, node))
