"""Shorthands for building nodes."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from icosa.ir.graph import Node, Operand, constant, make
from icosa.ir.types import Array, Shape


def _ints(values: Iterable[int]) -> Shape:
    return tuple(map(int, values))


def reshape(x: Node, *shape: int) -> Node:
    """One size may be -1."""
    if shape == x.shape:
        return x
    rest = x.size // max(1, math.prod(n for n in shape if n != -1))
    return make("reshape", x, shape=_ints(rest if n == -1 else n for n in shape))


def transpose(x: Node, *order: int) -> Node:
    return x if order == tuple(range(len(x.shape))) else make("transpose", x, order=_ints(order))


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(len(x.shape)))
    order.insert(destination % len(order), order.pop(source))
    return transpose(x, *order)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    return make("broadcast", x, shape=_ints(shape))


def sliced(x: Node, axis: int, start: int, stop: int) -> Node:
    return make("slice", x, axis=int(axis), start=int(start), stop=int(stop))


def concat(parts: Sequence[Node], axis: int) -> Node:
    return make("concat", *([part for part in parts if part.size] or parts), axis=int(axis))


def take(x: Node, index: Node | Array, axis: int = 0) -> Node:
    return make("take", x, index if isinstance(index, Node) else constant(index), axis=int(axis))


def select_elements(x: Node, index: Array) -> Node:
    """The elements of `x` at the flat positions `index`."""
    first = int(index.flat[0])
    if np.array_equal(index.ravel(), first + np.arange(index.size)):
        return reshape(
            x if index.size == x.size else sliced(reshape(x, -1), 0, first, first + index.size), *index.shape
        )
    return take(reshape(x, -1), index)


def reduce_sum(x: Node, axes: Iterable[int]) -> Node:
    return make("reduce_sum", x, axes=summed) if (summed := _ints(axes)) else x


def reduce_max(x: Node, axes: Iterable[int]) -> Node:
    return make("reduce_max", x, axes=_ints(axes))


def select(condition: Node, a: Operand, b: Operand) -> Node:
    return make("select", condition, a, b)


def minimum(a: Node, b: Operand) -> Node:
    return make("min", a, b)


def maximum(a: Node, b: Operand) -> Node:
    return make("max", a, b)


def clamp(x: Node, low: Operand, high: Operand) -> Node:
    return minimum(maximum(x, low), high)


def single_value(x: Node) -> Node | None:
    """The one value, with no axes, of which every element of `x` is a copy, if there is one."""
    while x.size > 1 and x.rearranges:
        x = x.inputs[0]
    return reshape(x) if x.size == 1 else None


def positions(x: Node) -> Array:
    """The flat position of each element of `x`, in its shape."""
    return np.arange(x.size).reshape(x.shape)


def joined_positions(node: Node) -> tuple[Array, Array]:
    """With a concat's operands laid end to end: where each of them starts, and where each of its own elements lies."""
    starts = np.cumsum([0] + [x.size for x in node.inputs[:-1]])
    return starts, node.evaluate([start + positions(x)[None] for start, x in zip(starts, node.inputs, strict=True)])
