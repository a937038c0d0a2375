"""Quantisers in many spellings, served behind a routed encoder."""

import numpy as np
import onnx
import pytest
import torch
from support import Graph, Module, assert_backends_agree, broken_rules, expanded, run_onnx
from torch.nn import functional

import icosa
from icosa import geometry, nn
from icosa.frontend.source import open_source
from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.snap import snap_map
from icosa.nn.quantiser import AxisQuantiser

R = np.random.default_rng(5)
# Turned icosians have Hamilton blocks, but lie off the alphabet: as a map they would be snapped.
AXES = icosians.hamilton(geometry.icosian_axes(), np.array([0.1, 0.7, 0.5, 0.5]))
ENCODER = np.stack([expanded(snap_map(blocks).values()) for blocks in R.normal(size=(2, 4, 2, 4))])
X = {"x": R.normal(size=(500, 16)).astype(np.float32)}


def encoded(g):
    """Two groups of four output blocks, each reading half of the inputs."""
    return g.Reshape(g.Einsum(g.Reshape(g.input("x", 16), [0, 2, 8]), ENCODER, equation="bgi,gio->bgo"), [0, 8, 4])


def signed(g, scores, axis=-1):
    index = g.ArgMax(g.Abs(scores), axis=axis)
    return {"index": index, "sign": g.Cast(g.Sign(g.GatherElements(scores, index, axis=axis)), to=7)}


def summed(g, terms):
    return g.ReduceSum(terms, [-1], keepdims=0)


def both_signs(g, blocks):
    scores = g.MatMul(blocks, AXES.T)
    return {"index": g.ArgMax(g.Concat(scores, g.Neg(scores), axis=-1), axis=-1)}


def by_distance(g, blocks):
    gaps = g.Sub(g.Unsqueeze(blocks, [2]), AXES)
    return {"index": g.ArgMin(summed(g, g.Mul(gaps, gaps)), axis=-1)}


def one_hot(g, blocks):
    scores = g.MatMul(blocks, AXES.T)
    index = g.ArgMax(g.Abs(scores), axis=-1, keepdims=0)
    hot = g.OneHot(index, 60, [0.0, 1.0])
    return {"index": index, "decoded": g.MatMul(g.Mul(hot, g.Sign(g.ReduceSum(g.Mul(hot, scores), [-1]))), AXES)}


SPELLINGS = {
    "matmul": lambda g, x: signed(g, g.MatMul(x, AXES.T)),
    "cosine": lambda g, x: signed(g, g.Einsum(g.LpNormalization(x), AXES, equation="bvd,nd->bvn")),
    "broadcast": lambda g, x: signed(g, summed(g, g.Mul(g.Unsqueeze(x, [2]), AXES))),
    "unrolled": lambda g, x: signed(g, g.Sum(*(g.Mul(g.Gather(x, [k], axis=2), AXES[:, k]) for k in range(4)))),
    "convolution": lambda g, x: signed(g, g.Conv(g.Transpose(x, perm=[0, 2, 1]), AXES[..., None]), 1),
    "a codebook a block": lambda g, x: signed(g, g.Einsum(x, R.normal(size=(8, 9, 4)), equation="bvd,vnd->bvn")),
    "only signs": lambda g, x: signed(g, summed(g, g.Mul(g.Unsqueeze(x, [2]), np.sign(icosians.roots()[8:16])))),
    "both signs": both_signs,
    "distance": by_distance,
    "one-hot": one_hot,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_lawful_unsnapped_and_in_the_parity_report(spelling, tmp_path):
    g, artifact = Graph(), tmp_path / "m.icosa"
    model = g.save(tmp_path / "m.onnx", **SPELLINGS[spelling](g, encoded(g)))
    assert broken_rules(icosa.lint(model)) == ["dense-kernel"] * (spelling == "one-hot")
    manifest = icosa.compile(model, artifact, policy="integer").manifest
    assert manifest["maps"]["blocks"] == 16  # the encoder's
    served, expected = icosa.load(artifact).run(X), run_onnx(model, X)
    shares = {name: np.isclose(served[name], x, atol=1e-4).mean() for name, x in expected.items()}
    assert min(shares.values()) > 0.985
    assert served["index"].dtype == np.int64
    report = icosa.parity(artifact, model, data=X).to_json()
    (codebook,) = report["codebooks"]
    assert codebook["end_to_end"] == report["end_to_end"]["agreement"]["index"] == pytest.approx(shares["index"])
    assert (codebook["choices"], codebook["weight_rounding"]) == (4000, pytest.approx(1, abs=1e-3))


def test_the_codebook_has_table_precision(tmp_path):
    g = Graph()
    scores = g.MatMul(g.input("x", 4), AXES.T)
    model = g.save(tmp_path / "m.onnx", scores=scores, **signed(g, scores))
    icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    session, x = icosa.load(tmp_path / "m.icosa"), R.normal(size=(5000, 4)) * 10.0 ** R.integers(-9, 9, (5000, 1))
    assert np.abs(session.run({"x": np.eye(4)})["scores"] - AXES.T).max() <= 2**-15
    assert (session.run({"x": x})["index"][:, 0] == np.abs(x @ AXES.T).argmax(1)).mean() > 0.999


def test_our_quantiser_is_the_same_on_every_backend_with_no_multiplier(tmp_path, gpu):
    axes, artifact = geometry.collapse(R.normal(size=(32, 4))).axes, tmp_path / "m.icosa"
    model = nn.Sequential(nn.RoutedLinear(16, 16, 0.5), AxisQuantiser(axes))
    onnx.save(open_source(model).model, source := tmp_path / "m.onnx")
    index, sign = geometry.quantize_axes(
        lambda x: model[0](x).view(-1, 4, 4), axes, torch.tensor(X["x"]), return_sign=True
    )
    assert [x.tolist() for x in model(torch.tensor(X["x"])).values()] == [index.tolist(), sign.tolist()]
    icosa.draft_sheet(source, tmp_path / "s.toml", data=X)
    icosa.compile(source, artifact, sheet=tmp_path / "s.toml", data=X, calibration="none")
    served, report = icosa.load(artifact).run(X), icosa.parity(artifact, source, data=X)
    shares = {"index": (served["index"] == index).mean(), "sign": (served["sign"] == sign).mean()}
    assert report.measured["end_to_end"]["agreement"] == pytest.approx(shares)
    assert report.measured["codebooks"][0]["kernel"] > 0.99 > report.measured["codebooks"][0]["weight_rounding"] > 0.8
    assert all("agreement of sign" in x and "codebook agreement" in x for x in (str(report), report.to_html()))
    zero = icosa.load(artifact).run({"x": np.zeros((1, 16))})
    assert (zero["index"].tolist(), zero["sign"].tolist()) == ([[0] * 4], [[1] * 4])
    assert_backends_agree(artifact, {"x": X["x"][:2]})
    assert all(icosa.audit(artifact, target).ok for target in ("x86-64-v3", "aarch64"))


def test_a_vq_vae_layer_reports_choices_that_are_no_output(tmp_path):
    def quantised(m, x):
        flat = functional.normalize(m.encoder(x).view(-1, 4))
        distances = flat.pow(2).sum(1, keepdim=True) + m.codes.pow(2).sum(1) - 2 * flat @ m.codes.t()
        hot = torch.zeros_like(distances).scatter(1, distances.argmin(1, keepdim=True), 1)
        return (flat + (hot @ m.codes - flat).detach()).view(-1, 16)

    model = Module(quantised, encoder=nn.RoutedLinear(16, 16, 0.5), codes=torch.tensor(AXES).float())
    nn.harden(model)
    onnx.save(open_source(model, X["x"][:2]).model, source := tmp_path / "m.onnx")
    assert broken_rules(icosa.lint(source)) == ["dense-kernel"]
    icosa.compile(source, tmp_path / "m.icosa", policy="integer")
    errors = icosa.load(tmp_path / "m.icosa").run(X)["output"] - model(torch.tensor(X["x"])).detach().numpy()
    same = (np.abs(errors).reshape(-1, 4).max(1) < 1e-4).mean()
    assert icosa.parity(tmp_path / "m.icosa", source, data=X).measured["codebooks"][0]["end_to_end"] == same > 0.99


def nearly_one_hot(g, x):
    index = g.ArgMax(g.MatMul(g.Reshape(x, [0, 4, 4]), AXES.T), axis=-1, keepdims=0)
    return g.MatMul(g.OneHot(g.Min(index, 58), 60, [0.0, 1.0]), AXES)


def sliced_head(g, x):
    parts = (g.MatMul(g.Slice(x, [i], [i + 4], [1]), R.normal(size=(4, 12))) for i in range(0, 16, 4))
    return g.ArgMax(g.Sum(*parts), axis=-1)


@pytest.mark.parametrize(
    "write", [lambda g, x: g.ArgMax(g.MatMul(x, R.normal(size=(16, 12))), axis=-1), sliced_head, nearly_one_hot]
)
def test_an_argmax_hides_no_dense_map(write, tmp_path):
    g = Graph()
    assert broken_rules(icosa.lint(g.save(tmp_path / "m.onnx", write(g, g.input("x", 16))))) == ["dense-contraction"]
