"""Any tokens that a model gives become text."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import icosa
from icosa import nn
from icosa.serving.text import Text

WORDS = ["b", "▁c", "▁", "é", "</s>", "\ufffd", "▁the", "!"]


def byte_fallback():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level():
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return tokenizer


def decoded(tokenizer, prompt, tokens):
    text = Text(np.frombuffer(tokenizer.to_str().encode(), np.uint8))
    return "".join(text.decode(np.array(prompt), (np.array([token]) for token in tokens)))


def test_generation_passes_an_unfinished_character(tmp_path):
    tokenizer = byte_fallback()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    size, letter = tokenizer.get_vocab_size(), tokenizer.token_to_id("b")
    model = nn.Sequential(nn.Embedding(size, size), nn.ReLU())
    model[0].weight.data = torch.full((size, size), 1e-3)
    model[0].weight.data[[letter, 0x0A, 0xE2], [0x0A, 0xE2, letter]] = 1
    icosa.compile(model, tmp_path / "m.icosa", policy="integer", tokenizer=tmp_path / "tokenizer.json")
    assert icosa.load(tmp_path / "m.icosa").generate("b", 5) == "\n\ufffdb\n\ufffd"


def test_byte_tokens_in_any_order_are_read_as_utf_8(rng):
    tokenizer = byte_fallback()
    spellings = [bytes([byte]) for byte in range(256)] + [word.replace("▁", " ").encode() for word in WORDS]
    likely = [0x0A, 0x20, 0x41, 0x82, 0xAC, 0xC3, 0xE2, 0xF0, 0x9F, 0xFF, *range(256, len(spellings))]
    for tokens in rng.choice(likely, (100, 30)).tolist():
        expected = b"".join(spellings[token] for token in tokens).decode(errors="replace")
        assert decoded(tokenizer, [256], tokens) == expected


def test_byte_level_tokens_in_any_order_give_the_tokenizers_own_text(rng):
    tokenizer = byte_level()
    prompt, likely = tokenizer.encode("a").ids, tokenizer.encode("a €é😀").ids
    for tokens in rng.choice(likely, (100, 30)).tolist():
        assert "a" + decoded(tokenizer, prompt, tokens) == tokenizer.decode(prompt + tokens)


@pytest.mark.parametrize("make", [byte_fallback, byte_level])
def test_characters_of_several_tokens_come_whole(make):
    tokenizer, text = make(), "世界😀€" * 30
    prompt, tokens = tokenizer.encode("😀€").ids, tokenizer.encode(text).ids
    assert decoded(tokenizer, prompt, tokens) == text


def test_a_number_with_no_token_gives_no_text():
    assert decoded(byte_fallback(), [256], [257, 9999, 256]) == " cb"
