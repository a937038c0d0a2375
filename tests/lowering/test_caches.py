"""State that is written by index, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from support import Graph, assert_backends_agree, broken_rules, run_onnx, served

import icosa
from icosa.backends import targets
from icosa.ir.artifact.container import Artifact
from icosa.ir.text import parse_program
from icosa.ir.verify import verify_served

WIDTH = 12


def by_scatter_nd(g, cache, x, at, size):
    rows = g.ScatterND(g.Transpose(cache, perm=[1, 0, 2]), g.Reshape(at, [1, 1]), g.Reshape(x, [1, 1, WIDTH]))
    return g.Transpose(rows, perm=[1, 0, 2])


def by_scatter_elements(g, cache, x, at, size):
    return g.ScatterElements(cache, g.Expand(at, [1, 1, WIDTH]), g.Unsqueeze(x, [1]), axis=1)


def by_where(g, cache, x, at, size):
    return g.Where(g.Unsqueeze(g.Equal(np.arange(size), at), [1]), x, cache)


def by_tensor_scatter(g, cache, x, at, size):
    g.opset = 24
    return g.TensorScatter(cache, g.Unsqueeze(x, [1]), at)


def cache_model(path, write, size, reads_old=False):
    """It writes `x` at `at`, and gives the row at `seen`: as it was before, or as it is after."""
    g = Graph()
    x, cache = g.input("x", WIDTH, batch=1), g.input("cache", size, WIDTH, batch=1)
    at, seen = (g.input(name, dtype=np.int64, batch=1) for name in ("at", "seen"))
    written = write(g, cache, x, at, size)
    return g.save(path, g.Flatten(g.Gather(cache if reads_old else written, seen, axis=1)), next_cache=written)


def most_work(artifact):
    plan = targets.planned(Artifact.load(artifact).program, targets.TARGETS["x86-64"])
    return max(step.work for step in plan.schedule.steps)


@pytest.mark.parametrize("reads_old", [False, True])
@pytest.mark.parametrize("write", [by_scatter_nd, by_scatter_elements, by_where, by_tensor_scatter])
def test_a_write_touches_only_its_row_on_every_backend(tmp_path, rng, gpu, write, reads_old):
    artifact = served(tmp_path / "m.icosa", cache_model(tmp_path / "m.onnx", write, 50, reads_old))
    assert most_work(artifact) == WIDTH
    x = np.float32(rng.normal(size=(40, WIDTH)) * np.logspace(-6, 9, WIDTH))
    feeds = {"x": x, "at": rng.choice([0, 1, 7, 49], 40), "seen": rng.choice([0, 1, 7, 49], 40)}
    cache, expected = np.zeros((50, WIDTH)), []
    for row, at, seen in zip(*feeds.values(), strict=True):
        before, cache[at] = cache[seen].copy(), row
        expected.append(before if reads_old else cache[seen].copy())
    np.testing.assert_array_equal(icosa.load(artifact).run(feeds)["y"], expected)
    assert_backends_agree(artifact, {name: values[:6] for name, values in feeds.items()})


def test_a_choice_at_a_position_outside_the_cache_writes_nothing(tmp_path):
    session = icosa.load(served(tmp_path / "m.icosa", cache_model(tmp_path / "m.onnx", by_where, 8)))
    assert not session.run({"x": np.ones((2, WIDTH)), "at": [8, -1], "seen": [7, 0]})["y"].any()


def test_a_table_that_is_needed_after_its_update_is_copied_first(tmp_path, rng, gpu):
    g = Graph()
    x, cache = g.input("x", WIDTH, batch=1), g.input("cache", 4, WIDTH, batch=1)
    written = by_scatter_nd(g, cache, x, g.input("at", dtype=np.int64, batch=1), 4)
    model = g.save(tmp_path / "m.onnx", g.ReduceSum(g.Sub(written, cache), [1], keepdims=0), next_cache=written)
    artifact, feeds = served(tmp_path / "m.icosa", model), {"x": np.arange(36.0).reshape(3, -1), "at": [2, 2, 0]}
    expected = feeds["x"] - [[0], [1], [0]] * feeds["x"][0]
    np.testing.assert_array_equal(icosa.load(artifact).run(feeds)["y"], expected)
    assert_backends_agree(artifact, feeds)


def test_a_large_state_is_stepped_in_place_and_survives_a_bad_input(tmp_path):
    session = icosa.load(served(tmp_path / "m.icosa", cache_model(tmp_path / "m.onnx", by_scatter_nd, 5000)))
    row = np.arange(WIDTH, dtype="f")[None]
    session.step({"x": row, "at": [4999], "seen": [0]})
    with pytest.raises(icosa.IcosaError, match="x has a NaN"):
        session.step({"x": row * np.nan, "at": [4999], "seen": [0]})
    assert not session.run({"x": row, "at": [0], "seen": [4999]})["y"].any()
    np.testing.assert_array_equal(session.step({"x": -row, "at": [0], "seen": [4999]})["y"], row)


class Heads(torch.nn.Module):
    """A cache of `[batch, heads, positions, width]`, which counts its own position."""

    def forward(self, x, position, cache):
        cache = cache.index_copy(2, position, x[:, :, None])
        return {"y": cache.amax(2), "next_position": position + 1, "next_cache": cache}


def test_a_pytorch_cache_with_heads(tmp_path, rng):
    example = torch.zeros(1, 3, 8), torch.zeros(1, dtype=torch.int64), torch.zeros(1, 3, 20, 8)
    artifact, x = served(tmp_path / "m.icosa", Heads(), *example), np.float32(rng.normal(size=(10, 3, 8)))
    assert "update in place" in icosa.show_ir(artifact, after="schedule")
    np.testing.assert_array_equal(icosa.load(artifact).run({"x": x})["y"], np.maximum.accumulate(x.clip(0)))


def test_a_write_that_may_leave_its_tensor_is_refused():
    text = """program served {
      %cache = state {range = [0,9]} : i32[8]
      %rows = input {range = [0,9]} : i32[3]
      %at = input {range = [0,5]} : i32[]
      %next = update %cache, %rows, %at {axis = 0} : i32[8]
      output next_cache = %next
    }"""
    verify_served(parse_program(text))
    with pytest.raises(icosa.IcosaError, match="may write outside"):
        verify_served(parse_program(text.replace("[0,5]", "[0,6]")))
    with pytest.raises(icosa.IcosaError, match="nothing feeds state cache"):
        parse_program(text.replace("next_cache", "y"))


@pytest.mark.parametrize("write", [by_scatter_nd, by_scatter_elements, by_where, by_tensor_scatter])
def test_a_softmax_is_found_across_a_write(tmp_path, write):
    g = Graph()
    x, cache = g.input("x", WIDTH, batch=1), g.input("cache", 4, WIDTH, batch=1)
    written = write(g, cache, g.Exp(x), g.input("at", dtype=np.int64, batch=1), 4)
    model = g.save(tmp_path / "m.onnx", g.Div(written, g.ReduceSum(written, [1])), next_cache=written)
    assert broken_rules(icosa.lint(model)) == ["softmax"]


def test_each_row_of_a_batch_has_its_own_place(tmp_path, rng):
    g = Graph()
    x, table, at = g.input("x", 1, WIDTH), g.input("table", 9, WIDTH), g.input("at", 1, 1, dtype=np.int64)
    model = g.save(tmp_path / "m.onnx", g.ScatterElements(table, g.Expand(at, [1, 1, WIDTH]), x, axis=1))
    x, table = (rng.normal(size=(3, rows, WIDTH)).astype("f") for rows in (1, 9))
    feeds = {"x": x, "table": table, "at": np.int64([8, 2, 0]).reshape(3, 1, 1)}
    np.testing.assert_array_equal(
        icosa.load(served(tmp_path / "m.icosa", model)).run(feeds)["y"], run_onnx(model, feeds)["y"]
    )
