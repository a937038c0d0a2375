"""What a verb may replace, what a replaced file keeps, and what a killed writer leaves behind."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Graph, Module

import icosa
from icosa import cli, nn
from icosa.ir.artifact import files, temporaries

on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX modes and locks")
VERBS = {
    "compile": "compile m.onnx --policy integer -o",
    "run": "run m.icosa --input x.npz -o",
    "onnx": "export m.icosa --to onnx -o",
    "object": "export m.icosa --to object --target x86-64 -o",
    "ptx": "export m.icosa --to ptx --target sm_90 -o",
    "cubin": "export m.icosa --to cubin --target sm_90 -o",
    "axes": "codebook x.npy -o",
    "drawing": "codebook x.npy --svg",
}


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    icosa.compile(g.save("m.onnx", g.Relu(g.input("x", 4))), "m.icosa", policy="integer")
    np.save("x.npy", rng.normal(size=(6, 4)))
    np.savez("x.npz", x=np.load("x.npy"))


@pytest.fixture
def command(monkeypatch, capsys):
    """Gives a command's exit code and stderr."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["icosa", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_replaces_only_its_own_kind_unless_forced(command, verb):
    output = Path("out")
    strangers = [Path(name).read_bytes() for name in ("m.onnx", "x.npz", "x.npy")]
    for content in (*strangers, b'<svg xmlns="http://www.w3.org/2000/svg">\n</svg>', b"\x7fELF"):
        output.write_bytes(content)
        code, message = command(f"{VERBS[verb]} out")
        assert (code, output.read_bytes()) == (2, content)
        assert "--force" in message
    assert command(f"{VERBS[verb]} out --force")[0] == 0
    assert output.read_bytes() != content
    assert command(f"{VERBS[verb]} out")[0] == 0


def test_a_name_does_not_make_a_file_an_artifact():
    Path("notes.icosa").write_text("notes")
    with pytest.raises(icosa.IcosaError, match="is not an artifact"):
        icosa.compile("m.onnx", "notes.icosa", policy="integer")
    assert Path("notes.icosa").read_text() == "notes"


def test_an_object_does_not_replace_a_header_that_someone_wrote():
    Path("m.h").write_text("int mine;\n")
    with pytest.raises(icosa.IcosaError, match=r"m\.h was not written by icosa"):
        icosa.export("m.icosa", "m.o", to="object", target="x86-64")
    assert (Path("m.h").read_text(), Path("m.o").exists()) == ("int mine;\n", False)


def test_a_sheet_is_replaced_only_by_force(command):
    assert command("sheet init m.onnx -o s.toml")[0] == 0
    assert command("sheet init m.onnx -o s.toml")[0] == 2
    assert command("sheet init m.onnx -o s.toml --force")[0] == 0


@pytest.mark.parametrize(
    ("verb", "read"), [("compile", "m.onnx"), ("run", "x.npz"), ("onnx", "m.icosa"), ("axes", "x.npy")]
)
def test_force_does_not_replace_what_the_command_reads(command, verb, read):
    before = Path(read).read_bytes()
    code, message = command(f"{VERBS[verb]} ./{read} --force")
    assert (code, Path(read).read_bytes()) == (2, before)
    assert "is read by this command" in message


def test_a_checkpoint_of_another_kind_is_kept():
    model, config = nn.Sequential(nn.RoutedLinear(32, 32)), Path("config.json")
    config.write_text('{"model_type": "gpt2"}')
    with pytest.raises(FileExistsError, match="force=True"):
        nn.save(model, ".")
    assert "gpt2" in config.read_text()
    nn.save(model, ".", force=True)
    nn.save(model, ".")
    assert torch.equal(nn.load(".")[0].routed_blocks(), model[0].routed_blocks())


@on_posix
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775], ids=oct)
def test_a_replaced_file_keeps_its_mode(mode):
    model, paths = nn.Sequential(nn.RoutedLinear(32, 32)), [Path("m.icosa"), Path("model.safetensors")]
    nn.save(model, ".")
    for path in paths:
        path.chmod(mode)
    icosa.compile("m.onnx", "m.icosa", policy="integer")
    nn.save(model, ".")
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [mode, mode]


@on_posix
@pytest.mark.parametrize("content", [b"", b"half"])
def test_a_writers_temporary_file_is_cleared_once_it_is_dead(content):
    script = (
        "import os; from icosa.ir.artifact import files; os.fsync = lambda _: (print(flush=True), input());"
        f"files.write_atomically('other', {content})"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        files.write_atomically("out", b"1")
        (left,) = Path().glob(".icosa-*")
        writer.kill()
        writer.wait()
    assert left.exists()
    files.write_atomically("out", b"2")
    assert not left.exists()


def test_without_locks_only_an_old_temporary_file_is_cleared(monkeypatch):
    monkeypatch.setattr(temporaries, "_lock", lambda _: False)
    old, new, foreign = (Path(f".icosa-{name}.tmp") for name in ("a" * 16, "b" * 16, "notes"))
    for path in (old, new, foreign):
        path.write_text("half")
    for path in (old, foreign):
        os.utime(path, (0, 0))
    files.write_atomically("out", b"whole")
    assert set(Path().glob(".icosa-*")) == {new, foreign}
    assert Path("out").read_bytes() == b"whole"


def test_a_saved_program_is_loaded_only_when_trusted(command, monkeypatch):
    torch.export.save(torch.export.export(Module(lambda _, x: x.relu()), (torch.ones(1, 4),)), "m.pt2")
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "load", lambda *_: pytest.fail("the file was loaded"))
        for line in ("lint", "ir", "compile -o a", "sheet init -o s", "parity m.icosa --data x.npz"):
            code, message = command(f"{line} m.pt2")
            assert code == 2
            assert "--trust" in message
    assert command("compile m.pt2 -o a --policy integer --trust")[0] == 0
