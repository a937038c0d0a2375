"""How `auto` chooses, with data and without."""

import numpy as np
import pytest
from support import Graph, relative_error, run_onnx

import icosa
from icosa.quantise import sensitivity
from icosa.quantise.trials import _expected_flips
from icosa.rules.sheet import Sheet, draft


def entries(manifest):
    return sorted(manifest["maps"]["snapped"], key=lambda entry: entry["place"])


def precisions(manifest):
    return [entry["precision"] for entry in entries(manifest)]


def loud_and_quiet(path, rng):
    """Two branches of equal size. The second adds a hundredth as much to the output."""
    g = Graph()
    x = g.input("x", 96)
    loud, quiet = (g.Relu(g.MatMul(x, size * rng.normal(size=(96, 96)))) for size in (1, 0.01))
    return g.save(path / "m.onnx", g.Add(loud, quiet))


def test_each_map_gets_what_it_needs_and_every_report_shows_it(tmp_path, rng):
    model, artifact = loud_and_quiet(tmp_path, rng), tmp_path / "m.icosa"
    data = {"x": rng.standard_normal((200, 96), np.float32)}
    report = icosa.compile(model, artifact, policy="integer", data=data)
    assert precisions(report.manifest) == ["full", "pair"]
    assert relative_error(icosa.load(artifact).run(data)["y"], run_onnx(model, data)["y"]) < 0.03
    cost = entries(report.manifest)[0]["cost"]
    assert (cost["as_pairs"], cost["as_chosen"]) == pytest.approx((0.083, 0.007), rel=0.25)
    for text in (str(report), icosa.show_ir(artifact), str(icosa.parity(artifact, model, data=data))):
        assert "| full" in text
        assert "| pair" in text


def test_parity_tells_apart_equal_weights_that_are_served_differently(tmp_path, rng):
    g, weights = Graph(), rng.normal(size=(96, 96))
    loud, quiet = (g.Relu(g.MatMul(g.input(name, 96), weights)) for name in "xz")
    model, artifact = g.save(tmp_path / "m.onnx", g.Add(loud, quiet)), tmp_path / "m.icosa"
    data = {"x": rng.normal(size=(100, 96)), "z": rng.normal(size=(100, 96)) / 100}
    icosa.compile(model, artifact, policy="integer", data=data)
    parts = icosa.parity(artifact, model, data=data).measured
    assert sorted(layer["precision"][:4] for layer in parts["layers"]) == ["full", "pair"]
    assert parts["kernel"]["relative_rms"] < 0.005


def test_a_looser_bar_takes_fewer_bytes(tmp_path, rng):
    model, policy = loud_and_quiet(tmp_path, rng), tmp_path / "loose.policy"
    data = {"x": rng.standard_normal((200, 96), np.float32)}
    for limit, expected in ((0.05, ["triple", "pair"]), (0.2, ["pair", "pair"])):
        policy.write_text(f"extends integer\nset bar-relative-rms = {limit}\n")
        assert precisions(icosa.compile(model, tmp_path / "m.icosa", policy=policy, data=data).manifest) == expected


def test_a_calibration_that_hurts_on_held_out_rows_is_dropped(tmp_path, rng):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.MatMul(g.input("x", 64), rng.normal(size=(64, 64))))
    narrow = rng.normal(size=(400, 32)) @ rng.normal(size=(32, 64))
    options = {"policy": "integer", "precision": "full", "calibration": {"x": narrow[:300]}}
    for held_out, is_kept in ((narrow[300:], True), (rng.normal(size=(100, 64)), False)):
        report = icosa.compile(model, tmp_path / "m.icosa", data={"x": held_out}, **options)
        assert report.manifest["calibration"]["kept"] is is_kept


def test_with_no_data_a_model_that_magnifies_errors_gets_more_than_full(tmp_path, rng):
    """Each row of weights sums to zero, and the inputs share a large mean."""
    weights = rng.normal(size=(48, 64))
    g = Graph()
    x = g.Add(g.Sigmoid(g.input("x", 48)), 8.0)
    model = g.save(tmp_path / "m.onnx", g.MatMul(x, weights - weights.mean(0)))
    assert precisions(icosa.compile(model, tmp_path / "m.icosa", policy="integer").manifest) == ["extra"]


def test_many_maps_are_measured_in_a_bounded_number_of_trials(rng):
    class Site:
        blocks, weights = 1, np.zeros(1)

        def __init__(self, layer, role):
            self.place, self.damage = f"layers.{layer}.{'qkvo'[role]}", 10.0**role * (1 + 9 * (layer >= 21))

    sites, trials = [Site(layer, role) for layer in range(42) for role in range(4)], []

    def damage_of(some):
        trials.append(some)
        return sum(site.damage for site in some)

    found = sensitivity.damages(sites, damage_of)
    assert len(trials) <= 24
    assert [found[site] for site in sites] == pytest.approx([site.damage for site in sites], rel=0.01)


def test_expected_flips_match_those_counted_on_many_rows(rng):
    scores = rng.normal(size=(40_000, 10))
    noisy = scores + 0.02 * rng.normal(size=scores.shape)
    counted = (scores.argmax(1) != noisy.argmax(1)).mean()
    assert _expected_flips(scores[:4000], noisy[:4000]) == pytest.approx(counted, rel=0.25)


def test_a_stored_sheet_keeps_its_own_bar():
    drafted, bare = (Sheet.parse(text, "sheet.toml").bar for text in (draft({}), "format = 1\n"))
    assert (drafted["loss"], drafted["relative_rms"]) == (0.01, 0.03)
    assert (bare["loss"], bare["relative_rms"]) == (0.02, 0.25)
