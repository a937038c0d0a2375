"""Texts of unequal lengths through an encoder and a classifier, against PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from text_models import run_command, run_guide, write_tokenizer
from tiny_transformers import LONGEST, saved

import icosa
from icosa.measure import gap
from icosa.serving import encoder
from icosa.serving.text import LengthWarning

TEXTS = ["a text", "", "  A rather longer one, é ", "x"]
MEANT_LENGTH = 30  # the folder's max_seq_length
LABELS = {0: "no", 1: "maybe", 2: "yes"}


def prepared(folder, name, **settings):
    write_tokenizer(
        folder, "<s> $A </s>", pad_token="</s>", model_input_names=["input_ids", "token_type_ids", "attention_mask"]
    )
    model = saved(folder, name, vocab_size=258, num_hidden_layers=1, **settings)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its artifact, and a function that embeds as sentence-transformers does."""
    folder = tmp_path_factory.mktemp("embedder")
    model, tokenizer = prepared(folder, "BertModel")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": MEANT_LENGTH, "do_lower_case": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "text.txt").write_text("".join(f"line {n**5} of {'it ' * (n % 4)}\n\n" for n in range(20)))
    icosa.compile(folder, folder / "mini.icosa", policy="integer", data=folder / "text.txt", precision="full")

    def embed(text):
        inputs = tokenizer(text.strip().lower(), truncation=True, max_length=MEANT_LENGTH, return_tensors="pt")
        return torch.nn.functional.normalize(model(**inputs).last_hidden_state.mean(1))[0].detach().numpy()

    return folder / "mini.icosa", embed


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """A classifier of each token: its artifact, float model and tokenizer."""
    folder = tmp_path_factory.mktemp("tagger")
    model, tokenizer = prepared(folder, "BertForTokenClassification", id2label=LABELS)
    (folder / "text.txt").write_text("some\ntext\n" * 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gap, "_PART_SCORES", 7 * LONGEST * len(LABELS))
        icosa.compile(folder, folder / "m.icosa", policy="integer", data=folder / "text.txt", precision="full")
    return folder / "m.icosa", model, tokenizer


def test_embeddings_follow_the_float_model_whatever_their_neighbours(embedder, monkeypatch):
    session, embed = icosa.load(embedder[0]), embedder[1]
    rows = session.embed(TEXTS)
    np.testing.assert_allclose(rows, [embed(text) for text in TEXTS], atol=0.02)
    np.testing.assert_array_equal([session.embed(text) for text in TEXTS], rows)
    monkeypatch.setattr(encoder, "_GROUP_WORDS", 1)
    np.testing.assert_array_equal(session.embed(reversed(TEXTS)), rows[::-1])
    assert session.embed([]).shape == (0, 48)


def test_the_gap_of_an_embedding_is_its_cosine(embedder):
    session, lines = icosa.load(embedder[0]), (embedder[0].parent / "text.txt").read_text().split("\n")[:-1:2]
    cosines = (session.embed(lines) * [embedder[1](line) for line in lines]).sum(1)
    measured = session.manifest["export_gap"]
    assert (measured["rows"], measured["cosine"]["least"]) == (20, pytest.approx(cosines.min(), abs=1e-3))


def test_a_long_text_loses_its_end_with_a_warning(embedder):
    session, text = icosa.load(embedder[0]), "abcdefghij" * 9
    with pytest.warns(LengthWarning, match="1 of 2 texts"):
        cut, exact = session.embed([text, text[: MEANT_LENGTH - 2]])
    np.testing.assert_array_equal(cut, exact)
    np.testing.assert_allclose(cut, embedder[1](text), atol=0.02)


def test_each_tokens_outputs_follow_the_float_model(tagger):
    artifact, model, tokenizer = tagger
    session, pairs = icosa.load(artifact), [("a question", "its answer"), ("b", "c")]
    inputs = tokenizer(pairs, padding=True, return_tensors="pt")
    expected = (model(**inputs).logits * inputs["attention_mask"][..., None]).detach().numpy()
    found = session.run(pairs)["logits"]
    np.testing.assert_allclose(found, expected, atol=0.03 * np.abs(expected).max())
    np.testing.assert_array_equal(session.run(inputs)["logits"], found)
    assert session.manifest["export_gap"]["rows"] == 20 * len("^some$")


def test_the_command_prints_a_line_of_json_for_each_text(tagger, tmp_path, monkeypatch, capsys):
    (texts := tmp_path / "texts.txt").write_text("ab\n\ncde\x1b\n")
    assert run_command(monkeypatch, "run", tagger[0], "--input", texts) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["text"] for line in lines] == ["ab", "", "cde\x1b"]
    (expected,) = icosa.load(tagger[0]).run("ab")["logits"]
    np.testing.assert_array_equal(np.float32(lines[0]["logits"]), expected)
    assert lines[0]["label"] == [LABELS[number] for number in expected.argmax(1)]
    assert run_command(monkeypatch, "run", tagger[0], "--prompt", "a", "--top-k", "3") == 2
    assert "--top-k is for generating text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("run", {"input_ids": [[1] * (LONGEST + 1)]}, f"reads at most {LONGEST}"),
        ("run", {"input_ids": [[1, 2], []]}, "at least one token"),
        ("run", {"input_ids": [[1.5]]}, "whole numbers"),
        ("run", {"input_ids": [[1, 2]], "attention_mask": [[1]]}, "does not have the shape"),
        ("run", {"tokens": [[1]]}, "input_ids is missing"),
        ("run", ["a", None], "not NoneType"),
        ("run", 5, "not int"),
        ("embed", ["a"], "no embedding"),
        ("generate", "a", "it is an encoder"),
    ],
)
def test_bad_input_is_refused(tagger, method, given, message):
    with pytest.raises(icosa.IcosaError, match=message):
        getattr(icosa.load(tagger[0]), method)(given)


def test_the_guides_snippets_run(embedder, monkeypatch):
    assert run_guide("mini", embedder[0].parent, monkeypatch) == 3
    assert np.load(Path("rows.npz"))["sentence_embedding"].shape == (40, 48)
