"""Decides from the graph how finely each float op is served, so that width is paid for only where it is needed.

A map rounds its inputs to 11 bits. So what comes from maps is `noisy`: short products and interpolated tables add
nothing that matters to its error. What also ends in maps is `absorbed`: its small elements matter to no one, so
they may share an exponent with the large. Everything else is served at least as finely as float32 would.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from icosa.ir.graph import CONST, Node, Program, ancestors
from icosa.ir.types import F32, LIMIT
from icosa.passes.searches import scoring_nodes
from icosa.quantise.weights import Exact, Quantised

_FULL_BITS, _NOISY_BITS, _FEEDBACK_BITS = LIMIT.bit_length(), 12, 14
_LARGE_OFFSET = 64  # adding more than this can put a map's noise far below the value
_LARGE_TABLE, _LONG_ROW, _COLUMN_SPREAD = 4096, 16, 2.0**8


@dataclass(frozen=True)
class Precision:
    bits: int = _FULL_BITS  # of a multiplier
    noisy: bool = False
    may_share: bool = False  # whether elements that come from a map may go on sharing exponents
    is_mapped: bool = False  # whether it is linear in a map's result, so that its small elements are only noise
    recurrent: bool = False  # whether its errors come back through state, and so can add up


FULL = Precision()


def _variables(node: Node) -> list[Node]:
    return [x for x in node.inputs if x.dtype == F32 and x.op != CONST]


def _moves(node: Node) -> bool:
    return node.rearranges or node.op == "concat"


def _is_linear(node: Node) -> bool:
    if node.op in ("mul", "div"):
        return node.inputs[1].op == CONST or (node.op == "mul" and node.inputs[0].op == CONST)
    return _moves(node) or node.op in ("add", "sub", "neg", "reduce_sum")


def _downstream(program: Program, seeds: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """The seeds, and each node that reads one of those found and `passes`."""
    found = set(seeds)
    for node in program.nodes:
        if not found.isdisjoint(node.inputs) and passes(node):
            found.add(node)
    return found


def _upstream(program: Program, seeds: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """The seeds, and the float operands of each node found that `passes`."""
    found = set(seeds)
    for node in reversed(program.nodes):
        if node in found and passes(node):
            found.update(_variables(node))
    return found


def _recurrences(program: Program) -> dict[Node, Node]:
    """Each state and each loop's carry, with its next value."""
    return program.states | {old: new for loop in program.loops.values() for old, new in loop.carried.items()}


def _mapped(program: Program, maps: set[Node]) -> set[Node]:
    """The values that are linear in one map's result, and have no exact zeros from a mask."""

    def keeps_noise(node: Node) -> bool:
        masks = node.op == "mul" and any(x.data is not None and not x.array.all() for x in node.inputs)
        return _is_linear(node) and len(_variables(node)) == 1 and not masks

    return _downstream(program, maps, keeps_noise)


def _amplified(program: Program) -> set[Node]:
    """What leads to a logarithm, a root or a divisor, element by element. Those make much of a tiny value."""
    operands = (node.inputs[node.op == "div"] for node in program.nodes if node.op in ("log", "sqrt", "pow", "div"))
    return _upstream(program, operands, lambda node: node.elementwise or _moves(node))


def _absorbed(program: Program, maps: set[Node], mapped: set[Node]) -> set[Node]:
    """The values whose every use is read by a map in the end, or is added to a map's result."""

    def absorbs(user: Node, operand: Node) -> bool:
        others = set(user.inputs) - {operand}
        is_rounded = user in maps or user.op == "attention"
        return is_rounded or (user.op in ("add", "sub") and not mapped.isdisjoint(others))

    exposed, count = set(program.results.values()), 0
    while count < len(exposed):  # again for what reaches a result through state
        count = len(exposed)
        for node in reversed(program.nodes):
            if node in exposed:
                exposed.update(x for x in node.inputs if not absorbs(node, x))
        exposed.update(following for state, following in program.states.items() if state in exposed)
    return set(program.nodes) - exposed


def _is_embedding(node: Node) -> bool:
    """Whether it reads long rows of a large table, whose columns are of similar sizes."""
    if node.op != "take" or node.dtype != F32 or (table := node.inputs[0]).data is None or table.size < _LARGE_TABLE:
        return False
    columns = np.abs(table.array).max(node.attributes["axis"])
    return bool(columns.size >= _LONG_ROW and columns.max() <= _COLUMN_SPREAD * np.median(columns))


def _adds_large_offset(node: Node) -> bool:
    constants = (x for x in node.inputs if x.data is not None)
    return node.op in ("add", "sub") and any(np.abs(x.array).max() > _LARGE_OFFSET for x in constants)


def _token_tables(program: Program) -> set[Node]:
    """A transformer's reads of weights, such as its positions. They join sums that maps and attention round."""
    if not any(node.op == "attention" for node in program.nodes):
        return set()
    reads = (node for node in program.nodes if node.op == "take" and node.dtype == F32 and node.table.op == CONST)
    return {node for node in reads if max(node.table.array.max(), -node.table.array.min()) <= _LARGE_OFFSET}


def _noisy(program: Program, sources: set[Node]) -> set[Node]:
    """A product is noisy if either factor is, and anything else if all of its operands are."""
    recurrences, states, count = _recurrences(program), set[Node](), -1
    while count < len(states):  # at first, every state that a source can reach
        count, reached = len(states), _downstream(program, sources | states, lambda _: True)
        states = {state for state, following in recurrences.items() if following in reached}
    while True:
        noisy = sources | states
        for node in program.nodes:
            operands = [x in noisy for x in _variables(node)]
            if (
                any(operands)
                and (all(operands) or node.op in ("mul", "div", "matmul", "attention"))
                and not _adds_large_offset(node)
            ):
                noisy.add(node)
        if not (exact := {state for state in states if recurrences[state] not in noisy}):
            return noisy
        states -= exact


def _feedback(program: Program) -> set[Node]:
    """The nodes on a path from a state to its own next value."""
    found: set[Node] = set()
    for state, following in _recurrences(program).items():
        found |= _downstream(program, [state], set(ancestors([following])).__contains__)
    return found


def _decays(program: Program, feedback: set[Node]) -> set[Node]:
    """Products with state itself, and their factors. One near 1 sets a time constant by its last bits."""
    kept = _downstream(program, _recurrences(program), _moves)
    products = (node for node in feedback if node.op == "mul" and not kept.isdisjoint(node.inputs))
    return _upstream(program, products, lambda node: node.elementwise or _moves(node))


def _cancelling(program: Program) -> set[Node]:
    """What leads to a difference of two products, of which one is summed, as in E[x^2] - E[x]^2."""
    products = [node for node in program.nodes if node.op in ("mul", "matmul") and len(_variables(node)) == 2]
    with_product = _downstream(program, products, _is_linear)
    with_sum = _downstream(program, (node for node in with_product if node.op in ("reduce_sum", "matmul")), _is_linear)
    differences = (
        node
        for node in program.nodes
        if node.op in ("add", "sub") and with_product.issuperset(node.inputs) and not with_sum.isdisjoint(node.inputs)
    )
    return _upstream(program, differences, _is_linear)


def _ranked(program: Program) -> set[Node]:
    """Functions whose results a top-k orders, as after a softmax. A table would flatten their differences."""

    def keeps_order(node: Node) -> bool:
        whole_rows = {x for x in _variables(node) if x.size == node.size}
        return node.op == "top_k" or _moves(node) or (node.elementwise and len(whole_rows) == 1)

    found = _upstream(program, (node for node in program.nodes if node.op == "top_k"), keeps_order)
    return {node for node in found if keeps_order(node)}


class Precisions:
    """Gives each node's precision. `embeddings` are the reads of tables that can be stored in 16 bits."""

    def __init__(self, program: Program, snaps: Mapping[Node, Quantised] | None = None) -> None:
        """Without `snaps`, every map is taken to be plain pairs. An exact map counts as ordinary arithmetic."""
        self._snaps = snaps or {}
        served = {x: self._snaps.get(x.weights) for x in program.nodes if x.op == "quaternion_map"}
        maps = {node for node, weights in served.items() if not isinstance(weights, Exact)}
        absorbing = {node for node, weights in served.items() if not (weights and weights.reads_small_values)}
        self._mapped, self._feedback = _mapped(program, maps), _feedback(program)
        self._amplified = _amplified(program)
        self._absorbed = _absorbed(program, absorbing, self._mapped) - (self._amplified - self._mapped)
        self.embeddings = {node for node in self._absorbed if _is_embedding(node)}
        self._noisy = _noisy(program, {*maps, *self.embeddings, *_token_tables(program)})
        self._delicate = _decays(program, self._feedback) | _cancelling(program) | _ranked(program)
        self._delicate |= scoring_nodes(program)

    def is_mapped(self, node: Node) -> bool:
        """Whether it is linear in one map's result."""
        return node in self._mapped

    def rounds_rows(self, node: Node) -> bool:
        """Whether it is a map that only rounds each row of its input, which may therefore share an exponent."""
        if node.op != "quaternion_map":
            return False
        return node.weights not in self._snaps or self._snaps[node.weights].reads_rows_as_they_are

    def is_noisy(self, node: Node) -> bool:
        return node in self._noisy

    def keeps_small_values(self, node: Node) -> bool:
        """Whether an element matters even when it is far smaller than the others."""
        return node in self._amplified or node not in self._absorbed

    def __getitem__(self, node: Node) -> Precision:
        recurrent = node in self._feedback
        if node not in self._noisy:
            return Precision(may_share=node in self._absorbed, recurrent=recurrent)
        shared = Precision(may_share=node in self._absorbed, is_mapped=node in self._mapped, recurrent=recurrent)
        if node in self._delicate:
            return shared
        return replace(shared, bits=_FEEDBACK_BITS if recurrent else _NOISY_BITS, noisy=True)
