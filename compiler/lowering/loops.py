"""Lowers the ops of a rolled loop. A float carry becomes two: its integers, and an exponent for each."""

from collections.abc import Iterable, Mapping
from typing import Any

from icosa.ir import build, ports
from icosa.ir.graph import Node, Program, ancestors, constant, make
from icosa.ir.loop_building import after, carry, end_loop
from icosa.ir.types import F32, LIMIT
from icosa.lowering.scaled import UNKNOWN, Scaled

type Lowered = Mapping[Node, Any]  # each node's `Scaled` value, or its integer node


class LoopLowering:
    def __init__(self, program: Program) -> None:
        self._loops = program.loops
        self._totals: dict[Node, Node] = {}

    def lower(self, node: Node, lowered: Lowered, counts: Iterable[Node]) -> Scaled | Node:
        """`counts` are those of clamped values so far. Any that lie in a loop are summed over its turns."""
        if node.op == "loop":
            return make("loop", lowered[node.inputs[0]])
        if node.op == "end_loop":
            return self._end(node, lowered, counts)
        x, other = (lowered[operand] for operand in node.inputs)
        if node.dtype != F32:
            return make(node.op, x, other, **node.attributes)
        if node.op == "after":
            return Scaled(after(x.m, other), after(x.e, other), UNKNOWN)
        m, e = x.stored()
        return Scaled(
            carry(m, other, node.shape, (-LIMIT, LIMIT)), carry(e, other, node.shape, ports.EXPONENT_RANGE), UNKNOWN
        )

    def _end(self, node: Node, lowered: Lowered, counts: Iterable[Node]) -> Node:
        turn, carried = lowered[node.inputs[0]], dict[Node, Node]()
        for old, new in self._loops[node].carried.items():
            if old.dtype == F32:
                carried.update(zip((lowered[old].m, lowered[old].e), lowered[new].stored(), strict=True))
            else:
                carried[lowered[old]] = lowered[new]
        totals = {x: carry(constant(0), turn, (), (0, LIMIT)) for x in counts if turn in ancestors([x])}
        end = end_loop(turn, carried | {total: build.minimum(total + x, LIMIT) for x, total in totals.items()})
        self._totals |= {x: after(total, end) for x, total in totals.items()}
        return end

    def summed_over_turns(self, count: Node) -> Node:
        return self._totals.get(count, count)
