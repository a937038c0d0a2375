"""A sum against the one-hot form of an argmax reads one element. Quantisers often decode, or find a sign, that way.

before:  %hot = equal %choice, @range    %y = matmul %hot, @codebook      (or by a scatter, or an identity's rows)
after:   %y = take @codebook, %choice

before:  %masked = mul %hot, %scores     %y = reduce_sum %masked
after:   %y = take_along %scores, %choice
"""

from typing import NamedTuple

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program, ancestors, constant, evaluate, make
from icosa.ir.types import F32

_OPS = 32  # the most that may build the one-hot rows
_VALUES = 1 << 20  # of those rows, that are tried at a time


class Lookup(NamedTuple):
    node: Node  # the product with a table, or the sum
    reads: list[Node]  # the argmax, and any factor of its one-hot rows
    terms: Node  # those rows, with that factor

    def apply(self, choice: Node, factor: Node | None = None) -> Node:
        """The same value, from the new nodes for `reads`."""
        parts, choice = [], build.reshape(choice, -1, 1)
        if factor:
            rows = build.reshape(build.broadcast(factor, self.terms.shape), choice.size, -1)
            picked = make("take_along", rows, choice, axis=1)
            parts.append(picked if picked.dtype == F32 else make("to_float", picked))
        if self.node.op == "matmul":
            table = self.node.inputs[1]
            groups, count, width = table.shape
            starts = constant(count * np.arange(groups).repeat(choice.size // groups))
            parts.append(build.take(build.reshape(table, -1, width), build.reshape(choice, -1) + starts))
        return build.reshape(parts[0] * parts[1] if parts[1:] else parts[0], *self.node.shape)


def _choice_behind(hot: Node, count: int) -> Node | None:
    """The argmax of which each `count` elements of `hot` are the one-hot form, found by trying every choice."""
    choice = next((node for node in reversed(ancestors([hot], limit=_OPS)) if node.op == "top_k"), None)
    if choice is None or (choice.shape[-1], choice.inputs[0].shape[-1], choice.size * count) != (1, count, hot.size):
        return None
    nodes = ancestors([hot], stop=[choice], limit=_OPS)
    if len(nodes) >= _OPS or any(x.op == "opaque" or (x.data is None and not x.inputs) for x in nodes):
        return None
    samples = max(8, -(-count // choice.size))
    trials = np.random.default_rng(0).permutation(samples * choice.size).reshape(samples, *choice.shape) % count
    for part in np.array_split(trials, min(samples, 1 + samples * hot.size // _VALUES)):
        try:
            found = evaluate(nodes, {choice: part})[hot]
        except IndexError:
            return None
        if not np.array_equal(found.reshape(-1, count), part.reshape(-1, 1) == np.arange(count)):
            return None
    return choice


def _lookup(node: Node) -> Lookup | None:
    terms = node.inputs[0]
    count = terms.shape[-1]
    if node.op == "matmul" and (choice := _choice_behind(terms, count)):
        return Lookup(node, [choice], terms)
    while terms.op in ("reshape", "to_float"):
        terms = terms.inputs[0]
    for hot, factor in (terms.inputs, terms.inputs[::-1]) if terms.op == "mul" else ():
        if hot.size == terms.size and (choice := _choice_behind(hot, count)):
            return Lookup(node, [choice, factor], terms)
    return None


def _sums_last_axis(node: Node) -> bool:
    if node.op == "matmul":
        return node.inputs[1].data is not None
    return node.op == "reduce_sum" and node.attributes["axes"] == (len(node.shape) - 1,)


def lookups(program: Program) -> dict[Node, Lookup]:
    sums = (node for node in program.nodes if node.dtype == F32 and node.size and _sums_last_axis(node))
    found = map(_lookup, sums) if any(node.op == "top_k" for node in program.nodes) else ()
    return {lookup.node: lookup for lookup in found if lookup}
