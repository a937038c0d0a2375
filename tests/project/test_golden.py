"""The IR after each pass, and hashes of the generated code, against the files in `golden/`.

A refactor must leave them as they are. After a change that is meant, `make golden` rewrites them.
"""

import hashlib
import os
import sys

import numpy as np
import pytest
from support import ROOT, Graph, expanded

import icosa
from icosa.backends import targets
from icosa.geometry.icosian import alphabet
from icosa.ir.artifact.container import Artifact

GOLDEN = ROOT / "tests" / "golden"
TARGETS = ("x86-64-v4", "x86-64-v3", "x86-64", "aarch64", "rv32i", "sm_90")


def blocks(outputs, inputs):
    """Weights on the alphabet, made with no random numbers."""
    count = np.arange(outputs * inputs).reshape(outputs, inputs)
    return alphabet.pair(7 * count % 120, 11 * count % 120) / 4


def routed(g):
    x = g.Reshape(g.input("x", 32), [0, 2, 16])
    weights = np.array([expanded(part) for part in np.split(blocks(8, 4), 2)])
    return {"y": g.Relu(g.Add(g.Flatten(g.Einsum(x, weights, equation="ngi,gio->ngo")), np.arange(32) / 8 + 1))}


def cached_attention(g):
    x, keys = g.input("x", 1, 8, batch=1), g.input("keys", 16, 8, batch=1)
    keys = g.ScatterElements(keys, g.Expand(g.input("at", dtype=np.int64, batch=1), [1, 1, 8]), x, axis=1)
    return {"y": g.MatMul(x, g.Transpose(keys, perm=[0, 2, 1])), "next_keys": keys}


def recurrent(g):
    x, weights = g.Transpose(g.input("x", 6, 16, batch=1), perm=[1, 0, 2]), expanded(blocks(4, 4)).T[None]
    return {"y": g.RNN(x, weights, weights / 2, hidden_size=16, activations=["Relu"])}


def assert_recorded(name, text):
    if os.environ.get("ICOSA_REWRITE_GOLDEN"):
        (GOLDEN / name).write_text(text, encoding="utf-8", newline="\n")
    assert text == (GOLDEN / name).read_text(encoding="utf-8")


def code_hashes(artifact):
    program = Artifact.load(artifact).program
    codes = ((name, targets.build(program, targets.TARGETS[name]).code) for name in TARGETS)
    return "".join(f"{name} {len(code)} {hashlib.sha256(code).hexdigest()[:16]}\n" for name, code in codes)


@pytest.fixture(params=[routed, cached_attention, recurrent])
def model(request, tmp_path):
    g = Graph()
    return g.save(tmp_path / f"{request.param.__name__}.onnx", **request.param(g))


@pytest.mark.parametrize("after", ["recognise", "lower", "schedule"])
def test_ir(model, after):
    text = icosa.show_ir(model, after=after, target="x86-64-v3" if after == "schedule" else None)
    assert_recorded(f"{model.stem}.{after}.ir", text)


@pytest.mark.skipif(sys.platform != "linux", reason="the hashes are of ELF objects")
class TestCode:
    def test_of_a_model(self, model, tmp_path):
        icosa.compile(model, tmp_path / "m.icosa", policy="integer")
        assert_recorded(f"{model.stem}.code.txt", code_hashes(tmp_path / "m.icosa"))

    def test_of_a_stored_language_model(self):
        assert_recorded("format-1.code.txt", code_hashes(ROOT / "tests" / "format-1" / "model.icosa"))
