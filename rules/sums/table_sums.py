"""Sums of reads from tables that are built at run time, which is how a served map looks once it is spelled out.

There a weight is the choice of an entry. The sum is followed back, by index, to the inputs that its tables come from.
"""

import heapq
import math
from collections.abc import Callable, Iterator

import numpy as np

from icosa.ir.build import positions
from icosa.ir.graph import CONST, Node, ancestors
from icosa.ir.types import F32, Array, Share
from icosa.rules.sums import elements
from icosa.rules.sums.shift_add import bit_operands, carried

type Operands = Callable[[Node], list[Node]]  # those of an elementwise op or a short sum that are followed
_TERM_OPS = 128  # how far behind a sum its table reads may lie
_TABLE_OPS = 512  # and how far behind those its source
_SHORT_SUM = 8  # the most terms that may build an entry
_WIDENING = 4  # a table is at least this many times its input
# A snapped block also touches inputs whose weights were zero, so only this share of a sum's reach is certain.
_CERTAIN = 2 / 3
_BLOCK = 4


def _variables(node: Node) -> list[Node]:
    return [x for x in node.inputs if x.op != CONST]


def _scaled(node: Node) -> bool:
    """Whether it applies a run-time value to many elements at once, as with a row's exponent."""
    return node.elementwise and any(x.size < node.size for x in _variables(node))


def _operand_reads(node: Node, places: Array, operands: Operands) -> Iterator[tuple[Node, Array]]:
    """The elements of its variable operands that some elements of a node come from. Nothing, if that is not known."""
    first = node.inputs[0] if node.inputs else node
    if node.elementwise or node.op == "reshape":
        yield from ((x, places) for x in operands(node) if x.size == node.size)
    elif node.rearranges:
        yield first, elements.moved_from(node, places)
    elif node.op == "take" and first.data is not None and not node.attributes["axis"]:  # functions of each index
        varies = np.ptp(first.array, axis=0).ravel() > 0
        yield node.inputs[1], places[varies[places % len(varies)]] // len(varies)
    elif node.op == "reduce_sum" and first.size <= _SHORT_SUM * node.size and operands(node):
        yield first, elements.summed_from(node, places).ravel()
    elif node.op == "concat":
        yield from ((x, own) for x, _, own in elements.joined_from(node, places))


def _waists(start: Node, places: Array, operands: Operands) -> Iterator[tuple[Node, Array, bool]]:
    """Each earlier value through which all of those elements come, the elements of it that they need, and whether a
    run-time scale lies between."""
    needed, order, scaled = {start: places}, [(-start.serial, start)], False
    for _ in range(_TABLE_OPS):
        node = heapq.heappop(order)[1]
        places = np.unique(needed.pop(node))
        if not needed:
            yield node, places, scaled
        scaled |= _scaled(node)
        reads = list(_operand_reads(node, places, operands))
        if not reads:
            return
        for x, part in reads:
            if x not in needed:
                heapq.heappush(order, (-x.serial, x))
            needed[x] = np.concatenate([needed.get(x, part[:0]), part])


def _table_read(terms: Node) -> Node | None:
    """A read of a run-time value, which reaches the terms element by element."""
    near = ancestors([terms], limit=_TERM_OPS)
    reached = {terms}
    for node in reversed(near):
        if node in reached and node.op in ("take", "take_along") and node.inputs[0].op != CONST:
            return node
        if node in reached and (node.elementwise or node.op == "reshape"):
            reached.update(x for x in _variables(node) if x.size == node.size)
    return None


def _within_stage(node: Node) -> list[Node]:
    """The operands whose size a node passes on, unless it is an earlier map's sum, such as a loop's turn before."""
    return [] if node.op == "reduce_sum" and _table_read(node.inputs[0]) else carried(node)


def _main_line(node: Node) -> Iterator[Node]:
    """The node, and the widest value that it is made from, and so on, as far as a long sum or an input."""
    for _ in range(_TABLE_OPS):
        yield node
        if elements.is_table_read(node):
            operands = [node.inputs[1]]
        elif node.op == "reduce_sum":
            is_short = node.inputs[0].size <= _SHORT_SUM * node.size
            operands = bit_operands(node) or list(node.inputs if is_short else ())
        else:
            operands = [node.inputs[0]] if node.op in ("take", "take_along") else carried(node)
        if not operands:
            return
        node = max(operands, key=lambda x: x.size)


def _routed_reach(total: Node, read: Node) -> Share | None:
    """With entries chosen at run time, each term takes one block. The source is whatever those were picked from."""
    sizes = [x.size for x in _main_line(read.inputs[0])]
    start = next((n for n, size in enumerate(sizes) if size * _WIDENING <= sizes[0]), None)
    if start is None or read.op != "take_along":
        return None
    narrowest = next(n for n in range(start, len(sizes)) if sizes[n + 1 : n + 2] > [sizes[n]] or n == len(sizes) - 1)
    part = _BLOCK * (total.inputs[0].size // total.size)
    return Share(part, part * max(sizes[narrowest:]) // sizes[narrowest])


def certain_share(total: Node) -> float:
    """How much of a sum's reach has weights for certain. A quaternion's four components all read whole blocks."""
    return 1 if total.shape[-2:-1] == (_BLOCK,) else _CERTAIN


def reach(total: Node) -> Share | None:
    """How many inputs a `reduce_sum` weights through tables, and out of how many, if it does so."""
    if total.dtype == F32 or not (read := _table_read(total.inputs[0])):
        return None
    if not read.rearranges:
        return None if bit_operands(total) else _routed_reach(total, read)
    table, rows = read.inputs[0], math.prod(read.shape[: read.attributes["axis"]])
    terms = elements.summed_from(total, np.arange(max(1, total.size // rows)))
    entries = read.rearrange(positions(table)).ravel()[terms]
    if not np.ptp(entries - entries[0], axis=1).any():  # a sliding window: no entry is chosen
        return None
    waists = _waists(total.inputs[0], terms[0], _variables)
    sources = ((x, len(places)) for x, places, scaled in waists if x.serial <= table.serial and not scaled)
    x, count = min(sources, key=lambda source: source[0].size, default=(table, 0))
    if not rows <= x.size <= table.size // _WIDENING:
        return None
    # The source is wider if x is a part of it. If x repeats it, as windows do, its channels cannot be told.
    # Only mantissas lead back to it, since exponents come by a path of their own.
    earlier = _waists(x, np.arange(x.size), _within_stage)
    covered = min(len(places) / max(y.size, x.size) for y, places, _ in earlier)
    return Share(count, round(x.size / rows / covered))
