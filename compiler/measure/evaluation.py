"""Walks a program in order, keeping each value only for as long as it is needed."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from icosa.ir.graph import CONST, Node, Program
from icosa.ir.loops import Loop, ValueOf
from icosa.ir.types import Array


class Walk:
    """Some nodes to evaluate in order, and the values that are wanted of them.

    A constant is read just before its first use, so that only one map's weights are in memory at a time.
    """

    def __init__(self, nodes: Sequence[Node], wanted: Collection[Node], loops: Mapping[Node, Loop]) -> None:
        self._nodes, self._wanted, self._loops = [x for x in nodes if x.op != CONST or x in wanted], wanted, loops
        kept = {*wanted, *(x for loop in loops.values() for node in loop.members for x in node.inputs)}
        self._last_user = {x: node for node in nodes for x in node.inputs if x not in kept}

    def __call__(self, given: Mapping[Node, Array], value_of: ValueOf) -> dict[Node, Array]:
        """`value_of` computes each value that is not `given` from those of its operands."""
        values = dict(given)
        with np.errstate(all="ignore"):
            for node in self._nodes:
                if node in given:
                    continue
                if loop := self._loops.get(node):
                    loop.finish(values, value_of)
                values |= {x: value_of(x, []) for x in node.inputs if x not in values}
                values[node] = value_of(node, [values[x] for x in node.inputs])
                for operand in node.inputs:
                    if self._last_user.get(operand) is node:
                        values.pop(operand, None)
        return {node: values[node] for node in self._wanted}


def walk(program: Program, value_of: ValueOf) -> dict[str, Array]:
    """Evaluates the program's outputs. `value_of` computes each node's value from those of its operands."""
    values = Walk(program.nodes, set(program.outputs.values()), program.loops)({}, value_of)
    return {name: values[node] for name, node in program.outputs.items()}
