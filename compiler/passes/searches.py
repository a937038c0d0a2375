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

CHANNELS = 8  # the most in a block
_SPARE = 4  # values beside a block or a codeword, such as their norms


class Search(NamedTuple):
    choice: Node  # the top-k
    scoring: frozenset[Node]  # all that lies between the blocks and it


def _positions_read(node: Node, at: Array) -> Iterator[tuple[Node, Array]]:
    """For each operand, its flat positions `[elements, terms]` behind the elements `at`. -1 is none."""
    first, index = node.inputs[0], np.unravel_index(at, node.shape or (1,))
    if node.rearranges:
        yield first, node.rearrange(build.positions(first)).flat[at][:, None]
    elif node.elementwise:
        for x in node.inputs:
            shape = (1,) * (len(index) - len(x.shape)) + x.shape
            yield x, np.ravel_multi_index(index, shape, mode="clip")[:, None]
    elif node.op == "concat":
        starts, joined = build.joined_positions(node)
        for start, x in zip(starts, node.inputs, strict=True):
            own = joined.flat[at][:, None] - start
            yield x, np.where((own >= 0) & (own < x.size), own, -1)
    elif node.op == "matmul":
        (group, row, column), inner = (part[:, None] for part in index), np.arange(first.shape[2])
        yield first, np.ravel_multi_index((group, row, inner), first.shape)
        yield node.inputs[1], np.ravel_multi_index((group, inner, column), node.inputs[1].shape)
    else:
        sizes = [n // kept for n, kept in zip(first.shape, node.shape, strict=True)]
        offsets = np.ravel_multi_index(tuple(np.indices(sizes)), first.shape).ravel()
        yield first, np.ravel_multi_index(index, first.shape)[:, None] + offsets


def _is_short(node: Node) -> bool:
    """Whether each element comes from a few fixed elements of the operands."""
    if node.op in ("matmul", "reduce_sum", "reduce_max"):
        return (node.inputs[0].shape[2] if node.op == "matmul" else node.inputs[0].size // node.size) <= CHANNELS
    return node.rearranges or node.elementwise or node.op == "concat"


def _search(choice: Node) -> Search | None:
    """Follows the first row of scores back, as pairs (score, element), until every score reads the same elements."""
    scores = choice.inputs[0]
    count, scoring, shared, own = scores.shape[-1], set(), 0, 0
    reads, pending = {scores: [np.arange(count) * (scores.size + 1)]}, [(-scores.serial, scores)]
    while pending:
        node = heapq.heappop(pending)[1]
        score, at = np.divmod(np.unique(np.concatenate(reads.pop(node))), node.size)
        terms, distinct = int(np.bincount(score).max()), len(np.unique(at))
        if len(at) == count * distinct:
            shared += distinct * (node.op != CONST)
        elif node.op == CONST:
            own += len(at) * (node.dtype == F32)
        elif terms > CHANNELS or not _is_short(node):
            return None
        else:
            scoring.add(node)
            for x, positions in _positions_read(node, at):
                if (pairs := (score[:, None] * x.size + positions)[positions >= 0]).size:
                    if x not in reads:
                        heapq.heappush(pending, (-x.serial, x))
                    reads.setdefault(x, []).append(pairs)
    small = 2 <= shared <= CHANNELS + _SPARE and 0 < own <= count * (CHANNELS + _SPARE)
    return Search(choice, frozenset(scoring)) if small else None


def searches(program: Program) -> list[Search]:
    choices = (node for node in program.nodes if node.op == "top_k" and node.size and node.inputs[0].shape[-1] > 1)
    return [found for found in map(_search, choices) if found]


def scoring_nodes(program: Program) -> set[Node]:
    return {node for search in searches(program) for node in search.scoring}
