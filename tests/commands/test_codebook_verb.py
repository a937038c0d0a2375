"""`icosa codebook`, and the sphere-solver example."""

import json
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT, Graph, broken_rules

import icosa
from icosa import cli, geometry, nn
from icosa.geometry.icosian import icosians

SOLVER = runpy.run_path(str(ROOT / "examples" / "sphere_solver" / "sphere_solver.py"))


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    np.save("roots.npy", icosians.roots())

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["icosa", "codebook", *words])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return command


def test_the_icosians_beside_chance(run):
    code, out, _ = run("roots.npy", "--format", "json", "-o", "axes.npy")
    facts = json.loads(out)
    assert (code, facts["pairs"], facts["axes"], facts["clean"]) == (0, 60, 60, True)
    assert facts["deviation"] == pytest.approx(0.034010, abs=1e-6)
    assert facts == icosa.codebook(icosians.roots()).to_json()
    assert np.abs(np.load("axes.npy") @ icosians.roots().T).max(0) == pytest.approx(1)
    text = run("roots.npy", "--compare", "axes.npy")[1]
    assert all(part in text for part in ("14.8", "17.5", "Random rows are clean in", "alignment: 1.0000"))


def test_every_checkpoint_gives_a_maps_directions(run):
    layer = nn.RoutedLinear(32, 16, 0.5).bfloat16()
    nn.save(nn.Sequential(layer.float()), "folder")
    torch.save({"state_dict": layer.state_dict()}, "w.pt")
    safetensors.torch.save_file({"q": layer.quaternion.bfloat16().flatten(1)}, "w.safetensors")
    np.savez("w.npz", q=layer.quaternion.detach())
    g = Graph()
    g.save("w.onnx", g.Add(g.input("x", 4, 8, 4), layer.quaternion.detach().numpy()))
    expected = geometry.statistics(geometry.collapse(layer.routed_blocks().flatten(0, 1)))
    for line in (
        "folder --tensor 0.quaternion",
        "w.pt --tensor quaternion",
        "w.safetensors --dim 4",
        "w.npz",
        "w.onnx",
    ):
        facts = json.loads(run(*line.split(), "--format", "json")[1])
        assert (facts["rows"], facts["zero_rows"]) == (16, 0 if line.startswith("folder") else 16)
        assert [facts[key] for key in expected._fields] == pytest.approx(expected)


def test_a_models_rows_are_aggregated(run, rng):
    np.save("m.npy", rows := rng.normal(size=(3, 2, 8, 5)))
    assert json.loads(run("m.npy", "--sample-agg", "cat", "--format", "json")[1])["rows"] == 24
    np.testing.assert_allclose(icosa.codebook(lambda x: -x, rows).axes, geometry.collapse(rows.mean((0, 1))).axes)


@pytest.mark.parametrize(("rows", "axes"), [([[3, 4]], 1), (np.ones((6, 5)), 6), (np.eye(4), 4)])
def test_odd_rows_are_judged_and_drawn_and_names_stay_text(run, rows, axes):
    np.savez("w.npz", **{(name := "<script>&\x1b[31m"): rows})
    code, out, _ = run("w.npz", "--tensor", name, "--svg", "a.svg")
    assert (code, "Not projective-clean" in out, "\x1b" in out) == (0, True, False)
    drawing = ElementTree.parse("a.svg").getroot()
    assert sum(shape.tag.endswith("circle") for shape in drawing) == 1 + axes
    assert "<script>&\\x1b" in "".join(drawing.itertext())
    assert "nan" not in Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.npy", "no such file"),
        ("cut.npy", "not a whole .npy"),
        ("objects.npy", "not a whole .npy"),
        ("cut.safetensors", "cannot load the checkpoint"),
        ("nan.npy", "NaN"),
        ("zero.npy", "all zero"),
        ("flat.npy", "not [4]"),
        ("deep.npy", "--sample-agg"),
        ("two.npz", "needs --tensor NAME. It has b [2, 4], a [3]"),
        ("two.npz --tensor c", "has no tensor c"),
        ("roots.npy --dim 3", "not whole rows of 3"),
        ("roots.npy --threshold nan", "from -1 to 0"),
        ("roots.npy --compare nan.npy", "NaN"),
        ("roots.npy -o roots.npy", "not be overwritten"),
        ("roots.npy -o absent/a.npy", "a folder that exists"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(run, tmp_path, line, message):
    samples = {"nan": [[1, np.nan]], "zero": np.zeros((2, 4)), "flat": np.ones(4), "deep": np.ones((2, 3, 4))}
    for name, rows in (samples | {"objects": np.array([None])}).items():
        np.save(name, rows)
    np.savez("two", a=np.ones(3), b=np.ones((2, 4)))
    for name in ("cut.npy", "cut.safetensors"):
        Path(name).write_bytes(Path("roots.npy").read_bytes()[:-9])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, out, err = run(*line.split(), "--svg", "a.svg")
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_h2a_has_its_published_size_and_is_refused():
    model, images = SOLVER["H2a"](), torch.randn(2, 3, 8, 8)
    assert sum(x.numel() for x in model.parameters()) == 40_227
    torch.testing.assert_close(model.rows(images).norm(dim=-1), torch.ones(2, 4, 32))
    assert broken_rules(icosa.lint(model, images)) == ["banned-activation", "dense-contraction"]


@pytest.mark.parametrize("optimiser", ["adam", "lbfgs"])
def test_the_example_learns_and_prints_its_controls(optimiser, capsys):
    SOLVER["main"](["--part", "sweep", "--noises", "pink", "--repeats", "1", "--steps", "15", "--optimiser", optimiser])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[1], row[2]) for row in rows[1::3]] == [(v, "untrained") for v in ("8", "16", "32")]
    assert all(float(a[3]) < 0.9 * float(b[3]) for a, b in zip(rows[::3], rows[1::3], strict=True))


@pytest.mark.parametrize("noise", SOLVER["NOISES"])
def test_the_noises_have_unit_variance(noise):
    assert float(SOLVER["draw"](noise, 32).square().mean()) == pytest.approx(1, abs=0.05)
