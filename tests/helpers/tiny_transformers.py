"""Tiny random Hugging Face models, saved as folders."""

import torch
import transformers

from icosa.frontend.source import open_source
from icosa.ir.artifact.container import Artifact
from icosa.pipeline import Pipeline
from icosa.serving.session import Session

VOCABULARY, LONGEST = 61, 40
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LONGEST,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def saved(folder, name, **settings):
    """Saves the model of that class, and gives it. Its weights are large enough that attention is far from even."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES | settings, attn_implementation="eager")).eval()
    with torch.no_grad():
        for weights in model.parameters():
            weights.add_(torch.randn_like(weights) * (0.2 if weights.ndim > 1 else 0.1))
    model.save_pretrained(folder)
    return model


def on_reference(folder):
    """The folder's served program, without the time of compile's checks and of machine code."""
    pipeline = Pipeline(open_source(folder))
    return Session(Artifact(pipeline.lowered(pipeline.snaps()).program, {}), "reference")
