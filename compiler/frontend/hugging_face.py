"""Hugging Face folders and `hf:` names. No code from a repository is run."""

from pathlib import Path
from typing import Any

import torch
import transformers

from icosa.frontend.source import Source
from icosa.frontend.torch_export import Wrapper, explained, export_module, quiet
from icosa.ir.errors import IcosaError

TOKENS = 16  # the length at which a text model is traced


def download(name: str) -> Path:
    """Downloads a model's configuration and safetensors weights, or else its `onnx/model.onnx`."""
    from huggingface_hub import snapshot_download

    with explained(f"cannot download {name}"):
        folder = Path(snapshot_download(name, allow_patterns=["config.json", "*.safetensors", "*.index.json"]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["model.onnx*", "onnx/model.onnx*"])
        return folder


def _examples(model: Any) -> dict[str, torch.Tensor]:
    config, name, tokens = model.config, model.main_input_name, torch.ones(1, TOKENS, dtype=torch.int64)
    if name == "input_ids":
        example = tokens
    elif name == "pixel_values":
        size = getattr(config, "image_size", 224)
        example = torch.zeros(1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        example = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "input_values":
        example = torch.zeros(1, 16_000)
    else:
        raise IcosaError(f"there is no example for the input {name}: pass the model and example inputs from Python")
    return {name: example} | ({"decoder_input_ids": tokens.clone()} if config.is_encoder_decoder else {})


def export_folder(folder: Path) -> Source:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with explained(f"cannot load {folder} with transformers"), quiet():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.use_cache = False
        named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        kind: Any = (
            named
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
            else transformers.AutoModel
        )
        model, report = kind.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise IcosaError(f"{folder} lacks the weights {min(report['missing_keys'])}")
    examples = _examples(model)
    return export_module(Wrapper(model, list(examples)), examples, dynamic_batch=False)
