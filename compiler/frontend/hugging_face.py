"""Hugging Face folders and `hf:` names. No code from a repository is run."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from icosa.frontend.sentence_modules import MODULES, SentenceModules
from icosa.frontend.source import Source
from icosa.frontend.text_models import longest_text, read_settings, text_source
from icosa.frontend.torch_export import Wrapper, explained, export_graph, export_module, quiet
from icosa.ir.errors import IcosaError
from icosa.ir.graph import CONST
from icosa.ir.ports import MASK, TOKEN_TYPES, TOKENS
from icosa.ir.types import Array

_NAME = "config.json"
_SENTENCE_SETTINGS = "sentence_bert_config.json"
_FIXED_TOKENS = 16  # the length of text for an encoder-decoder or a recurrent model, unless the user gives one
_FILES = ["config.json", "*.safetensors", "*.index.json", MODULES, "*/config.json", _SENTENCE_SETTINGS]


def download(name: str) -> Path:
    """Downloads a model's configuration and safetensors weights, or else its `onnx/model.onnx`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    with explained(f"cannot download {name}"):
        folder = Path(snapshot_download(name, allow_patterns=_FILES))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["model.onnx*", "onnx/model.onnx*"])
        return folder


def _examples(model: Any, length: int) -> dict[str, torch.Tensor]:
    config, name, tokens = model.config, model.main_input_name, torch.ones(1, length, dtype=torch.int64)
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


def _load(folder: Path) -> Any:
    transformers.logging.disable_progress_bar()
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
            attn_implementation="eager",
        )
    if report["missing_keys"]:
        raise IcosaError(f"{folder} lacks the weights {min(report['missing_keys'])}")
    return model


class _Encoder(Wrapper):
    """Gives a pooled text, or else the model's first output, in which the padding's rows are zero."""

    def __init__(self, model: torch.nn.Module, names: list[str], pooling: SentenceModules | None) -> None:
        super().__init__(model, names)
        self.pooling = pooling

    def forward(self, *inputs: torch.Tensor) -> Any:
        given = dict(zip(self.names, inputs, strict=True))
        outputs, mask = self.model(**given, return_dict=True), given[MASK][..., None].float()
        is_span = "end_logits" in outputs  # of an answer to a question
        output = torch.stack([outputs.start_logits, outputs.end_logits], -1) if is_span else outputs[0]
        if self.pooling:
            return self.pooling(output, mask)
        return output * mask if output.ndim == 3 else output


def _trained_length(model: Any) -> int | None:
    """Some tables of positions begin with rows that no token reads."""
    tables = (x for name, x in model.named_modules() if name.endswith("position_embeddings"))
    unused = max((x.padding_idx + 1 for x in tables if getattr(x, "padding_idx", None) is not None), default=0)
    positions = getattr(model.config, "max_position_embeddings", None)
    return positions - unused if positions and positions > 0 else None


def _text_module(model: Any, folder: Path) -> tuple[Wrapper, str]:
    """The module to export, and the name of its output."""
    has_modules = (folder / MODULES).exists()
    if model.can_generate() and not has_modules:
        return Wrapper(model, [TOKENS]), "logits"
    names = [TOKENS, MASK, TOKEN_TYPES] if getattr(model.config, "type_vocab_size", 0) > 1 else [TOKENS, MASK]
    if has_modules:
        with explained(f"cannot read the modules of {folder}"):
            return _Encoder(model.base_model, names, SentenceModules(folder)), "sentence_embedding"
    return _Encoder(model, names, None), "last_hidden_state" if model.base_model is model else "logits"


def _export_text_model(model: Any, folder: Path, max_length: int | None) -> Source:
    with explained(f"cannot read {folder / _SENTENCE_SETTINGS}"):
        usual = int(read_settings(folder / _SENTENCE_SETTINGS, {}).get("max_seq_length") or 0)
    length = longest_text(max_length, _trained_length(model), usual)
    module, output = _text_module(model, folder)
    examples = {name: torch.ones(1, length, dtype=torch.int64) for name in module.names}
    whole = replace(export_graph(module.eval(), examples, output), name=_NAME).read()
    for weights in (node for node in whole.program.nodes if node.op == CONST):
        weights.name = weights.name.removeprefix("model.")  # which the wrapper added

    def run(inputs: dict[str, Array]) -> dict[str, Array]:
        with torch.no_grad(), quiet():
            return {output: module(*(torch.as_tensor(inputs[name]).long() for name in module.names)).numpy()}

    return text_source(_NAME, whole, run, "PyTorch")


def export_folder(folder: Path, max_length: int | None = None) -> Source:
    model = _load(folder)
    is_recurrent = getattr(model, "_is_stateful", False)  # its scan would be written out for every token
    if model.main_input_name == TOKENS and not model.config.is_encoder_decoder and not is_recurrent:
        return _export_text_model(model, folder, max_length)
    examples = _examples(model, max_length or _FIXED_TOKENS)
    return export_module(Wrapper(model, list(examples)), examples, dynamic_batch=False)
