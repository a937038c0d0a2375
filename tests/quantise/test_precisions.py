"""Each precision and each way of reading an input, against ONNX Runtime and on every backend."""

import numpy as np
import pytest
from support import Graph, assert_backends_agree, broken_rules, expanded, relative_error, run_onnx

import icosa
from icosa.quantise.basis import UNREAD, Basis, longest_run
from icosa.reports.report import RuleError


def build(model, **options):
    """Gives the artifact, and how each tensor of weights is served."""
    artifact = model.with_suffix(".icosa")
    manifest = icosa.compile(model, artifact, **{"policy": "integer", **options}).manifest
    return artifact, [entry["description"] for entry in manifest["maps"]["snapped"]]


def error(artifact, model, **feeds):
    return relative_error(icosa.load(artifact).run(feeds)["y"], run_onnx(model, feeds)["y"])


def linear(path, weights):
    g = Graph()
    return g.save(path / "m.onnx", g.MatMul(g.input("x", len(weights)), weights))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize(("precision", "bits", "decibels"), [("pair", 19, 21), ("triple", 26, 30.5), ("full", 38, 42)])
def test_each_precision_has_its_size_and_its_error(tmp_path, rng, precision, bits, decibels):
    model = linear(tmp_path, normal(rng, 64, 96))
    artifact, _ = build(model, precision=precision)
    assert icosa.inspect(artifact)["maps"]["bits_per_block"] == bits
    assert decibels < -20 * np.log10(error(artifact, model, x=normal(rng, 50, 64))) < decibels + 2


def test_mixed_and_shifted_inputs_give_the_same_integers_everywhere(tmp_path, rng, gpu):
    sizes = 2.0 ** rng.integers(-14, 15, 260)
    model = linear(tmp_path, normal(rng, 260, 12) / sizes[:, None])
    artifact, served = build(model, precision="full")
    x = np.float32(normal(rng, 8, 260) * sizes)
    assert served == ["full, shifts, Hadamard 256"]
    assert error(artifact, model, x=x) < 0.01
    assert_backends_agree(artifact, {"x": x[:1]})


def test_a_huge_column_with_no_weights_costs_the_others_nothing(tmp_path, rng):
    weights, x = normal(rng, 64, 64), normal(rng, 20, 64)
    weights[5], x[:, 5] = 0, 1e12
    model = linear(tmp_path, weights)
    assert error(build(model)[0], model, x=x) < 0.01


def test_a_wide_input_keeps_small_values_beside_a_spike(tmp_path, rng, gpu):
    """Half of the outputs do not read the block with the spike."""
    weights, x = normal(rng, 64, 64), normal(rng, 20, 64)
    weights[:4, ::2], x[:, 0] = 0, 3000
    model = linear(tmp_path, weights)
    artifact, served = build(model)
    assert "wide" in served[0]
    found, expected = icosa.load(artifact).run({"x": x})["y"], run_onnx(model, {"x": x})["y"]
    assert relative_error(found[:, ::2], expected[:, ::2]) < 0.01
    assert_backends_agree(artifact, {"x": x[:1]})


def test_quiet_bands_of_an_overlapping_filter_bank(tmp_path, rng):
    centres = np.geomspace(12, 230, 20)
    bank = np.maximum(0, 1 - abs(np.arange(256)[:, None] - centres) / (5 + centres / 9))
    g = Graph()
    x = g.input("x", 256)
    model = g.save(tmp_path / "m.onnx", g.Log(g.MatMul(g.Mul(x, x), bank)))
    spectrum = np.float32(rng.uniform(0.5, 2, (30, 256)) * np.logspace(4, 0, 256))
    artifact, served = build(model, precision="full")
    assert "by group" in served[0]
    found = icosa.load(artifact).run({"x": spectrum})["y"]
    assert abs(found - run_onnx(model, {"x": spectrum})["y"]).max() < 0.05


def test_a_small_model_whose_terms_cancel_is_served_exactly(tmp_path, rng, gpu):
    weights = normal(rng, 30, 2)
    model = linear(tmp_path, weights - weights.mean(0))
    artifact, served = build(model)
    x = normal(rng, 20, 30) + 1000
    assert served == ["exact"]
    assert error(artifact, model, x=x) < 1e-3
    assert_backends_agree(artifact, {"x": x[:1]})
    assert icosa.parity(artifact, model, data={"x": x}).measured["layers"][0]["precision"] == "exact"


@pytest.mark.parametrize("precision", ["triple", "full"])
def test_a_routed_map_stays_routed(tmp_path, rng, precision):
    blocks = normal(rng, 4, 256, 4) * np.kron(np.eye(4), np.ones(64))[:, :, None] * rng.lognormal(0, 2, (256, 1))
    model = linear(tmp_path, expanded(blocks))
    artifact, served = build(model, precision=precision)
    assert "shifts" in served[0]
    assert error(artifact, model, x=normal(rng, 8, 1024)) < 0.04
    (tmp_path / "served.ir").write_text(icosa.show_ir(artifact))
    assert "dense-contraction" not in broken_rules(icosa.lint(tmp_path / "served.ir"))


def test_runs_lie_inside_each_group():
    assert longest_run(np.arange(96).reshape(2, 48), 96) == 16
    assert longest_run(np.array([[0, 1, 4, 5], [2, 3, 6, 7]]), 8) == 2
    assert longest_run(np.array([[1, 2, 3, 4]]), 8) == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_change_of_basis_keeps_the_product(seed):
    rng, route = np.random.default_rng(seed), np.array([[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]])
    shifts, weights = rng.integers(-4, 5, (8, 4)).astype(np.int8), normal(rng, 6, 4, 4)
    shifts[5, 2], weights[2:4, 1, 2] = UNREAD, 0
    basis, x = Basis(shifts, 1 << seed % 3), normal(rng, 3, 7, 4, 4)

    def product(w, rows):
        return np.einsum("gofc,grfc->gor", w.reshape(3, 2, 4, 4), rows)

    changed = basis.of_weights(weights, route)
    np.testing.assert_allclose(product(changed, basis.of_inputs(x, route)), product(weights, x), atol=1e-3)
    np.testing.assert_allclose(basis.restored(changed, route), weights, atol=1e-4)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_large_table_is_stored_in_the_alphabet_and_a_tied_head_shares_it(tmp_path, rng, monkeypatch, is_tied):
    monkeypatch.setattr("icosa.quantise.sites._LARGE_TABLE", 1 << 15)
    table = normal(rng, 128, 256) * rng.lognormal(0, 0.7, 256)
    g = Graph()
    rows = g.Gather(table, g.input("token", dtype=np.int64))
    model = g.save(tmp_path / "m.onnx", g.MatMul(g.Relu(rows), table.T if is_tied else normal(rng, 256, 128)))
    artifact, served = build(model, precision="full")
    assert (len(served), sum("embedding" in x for x in served)) == (2 - is_tied, 1)
    assert 0 < artifact.stat().st_size - (2 - is_tied) * table.size * 38 / 32 < 12_000
    assert error(artifact, model, token=np.arange(128)) < 0.02
    parts = icosa.parity(artifact, model, data={"token": np.arange(128)}).measured
    assert parts["kernel"]["relative_rms"] < parts["weight_rounding"]["relative_rms"]


def test_a_limit_on_bytes_counts_the_precision_that_is_served(tmp_path, rng):
    model, policy = linear(tmp_path, normal(rng, 64, 64)), tmp_path / "small.policy"
    policy.write_text("extends integer\nrule over-limit = error\nlimit weight-bytes <= 3500\n")
    build(model, policy=policy, precision="pair")
    with pytest.raises(RuleError, match="weight-bytes"):
        build(model, policy=policy)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "half"}, "one of auto, pair"), ({"precision": "full", "snap": "greedy"}, "vary the pair")],
)
def test_a_wrong_precision_is_named(tmp_path, rng, options, message):
    with pytest.raises(icosa.IcosaError, match=message):
        build(linear(tmp_path, normal(rng, 16, 16)), **options)
