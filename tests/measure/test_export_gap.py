"""Calibration, the snap in training, the exact-set product, and the parity report."""

import html.parser
from fractions import Fraction

import numpy as np
import onnx
import pytest
import torch
from support import Graph, assert_backends_agree, broken_rules, expanded, relative_error
from test_geometry import exact_hamilton

import icosa
from icosa import nn
from icosa.frontend.converters import CONVERTERS
from icosa.frontend.source import open_source
from icosa.geometry.icosian import alphabet, icosians
from icosa.geometry.icosian.snap import Snap, snap_map
from icosa.ir.encodings import cayley
from icosa.measure import gap

R = np.random.default_rng(8)
MIXING = R.normal(size=(64, 64)) * np.arange(1, 65)[:, None] ** -1.0


def correlated(rows):
    return {"x": (R.normal(size=(rows, 64)) @ MIXING).astype(np.float32)}


def network():
    torch.manual_seed(3)
    return nn.Sequential(nn.RoutedLinear(64, 64, 0.5), nn.Residual(nn.ReLU()), nn.TopKLinear(64, 32, 0.5))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "m.onnx"
    onnx.save(open_source(network()).model, path)
    return path


@pytest.fixture
def compiled(model, tmp_path):
    def with_options(source=model, **options):
        return icosa.compile(
            source,
            tmp_path / "m.icosa",
            policy="integer",
            waive="export-gap:a test",
            **{"precision": "pair", **options},
        ).manifest

    return with_options


def test_calibration_is_the_default_and_keeps_its_rows_apart(compiled, model, tmp_path):
    data = correlated(2000)
    plain, calibrated = compiled(data=data, calibration="none"), compiled(data=data, fresh=correlated(500))
    assert (plain["calibration"], plain["export_gap"]["rows"]) == (None, 2000)
    assert (calibrated["calibration"]["rows"], calibrated["export_gap"]["rows"]) == (500, 1500)
    for figure in ("export_gap", "fresh_gap"):
        assert calibrated[figure]["relative_rms"] < 0.75 * plain["export_gap"]["relative_rms"]
    report = icosa.parity(tmp_path / "m.icosa", model, data=data).to_json()
    assert report["end_to_end"] == {key: calibrated["export_gap"][key] for key in report["end_to_end"]}


def test_calibration_rows_are_never_judged(compiled, model, tmp_path):
    seen, unseen = correlated(200), correlated(200)
    assert compiled(data=unseen, calibration=seen)["export_gap"]["rows"] == 200
    with pytest.raises(icosa.IcosaError, match="these rows calibrated"):
        icosa.parity(tmp_path / "m.icosa", model, data=seen)
    with pytest.raises(icosa.IcosaError, match="keep them apart"):
        compiled(data={"x": np.vstack([unseen["x"], seen["x"][:50]])}, calibration=seen)


def test_inputs_a_hundred_times_larger_than_calibration_are_served_as_well(compiled, tmp_path, gpu):
    compiled(data=correlated(400))
    session, x = icosa.load(tmp_path / "m.icosa"), correlated(100)["x"]
    assert relative_error(session.run({"x": 128 * x})["output"], 128 * session.run({"x": x})["output"]) == 0
    assert_backends_agree(tmp_path / "m.icosa", {"x": x[:2]})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.zeros((0, 64))}, "no rows"),
        ({"x": np.ones((9, 63))}, r"takes \[n, 64\]"),
        ({"y": np.ones((9, 64))}, "input x is missing"),
        ({"x": np.ones((9, 64)), "labels": np.arange(8)}, "labels must be 9 classes"),
    ],
)
def test_bad_data_is_named(compiled, data, message):
    with pytest.raises(icosa.IcosaError, match=message):
        compiled(data=data)


def test_too_few_rows_are_reported(compiled):
    assert "few-rows" in [finding["rule"] for finding in compiled(data=correlated(5))["findings"]]


def test_the_published_variants_rank_as_they_should(compiled):
    data = {"x": R.normal(size=(300, 64))}
    variants = [("nearest", 2), ("greedy", 2), ("nearest", 0), ("single", 2)]
    manifests = [compiled(data=data, snap=snap, mantissa_bits=bits, calibration="none") for snap, bits in variants]
    errors = [manifest["gaps"][0]["output_error"] for manifest in manifests]
    assert errors == sorted(errors)
    assert errors[0] == pytest.approx(0.083, abs=0.01)


def test_the_snap_in_training_blends_and_passes_the_gradient_straight_through():
    layer, x = nn.RoutedLinear(16, 8, 0.5), torch.randn(5, 16)
    blocks = layer.routed_blocks().detach()
    soft, gradient = layer(x), torch.autograd.grad(layer(x).sum(), layer.quaternion)[0]
    nn.snap_weights(layer, 0.25)
    blended = layer(x)
    torch.testing.assert_close(torch.autograd.grad(blended.sum(), layer.quaternion)[0], gradient)
    nn.harden(layer)
    np.testing.assert_allclose(layer.routed_blocks().detach(), snap_map(blocks.numpy()).values(), rtol=1e-6)
    torch.testing.assert_close(blended, 0.25 * layer(x) + 0.75 * soft)


@pytest.mark.parametrize(("snap", "bits"), [("nearest", 2), ("single", 1)])
def test_hardened_weights_compile_with_no_weight_error(compiled, snap, bits):
    module = network()
    nn.harden(module, snap, bits)
    manifest = compiled(module, data=correlated(200))
    assert manifest["calibration"] is None
    assert max(entry["error"] for entry in manifest["gaps"]) < 1e-6


def test_the_cayley_product_is_exact_in_z_phi(rng):
    weights, inputs = (
        alphabet.Blocks(*(rng.integers(0, top, shape) for top in (121, 121, 4, 6))) for shape in ((3, 9), 9)
    )
    found = cayley.cayley_map(np.stack(inputs, -1), weights.codes(), np.arange(9)[None], 4).reshape(3, 4, 2)
    roots = np.vstack([icosians.exact_roots(), np.zeros((1, 4, 2), int)]).astype(object)

    def exact(g1, g2, m, e):
        return (roots[g1] + roots[g2] * Fraction(1, 4)) * Fraction(4 + int(m), 8 << int(e))

    for j in range(3):
        pairs = ((exact(*(field[j, k] for field in weights)), exact(*(field[k] for field in inputs))) for k in range(9))
        total = sum(np.array(exact_hamilton(*pair)) for pair in pairs)
        assert (total * 2 ** (cayley.SCALE_BITS + cayley.headroom(9))).tolist() == found[j].tolist()


def test_icosian_activations_are_served_as_they_are_trained(compiled, tmp_path, gpu):
    module, x = network(), torch.randn(200, 64) * 10.0 ** torch.randint(-6, 6, (200, 1))
    x[0] = 0
    nn.harden(module)
    compiled(module, activations="icosian")
    assert "= cayley_map" in icosa.show_ir(tmp_path / "m.icosa")
    served, unsnapped = icosa.load(tmp_path / "m.icosa").run({"x": x})["output"], module(x).detach().numpy()
    nn.snap_activations(module, 1)
    errors = [
        [relative_error(a, b) for a, b in zip(served[1:], y[1:], strict=True)]
        for y in (module(x).detach().numpy(), unsnapped)
    ]
    assert np.median(errors[0]) < 1e-3 < 0.05 < np.median(errors[1])
    assert not served[0].any()
    assert_backends_agree(tmp_path / "m.icosa", {"x": x[:3]})


def test_icosian_activations_serve_real_maps(compiled, tmp_path, gpu):
    g, data = Graph(), {"x": R.normal(size=(50, 40))}
    source = g.save(tmp_path / "m.onnx", g.MatMul(g.input("x", 40), R.normal(size=(40, 7))))
    assert compiled(source, data=data, activations="icosian")["export_gap"]["relative_rms"] < 0.15
    assert_backends_agree(tmp_path / "m.icosa", {"x": data["x"][:2]})


def test_parity_explains_each_layer(compiled, model, tmp_path):
    compiled()
    x = R.normal(size=(400, 64)).astype(np.float32)
    labels = network()(torch.from_numpy(x)).argmax(-1).numpy()
    report = icosa.parity(tmp_path / "m.icosa", model, data={"x": x, "labels": labels})
    (first, second), total = report.to_json()["layers"], report.to_json()["end_to_end"]
    served = icosa.load(tmp_path / "m.icosa").run({"x": x})["output"]
    assert (total["top1"]["lost"], total["top1"]["gained"]) == ((served.argmax(-1) != labels).sum(), 0)
    assert 0 < total["near_ties"]["changed"] <= total["top1"]["lost"]
    assert broken_rules(report) == ["export-gap"]
    assert (first["drift"], first["route_flips"]) == (pytest.approx(0, abs=1e-6), 0)
    assert second["drift"] > first["added"] > 10 * first["kernel"]
    assert 0 < second["route_flips"] < 0.1
    assert first["angle_degrees"] == pytest.approx(4.1, abs=0.4)


def test_parity_shows_a_fault_in_import_as_the_kernels(compiled, tmp_path, monkeypatch):
    g, blocks = Graph(opset=13), snap_map(R.normal(size=(4, 4, 4)), Snap()).values()
    source = g.save(tmp_path / "m.onnx", g.Relu(g.MatMul(g.Sin(g.input("x", 16)), expanded(blocks))))
    monkeypatch.setitem(CONVERTERS, "Relu", lambda call: abs(call[0]))
    compiled(source)
    with pytest.warns(UserWarning, match="clamped"):
        report = icosa.parity(
            tmp_path / "m.icosa", source, data={"x": np.vstack([R.normal(size=(30, 16)), [[1e9] * 16]])}
        )
    assert report.measured["weight_rounding"]["relative_rms"] < 1e-6 < 0.5 < report.measured["kernel"]["relative_rms"]
    assert report.measured["layers"][0]["saturations"] == 16


def test_parity_finds_the_first_token_that_differs(small_lm, tmp_path):
    (tmp_path / "text.txt").write_text(text := "some text to start from, " * 8)
    report = icosa.parity(small_lm / "model.icosa", small_lm / "checkpoint", data=tmp_path / "text.txt")
    found, tokens = report.measured["divergence"], list(text.encode()[:16])
    served, module = icosa.load(small_lm / "model.icosa").generate(tokens, 256), nn.load(small_lm / "checkpoint")
    for _ in range(found["token"] + 1):
        tokens.append(int(module(torch.tensor([tokens]))[0, -1].argmax()))
    assert tokens[16:-1] == served[: found["token"]]
    assert (tokens[-1], served[found["token"]]) == (found["float"], found["served"])
    assert found["layer"] in [layer["place"] for layer in report.measured["layers"]]


def test_the_page_stands_alone_and_keeps_names_as_text(compiled, tmp_path):
    g = Graph()
    y = g.MatMul(g.input("x", 16), expanded(R.normal(size=(4, 4, 4))))
    g.nodes[0].name = "<script>alert(1)</script>"
    compiled(source := g.save(tmp_path / "m.onnx", y))
    page = icosa.parity(tmp_path / "m.icosa", source, data={"x": R.normal(size=(20, 16))}).to_html()
    parser, tags = html.parser.HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(page)
    assert tags.count("svg") == 2
    assert not {"script", "src", "href"} & set(tags)
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("lost", "gained", "change", "passes"),
    [(24, 0, 0.01, True), (25, 0, 0, False), (530, 470, 0, True), (0, 0, 0.03, False)],
)
def test_the_uor_bar(lost, gained, change, passes):
    measured = {"rows": 2000, "top1": {"lost": lost, "gained": gained}, "loss": {"gap": change}}
    assert (not list(gap.findings(measured, {"kind": "uor-r4", "noise_band": 0.02}))) == passes
