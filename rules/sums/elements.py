"""Follows single elements back through a program. `places` are flat positions in a node's value."""

import math
from collections.abc import Iterator

import numpy as np

from icosa.ir.build import positions
from icosa.ir.graph import CONST, Node
from icosa.ir.types import Array


def varies(values: Array) -> bool:
    return bool((values != values[:1]).any())


def is_table_read(node: Node) -> bool:
    """Whether it reads known constants at a run-time index."""
    return node.op == "take" and node.inputs[0].data is not None and not node.rearranges


def broadcast_from(x: Node, node: Node, places: Array) -> Array:
    """The elements of `x` that broadcasting to the shape of `node` puts at these places."""
    if x.size == node.size:
        return places
    coordinates = np.unravel_index(places, node.shape)[len(node.shape) - len(x.shape) :]
    return np.ravel_multi_index(coordinates, x.shape, mode="clip") if x.shape else np.zeros_like(places)


def moved_from(node: Node, places: Array) -> Array:
    """For a node that `rearranges`: the elements of its operand that end up at these places."""
    first = node.inputs[0]
    if node.op == "reshape":
        return places
    if node.op == "take" and len(first.shape) == 1:  # as for windows, which are too many to list
        return np.asarray(node.inputs[1].array.flat[places] % first.size)
    return np.asarray(node.rearrange(positions(first)).flat[places])


def index_of(read: Node, places: Array) -> Array:
    """The elements of a `take`'s index that choose these places."""
    table, index = read.inputs
    row = math.prod(table.shape[read.attributes["axis"] + 1 :])
    return np.asarray(places // row % index.size)


def joined_from(concat: Node, places: Array) -> Iterator[tuple[Node, Array, Array]]:
    """Each variable operand that supplies some of the places, which of them it supplies, and from where."""
    axis, coordinates = concat.attributes["axis"], list(np.unravel_index(places, concat.shape))
    for x in concat.inputs:
        inside = (coordinates[axis] >= 0) & (coordinates[axis] < x.shape[axis])
        if x.op != CONST and inside.any():
            yield x, inside, np.asarray(np.ravel_multi_index([c[inside] for c in coordinates], x.shape))
        coordinates[axis] = coordinates[axis] - x.shape[axis]


def summed_from(total: Node, places: Array) -> Array:
    """`[places, terms]`: the elements of a `reduce_sum`'s operand that it adds up at these places."""
    shape = total.inputs[0].shape
    summed = [n if axis in total.attributes["axes"] else 1 for axis, n in enumerate(shape)]
    starts = np.ravel_multi_index(np.unravel_index(places, total.shape), shape)
    offsets = np.ravel_multi_index(tuple(np.indices(summed)), shape)
    return np.asarray(starts[:, None] + offsets.ravel())


def samples(node: Node) -> list[Array]:
    """The central element and the last one. Padding and causal masks leave one of them all its terms."""
    centre = np.ravel_multi_index([n // 2 for n in node.shape], node.shape) if node.shape else 0
    return [np.array([place]) for place in sorted({int(centre), node.size - 1})]
