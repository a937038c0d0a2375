"""Tiny random Hugging Face decoders, against PyTorch and against each other's backends."""

import freestanding
import numpy as np
import pytest
import torch
from object_exports import STEPS, assert_references, input_records
from onnx_exports import checked, run, start
from support import broken_rules, relative_error, served
from tiny_transformers import LONGEST, VOCABULARY, on_reference, saved

import icosa
from icosa.backends import targets
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import next_name

FAMILIES = {
    "Qwen3ForCausalLM": {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 16},
    "Gemma2ForCausalLM": {  # one layer has a sliding window, and scores are capped
        "num_key_value_heads": 1,
        "head_dim": 16,
        "sliding_window": 5,
        "attn_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 16,
    },
    "GPT2LMHeadModel": {"num_hidden_layers": 1},
    "GPTNeoXForCausalLM": {"num_hidden_layers": 1, "hidden_size": 36},  # heads of an odd width
    "BloomForCausalLM": {"num_hidden_layers": 1},  # a bias for each head and place
}
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=LONGEST)


def scores_of(model):
    with torch.no_grad():
        return model(torch.as_tensor(TOKENS)[None]).logits[0].numpy()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = saved(folder, "LlamaForCausalLM", num_key_value_heads=2)
    return folder, model, served(folder / "m.icosa", folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_pytorchs_scores(tmp_path, family):
    expected = scores_of(saved(tmp_path, family, **FAMILIES[family]))
    found = on_reference(tmp_path).run({"input_ids": TOKENS[:12]})["logits"]
    assert relative_error(found, expected[:12]) < 0.04


def test_steps_give_pytorchs_scores_up_to_the_longest_length(llama):
    _, model, artifact = llama
    session = icosa.load(artifact)
    found = np.vstack([session.step(token)["logits"] for token in TOKENS])
    assert relative_error(found, scores_of(model)) < 0.04
    assert session.interface.longest == LONGEST
    assert session.interface.states["keys.0"].node.shape[0] == 2  # heads that share keys share a cache
    with pytest.raises(icosa.IcosaError, match="at most 40 tokens"):
        session.step(1)


def test_any_split_of_prompt_and_steps_gives_the_references_integers(llama, monkeypatch):
    _, _, artifact = llama
    reference = icosa.load(artifact, "reference")
    expected = reference.step({"input_ids": TOKENS}, raw=True)["logits"]
    prompts = TOKENS[:1].tolist(), TOKENS[:34].tolist()
    following = [icosa.load(artifact, "reference").generate(prompt, 3) for prompt in prompts]
    for name in ("HELPED_BLOCKS", "SHARED_BLOCKS"):  # so that threads share even these small maps
        monkeypatch.setattr(targets, name, 0)
    sessions = [icosa.load(artifact, threads=2), icosa.load(artifact, target=targets.host_targets()[-1].name)]
    for session in (icosa.load(artifact), *sessions):
        for cuts in ([], [1, 2, 35], [13, 14]):
            session.reset()
            found = [session.step({"input_ids": part}, raw=True)["logits"] for part in np.split(TOKENS, cuts)]
            np.testing.assert_array_equal(np.vstack(found), expected)
            np.testing.assert_equal(session.save_state(), reference.save_state())
        assert [session.generate(prompt, 3) for prompt in prompts] == following


def test_cuda_gives_the_references_integers(llama, gpu):
    expected, found = (icosa.load(llama[2], x).run({"input_ids": TOKENS[:2]}, raw=True) for x in ("reference", "cuda"))
    np.testing.assert_equal(found, expected)


def test_onnx_gives_the_references_integers(llama):
    artifact = Artifact.load(llama[2])
    session = start(checked(artifact))
    state = {x.name: np.zeros([1, *x.shape[1:]], np.int32) for x in session.get_inputs() if x.name != "input_ids"}
    expected = icosa.load(llama[2], "reference").run({"input_ids": TOKENS[:4]}, raw=True)["logits"]
    for token, scores in zip(TOKENS, expected, strict=False):
        outputs = run(session, state | {"input_ids": np.int32([token])})
        state = {name: outputs[next_name(name)] for name in state}
        np.testing.assert_array_equal(outputs["logits"][0], scores)


def test_an_object_gives_the_references_integers(llama, tmp_path):
    freestanding.need("aarch64")
    icosa.export(llama[2], tmp_path / "m.o", to="object", target="aarch64")
    feeds = {"input_ids": TOKENS[:35]}
    records, rows = input_records(llama[2], feeds)
    words = np.frombuffer(freestanding.run(tmp_path, "aarch64", STEPS, rows.tobytes()), np.int32)
    assert_references(llama[2], feeds, records.outputs.unpack(words[:-1].reshape(len(rows), -1)))


def test_the_default_policy_refuses_it(llama):
    assert {"softmax", "dense-contraction"} <= set(broken_rules(icosa.lint(llama[0], max_length=LONGEST)))


def test_a_length_beyond_the_models_positions_is_refused(llama):
    with pytest.raises(icosa.IcosaError, match="--max-length is from 2 to 40"):
        icosa.lint(llama[0], max_length=41)
