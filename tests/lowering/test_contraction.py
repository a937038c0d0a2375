"""Products of two activations, as attention has them."""

import numpy as np
import pytest
from support import Graph, assert_backends_agree, broken_rules, run_onnx, served

import icosa
from icosa.backends import targets
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import constant, make
from icosa.ir.types import LIMIT


def product_model(path, rows, terms, columns):
    g = Graph()
    return g.save(path, g.MatMul(g.input("a", 2, rows, terms), g.input("b", 2, terms, columns)))


def test_the_reference_is_the_definition_in_python_integers(rng):
    shapes = (1, 2, 9), (1, 9, 3)
    a, b = (rng.integers(-LIMIT, LIMIT, shape) for shape in shapes)
    ea, eb = (rng.integers(-25, 25, shape) for shape in shapes)
    top = make("contract_max", constant(ea), constant(eb))
    found = make("contract", *map(constant, (a, b, ea, eb)), top, shift=30, drop=4).array
    for i, j in np.ndindex(2, 3):
        terms = [(int(a[0, i, k]) * int(b[0, k, j]), int(ea[0, i, k] + eb[0, k, j])) for k in range(9)]
        largest = max(e for _, e in terms)
        total = sum((x + 2**29) // 2**30 // 2 ** min(largest - e, 31) for x, e in terms)
        assert (top.array[0, i, j], found[0, i, j]) == (largest, (total + 8) // 16)


@pytest.mark.parametrize(("rows", "terms", "columns"), [(3, 8, 37), (40, 19, 1), (1, 300, 16)])
def test_each_element_is_right_at_any_mix_of_scales_on_every_backend(tmp_path, rng, gpu, rows, terms, columns):
    artifact = served(tmp_path / "m.icosa", product_model(tmp_path / "m.onnx", rows, terms, columns))
    assert " = contract " in icosa.show_ir(artifact)
    sizes = 10 ** rng.uniform(-9, 9, terms)  # which the other factor undoes
    a, b = rng.normal(size=(8, 2, rows, terms)) * sizes, rng.normal(size=(8, 2, terms, columns)) / sizes[:, None]
    feeds = {"a": np.float32(a * (rng.random(a.shape) > 0.2)), "b": np.float32(b)}
    a, b = (x.astype(float) for x in feeds.values())
    assert (abs(icosa.load(artifact).run(feeds)["y"] - a @ b) <= 1e-6 * (abs(a) @ abs(b))).all()
    assert_backends_agree(artifact, {name: x[:1] for name, x in feeds.items()})


def test_a_contraction_in_an_artifact_is_dense(tmp_path):
    artifact = served(tmp_path / "m.icosa", product_model(tmp_path / "m.onnx", 4, 16, 8))
    (tmp_path / "m.ir").write_text(icosa.show_ir(artifact))
    assert broken_rules(icosa.lint(tmp_path / "m.ir")) == ["dense-contraction"]


def attention(path, tokens):
    g = Graph()
    x = g.Reshape(g.input("x", tokens, 64), [0, tokens, 4, 16])
    heads = g.Transpose(x, perm=[0, 2, 1, 3])
    scores = g.Softmax(g.Mul(g.MatMul(heads, g.Transpose(x, perm=[0, 2, 3, 1])), 0.25))
    return g.save(path, g.Reshape(g.Transpose(g.MatMul(scores, heads), perm=[0, 2, 1, 3]), [0, tokens, 64]))


@pytest.mark.parametrize("tokens", [256, 201])
def test_attention_needs_few_constants(tmp_path, rng, tokens):
    model, feeds = attention(tmp_path / "m.onnx", tokens), {"x": rng.normal(size=(1, tokens, 64)).astype("f")}
    artifact = served(tmp_path / "m.icosa", model)
    np.testing.assert_allclose(icosa.load(artifact).run(feeds)["y"], run_onnx(model, feeds)["y"], 1e-3, 1e-5)
    assert len(targets.build(Artifact.load(artifact).program, targets.TARGETS["x86-64-v3"]).constants) < 100_000
