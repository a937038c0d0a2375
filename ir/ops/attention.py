"""One token's attention to caches of keys and values: the float op, and the two integer products that serve it.

There are g groups of r heads. The heads of a group share its keys and values, which have p places.

    attention query, keys, values, bias, cap, count      [g,r,d], [p,g,d] and [p,g,n] give [g,r,n]
    key_scores query, keys                               [g,r,d] and [g,d/2,p] give [g,r,p]
    value_sum weights, values                            [g,r,p] and [g,p,n/2] give [g,r,n]

`attention` takes the softmax of `query . key + bias` over the first `count` places. Unless `cap` is zero, the product
first becomes `cap * tanh(product)`.

A served cache holds two 16-bit integers in each word, the earlier one in the low half. `key_scores` drops the low
`drop` bits of each, and its sums are exact. A weight of `value_sum` is a level from 0 to 31 above a 6-bit fraction f.
A term is `(64 + f) * round(value * 16 / 2^(31 - level))`, so a weight of zero adds nothing. The exact sum is divided by
2^drop. Both roundings take halves up.
"""

import numpy as np

from icosa.ir.ops.declaration import OTHER, Ranges, Types, align_rank, declare, magnitude, per_sample, require
from icosa.ir.types import F32, I32, Array, Attributes, Bounds, Type

_MOST_PLACES = 4095  # so that a word holds the sum of a term for each
MOST_TOKENS = 4032  # the longest text whose cache has no more
HALF_BITS = 16  # of an element of a cache
FRACTION_BITS, TOP_LEVEL, GUARD_BITS = 6, 31, 4
FRACTIONS = 1 << FRACTION_BITS
PLACE_RUN = 64  # a cache has whole runs of this many places, which vector code takes together
_QUERY_LIMIT = 1 << 14
_QUERIES_AT_ONCE = 128


def capacity(longest: int) -> int:
    """The places of a cache for that many tokens: an odd number of runs, so that its rows use different cache sets."""
    return (-(-longest // PLACE_RUN) | 1) * PLACE_RUN


def _attention_type(types: Types, _: Attributes) -> Type:
    query, keys, values, bias, cap, count = (t.shape for t in types)
    require([t.dtype for t in types] == [F32] * 5 + [I32], "it takes five floats and a count")
    require(len(query) == len(keys) == len(values) == 3 and cap == count == (), "an operand has the wrong rank")
    require(keys[1:] == query[::2] and keys[:2] == values[:2], "its caches do not fit its query")
    scores = (*query[:2], keys[0])
    require(np.broadcast_shapes(bias, scores) == scores, "its bias does not fit its scores")
    return Type(F32, (*query[:2], values[2]))


def _attend(query: Array, keys: Array, values: Array, bias: Array, cap: float, counts: Array) -> Array:
    """Many samples' attention to one pair of caches, as two matrix products for each group."""
    (samples, groups, heads, _), live = query.shape, int(counts.max())
    rows = query.swapaxes(0, 1).reshape(groups, samples * heads, -1)
    scores = (rows @ keys[:live].transpose(1, 2, 0)).reshape(groups, samples, heads, live)
    scores = (cap * np.tanh(scores) if cap else scores) + bias[..., :live].swapaxes(0, 1)
    np.copyto(scores, -np.inf, where=np.arange(live) >= counts[:, None, None])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    sums = weights.reshape(groups, -1, live) @ values[:live].swapaxes(0, 1)
    return np.asarray(sums.reshape(groups, samples, heads, -1) / weights.sum(-1, keepdims=True)).swapaxes(0, 1)


def _attention(query: Array, keys: Array, values: Array, bias: Array, cap: Array, count: Array) -> Array:
    step = _QUERIES_AT_ONCE if len(keys) == len(values) == len(cap) == 1 else 1
    query, keys, values, bias, cap, count = per_sample([query, keys, values, align_rank(bias, 3), cap, count])
    parts = [
        _attend(query[n : n + step], keys[n], values[n], bias[n : n + step], float(cap[n]), count[n : n + step])
        for n in range(0, len(query), step)
    ]
    return np.concatenate(parts)


def _halves(words: Array, axis: int) -> Array:
    """The 16-bit elements of a cache, whose `axis` (counted from the end) becomes twice as long."""
    pairs = np.stack([words.astype(np.int16), words >> HALF_BITS], axis)
    return pairs.reshape(*words.shape[:axis], -1, *words.shape[axis:][1:])


def _key_scores_type(types: Types, _: Attributes) -> Type:
    query, keys = (t.shape for t in types)
    require(all(t.dtype == I32 and len(t.shape) == 3 for t in types), "it takes integers of three axes")
    require(query[::2] == (keys[0], 2 * keys[1]), "it needs [g,r,d] and [g,d/2,p]")
    require(keys[2] % PLACE_RUN == 0, f"its places must be a multiple of {PLACE_RUN}")
    return Type(I32, (*query[:2], keys[2]))


def _key_scores(query: Array, keys: Array, drop: int) -> Array:
    """In float64, which is exact for sums of 32 bits."""
    return np.asarray(query.astype(float) @ (_halves(keys, -2) >> drop).astype(float), np.int64)


def _key_scores_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    require(0 <= a["drop"] < HALF_BITS and magnitude(ranges[0]) < _QUERY_LIMIT, "its query or its drop is too wide")
    largest = types[0].shape[2] * magnitude(ranges[0]) << (HALF_BITS - 1 - a["drop"])
    return -largest, largest


def _value_sum_type(types: Types, _: Attributes) -> Type:
    weights, values = (t.shape for t in types)
    require(all(t.dtype == I32 and len(t.shape) == 3 for t in types), "it takes integers of three axes")
    require(weights[::2] == values[:2], "it needs [g,r,p] and [g,p,n/2]")
    require(values[1] <= _MOST_PLACES and values[1] % PLACE_RUN == 0, "it has too many places, or part of a run")
    return Type(I32, (*weights[:2], 2 * values[2]))


def _weighted(weights: Array, values: Array) -> Array:
    """One sample's exact sums. Places after the last weight that is not zero add nothing."""
    live = int(np.flatnonzero(weights.any((0, 1))).max(initial=0)) + 1
    weights, values = weights[..., :live, None], _halves(values[:, None, :live], -1) << GUARD_BITS
    shift = TOP_LEVEL - (weights >> FRACTION_BITS)
    return np.asarray(((FRACTIONS + weights % FRACTIONS) * ((values + (1 << shift >> 1)) >> shift)).sum(2))


def _value_sum(weights: Array, values: Array, drop: int) -> Array:
    sums = np.stack([_weighted(*sample) for sample in zip(*per_sample([weights, values]), strict=True)])
    return np.asarray((sums + (1 << drop >> 1)) >> drop)


def largest_value_sum(places: int) -> int:
    """The most that the exact sum can be in size."""
    return places * (2 * FRACTIONS - 1) << (HALF_BITS - 1 + GUARD_BITS)


def _value_sum_bounds(ranges: Ranges, types: Types, a: Attributes) -> Bounds:
    (low, high), drop = ranges[0], a["drop"]
    require(low >= 0 and high >> FRACTION_BITS <= TOP_LEVEL, "a weight may have no level")
    require(1 <= drop <= HALF_BITS, "it drops too few bits, or too many")
    largest = (largest_value_sum(types[0].shape[2]) >> drop) + 1
    return -largest, largest


declare("attention", 6, {}, OTHER, _attention_type, _attention)
declare("key_scores", 2, {"drop": int}, OTHER, _key_scores_type, _key_scores, _key_scores_bounds)
declare("value_sum", 2, {"drop": int}, OTHER, _value_sum_type, _value_sum, _value_sum_bounds)
