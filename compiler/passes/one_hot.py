"""A sum against the one-hot form of an argmax reads one element. Quantisers often decode, or find a sign, that way.

before:  %hot = equal %choice, @range    %y = matmul %hot, @codebook      (or by a scatter, or an identity's rows)
after:   %y = take @codebook, %choice

before:  %masked = mul %hot, %scores     %y = reduce_sum %masked
after:   %y = take_along %scores, %choice
"""

import math
from typing import NamedTuple

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program, constant, evaluate, make
from icosa.ir.types import F32
from icosa.passes.trials import nearest_top_k, ops_between

_ONE_HOT_OPS = 32  # the most ops that may build the one-hot rows from the argmax
_TRIAL_VALUES = 1 << 20  # the most elements of those rows to evaluate at a time


class Lookup(NamedTuple):
    node: Node  # the product with a table, or the sum
    reads: list[Node]  # the argmax, and any factor of its one-hot rows
    terms: Node  # those rows, with that factor

    def _chosen_factors(self, choice: Node, factor: Node) -> Node:
        rows = build.reshape(build.broadcast(factor, self.terms.shape), choice.size, -1)
        picked = make("take_along", rows, choice, axis=1)
        return picked if picked.dtype == F32 else make("to_float", picked)

    def _chosen_table_rows(self, choice: Node) -> Node:
        table = self.node.inputs[1]
        groups, count, width = table.shape
        group_starts = constant(count * np.arange(groups).repeat(choice.size // groups))
        return build.take(build.reshape(table, -1, width), build.reshape(choice, -1) + group_starts)

    def apply(self, choice: Node, factor: Node | None = None) -> Node:
        """Builds the same value as an indexed read, from the new nodes for `reads`."""
        choice = build.reshape(choice, -1, 1)
        if factor is None:
            value = self._chosen_table_rows(choice)
        elif self.node.op == "matmul":
            value = self._chosen_factors(choice, factor) * self._chosen_table_rows(choice)
        else:
            value = self._chosen_factors(choice, factor)
        return build.reshape(value, *self.node.shape)


def _gives_one_hot(nodes: list[Node], choice: Node, hot: Node, count: int) -> bool:
    """Runs `nodes` on each of the `count` values of `choice`, and checks that `hot` is its one-hot form."""
    samples = max(8, math.ceil(count / choice.size))
    shuffled = np.random.default_rng(0).permutation(samples * choice.size)
    trials = shuffled.reshape(samples, *choice.shape) % count
    batches = min(samples, 1 + samples * hot.size // _TRIAL_VALUES)
    for batch in np.array_split(trials, batches):
        try:
            found = evaluate(nodes, {choice: batch})[hot]
        except IndexError:
            return False
        expected = batch.reshape(-1, 1) == np.arange(count)
        if not np.array_equal(found.reshape(-1, count), expected):
            return False
    return True


def _choice_behind(hot: Node, count: int) -> Node | None:
    """The argmax that `hot` encodes in one-hot rows of `count` elements, if there is one."""
    choice = nearest_top_k(hot, _ONE_HOT_OPS)
    if choice is None:
        return None
    is_argmax = choice.shape[-1] == 1
    if not is_argmax or choice.inputs[0].shape[-1] != count or choice.size * count != hot.size:
        return None
    nodes = ops_between(choice, hot, _ONE_HOT_OPS)
    return choice if nodes and _gives_one_hot(nodes, choice, hot, count) else None


def _lookup(node: Node) -> Lookup | None:
    terms = node.inputs[0]
    count = terms.shape[-1]
    if node.op == "matmul" and (choice := _choice_behind(terms, count)):
        return Lookup(node, [choice], terms)
    while terms.op in ("reshape", "to_float"):
        terms = terms.inputs[0]
    if terms.op != "mul":
        return None
    for hot, factor in (terms.inputs, terms.inputs[::-1]):
        if hot.size == terms.size and (choice := _choice_behind(hot, count)):
            return Lookup(node, [choice, factor], terms)
    return None


def _sums_last_axis(node: Node) -> bool:
    if node.op == "matmul":
        return node.inputs[1].data is not None
    return node.op == "reduce_sum" and node.attributes["axes"] == (len(node.shape) - 1,)


def lookups(program: Program) -> dict[Node, Lookup]:
    """Each sum in the program that is really a read by index."""
    if not any(node.op == "top_k" for node in program.nodes):
        return {}
    sums = (node for node in program.nodes if node.dtype == F32 and node.size and _sums_last_axis(node))
    return {lookup.node: lookup for lookup in map(_lookup, sums) if lookup}
