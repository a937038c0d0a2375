"""An export is never called lawful if its model is not, and stays lawful if its model is."""

import numpy as np
import onnx
import pytest
from support import ROOT, Graph, broken_rules

import icosa
from icosa.backends.exporters import onnx_products

R = np.random.default_rng(8)


def normalised(g, weights):
    return g.Div(weights, g.ReduceSum(weights, [-1]))


def attention(g, x, weigh):
    rows = g.Reshape(x, [0, 2, 16])
    return g.MatMul(weigh(g.MatMul(rows, g.Transpose(rows, perm=[0, 2, 1]))), rows)


def by_squaring(g, x):
    y = g.Add(g.Mul(x, 1 / 256), 1.0)
    for _ in range(8):
        y = g.Mul(y, y)
    return y


def head(g, x):
    return g.Pow(g.Add(x, g.Sqrt(g.Add(g.Mul(x, x), 16.0))), 4.0)


def gated(g, x):
    return g.Mul(*g.Split(x, axis=1, num_outputs=2, results=2))


def routed(g, x):
    """What follows a map is lowered more coarsely, often to one table for a whole chain."""
    return g.MatMul(
        x, R.normal(size=(32, 32)) * np.kron(np.eye(2), np.ones((16, 16))) * (np.arange(32) % 16 < 12)[:, None]
    )


UNLAWFUL = {
    "softmax": lambda g, x: g.Softmax(x),
    "log-softmax": lambda g, x: g.LogSoftmax(x),
    "softmax by squaring": lambda g, x: normalised(g, by_squaring(g, x)),
    "softmax attention": lambda g, x: attention(g, x, g.Softmax),
    "ReLU attention": lambda g, x: attention(g, x, g.Relu),
    "a dot product": lambda g, x: g.ReduceSum(gated(g, x), [1]),
    "sigmoid": lambda g, x: g.Sigmoid(x),
    "tanh": lambda g, x: g.Tanh(x),
    "softplus": lambda g, x: g.Softplus(x),
    "GELU": lambda g, x: g.Gelu(x),
    "SiLU": lambda g, x: g.Mul(x, g.Sigmoid(x)),
}
LAWFUL = {
    "a lone exponential": lambda g, x: g.Exp(x),
    "an ELU before a map": lambda g, x: routed(g, g.Elu(x)),
    "the head": lambda g, x: normalised(g, head(g, x)),
    "its log score": lambda g, x: g.Log(normalised(g, head(g, x))),
    "a layer norm": lambda g, x: g.LayerNormalization(x, np.ones(32)),
    "a norm of gated values": lambda g, x: g.LpNormalization(gated(g, x)),
    "algebraic gates": lambda g, x: g.Add(g.Softsign(x), g.HardSwish(x)),
    "a root gate": lambda g, x: g.Div(x, g.Sqrt(g.Add(g.Mul(x, x), 1.0))),
    "a sine and an arctangent": lambda g, x: g.Concat(g.Sin(x), g.Atan(x), axis=1),
}


def recurrent(g, x, op, keep, ragged=False, **attributes):
    """Two steps, with weights that read a share `keep` of their inputs."""
    gates, read = {"RNN": 1, "GRU": 3}[op], np.arange(32) < 32 * keep
    steps = g.Transpose(g.Reshape(g.Concat(x, g.Abs(x), axis=1), [0, 2, 32]), perm=[1, 0, 2])
    weights = R.normal(size=(2, 1, 32 * gates, 32)) * read
    lengths = ["", g.input("lengths", dtype=np.int32, batch=1)] if ragged else []
    last = getattr(g, op)(steps, *weights, *lengths, hidden_size=32, results=2, **attributes)[1]
    return g.Squeeze(last, [0])


def dense_in_its_loop(g, x):
    steps = g.Transpose(g.Reshape(x, [0, 4, 8]), perm=[1, 0, 2])
    weights = R.normal(size=(1, 32, 8)), R.normal(size=(1, 32, 32))
    return g.Squeeze(g.RNN(steps, *weights, hidden_size=32, activations=["Relu"], results=2)[1], [0])


def contraction(g, x, terms):
    """Large enough to be one `contract`."""
    rows = g.Reshape(g.Concat(*(g.Add(x, float(n)) for n in range(terms // 4)), axis=1), [0, 8, terms])
    return g.MatMul(rows, g.Transpose(g.Abs(rows), perm=[0, 2, 1]))


def cached(g, x):
    at, cache = g.input("at", dtype=np.int64, batch=1), g.input("cache", 4, 32, batch=1)
    return g.ScatterElements(cache, g.Expand(at, [1, 1, 32]), g.Unsqueeze(x, [1]), axis=1)


VERDICTS = {
    "a routed RNN": (lambda g, x: recurrent(g, x, "RNN", 3 / 8, activations=["Relu"]), []),
    "a routed RNN with lengths": (lambda g, x: recurrent(g, x, "RNN", 3 / 8, True, activations=["Relu"]), []),
    "a GRU with algebraic gates": (lambda g, x: recurrent(g, x, "GRU", 1 / 8, activations=["Softsign"] * 2), []),
    "a routed GRU": (lambda g, x: recurrent(g, x, "GRU", 1 / 8), ["unverified"]),
    "a tanh RNN with lengths": (lambda g, x: recurrent(g, x, "RNN", 1 / 8, True), ["unverified"]),
    "an RNN that is dense in its loop": (dense_in_its_loop, ["dense-contraction"]),
    "a short contraction": (lambda g, x: contraction(g, x, 8), []),
    "a long contraction": (lambda g, x: contraction(g, x, 16), ["unverified"]),
    "a cache": (cached, []),
    "a softmax of a cache": (lambda g, x: g.Softmax(cached(g, x)), ["unverified"]),
}


def verdict(artifact, tmp_path):
    """On the graph alone, without the notes that the exporter adds."""
    icosa.export(artifact, tmp_path / "exported.onnx", to="onnx")
    model = onnx.load(tmp_path / "exported.onnx")
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "bare.onnx")
    return broken_rules(icosa.lint(tmp_path / "bare.onnx"))


def exported(tmp_path, write, after_map=False, batch="n", **options):
    g = Graph()
    x = g.input("x", 32, batch=batch)
    model = g.save(tmp_path / "m.onnx", write(g, routed(g, x) if after_map else x))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer", **options)
    return verdict(tmp_path / "m.icosa", tmp_path)


@pytest.mark.parametrize("after_map", [False, True])
@pytest.mark.parametrize("case", UNLAWFUL)
def test_an_unlawful_models_export_does_not_pass(tmp_path, case, after_map):
    assert exported(tmp_path, UNLAWFUL[case], after_map) in (["unverified"], ["banned-activation"])


@pytest.mark.parametrize("after_map", [False, True])
@pytest.mark.parametrize("case", LAWFUL)
def test_a_lawful_models_export_passes(tmp_path, case, after_map):
    assert exported(tmp_path, LAWFUL[case], after_map) == []


@pytest.mark.parametrize("case", VERDICTS)
def test_loops_contractions_and_caches_are_judged_in_an_export(tmp_path, case):
    write, expected = VERDICTS[case]
    assert exported(tmp_path, write, batch=1, precision="pair") == expected
    assert icosa.lint(tmp_path / "m.onnx").ok == (not expected)


@pytest.mark.parametrize(("terms", "expected"), [(8, []), (16, ["unverified"])])
def test_a_contraction_by_rows_is_judged_alike(tmp_path, monkeypatch, terms, expected):
    monkeypatch.setattr(onnx_products, "_TERMS_AT_ONCE", 1)
    assert exported(tmp_path, lambda g, x: contraction(g, x, terms)) == expected


def test_the_export_of_a_lawful_artifact_of_format_1_passes(tmp_path):
    assert verdict(ROOT / "tests" / "format-1" / "model.icosa", tmp_path) == []


def test_a_dense_map_that_is_served_exactly_does_not_pass(tmp_path, rng):
    assert exported(tmp_path, lambda g, x: g.MatMul(x, rng.normal(size=(32, 3)))) == ["unverified"]
    assert icosa.inspect(tmp_path / "m.icosa")["maps"]["snapped"][0]["precision"] == "exact"
