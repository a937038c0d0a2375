"""Products that are spelled as shifts and adds, as in an exported program, and the sums that they go into.

A float is served as a mantissa and an exponent. Following only the mantissas shows what is multiplied and added, but
not at what scale, so what looks unlawful here is `unverified`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icosa.ir.graph import CONST, Node, Program
from icosa.ir.types import F32, Array
from icosa.rules.findings import Finding
from icosa.rules.nonlinear.one_input import variables
from icosa.rules.sums import elements

_DEGREE = 8  # a polynomial of a higher degree can follow an exponential or a banned function
_BIT_OPS = 32  # the most that build one term of a sum over bits


def bit_operands(node: Node) -> list[Node] | None:
    """The operands of a sum over their bits, such as a product. Each of its terms reads the same elements of them."""
    if node.op != "reduce_sum" or node.dtype == F32 or len(node.attributes["axes"]) != 1:
        return None
    axis = node.attributes["axes"][0] - len(node.shape)
    by_bit, operands = list(node.inputs), []
    for x in by_bit:
        keeps_axes = x.elementwise or (x.op == "reshape" and x.shape == x.inputs[0].shape)
        if not keeps_axes or len(by_bit) > _BIT_OPS:
            return None
        for y in variables(x):
            if len(y.shape) < -axis or y.shape[axis] == 1:
                operands.append(y)  # twice, in a square
            elif y not in by_bit:
                by_bit.append(y)
    return operands


def is_compiled(program: Program) -> bool:
    """Whether it has no floats, and computes with sums over bits instead."""
    return all(node.dtype != F32 for node in program.nodes) and any(map(bit_operands, program.nodes))


def carried(node: Node) -> list[Node]:
    """The operands whose size a node passes on. Conditions, comparisons and shift amounts only steer."""
    if node.op in ("less", "equal"):
        return []
    operands = node.inputs[:1] if node.rearranges or node.op in ("shl", "shr") else node.inputs[node.op == "select" :]
    return [x for x in operands if x.op != CONST]


@dataclass(frozen=True)
class _Mantissa:
    """What a value is computed from, element by element."""

    roots: frozenset[Node] = frozenset()
    degree: int = 0  # as a polynomial in them
    has_product: bool = False  # of two different activations, that no square or sum has followed

    @cached_property
    def has_table(self) -> bool:
        return any(map(elements.is_table_read, self.roots))


def _joined(parts: list[_Mantissa]) -> _Mantissa:
    if len(parts) == 1:
        return parts[0]
    roots = frozenset[Node]().union(*(x.roots for x in parts))
    return _Mantissa(roots, max((x.degree for x in parts), default=0), any(x.has_product for x in parts))


class _Mantissas:
    def __init__(self) -> None:
        self.values: dict[Node, _Mantissa] = {}
        self.operands: dict[Node, list[Node]] = {}  # of every node that passes sizes on
        self.products: set[Node] = set()  # of two different activations, or of one and a matrix of weights

    def _product(self, node: Node, a: Node, b: Node) -> _Mantissa:
        lesser, greater = sorted((self.values[a], self.values[b]), key=lambda x: len(x.roots))
        if a.size == b.size == node.size:
            if lesser.roots == greater.roots:
                return _Mantissa(greater.roots, lesser.degree + greater.degree)
            if lesser.roots < greater.roots and greater.has_table:  # as when a table is interpolated
                return _Mantissa(greater.roots, 1)
        self.products.add(node)
        return _Mantissa(frozenset([node]), 1, has_product=True)

    def add(self, node: Node) -> _Mantissa:
        operands, own = bit_operands(node), frozenset([node])
        if operands is None and (node.elementwise or node.rearranges or node.op == "concat"):
            operands = carried(node)
        if elements.is_table_read(node) and len(node.inputs[0].shape) == 1:
            value = _Mantissa(own | self.values[node.inputs[1]].roots, 1)
        elif operands is None or node.dtype == F32:
            value = _Mantissa(own, 1)
        elif node.op == "reduce_sum" and len(operands) == 2:
            value = self._product(node, *operands)
        elif node.op == "reduce_sum" and len(operands) == 1 and node.size > operands[0].size:  # each meets many weights
            self.products.add(node)
            value = _Mantissa(own, self.values[operands[0]].degree, has_product=True)
        else:
            value = _joined([self.values[x] for x in operands])
            if not node.elementwise and node.op not in ("reshape", "reduce_sum"):  # these are other elements
                value = _Mantissa(own, value.degree, value.has_product)
        if operands is not None:
            self.operands[node] = operands
        self.values[node] = value
        return value

    def _steps(self, node: Node, places: Array) -> list[tuple[Node, Array]]:
        if node.rearranges:
            return [(node.inputs[0], elements.moved_from(node, places))]
        if node.op == "concat":
            return [(x, own) for x, _, own in elements.joined_from(node, places)]
        return [(x, elements.broadcast_from(x, node, places)) for x in self.operands[node]]

    def sums_products(self, total: Node, most: float) -> bool:
        """Whether it adds more than `most` products, all of whose variable factors change from term to term."""
        pending = [(total.inputs[0], elements.summed_from(total, elements.samples(total)[-1])[0])]
        seen: set[Node] = set()
        for node, places in pending:
            if node not in seen and self.values[node].has_product:
                seen.add(node)
                steps = [(x, own) for x, own in self._steps(node, places) if len(np.unique(own)) > most]
                if node in self.products and len(steps) == len(self.operands[node]):
                    return True
                pending += steps
        return False


def findings(program: Program, dense_terms: float) -> Iterator[Finding]:
    if not any(map(bit_operands, program.nodes)):
        return
    mantissas = _Mantissas()
    for node in program.nodes:
        is_high = mantissas.add(node).degree > _DEGREE
        if is_high and all(mantissas.values[x].degree <= _DEGREE for x in mantissas.operands[node]):
            message = f"a polynomial of degree over {_DEGREE} in integer form may follow a banned function"
            yield Finding("unverified", message, (node.location,))
        is_sum = node.op == "reduce_sum" and node.size and node not in mantissas.operands
        if is_sum and mantissas.sums_products(node, dense_terms):
            message = "a long sum of products in integer form may be a dense contraction"
            yield Finding("unverified", message, (node.location,))
