"""A causal model of a whole text, as one step for one token.

before:  %y = matmul softmax(%queries @ %keys + @causal), %values
after:   %next_keys = update %keys.0, %key, %position        and likewise for the values
         %y = attention %query, %next_keys, %next_values, 0.0, 0.0, %count
"""

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program, ancestors, at, constant, fold, make, next_name, placeholder
from icosa.ir.ports import POSITION
from icosa.ir.types import F32, I32, Type
from icosa.passes.tokens.layers import Need, TokenError, TokenRewrite
from icosa.passes.tokens.matching import MASKED


def _as_constant(node: Node) -> Node:
    """Folds the functions of constants that the import leaves for the rules to see."""
    folded: dict[Node, Node] = {}
    for x in ancestors([node]):
        folded[x] = fold(x.on([folded[operand] for operand in x.inputs]))
    return folded[node]


class _Decoder(TokenRewrite):
    def __init__(self, program: Program) -> None:
        (self.tokens,) = program.inputs
        length = self.tokens.shape[1]
        super().__init__(program, [self.tokens], length)
        read = placeholder(POSITION, Type(I32, ()), (0, length), is_state=True)
        self.states = {read: read + 1}  # the lowering keeps it in range, and counts a step beyond the last
        self.position = build.minimum(read, length - 1)
        self.count = self.position + 1

    def bias_row(self, bias: Node, position: Node) -> Node:
        """What it adds to a later token's score does not matter, since a step never reads that."""
        length, bias = self.rows.length, _as_constant(bias)
        array = np.broadcast_to(bias.array, (*bias.shape[:-2], length, length))
        is_later = ~np.tri(length, dtype=bool)
        if ((array == array[..., -1:, :]) | is_later).all():
            return constant(array[..., -1:, :], bias.name)
        return self.rows.read(constant(array, bias.name), length, position)

    def _check_causal(self) -> None:
        is_seen = np.tri(self.rows.length, dtype=bool)
        masks = (term for scores in self.attention.values() for term in scores.terms if term.node not in self.varying)
        causal = {x for x in set(masks) if ((_as_constant(x.bias()).array <= MASKED) | is_seen).all()}
        for node, scores in self.attention.items():
            if causal.isdisjoint(scores.terms):
                raise TokenError(f"its attention at {node.location} sees later tokens")

    def _written(self, name: str, row: Node) -> Node:
        cache = placeholder(name, Type(F32, (self.places, *row.shape[1:])), is_state=True)
        self.states[cache] = make("update", cache, row, self.position, axis=0)
        return self.states[cache]

    def _row(self, need: Need, operands: list[Node]) -> Node:
        node, stride = need
        assert stride
        if node not in self.attention:
            return self.rows.row(node, stride, operands)
        query, keys, values = operands
        keys, values = self.cache_rows(node, keys, values)
        layer = len(self.states) // 2
        caches = self._written(f"keys.{layer}", keys), self._written(f"values.{layer}", values)
        return self.attend(node, query, *caches, self.position, self.count)

    def _all_needs(self, last: Need) -> dict[Need, list[Need]]:
        """Each row that depends on the token and leads to `last`, with its operands."""
        found, pending = dict[Need, list[Need]](), [last]
        for need in pending:
            if need in found or need.node not in self.varying or need == Need(self.tokens, 1):
                continue
            if need.stride is None or (operands := self.needs(need)) is None:
                raise TokenError(f"{need.node.op} at {need.node.location} mixes tokens outside attention")
            found[need] = operands
            pending += operands
        return found

    def run(self) -> Program:
        self._check_causal()
        ((name, scores),) = self.program.outputs.items()
        last = Need(scores, scores.shape[-1])
        token = placeholder(self.tokens.name, Type(I32, (1,)), (0, scores.shape[-1] - 1))
        rows, needs = {Need(self.tokens, 1): build.reshape(token, 1, 1)}, self._all_needs(last)
        for need in sorted(needs, key=lambda need: need.node.serial):
            operands = [rows.get(x) or self.fixed_row(x, self.position) for x in needs[need]]
            with at(need.node.location):
                rows[need] = self._row(need, operands)
        outputs = {name: build.reshape(rows[last], 1, -1)} | {next_name(x.name): y for x, y in self.states.items()}
        return Program(self.program.stage, (token, *self.states), outputs)


def as_decoder(program: Program) -> Program:
    """`program` takes tokens as `[1, length]`, and gives scores as `[1, length, vocabulary]`."""
    return _Decoder(program).run()
