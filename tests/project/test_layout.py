"""Imports run one way between the folders, and what a release has written opens in every later one."""

import ast
import json

import numpy as np
import pytest
from support import ROOT, sessions

import icosa
from icosa.rules.sheet import Sheet

FORMAT_1 = ROOT / "tests" / "format-1"  # never rewrite these files
MAY_IMPORT = {
    "geometry": set(),
    "ir": {"geometry"},
    "rules": {"ir"},
    "backends": {"ir", "geometry"},
    "runtime_cuda": {"backends", "ir"},
    "nn": {"geometry"},
}
FORBIDDEN = {"geometry": {"torch", "onnx", "llvmlite"}, "runtime_cuda": {"torch", "cupy"}, "ir": {"torch", "onnx"}}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    modules = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0)
                modules |= {f"{getattr(node, 'module', '')}.{name.name}".strip(".") for name in node.names}
    assert {
        module.partition(".")[2].partition(".")[0] for module in modules if module.startswith("icosa")
    } <= MAY_IMPORT[folder] | {folder}
    assert {module.partition(".")[0] for module in modules}.isdisjoint(FORBIDDEN.get(folder, ()))


def test_type_checkers_see_the_names_that_load_lazily():
    nodes = ast.walk(ast.parse((ROOT / "compiler" / "__init__.py").read_bytes()))
    declared = {node.names[0].name: node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    del declared["TYPE_CHECKING"]
    assert declared == {name: f"icosa.{module}" for name, module in icosa._MODULES.items()}


def test_an_artifact_of_format_1_opens_whole_and_gives_the_same_integers(gpu):
    recorded = json.loads((FORMAT_1 / "recorded.json").read_text())
    assert icosa.inspect(FORMAT_1 / "model.icosa") == recorded["manifest"]
    for session in sessions(FORMAT_1 / "model.icosa"):
        found = session.run({"token": recorded["tokens"]}, raw=True)
        np.testing.assert_equal(found, {name: np.array(x) for name, x in recorded["outputs"].items()})


def test_a_sheet_of_format_1_opens_whole():
    recorded = json.loads((FORMAT_1 / "recorded.json").read_text())
    assert recorded["sheet"].items() <= Sheet.load(FORMAT_1 / "sheet.toml").fields.items()
