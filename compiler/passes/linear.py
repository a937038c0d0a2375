"""Finds what each value is as a linear function of an earlier one, whatever ops spell it.

Index tracking keeps this proportional to the weights: rows and window positions that use the same weights share one
sparse pattern, and differ only in where they start reading.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from icosa.ir.build import positions
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program
from icosa.ir.types import F32, Array, Shape


def classes(rows: Array) -> tuple[Array, Array]:
    """Numbers the distinct integer rows in order of appearance. Gives each class's first row and each row's class."""
    mixed = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    weights = np.random.default_rng(0).integers(1 << 63, size=rows.shape[1], dtype=np.uint64) * np.uint64(2) + 1
    _, first, inverse = np.unique(mixed @ weights, return_index=True, return_inverse=True)
    order = first.argsort()
    return first[order], order.argsort()[inverse]


def shifted_rows(matrix: Any, rows: Array, shifts: Array) -> Any:
    """The chosen rows of a sparse matrix, each moved right by its shift."""
    chosen = matrix[rows]
    columns = chosen.indices + np.repeat(shifts, np.diff(chosen.indptr))
    return sparse.csr_array((chosen.data, columns, chosen.indptr), shape=chosen.shape)


@dataclass(frozen=True)
class Form:
    """Element i is the sum over j of `matrix[pattern[i], j] * source.flat[base[i] + j]`."""

    source: Node
    pattern: Array
    base: Array
    matrix: Any
    name: str = ""  # of the weights
    span: int = 1  # how many products the source computes for an element, zero weights included
    has_matmul: bool = False
    unflattened: Shape = ()  # the axes that a reshape gave to a source with a single axis of features
    index: Node | None = None  # if set, the matrix holds signed numbers of gathered weights (see Gathered)

    @staticmethod
    def identity(source: Node) -> "Form":
        matrix = sparse.csr_array((np.ones(1, np.float32), [0], [0, 1]), shape=(1, max(source.size, 1)))
        return Form(source, np.zeros(source.shape, np.int64), positions(source), matrix)

    @property
    def terms(self) -> int:
        return int(np.diff(self.matrix.indptr).max())

    def moved(self, move: Any) -> "Form":
        return replace(self, pattern=move(self.pattern), base=move(self.base))

    def spread(self, shape: Shape) -> "Form":
        return self.moved(lambda array: np.broadcast_to(array, shape))

    def scaled(self, factors: Array) -> "Form":
        if factors.size == 1:
            form = replace(self, matrix=self.matrix * factors.flat[0])
            return form.spread(np.broadcast_shapes(self.base.shape, factors.shape))
        pattern, base, values = np.broadcast_arrays(self.pattern, self.base, factors)
        first, inverse = classes(np.stack([pattern.ravel(), _bits(values).ravel()], 1))
        matrix = sparse.diags_array(values.ravel()[first]).tocsr() @ self.matrix[pattern.ravel()[first]]
        return replace(self, pattern=inverse.reshape(base.shape), base=base, matrix=matrix)

    def contracted(self, weights: Array) -> "Form":
        """`[g, m, k]` values times `[g, k, n]` weights."""
        (groups, rows, inner), columns = self.base.shape, weights.shape[2]
        pattern, base = self.pattern.reshape(-1, inner), self.base.reshape(-1, inner)
        start = base.min(1, keepdims=True)
        group = classes(_bits(weights).reshape(groups, -1))[1] if groups > 1 else np.zeros(1, np.int64)
        first, inverse = classes(np.hstack([group.repeat(rows)[:, None], pattern, base - start]))
        reads = shifted_rows(self.matrix, pattern[first].ravel(), (base - start)[first].ravel())
        blocks = (weights[first // rows].swapaxes(1, 2), np.arange(len(first)), np.arange(len(first) + 1))
        shape = (groups, rows, columns)
        return replace(
            self,
            pattern=(inverse[:, None] * columns + np.arange(columns)).reshape(shape),
            base=np.broadcast_to(start.reshape(groups, rows, 1), shape),
            matrix=sparse.bsr_array(blocks).tocsr() @ reads,
            span=self.span * inner,
        )

    def summed(self, axes: Sequence[int]) -> "Form":
        shape = [1 if axis in axes else n for axis, n in enumerate(self.base.shape)]
        rows = self.moved(lambda a: np.moveaxis(a, axes, range(-len(axes), 0)).reshape(1, int(np.prod(shape)), -1))
        return rows.contracted(np.ones((1, rows.base.shape[2], 1), np.float32)).moved(lambda a: a.reshape(shape))


def _bits(values: Array) -> Array:
    return np.ascontiguousarray(values).view(f"i{values.itemsize}")


def _joined(forms: Sequence[Form], axis: int) -> Form | None:
    if len({(form.source, form.index) for form in forms}) > 1:
        return None
    starts = np.cumsum([0] + [form.matrix.shape[0] for form in forms])
    return replace(
        forms[0],
        pattern=np.concatenate([form.pattern + start for form, start in zip(forms, starts, strict=False)], axis),
        base=np.concatenate([form.base for form in forms], axis),
        matrix=sparse.vstack([form.matrix for form in forms], "csr"),
        span=max(form.span for form in forms),
        has_matmul=any(form.has_matmul for form in forms),
    )


def _only_signs(values: Array) -> bool:
    return bool(((values == 0) | (np.abs(values) == 1)).all())


def _constant_factor(node: Node) -> tuple[Node, Array] | None:
    """`node` as an operand times a constant."""
    if node.op == "neg":
        return node.inputs[0], np.array(-1, np.float32)
    if node.op in ("mul", "div") and node.inputs[1].data is not None:
        factor = node.inputs[1].array
        return (
            (node.inputs[0], factor if node.op == "mul" else 1 / factor) if node.op == "mul" or factor.all() else None
        )
    if node.op == "mul" and node.inputs[0].data is not None:
        return node.inputs[1], node.inputs[0].array
    return None


def _times(form: Form, weights: Array, weights_on_left: bool) -> Form:
    if not weights_on_left:
        return form.contracted(weights)
    return form.moved(np.matrix_transpose).contracted(weights.mT).moved(np.matrix_transpose)


class Gathered:
    """Numbers, from 1, the elements of every tensor of weights that is read with a run-time index.

    A product with such a tensor is analysed with these numbers as its weights, which shows where each one ends up.
    """

    def __init__(self) -> None:
        self.starts: dict[Node, int] = {}
        self.count = 1

    def numbers(self, form: Form) -> tuple[Array, Node] | None:
        """The signed number of each element of `form`, and the index that chose them."""
        read = form.source
        if read.op != "take" or read.inputs[0].data is None or (np.diff(form.matrix.indptr) != 1).any():
            return None
        if read not in self.starts:
            self.starts[read], self.count = self.count, self.count + read.size
        numbers = self.starts[read] + form.base + form.matrix.indices[form.pattern]
        return numbers * form.matrix.data[form.pattern].astype(np.float64), read.inputs[1]


class LinearForms:
    """`moved[node]` only moves, negates or masks its source. `weighted[node]` applies one stage of weights to it."""

    def __init__(self, program: Program) -> None:
        self.program, self.gathered = program, Gathered()
        self.moved: dict[Node, Form] = {}
        self.weighted: dict[Node, Form] = {}
        for node in program.nodes:
            if node.dtype == F32 and node.inputs and node.size:
                if form := self._carry(node, self.moved, unweighted=True):
                    self.moved[node] = form
                if form := self._carry(node, self.weighted, unweighted=False) or self._stage(node):
                    self.weighted[node] = form

    def _input(self, node: Node) -> Form:
        return self.moved.get(node) or Form.identity(node)

    def _carry(self, node: Node, forms: dict[Node, Form], unweighted: bool) -> Form | None:
        """Follows a form through an op that adds no weights."""
        get = self._input if unweighted else forms.get
        if node.op == "reshape" and len(node.inputs[0].shape) <= 2 and unweighted and node.inputs[0] not in forms:
            return replace(Form.identity(node.inputs[0]).moved(node.rearrange), unflattened=node.shape)
        if node.rearranges:
            return (form := get(node.inputs[0])) and form.moved(node.rearrange)
        if node.op == "concat":
            parts = [form for x in node.inputs if (form := get(x))]
            return _joined(parts, node.attributes["axis"]) if len(parts) == len(node.inputs) else None
        if (factor := _constant_factor(node)) and (form := get(factor[0])):
            uniform = factor[1].size == 1 and not unweighted and form.index is None and np.isfinite(factor[1]).all()
            return form.scaled(factor[1]) if uniform or _only_signs(factor[1]) else None
        if node.op == "matmul" and unweighted:
            for left in (False, True):
                weights = node.inputs[not left].data
                if weights is not None and np.count_nonzero(weights, 1 + left).max() <= 1 and _only_signs(weights):
                    return replace(_times(self._input(node.inputs[left]), weights, left), span=1)
        return None

    def _stage(self, node: Node) -> Form | None:
        """Starts a stage of weights, or sums parts of one."""
        if node.op in ("add", "sub") and all(x in self.weighted for x in node.inputs):
            a, b = (self.weighted[x].spread(node.shape).moved(lambda array: array[None]) for x in node.inputs)
            both = _joined([a, b.scaled(np.array(-1, np.float32)) if node.op == "sub" else b], 0)
            return both and replace(both.summed([0]).moved(lambda array: array[0]), span=a.span + b.span)
        if node.op == "reduce_sum" and (form := self.weighted.get(node.inputs[0])):
            # A sum over a finished map, as in a norm or a pool, is an equal-weight sum and no part of the map.
            unfinished = form.terms <= 4 or node.inputs[0].size <= 4 * node.size
            products = node.inputs[0].size > form.source.size or self._private(node.inputs[0])
            return form.summed(node.attributes["axes"]) if unfinished and products else None
        if node.op == "div" and (factor := _constant_factor(node)) and np.isfinite(factor[1]).all():
            return replace(self._input(factor[0]).scaled(factor[1]), name=node.inputs[1].name)
        return self._product(node) if node.op in ("mul", "matmul") else None

    def _private(self, node: Node) -> bool:
        while len(self.program.users[node]) == 1 and node.rearranges:
            node = node.inputs[0]
        return len(self.program.users[node]) == 1

    def _product(self, node: Node) -> Form | None:
        # Weights are a constant, or else gathered ones: the larger operand, if both are gathered.
        for left in sorted(
            (False, True), key=lambda left: (node.inputs[not left].data is None, node.inputs[left].size)
        ):
            x, weights, index = node.inputs[left], node.inputs[not left], None
            if weights.data is not None:
                values, name = weights.array, weights.name
            elif weights is not x and (numbered := self.gathered.numbers(read := self._input(weights))):
                (values, index), name = numbered, read.source.inputs[0].name
            else:
                continue
            if np.isfinite(values).all():
                form = replace(self._input(x), name=name, index=index, has_matmul=node.op == "matmul")
                return form.scaled(values) if node.op == "mul" else _times(form, values, left)
            if node.op == "matmul":
                raise IcosaError(f"the weights {name} are not all finite")
        return None
