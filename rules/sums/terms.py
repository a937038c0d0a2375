"""Takes one element of a sum apart into its terms, and finds what each term is a function of."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from icosa.ir.graph import CONST, Node, Program
from icosa.ir.types import Array
from icosa.rules.nonlinear.one_input import is_affine, variables
from icosa.rules.sums import elements

SUMS = ("add", "sub", "reduce_sum")
_FUNCTION_OPS = 24  # how far back a term's function is followed
_MOST_GROUPS = 4096
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Terms(NamedTuple):
    """Some elements of one node, each of which is added to the sum with a weight."""

    node: Node
    places: Array
    weights: Array


def _has_weights(node: Node) -> bool:
    return all(x.data is not None for x in node.inputs if x.op == CONST)


def is_linear(node: Node) -> bool:
    """Whether each element is a weighted sum of elements of its operands. Windows and copies start a new stage."""
    copies = node.rearranges and node.size > node.inputs[0].size
    linear = node.op in (*SUMS, "concat") or is_affine(node)
    return linear and not copies and _has_weights(node) and all(x.size for x in node.inputs)


def _constants(node: Node, places: Array) -> list[Array]:
    return [x.array.flat[elements.broadcast_from(x, node, places)] for x in node.inputs if x.op == CONST]


def operand_terms(terms: Terms) -> Iterator[Terms]:
    """One step back through a node that `is_linear`."""
    node, places, weights = terms
    if node.rearranges:
        yield Terms(node.inputs[0], elements.moved_from(node, places), weights)
    elif node.op == "concat":
        yield from (Terms(x, own, weights[inside]) for x, inside, own in elements.joined_from(node, places))
    elif node.op == "reduce_sum":
        summed = elements.summed_from(node, places)
        yield Terms(node.inputs[0], summed.ravel(), weights.repeat(summed.shape[1]))
    else:
        with np.errstate(all="ignore"):
            for factors in _constants(node, places) if node.op in ("mul", "div") else ():
                weights = weights * factors if node.op == "mul" else weights / factors
        for position, x in enumerate(node.inputs):
            negated = node.op == "neg" or (node.op == "sub" and position == 1)
            if x.op != CONST:
                yield Terms(x, elements.broadcast_from(x, node, places), -weights if negated else weights)


def _reads(node: Node, earlier: Node) -> bool:
    pending, seen = [node], {node}
    for value in pending:
        fresh = {x for x in value.inputs if x.serial >= earlier.serial} - seen
        seen |= fresh
        pending += fresh
    return earlier in seen


class Sums:
    """Opens the partial sums of a program. One that something else is computed from, as a residual is, stays whole."""

    def __init__(self, program: Program, closed: Container[Node]) -> None:
        self.program, self.closed = program, closed
        self.opened: set[Node] = set()

    def is_private(self, node: Node) -> bool:
        """Whether it has one use, or is only cut into parts."""
        users = self.program.users[node]
        return len(users) == 1 or all(x.rearranges and x.size < node.size for x in users)

    def _opens(self, node: Node, user: Node) -> bool:
        if node in self.closed or not is_linear(node):
            return False
        if self.is_private(node):
            return True
        running = node.op in ("add", "sub") and user.op in ("add", "sub") and user.inputs[0] is not user.inputs[1]
        return running and not any(_reads(x, node) for x in user.inputs if x is not node)

    def _terms(self, total: Node, place: Array) -> Iterator[Terms]:
        pending = [Terms(total, place, np.ones(1))]
        while pending:
            whole = pending.pop()
            self.opened.add(whole.node)
            for node, places, weights in operand_terms(whole):
                if (kept := weights != 0).any():
                    part = Terms(node, places[kept], weights[kept])
                    if self._opens(node, whole.node):
                        pending.append(part)
                    else:
                        yield part

    def terms(self, total: Node, place: Array) -> list[Terms]:
        return list(islice(self._terms(total, place), _MOST_GROUPS))


@dataclass(frozen=True)
class Function:
    """Each term as a function of one element of `source`. Terms that use equal constants have equal hashes."""

    source: Node
    places: Array
    factors: Array  # a hash of the constants that multiply, and of the tables that are read
    offsets: Array  # and of all other constants
    nodes: frozenset[Node] = frozenset()
    outermost: Node | None = None  # the last op that is not affine
    is_shared: bool = False  # whether an element of the source meets several constants, for several sums

    @staticmethod
    def identity(source: Node, places: Array) -> Function:
        return Function(source, places, *np.zeros((2, len(places)), np.uint64))

    def has_input_of(self, other: Function) -> bool:
        return self.source is other.source and np.array_equal(self.places, other.places)


def _hashed(parts: list[Array]) -> Array:
    result = parts[0]
    for part in parts[1:]:
        bits = part if part.dtype == np.uint64 else part.astype(np.float64).view(np.uint64)
        result = (result ^ (result >> np.uint64(29))) * _MIXER + bits
    return result


class Functions:
    """Follows terms back through moves, elementwise ops and tables, for as long as each has a single input."""

    def __init__(self) -> None:
        self._known: dict[tuple[Node, bytes], Function] = {}

    def of(self, node: Node, places: Array, depth: int = _FUNCTION_OPS) -> Function:
        if (key := (node, places.tobytes())) not in self._known:
            found = self._traced(node, places, depth - 1) if depth and node.size and _has_weights(node) else None
            self._known[key] = found or Function.identity(node, places)
        return self._known[key]

    def operand(self, node: Node, x: Node, places: Array, depth: int = _FUNCTION_OPS) -> Function:
        """That of an operand, for these places of `node`. What precedes a copy is an earlier stage, and is left out."""
        if node.op == "take" and not node.rearranges:
            return self.of(x, elements.index_of(node, places), depth)
        own = elements.moved_from(node, places) if node.rearranges else elements.broadcast_from(x, node, places)
        found = self.of(x, own, depth)
        return replace(Function.identity(found.source, found.places), is_shared=True) if x.size < node.size else found

    def _traced(self, node: Node, places: Array, depth: int) -> Function | None:
        is_read = elements.is_table_read(node)
        if not (node.rearranges or node.elementwise or is_read):
            return None
        parts = [self.operand(node, x, places, depth) for x in variables(node)]
        if not parts or not all(map(parts[0].has_input_of, parts)):
            return None
        factors, offsets = [x.factors for x in parts], [x.offsets for x in parts]
        if is_read:
            factors.append(np.full(len(places), node.inputs[0].serial))
        elif node.elementwise:
            (factors if node.op in ("mul", "div", "pow") else offsets).extend(_constants(node, places))
        return replace(
            parts[0],
            factors=_hashed(factors),
            offsets=_hashed(offsets),
            nodes=frozenset([node]).union(*(x.nodes for x in parts)),
            outermost=parts[0].outermost if is_affine(node) else node,
            is_shared=any(x.is_shared for x in parts),
        )
