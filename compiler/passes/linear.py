"""Finds which values are one stage of weights applied to an earlier value, whatever ops spell it.

One cheap pass decides where each linear region starts. A region's `Form` is worked out only when it is asked for.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program
from icosa.ir.types import F32, Array, Shape
from icosa.passes.forms import Form

_MINUS = np.array(-1, np.float32)


@dataclass(frozen=True, eq=False)
class Linear:
    """A value that is linear in `source`. `build` makes its form from those of `parts`."""

    source: Node
    build: Callable[..., Form]
    parts: tuple[Linear, ...] = ()
    name: str = ""  # of the weights
    span: int = 1  # how many products the source computes for an element, zero weights included
    matmuls: frozenset[Node] = frozenset()
    only_signs: bool = True  # it has no weights but 0, 1 and -1
    shuffled: bool = False  # a gather or a concatenation has moved it
    unflattened: Shape = ()  # the axes that a reshape gave to a source with a single axis of features
    index: Node | None = None  # if set, the matrix holds signed numbers of gathered weights (see Gathered)

    def then(self, build: Callable[[Form], Form], **changes: object) -> Linear:
        return replace(self, build=build, parts=(self,), **changes)  # type: ignore[arg-type]

    def form(self) -> Form:
        forms: dict[Linear, Form] = {}
        pending = [self]
        while pending:
            if missing := [part for part in pending[-1].parts if part not in forms]:
                pending += missing
            elif (ready := pending.pop()) not in forms:
                forms[ready] = ready.build(*map(forms.get, ready.parts))
        return forms[self]


def _combined(parts: list[Linear], build: Callable[..., Form], span: int) -> Linear | None:
    if len({(part.source, part.index) for part in parts}) > 1:
        return None
    name, only_signs = next((part.name for part in parts if part.name), ""), all(part.only_signs for part in parts)
    matmuls = frozenset().union(*(part.matmuls for part in parts))
    return replace(
        parts[0], build=build, parts=tuple(parts), name=name, span=span, matmuls=matmuls, only_signs=only_signs
    )


def _only_signs(node: Node) -> bool:
    return all(((part == 0) | (np.abs(part) == 1)).all() for part in (node.array.flat[:8], node.array))


def _finite(node: Node) -> Array:
    if not np.isfinite(node.array).all():
        raise IcosaError(f"the weights {node.name} are not all finite")
    return node.array


def _beside_constant(node: Node) -> tuple[Node, Node] | None:
    """The variable operand and the constant one, of a sum, product or quotient by a finite constant."""
    if node.op in ("add", "sub", "mul", "div"):
        for x, other in (node.inputs, node.inputs[::-1])[: 2 if node.op in ("add", "mul") else 1]:
            if other.data is not None and np.isfinite(other.array).all() and (node.op != "div" or other.array.all()):
                return x, other
    return None


class Gathered:
    """Numbers, from 1, the elements of every tensor of weights that is read with a run-time index.

    A product with such a tensor is analysed with these numbers as its weights, which shows where each one ends up.
    """

    def __init__(self) -> None:
        self.starts: dict[Node, int] = {}
        self.count = 1

    def numbers(self, moved: Linear) -> Array:
        """The signed number of each element, or zero where it is masked."""
        read, form = moved.source, moved.form()
        if read not in self.starts:
            self.starts[read], self.count = self.count, self.count + read.size
        signs = form.matrix.sum(1).astype(np.float64)[form.pattern]
        shifts = np.pad(form.matrix.indices, (0, 1))[form.matrix.indptr[:-1]][form.pattern]
        return np.asarray((self.starts[read] + form.base + shifts) * signs)


class LinearValues:
    """`moved[node]` only moves, negates or masks its source. `weighted[node]` applies one stage of weights to it.

    The `scoring` of a codebook's search never joins the stage that made its blocks, and `lookups` are no stage at all.
    """

    def __init__(self, program: Program, scoring: Container[Node], lookups: Container[Node]) -> None:
        self.program, self.gathered = program, Gathered()
        self.moved: dict[Node, Linear] = {}
        self.weighted: dict[Node, Linear] = {}
        for node in program.nodes:
            if node.dtype == F32 and node.inputs and all(x.size for x in (node, *node.inputs)) and node not in lookups:
                if found := self._move(node):
                    self.moved[node] = found
                meets_codebook = node.op == "mul" and node in scoring and all(x not in scoring for x in node.inputs)
                joined = None if meets_codebook else self._carry(node, self.weighted.get) or self._extend(node)
                if found := joined or self._start(node):
                    self.weighted[node] = found

    def _input(self, node: Node) -> Linear:
        return self.moved.get(node) or Linear(node, lambda: Form.identity(node.shape))

    def _carry(self, node: Node, get: Callable[[Node], Linear | None]) -> Linear | None:
        """Follows a value through an op that adds no weights."""
        if node.rearranges or node.op == "neg":
            step = (lambda f: f.scaled(_MINUS)) if node.op == "neg" else (lambda f: f.moved(node.rearrange))
            return (x := get(node.inputs[0])) and x.then(step)
        if node.op == "concat":
            parts = [x for x in map(get, node.inputs) if x]
            if len(parts) == len(node.inputs):
                return _combined(parts, lambda *f: Form.joined(f, node.attributes["axis"]), max(x.span for x in parts))
        if node.op == "mul" and (pair := _beside_constant(node)) and (x := get(pair[0])) and _only_signs(pair[1]):
            return x.then(lambda f: f.scaled(pair[1].array))
        if node.op == "select" and node.inputs[0].data is not None:
            return self._choice(node, get)
        return None

    def _choice(self, node: Node, get: Callable[[Node], Linear | None]) -> Linear | None:
        """A constant condition masks each side."""
        chosen, parts = node.inputs[0].array != 0, []
        for side, kept in zip(node.inputs[1:], (chosen, ~chosen), strict=True):
            if side.data is None or side.array.any():
                if not (x := get(side)):
                    return None
                parts.append(x.then(partial(Form.scaled, factors=np.broadcast_to(kept, node.shape).astype(np.float32))))
        if len(parts) == 2:
            return _combined(parts, partial(Form.plus, shape=node.shape), max(x.span for x in parts))
        return next(iter(parts), None)

    def _move(self, node: Node) -> Linear | None:
        first = node.inputs[0]
        if node.op == "reshape" and len(first.shape) <= 2 and first not in self.moved:
            return self._input(first).then(lambda f: f.moved(node.rearrange), unflattened=node.shape)
        for left in (False, True) if node.op == "matmul" else ():
            weights = node.inputs[not left]
            if (
                weights.data is not None
                and _only_signs(weights)
                and np.count_nonzero(weights.array, 1 + left).max() <= 1
            ):
                return self._input(node.inputs[left]).then(partial(Form.times, weights=weights.array, on_left=left))
        gathers = node.op in ("take", "take_along", "concat")
        if node.op == "take" and node.rearranges and node.size > first.size and self._input(first).shuffled:
            # Windows over a shuffled tensor, such as one padded by reflection, repeat only if it is their source.
            source = first.inputs[0] if first.op == "reshape" else first
            return Linear(source, lambda: Form.identity(first.shape).moved(node.rearrange), shuffled=True)
        found = self._carry(node, self._input)
        return replace(found, shuffled=True) if found and gathers else found

    def _extend(self, node: Node) -> Linear | None:
        """Scales, shifts or sums a stage that has started."""
        if (pair := _beside_constant(node)) and (x := self.weighted.get(pair[0])) and x.index is None:
            values = 1 / pair[1].array if node.op == "div" else -pair[1].array if node.op == "sub" else pair[1].array
            if node.op in ("add", "sub"):
                return x.then(lambda f: f.spread(node.shape).shifted(values))
            return x.then(lambda f: f.scaled(values), only_signs=False) if values.size == 1 else None
        if node.op in ("add", "sub"):
            parts = [self.weighted.get(x) for x in node.inputs]
            # Plain terms join a sum of plain terms. Beside weights they are a skip connection, which does not count.
            if all(x is None or (x.only_signs and not x.matmuls) for x in parts):
                parts = [x or self.moved.get(operand) for x, operand in zip(parts, node.inputs, strict=True)]
            if parts[0] and parts[1]:
                second = parts[1].then(lambda f: f.scaled(_MINUS)) if node.op == "sub" else parts[1]
                return _combined([parts[0], second], lambda a, b: a.plus(b, node.shape), parts[0].span + second.span)
        if node.op == "reduce_sum":
            terms, count = node.inputs[0], node.inputs[0].size // node.size
            x = self.weighted.get(terms) or self._input(terms)
            # A sum over a finished map, as in a norm or a pool, is an equal-weight sum and no part of the map.
            products = terms.size > x.source.size or (terms in self.weighted and self._private(terms))
            if products and (x.span <= 4 or count <= 4 or any(count == y.shape[0] for y in x.matmuls)):
                return x.then(lambda f: f.summed(node.attributes["axes"]), span=x.span * count)
        return None

    def _private(self, node: Node) -> bool:
        while len(self.program.users[node]) == 1 and node.rearranges:
            node = node.inputs[0]
        return len(self.program.users[node]) == 1

    def _start(self, node: Node) -> Linear | None:
        """A product with weights: a constant, or else gathered ones (the larger operand, if both are gathered)."""
        if node.op in ("mul", "div") and (pair := _beside_constant(node)):
            operand, weights = pair
            values = 1 / weights.array if node.op == "div" else weights.array
            return self._input(operand).then(
                lambda f: f.scaled(values), name=weights.name, only_signs=_only_signs(weights)
            )
        sides = (False, True) if node.op in ("mul", "matmul") else ()
        for left in sorted(sides, key=lambda left: (node.inputs[not left].data is None, node.inputs[left].size)):
            x, weights, read = self._input(node.inputs[left]), node.inputs[not left], self._input(node.inputs[not left])
            gathered = (
                read.source.op == "take" and read.source.inputs[0].data is not None and read.source is not x.source
            )
            if gathered or (weights.data is not None and node.op == "matmul"):

                def product(form: Form, weights: Node = weights, read: Linear = read, left: bool = left) -> Form:
                    values = _finite(weights) if weights.data is not None else self.gathered.numbers(read)
                    return form.scaled(values) if node.op == "mul" else form.times(values, left)

                name, index = (read.source.inputs[0].name, read.source.inputs[1]) if gathered else (weights.name, None)
                span = node.inputs[0].shape[2] if node.op == "matmul" else 1
                return x.then(
                    product,
                    name=name,
                    index=index,
                    span=span,
                    matmuls=frozenset([node][: node.op == "matmul"]),
                    only_signs=False,
                )
        return None
