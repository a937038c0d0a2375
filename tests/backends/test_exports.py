"""Objects, PTX and cubins: they run with no Python, and give the reference's integers."""

import json
import re
import subprocess

import freestanding
import numpy as np
import ptx
import pytest
import torch
from object_exports import STEPS, assert_references, input_records
from support import Graph, Module, served

import icosa
from icosa import nn

TARGETS = ["rv32i", "aarch64", "x86-64-v3", "x86-64-v4"]


def pooled(m, x):
    return m.conv(x).relu().amax(3).topk(2).values


@pytest.fixture(scope="module")
def models(tmp_path_factory, small_lm):
    """Artifacts with every kind of map, each with its inputs."""
    torch.manual_seed(2)
    folder, x, image = tmp_path_factory.mktemp("models"), torch.randn(3, 72), torch.randn(2, 3, 5, 5)
    stack = nn.Sequential(nn.RoutedLinear(72, 168, 0.5), nn.Gate(), nn.TopKLinear(168, 44, 0.3))
    return [
        (small_lm / "model.icosa", {"token": np.array([3, 250, 0, 77])}),
        (served(folder / "stack", stack), {"x": x.numpy()}),
        (served(folder / "cayley", nn.RoutedLinear(72, 8, 0.5), activations="icosian"), {"x": x.numpy()}),
        (served(folder / "image", Module(pooled, conv=torch.nn.Conv2d(3, 9, 2)), image), {"x": image.numpy()}),
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_an_object_gives_the_references_integers_within_the_memory_that_it_reports(tmp_path, models, target):
    freestanding.need(target)
    for path, feeds in models:
        report = icosa.export(path, tmp_path / "m.o", to="object", target=target).to_json()
        records, rows = input_records(path, feeds)
        words = np.frombuffer(freestanding.run(tmp_path, target, STEPS, rows.tobytes()), np.int32)
        assert_references(path, feeds, records.outputs.unpack(words[:-1].reshape(len(rows), -1)))
        assert words[-1] <= 200 + report["ram"]["stack"] < 8192
        sizes = subprocess.run(["size", tmp_path / "m.o"], capture_output=True, text=True, check=True).stdout.split()
        assert [sum(report["flash"].values()), 0, 0] == list(map(int, sizes[6:9]))
        assert icosa.audit(tmp_path / "m.o").ok


@pytest.mark.parametrize("target", TARGETS[:3])
def test_two_models_link_and_generate_as_python_does(tmp_path, small_lm, target):
    freestanding.need(target)
    for name in ("one", "2 */ mod\u00e8les"):
        icosa.export(small_lm / "model.icosa", tmp_path / f"{name[0]}.o", to="object", target=target, name=name)
    source = """
    #include "o.h"
    #include "2.h"
    static one_state a; static one_work w; static model_2_mod_les_state b; static model_2_mod_les_work v;
    static int32_t sampled[32] = {1, 2}, greedy[12] = {1, 2}, bad[2] = {256};
    static one_inputs outside = {{-1}}; static one_outputs unused;
    int work(void) {
        one_init(&a, 7), model_2_mod_les_init(&b, 0);
        if (!one_generate(&a, &w, bad, 1, 1, 0) || !one_generate(&a, &w, greedy, 0, 1, 0)) return 1;
        if (!one_generate(&a, &w, greedy, 1, -1, 0) || !one_step(&a, &w, &outside, &unused)) return 2;
        if (one_generate(&a, &w, sampled, 2, 10, 1) || one_generate(&a, &w, sampled + 11, 1, 20, 1)) return 3;
        if (model_2_mod_les_generate(&b, &v, greedy, 2, 10, 0)) return 4;
        PUT(sampled), PUT(greedy);
        return 0;
    }"""
    session = icosa.load(small_lm / "model.icosa", "reference")
    expected = [1, 2, *session.generate([1, 2], 30, seed=7), 1, 2, *session.generate([1, 2], 10)]
    assert np.frombuffer(freestanding.run(tmp_path, target, source), np.int32).tolist() == expected


@pytest.mark.parametrize("language", ["c", "c++"])
def test_users_names_stay_text_in_the_header(tmp_path, language):
    freestanding.need("x86-64")
    g = Graph()
    names = ["int", "a b", "a.b", "*/ #error ??/"]
    model = g.save(tmp_path / "m.onnx", **{"/*\n": g.Sum(*(g.input(name, 2) for name in names))})
    icosa.export(served(tmp_path / "m.icosa", model), tmp_path / "\u6a21\u578b.o", to="object")
    header = tmp_path / "\u6a21\u578b.h"
    subprocess.run(["clang", "-x", language, "-fsyntax-only", "-Wall", "-Werror", "-trigraphs", header], check=True)
    manifest = json.loads(header.read_text().rpartition("them:")[2].removesuffix("*/\n"))
    assert list(manifest["inputs"]) == names
    assert manifest["source_sha256"].encode() in (tmp_path / "\u6a21\u578b.o").read_bytes()


def test_ptx_runs_from_its_own_description(tmp_path, models):
    path, feeds = models[0]
    icosa.export(path, tmp_path / "m.ptx", to="ptx", target="sm_90")
    text, memory = (tmp_path / "m.ptx").read_text(), ptx.Space(1 << 36)
    data = {
        name: np.array(list(map(int, words.split(","))), "<u8")
        for name, words in re.findall(r"(icosa_\w+)\[\d+\] = \{([^}]*)", text)
    }
    about = json.loads(data["icosa_description"].tobytes().rstrip(b"\0"))
    assert about["manifest"]["gaps"] == icosa.inspect(path)["gaps"]

    def placed(array):
        address = memory.allocate(array.nbytes)
        memory.allocations[memory.count].data[: array.nbytes] = array.view(np.uint8).ravel()
        memory.allocations[memory.count].written[:] = True
        return address

    (launch,), steps, words = about["launches"], len(feeds["token"]), about["outputs"]["words"]
    arrays = np.zeros(about["states"]["words"]), feeds["token"], [steps], np.zeros(steps * words)
    states, inputs, lengths, outputs = (placed(np.array(x, np.int32)) for x in arrays)
    found = memory.allocations[memory.count].data.view(np.int32).reshape(steps, words)
    arguments = [placed(data["icosa_constants"]), 0, states, inputs, outputs, lengths, 1, 0, 1, words]
    kernel = ptx.Kernel(text.partition(".visible .global")[0], launch["name"])
    kernel.launch(memory, (1, 1, 1), launch["threads"], launch["shared_bytes"], arguments)
    fields = about["outputs"]["fields"].items()
    assert_references(path, feeds, {name: found[:, x["word"] :][:, : np.prod(x["shape"])] for name, x in fields})


@pytest.mark.parametrize(("form", "target"), [("ptx", "sm_80"), ("cubin", "sm_120"), ("onnx", None)])
def test_the_audit_reads_each_exported_file(tmp_path, models, form, target):
    assert icosa.export(models[1][0], tmp_path / "out", to=form, target=target).ok
    report = icosa.audit(tmp_path / "out")
    assert report.ok
    assert all(audit.instructions > 100 for audit in report.audits)


def test_the_audit_catches_a_foreign_object_and_names_a_damaged_one(tmp_path):
    freestanding.need("rv32i")
    (tmp_path / "a.c").write_text("int f(int a, int b) { return a * b; }")
    for extension, rule in (("", "float-at-serving"), ("m", "multiplier-at-serving")):
        flags = freestanding.FLAGS["rv32i"].replace("rv32i", f"rv32i{extension}").split()
        subprocess.run(["clang", *flags, "-c", "a.c"], cwd=tmp_path, check=True)
        assert [finding.rule for finding in icosa.audit(tmp_path / "a.o").findings] == [rule]
    (tmp_path / "a.o").write_bytes((tmp_path / "a.o").read_bytes()[:200])
    with pytest.raises(icosa.IcosaError, match="truncated"):
        icosa.audit(tmp_path / "a.o")


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("m.o", {"to": "object", "target": "z80"}, "choose from x86-64-v4, x86-64-v3, x86-64, aarch64, rv32i$"),
        ("m.ptx", {"to": "ptx"}, "needs a target: choose from sm_80"),
        ("m.o", {"to": "wasm"}, "choose from onnx, object, ptx, cubin"),
        ("m.onnx", {"to": "onnx", "target": "rv32i"}, "takes no target"),
        ("m.h", {"to": "object"}, "where the header goes"),
        ("mine.o", {"to": "object"}, "not written by icosa"),
        ("folder.o", {"to": "object"}, "not a regular file"),
        ("m.icosa", {"to": "onnx"}, "will not be overwritten"),
    ],
)
def test_a_bad_export_writes_nothing(tmp_path, models, output, options, message):
    (tmp_path / "m.icosa").write_bytes(models[2][0].read_bytes())
    (tmp_path / "mine.h").write_text("int mine;")
    (tmp_path / "folder.h").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(icosa.IcosaError, match=message):
        icosa.export(tmp_path / "m.icosa", tmp_path / output, **options)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before
