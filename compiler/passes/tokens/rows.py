"""One token's row of a value that covers a whole text.

A value's `stride` is the distance in its elements from one token to the next. Its row has the same axes, and the one
that holds the tokens is shorter by their number.
"""

import math
from collections.abc import Sequence

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import Shape

type Strides = Sequence[int | None]  # for each operand: its stride, or None if all tokens use the whole of it


class Rows:
    """For a text of `length` tokens."""

    def __init__(self, length: int) -> None:
        self.length = length

    def axis(self, shape: Shape, stride: int) -> int | None:
        """The axis that holds the tokens, if one does."""
        for axis, size in enumerate(shape):
            unit = math.prod(shape[axis + 1 :])
            if stride % unit == 0 and size * unit % (stride * self.length) == 0:
                return axis
        return None

    def shape(self, shape: Shape, stride: int) -> Shape:
        tokens = self.axis(shape, stride)
        return tuple(size // self.length if axis == tokens else size for axis, size in enumerate(shape))

    def operand_strides(self, node: Node, stride: int) -> Strides | None:
        """How to read the operands to compute one row, or None if a row depends on other tokens."""
        axis = self.axis(node.shape, stride)
        if axis is None or not node.inputs:
            return None
        if node.op == "reshape":
            return None if self.axis(node.inputs[0].shape, stride) is None else [stride]
        if (axes := _operand_axes(node, axis)) is None:
            return None
        within = stride // math.prod(node.shape[axis + 1 :])
        pairs = zip(node.inputs, axes, strict=True)
        return [None if own is None else within * math.prod(x.shape[own + 1 :]) for x, own in pairs]

    def row(self, node: Node, stride: int, operands: Sequence[Node]) -> Node:
        """The op on operands that were read as `operand_strides` says."""
        sizes = {"shape": self.shape(node.shape, stride)} if node.op in ("reshape", "broadcast") else {}
        return make(node.op, *operands, **{**node.attributes, **sizes})

    def read(self, whole: Node, stride: int, position: Node) -> Node:
        """The row at `position`. A constant is stored with no repeats from one row to the next."""
        shape = self.shape(whole.shape, stride)
        rows = build.reshape(whole, -1, self.length, stride)
        if whole.data is not None:
            array = rows.array
            if (array == array[:, :1]).all():
                return constant(array[:, 0].reshape(shape), whole.name)
            if stride == self.length and (array[:, 1:, 1:] == array[:, :-1, :-1]).all():
                diagonals = constant(np.hstack([array[:, :0:-1, 0], array[:, 0]]), whole.name)
                places = constant(np.arange(stride) + stride - 1) - position
                return build.reshape(build.take(diagonals, places, 1), *shape)
        if rows.shape[0] == 1:
            return build.reshape(build.take(build.reshape(rows, self.length, stride), position), *shape)
        return build.reshape(build.take(rows, position, 1), *shape)


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """Each operand's axis that becomes `axis` of the result, if the op treats all places along it alike."""
    given, rank = node.attributes, len(node.shape)
    if node.elementwise or node.op == "broadcast":
        own = [axis - rank + len(x.shape) for x in node.inputs]
        return [n if n >= 0 and x.shape[n] > 1 else None for x, n in zip(node.inputs, own, strict=True)]
    match node.op:
        case "transpose":
            return [given["order"][axis]]
        case "slice" | "concat" | "take_along" if axis != given["axis"]:
            return [axis] * len(node.inputs)
        case "reduce_sum" | "reduce_max":
            return [axis]
        case "top_k" if axis < rank - 1:
            return [axis]
        case "matmul":
            return [None if axis == 2 else axis, None if axis == 1 else axis]
        case "take_along":
            return [None, axis]
        case "take":
            first, count = given["axis"], len(node.index.shape)
            if first <= axis < first + count:
                return [None, axis - first]
            return [axis if axis < first else axis - count + 1, None]
    return None
