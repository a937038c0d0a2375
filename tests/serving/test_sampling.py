"""Temperature, top-k and top-p: against float64 and transformers, and the same on every target."""

import numpy as np
import pytest
import torch
from support import sessions
from text_models import bigram
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import icosa
from icosa.backends.runtime.sampling import Scores
from icosa.backends.targets import TARGETS, host_targets
from icosa.serving.machine_code import audit_code
from icosa.serving.sampler import CpuSampler, Sampler, Sampling, build_sampler

SIZE = 203
FORMS = [Scores(SIZE, True, False), Scores(SIZE, True, True), Scores(SIZE, False, True)]


def served(x, shared):
    """Floats as a served program gives them: 30-bit integers and exponents."""
    exponents = np.frexp(np.abs(x).max(keepdims=True) if shared else x)[1] - 30
    return np.ldexp(x, -exponents).astype(np.int32), exponents.astype(np.int32)


def random_sampling(rng):
    temperature = rng.choice([1, 0.01, 0.7, 1.3, 100])
    return Sampling(
        0, float(temperature), int(rng.choice([0, 0, 2, 40, SIZE - 1])), rng.choice([1, 1, 0.01, 0.5, 0.95])
    )


def expected_probabilities(logits, sampling):
    logits = TemperatureLogitsWarper(sampling.temperature)(None, torch.tensor(logits)[None])
    logits = TopKLogitsWarper(sampling.top_k or SIZE)(None, logits)
    return TopPLogitsWarper(sampling.top_p)(None, logits).softmax(1)[0].numpy()


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_weights_are_the_probabilities_that_transformers_samples_from(form, rng):
    sampler, wrong = Sampler(form), 0
    for _ in range(100):
        logits, sampling = rng.normal(size=SIZE) * rng.choice([0.01, 1, 1.5]), random_sampling(rng)
        scores = logits + rng.choice([0, -100]) if form.are_logits else np.exp(logits)
        sampler.choose(*served(scores, form.share_exponent), sampling.settings(form), np.ones(4, np.int32))
        error = np.abs(sampler.weights / sampler.weights.sum() - expected_probabilities(logits, sampling)).sum()
        wrong += error > 1e-3 / min(sampling.temperature, 1)
    assert wrong <= 1  # top-p's cut can fall within the rounding of a sum


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_cpu_target_chooses_as_the_reference_does(form, rng):
    reference, *samplers = Sampler(form), *(CpuSampler(form, target) for target in host_targets())
    hostile = [0, 0, 1, 1, 1e-30, 3e38, 2.5, 1e-3]
    for trial in range(200):
        scores = rng.choice(hostile[: rng.integers(1, 9)], SIZE) if trial % 2 else rng.normal(size=SIZE) * 5
        scores = scores * rng.choice([-1, 1], SIZE) if form.are_logits else np.abs(scores)
        given, random = served(scores, form.share_exponent), rng.integers(1 << 31, size=4, dtype=np.int32)
        settings = random_sampling(rng).settings(form)
        expected = reference.choose(*given, settings, following := random.copy())
        for sampler in samplers:
            words = random.copy()
            assert sampler.choose(*given, settings, words) == expected
            np.testing.assert_equal((sampler.weights, words), (reference.weights, following))


@pytest.mark.parametrize("target", ["x86-64-v4", "aarch64"])
def test_the_sampler_has_no_multiply_or_float_on_other_hosts(target):
    for form in (FORMS[0], FORMS[2]):
        assert audit_code(build_sampler(form, TARGETS[target]).code, TARGETS[target])[1].ok


LOGITS = np.array([-1.0, 2, -3e38, 0.5, 2, -40, 1])


@pytest.fixture(scope="module")
def unigram(tmp_path_factory):
    return bigram(tmp_path_factory.mktemp("unigram"), np.tile(LOGITS, (7, 1)))


def test_tokens_follow_the_softmax_of_logits(unigram):
    counts = np.bincount(icosa.load(unigram).generate([0], 5000, seed=1, temperature=2), minlength=7)
    expected = 5000 * torch.tensor(LOGITS / 2).softmax(0).numpy()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_cuts_keep_the_lowest_of_equal_tokens(unigram):
    session = icosa.load(unigram)
    for options in ({}, {"top_k": 1}, {"top_p": 1e-9}, {"temperature": 0, "seed": 4}, {"temperature": 1e-9}):
        assert session.generate([0], 20, **options) == [1] * 20
    assert set(session.generate([0], 200, top_k=3)) == {1, 4, 6}
    assert session.probabilities(0, temperature=0).nonzero()[0].tolist() == [1]
    assert session.generate([0], 20, top_p=0.9) == session.generate([0], 20, 0, top_p=0.9)


def test_a_seed_gives_the_same_tokens_on_every_backend(unigram, gpu):
    options = {"temperature": 0.9, "top_k": 4, "top_p": 0.95}
    expected = [icosa.load(unigram).generate([0], 12, 5 + n, **options) for n in range(2)]
    assert expected[0] != expected[1]
    for session in sessions(unigram):
        assert session.generate([[0], [3, 2]], 12, seed=5, **options) == expected


def test_a_lawful_policy_lets_no_softmax_near_scores(tmp_path):
    session = icosa.load(bigram(tmp_path, np.tile(LOGITS, (7, 1)), "lawful", waive="no-sheet:a test"))
    assert session.generate([1], 2) == [1, 1]
    for refused in (lambda: session.generate([1], 2, seed=0), lambda: session.probabilities(1)):
        with pytest.raises(icosa.IcosaError, match="no softmax"):
            refused()


def test_a_models_own_weights_are_sampled_alike_by_the_engine_and_the_sampler(small_lm):
    session = icosa.load(small_lm / "model.icosa")
    assert session.generate([1, 2], 99, seed=3) == session.generate([1, 2], 99, seed=3, top_p=1 - 2.0**-29)
    session.reset()
    weights = session.run({"token": [7, 8, 9]}, raw=True)["output"]
    np.testing.assert_array_equal([session.probabilities([7, 8]), session.probabilities(9)], weights[1:])


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_k": 1.5}, {"top_p": 0}, {"top_p": 1.1}],
    ids=str,
)
def test_bad_options_are_refused(unigram, options):
    with pytest.raises(icosa.IcosaError, match=next(iter(options)).replace("_", "-")):
        icosa.load(unigram).generate([0], 1, **options)
