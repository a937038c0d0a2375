"""Finds each search of a constant codebook, from which elements its scores read and never from how they are spelled.

A search is a top-k whose scores all read the same few channels, each with a few constants of its own: a product or a
distance, with any norm, sign or absolute value around it. Those constants are not weights, so they are never snapped.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from icosa.ir import build
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.types import F32, Array

CHANNELS = 8  # the most channels in a block that is searched for
_MOST_VALUES = CHANNELS + 4  # in a block or a codeword, with room for extras such as its norm


class Search(NamedTuple):
    choice: Node  # the top-k
    scoring: frozenset[Node]  # every node between the blocks and the top-k


def _positions_read(node: Node, elements: Array) -> Iterator[tuple[Node, Array]]:
    """For each operand, the flat positions `[elements, terms]` that these elements of `node` read. -1 is none."""
    first = node.inputs[0]
    index = np.unravel_index(elements, node.shape or (1,))
    if node.rearranges:
        yield first, node.rearrange(build.positions(first)).flat[elements][:, None]
    elif node.elementwise:
        for x in node.inputs:
            aligned_shape = (1,) * (len(index) - len(x.shape)) + x.shape
            yield x, np.ravel_multi_index(index, aligned_shape, mode="clip")[:, None]  # clipping undoes a broadcast
    elif node.op == "concat":
        starts, joined = build.joined_positions(node)
        for start, x in zip(starts, node.inputs, strict=True):
            position = joined.flat[elements][:, None] - start
            yield x, np.where((position >= 0) & (position < x.size), position, -1)
    elif node.op == "matmul":
        left, right = node.inputs
        group, row, column = (part[:, None] for part in index)
        inner = np.arange(left.shape[2])
        yield left, np.ravel_multi_index((group, row, inner), left.shape)
        yield right, np.ravel_multi_index((group, inner, column), right.shape)
    else:  # a reduction
        window = [size // kept for size, kept in zip(first.shape, node.shape, strict=True)]
        offsets = np.ravel_multi_index(tuple(np.indices(window)), first.shape).ravel()
        yield first, np.ravel_multi_index(index, first.shape)[:, None] + offsets


def _reads_few(node: Node) -> bool:
    """Whether each element comes from a few fixed elements of the operands."""
    if node.op == "matmul":
        return node.inputs[0].shape[2] <= CHANNELS
    if node.op in ("reduce_sum", "reduce_max"):
        return node.inputs[0].size // node.size <= CHANNELS
    return node.rearranges or node.elementwise or node.op == "concat"


class _Frontier:
    """Which score reads which element, for the nodes that are still to be visited. The latest node comes out first."""

    def __init__(self) -> None:
        self._pairs: dict[Node, list[Array]] = {}  # each is `score * node.size + element`
        self._heap: list[tuple[int, Node]] = []

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, node: Node, scores: Array, elements: Array) -> None:
        """Records that `scores[i]` reads the row `elements[i]` of flat positions. -1 is none."""
        pairs = (scores[:, None] * node.size + elements)[elements >= 0]
        if not pairs.size:
            return
        if node not in self._pairs:
            heapq.heappush(self._heap, (-node.serial, node))
        self._pairs.setdefault(node, []).append(pairs)

    def pop(self) -> tuple[Node, Array, Array]:
        """A node, and its distinct pairs as an array of scores and an array of elements."""
        _, node = heapq.heappop(self._heap)
        pairs = np.unique(np.concatenate(self._pairs.pop(node)))
        scores, elements = np.divmod(pairs, node.size)
        return node, scores, elements


def _search(choice: Node) -> Search | None:
    """Follows the first row of scores back, until it reaches constants or elements that every score reads."""
    count = choice.inputs[0].shape[-1]
    frontier = _Frontier()
    frontier.add(choice.inputs[0], np.arange(count), np.arange(count)[:, None])
    scoring = set()
    block_values = 0  # variables that every score reads
    codebook_values = 0  # constants that differ from score to score
    while frontier:
        node, scores, elements = frontier.pop()
        distinct = len(np.unique(elements))
        if len(elements) == count * distinct:  # every score reads the same elements
            if node.op != CONST:
                block_values += distinct
        elif node.op == CONST:
            if node.dtype == F32:
                codebook_values += len(elements)
        elif np.bincount(scores).max() > CHANNELS or not _reads_few(node):
            return None
        else:
            scoring.add(node)
            for operand, positions in _positions_read(node, elements):
                frontier.add(operand, scores, positions)
    if 2 <= block_values <= _MOST_VALUES and 0 < codebook_values <= count * _MOST_VALUES:
        return Search(choice, frozenset(scoring))
    return None


def searches(program: Program) -> list[Search]:
    choices = (node for node in program.nodes if node.op == "top_k" and node.size and node.inputs[0].shape[-1] > 1)
    return [found for found in map(_search, choices) if found]


def scoring_nodes(program: Program) -> set[Node]:
    return {node for search in searches(program) for node in search.scoring}
