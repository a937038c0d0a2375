"""Sheets, the export gap and the artifact, on a model that is no language model."""

import json

import numpy as np
import onnx
import pytest
import safetensors
import torch
from support import Graph, Module, broken_rules, completed, relative_error

import icosa
from icosa import nn
from icosa.frontend.source import open_source
from icosa.ir.artifact.container import Artifact


def classifier():
    torch.manual_seed(2)
    return nn.Sequential(nn.RoutedLinear(32, 64, 0.5, bias=True), nn.ReLU(), nn.RoutedLinear(64, 8, 0.5), nn.Head())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    onnx.save(open_source(classifier()).model, folder / "m.onnx")
    np.savez(folder / "rows.npz", x=np.random.default_rng(0).normal(size=(300, 32)).astype(np.float32))
    icosa.draft_sheet(folder / "m.onnx", folder / "sheet.toml", data=folder / "rows.npz")
    sheet = folder / "sheet.toml"
    sheet.write_text(sheet.read_text().replace("relative_rms = 0.03", "relative_rms = 0.25"))  # so that pairs will do
    icosa.compile(folder / "m.onnx", folder / "m.icosa", sheet=sheet, precision="pair")
    return folder


def edited_sheet(files, *edits):
    text = (files / "sheet.toml").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (files / "edited.toml").write_text(text)
    return files / "edited.toml"


def refusal(model, output, **options):
    with pytest.raises(icosa.RuleError) as caught:
        icosa.compile(model, output, **options)
    return [finding.rule for finding in caught.value.report.findings if finding.severity == "error"]


def test_a_draft_sheet_gives_a_candidate_whose_gap_is_the_real_artifacts(files):
    manifest, x = icosa.inspect(files / "m.icosa"), np.load(files / "rows.npz")["x"][np.arange(300) % 4 < 3]
    assert manifest["status"] == "candidate"
    assert [finding["rule"] for finding in manifest["findings"]] == ["sheet-incomplete", "unreviewed"]
    assert manifest["export_gap"]["comparator"] == "ONNX Runtime"
    served = icosa.load(files / "m.icosa").run({"x": x})["output"]
    expected = relative_error(served, classifier()(torch.from_numpy(x)).detach().numpy())
    assert manifest["export_gap"]["relative_rms"] == pytest.approx(expected, rel=1e-3)
    assert [gap["kind"] for gap in manifest["gaps"]] == ["snap", "snap", "table", "table"]


def test_scores_with_labels_are_those_of_the_two_models(files, tmp_path):
    x = np.load(files / "rows.npz")["x"]
    weights = classifier()(torch.from_numpy(x)).detach()
    labels = weights.argmax(-1)
    options = {
        "data": {"x": x, "labels": labels},
        "policy": "integer",
        "calibration": "none",
        "precision": "pair",
        "waive": "export-gap:an untrained model",
    }
    gap = icosa.compile(files / "m.onnx", tmp_path / "m.icosa", **options).manifest["export_gap"]
    served = torch.from_numpy(icosa.load(tmp_path / "m.icosa").run({"x": x})["output"])
    for side, outputs in (("before", weights), ("after", served)):
        assert gap["loss"][side] == pytest.approx(float(nn.log_score(outputs, labels)) / np.log(2), rel=1e-4)
        assert gap["top1"][side] == pytest.approx(float((outputs.argmax(-1) == labels).double().mean()), abs=1e-5)
    assert icosa.inspect(tmp_path / "m.icosa")["status"] == "waived"
    assert refusal(
        files / "m.onnx", tmp_path / "n.icosa", data=options["data"], policy="integer", precision="pair"
    ) == ["export-gap"]


def test_parity_splits_the_gap(files):
    parts = icosa.parity(files / "m.icosa", files / "m.onnx", data=files / "rows.npz").to_json()
    assert parts["end_to_end"]["relative_rms"] == icosa.inspect(files / "m.icosa")["export_gap"]["relative_rms"]
    assert 0 < parts["kernel"]["relative_rms"] < parts["weight_rounding"]["relative_rms"] / 10


def test_d37_refusals_leave_the_output_as_it_was(files, tmp_path):
    model, output = files / "m.onnx", tmp_path / "m.icosa"
    output.write_bytes(b"earlier")
    assert refusal(model, output) == ["no-sheet"]
    assert refusal(model, output, sheet=files / "sheet.toml", strict=True) == ["sheet-incomplete", "unreviewed"]
    assert refusal(model, output, sheet=files / "sheet.toml", data={"x": np.ones((3, 32))}) == ["sheet-mismatch"]
    assert refusal(model, output, sheet=edited_sheet(files, ("0.25", "0.00001"))) == ["export-gap"]
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_only_a_second_persons_review_of_these_weights_releases(files, tmp_path):
    weights = icosa.inspect(files / "m.icosa")["source_sha256"]
    for reviewer, reviewed, status in (
        ("a", weights, "candidate"),
        ("B", "0" * 64, "candidate"),
        ("B", weights, "released"),
    ):
        text = completed((files / "sheet.toml").read_text(), reviewer, reviewed)
        (files / "edited.toml").write_text("\ufeff" + text, newline="\r\n")
        report = icosa.compile(files / "m.onnx", tmp_path / "m.icosa", sheet=files / "edited.toml", precision="pair")
        assert report.manifest["status"] == status


@pytest.mark.parametrize(
    ("edit", "message"),
    [(("loss =", "los ="), "no field bar.los"), (("0.25", "nan"), "must be a number"), (("[bar]", "[bar"), "line")],
)
def test_a_malformed_sheet_names_its_fault(files, edit, message):
    with pytest.raises(icosa.IcosaError, match=message):
        icosa.lint(files / "m.onnx", sheet=edited_sheet(files, edit))


def test_the_hash_follows_the_weights_and_not_the_file(files, tmp_path):
    module, sheet = classifier(), files / "sheet.toml"
    nn.save(module, tmp_path / "folder")
    optimised = torch.onnx.export(module.eval(), (torch.zeros(1, 32),), verbose=False)
    optimised.save(tmp_path / "optimised.onnx")
    torch.export.save(optimised.exported_program, tmp_path / "m.pt2")
    for form in (module, *(tmp_path / name for name in ("folder", "optimised.onnx", "m.pt2"))):
        assert "sheet-mismatch" not in broken_rules(icosa.lint(form, sheet=sheet, trust=True))
    with torch.no_grad():
        module[0].bias[3] += 1e-3
    assert "sheet-mismatch" in broken_rules(icosa.lint(module, sheet=sheet))
    with pytest.raises(icosa.IcosaError, match="other weights"):
        icosa.parity(files / "m.icosa", module, data=files / "rows.npz")


def test_the_artifact_is_reproducible_safetensors_with_no_path(files, tmp_path):
    sheet = edited_sheet(files, ('"rows.npz"', json.dumps(str(files / "rows.npz")))).rename(tmp_path / "sheet.toml")
    icosa.compile(files / "m.onnx", tmp_path / "again.icosa", sheet=sheet, precision="pair")
    content = (files / "m.icosa").read_bytes()
    assert (tmp_path / "again.icosa").read_bytes() == content
    assert str(files.parent).encode() not in content
    with safetensors.safe_open(files / "m.icosa", "np") as file:
        assert 8 * file.get_tensor("@0.quaternion").nbytes == 19 * 16 * 4


def test_any_damage_to_an_artifact_is_caught(files, tmp_path, rng):
    content = (files / "m.icosa").read_bytes()
    damaged = [b"", content[:7], content[:-1], content[: len(content) // 2], content + b" "]
    for place in (*range(0, 130), *rng.integers(len(content), size=100), len(content) - 1):
        damaged.append(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    for bad in damaged:
        (tmp_path / "bad.icosa").write_bytes(bad)
        with pytest.raises(icosa.IcosaError, match=r"checksum|not an icosa artifact"):
            Artifact.load(tmp_path / "bad.icosa")


def test_a_file_that_is_no_artifact_is_never_overwritten(files):
    with pytest.raises(icosa.IcosaError, match="not be overwritten"):
        icosa.compile(files / "m.onnx", files / "m.onnx", policy="integer")
    with pytest.raises(icosa.IcosaError, match="not be overwritten"):
        icosa.draft_sheet(files / "m.onnx", files / "sheet.toml")


def test_a_model_that_mixes_its_batch_is_refused(tmp_path):
    g = Graph()
    x = g.input("x", 4)
    with pytest.raises(icosa.IcosaError, match="mixes the rows of a batch"):
        icosa.compile(
            g.save(tmp_path / "m.onnx", g.Sub(x, g.ReduceMean(x, [0]))), tmp_path / "m.icosa", policy="integer"
        )


def test_a_fixed_batch_and_a_dynamic_length(tmp_path, rng):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.ReduceMax(g.input("x", "t", batch=2), [1]))
    with pytest.raises(icosa.IcosaError, match="dynamic axis"):
        icosa.compile(model, tmp_path / "m.icosa", policy="integer")
    x = rng.normal(size=(6, 11)).astype(np.float32)
    icosa.compile(model, tmp_path / "m.icosa", policy="integer", data={"x": x})
    np.testing.assert_allclose(icosa.load(tmp_path / "m.icosa").run({"x": x})["y"], x.max(1, keepdims=True), rtol=1e-6)
    with pytest.raises(icosa.IcosaError, match=r"takes \[a multiple of 2, 11\]"):
        icosa.load(tmp_path / "m.icosa").run({"x": x[:5]})


def test_a_module_that_freezes_its_batch_still_takes_any(tmp_path):
    module, x = Module(lambda m, x: x.view(int(x.shape[0]), 2, 3).amax(1)), torch.randn(7, 6)
    icosa.compile(module, tmp_path / "m.icosa", x[:4], policy="integer")
    np.testing.assert_allclose(icosa.load(tmp_path / "m.icosa").run({"x": x})["output"], module(x), rtol=1e-6)


def test_state_in_a_mutated_buffer_is_refused():
    module = Module(lambda m, x: x + m.seen.add_(x.sum()))
    module.register_buffer("seen", torch.zeros(1))
    with pytest.raises(icosa.IcosaError, match="changes seen in place"):
        icosa.lint(module, torch.ones(2, 4))


def test_a_module_in_training_mode_is_compiled_as_evaluated(tmp_path):
    module = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(6), torch.nn.ReLU()).double()
    module(x := torch.randn(20, 6, dtype=torch.float64))
    icosa.compile(module, tmp_path / "m.icosa", x, policy="integer")
    served = icosa.load(tmp_path / "m.icosa").run({"input": x})["output"]
    assert relative_error(served, module.eval()(x).detach().numpy()) < 1e-3
