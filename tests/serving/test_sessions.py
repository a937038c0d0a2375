"""Sessions as a server uses them: many streams, threads, processes, interrupts, and the float boundary."""

import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from simulated_gpu import SimulatedGpu
from support import Graph, Module, assert_backends_agree, served, sessions

import icosa
from icosa import nn
from icosa.backends import targets
from icosa.backends.runtime import cpu
from icosa.backends.schedule.order import order_matters
from icosa.ir.artifact.container import Artifact


@pytest.fixture
def artifact(small_lm):
    return small_lm / "model.icosa"


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(cpu, "usable_threads", lambda wanted: wanted)
    monkeypatch.setattr(targets, "HELPED_BLOCKS", 0)


def test_prompts_served_together_give_what_each_gives_alone(artifact, rng, many_cores, monkeypatch):
    monkeypatch.setattr(cpu, "_WORTH_A_THREAD", 1)
    prompts = [rng.integers(256, size=size).tolist() for size in (1, 300, 17, 2, 18)]
    alone, together = icosa.load(artifact), icosa.load(artifact, threads=3)
    assert together.generate(prompts, 40, seed=-2) == [alone.generate(x, 40, n - 2) for n, x in enumerate(prompts)]
    assert together.generate(["ab", "c"], 9) == [alone.generate("ab", 9), alone.generate("c", 9)]
    assert together.generate(prompts, 0) == [[]] * 5


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize(
    ("kind", "sizes", "shape"),
    [
        (nn.RoutedLinear, (512, 4800), (512,)),
        (nn.TopKLinear, (512, 4800), (512,)),
        (nn.RoutedLinear, (256, 256), (35, 256)),
    ],
)
def test_threads_share_one_streams_wide_maps(tmp_path, many_cores, threads, kind, sizes, shape):
    x = torch.randn(1, *shape)
    path = served(tmp_path / "m.icosa", kind(*sizes), x, precision="pair")
    expected = icosa.load(path, "reference").run({"x": x}, raw=True)
    for target in targets.host_targets():
        shares_a_row = target.name != "x86-64"  # the scalar kernel shares only whole rows
        assert targets.build(Artifact.load(path).program, target, threads).helped == (shares_a_row or len(shape) > 1)
        session = icosa.load(path, threads=threads, target=target.name)
        for _ in range(100):
            np.testing.assert_equal(session.run({"x": x.numpy()}, raw=True), expected)


def test_sessions_run_at_once_and_one_can_be_shared(artifact):
    shared = icosa.load(artifact)
    expected = [shared.generate("a", 3000, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: icosa.load(artifact).generate("a", 3000, seed), range(4))) == expected
        assert list(pool.map(lambda seed: shared.generate("a", 3000, seed), range(4))) == expected


def test_a_session_pickles_with_its_state_and_needs_no_file(artifact, tmp_path):
    (copy := tmp_path / "m.icosa").write_bytes(artifact.read_bytes())
    session = icosa.load(copy)
    session.step({"token": [1, 2, 3]})
    content = pickle.dumps(session)
    copy.unlink()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_equal(pool.submit(pickle.loads(content).step, 4).result(), session.step(4))


def test_a_session_outlives_its_file_being_overwritten(artifact, tmp_path):
    (copy := tmp_path / "m.icosa").write_bytes(artifact.read_bytes())
    session = icosa.load(copy)
    copy.write_bytes(b"")
    assert session.generate("a", 9) == icosa.load(artifact).generate("a", 9)
    with pytest.raises(icosa.IcosaError, match="overwritten"):
        pickle.dumps(session)


def test_ctrl_c_stops_a_generation_that_would_take_hours(artifact):
    session, timer = icosa.load(artifact), threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        session.generate("a", 1 << 40)
    signal.signal(signal.SIGINT, previous)
    assert session.generate("a", 9) == icosa.load(artifact).generate("a", 9)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mappings")
def test_weights_are_mapped_from_the_cache(artifact):
    session = icosa.load(artifact)
    address = session._engine._constants.ctypes.data
    spans = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if ".icosa-code" in line]
    assert any(int(low, 16) <= address < int(high, 16) for low, high in (span[0].split("-") for span in spans))


def test_code_does_not_grow_with_width(tmp_path):
    def size(width):
        program = Artifact.load(served(tmp_path / "m.icosa", nn.RoutedLinear(width, width))).program
        return len(targets.build(program, targets.TARGETS["x86-64-v4"]).code)

    assert size(2048) < 1.1 * size(512)


def test_the_float_boundary_is_numpys_on_every_backend(tmp_path, rng, gpu):
    g = Graph()
    x = g.input("x", 3, 37)
    model = g.save(tmp_path / "m.onnx", g.Add(x, g.Mul(x, 0.37)), small=g.Mul(x, 2.0**-9))
    scales = np.array([[0, 1e-44, 1e-39], [1e-37, 1, 3e38], [1e-30, 1e30, 1e-36]])[..., None]
    feeds = {"x": (rng.uniform(-1, 1, (3, 3, 37)) ** 5 * scales).astype(np.float32)}
    feeds["x"][1, 2, 0] = -3.3e38
    assert_backends_agree(served(tmp_path / "m.icosa", model), feeds)
    expected, *others = (session.run(feeds) for session in sessions(tmp_path / "m.icosa"))
    assert np.isinf(expected["y"]).any()
    assert 0 < np.abs(expected["small"][0, 2]).max() < 1e-41
    for found in others:
        np.testing.assert_equal(found, expected)


def test_a_repeated_call_still_checks_its_input_and_keeps_state_and_results_whole(tmp_path, rng):
    session = icosa.load(served(tmp_path / "m.icosa", nn.Sequential(nn.Recurrence(8))))
    x = rng.normal(size=(2, 1, 24)).astype(np.float32)
    first = session.step({"x": x[0]})
    with pytest.raises(icosa.IcosaError, match="x has a NaN"):
        session.step({"x": x[0] * np.nan})
    steps = [first["output"], session.step({"x": x[1]})["output"]]
    np.testing.assert_equal(np.vstack(steps), session.run({"x": x[:, 0]})["output"])
    np.testing.assert_equal(session.run({"x": x[0]}), first)


@pytest.mark.parametrize("inputs", [8, 52, 400])
def test_a_routed_top_k_breaks_ties_to_the_lowest_index(tmp_path, rng, gpu, inputs):
    path = served(tmp_path / "m.icosa", nn.TopKLinear(inputs, 8, 0.5))
    x = (
        rng.integers(-1, 2, (4, inputs)) * np.array([[0], [1], [1], [1]])
        + rng.normal(size=inputs) * (np.arange(4) == 3)[:, None]
    )
    assert_backends_agree(path, {"x": x})


def test_a_top_k_keeps_its_order_only_where_that_shows(tmp_path):
    def forward(m, x):
        return m.map(x), x.view(-1, 8, 4).abs().sum(-1).topk(4).indices

    for model, matters in ((nn.TopKLinear(32, 8, 0.5), False), (Module(forward, map=nn.TopKLinear(32, 8, 0.5)), True)):
        program = Artifact.load(served(tmp_path / "m.icosa", model, torch.randn(2, 32))).program
        assert any(order_matters(program, node) for node in program.nodes if node.op == "top_k") == matters


def test_a_policy_that_allows_the_multiplier_gives_the_same_bits(small_lm, artifact, tmp_path, monkeypatch):
    SimulatedGpu(monkeypatch, multiplier=True)
    options = {"policy": "lawful-multiply", "waive": "no-sheet:a test", "precision": "pair"}
    path = served(tmp_path / "m.icosa", small_lm / "checkpoint", **options)
    for target in ("x86-64-v4", "x86-64", "aarch64", "sm_90"):
        report = icosa.audit(path, target)
        assert report.ok
        assert all(audit.multiplies for audit in report.audits)
    feeds = {"token": [5, 200, 9]}
    for session in sessions(path):
        np.testing.assert_equal(session.run(feeds, raw=True), icosa.load(artifact).run(feeds, raw=True))


def test_ngram_embeddings_step_as_they_train(tmp_path):
    model, tokens = nn.Sequential(nn.NgramEmbedding(50, 24, 3, 64)), torch.randint(50, (40,))
    torch.nn.init.normal_(model[0].ngrams)
    found = icosa.load(served(tmp_path / "m.icosa", model)).run({"token": tokens})["output"]
    np.testing.assert_allclose(found, model(tokens[None])[0].detach(), atol=1e-3)
    rows = [model(torch.tensor([[first, 1, 2, 3]]))[0, -1] for first in (4, 5)]
    assert (rows[0] != rows[1]).tolist() == [False] * 16 + [True] * 8
