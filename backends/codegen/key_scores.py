"""The kernels of `key_scores`, for one group of heads.

On a CPU, a query is written once as signed powers of two, of which an element has about four. For each power, the
keys' rows that it picks are added in 16 bits, a few at a time, and that sum is shifted into the score. So there is no
product for each term, as there is on a GPU.
"""

from icosa.backends.codegen.cache_operands import Operands, halves
from icosa.backends.codegen.code import LINE_WORDS, Memory, Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.primitives import product
from icosa.backends.kernels.maps import rounded_up
from icosa.ir.graph import Node
from icosa.ir.ops import magnitude
from icosa.ir.ops.attention import HALF_BITS, PLACE_RUN

_LONGEST_RUN = 8  # rows in one 16-bit sum
_LOW = (1 << HALF_BITS) - 1


def _query_bits(node: Node) -> int:
    return max(magnitude(node.inputs[0].bounds).bit_length(), 1)


class _Layout:
    """Of the scratch: the unpacked keys, a row to sort digits in, and a list for each head.

    Row 2i of the keys is element i at each place of a tile, row 2i + 1 is its complement, and the last row is zero.
    A list has its length, the amount that makes complements into negatives, and then runs: a shift, and its rows.
    """

    def __init__(self, node: Node) -> None:
        _, self.heads, self.width = node.inputs[0].shape
        self.run = min(1 << node.attributes["drop"], _LONGEST_RUN)
        self.powers = _query_bits(node) + 1
        self.sorting_at = (2 * self.width + 1) * PLACE_RUN // 2
        self.lists_at = self.sorting_at + self.width + self.run
        self.list_size = 2 + (self.powers * rounded_up(self.width, self.run) // self.run + 1) * (self.run + 1)


def scratch_size(node: Node) -> int:
    layout = _Layout(node)
    return layout.lists_at + layout.heads * layout.list_size


def _signed_digits(x: Value) -> tuple[Value, Value]:
    """The non-adjacent form: which powers of two `x` has, and which of them count negatively."""
    triple = x.times(3)
    return (triple ^ x) >> 1, (x & (triple ^ -1)) >> 1


def _list_runs(machine: Machine, layout: _Layout, query: Memory, scratch: Memory, runs: Memory) -> None:
    code, row_size, sorting = machine.code, machine.lanes, scratch + layout.sorting_at

    def negatives(element: Value, lanes: int) -> Value:
        return _signed_digits(query.load(element, lanes))[1]

    runs.store(1, machine.fold(layout.width, negatives, Value.__add__, code.constant(0)))
    end = Variable(code.index(2))
    with code.loop(layout.powers) as number:
        power = number.resized(32)

        def pick(element: Value, lanes: int) -> None:
            present, negative = ((digits >> power) & 1 for digits in _signed_digits(query.load(element, lanes)))
            row = ((code.vector(range(lanes)) + element.resized(32)) << 1) + negative
            sorting.store(element, row.times(row_size) | (present - 1))

        machine.sweep(layout.width, pick)
        count = Variable(code.index(0))
        with code.loop(layout.width, 2) as pair:
            for row in (sorting.load(pair), sorting.load(pair + 1)):
                sorting.store(count.value, row)
                count.advance((row >> 31) + 1)
        with code.loop(count.value, layout.run) as first:
            rows = sorting.load(first, layout.run)
            is_spare = code.vector(range(layout.run)) > (count.value - first - 1).resized(32)
            start = end.advance(layout.run + 1)
            runs.store(start, power)
            runs.store(start + 1, is_spare.equals(0).choose(rows, 2 * layout.width * row_size))
    runs.store(0, end.value.resized(32))


def _unpack(machine: Machine, node: Node, keys: Memory, rows: Memory) -> None:
    """A word of a row holds one place of the tile's first half, and one of its second."""
    lanes, drop = machine.lanes, node.attributes["drop"]
    with machine.rows(node.inputs[1].shape[1], node.shape[2]) as (_, pair, start):
        words = keys + start
        first, second = words.load(0, lanes), words.load(lanes, lanes)
        elements = (first & _LOW) | (second << HALF_BITS), first.logical_shift(HALF_BITS) | (second & ~_LOW)
        for number, packed in enumerate(elements):
            row, target = (packed.viewed(HALF_BITS) >> drop).viewed(32), rows + pair.times(4 * lanes)
            target.store(2 * number * lanes, row)
            target.store((2 * number + 1) * lanes, row ^ -1)


def on_one_thread(machine: Machine, node: Node, group: Operands) -> None:
    code, lanes, layout, rows = machine.code, machine.lanes, _Layout(node), group.scratch

    def runs_of(head: Value) -> Memory:
        return group.scratch + layout.lists_at + head.times(layout.list_size)

    rows.store(2 * layout.width * lanes, code.constant(0, lanes=lanes))
    with group.heads() as head:
        _list_runs(machine, layout, group.left + head.times(layout.width), group.scratch, runs_of(head))
    with code.loop(group.count, 2 * lanes) as place:
        _unpack(machine, node, group.cache + place, rows)
        ahead = Variable(place + 2 * lanes)
        with group.heads() as head:
            runs = runs_of(head)
            totals = [Variable(runs.load(1).spread(lanes)) for _ in range(2)]
            with code.loop(runs.load(), layout.run + 1, 2) as start:
                run = runs + start
                if lanes > 1:  # one row of the next tile in each turn: all at once, they would wait for each other
                    with code.when(ahead.value < layout.width // 2 * node.shape[2]):
                        words_ahead = group.cache + ahead.advance(node.shape[2])
                        for line in range(0, 2 * lanes, LINE_WORDS):
                            words_ahead.prefetch(line)
                first, *others = (rows.load(run.load(1 + n), lanes).viewed(HALF_BITS) for n in range(layout.run))
                words, down = sum(others, first).viewed(32), code.constant(HALF_BITS) - run.load()
                for total, at_top in zip(totals, (words << HALF_BITS, words & ~_LOW), strict=True):
                    total.value += at_top >> down
            for half, total in enumerate(totals):
                group.result.store(head.times(node.shape[2]) + place + half * lanes, total.value)


def on_many_threads(machine: Machine, node: Node, group: Operands) -> None:
    code, places, width, bits = machine.code, node.shape[2], node.inputs[0].shape[2], _query_bits(node)
    with group.heads() as head:

        def score(place: Value, _: int) -> None:
            total, word = Variable(code.constant(0)), Variable(place)
            with code.loop(width, 2) as element:
                query = group.left + head.times(width) + element
                for half, key in enumerate(halves(group.cache.load(word.advance(places)), node.attributes["drop"])):
                    total.value += product(key << bits, query.load(half), bits, signed=True)
            group.result.store(head.times(places) + place, total.value)

        machine.sweep(group.count, score)
