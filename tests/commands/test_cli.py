import json
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from conftest import has_gpu
from support import Graph

import icosa
from icosa import cli


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, small_lm):
    """Runs a command in a folder of samples. Gives its exit code, stdout and stderr."""
    shutil.copytree(small_lm, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("icosa.status.LOG_SECONDS", 3600)  # on a slow machine, progress would join the messages
    for name, write in {
        "relu": lambda g, x: g.Relu(x),
        "softmax": lambda g, x: g.Softmax(x),
        "round": lambda g, x: g.Det(g.Reshape(x, [0, 2, 2])),
        "nan": lambda g, x: g.Mul(x, [1, np.nan, 2, 3]),
    }.items():
        g = Graph()
        g.save(f"{name}.onnx", write(g, g.input("x", 4)))
    np.savez("x.npz", x=np.array([[1, -2, 3, 4.5]]))
    (tmp_path / "text.txt").write_text("one line\nand another, é\n" * 40, encoding="utf-8")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["icosa", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return command


def test_the_whole_path_on_arrays(run):
    assert run("lint relu.onnx")[0] == 0
    assert run("sheet init relu.onnx --data x.npz -o s.toml")[0] == 0
    code, out, _ = run("compile relu.onnx -o r.icosa --sheet s.toml")
    assert code == 0
    assert "D11, D23, D25, D30, D37" in out
    assert "relative RMS error 0.0000" in out
    assert run("run r.icosa --input x.npz --output y.npz")[0] == 0
    assert np.load("y.npz")["y"].tolist() == [[1, 0, 3, 4.5]]
    assert run("run r.icosa --input x.npz --output y.npz --raw --backend reference")[0] == 0
    raw = np.load("y.npz")
    assert np.ldexp(raw["y"], raw["y.exponent"]).tolist() == [[1, 0, 3, 4.5]]
    parity = json.loads(run("parity r.icosa relu.onnx --data x.npz --format json")[1])
    assert {"weight_rounding", "kernel", "end_to_end"} <= parity.keys()
    assert run("parity r.icosa relu.onnx --data x.npz --format html")[1].startswith("<!doctype html>")
    assert json.loads(run("inspect r.icosa --format json")[1])["status"] == "candidate"
    assert "no float, multiply, divide" in run("audit r.icosa")[1]
    assert "RAM: " in run("export r.icosa --to object --target RV32I -o r.o")[1]
    assert "riscv32 machine code" in run("audit r.o")[1]
    assert "steps/s" in run("bench r.icosa --seconds 0 --streams 3")[1]
    timed = json.loads(run("bench model.icosa --seconds 0.05 --format json")[1])
    assert timed["bytes_read"] == icosa.inspect("model.icosa")["weights"]["bytes_by_target"][timed["target"]]
    assert timed["per_second"] > 0 < timed["latency_us"]["p50"] <= timed["latency_us"]["p99"]
    assert "= max %x, 0.0" in run("ir relu.onnx")[1]
    assert "normalised exponential" in run("explain D23")[1]


def test_generation_is_seeded_and_writes_no_control_character(run):
    code, out, err = run("run model.icosa --prompt ab --tokens 600 --seed 3")
    assert code == 0
    assert out.startswith("ab")
    assert "tokens/s" in err
    assert out.replace("\n", "").replace("\t", "").isprintable()
    assert out == run("run model.icosa --prompt ab --tokens 600 --seed 3")[1]
    assert "snaps" in run("inspect model.icosa")[1]


def test_text_gives_the_same_gap_however_it_was_saved(run, tmp_path):
    text = (tmp_path / "text.txt").read_text(encoding="utf-8")
    (tmp_path / "windows.TXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for name in ("text.txt", "windows.TXT"):
        assert (
            run(f"compile checkpoint -o {name}.icosa --data {name} --policy integer --waive export-gap:untrained")[0]
            == 0
        )
    assert icosa.inspect("text.txt.icosa")["export_gap"]["loss"]["before"] > 7
    assert (tmp_path / "text.txt.icosa").read_bytes() == (tmp_path / "windows.TXT.icosa").read_bytes()


def test_a_broken_rule_exits_1_and_writes_nothing(run, tmp_path):
    code, out, _ = run("lint softmax.onnx --format json")
    (finding,) = json.loads(out)["findings"]
    assert (code, finding["decision"], finding["rule"], finding["severity"]) == (1, "D23", "softmax", "error")
    code, out, _ = run("compile round.onnx -o new.icosa")
    assert code == 1
    assert "error[D11 no-integer-form]: Det" in out
    assert "error[D37 no-sheet]" in out
    assert not (tmp_path / "new.icosa").exists()


@pytest.mark.parametrize(
    ("variables", "coloured"),
    [({}, False), ({"FORCE_COLOR": "1"}, True), ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False)],
)
def test_only_a_terminal_that_wants_colour_gets_it(run, monkeypatch, variables, coloured):
    for name in ("FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (variables | {"TERM": "xterm"}).items():
        monkeypatch.setenv(name, value)
    _, out, err = run("lint softmax.onnx")
    assert ("31m" in out, "\x1b" in err) == (coloured, False)
    assert variables or "\x1b" not in out + err


def test_a_factory_builds_the_model_for_its_weights(run, tmp_path):
    source = "import torch\ndef make():\n    return torch.nn.Linear(16, 4), (torch.zeros(1, 16),)\n"
    (tmp_path / "factory_sample.py").write_text(source)
    torch.save(torch.nn.Linear(16, 4).state_dict(), "w.pt")
    code, out, _ = run("lint w.pt --factory factory_sample:make")
    assert (code, "dense-contraction" in out) == (1, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lint absent.onnx", "no such file"),
        ("lint cut.onnx", "not a whole ONNX model"),
        ("lint x.npz", "is not a model"),
        ("lint cut", "cannot load the checkpoint"),
        ("lint relu.onnx --policy lax", "choose from lawful"),
        ("compile nan.onnx -o model.icosa --policy integer", "contain NaN"),
        ("compile nan -o model.icosa --policy integer", "contain NaN"),
        ("compile relu.onnx -o model.icosa --policy integer --data text.txt", "or an encoder only"),
        ("compile relu.onnx -o model.icosa --policy integer --data cut.npz", "not a whole .npz"),
        ("compile relu.onnx -o model.icosa --waive softmax", "needs a reason"),
        ("compile relu.onnx -o absent/m.icosa", "no folder absent"),
        ("run cut.icosa --prompt a", "truncated or altered"),
        ("run relu.onnx --prompt a", "not an icosa artifact"),
        ("run model.icosa", "either --prompt"),
        ("run model.icosa --prompt=", "at least one token"),
        ("run model.icosa --input x.npz --output x.npz", "not be overwritten"),
        ("bench model.icosa --streams 0", "streams must be"),
        ("compile relu.onnx -o model.icosa --backend tpu", "choose from cpu"),
        ("audit text.txt", "not an icosa artifact"),
        ("audit model.icosa --target z80", "choose from x86-64-v4"),
        pytest.param(
            "run model.icosa --prompt a --backend cuda",
            "needs an NVIDIA GPU",
            marks=pytest.mark.skipif(has_gpu(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(run, tmp_path, line, message):
    for name in ("cut", "nan"):
        shutil.copytree("checkpoint", name)
    weights = safetensors.numpy.load_file("nan/model.safetensors")
    weights["3.quaternion"][1, 1, 1] = np.nan
    safetensors.numpy.save_file(weights, "nan/model.safetensors")
    cuts = {"relu.onnx": "cut.onnx", "x.npz": "cut.npz", "model.icosa": "cut.icosa"}
    for whole, cut in (cuts | dict.fromkeys(["cut/model.safetensors"], "cut/model.safetensors")).items():
        (tmp_path / cut).write_bytes((tmp_path / whole).read_bytes()[:-30])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
