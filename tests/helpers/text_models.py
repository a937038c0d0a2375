"""Tiny language models and tokenizers."""

import json
import re
import shlex
import sys

import numpy as np
import pytest
from support import ROOT, Graph
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import icosa
from icosa import cli

START, END = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def bigram_model(folder, table):
    """Saves a model whose output for each token is that row of `table`."""
    g = Graph()
    return g.save(folder / "model.onnx", g.Gather(table, g.input("token", dtype=np.int64)))


def bigram(folder, table, policy="integer", **options):
    """Compiles that model, with whatever else the folder holds, and gives the artifact's path."""
    bigram_model(folder, table)
    icosa.compile(folder, folder / "m.icosa", policy=policy, **options)
    return folder / "m.icosa"


def write_tokenizer(folder, single="<s> $A", **settings):
    """Saves a tokenizer of 256 bytes, `START` and `END`, with its settings, as a Hugging Face folder holds them."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    specials = [("<s>", START), ("</s>", END)]
    tokenizer.post_processor = processors.TemplateProcessing(single, "<s> $A </s> $B:1 </s>:1", specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return tokenizer


def run_command(monkeypatch, *words):
    """Runs `icosa` with these arguments, and gives its exit code."""
    monkeypatch.setattr(sys, "argv", ["icosa", *map(str, words)])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    return stopped.value.code


def run_guide(name, folder, monkeypatch):
    """Runs the snippets and `run` commands of the guide that use `name`, on a tiny model. Gives their number."""
    monkeypatch.chdir(folder)
    guide, names = (ROOT / "docs" / "pretrained.md").read_text(), {"icosa": icosa}
    snippets = [x for x in re.findall(r"(?s)```py\n(.*?)```", guide) if name in x]
    commands = re.findall(rf"(?m)^icosa (run {name}.*)", guide)
    for snippet in snippets:
        exec(snippet, names)
    for command in commands:
        assert run_command(monkeypatch, *shlex.split(command)) == 0
    return len(snippets) + len(commands)
