"""Attention as two integer products, with a softmax in fixed point between them (ir/ops/attention.py).

A cache holds 16-bit integers, with one exponent for each group and place. A weight is read from a table of
exponentials, as a small float. Everything between the products is kept to the places that are in use (ir/prefixes.py).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from icosa.ir import build, ports, prefixes
from icosa.ir.graph import Node, Program, constant, make, next_name, placeholder
from icosa.ir.loop_building import after, carry
from icosa.ir.ops.attention import FRACTION_BITS, FRACTIONS, GUARD_BITS, HALF_BITS, TOP_LEVEL, largest_value_sum
from icosa.ir.types import I32, LIMIT, Array, Shape, Type
from icosa.lowering import arithmetic, functions
from icosa.lowering.precision import Precision
from icosa.lowering.scaled import UNKNOWN, WIDTH, Scaled, offset, rounded_shift, shifted_down

ERROR = 2.0**-6.4  # the most by which a weight is off, relative to itself
_WORD = (-(1 << 31) + 1, (1 << 31) - 1)
_MOST_PRODUCT_BITS = 12  # of a query or a key: more of either would make scores slower
_SCORE_BITS = 7  # after the point
_LARGEST_SCORE, _LARGEST_BIAS = 1 << 27, 1 << 29  # so that a bias can hide any key
_TABLE_SIZE = 16 << _SCORE_BITS  # a key this far below the best has no weight
_CODE_BITS = FRACTION_BITS + TOP_LEVEL.bit_length()  # of a table's word: the weight as a float, below its value
_VALUE_BITS = WIDTH - _CODE_BITS - 1  # of that value, after the point
_HIDDEN = -LIMIT
_DIVISION = Precision(bits=14, noisy=True, may_share=True)


@dataclass(frozen=True)
class Cache:
    """Keys are `[groups, width / 2, places]` and values `[groups, places, width / 2]`."""

    m: Node
    e: Node  # [groups, 1, places]
    holds_keys: bool

    def stored(self) -> tuple[Node, Node]:
        return self.m, self.e


def _packed(x: Node) -> Node:
    """Two 16-bit integers in each word, along the last of three axes."""
    pairs = build.reshape(_even(x), *x.shape[:2], -1, 2)
    low, high = (build.take(pairs, np.array(half), 3) for half in range(2))
    return (high << HALF_BITS) + (low & (1 << HALF_BITS) - 1)


def _even(x: Node) -> Node:
    """With a zero after an odd number of elements."""
    return build.concat([x, constant(np.zeros((*x.shape[:2], x.shape[2] % 2), int))], 2)


def _narrowed(x: Scaled, bits: int) -> tuple[Node, Node]:
    """Integers of that many bits and a sign, with one exponent along the last of three axes."""
    x, limit = x.normalised([2], zero_is_smallest=True), (1 << bits) - 1
    e = build.broadcast(offset(x.e, WIDTH - bits), (*x.m.shape[:2], 1))
    return build.clamp(rounded_shift(x.m, WIDTH - bits), -limit, limit), build.clamp(e, *ports.EXPONENT_RANGE)


def _product_bits(width: int) -> tuple[int, int]:
    """The bits of a query and of a key, such that a sum of `width` products fits a word."""
    bits = WIDTH - (width - 1).bit_length()
    return min(bits // 2, _MOST_PRODUCT_BITS), min(bits - bits // 2, _MOST_PRODUCT_BITS)


class Caches:
    """Lowers the tables that attention reads, from the state or the carry that holds each to its last write."""

    def __init__(self, program: Program) -> None:
        self._holds_keys: dict[Node, bool] = {}
        following = {old: new for loop in program.loops.values() for old, new in loop.carried.items()}
        for node in (x for x in program.nodes if x.op == "attention"):
            for table, holds_keys in zip(node.inputs[1:3], (True, False), strict=True):
                while table.op in ("update", "after"):
                    self._holds_keys[table], table = holds_keys, table.inputs[0]
                self._holds_keys.update(dict.fromkeys((table, following.get(table, table)), holds_keys))

    def __contains__(self, node: Node) -> bool:
        return node in self._holds_keys

    def _shapes(self, node: Node) -> tuple[Shape, Shape]:
        places, groups, width = node.shape
        words = (width + 1) // 2
        return (groups, words, places) if self._holds_keys[node] else (groups, places, words), (groups, 1, places)

    def state(self, node: Node) -> Cache:
        words, exponents = (Type(I32, shape) for shape in self._shapes(node))
        m = placeholder(node.name, words, _WORD, is_state=True)
        e = placeholder(f"{node.name}.scale", exponents, ports.EXPONENT_RANGE, is_state=True)
        return Cache(m, e, self._holds_keys[node])

    def carry(self, node: Node, turn: Node) -> Cache:
        (words, exponents), zero = self._shapes(node), constant(0)
        return Cache(
            carry(zero, turn, words, _WORD), carry(zero, turn, exponents, ports.EXPONENT_RANGE), self._holds_keys[node]
        )


def next_state(state: Cache, written: Cache) -> dict[str, Node]:
    """The outputs that feed a cache."""
    return {next_name(state.m.name): written.m, next_name(state.e.name): written.e}


def cache_after(table: Cache, end: Node) -> Cache:
    return Cache(after(table.m, end), after(table.e, end), table.holds_keys)


def written(table: Cache, row: Scaled, place: Node) -> Cache:
    """`row` is `[1, groups, width]`."""
    _, groups, width = row.m.shape
    bits = _product_bits(width)[1] if table.holds_keys else HALF_BITS - 1
    m, e = _narrowed(row, bits)
    words, axis = _packed(m << (HALF_BITS - 1 - bits)), 2 if table.holds_keys else 1
    words = build.reshape(words, *((groups, -1, 1) if table.holds_keys else (groups, 1, -1)))
    exponents = make("update", table.e, build.reshape(e, groups, 1, 1), place, axis=2)
    return Cache(make("update", table.m, words, place, axis=axis), exponents, table.holds_keys)


@cache
def _exponentials() -> Array:
    """For each distance below the best score: the weight as a float of `value_sum`, and above that its value.

    The last word is zero.
    """
    mantissas, exponents = np.frexp(np.exp(-np.arange(_TABLE_SIZE - 1) / (1 << _SCORE_BITS)))
    codes = ((TOP_LEVEL - 1 + exponents) << FRACTION_BITS) + np.rint((2 * mantissas - 1) * FRACTIONS).astype(int)
    weights = np.ldexp(1 + codes % FRACTIONS / FRACTIONS, (codes >> FRACTION_BITS) - TOP_LEVEL)
    return np.append((np.rint(weights * 2**_VALUE_BITS).astype(int) << _CODE_BITS) + codes, 0)


def _fixed(m: Node, e: Node, limit: int) -> Node:
    """`m * 2^e` as a score of at most `limit` in size. It is never larger than `m`."""
    return build.clamp(shifted_down(m, -_SCORE_BITS - e), -limit, limit)


def _scores(query: Scaled, keys: Cache, bias: Scaled, cap: float) -> Node:
    query_bits, key_bits = _product_bits(query.m.shape[2])
    m, e = _narrowed(query, query_bits)
    sums = make("key_scores", _even(m), keys.m, drop=HALF_BITS - 1 - key_bits)
    e = e + keys.e
    if cap:
        capped = arithmetic.times_constant(functions.tanh(Scaled(sums, e, UNKNOWN)), cap).normal
        sums, e = capped.m, capped.e
    scores = _fixed(sums, e, _LARGEST_SCORE)
    return scores if bias.is_zero else scores + _fixed(bias.normal.m, bias.normal.e, _LARGEST_BIAS)


def attend(node: Node, query: Scaled, keys: Cache, values: Cache, bias: Scaled, count: Node) -> Scaled:
    scores = prefixes.first(_scores(query, keys, bias, float(node.inputs[4].array)), count, _HIDDEN)
    distance = build.clamp(build.reduce_max(scores, [2]) - scores, 0, _TABLE_SIZE - 1)
    words = build.take(constant(_exponentials(), "table.attention"), distance)
    total = build.reduce_sum(prefixes.first(words >> _CODE_BITS, count, 0), [2])

    # A weight takes on its value's exponent, and the largest that results is brought to the top level.
    codes = build.select(words, (words & (1 << _CODE_BITS) - 1) + (values.e << FRACTION_BITS), _HIDDEN)
    codes = prefixes.first(codes, count, _HIDDEN)
    levels = (build.reduce_max(codes, [2]) >> FRACTION_BITS) - TOP_LEVEL
    levels = build.clamp(levels, ports.EXPONENT_RANGE[0] - TOP_LEVEL, ports.EXPONENT_RANGE[1])
    weights = build.clamp(codes - (levels << FRACTION_BITS), 0, (1 << _CODE_BITS) - 1)

    drop = max(largest_value_sum(scores.shape[2]).bit_length() - WIDTH, 1)
    sums = make("value_sum", prefixes.first(weights, count, 0), values.m, drop=drop)
    sums = build.sliced(sums, 2, 0, node.shape[2])
    numerator = Scaled(sums, offset(levels, drop - FRACTION_BITS - GUARD_BITS), UNKNOWN).normalised([2])
    share = functions.reciprocal(Scaled(total, constant(-_VALUE_BITS), UNKNOWN))
    return arithmetic.multiply(numerator, share, _DIVISION)
