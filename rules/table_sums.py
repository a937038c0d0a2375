"""Sums of reads from tables that are built at run time, which is how a served map looks once it is spelled out.

There a weight is the choice of an entry. The sum is followed back, by index, to the inputs that its tables come from.
"""

import heapq
import math
from collections.abc import Iterator

import numpy as np

from icosa.ir.build import positions
from icosa.ir.graph import CONST, Node, ancestors
from icosa.ir.types import F32, Array, Share
from icosa.rules import elements

_TERM_OPS = 128  # how far behind a sum its table reads may lie
_TABLE_OPS = 512  # and how far behind those its source
_SHORT_SUM = 8  # the most terms that may build an entry
_WIDENING = 4  # a table is at least this many times its input
# A snapped block also touches inputs whose weights were zero, so only this share of a sum's reach is certain.
CERTAIN = 2 / 3


def _variables(node: Node) -> list[Node]:
    return [x for x in node.inputs if x.op != CONST]


def _scaled(node: Node) -> bool:
    """Whether it applies a run-time value to many elements at once, as with a row's exponent."""
    return node.elementwise and any(x.size < node.size for x in _variables(node))


def _operand_reads(node: Node, places: Array) -> Iterator[tuple[Node, Array]]:
    """The elements of its variable operands that some elements of a node come from. Nothing, if that is not known."""
    first = node.inputs[0] if node.inputs else node
    if node.elementwise or node.op == "reshape":
        yield from ((x, places) for x in _variables(node) if x.size == node.size)
    elif node.rearranges:
        yield first, elements.moved_from(node, places)
    elif node.op == "take" and first.data is not None and not node.attributes["axis"]:  # functions of each index
        varies = np.ptp(first.array, axis=0).ravel() > 0
        yield node.inputs[1], places[varies[places % len(varies)]] // len(varies)
    elif node.op == "reduce_sum" and first.size <= _SHORT_SUM * node.size:
        yield first, elements.summed_from(node, places).ravel()
    elif node.op == "concat":
        yield from ((x, own) for x, _, own in elements.joined_from(node, places))


def _waists(start: Node, places: Array) -> Iterator[tuple[Node, Array, bool]]:
    """Each earlier value through which all of those elements come, the elements of it that they need, and whether a
    run-time scale lies between."""
    needed, order, scaled = {start: places}, [(-start.serial, start)], False
    for _ in range(_TABLE_OPS):
        node = heapq.heappop(order)[1]
        places = np.unique(needed.pop(node))
        if not needed:
            yield node, places, scaled
        scaled |= _scaled(node)
        reads = list(_operand_reads(node, places))
        if not reads:
            return
        for x, part in reads:
            if x not in needed:
                heapq.heappush(order, (-x.serial, x))
            needed[x] = np.concatenate([needed.get(x, part[:0]), part])


def _table_read(terms: Node) -> Node | None:
    """A read at constant places of a run-time value, which reaches the terms element by element."""
    near = ancestors([terms], limit=_TERM_OPS)
    reached = {terms}
    for node in reversed(near):
        if node in reached and node.op in ("take", "take_along") and node.rearranges:
            return node
        if node in reached and (node.elementwise or node.op == "reshape"):
            reached.update(x for x in _variables(node) if x.size == node.size)
    return None


def reach(total: Node) -> Share | None:
    """How many inputs a `reduce_sum` weights through tables, and out of how many, if it does so."""
    if total.dtype == F32 or not (read := _table_read(total.inputs[0])):
        return None
    table, rows = read.inputs[0], math.prod(read.shape[: read.attributes["axis"]])
    terms = elements.summed_from(total, np.arange(max(1, total.size // rows)))
    entries = read.rearrange(positions(table)).ravel()[terms]
    if not np.ptp(entries - entries[0], axis=1).any():  # a sliding window: no entry is chosen
        return None
    waists = _waists(total.inputs[0], terms[0])
    sources = ((x, len(places)) for x, places, scaled in waists if x.serial <= table.serial and not scaled)
    x, count = min(sources, key=lambda source: source[0].size, default=(table, 0))
    if not rows <= x.size <= table.size // _WIDENING:
        return None
    # The source is wider if x is a part of it. If x repeats it, as windows do, its channels cannot be told.
    covered = min(len(places) / max(y.size, x.size) for y, places, _ in _waists(x, np.arange(x.size)))
    return Share(count, round(x.size / rows / covered))
