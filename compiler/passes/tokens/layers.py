"""What decoders and encoders share: computing one token's rows, with each attention reading a cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from icosa.ir import build
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program, at, constant, make
from icosa.ir.ops.attention import capacity
from icosa.passes.tokens.matching import Term, find_attention
from icosa.passes.tokens.rows import Rows


class TokenError(IcosaError):
    """The program cannot be computed one token at a time. The message says why."""


class Need(NamedTuple):
    """One token's row of a node, or with no stride the whole of it."""

    node: Node
    stride: int | None


def _distinct_heads(row: Node, heads: int) -> int:
    """How many of a row's heads differ. The others are copies, which exporters make for heads that share a cache."""
    origin, moves = row, []
    while origin.rearranges:
        moves.append(origin)
        origin = origin.inputs[0]
    places = reduce(lambda x, move: move.rearrange(x), reversed(moves), build.positions(origin)).reshape(heads, -1)
    grouped = (places.reshape(count, -1, places.shape[1]) for count in range(1, heads + 1) if heads % count == 0)
    return next(len(groups) for groups in grouped if (groups == groups[:, :1]).all())


class TokenRewrite(ABC):
    """`varying` are the nodes that depend on the text's tokens."""

    def __init__(self, program: Program, tokens: Iterable[Node], length: int) -> None:
        self.program, self.rows, self.places = program, Rows(length), capacity(length)
        self.attention = find_attention(program, length)
        if not self.attention:
            raise TokenError("its graph has no softmax attention")
        self.varying = set(tokens)
        for node in program.nodes:
            if not self.varying.isdisjoint(node.inputs):
                self.varying.add(node)
        self._fixed_rows: dict[tuple[Need, Node], Node] = {}
        self._biases: dict[tuple[Term, Node], Node] = {}

    def needs(self, need: Need) -> list[Need] | None:
        """What a row is computed from: for attention its queries, keys and values. None if it mixes tokens."""
        node, stride = need
        assert stride
        if scores := self.attention.get(node):
            queries, keys, values = scores.queries, scores.keys, node.inputs[1]
            operands = [Need(queries, queries.shape[-1]), Need(keys, 1), Need(values, values.shape[2])]
            return operands if stride == node.shape[2] else None
        strides = self.rows.operand_strides(node, stride)
        return None if strides is None else [Need(*x) for x in zip(node.inputs, strides, strict=True)]

    def fixed_row(self, need: Need, position: Node) -> Node:
        """A row of a node that does not depend on the tokens, such as a table of positions or a mask."""
        node, stride = need
        if stride is None:
            return node
        key = Need(self._first_equal(node), stride), position
        if key not in self._fixed_rows:
            operands = self.needs(need) if node.inputs else None
            with at(node.location):
                if operands is None:
                    row = self.rows.read(node, stride, position)
                else:
                    row = self.rows.row(node, stride, [self.fixed_row(x, position) for x in operands])
            self._fixed_rows[key] = row
        return self._fixed_rows[key]

    def _first_equal(self, node: Node) -> Node:
        """Each layer has its own copy of a table of positions."""
        if node.data is None:
            return node
        earlier = (need.node for need, _ in self._fixed_rows if need.node.data is not None)
        return next((x for x in earlier if x.type == node.type and np.array_equal(x.array, node.array)), node)

    @abstractmethod
    def bias_row(self, bias: Node, position: Node) -> Node:
        """What `bias` adds to one token's scores."""

    def _padded_bias(self, term: Term, position: Node) -> Node:
        """One term's row, as `[heads or 1, places]`."""
        if term.node in self.varying:
            raise TokenError(f"the bias of its attention at {term.node.location} depends on the tokens")
        if (term, position) not in self._biases:
            row = self.bias_row(term.bias(), position)
            length = self.rows.length
            row = build.reshape(build.broadcast(row, (*row.shape[:-1], length)), -1, length)
            padding = constant(np.zeros((row.shape[0], self.places - length)))
            self._biases[term, position] = build.concat([row, padding], 1)
        return self._biases[term, position]

    def cache_rows(self, node: Node, keys: Node, values: Node) -> tuple[Node, Node]:
        """What a token adds to an attention's caches, each as `[1, groups, width]`."""
        heads = node.shape[0]
        groups = math.lcm(_distinct_heads(keys, heads), _distinct_heads(values, heads))
        first, second = (
            build.reshape(build.sliced(build.reshape(x, groups, heads // groups, -1), 1, 0, 1), 1, groups, -1)
            for x in (keys, values)
        )
        return first, second

    def attend(self, node: Node, query: Node, keys: Node, values: Node, position: Node, count: Node) -> Node:
        """One token's row of an attention, given its caches."""
        scores, groups = self.attention[node], keys.shape[1]
        terms = [self._padded_bias(term, position) for term in scores.terms]
        bias = reduce(Node.__add__, terms) if terms else constant(0.0)
        if bias.data is not None and not bias.array.any():
            bias = constant(0.0)
        elif bias.shape[0] > 1:
            bias = build.reshape(bias, groups, -1, self.places)
        query = build.reshape(query * scores.scale, groups, -1, query.shape[-1])
        row = make("attention", query, keys, values, bias, constant(float(scores.cap)), count)
        return build.reshape(row, node.shape[0], 1, -1)
