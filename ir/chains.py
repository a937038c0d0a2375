"""One-input chains: runs of elementwise ops that depend on a single tensor and on scalar constants."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from icosa.ir.graph import CONST, Node, Program, ancestors
from icosa.ir.ops import OPS
from icosa.ir.types import F32, Array

Function = Callable[[Array], Array]


def chain_sources(program: Program) -> dict[Node, Node]:
    """For each node in a chain, the earliest tensor of which it is a function, element by element."""
    sources: dict[Node, Node] = {}
    for node in program.nodes:
        if node.elementwise:
            found = {sources.get(x, x) for x in node.inputs if x.data is None or x.size > 1}
            if len(found) == 1 and (source := found.pop()).dtype == F32 and source.op != CONST:
                sources[node] = source
    return sources


@dataclass(frozen=True)
class Chain:
    """`end` as a function of `source`."""

    source: Node
    end: Node

    @property
    def nodes(self) -> list[Node]:
        """The chain's ops and constants, in order."""
        return [node for node in ancestors([self.end], stop=[self.source]) if node is not self.source]

    def __call__(self, x: Array) -> Array:
        """Evaluates it in float64."""
        values = {self.source: x}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                if node.inputs:
                    values[node] = OPS[node.op].meaning(
                        *(values[operand] for operand in node.inputs), **node.attributes
                    )
                else:
                    values[node] = node.array.astype(np.float64 if node.dtype == F32 else np.int64).reshape(())
        return values[self.end]
