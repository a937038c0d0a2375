"""The two products of attention (ir/ops/attention.py), over the first `count` places of a cache.

On a CPU neither takes a product for each term. A query is written once as signed powers of two, so a score is a few
shifted adds for each element. Values are added into one bucket for each fraction that a weight can have, and the
buckets are weighed at the end by running sums. On a GPU each term is a product by shifts and adds.
"""

from typing import NamedTuple

from icosa.backends.codegen.code import Memory, Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.primitives import product
from icosa.ir.graph import Node
from icosa.ir.ops import magnitude
from icosa.ir.ops.attention import FRACTION_BITS, FRACTIONS, GUARD_BITS, HALF_BITS, PLACE_RUN, TOP_LEVEL

_WIDE_LANES = 16  # of 64-bit sums that fit the registers
_WORDS_AHEAD = 1024  # of the values, that are prefetched


class Operands(NamedTuple):
    left: Memory  # the query, or the weights
    cache: Memory
    result: Memory
    scratch: Memory
    count: Value


def _query_bits(node: Node) -> int:
    return max(magnitude(node.inputs[0].bounds).bit_length(), 1)


def _digit_list_size(node: Node) -> int:
    """Words for one head: a count, and a pair for each digit and for one more. No two digits are adjacent."""
    return 2 * (node.inputs[0].shape[2] * (_query_bits(node) // 2 + 1) + 2)


def scratch_size(node: Node) -> int:
    _, heads, width = node.inputs[0].shape
    if node.op == "key_scores":
        return 2 * width * PLACE_RUN + heads * _digit_list_size(node)
    return FRACTIONS * node.shape[2]


def _keys(words: Value, drop: int) -> tuple[Value, Value]:
    return (words << HALF_BITS) >> (HALF_BITS + drop), words >> (HALF_BITS + drop)


def _list_digits(node: Node, query: Memory, digits: Memory, lanes: int) -> None:
    """Lists the non-adjacent form of each element, as a row of the unpacked keys and a shift. The count is first."""
    code, end = query.code, Variable(query.code.index(2))
    with code.loop(node.inputs[0].shape[2]) as element:
        x = query.load(element)
        triple = x.times(3)
        remaining, negative = (triple ^ x) >> 1, (x & (triple ^ -1)) >> 1
        for _ in range(_query_bits(node) // 2 + 1):
            shift = (remaining | 1).leading_zeros() ^ 31
            row = (element.resized(32) << 1) + ((negative >> shift) & 1)
            digits.store(end.value, row.times(lanes))
            digits.store(end.value + 1, shift)
            end.advance(remaining.nonzero().resized(32) << 1)
            remaining &= (code.constant(1) << shift) ^ -1
    digits.store(0, end.value.resized(32))


def _scores_by_digits(machine: Machine, node: Node, group: Operands) -> None:
    code, lanes, (_, heads, places), width = machine.code, machine.lanes, node.shape, node.inputs[0].shape[2]
    unpacked, lists, list_size = group.scratch, group.scratch + 2 * width * PLACE_RUN, _digit_list_size(node)
    with code.loop(heads) as head:
        _list_digits(node, group.left + head.times(width), lists + head.times(list_size), lanes)

    def score(place: Value, _: int) -> None:
        with machine.rows(width // 2, places) as (_, pair, start):
            words = group.cache + start + place
            for line in range(0, lanes if lanes > 1 else 0, 16):
                words.prefetch(lanes + line)
            low, high = _keys(words.load(0, lanes), node.attributes["drop"])
            for number, keys in enumerate((low, -low, high, -high)):
                (unpacked + pair.times(4 * lanes)).store(number * lanes, keys)
        with machine.rows(heads, places) as (_, head, start):
            digits, total = lists + head.times(list_size), Variable(code.constant(0, lanes=lanes))
            with code.loop(digits.load(), 2, 2) as digit:
                total.value += unpacked.load(digits.load(digit), lanes) << digits.load(digit + 1)
            group.result.store(start + place, total.value)

    machine.sweep(group.count, score)


def _scores_by_products(machine: Machine, node: Node, group: Operands) -> None:
    code, (_, heads, places), width, bits = machine.code, node.shape, node.inputs[0].shape[2], _query_bits(node)
    with code.loop(heads) as head:

        def score(place: Value, _: int) -> None:
            total, word = Variable(code.constant(0)), Variable(place)
            with code.loop(width, 2) as element:
                query = group.left + head.times(width) + element
                for half, key in enumerate(_keys(group.cache.load(word.advance(places)), node.attributes["drop"])):
                    total.value += product(key << bits, query.load(half), bits, signed=True)
            group.result.store(head.times(places) + place, total.value)

        machine.sweep(group.count, score)


def _term(values: Value, weight: Value) -> Value:
    shift = (weight >> FRACTION_BITS) ^ TOP_LEVEL
    return ((values << GUARD_BITS) + weight.code.constant(1).hidden_shift(shift).logical_shift(1)) >> shift


def _rounded(total: Value, node: Node) -> Value:
    drop = node.attributes["drop"]
    return (total + (1 << drop >> 1)).logical_shift(drop).resized(32)


def _sums_by_buckets(machine: Machine, node: Node, group: Operands) -> None:
    code, (_, heads, width), places, buckets = machine.code, node.shape, node.inputs[0].shape[2], group.scratch
    with code.loop(heads) as head:
        machine.sweep(FRACTIONS * width, lambda at, lanes: buckets.store(at, code.constant(0, lanes=lanes)))
        weights, row = group.left + head.times(places), Variable(code.index(0))
        with code.loop(group.count) as place:
            weight, values = weights.load(place), group.cache.of(HALF_BITS) + row.advance(width)
            bucket = buckets + (weight & FRACTIONS - 1).times(width)

            def add(at: Value, lanes: int) -> None:
                if lanes > 1:
                    values.prefetch(at + 2 * _WORDS_AHEAD)
                bucket.store(at, bucket.load(at, lanes) + _term(values.load(at, lanes).resized(32), weight))

            machine.sweep(width, add)

        def weigh(at: Value, lanes: int) -> None:
            """A bucket is in `running` for as many turns as its fraction."""
            running, total = (Variable(code.constant(0, 64, lanes)) for _ in range(2))
            start = Variable(at + (FRACTIONS - 1) * width)
            with code.loop(FRACTIONS):
                total.value += running.value
                running.value += buckets.load(start.advance(-width), lanes)
            group.result.store(head.times(width) + at, _rounded(total.value + (running.value << FRACTION_BITS), node))

        machine.sweep(width, weigh, min(machine.lanes, _WIDE_LANES))


def _sums_by_products(machine: Machine, node: Node, group: Operands) -> None:
    code, (_, heads, width), places = machine.code, node.shape, node.inputs[0].shape[2]
    bits = FRACTION_BITS + 1
    with code.loop(heads) as head, machine.rows(width, places) as (crew, column, _):

        def term(place: Value, _: int) -> Value:
            weight = group.left.load(head.times(places) + place)
            low, high = _keys(group.cache.load(place.times(width // 2) + (column >> 1)), 0)
            value = _term(column.has_bit(0).choose(high, low), weight)
            return product(value << bits, (weight & FRACTIONS - 1) + FRACTIONS, bits, signed=False).resized(64)

        total = crew.fold(group.count, term, Value.__add__, code.constant(0, 64))
        with crew.once():
            group.result.store(head.times(width) + column, _rounded(total, node))


def emit_product(machine: Machine, node: Node, operands: Operands) -> None:
    """`key_scores` or `value_sum`."""
    on_one_thread, on_many = {
        "key_scores": (_scores_by_digits, _scores_by_products),
        "value_sum": (_sums_by_buckets, _sums_by_products),
    }[node.op]
    groups, tensors = node.shape[0], (*node.inputs, node)
    with machine.code.loop(groups) as group:
        own = (memory + group.times(x.size // groups) for memory, x in zip(operands[:3], tensors, strict=True))
        (on_one_thread if machine.threads == 1 else on_many)(machine, node, Operands(*own, *operands[3:]))
