"""A value that is linear in an earlier one: a few cheap facts about it, and a recipe for its full `Form`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from icosa.ir.graph import Node
from icosa.ir.types import Array, Shape
from icosa.passes.linear.forms import Form


@dataclass(frozen=True, eq=False)
class Linear:
    """A value that is linear in `source`. `build` makes its form from those of `parts`."""

    source: Node
    build: Callable[..., Form]
    parts: tuple[Linear, ...] = ()
    name: str = ""  # the name of its weights
    span: int = 1  # how many products the model computes for an element, zero weights included
    matmuls: frozenset[Node] = frozenset()  # the matrix products inside it
    only_signs: bool = True  # it has no weights but 0, 1 and -1
    shuffled: bool = False  # a gather or a concatenation has moved it
    unflattened: Shape = ()  # the axes that a reshape gave to a source with a single axis of features
    index: Node | None = None  # gathers its weights; the form then holds their numbers (see GatheredWeights)

    @property
    def is_plain_sum(self) -> bool:
        """Whether it only adds and subtracts elements, with no matrix product."""
        return self.only_signs and not self.matmuls

    def then(self, build: Callable[[Form], Form], **changes: object) -> Linear:
        """The value after one more step. `changes` updates its facts."""
        return replace(self, build=build, parts=(self,), **changes)  # type: ignore[arg-type]

    def form(self) -> Form:
        """Builds the form, parts first. It keeps its own stack, since a chain may be too long for recursion."""
        forms: dict[Linear, Form] = {}
        pending = [self]
        while pending:
            missing = [part for part in pending[-1].parts if part not in forms]
            if missing:
                pending += missing
                continue
            ready = pending.pop()
            if ready not in forms:
                forms[ready] = ready.build(*(forms[part] for part in ready.parts))
        return forms[self]


def combine(parts: list[Linear], build: Callable[..., Form], span: int) -> Linear | None:
    """One value made from several. None unless they share their source and their index."""
    if len({(part.source, part.index) for part in parts}) > 1:
        return None
    return replace(
        parts[0],
        build=build,
        parts=tuple(parts),
        name=next((part.name for part in parts if part.name), ""),
        span=span,
        matmuls=frozenset().union(*(part.matmuls for part in parts)),
        only_signs=all(part.only_signs for part in parts),
    )


class GatheredWeights:
    """Numbers, from 1, the elements of every tensor of weights that is read with a run-time index.

    A product with such a tensor is analysed with these numbers as its weights, which shows where each one ends up.
    """

    def __init__(self) -> None:
        self.starts: dict[Node, int] = {}  # the number of each read's first element
        self._next_number = 1

    def numbers(self, moved: Linear) -> Array:
        """The signed number of each element of a read that was since moved, or zero where it is masked."""
        read, form = moved.source, moved.form()
        if read not in self.starts:
            self.starts[read] = self._next_number
            self._next_number += read.size
        # Each pattern has at most one entry, which is 1 or -1. The padding serves an empty last pattern.
        matrix = form.matrix
        signs = matrix.sum(1).astype(np.float64)
        columns = np.pad(matrix.indices, (0, 1))[matrix.indptr[:-1]]
        positions = form.base + columns[form.pattern]
        return np.asarray((self.starts[read] + positions) * signs[form.pattern])
