"""Tiny random Hugging Face encoders, against PyTorch at each text's true length."""

import json

import numpy as np
import pytest
import torch
from onnx_exports import checked, run, start
from safetensors.torch import save_file
from support import relative_error, served
from tiny_transformers import LONGEST, VOCABULARY, on_reference, saved

import icosa
from icosa.backends import targets
from icosa.frontend.sentence_modules import SentenceModules
from icosa.ir.artifact.container import Artifact

LENGTHS = np.array([1, 5, 33, LONGEST - 2])
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (len(LENGTHS), LONGEST - 2))
MASK = np.arange(LONGEST - 2) < LENGTHS[:, None]
FEEDS = {"input_ids": TOKENS, "attention_mask": MASK}


def alone(model):
    """The first output for each text."""
    with torch.no_grad():
        return [model(torch.as_tensor(row[None, :n]))[0][0].numpy() for row, n in zip(TOKENS, LENGTHS, strict=True)]


def write_modules(folder, **modules):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, settings in modules.items():
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    """BERT, with four ways of pooling joined, a dense layer and a norm."""
    folder = tmp_path_factory.mktemp("sentences")
    model, weights = saved(folder, "BertModel", type_vocab_size=1), torch.randn(32, 4 * 48) / 14
    pooling = {f"pooling_mode_{mode}": True for mode in ("cls_token", "max_tokens", "mean_tokens", "lasttoken")}
    dense = {"in_features": 4 * 48, "out_features": 32, "bias": False, "activation_function": "torch.nn.Tanh"}
    write_modules(folder, Pooling=pooling, Dense=dense, Normalize={})
    save_file({"linear.weight": weights}, folder / "Dense" / "model.safetensors")
    rows = np.tanh([weights.numpy() @ np.hstack([x[0], x.max(0), x.mean(0), x[-1]]) for x in alone(model)])
    return served(folder / "m.icosa", folder), rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_texts_are_pooled_as_the_folder_says(sentences):
    artifact, expected = sentences
    found = icosa.load(artifact).run(FEEDS)["sentence_embedding"]
    assert ((found * expected).sum(1) > 0.999).all()
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, 1e-3)


def test_a_texts_integers_depend_on_nothing_else(sentences, monkeypatch):
    artifact, _ = sentences
    expected = icosa.load(artifact, "reference").run(FEEDS, raw=True)
    for name in ("HELPED_BLOCKS", "SHARED_BLOCKS"):  # so that threads share even these small maps
        monkeypatch.setattr(targets, name, 0)
    for session in (icosa.load(artifact), icosa.load(artifact, threads=2)):
        np.testing.assert_equal(session.run(FEEDS | {"input_ids": TOKENS * MASK}, raw=True), expected)
        for row in reversed(range(len(LENGTHS))):
            found = session.run({"input_ids": TOKENS[row : row + 1, : LENGTHS[row]]}, raw=True)
            np.testing.assert_equal(found, {name: x[row : row + 1] for name, x in expected.items()})


def test_cuda_gives_the_references_integers(sentences, gpu):
    feeds = {"input_ids": TOKENS[:1, :2]}
    np.testing.assert_equal(*(icosa.load(sentences[0], x).run(feeds, raw=True) for x in ("cuda", "reference")))


def test_onnx_gives_the_references_integers(sentences):
    feeds = {name: np.pad(x[:2], ((0, 0), (0, 2))).astype(np.int32) for name, x in FEEDS.items()}
    found = run(start(checked(Artifact.load(sentences[0]))), feeds)
    np.testing.assert_equal(found, icosa.load(sentences[0]).run(feeds, raw=True))


def test_a_classifier_whose_positions_follow_its_tokens(tmp_path):
    model = saved(tmp_path, "RobertaForSequenceClassification", num_hidden_layers=1, pad_token_id=1, num_labels=9)
    session = on_reference(tmp_path)
    assert session.interface.longest == LONGEST - 2
    assert relative_error(session.run(FEEDS)["logits"], np.array(alone(model))) < 0.03


def test_each_token_has_its_row_and_a_hole_in_the_mask_hides_one(tmp_path):
    model = saved(tmp_path, "MPNetModel", num_hidden_layers=1, pad_token_id=1)  # it has a bias for each distance
    session = on_reference(tmp_path)
    mask = MASK & (np.arange(LONGEST - 2) != 2)
    with torch.no_grad():
        expected = model(torch.as_tensor(TOKENS), torch.as_tensor(mask))[0].numpy() * mask[..., None]
    found = session.run(FEEDS | {"attention_mask": mask})["last_hidden_state"]
    assert relative_error(found, expected) < 0.03
    assert not found[~mask].any()
    changed = session.run({"input_ids": np.where(mask, TOKENS, 7), "attention_mask": mask})["last_hidden_state"]
    np.testing.assert_array_equal(changed, found)


def test_the_other_ways_of_pooling(tmp_path):
    write_modules(tmp_path, Pooling={"pooling_mode": ["weightedmean", "mean_sqrt_len_tokens"]})
    tokens, mask = torch.tensor([[[4.0], [10.0], [99.0]]]), torch.tensor([[[1.0], [1.0], [0.0]]])
    np.testing.assert_allclose(SentenceModules(tmp_path)(tokens, mask), [[24 / 3, 14 / 2**0.5]], 1e-6)


def test_a_module_that_is_not_known_is_refused(tmp_path):
    write_modules(tmp_path, Pooling={"pooling_mode": "mean"}, LSTM={})
    with pytest.raises(icosa.IcosaError, match="lists a LSTM module"):
        SentenceModules(tmp_path)
