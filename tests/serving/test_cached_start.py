"""A second load of an artifact reads neither its program nor its weights, and still refuses every other file."""

import shutil

import pytest
from support import ROOT

import icosa
from icosa.backends.runtime import cache
from icosa.ir.artifact import container
from icosa.ir.artifact.container import Artifact


@pytest.fixture(params=["format 1", "format 2"])
def path(request, small_lm, tmp_path):
    folder = ROOT / "tests" / "format-1" if request.param == "format 1" else small_lm
    return shutil.copy(folder / "model.icosa", tmp_path)


def test_a_second_load_parses_nothing(path, monkeypatch):
    first = icosa.load(path, "reference")
    icosa.load(path)
    monkeypatch.delattr(container, "parse_program")
    second = icosa.load(path)
    inputs = {name: port.node.bounds for name, port in first.interface.inputs.items()}
    expected, found = first.run(inputs, raw=True), second.run(inputs, raw=True)
    assert {name: x.tolist() for name, x in found.items()} == {name: x.tolist() for name, x in expected.items()}


def test_damage_is_caught_after_a_file_was_verified(path):
    icosa.load(path)
    with open(path, "r+b") as file:  # noqa: PTH123
        file.seek(-1, 2)
        last = file.read(1)[0]
        file.seek(-1, 2)
        file.write(bytes([last ^ 1]))
    with pytest.raises(icosa.IcosaError, match="checksum"):
        icosa.load(path)


def test_a_program_that_fails_the_verifier_is_refused_every_time(path):
    original = Artifact.load(path)
    edited = Artifact(original.program, original.manifest)
    edited.text = original.text.replace("range = [0,", "range = [-9999,", 1)
    edited.save(path)
    for _ in range(2):
        with pytest.raises(icosa.IcosaError, match="cannot load"):
            icosa.load(path)


def test_an_entry_larger_than_the_cache_is_kept_while_it_is_recent(tmp_path, monkeypatch):
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 100)
    cache.write("large", bytes(600), b"end")
    cache.write("small", b"1")
    assert cache.read("large") == bytes(600) + b"end"
