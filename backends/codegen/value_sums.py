"""The kernels of `value_sum`, for one group of heads.

On a CPU, each place's values are shifted by its weight's level, and added to the bucket of its weight's fraction. The
buckets are weighed at the end, by running sums. So there is no product for each term, as there is on a GPU.
"""

from icosa.backends.codegen.cache_operands import Operands, halves
from icosa.backends.codegen.code import LINE_WORDS, Memory, Value, Variable
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.primitives import product
from icosa.ir.graph import Node
from icosa.ir.ops.attention import FRACTION_BITS, FRACTIONS, GUARD_BITS, HALF_BITS, TOP_LEVEL

_WIDE_LANES = 16  # of 64-bit sums that fit the registers
_WORDS_AHEAD = 512  # of the values, that are prefetched


def scratch_size(node: Node) -> int:
    """The buckets, and three words for each place."""
    return FRACTIONS * node.shape[2] + 3 * node.inputs[0].shape[2]


def _shift(weight: Value) -> Value:
    return (weight >> FRACTION_BITS) ^ TOP_LEVEL


def _half(shift: Value) -> Value:
    """What rounds a shift to the nearest."""
    return shift.code.constant(1).hidden_shift(shift).logical_shift(1)


def _rounded(total: Value, node: Node) -> Value:
    drop: int = node.attributes["drop"]
    return (total + (1 << drop >> 1)).logical_shift(drop).resized(32)


def _weigh(machine: Machine, node: Node, buckets: Memory, result: Memory) -> None:
    """Also empties the buckets. Each is in `running` for as many turns as its fraction."""
    code, width = machine.code, node.shape[2]

    def weigh(at: Value, lanes: int) -> None:
        running, total = (Variable(code.constant(0, 64, lanes)) for _ in range(2))
        start = Variable(at + (FRACTIONS - 1) * width)
        with code.loop(FRACTIONS):
            bucket = buckets + start.advance(-width)
            total.value += running.value
            running.value += bucket.load(0, lanes)
            bucket.store(0, code.constant(0, lanes=lanes))
        result.store(at, _rounded(total.value + (running.value << FRACTION_BITS), node))

    machine.sweep(width, weigh, min(machine.lanes, _WIDE_LANES))


def on_one_thread(machine: Machine, node: Node, group: Operands) -> None:
    code, width, places, buckets = machine.code, node.shape[2], node.inputs[0].shape[2], group.scratch
    starts, shifts, roundings = (buckets + FRACTIONS * width + number * places for number in range(3))
    machine.sweep(FRACTIONS * width, lambda at, lanes: buckets.store(at, code.constant(0, lanes=lanes)))
    with group.heads() as head:

        def decode(place: Value, lanes: int) -> None:
            weights = group.left.load(head.times(places) + place, lanes)
            starts.store(place, (weights & FRACTIONS - 1).times(width))
            shifts.store(place, _shift(weights))
            roundings.store(place, _half(_shift(weights)))

        machine.sweep(group.count, decode)
        row = Variable(code.index(0))
        with code.loop(group.count) as place:
            words, bucket = group.cache + row.advance(width // 2), buckets + starts.load(place)
            shift, half = shifts.load(place), roundings.load(place)
            for line in range(0, width // 2 if machine.lanes > 1 else 0, LINE_WORDS):
                words.prefetch(_WORDS_AHEAD + line)

            def add(at: Value, lanes: int) -> None:
                values = words.of(HALF_BITS).load(at, lanes).resized(32)
                bucket.store(at, bucket.load(at, lanes) + (((values << GUARD_BITS) + half) >> shift))

            machine.sweep(width, add, 2 * machine.lanes)
        _weigh(machine, node, buckets, group.result + head.times(width))


def on_many_threads(machine: Machine, node: Node, group: Operands) -> None:
    code, width, places, bits = machine.code, node.shape[2], node.inputs[0].shape[2], FRACTION_BITS + 1
    with group.heads() as head, machine.rows(width, places) as (crew, column, _):

        def term(place: Value, _: int) -> Value:
            weight = group.left.load(head.times(places) + place)
            low, high = halves(group.cache.load(place.times(width // 2) + (column >> 1)))
            value = ((column.has_bit(0).choose(high, low) << GUARD_BITS) + _half(_shift(weight))) >> _shift(weight)
            return product(value << bits, (weight & FRACTIONS - 1) + FRACTIONS, bits, signed=False).resized(64)

        total = crew.fold(group.count, term, Value.__add__, code.constant(0, 64))
        with crew.once():
            group.result.store(head.times(width) + column, _rounded(total, node))
