"""A forest of decision trees as tables, and the loop that walks every tree one level a turn.

The work follows the trees' depth, and not their size. Features are compared as float32, so each row reaches the leaf
that the float model's does.
"""

from dataclasses import dataclass

import numpy as np

from icosa.ir import build, loop_building
from icosa.ir.graph import Node, constant, make
from icosa.ir.types import Array


@dataclass(frozen=True)
class Forest:
    """The nodes are numbered with the splits first, and then the leaves."""

    roots: Array  # [trees]
    features: Array  # [splits]
    thresholds: Array  # [splits]
    children: Array  # [splits, 2]: where a feature that is at most the threshold leads, and where a greater one does

    def depth(self) -> int:
        """The most splits on a path."""
        level, splits = self.roots, len(self.features)
        for depth in range(splits + 1):
            level = np.unique(level[level < splits])
            if not level.size:
                return depth
            level = self.children[level]
        raise ValueError("a tree has a cycle")

    def leaves(self, x: Node) -> Node:
        """The leaf that each row of `x [rows, features]` reaches in each tree, counted from the first leaf."""
        splits, shape, depth = len(self.features), (x.shape[0], len(self.roots)), self.depth()
        if not depth:
            return build.broadcast(constant(self.roots - splits), shape)
        if self.features.min() < 0 or self.features.max() >= x.shape[1]:
            raise ValueError(f"a tree reads a feature that is not among the {x.shape[1]} of its input")
        if depth == 1 and self.roots.max() < splits:  # stumps need no loop
            is_greater = build.take(x, self.features[self.roots], 1) > constant(self.thresholds[self.roots])
            return build.select(is_greater, *(constant(side - splits) for side in self.children[self.roots].T[::-1]))
        turn = make("loop", constant(depth))
        bounds = 0, int(max(self.roots.max(), self.children.max()))
        node = loop_building.carry(constant(self.roots, "trees.roots"), turn, shape, bounds)
        end = loop_building.end_loop(turn, {node: self._next_nodes(x, node)})
        return build.maximum(loop_building.after(node, end) - splits, 0)

    def _next_nodes(self, x: Node, node: Node) -> Node:
        """One level down. A tree that has reached a leaf stays there."""
        splits = len(self.features)
        split = build.minimum(node, splits - 1)
        feature = make("take_along", x, build.take(constant(self.features, "trees.features"), split), axis=1)
        is_greater = feature > build.take(constant(self.thresholds, "trees.thresholds"), split)
        child = build.take(constant(self.children.ravel(), "trees.children"), split + split + is_greater)
        return build.select(node < splits, child, node)
