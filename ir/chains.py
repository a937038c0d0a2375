"""One-input chains: runs of elementwise ops that depend on a single tensor and on scalar constants."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icosa.ir.graph import CONST, Node, Program, ancestors
from icosa.ir.ops import OPS
from icosa.ir.types import F32, Array

type Function = Callable[[Array], Array]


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

    @cached_property
    def nodes(self) -> list[Node]:
        """The chain's ops and constants, in order."""
        return [node for node in ancestors([self.end], stop=[self.source]) if node is not self.source]

    @property
    def signature(self) -> Hashable:
        """Equal for chains that are spelled alike."""
        number = {node: i for i, node in enumerate([self.source, *self.nodes])}
        return tuple((x.op, *map(number.get, x.inputs)) if x.inputs else x.array.flat[0] for x in self.nodes)

    def __call__(self, x: Array) -> Array:
        """Evaluates it in float64, unless `x` is float32. A constant stands for its first element."""
        values, floats = {self.source: x}, np.float32 if x.dtype == np.float32 else np.float64
        with np.errstate(all="ignore"):
            for node in self.nodes:
                if node.rearranges:
                    value = values[node.inputs[0]]
                elif node.inputs:
                    value = OPS[node.op].meaning(*map(values.get, node.inputs), **node.attributes)
                else:
                    value = node.array.flat[0]
                values[node] = np.asarray(value, floats if node.dtype == F32 else np.int64)
        return values[self.end]
