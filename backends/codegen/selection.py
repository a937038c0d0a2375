"""Choosing among a row's values: the largest, the k largest, and a draw by weight. Ties go to the lowest index."""

from collections.abc import Callable

from icosa.backends.codegen.code import Memory, Value, Variable
from icosa.backends.codegen.machine import Machine, Term
from icosa.backends.codegen.primitives import shift_and_add
from icosa.ir.types import Bounds

_LARGEST = (1 << 31) - 1


def indices(position: Value, lanes: int) -> Value:
    return position.code.vector(range(lanes)) + position.resized(32)


def first_largest(machine: Machine, values: Term, size: int) -> Value:
    largest = machine.fold(size, values, Value.maximum, machine.code.constant(-_LARGEST))

    def index(position: Value, lanes: int) -> Value:
        return values(position, lanes).equals(largest).choose(indices(position, lanes), size)

    return machine.fold(size, index, Value.minimum, machine.code.constant(size))


def top_k(machine: Machine, row: Memory, size: int, k: int, result: Memory) -> None:
    """The k largest in order, by a pass for each. A value and its complemented index make one key with no ties."""
    code = machine.code
    smallest = code.constant(-(1 << 63), 64)
    previous = Variable(code.constant((1 << 63) - 1, 64))

    def key(position: Value, lanes: int) -> Value:
        value = (row.load(position, lanes).resized(64) << 32) | (indices(position, lanes) ^ _LARGEST)
        return (value < previous.value).choose(value, smallest)

    with code.loop(k) as rank:
        previous.value = machine.fold(size, key, Value.maximum, smallest)
        with machine.once():
            result.store(rank, previous.value.resized(32) ^ _LARGEST)


def _bisect(count: Callable[[Value], Value], k: int, low: Value, high: Value) -> Value:
    """A point where a falling `count` is k, or else the last where it is more. At `low` it must be at least k."""
    first, last = Variable(low), Variable(high)
    with low.code.when(low < high), low.code.repeat() as again:
        middle = last.value - (last.value - first.value).logical_shift(1)
        found = count(middle)
        first.value = (found < k).choose(first.value, middle)
        last.value = (found > k).choose(last.value, middle - (found < k))
        again.value = first.value < last.value
    return first.value


def top_set(machine: Machine, row: Memory, size: int, k: int, result: Memory, bounds: Bounds) -> None:
    """The k largest in any order, by bisecting on the least value taken, and then on how many of its ties are."""
    code = machine.code

    def taken(least: Value, skipped: Value | None, position: Value, lanes: int) -> Value:
        if skipped is None:
            return row.load(position, lanes) > least - 1
        return row.load(position, lanes) > least - (indices(position, lanes) + skipped < size)

    def count(least: Value, skipped: Value | None = None) -> Value:
        return machine.fold(size, lambda *at: taken(least, skipped, *at).resized(32), Value.__add__, code.constant(0))

    largest = machine.fold(size, row.load, Value.maximum, code.constant(-_LARGEST))
    least = _bisect(count, k, code.constant(bounds[0]), largest)
    zero = code.constant(0)
    skipped = _bisect(lambda skipped: count(least, skipped), k, zero, count(least).equals(k).choose(zero, size))
    machine.compact(size, lambda position: taken(least, skipped, position, 1), result)


def total(machine: Machine, values: Memory, size: int) -> Value:
    """The sum in 64 bits."""
    return machine.fold(size, lambda *at: values.load(*at).resized(64), Value.__add__, machine.code.constant(0, 64))


def weighted_draw(machine: Machine, weights: Memory, size: int, random: Value) -> Value:
    """The first index whose running sum exceeds `total * random / 2^32`, found by halving the window that holds it."""
    left, start = shift_and_add(total(machine, weights, size), random, 32), machine.code.constant(0)
    while half := size // 2:
        lower = total(machine, weights + start, half)
        beyond = ((left - lower) >> 63) ^ -1  # all ones if the draw lies in the upper half
        left, start, size = left - (lower & beyond), start + (beyond.resized(32) & half), size - half
    return start
