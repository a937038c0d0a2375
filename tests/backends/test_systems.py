"""macOS and Windows, as far as Linux can stand in for them: their object formats, stacks, files and pipes."""

import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding, ir
from support import ROOT, Graph, library_call

import icosa
from icosa.backends import targets
from icosa.backends.audit.objects import audit_object
from icosa.backends.codegen import host, primitives
from icosa.backends.codegen.code import Isa
from icosa.backends.runtime import cache, cpu
from icosa.backends.runtime.binary import Binary
from icosa.ir.artifact import files
from icosa.ir.artifact.container import Artifact

MAC, INTEL_MAC, WINDOWS = "arm64-apple-darwin24.0.0", "x86_64-apple-darwin24.0.0", "x86_64-pc-windows-msvc"
SYSTEMS = [  # a triple, a target, and how its object files start
    ("x86_64-unknown-linux-gnu", "x86-64-v3", b"\x7fELF"),
    ("aarch64-unknown-linux-gnu", "aarch64", b"\x7fELF"),
    (MAC, "aarch64", b"\xcf\xfa\xed\xfe"),
    (INTEL_MAC, "x86-64-v3", b"\xcf\xfa\xed\xfe"),
    (WINDOWS, "x86-64-v4", b"\x64\x86"),
    ("aarch64-pc-windows-msvc", "aarch64", b"\x64\xaa"),
]
on_every_system = pytest.mark.parametrize(("triple", "target", "start"), SYSTEMS, ids=[x[0] for x in SYSTEMS])
on_x86 = pytest.mark.skipif(targets.host_targets()[0].architecture.name != "x86_64", reason="it runs x86-64 code")


@pytest.fixture
def artifact(small_lm):
    return small_lm / "model.icosa"


@pytest.fixture
def become(monkeypatch):
    return lambda triple: monkeypatch.setattr(binding, "get_process_triple", lambda: triple)


def built(text, target):
    target = targets.TARGETS[target]
    return target.object_file(target.generate(text))


@on_every_system
def test_emitted_code_passes_the_audit_in_each_format(artifact, become, triple, target, start):
    become(triple)
    assert targets.build(Artifact.load(artifact).program, targets.TARGETS[target]).code.startswith(start)
    report = icosa.audit(artifact, target)
    assert report.findings == []
    assert report.audits[0].instructions > 1000


@on_every_system
def test_a_library_call_is_caught_in_each_format(artifact, become, monkeypatch, triple, target, start):
    become(triple)
    monkeypatch.setitem(primitives.ELEMENTWISE, "product", lambda a, b, **_: library_call(a, b))
    (audit,) = icosa.audit(artifact, target).audits
    found = {re.sub("_helper", "helper", what) for _, what in audit.violations}
    assert found == {"a reference to helper", "bl" if target == "aarch64" else "call"}


@on_every_system
def test_a_call_into_data_is_caught_in_each_format(become, triple, target, start):
    become(triple)
    text = "@data = dso_local constant i32 195\ndefine void @f() nounwind\n{ call void @data()\n ret void }"
    violations = audit_object(built(text, target)).violations
    assert list(violations) == [("float-at-serving", "bl" if target == "aarch64" else "call")]


@on_x86
def test_mach_o_code_is_loaded_and_gives_the_references_text(artifact, become):
    """On x86-64, macOS has Linux's calling convention. The two must not share an entry in the cache."""
    expected = icosa.load(artifact, "reference").generate([1, 2], 20, seed=3)
    assert icosa.load(artifact).generate([1, 2], 20, seed=3) == expected
    become(INTEL_MAC)
    assert icosa.load(artifact).generate([1, 2], 20, seed=3) == expected


@pytest.mark.parametrize(("triple", "target"), [(MAC, "aarch64"), (WINDOWS, "x86-64-v3")])
def test_the_loader_finds_the_entry_point(artifact, become, triple, target):
    become(triple)
    target = targets.TARGETS[target]
    loaded = cpu.loaded(targets.build(Artifact.load(artifact).program, target).code, target)
    assert loaded.get_function_address(host.CALL) != 0


def test_a_large_stack_frame_needs_no_library_on_windows(become):
    become(WINDOWS)
    text = "define void @f(ptr %p) nounwind\n{ %a = alloca [20000 x i8]\n store ptr %a, ptr %p\n ret void }"
    file = built(text, "x86-64")
    assert file.stack_bytes > 20000
    assert not audit_object(file).violations


def test_windows_code_touches_each_page_of_stack_in_order(artifact):
    target = targets.TARGETS["x86-64"]
    module, plan = ir.Module(), targets.planned(Artifact.load(artifact).program, target)
    host.emit_host(module, Isa(grows_stack=True), plan, target.machine, 1)
    entry = str(module.globals[host.CALL])
    depths = [0, *map(int, re.findall(r"shl i64 -(\d+)", entry))]
    assert entry.count("load atomic") == len(depths) - 1
    assert all(0 < after - before <= 4096 for before, after in pairwise(depths))
    assert depths[-1] > host.LARGEST_FRAME


def test_the_aarch64_export_leaves_x18_alone(tmp_path):
    icosa.export(ROOT / "tests" / "format-1" / "model.icosa", tmp_path / "m.o", to="object", target="aarch64")
    file = targets.TARGETS["aarch64"].object_file((tmp_path / "m.o").read_bytes())
    operands = " ".join(x.operands for x in file.instructions())
    assert {"17", "18", "19"} & set(re.findall(r"\b[xw](\d+)", operands)) == {"17", "19"}


def test_a_loaded_artifact_is_not_mapped_where_that_would_lock_it(artifact, monkeypatch):
    monkeypatch.setattr(files, "MAPPING_LOCKS", True)
    assert Artifact.load(artifact).content.__class__ is bytes


def test_the_cache_is_trimmed_past_an_entry_that_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path))
    for age, key in enumerate("abc"):
        before = set(tmp_path.iterdir())
        cache.cached(key, lambda: Binary(b"code", bytes(1000), 0))
        (newest,) = set(tmp_path.iterdir()) - before
        os.utime(newest, (age, age))
    unlink = Path.unlink

    def unless_in_use(path, **options):
        if path == newest:
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unless_in_use)
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    cache.cached("d", lambda: Binary(b"code", bytes(1000), 0))
    assert newest.exists()
    assert len(list(tmp_path.iterdir())) == 2


def test_output_is_utf_8_whatever_the_code_page(artifact, tmp_path):
    def run(*arguments):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        return subprocess.run([sys.executable, "-m", "icosa", *arguments], env=environment, capture_output=True)

    assert run("run", artifact, "--prompt", "привет 世界", "--tokens", "3").stdout.startswith("привет 世界".encode())
    assert "модель".encode() in run("inspect", tmp_path / "модель").stderr


def test_a_sheet_names_its_data_from_its_own_folder(tmp_path):
    g = Graph()
    model = g.save(tmp_path / "m.onnx", g.Relu(g.input("x", 2)))
    np.savez(tmp_path / "rows.npz", x=np.ones((3, 2)))
    (tmp_path / "sheets").mkdir()
    icosa.draft_sheet(model, tmp_path / "sheets" / "s.toml", data=tmp_path / "rows.npz")
    assert 'evaluation = "../rows.npz"' in (tmp_path / "sheets" / "s.toml").read_text()
