"""Dense sums that are no map and no single op: they are judged term by term, on sample elements.

The terms may be products of activations, functions with weights of their own inside, or taps of a filter that slides
along the channels. They may be added by any mix of reductions and separate adds.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence

import numpy as np

from icosa.ir.graph import CONST, INPUT, Node, Program
from icosa.ir.types import F32, Array, Share
from icosa.rules.findings import Finding
from icosa.rules.nonlinear.one_input import is_affine, variables
from icosa.rules.sums import elements
from icosa.rules.sums.terms import SUMS, Function, Functions, Sums, Terms, is_linear, operand_terms
from icosa.rules.sums.threshold import Threshold

_CHANNEL_OPS = 64  # how far back the value that defines the channels may lie


def _is_product(node: Node) -> bool:
    return node.op in ("mul", "div", "matmul") and all(x.op != CONST for x in node.inputs)


def _most_terms(program: Program) -> dict[Node, int]:
    """An upper bound on each node's terms, so that short sums need not be opened."""
    counts: dict[Node, int] = {}
    for node in program.nodes:
        if node.op == "matmul":
            counts[node] = node.inputs[0].shape[2]
        elif not is_linear(node):
            counts[node] = int(node.dtype == F32 or _is_product(node) or elements.is_table_read(node))
        elif node.op == "reduce_sum":
            counts[node] = counts[node.inputs[0]] * (node.inputs[0].size // node.size)
        else:
            parts = [counts[x] for x in variables(node)]
            counts[node] = sum(parts) if node.op in SUMS else max(parts, default=0)
    return counts


def _measures_size(node: Node | None) -> bool:
    """Whether it is the last op of a term of a norm or a distance: an absolute value, a square or a comparison."""
    if node is None:
        return False
    if node.op == "pow":
        return node.inputs[1].data is not None and bool(np.isin(node.inputs[1].array, (1, 2)).all())
    if node.op == "max":
        return len(variables(node)) == 2
    return node.op in ("abs", "equal", "less") or (node.op == "mul" and node.inputs[0] is node.inputs[1])


def _reach(functions: Sequence[Function]) -> Share:
    """How many inputs the terms read, out of those along the axes in which they differ."""
    read = defaultdict(list)
    for function in functions:
        read[function.source].append(function.places)
    part = whole = 0
    for source, parts in read.items():
        places, shape = np.unique(np.concatenate(parts)), source.shape or (1,)
        sizes = [n for n, along in zip(shape, np.unravel_index(places, shape), strict=True) if np.ptp(along)]
        part, whole = part + len(places), whole + math.prod(sizes or shape[-1:])
    return Share(part, whole)


def _differ_by_input(functions: Sequence[Function], hashes: Sequence[Array], few: float) -> bool:
    """Whether inputs meet different constants. A few sources, each with the same ones throughout, do not."""
    totals: dict[Node, Counter[int]] = defaultdict(Counter)
    for function, own in zip(functions, hashes, strict=True):
        for place, value in zip(function.places.tolist(), own.tolist(), strict=True):
            totals[function.source][place] += value
    distinct = [set(by_place.values()) for by_place in totals.values()]
    return any(len(values) > 1 for values in distinct) or len(set[int]().union(*distinct)) > few


def _channels(terms: Terms, states: Container[Node]) -> Iterator[Terms]:
    """The values behind the terms whose last axis is known to hold channels, with channels in place of places."""
    pending = [terms]
    for _ in range(_CHANNEL_OPS):
        if not pending:
            return
        node, places, weights = pending.pop()
        is_flat_input = node.op == INPUT and 1 <= len(node.shape) <= 2 and node not in states
        is_embedding = elements.is_table_read(node) and node.attributes["axis"] < len(node.inputs[0].shape) - 1
        if is_flat_input or is_embedding or node.op == "quaternion_map":
            yield Terms(node, places % node.shape[-1], weights)
        elif node.rearranges or node.op == "concat":
            pending += operand_terms(Terms(node, places, weights))
        elif node.elementwise and variables(node):
            widest = max(variables(node), key=lambda x: x.size)
            pending.append(Terms(widest, elements.broadcast_from(widest, node, places), weights))


def _map_terms(node: Node) -> Terms:
    """Those of a static map's fullest output, in its central row."""
    x, weights, route = node.inputs
    output = int(np.count_nonzero(weights.array, (1, 2)).argmax())
    blocks = weights.array[output]
    sizes = blocks if node.attributes["components"] == 1 else np.abs(blocks).sum(1, keepdims=True).repeat(4, 1)
    columns = 4 * route.array[output * len(route.array) // len(weights.array)][:, None] + np.arange(4)
    return Terms(x, x.shape[0] // 2 * x.shape[1] + columns[sizes != 0], sizes[sizes != 0])


class _Judge:
    """Each method that takes a sum's terms says why they are dense, if they are."""

    def __init__(self, program: Program, threshold: Threshold, reported: Container[Node]) -> None:
        self.program, self.threshold, self.reported = program, threshold, reported
        self.sums, self.functions = Sums(program, reported), Functions()

    def _is_private(self, terms: Terms, nodes: frozenset[Node]) -> bool:
        """Whether the nodes are computed for this sum alone. If not, they are an activation that it only adds up."""
        users = self.program.users
        return all(self.sums.is_private(x) or (x is not terms.node and nodes.issuperset(users[x])) for x in nodes)

    def _factors(self, product: Node, places: Array) -> list[Function]:
        if product.op != "matmul":
            return [self.functions.operand(product, x, places) for x in product.inputs]
        (a, b), (group, row, column) = product.inputs, np.unravel_index(places[:, None], product.shape)
        inner = np.arange(a.shape[2])
        rows, columns = (group, row, inner), (group, inner, column)
        return [self.functions.of(x, np.ravel_multi_index(at, x.shape).ravel()) for x, at in ((a, rows), (b, columns))]

    def products(self, groups: Sequence[Terms], functions: Sequence[Function]) -> str | None:
        pairs: set[frozenset[tuple[Node, int]]] = set()
        for terms, function in zip(groups, functions, strict=True):
            product = function.source
            if not _is_product(product) or product in self.reported or function.is_shared:
                continue
            if not _measures_size(function.outermost) and self._is_private(terms, function.nodes | {product}):
                factors = ([(x.source, n) for n in x.places.tolist()] for x in self._factors(product, function.places))
                pairs.update(frozenset((a, b)) for a, b in zip(*factors, strict=True) if a != b)
        # A factor that the terms share makes them one product, of that factor and a plain sum.
        count = len(pairs) + 1 - max(Counter(factor for pair in pairs for factor in pair).values(), default=1)
        return f"it sums {len(pairs)} products of two activations" if count > self.threshold.terms else None

    def _has_own_weights(self, curved: Sequence[tuple[Terms, Function]]) -> bool:
        """Whether constants inside the terms weight each input, unlike those of a norm, a distance or a bias."""
        functions, few = [function for _, function in curved], self.threshold.terms
        hashes = [x.factors for x in functions], [x.offsets for x in functions]
        factors, offsets = (elements.varies(np.concatenate(x)) and _differ_by_input(functions, x, few) for x in hashes)
        if not factors and not offsets:
            return False
        if any(elements.is_table_read(x) for function in functions for x in function.nodes):
            return True
        is_plain = not elements.varies(np.concatenate([terms.weights for terms, _ in curved]))
        is_norm = is_plain and all(_measures_size(x.outermost) for x in functions)
        if any(x.is_shared for x in functions):
            return factors or not is_norm
        across_channels = elements.varies(np.concatenate([x.places % (x.source.shape or (1,))[-1] for x in functions]))
        is_private = all(self._is_private(terms, function.nodes) for terms, function in curved)
        return factors and not is_norm and is_private and across_channels

    def own_functions(self, groups: Sequence[Terms], functions: Sequence[Function]) -> str | None:
        curved = [
            (terms, function)
            for terms, function in zip(groups, functions, strict=True)
            if function.outermost and (terms.node.dtype == F32 or elements.is_table_read(function.outermost))
        ]
        if not curved or not self._has_own_weights(curved):
            return None
        part, whole = _reach([function for _, function in curved])
        if not self.threshold.is_dense(part, part, whole):
            return None
        return self.threshold.reach(part, whole, "inputs, each through a function of its own")

    def filters(self, groups: Sequence[Terms], _: Sequence[Function]) -> str | None:
        taps: dict[Node, Array] = {}
        for terms in groups:
            for origin, channels, weights in _channels(terms, self.program.states):
                np.add.at(taps.setdefault(origin, np.zeros(origin.shape[-1])), channels, weights)
        for weights in taps.values():
            part, usual = int(np.count_nonzero(weights)), np.unique_counts(weights[weights != 0]).counts.max(initial=0)
            is_plain = part - usual < self.threshold.terms / 2  # a mean, with at most a few terms beside it
            if not is_plain and self.threshold.is_dense(part, part, len(weights)):
                return self.threshold.reach(part, len(weights), "input channels, by a filter that slides along them")
        return None

    def of_map(self, node: Node) -> str | None:
        groups = [_map_terms(node)]
        functions = [self.functions.of(*groups[0][:2])]
        if functions[0].is_shared and (message := self.own_functions(groups, functions)):
            return message
        return self.filters(groups, functions) if node.attributes["fan_in"].part <= 1 else None

    def of_sum(self, node: Node) -> str | None:
        for place in elements.samples(node):
            if groups := self.sums.terms(node, place):
                functions = [self.functions.of(terms.node, terms.places) for terms in groups]
                for check in (self.products, self.own_functions, self.filters):
                    if message := check(groups, functions):
                        return message
        return None


def findings(program: Program, threshold: Threshold, reported: Container[Node]) -> Iterator[Finding]:
    """`reported` are the sums that are already known to be dense."""
    judge, counts, found = _Judge(program, threshold, reported), _most_terms(program), []
    for node in reversed(program.nodes):
        if node in reported or node in judge.sums.opened or not node.size:
            continue
        message = None
        if node.op == "quaternion_map" and node.inputs[2].data is not None:
            message = judge.of_map(node) if node.attributes["terms"] > threshold.terms else None
        elif node.op in SUMS and is_linear(node) and not is_affine(node) and counts[node] > threshold.terms:
            message = judge.of_sum(node)
        if message:
            found.append(Finding("dense-contraction", message, (node.location,)))
    return reversed(found)
