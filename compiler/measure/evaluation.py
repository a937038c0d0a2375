"""Walks a program in order, keeping each value only for as long as it is needed."""

from collections.abc import Callable

import numpy as np

from icosa.ir.graph import Node, Program
from icosa.ir.types import Array


def walk(program: Program, value_of: Callable[[Node, list[Array]], Array]) -> dict[str, Array]:
    """Evaluates the program's outputs. `value_of` computes each node's value from those of its operands."""
    last_user = {operand: node for node in program.nodes for operand in node.inputs}
    kept = set(program.outputs.values())
    kept.update(x for loop in program.loops.values() for node in loop.members for x in node.inputs)
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in program.nodes:
            if loop := program.loops.get(node):
                loop.finish(values, value_of)
            values[node] = value_of(node, [values[x] for x in node.inputs])
            for operand in set(node.inputs) - kept:
                if last_user[operand] is node:
                    del values[operand]
    return {name: values[node] for name, node in program.outputs.items()}
