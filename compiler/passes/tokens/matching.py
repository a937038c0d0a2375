"""Finds attention in a program over a whole text, from its ops and shapes and never from a name.

%scores = matmul %queries, %keys          then constant factors, a cap by tanh, and masks or biases
%y      = matmul softmax(%scores), %values
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program, constant

MASKED = -1e4  # a bias this low leaves a key no weight
_LONGEST_CHAIN = 12  # ops between the product and its softmax


@dataclass(frozen=True)
class Term:
    """`factor * node` is added to the scores. If `hides_where` is given, `node` is a condition that hides keys."""

    node: Node
    factor: float = 1
    hides_where: bool | None = None

    def bias(self) -> Node:
        if self.hides_where is None:
            return self.node if self.factor == 1 else self.node * self.factor
        hidden, shown = constant(np.finfo(np.float32).min), constant(0.0)
        return build.select(self.node, hidden, shown) if self.hides_where else build.select(self.node, shown, hidden)


@dataclass(frozen=True)
class Scores:
    """`scale * (queries @ keys)`, or `cap * tanh` of that if there is a cap, and then the terms."""

    queries: Node  # [..., heads, tokens, width]
    keys: Node  # [..., heads, width, tokens]
    scale: float = 1
    cap: float = 0
    terms: tuple[Term, ...] = ()

    def times(self, factor: float) -> Scores:
        terms = tuple(replace(term, factor=term.factor * factor) for term in self.terms)
        if self.cap:
            return replace(self, cap=self.cap * factor, terms=terms)
        return replace(self, scale=self.scale * factor, terms=terms)

    def plus(self, term: Term) -> Scores:
        return replace(self, terms=(*self.terms, term))


def _number(node: Node) -> float | None:
    """The value of a constant whose elements are all the same."""
    if node.data is None:
        return None
    first = node.array.flat[0]
    return float(first) if (node.array == first).all() else None


def _hides(node: Node) -> bool:
    return (number := _number(node)) is not None and number <= MASKED


def _unscaled(node: Node) -> tuple[Node, float]:
    """An operand of the scores' product without its last constant factor, which would hide that heads are copies."""
    inner = node.inputs[0] if node.op == "reshape" else node
    is_product = inner.op == "mul" and inner.inputs[0].shape == inner.shape and inner.shape[-2:] == node.shape[-2:]
    if is_product and (factor := _number(inner.inputs[1])):
        return inner.inputs[0], factor
    return node, 1


def _scores(node: Node, length: int, depth: int = 0) -> Iterator[Scores]:
    """Yields each way to read `node` as scores."""
    if node.shape[-2:] != (length, length) or depth > _LONGEST_CHAIN:
        return

    def before(operand: Node) -> Iterator[Scores]:
        return _scores(operand, length, depth + 1) if operand.size == node.size else iter(())

    match node.op, node.inputs:
        case "matmul", (a, b):
            (queries, first), (keys, second) = _unscaled(a), _unscaled(b)
            yield Scores(queries, keys, first * second)
        case "reshape", (x,):
            yield from before(x)
        case "tanh", (x,):
            yield from (replace(found, cap=1) for found in before(x) if not found.cap and not found.terms)
        case "div", (x, other) if (divisor := _number(other)) and divisor > 0:
            yield from (found.times(1 / divisor) for found in before(x))
        case "select", (condition, a, b) if _hides(a) or _hides(b):
            yield from (x.plus(Term(condition, hides_where=_hides(a))) for x in before(b if _hides(a) else a))
        case "add" | "mul" | "max", (a, b):
            for x, other in ((a, b), (b, a)):
                if node.op == "add":
                    yield from (found.plus(Term(other)) for found in before(x))
                elif node.op == "mul" and (factor := _number(other)) and factor > 0:
                    yield from (found.times(factor) for found in before(x))
                elif node.op == "max" and _hides(other):
                    yield from before(x)


def _is_guard(node: Node) -> bool:
    """Whether it only replaces the weights of a row that sees no key, as exporters do."""
    if node.op != "select":
        return False
    condition, _, x = node.inputs
    if condition.data is not None:
        return not condition.array.any() and x.shape == node.shape
    return condition.op == "sub" and condition.inputs[1].op == "equal" and condition.inputs[1].inputs == (x, x)


def _softmax_input(node: Node) -> Node | None:
    """The x of which `node` is the softmax along the last axis."""
    while node.op == "reshape" or _is_guard(node):
        node = node.inputs[-1]

    def reduces(total: Node, op: str, x: Node) -> bool:
        return total.op == op and total.inputs == (x,) and total.attributes["axes"] == (len(x.shape) - 1,)

    if node.op != "div" or node.inputs[0].op != "exp" or not reduces(node.inputs[1], "reduce_sum", node.inputs[0]):
        return None
    (x,) = node.inputs[0].inputs
    return x.inputs[0] if x.op == "sub" and reduces(x.inputs[1], "reduce_max", x.inputs[0]) else x


def find_attention(program: Program, length: int) -> dict[Node, Scores]:
    """Each product of attention's weights with its values, with the scores that the weights come from."""
    found = {}
    for node in program.nodes:
        is_candidate = node.op == "matmul" and node.inputs[0].shape[1:] == (length, length)
        if is_candidate and (x := _softmax_input(node.inputs[0])) and (scores := next(_scores(x, length), None)):
            found[node] = scores
    return found
