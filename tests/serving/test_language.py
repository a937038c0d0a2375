"""A pretrained decoder's text: its end token, its chat, and its longest length."""

import pickle
import subprocess
import sys

import compress
import numpy as np
import pytest
import transformers
from text_models import END, START, TEMPLATE, bigram, run_command, run_guide, write_tokenizer
from tiny_transformers import saved

import icosa
from icosa.serving import language
from icosa.serving.text import LengthWarning

LONGEST = 70


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """A model that goes from ":" through "abc" to its end token, and then repeats "z"."""
    folder = tmp_path_factory.mktemp("speller")
    chain = write_tokenizer(folder, chat_template=TEMPLATE).encode(":abc</s>zz", add_special_tokens=False).ids
    table = np.full((258, 258), -30.0)
    table[chain[:-1], chain[1:]] = 0
    return bigram(folder, table, precision="full")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    saved(folder, "LlamaForCausalLM", vocab_size=258, num_hidden_layers=1, max_position_embeddings=99, eos_token_id=END)
    write_tokenizer(folder, chat_template=TEMPLATE)
    icosa.compile(folder, folder / "smol.icosa", policy="integer", max_length=LONGEST, precision="pair")
    return folder / "smol.icosa"


@pytest.mark.parametrize("options", [{}, {"seed": 1}], ids=["greedy", "sampled"])
def test_generation_stops_at_the_end_token(speller, options):
    session = icosa.load(speller)
    assert session.generate([":", "b", "c", "z"], 5, **options) == ["abc", "c", "", "zzzzz"]
    assert session.generate(":", 2, **options) == "ab"
    assert session.generate(":", 6, ignore_end=True, **options) == "abc</s>zz"
    assert session.generate(session.text.encode("c", 258).tolist(), **options) == [END]
    assert "".join(session.stream("Hi", chat=True, **options)) == "abc"


def test_the_command_counts_the_tokens_that_it_made(speller, monkeypatch, capsys):
    assert run_command(monkeypatch, "run", speller, "--chat", "--prompt", "Hi", "--top-k", "5") == 0
    out, err = capsys.readouterr()
    assert (out, err.split(" in ")[0]) == ("abc\n", "4 tokens")


def test_serving_text_imports_neither_torch_nor_transformers(speller):
    script = f"import icosa, sys; icosa.load({str(speller)!r}).generate('a', chat=True, seed=1); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "tokenizers" in modules
    assert not {"torch", "transformers", "huggingface_hub", "onnx", "scipy"} & set(modules)


def test_a_chat_continues_the_tokens_that_transformers_gives(decoder):
    session, tokenizer = icosa.load(decoder), transformers.AutoTokenizer.from_pretrained(decoder.parent)
    conversation = [{"role": "user", "content": "Why?"}]
    prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
    stream = session.stream("Why?", 9, chat=True)
    assert stream.progress.prompt.tolist() == prompt
    assert prompt.count(START) == 1
    assert "".join(stream) == tokenizer.decode(session.generate(prompt, 9))
    assert session.generate([conversation, "Why?"], 9, chat=True) == [session.generate(conversation, 9)] * 2


def test_generation_stops_at_the_longest_length_and_says_so(decoder):
    session = icosa.load(decoder)
    with pytest.warns(LengthWarning, match=f"longest length, {LONGEST} tokens") as caught:
        made = session.generate([[5] * 40, [5] * (LONGEST - 1)], 99, ignore_end=True)
    assert ([len(tokens) for tokens in made], caught[0].filename) == ([LONGEST - 40, 1], __file__)
    with pytest.raises(icosa.IcosaError, match=f"the prompt has {LONGEST} tokens"):
        session.generate([5] * LONGEST, 1)
    session.step([5] * LONGEST)
    for overrun in (session.step, session.probabilities, lambda token: session.step([token])):
        with pytest.raises(icosa.IcosaError, match="reset the session"):
            overrun(5)
    with pytest.raises(icosa.IcosaError, match="give fewer"):
        session.run({"input_ids": [5] * (LONGEST + 1)})
    assert not session.saturated
    assert icosa.bench(decoder, seconds=0.1).ok


def test_a_decoder_refuses_padding(decoder):
    with pytest.raises(icosa.IcosaError, match="without padding"):
        icosa.load(decoder).run({"input_ids": [0, 5], "attention_mask": [0, 1]})


def test_the_session_goes_on_from_a_generation(decoder, monkeypatch):
    monkeypatch.setattr("icosa.serving.session._COPIED_STATE_BYTES", 0)
    session, prompt = icosa.load(decoder), list(range(37))
    whole = session.generate(prompt, 8, ignore_end=True)
    assert session.generate(prompt, 6, ignore_end=True) == whole[:6]
    assert session.step(whole[5])["logits"].argmax() == whole[6]
    assert pickle.loads(pickle.dumps(session)).probabilities(whole[6]).argmax() == whole[7]


def test_prompts_in_groups_are_sampled_as_they_are_alone(decoder, monkeypatch):
    session, prompts = icosa.load(decoder), [[1], list(range(40)), [3, 4]]
    expected = [session.generate(prompt, 9, 7 + n, top_p=0.9) for n, prompt in enumerate(prompts)]
    assert session.generate(prompts, 9, 7, top_p=0.9) == expected
    monkeypatch.setattr(language, "_GROUP_BYTES", 1)
    assert session.generate(prompts, 9, 7, top_p=0.9) == expected


def test_a_file_longer_than_the_context_is_packed(decoder):
    content = "a longer text, é\n".encode() * 12
    packed = compress.pack(compress.Model(decoder), content)
    assert compress.unpack(compress.Model(decoder, threads=2), packed) == content


@pytest.mark.filterwarnings("ignore::icosa.serving.text.LengthWarning")
def test_the_guides_snippets_run(decoder, monkeypatch):
    assert run_guide("smol", decoder.parent, monkeypatch) == 4
