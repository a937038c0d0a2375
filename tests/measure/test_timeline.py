"""The NumPy float model, which takes many steps at once, against ONNX Runtime taking them one by one."""

import tracemalloc

import numpy as np
import pytest
from decoder import decoder, decoder_inputs
from support import Graph, relative_error, served

import icosa
from icosa.frontend.source import open_source
from icosa.ir import build
from icosa.ir.graph import Program, constant, make, next_name, placeholder
from icosa.ir.ports import POSITION
from icosa.ir.types import F32, I32, Type
from icosa.measure import comparators, timeline
from icosa.measure.rows import Rows
from icosa.pipeline import Pipeline

WIDTH = 16


def tangled(path, rng):
    """A cycle through two states and a map, a delay, a window of past rows, and maps before and after them."""
    g = Graph()
    x, first, second, delayed = (g.input(name, WIDTH, batch=1) for name in ("x", "first", "second", "delayed"))
    window = g.input("window", 3, WIDTH, batch=1)

    def mapped(y):
        return g.Softsign(g.MatMul(y, rng.normal(size=(WIDTH, WIDTH)) / 3))

    following = g.Add(mapped(x), mapped(second))
    rows = g.Concat(g.Slice(window, [1], [3], [1]), g.Unsqueeze(g.Add(mapped(following), delayed), [1]), axis=1)
    states = {"next_first": following, "next_second": g.Neg(first), "next_delayed": x, "next_window": rows}
    return g.save(path, mapped(g.ReduceSum(rows, [1], keepdims=0)), old=first, fixed=g.Exp(np.ones((1, 2))), **states)


@pytest.mark.parametrize("samples", [1, 2, 7, 100])
@pytest.mark.parametrize("has_loop", [False, True])
def test_any_number_of_samples_at_a_time(tmp_path, rng, monkeypatch, samples, has_loop):
    monkeypatch.setattr(timeline, "_MOST_SAMPLES", samples)
    pipeline = Pipeline(open_source((decoder if has_loop else tangled)(tmp_path / "m.onnx", rng)))
    flat = decoder_inputs(rng, 15) if has_loop else {"x": rng.normal(size=(15, WIDTH))}
    rows = Rows({name: x.reshape(5, 3, 1, *x.shape[1:]) for name, x in flat.items()}, 5, 3, None)
    expected = comparators.run_onnx_runtime(pipeline, rows, False)
    found = comparators.run_program(pipeline.recognised, rows.inputs)
    assert found.keys() == expected.keys()
    assert all(relative_error(found[name], x) < 1e-5 for name, x in expected.items())


@pytest.mark.parametrize("samples", [2, 5, 11, 100])
def test_steps_share_a_decoders_cache(rng, monkeypatch, samples):
    monkeypatch.setattr(timeline, "_MOST_SAMPLES", samples)
    x, position = placeholder("x", Type(F32, (1, 1, 4))), placeholder(POSITION, Type(I32, ()), (0, 7), is_state=True)
    cache, at = placeholder("cache", Type(F32, (8, 1, 4)), is_state=True), build.minimum(position, 6)
    written = make("update", cache, x, at, axis=0)
    y = make("attention", x, written, written, constant(0.0), constant(0.0), at + 1)
    program = Program(
        "import", (x, position, cache), {"y": y, next_name(POSITION): position + 1, "next_cache": written}
    )
    rows = rng.normal(size=(5, 3, 4))

    found = comparators.run_program(program, {"x": rows[:, :, None, None]})["y"]
    weights = np.exp(np.einsum("tsd,usd->stu", rows, rows)) * np.tri(5)
    expected = np.einsum("stu,usd->tsd", weights / weights.sum(-1, keepdims=True), rows)
    assert timeline._cache_writes(program, 5) == {written}
    assert relative_error(found[:, :, 0, 0], expected) < 1e-5


def test_one_map_is_in_memory_at_a_time(tmp_path, rng):
    g, layers, weights = Graph(), 12, rng.standard_normal((256, 256), np.float32) / 16
    x = g.Add(g.input("x", 256), g.input("last", 256))
    for _ in range(layers):
        x = g.Relu(g.MatMul(x, weights))
    program = Pipeline(open_source(g.save(tmp_path / "m.onnx", x, next_last="x"))).recognised
    tracemalloc.start()
    comparators.run_program(program, {"x": np.ones((4, 2, 1, 256))})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < layers * weights.nbytes


def test_parity_of_a_large_model_has_the_same_figures(tmp_path, rng, monkeypatch):
    model, data = tangled(tmp_path / "m.onnx", rng), {"x": rng.normal(size=(20, WIDTH)).astype(np.float32)}
    artifact = served(tmp_path / "m.icosa", model)
    expected = icosa.parity(artifact, model, data=data).measured
    monkeypatch.setattr(comparators, "_LARGE_WEIGHTS", 0)
    monkeypatch.delattr("icosa.measure.float_models.graft")
    found = icosa.parity(artifact, model, data=data).measured
    for part in ("weight_rounding", "kernel"):
        assert found[part]["relative_rms"] == pytest.approx(expected[part]["relative_rms"], abs=1e-5)
    assert [x["drift"] for x in found["layers"]] == pytest.approx([x["drift"] for x in expected["layers"]], abs=1e-5)
