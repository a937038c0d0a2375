"""KL and top-1 agreement of language models, against PyTorch, in bounded memory."""

import tracemalloc

import numpy as np
import pytest
import torch
from text_models import bigram
from torch.nn import functional

import icosa
from icosa.measure import gap
from icosa.measure.kinds import Kind
from icosa.measure.rows import Rows
from icosa.reports.gap_text import gap_lines

STEPS, STREAMS, SIZE = 40, 20, 300
KINDS = {"y": Kind.QUANTITY}


@pytest.fixture(scope="module")
def interface(tmp_path_factory):
    return icosa.load(bigram(tmp_path_factory.mktemp("logits"), -np.eye(SIZE)), "reference").interface


@pytest.fixture
def run(rng):
    """Rows whose tokens are their stream's number, and two models' logits for them."""
    before = rng.normal(size=(STEPS, STREAMS, 1, SIZE)).astype(np.float32) * 3 - 50
    before[..., 7] = -np.inf
    after = before + rng.normal(size=before.shape).astype(np.float32) * 0.2
    tokens = np.broadcast_to(np.arange(STREAMS)[:, None], (STEPS, STREAMS, 1))
    return Rows({"token": tokens}, STEPS, STREAMS, np.argsort(before)[..., -3].ravel()), before, after


def test_figures_are_pytorchs(interface, run):
    rows, before, after = run
    found = gap.compare(interface, rows, {"y": before}, {"y": after}, KINDS, softmax=True)
    old, new = (torch.tensor(x[:, :, 0]).double().clamp(min=-1e30).log_softmax(-1) for x in (before, after))
    kl = functional.kl_div(new, old, reduction="none", log_target=True).sum(-1)
    same = (old.argmax(-1) == new.argmax(-1)).double()
    loss = functional.nll_loss(new.reshape(-1, SIZE), torch.tensor(rows.labels)) / np.log(2)
    expected = {"mean": kl.mean(), "standard_error": kl.mean(0).std() / STREAMS**0.5, "largest": kl.max()}
    expected |= {"median": kl.quantile(0.5), "p99": kl.quantile(0.99)}
    assert found["kl"] == pytest.approx({name: float(x) for name, x in expected.items()}, rel=1e-3)
    assert found["top1_agreement"] == pytest.approx(float(same.mean()))
    assert found["top1_agreement_error"] == pytest.approx(float(same.mean(0).std() / STREAMS**0.5), rel=1e-3)
    assert found["loss"]["after"] == pytest.approx(float(loss), rel=1e-5)
    assert f"KL {kl.mean():.5f} +- " in "\n".join(gap_lines(found))


def test_scores_meet_no_softmax_unless_it_is_allowed(interface, run, monkeypatch):
    rows, before, after = run
    monkeypatch.delattr(np, "exp")
    found = gap.compare(interface, rows, {"y": before}, {"y": after}, KINDS)
    assert {"kl", "loss"}.isdisjoint(found)
    assert found["top1_agreement"] < 1


def test_parts_give_the_same_figures_and_are_not_kept(interface, run, monkeypatch):
    rows, before, after = run
    whole = gap.compare(interface, rows, {"y": before}, {"y": after}, KINDS, softmax=True)
    monkeypatch.setattr(gap, "_PART_SCORES", 3 * STEPS * SIZE)
    monkeypatch.setattr(gap, "_SAMPLE_SCORES", STEPS * SIZE)
    comparison = gap.Comparison(interface, KINDS, softmax=True)
    tracemalloc.start()
    for part in gap.parts(interface, rows):
        streams = part.inputs["token"][0, :, 0]
        comparison.add(part, {"y": before[:, streams]}, {"y": after[:, streams]})
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    found = comparison.figures()
    assert kept < before.nbytes / 4
    assert found.pop("outputs")["y"] == pytest.approx(whole.pop("outputs")["y"], rel=0.1)
    assert found == whole
