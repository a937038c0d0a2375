"""The shipped example, and the package as it installs."""

import json
import os
import subprocess
import sys

import corpus
import freestanding
import pytest
from support import ROOT, assert_backends_agree

import icosa
from icosa.backends.targets import host_targets

EXAMPLE = ROOT / "examples" / "bytelm"


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    (folder / "heldout.txt").write_bytes(corpus.load(None)[1])
    icosa.compile(EXAMPLE / "checkpoint", folder / "m.icosa", sheet=EXAMPLE / "sheet.toml", data=folder / "heldout.txt")
    return folder / "m.icosa"


def test_the_checkpoint_compiles_with_no_gap_and_writes_python(artifact):
    manifest = icosa.inspect(artifact)
    assert sum(path.stat().st_size for path in (EXAMPLE / "checkpoint").iterdir()) <= 3_000_000
    assert [finding["rule"] for finding in manifest["findings"]] == ["unreviewed"]
    assert manifest["export_gap"]["loss"]["after"] < 2
    assert abs(manifest["export_gap"]["loss"]["gap"]) <= 0.001
    assert max(gap["error"] for gap in manifest["gaps"] if gap["kind"] == "snap") < 1e-6
    assert "self" in icosa.load(artifact).generate("    def __init__(", 4)


def test_the_example_is_the_same_on_every_backend(artifact, gpu):
    expected = icosa.load(artifact, "reference").generate("def ", 300, seed=2)
    for target in host_targets():
        assert icosa.load(artifact, target=target.name).generate("def ", 300, seed=2) == expected
    assert_backends_agree(artifact, {"token": list(b"import os")})


@pytest.mark.parametrize("target", freestanding.EMULATORS)
def test_the_embedded_program_writes_the_references_text(artifact, tmp_path, target):
    freestanding.need(target)
    settings = [f"ARTIFACT={artifact}", f"TARGET={target}", f"OUT={tmp_path}", f"ICOSA={sys.executable} -m icosa"]
    done = subprocess.run(["make", "-sC", ROOT / "examples" / "embedded", *settings], capture_output=True, check=True)
    prompt = list(b"def parse(")
    assert done.stdout == bytes(prompt + icosa.load(artifact, "reference").generate(prompt, 200, seed=1)) + b"\n"


def test_the_onnx_export_passes_the_lint(artifact, tmp_path):
    icosa.export(artifact, tmp_path / "m.onnx", to="onnx")
    assert icosa.lint(tmp_path / "m.onnx").findings == []


@pytest.mark.parametrize("options", [["--width", "32"], ["--control", "--width", "8"]])
def test_training_runs_on_any_text(tmp_path, options):
    (tmp_path / "text.txt").write_text("the cat sat on the mat. " * 100)
    command = [
        sys.executable,
        EXAMPLE / "train.py",
        "-o",
        "out",
        "--text",
        "text.txt",
        "--depth",
        "1",
        "--steps",
        "120",
    ]
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout)["held_out_bpb"] < 5
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_wheel_does_the_main_job_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, capture_output=True, check=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    # With -S the editable install is not seen, so icosa can only come from the wheel.
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, tmp_path / "site"], check=True)
    libraries = [folder for folder in sys.path if folder.endswith("site-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *libraries])}

    def run(*arguments):
        command = [sys.executable, "-S", "-m", "icosa", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout

    assert "unmeasured" in run("compile", EXAMPLE / "checkpoint", "-o", "m.icosa", "--sheet", EXAMPLE / "sheet.toml")
    assert "(self" in run("run", "m.icosa", "--prompt", "    def __init__(", "--tokens", "9")
