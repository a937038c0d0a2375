"""A stateful language model on every backend."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import assert_backends_agree, relative_error, sessions
from text_models import bigram

import icosa
from icosa import nn
from icosa.backends import targets
from icosa.backends.runtime import cache
from icosa.backends.runtime.engine import next_random


@pytest.fixture
def artifact(small_lm):
    return small_lm / "model.icosa"


def test_every_backend_gives_the_same_integers_over_hundreds_of_steps(artifact, gpu):
    results = []
    for session in sessions(artifact):
        tokens = session.generate([1, 2, 3], 200, seed=7), session.generate([200], 20)
        results.append((tokens, session.step({"token": tokens[0][:20]}, raw=True), session.save_state()))
    assert len(set(results[0][0][0])) > 100
    for result in results[1:]:
        np.testing.assert_equal(result, results[0])


def test_steps_follow_the_float_models_whole_sequence(small_lm, artifact):
    tokens = torch.randint(256, (60,))
    expected = nn.load(small_lm / "checkpoint")(tokens[None])[0].detach().numpy()
    assert relative_error(icosa.load(artifact).run({"token": tokens})["output"], expected) < 0.3


def test_any_split_of_prompt_and_decode_agrees(artifact):
    session = icosa.load(artifact)
    whole = session.generate([5], 120)
    assert session.generate([5, *whole[:70]], 50) == whole[70:]
    session.reset()
    assert [int(session.step(token)["output"].argmax()) for token in [5, *whole[:-1]]] == whole


def test_state_is_saved_and_restored_across_backends(artifact):
    first, second = icosa.load(artifact), icosa.load(artifact, "reference")
    first.step({"token": [9, 8, 7]})
    second.restore_state(state := first.save_state())
    np.testing.assert_equal(second.step(3, raw=True), first.step(3, raw=True))
    with pytest.raises(icosa.IcosaError, match=r"state_0\.exponent does not fit"):
        second.restore_state(state | {"state_0.exponent": np.array([[9999]])})


def test_batch_size_and_threads_change_nothing(artifact, rng, gpu):
    feeds = {
        "token": rng.integers(256, size=7),
        "state_0": rng.normal(size=(7, 64)),
        "state_1": rng.normal(size=(7, 32)),
    }
    whole = icosa.load(artifact).run(feeds, raw=True)
    assert "next_state_1.exponent" in whole
    np.testing.assert_equal(icosa.load(artifact, threads=3).run(feeds, raw=True), whole)
    single = icosa.load(artifact).run({name: x[4:5] for name, x in feeds.items()}, raw=True)
    np.testing.assert_equal(single, {name: x[4:5] for name, x in whole.items()})
    assert_backends_agree(artifact, feeds)


def test_sampling_follows_the_weights(tmp_path):
    weights = np.array([0, 1, 5, 0, 0.25, 5, 0])
    session = icosa.load(bigram(tmp_path, np.tile(weights, (7, 1))))
    counts = np.bincount(session.generate([0], 200_000, seed=1), minlength=7)
    expected = 200_000 * weights / weights.sum()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()
    assert session.generate([0], 3) == [2, 2, 2]
    assert session.generate([0], 30, seed=1) != session.generate([0], 30, seed=2)


def test_the_generator_is_xoshiro128_plus_plus():
    state, draws = list(np.arange(1, 5, dtype=np.uint32)[:, None]), []
    for _ in range(4):
        draw, state = next_random(state)
        draws.append(int(draw[0]))
    assert draws == [641, 1573767, 3222811527, 3517856514]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"token": [256]}, "whole numbers from 0 to 255"),
        ({"token": [1.5]}, "whole numbers"),
        ({"tokens": [1]}, "token is missing"),
        ({"token": [[1, 2]]}, r"has shape \[1, 2\]"),
        ({"token": ["a"]}, "not real numbers"),
        ({"token": [1], "state_0": np.full((1, 64), np.nan), "state_1": np.ones((1, 32))}, "NaN"),
        ({"token": [1, 2], "state_0": np.ones((1, 64)), "state_1": np.ones((1, 32))}, "different numbers of rows"),
    ],
)
def test_bad_inputs_are_refused(artifact, feeds, message):
    with pytest.raises(icosa.IcosaError, match=message):
        icosa.load(artifact).run(feeds)


def test_serving_imports_no_compiler(artifact):
    script = f"import icosa, sys; icosa.load({str(artifact)!r}).generate('a', 3); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "icosa.serving.session" in modules
    assert not {"torch", "onnx", "scipy"} & set(modules)


def test_code_is_cached_and_a_damaged_entry_is_rebuilt(artifact, tmp_path, monkeypatch):
    monkeypatch.setenv("ICOSA_CACHE_DIR", str(tmp_path))
    builds, build = [], targets.build
    monkeypatch.setattr(targets, "build", lambda *arguments: builds.append(1) or build(*arguments))
    texts = [icosa.load(artifact).generate("a", 9) for _ in range(2)]
    assert len(builds) == 1
    entry = max(cache.folder().iterdir(), key=lambda entry: entry.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [icosa.load(artifact).generate("a", 9)] * 2 == texts
    assert len(builds) == 2
