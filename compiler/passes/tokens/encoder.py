"""A model of a whole padded text, as loops over the tokens up to the last one that its mask shows.

Each attention begins a new loop, since it needs every token's keys and values. A row that a later loop reads, or that
is read together with other tokens', is collected in a table, in which the rows of the padding are zero.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program, at, constant, make
from icosa.ir.loop_building import after, collector, end_loop
from icosa.ir.ports import MASK
from icosa.passes.tokens.layers import Need, TokenError, TokenRewrite


class _Encoder(TokenRewrite):
    """A node's `level` is the number of loops that must end before it can be computed."""

    def __init__(self, program: Program) -> None:
        (mask,) = (x for x in program.inputs if x.name == MASK)
        super().__init__(program, set(program.inputs) - {mask}, mask.shape[1])
        self.strides: dict[Node, int] = {}  # of the nodes that follow an attention token by token
        self.levels: dict[Node, int] = defaultdict(int)
        for node in program.nodes:
            self._place(node)
        numbers = constant(np.arange(1, mask.size + 1))
        self.count = build.maximum(build.reshape(build.reduce_max(build.select(mask, numbers, 0), [0, 1])), 1)
        self.needed: dict[int, set[Need]] = defaultdict(set)  # by level
        self.collected: set[Need] = set()
        self.tables: dict[Need, Node] = {}
        self.caches: dict[Node, list[Node]] = {}
        self.wholes: dict[Node, Node] = {}

    def _place(self, node: Node) -> None:
        """Finds the node's level, and its stride if its operands pass theirs on."""
        known = [x for x in node.inputs if x in self.strides]
        if scores := self.attention.get(node):
            self.strides[node] = node.shape[2]
            self.levels[node] = 1 + max(self.levels[x] for x in (scores.queries, scores.keys, node.inputs[1]))
            return
        self.levels[node] = max((self.levels[x] for x in node.inputs), default=0)
        if known and not self._follows_tokens(node, known[0]):
            self.levels[node] = max(self.levels[x] + (x in self.strides) for x in node.inputs)

    def _follows_tokens(self, node: Node, operand: Node) -> bool:
        """Finds the node's stride. An op that gives the padding a value of its own, by the mask, is done whole."""
        if node.op != "mul" and any(x not in self.varying and x.data is None for x in node.inputs):
            return False
        for stride in (self.strides[operand], *(math.prod(node.shape[n + 1 :]) for n in range(len(node.shape)))):
            operands = self.needs(Need(node, stride))
            if operands and all(self.strides.get(x.node, x.stride) == x.stride for x in operands):
                self.strides[node] = stride
                return True
        return False

    def bias_row(self, bias: Node, position: Node) -> Node:
        has_rows = len(bias.shape) > 1 and bias.shape[-2] > 1
        return self.fixed_row(Need(bias, bias.shape[-1] if has_rows else None), position)

    def _operands(self, need: Need) -> list[Need]:
        """What a need is made from: a whole from its rows or its operands, and a row from its operands or its whole."""
        node, stride = need
        if stride is None:
            return [Need(node, self.strides[node])] if node in self.strides else [Need(x, None) for x in node.inputs]
        operands = self.needs(need) if self.strides.get(node, stride) == stride else None
        if node in self.strides and operands is None:
            raise TokenError(f"{node.op} at {node.location} is read along two axes of tokens")
        return operands or [Need(node, None)]

    def _find_needs(self) -> None:
        pending = [Need(x, None) for x in self.program.outputs.values()]
        for need in pending:
            node, level = need.node, self.levels[need.node]
            is_collected = need.stride is None and node in self.strides
            if node not in self.varying or need in self.needed[level + is_collected]:
                continue
            self.needed[level + is_collected].add(need)
            operands = self._operands(need)
            rows = operands[:1] if node in self.attention else operands  # keys and values go to their caches
            earlier = (x for x in rows if x.stride and x.node in self.varying and self.levels[x.node] < level)
            self.collected.update(operands if is_collected else earlier)
            pending += operands

    def _whole(self, node: Node) -> Node:
        if stride := self.strides.get(node):
            rows = build.reshape(self.tables[Need(node, stride)], self.rows.length, -1, stride)
            return build.reshape(build.transpose(rows, 1, 0, 2), *node.shape)
        return node.on([self.wholes.get(x, x) for x in node.inputs])

    def _in_order(self, level: int, wholes: bool) -> Iterator[Need]:
        needs = (need for need in self.needed[level] if (need.stride is None) == wholes)
        for need in sorted(needs, key=lambda need: (need.node.serial, need.stride or 0)):
            with at(need.node.location):
                yield need

    def _loop(self, level: int) -> None:
        """Computes the rows of one level, and leaves the tables and caches that later ones read."""
        turn, rows = make("loop", self.count), dict[Need, Node]()

        def read(need: Need) -> Node:
            if need.node not in self.varying:
                return self.fixed_row(need, turn)
            if need.stride is None:
                return self.wholes[need.node]
            return rows.get(need) or build.take(self.tables[need], turn)

        for need in self._in_order(level, wholes=False):
            (node, stride), operands = need, self._operands(need)
            assert stride
            if node in self.attention:
                keys, values = self.caches[node]
                rows[need] = self.attend(node, read(operands[0]), keys, values, turn, self.count)
            elif operands == [Need(node, None)]:
                rows[need] = self.rows.read(self.wholes[node], stride, turn)
            else:
                rows[need] = self.rows.row(node, stride, list(map(read, operands)))

        tables = {x: collector(row, turn, turn, self.rows.length) for x, row in rows.items() if x in self.collected}
        caches = {}
        for node in (x for x in self.attention if self.levels[x] == level + 1):
            operands = self._operands(Need(node, self.strides[node]))
            with at(node.location):
                written = self.cache_rows(node, read(operands[1]), read(operands[2]))
                caches[node] = [collector(build.reshape(x, *x.shape[1:]), turn, turn, self.places) for x in written]
        end = end_loop(turn, dict([*tables.values(), *(pair for pairs in caches.values() for pair in pairs)]))
        self.tables |= {need: after(table, end) for need, (table, _) in tables.items()}
        self.caches |= {node: [after(cache, end) for cache, _ in pairs] for node, pairs in caches.items()}

    def run(self) -> Program:
        self._find_needs()
        for level in range(max(self.needed) + 1):
            for need in self._in_order(level, wholes=True):
                self.wholes[need.node] = self._whole(need.node)
            if any(need.stride for need in self.needed[level]):
                self._loop(level)
        outputs = {name: self.wholes.get(x, x) for name, x in self.program.outputs.items()}
        return Program(self.program.stage, self.program.inputs, outputs)


def as_encoder(program: Program) -> Program:
    """`program` takes integers as `[1, length]`, of which one is the mask. Its outputs must not show the padding."""
    try:
        return _Encoder(program).run()
    except TokenError:
        return program  # it is still right, but always does the work of the longest text
