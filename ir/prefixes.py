"""A length that is known only at run time: the first `count` elements of each row, with one constant after them.

    %live = less @positions, %count
    %y    = select %live, %x, fill

It is made of ordinary primitives, so its meaning and its range need nothing new. A schedule recognises it, and where
nothing can tell, it computes only those first elements.
"""

from dataclasses import dataclass

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, constant


@dataclass(frozen=True)
class Prefix:
    count: Node
    fill: int


def first(x: Node, count: Node, fill: int) -> Node:
    """The integers `x`, with `fill` from place `count` on along the last axis."""
    return build.select(constant(np.arange(x.shape[-1]), "positions") < count, x, fill)


def prefix_of(node: Node) -> Prefix | None:
    """The count and the fill, if `node` has the form that `first` builds."""
    if node.op != "select" or node.inputs[0].op != "less":
        return None
    (positions, count), fill = node.inputs[0].inputs, node.inputs[2]
    if positions.data is None or fill.data is None or fill.size > 1 or count.shape or not node.shape:
        return None
    counts_places = np.array_equal(positions.array, np.arange(node.shape[-1]))
    return Prefix(count, fill.bounds[0]) if counts_places else None
