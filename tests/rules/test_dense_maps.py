"""The recogniser's short way with a full matrix gives the program that its general method gives."""

import tracemalloc

import numpy as np
import pytest
from support import Graph, expanded

from icosa.frontend.source import open_source
from icosa.ir.text import external_constants, print_program
from icosa.passes import recognise
from icosa.pipeline import Pipeline
from icosa.rules.sheet import weights_hash


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def zeroed(weights, *index):
    weights[index] = 0
    return weights


def product(weights, *shape):
    return lambda g: g.MatMul(g.input("x", *shape, len(weights)), weights)


def convolution(channels, **attributes):
    weights = normal(6, channels // attributes.get("group", 1), 3, 3)
    return lambda g: g.Conv(g.input("x", channels, 7, 8), weights, **attributes)


def reversed_inputs(g):
    return g.MatMul(g.Gather(g.input("x", 2, 12), np.arange(12)[::-1], axis=2), normal(12, 5))


def repeated_inputs(g):
    return g.MatMul(g.Reshape(g.Expand(g.input("x", 12, 1), [1, 12, 2]), [1, 24]), normal(24, 5))


SHORT_WAY = {
    "one row": product(normal(16, 12)),
    "rows": product(normal(16, 12), 3, 2),
    "part of a block": product(normal(14, 5), 3),
    "remade weights": product(normal(516, 132)),
    "stray zeros": product(zeroed(normal(16, 12), slice(3), slice(4))),
    "transposed": lambda g: g.Gemm(g.input("x", 16), normal(12, 16), normal(12), transB=1),
    "on the left": lambda g: g.MatMul(normal(5, 12), g.input("x", 12, 3)),
    "rows out of order": lambda g: g.MatMul(g.Transpose(g.input("x", 2, 3, 12), perm=[0, 2, 1, 3]), normal(12, 5)),
    "a slice": lambda g: g.MatMul(g.Slice(g.input("x", 3, 40), [4], [16], [2]), normal(12, 5)),
    "reversed inputs": reversed_inputs,
    "convolution": convolution(4),
    "padded and strided": convolution(3, pads=[1, 1, 1, 1], strides=[2, 2]),
    "dilated": convolution(4, dilations=[2, 1]),
    "channels last": lambda g: g.Conv(g.Transpose(g.input("x", 6, 6, 4), perm=[0, 3, 1, 2]), normal(8, 4, 3, 3)),
}
GENERAL_WAY = {
    "few terms": product(normal(8, 12)),
    "Hamilton blocks": product(expanded(normal(3, 4, 4))),
    "a zero block": product(zeroed(normal(16, 12), slice(4, 8), 3)),
    "an unread input": product(zeroed(normal(16, 12), 5)),
    "equal weights": product(np.full((16, 1), 0.5)),
    "one channel": convolution(1),
    "groups": convolution(4, group=2),
    "repeated inputs": repeated_inputs,
}


def saved(folder, build):
    g = Graph()
    return open_source(g.save(folder / "m.onnx", build(g)))


@pytest.mark.parametrize("case", SHORT_WAY | GENERAL_WAY)
def test_both_ways_give_one_program(tmp_path, monkeypatch, case):
    source, dense_map, rewrites = saved(tmp_path, (SHORT_WAY | GENERAL_WAY)[case]), recognise.dense_map, []
    monkeypatch.setattr(recognise, "dense_map", lambda *given: rewrites.append(dense_map(*given)) or rewrites[-1])
    found = Pipeline(source).recognised
    monkeypatch.setattr(recognise, "dense_map", lambda *_: None)
    expected = Pipeline(source).recognised

    assert any(rewrites) == (case in SHORT_WAY)
    assert print_program(found) == print_program(expected)
    assert weights_hash(found) == weights_hash(expected)
    for name, node in external_constants(expected).items():
        np.testing.assert_array_equal(external_constants(found)[name].array, node.array, name)


def test_recognising_and_hashing_hold_one_map_at_a_time(tmp_path):
    layers, weights = 12, normal(256, 256).astype(np.float32)

    def stack(g):
        x = g.input("x", 256)
        for layer in range(layers):
            x = g.Relu(g.MatMul(x, weights + layer))
        return x

    pipeline = Pipeline(saved(tmp_path, stack))
    weights_hash(pipeline.simplified)  # reads the source's own weights
    tracemalloc.start()
    weights_hash(pipeline.recognised)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < layers * weights.nbytes / 2
