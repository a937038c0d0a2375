"""D23: finds a normalised exponential by what each part of it computes.

Each exponential is swept over many octaves, and what follows it is evaluated. Where terms that are still a power of
it are added, the sum is swept in turn. A value that then follows the sum's reciprocal or logarithm is a finding.
"""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property

import numpy as np

from icosa.ir.chains import chain_sources
from icosa.ir.graph import CONST, Node, Program, ancestors
from icosa.ir.ops import OPS
from icosa.ir.types import F32, Array
from icosa.rules.findings import Finding
from icosa.rules.nonlinear import growth
from icosa.rules.nonlinear.exponentials import Exponentials
from icosa.rules.nonlinear.one_input import Chains, is_affine, variables
from icosa.rules.sums import elements

type Curves = dict[Node, Array]  # a node's values as each earlier node is swept, and the others are held
TRAINING = "training"  # the stage of a program that lists every value as an output
_ORIGINS = 4  # the most swept nodes that one value is followed for
_GATHERING = ("concat", "update", "carry", "end_loop", "after", "opaque")  # their result may hold any operand
_NEARBY = 8  # ops searched for a state
_EPSILON = 1e-2  # a term with no larger factor than this only guards against zero


def _typed(node: Node, values: Array) -> Array:
    with np.errstate(all="ignore"):
        return values.astype(np.float64 if node.dtype == F32 else np.int64)


def _swept(node: Node) -> Curves:
    return {node: _typed(node, growth.SWEEP)}


def _held(node: Node) -> Array:
    """The value of an operand that is not swept: a constant's largest element, or else 1."""
    value = node.array.flat[np.abs(node.array).argmax()] if node.data is not None and node.size else 1
    return _typed(node, np.array(value))


def _evaluated(node: Node, swept: Mapping[Node, Array]) -> Array:
    """An elementwise op on its swept operands. A mask that is not swept lets them through."""
    if node.op == "select" and node.inputs[0] not in swept:
        return max(swept.values(), key=growth.is_power)
    operands = (swept[x] if x in swept else _held(x) for x in node.inputs)
    with np.errstate(all="ignore"):
        return _typed(node, OPS[node.op].meaning(*operands, **node.attributes))


def _read_from_table(node: Node, index: Array) -> Array:
    entries = np.moveaxis(node.inputs[0].array, node.attributes["axis"], 0)
    return np.asarray(entries.reshape(len(entries), -1)[index.clip(0, len(entries) - 1), 0])


def _followed(node: Node, curves: Mapping[Node, Curves]) -> Curves:
    """A node's curves, from those of its operands."""
    first = node.inputs[0]
    if node.elementwise:
        origins = {origin for x in node.inputs for origin in curves.get(x, ())}
        return {
            origin: _evaluated(node, {x: curves[x][origin] for x in node.inputs if origin in curves.get(x, ())})
            for origin in sorted(origins, key=lambda x: -x.serial)[:_ORIGINS]
        }
    if node.op in ("reshape", "broadcast"):
        return curves[first]
    if node.op in ("take", "take_along") and first.data is not None and first.size:
        return {origin: _read_from_table(node, index) for origin, index in curves[node.inputs[1]].items()}
    if node.rearranges or node.op in ("take", "take_along", "reduce_max", *_GATHERING):
        moved = node.inputs if node.op in _GATHERING else [first]
        found = [curve for x in moved for curve in curves.get(x, {}).values()]
        # These are other elements than their operand's, so they are swept apart from it.
        return {node: _typed(node, max(found, key=growth.is_power))} if found else {}
    return {}


def _adds_with_one_sign(product: Node, terms: Node) -> bool:
    """Whether some output of a matrix product may be a total of `terms`. Weights of both signs give no total."""
    on_left = terms is product.inputs[0]
    weights = product.inputs[on_left]
    if weights.data is None:
        return True
    positive, negative = ((sign * weights.array > 0).any(2 - on_left) for sign in (1, -1))
    return bool((positive != negative).any())


def _is_shifted_pair(node: Node) -> bool:
    """`exp(min(a, b) - max(a, b))`: with 1 added, it is a sum of two exponentials after the max step."""
    if node.op != "exp" or node.inputs[0].op != "sub":
        return False
    lesser, greater = ({x.op for x in ancestors([side], limit=4)} for side in node.inputs[0].inputs)
    return "min" in lesser and "max" in greater


def _is_epsilon(term: Node, total: Node) -> bool:
    """Whether a run-time term is a single number, or is scaled to be tiny."""
    if term.size == 1 < total.size:
        return True
    return term.op in ("mul", "div") and is_affine(term) and bool(abs(_evaluated(term, {})) <= _EPSILON)


class _Sweeps:
    """The curves of every value against the exponentials and against the sums that it follows."""

    def __init__(self, program: Program, chains: Chains) -> None:
        self.program, self.chains, self.sources = program, chains, chain_sources(program)
        self.of_exponentials: dict[Node, Curves] = {}
        self.of_sums: dict[Node, Curves] = {}

    def _is_term(self, node: Node) -> bool:
        """Whether it is an exponential, or a partial sum of them."""
        exponential = any(map(growth.is_power, self.of_exponentials.get(node, {}).values()))
        return exponential or any(map(growth.is_proportional, self.of_sums.get(node, {}).values()))

    def _is_negative(self, term: Node) -> bool:
        return any(curve[-1] < 0 for curve in self.of_exponentials[term].values())

    def _is_common_factor(self, total: Node) -> bool:
        """Whether every term of a `reduce_sum` has the same exponential, as with a temperature of `exp(t)`."""
        terms = total.inputs[0]
        if terms in self.of_sums or terms.size <= total.size or not total.size:
            return False
        pending, seen = [(terms, elements.summed_from(total, np.arange(1))[0])], {terms}
        for node, places in pending:
            joins_state = node.op == "select" and any(x in self.program.states for x in node.inputs)
            if joins_state or node in self.of_exponentials[node]:  # a state holds the terms of earlier steps
                return False
            for x in set(node.inputs) & self.of_exponentials.keys() - seen:
                own = places if node.op == "reshape" else elements.broadcast_from(x, node, places)
                if elements.varies(own):
                    seen.add(x)
                    pending.append((x, own))
        return True

    @cached_property
    def _twins(self) -> dict[Node, Node]:
        """For each node, the first that is spelled alike. A sum that is computed twice is swept as one."""
        twins: dict[Node, Node] = {}
        first: dict[Hashable, Node] = {}
        for node in self.program.nodes:
            key: Hashable = node
            if node.inputs and node.op != "opaque":
                key = node.op, *map(twins.get, node.inputs), *node.attributes.items()
            elif node.data is not None and node.size == 1:
                key = node.type, node.array.item()
            twins[node] = first.setdefault(key, node)
        return twins

    def _is_sum(self, node: Node) -> bool:
        if node.op == "reduce_sum":
            return self._is_term(node.inputs[0]) and not self._is_common_factor(node)
        if node.op == "matmul":
            return any(self._is_term(x) and _adds_with_one_sign(node, x) for x in node.inputs)
        if node.op == "sub":  # of a negated term
            both = all(x in self.of_exponentials and self._is_term(x) for x in node.inputs)
            return both and node not in self.sources and len(set(map(self._is_negative, node.inputs))) == 2
        if node.op != "add":
            return False
        if is_affine(node):
            return _is_shifted_pair(variables(node)[0])
        terms = [x for x in node.inputs if x in self.of_exponentials and self._is_term(x)]
        if len(terms) != 1:
            return bool(terms) and node not in self.sources
        other = node.inputs[terms[0] is node.inputs[0]]
        nearby = ancestors([other], limit=_NEARBY)
        return any(x in self.program.states or x.op == "carry" for x in nearby)  # a running total

    def _keeps_exponentials(self, node: Node) -> bool:
        """A factor or a mask does. Another function of the same input, or another term, makes something else."""
        if node.op not in ("add", "sub", "select"):
            return True
        operands = node.inputs[node.op == "select" :]
        others = [x for x in operands if x.op != CONST and x not in self.of_exponentials]
        if node in self.sources:
            return not others
        return node.op == "select" or all(x not in self.of_sums and _is_epsilon(x, node) for x in others)

    def _is_inside_function(self, node: Node, total: Node) -> bool:
        """Whether it only joins other functions of the same sum, as the root does in `s * rsqrt(1 + s * s)`."""
        users = self.program.users[node]
        is_result = self.program.stage != TRAINING and node in self.program.outputs.values()
        joins = (len(set(variables(x))) > 1 and total in self.chains.dominators.get(x, ()) for x in users)
        return bool(users) and not is_result and all(joins)

    def follow(self, node: Node) -> str | None:
        """Evaluates a node. If it normalises by a sum, this says how, and the node is followed no further."""
        after_sum = any(x in self.of_sums for x in node.inputs)
        after_exponential = any(x in self.of_exponentials for x in node.inputs)
        curves = _followed(node, self.of_sums) if after_sum else {}
        for total, curve in () if is_affine(node) else curves.items():
            if growth.is_reciprocal(curve) and not self._is_inside_function(node, total):
                return "exponentials are divided by their sum"
            if growth.is_logarithm(curve):
                return "it takes the logarithm of a sum of exponentials"
        if (after_sum or after_exponential) and self._is_sum(node):
            curves = _swept(self._twins[node])
        if curves:
            self.of_sums[node] = curves
        if after_exponential and self._keeps_exponentials(node) and (curves := _followed(node, self.of_exponentials)):
            self.of_exponentials[node] = curves
        return None


def findings(program: Program, chains: Chains, exponentials: Exponentials) -> Iterator[Finding]:
    sweeps = _Sweeps(program, chains)
    for node in program.nodes:
        if message := sweeps.follow(node):
            yield Finding("softmax", message, (node.location,))
        elif exponentials.includes(node):
            sweeps.of_exponentials[node] = _swept(node)
