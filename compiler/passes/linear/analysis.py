"""Finds which values are one stage of weights applied to an earlier value, whatever ops spell it.

One cheap pass decides where each linear region starts. A region's `Form` is worked out only when it is asked for.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program
from icosa.ir.types import F32, Array
from icosa.passes.linear.forms import Form
from icosa.passes.linear.value import GatheredWeights, Linear, combine

type _Lookup = Callable[[Node], Linear | None]  # what is known of an operand


class _Factors(NamedTuple):
    """One way to read the operands of a product."""

    operand: Node
    weights: Node
    weights_on_left: bool


def _both_readings(product: Node) -> tuple[_Factors, _Factors]:
    left, right = product.inputs
    return _Factors(left, right, weights_on_left=False), _Factors(right, left, weights_on_left=True)


def _only_signs(weights: Node) -> bool:
    """Whether every weight is 0, 1 or -1. The first few are tried first, which settles it for most tensors."""
    return all(((part == 0) | (np.abs(part) == 1)).all() for part in (weights.array.flat[:8], weights.array))


def _only_selects(factors: _Factors) -> bool:
    """Whether each output of a matrix product is at most one input, perhaps negated."""
    weights = factors.weights
    if weights.data is None or not _only_signs(weights):
        return False
    summed_axis = 2 if factors.weights_on_left else 1
    return bool(np.count_nonzero(weights.array, summed_axis).max() <= 1)


def finite_values(weights: Node) -> Array:
    if not np.isfinite(weights.array).all():
        raise IcosaError(f"the weights {weights.name} are not all finite")
    return weights.array


def _split_constant(node: Node) -> tuple[Node, Node] | None:
    """Splits `x + c`, `x - c`, `x * c` or `x / c` into `x` and the finite constant `c`."""
    if node.op not in ("add", "sub", "mul", "div"):
        return None
    orders = (node.inputs, node.inputs[::-1]) if node.op in ("add", "mul") else (node.inputs,)
    for x, other in orders:
        if other.data is None or not np.isfinite(other.array).all():
            continue
        if node.op != "div" or other.array.all():
            return x, other
    return None


def _applied_values(node: Node, constant: Node) -> Array:
    """What `node` adds or multiplies by, with a subtraction read as a sum and a division as a product."""
    if node.op == "div":
        return 1 / constant.array
    return -constant.array if node.op == "sub" else constant.array


def _with_constant(node: Node, stage: Linear, constant: Node) -> Linear | None:
    """A bias or a single factor joins the stage. A tensor of factors does not: it is another stage of weights."""
    values = _applied_values(node, constant)
    if node.op in ("add", "sub"):
        return stage.then(lambda form: form.broadcast(node.shape).biased(values))
    if values.size == 1:
        return stage.then(partial(Form.scaled, factors=values), only_signs=False)
    return None


def _follow(node: Node, known: _Lookup) -> Linear | None:
    """Follows a value through an op that adds no weights: it only moves, negates or masks elements."""
    if node.rearranges or node.op == "neg":
        x = known(node.inputs[0])
        step = Form.negated if node.op == "neg" else partial(Form.moved, move=node.rearrange)
        return x.then(step) if x else None
    if node.op == "concat":
        return _follow_concat(node, known)
    if node.op == "select" and node.inputs[0].data is not None:
        return _follow_select(node, known)
    if node.op == "mul" and (split := _split_constant(node)):
        operand, mask = split
        x = known(operand)
        if x and _only_signs(mask):
            return x.then(lambda form: form.scaled(mask.array))
    return None


def _follow_concat(node: Node, known: _Lookup) -> Linear | None:
    parts = [x for x in map(known, node.inputs) if x]
    if len(parts) < len(node.inputs):
        return None
    axis = node.attributes["axis"]
    return combine(parts, lambda *forms: Form.concatenated(forms, axis), max(x.span for x in parts))


def _follow_select(node: Node, known: _Lookup) -> Linear | None:
    """A select with a constant condition masks each side, and adds them."""
    condition, if_true, if_false = node.inputs
    is_true = condition.array != 0
    parts = []
    for side, kept in ((if_true, is_true), (if_false, ~is_true)):
        if side.data is not None and not side.array.any():
            continue  # zeros add nothing
        x = known(side)
        if x is None:
            return None
        mask = np.broadcast_to(kept, node.shape).astype(np.float32)
        parts.append(x.then(partial(Form.scaled, factors=mask)))
    if len(parts) == 2:
        return combine(parts, partial(Form.plus, shape=node.shape), max(x.span for x in parts))
    return parts[0] if parts else None


class LinearValues:
    """`moved[node]` only moves, negates or masks its source. `weighted[node]` applies one stage of weights to it.

    The `scoring` of a codebook's search never joins the stage that made its blocks, and `lookups` are no stage at all.
    """

    def __init__(self, program: Program, scoring: Container[Node], lookups: Container[Node]) -> None:
        self.program = program
        self.gathered = GatheredWeights()
        self.moved: dict[Node, Linear] = {}
        self.weighted: dict[Node, Linear] = {}
        for node in program.nodes:
            if node.dtype != F32 or not node.inputs or node in lookups:
                continue
            if not node.size or not all(x.size for x in node.inputs):
                continue
            if moved := self._move(node):
                self.moved[node] = moved
            starts_scoring = node.op == "mul" and node in scoring and all(x not in scoring for x in node.inputs)
            continued = None if starts_scoring else self._continue_stage(node)
            if weighted := continued or self._start_stage(node):
                self.weighted[node] = weighted

    def _unweighted(self, node: Node) -> Linear:
        """`node` as a movement of an earlier value, or else as its own source."""
        return self.moved.get(node) or Linear(node, lambda: Form.identity(node.shape))

    def _move(self, node: Node) -> Linear | None:
        """`node` as a movement of an earlier value, if it is one."""
        first = node.inputs[0]
        if node.op == "reshape" and len(first.shape) <= 2 and first not in self.moved:
            return self._unweighted(first).then(lambda form: form.moved(node.rearrange), unflattened=node.shape)
        if node.op == "matmul":
            for factors in filter(_only_selects, _both_readings(node)):
                step = partial(Form.times, weights=factors.weights.array, on_left=factors.weights_on_left)
                return self._unweighted(factors.operand).then(step)
        takes_windows = node.op == "take" and node.rearranges and node.size > first.size
        if takes_windows and self._unweighted(first).shuffled:
            # Windows over a shuffled tensor, such as one padded by reflection, repeat only if it is their source.
            source = first.inputs[0] if first.op == "reshape" else first
            return Linear(source, lambda: Form.identity(first.shape).moved(node.rearrange), shuffled=True)
        found = _follow(node, self._unweighted)
        if found and node.op in ("take", "take_along", "concat"):
            return replace(found, shuffled=True)
        return found

    def _continue_stage(self, node: Node) -> Linear | None:
        """Moves, scales, biases or sums a stage that has started."""
        if followed := _follow(node, self.weighted.get):
            return followed
        if split := _split_constant(node):
            operand, constant = split
            stage = self.weighted.get(operand)
            if stage and stage.index is None:
                return _with_constant(node, stage, constant)
        if node.op in ("add", "sub"):
            return self._add(node)
        if node.op == "reduce_sum":
            return self._reduce(node)
        return None

    def _add(self, node: Node) -> Linear | None:
        left, right = node.inputs
        first, second = self.weighted.get(left), self.weighted.get(right)
        # Plain terms join a sum of plain terms. Beside weights they are a skip connection, which does not count.
        if all(x is None or x.is_plain_sum for x in (first, second)):
            first = first or self.moved.get(left)
            second = second or self.moved.get(right)
        if not first or not second:
            return None
        if node.op == "sub":
            second = second.then(Form.negated)
        return combine([first, second], partial(Form.plus, shape=node.shape), first.span + second.span)

    def _reduce(self, node: Node) -> Linear | None:
        terms = node.inputs[0]
        count = terms.size // node.size
        x = self.weighted.get(terms) or self._unweighted(terms)
        # A sum over a finished map, as in a norm or a pool, is an equal-weight sum and no part of the map.
        sums_products = terms.size > x.source.size or (terms in self.weighted and self._has_one_user(terms))
        if not sums_products:
            return None
        sums_matmul_groups = any(count == matmul.shape[0] for matmul in x.matmuls)
        if x.span <= 4 or count <= 4 or sums_matmul_groups:  # four terms may be the parts of one Hamilton product
            return x.then(partial(Form.summed, axes=node.attributes["axes"]), span=x.span * count)
        return None

    def _has_one_user(self, node: Node) -> bool:
        """Whether `node` has one user, and so has each value that it only rearranges."""
        users = self.program.users
        while len(users[node]) == 1 and node.rearranges:
            node = node.inputs[0]
        return len(users[node]) == 1

    def _start_stage(self, node: Node) -> Linear | None:
        """A product with weights: a constant, or else gathered ones (the larger operand, if both are gathered)."""
        if node.op in ("mul", "div") and (split := _split_constant(node)):
            operand, weights = split
            step = partial(Form.scaled, factors=_applied_values(node, weights))
            return self._unweighted(operand).then(step, name=weights.name, only_signs=_only_signs(weights))
        if node.op not in ("mul", "matmul"):
            return None
        for factors in sorted(_both_readings(node), key=lambda x: (x.weights.data is None, x.operand.size)):
            if stage := self._product(node, factors):
                return stage
        return None

    def _product(self, node: Node, factors: _Factors) -> Linear | None:
        """The stage that a product starts, if `factors.weights` is a constant matrix or is gathered from a table."""
        x, weights = self._unweighted(factors.operand), factors.weights
        moved_weights = self._unweighted(weights)
        read = moved_weights.source
        is_gathered = read.op == "take" and read.table.data is not None and read is not x.source
        is_matmul = node.op == "matmul"
        if not is_gathered and not (is_matmul and weights.data is not None):
            return None

        def multiply(form: Form) -> Form:
            values = finite_values(weights) if weights.data is not None else self.gathered.numbers(moved_weights)
            return form.times(values, factors.weights_on_left) if is_matmul else form.scaled(values)

        return x.then(
            multiply,
            name=read.table.name if is_gathered else weights.name,
            index=read.index if is_gathered else None,
            span=node.inputs[0].shape[2] if is_matmul else 1,
            matmuls=frozenset([node] if is_matmul else []),
            only_signs=False,
        )
