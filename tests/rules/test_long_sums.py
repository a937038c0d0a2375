"""Dense sums that are no map and no single op, and the lawful sums that look like them."""

from functools import reduce

import numpy as np
import pytest
from support import Graph, broken_rules

import icosa

R = np.random.default_rng(9)


def weights(*shape):
    return R.normal(size=shape)


def columns(g, x, count=32):
    return g.Split(x, axis=1, num_outputs=count, results=count)


def halves(g, x):
    return columns(g, x, 2)


def added(g, terms):
    return reduce(g.Add, terms)


def products(g, x):
    parts = columns(g, x)
    return [g.Mul(a, b) for a, b in zip(parts[:16], parts[16:], strict=True)]


def for_outputs(g, x):
    return g.Unsqueeze(x, [1])


def total(g, terms):
    return g.ReduceSum(terms, [-1])


def level(g, x):
    return g.Cast(g.Clip(g.Mul(x, 4.0), 0.0, 7.0), to=7)


def by_halving(g, x):
    y = g.Mul(*halves(g, x))
    for _ in range(4):
        y = g.Add(*halves(g, y))
    return y


def running(g, x):
    first, *rest = products(g, x)
    sums = [first]
    for term in rest:
        sums.append(g.Add(sums[-1], term))
    return g.Concat(*map(g.Relu, sums), axis=1)


def in_chunks(g, x):
    parts = columns(g, x, 4)
    return added(g, [g.MatMul(g.Unsqueeze(a, [1]), g.Unsqueeze(b, [2])) for a, b in (parts[:2], parts[2:])])


def quarter_squares(g, x):
    x, w = for_outputs(g, x), weights(5, 32)
    return total(g, g.Sub(g.Pow(g.Add(x, w), 2.0), g.Pow(g.Sub(x, w), 2.0)))


def sliding(g, x, taps, pad=0):
    return g.Conv(g.Reshape(x, [0, 1, -1]), weights(2, 1, taps), pads=[pad, pad])


def rolled(g, x):
    return added(g, [g.Mul(g.Gather(x, np.roll(np.arange(32), n), axis=1), w) for n, w in enumerate(weights(32))])


def routed(g, x, outputs=32):
    return g.MatMul(x, weights(32, outputs) * (np.arange(32)[:, None] % 2 == np.arange(outputs) % 2))


def gated_residuals(g, x):
    for _ in range(12):
        x = g.Add(x, g.Mul(g.Relu(routed(g, x)), routed(g, x)))
    return g.LayerNormalization(x, np.ones(32))


DENSE = {
    "a ReLU on each term": lambda g, x: total(g, g.Relu(g.Mul(for_outputs(g, x), weights(5, 32)))),
    "the size of each term": lambda g, x: total(g, g.Abs(g.Mul(for_outputs(g, x), weights(5, 32)))),
    "a threshold for each term": lambda g, x: total(g, g.Relu(g.Add(for_outputs(g, x), weights(5, 32)))),
    "weights on both sides": lambda g, x: total(
        g, g.Mul(g.Sin(g.Add(for_outputs(g, x), weights(5, 32))), weights(5, 32))
    ),
    "tiled inputs": lambda g, x: total(g, g.Reshape(g.Softsign(g.Mul(g.Tile(x, [1, 3]), weights(96))), [0, 3, 32])),
    "one output": lambda g, x: total(g, g.Clip(g.Mul(x, weights(32)), -9.0, 9.0)),
    "own functions, added": lambda g, x: added(g, [g.Relu(g.Mul(part, weights(4))) for part in columns(g, x)]),
    "quarter squares": quarter_squares,
    "a ReLU on each product": lambda g, x: total(g, g.Relu(g.Mul(*halves(g, x)))),
    "products with a bias": lambda g, x: total(g, g.Add(g.Mul(*halves(g, x)), 1.0)),
    "products, added": lambda g, x: added(g, products(g, x)),
    "products, subtracted": lambda g, x: reduce(g.Sub, products(g, x)),
    "products, stacked": lambda g, x: total(g, g.Concat(*products(g, x), axis=1)),
    "products, by halving": by_halving,
    "products, in a running sum": running,
    "products, in two reductions": lambda g, x: g.ReduceSum(total(g, g.Reshape(g.Mul(*halves(g, x)), [0, 4, 4])), [1]),
    "products, in chunks": in_chunks,
    "tables, added": lambda g, x: added(g, [g.Gather(weights(8, 5), level(g, part)) for part in columns(g, x)]),
    "a filter along channels": lambda g, x: sliding(g, x, 24),
    "a padded filter": lambda g, x: sliding(g, g.Relu(x), 31, 15),
    "a long filter": lambda g, x: sliding(g, g.Tile(x, [1, 6]), 160),
    "a filter along embeddings": lambda g, x: g.Conv(
        g.Unsqueeze(g.Gather(weights(8, 20), level(g, x)), [1]), weights(1, 1, 1, 15)
    ),
    "a circulant, by rolls": rolled,
}
LAWFUL = {
    "an L1 scan": lambda g, x: total(g, g.Abs(g.Sub(for_outputs(g, g.Mul(x, weights(32))), weights(5, 32)))),
    "a scan by squares": lambda g, x: g.ReduceSumSquare(g.Sub(for_outputs(g, x), weights(5, 32)), [2]),
    "a Hamming scan": lambda g, x: total(g, g.Cast(g.Xor(for_outputs(g, g.Greater(x, 0.0)), weights(5, 32) > 0), to=1)),
    "a norm after a gain": lambda g, x: g.ReduceL2(g.Mul(x, weights(32)), [1]),
    "a layer norm after a gain": lambda g, x: g.LayerNormalization(g.Relu(g.Mul(x, weights(32))), np.ones(32)),
    "a total after a bias": lambda g, x: total(g, g.Relu(g.Add(x, weights(32)))),
    "own functions of half": lambda g, x: total(g, g.Relu(g.Mul(for_outputs(g, halves(g, x)[0]), weights(5, 16)))),
    "two totals of one input": lambda g, x: g.Sub(total(g, g.Relu(g.Mul(x, 2.0))), g.ReduceMean(g.Sin(x), [1])),
    "eight products": lambda g, x: added(g, products(g, x)[:8]),
    "squares, added": lambda g, x: added(g, [g.Mul(part, part) for part in columns(g, x)]),
    "a shared factor": lambda g, x: added(g, [g.Mul(part, g.ReduceMax(x, [1])) for part in columns(g, x)]),
    "gated residuals": gated_residuals,
    "one table, added": lambda g, x: added(
        g, [g.Gather(table, level(g, part)) for table in [g.operand(weights(8, 5))] for part in columns(g, x)]
    ),
    "a filter over half the channels": lambda g, x: sliding(g, x, 16),
    "a depthwise filter on gated values": lambda g, x: g.Conv(
        g.Reshape(g.Mul(*halves(g, g.Tile(x, [1, 2]))), [0, 2, 4, 4]), weights(2, 1, 3, 3), group=2
    ),
}


def verdict(tmp_path, write, *shape):
    g = Graph()
    return broken_rules(icosa.lint(g.save(tmp_path / "m.onnx", write(g, g.input("x", *shape)))))


@pytest.mark.parametrize("case", DENSE)
def test_every_spelling_is_dense(tmp_path, case):
    assert verdict(tmp_path, DENSE[case], 32) == ["dense-contraction"]


@pytest.mark.parametrize("case", LAWFUL)
def test_lookalikes_are_not(tmp_path, case):
    assert set(verdict(tmp_path, LAWFUL[case], 32)) <= {"dense-kernel"}


def test_time_is_no_channel_axis(tmp_path):
    assert verdict(tmp_path, lambda g, x: g.Conv(x, weights(2, 1, 24)), 1, 32) == []
    assert verdict(tmp_path, lambda g, x: g.ReduceMean(g.Relu(g.Add(x, weights(16, 4))), [1]), 16, 4) == []
