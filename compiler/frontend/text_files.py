"""Gathers what a Hugging Face folder says of a model's text, for the artifact to carry. No code from it is run."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from icosa.frontend.source import HUB
from icosa.ir.artifact import files
from icosa.ir.artifact.container import TOKENIZER
from icosa.ir.errors import IcosaError, first_line
from icosa.serving.text import Conventions, Text

_TEMPLATE = "chat_template.jinja"
_FILES = (TOKENIZER, _TEMPLATE, "config*.json", "*_config.json", "special_tokens_map.json")
_VOCABULARIES = ("vocab.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model")
_NO_LIMIT = 1 << 24  # transformers writes a far larger length where there is none


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ImportError:
        raise IcosaError(f"{HUB}{name} needs a package that is missing: pip install 'icosa[hf]'") from None
    try:
        with disable_progress_bars():
            folder = Path(snapshot_download(name, allow_patterns=list(_FILES)))
            if not (folder / TOKENIZER).is_file():
                snapshot_download(name, allow_patterns=[*_VOCABULARIES, "merges.txt", "added_tokens.json"])
    except Exception as error:  # the hub's errors share no base class
        raise IcosaError(f"cannot download {name}: {first_line(error)}") from None
    return folder


def _folder(model: Any) -> Path | None:
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    if not path.exists() and path.as_posix().startswith(HUB):
        return _download(path.as_posix().removeprefix(HUB))
    return path if path.is_dir() else None


class _Settings:
    """One JSON file of a folder. If it is missing, it sets nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.values = json.loads(files.read_text(path)) if path.is_file() else {}
        except (ValueError, RecursionError) as error:
            raise IcosaError(f"{path} is not JSON: {first_line(error)}") from None
        if not isinstance(self.values, dict):
            raise IcosaError(f"{path} does not hold settings by name")

    def get(self, key: str, *kinds: type) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kinds):
            raise self.fault(key)
        return value

    def fault(self, key: str) -> IcosaError:
        return IcosaError(f"{self.path} has a value for {key} that cannot be used: {str(self.values[key])[:80]}")


def _converted_tokenizer(folder: Path) -> str | None:
    """Has transformers make a `tokenizer.json` from the older files, where the folder has only those."""
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        return None
    try:
        import transformers

        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return str(tokenizer.backend_tokenizer.to_str())
    except Exception:  # the model can still be served on token numbers, and text is then refused by name
        return None


def _chat_template(folder: Path, config: _Settings) -> str:
    if (folder / _TEMPLATE).is_file():
        return files.read_text(folder / _TEMPLATE)
    template = config.get("chat_template", str, list) or ""
    if isinstance(template, list):  # several templates, each with a name
        defaults = (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(defaults, "")
    if not isinstance(template, str):
        raise config.fault("chat_template")
    return template


def _special_tokens(folder: Path, config: _Settings) -> dict[str, str]:
    """The tokens that have names, such as `eos_token`. Each is stored as its text, or as a record that holds it."""
    named = _Settings(folder / "special_tokens_map.json").values | {k: x for k, x in config.values.items() if x}
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
    return {name: text for name, text in sorted(texts.items()) if name.endswith("_token") and isinstance(text, str)}


def _end_tokens(folder: Path, model_config: _Settings) -> set[int]:
    for settings in (_Settings(folder / "generation_config.json"), model_config):
        if (stated := settings.get("eos_token_id", int, list)) is not None:
            tokens = stated if isinstance(stated, list) else [stated]
            if not all(isinstance(token, int) for token in tokens):
                raise settings.fault("eos_token_id")
            return set(tokens)
    return set()


def _labels(model_config: _Settings) -> list[str]:
    names = model_config.get("id2label", dict) or {}
    is_classifier = any("Classification" in str(name) for name in model_config.get("architectures", list) or ())
    return [str(names.get(str(number), number)) for number in range(len(names))] if is_classifier else []


def _conventions(folder: Path, tokenizer: Any) -> Conventions:
    model_config, config = _Settings(folder / "config.json"), _Settings(folder / "tokenizer_config.json")
    sentences = _Settings(folder / "sentence_bert_config.json")
    prompts = _Settings(folder / "config_sentence_transformers.json")
    special_tokens, end_tokens = _special_tokens(folder, config), _end_tokens(folder, model_config)
    if tokenizer and "eos_token" in special_tokens:
        end_tokens |= {tokenizer.token_to_id(special_tokens["eos_token"])} - {None}
    longest = sentences.get("max_seq_length", int) or config.get("model_max_length", int, float) or 0
    return Conventions(
        end_tokens=sorted(end_tokens),
        chat_template=_chat_template(folder, config),
        special_tokens=special_tokens,
        labels=_labels(model_config),
        longest=int(longest) if 0 < longest < _NO_LIMIT else 0,
        prefix=str((prompts.get("prompts", dict) or {}).get(prompts.get("default_prompt_name", str)) or ""),
        lower_case=bool(sentences.get("do_lower_case", bool)),
    )


def gather_text(model: Any, tokenizer: files.PathLike | None = None) -> Text:
    """The text of a model's folder or `hf:` name. With no tokenizer there or given, text is read as bytes.

    A `tokenizer` file replaces the folder's. It brings the settings that lie beside it to a model that has no folder.
    """
    folder = _folder(model)
    content = None
    if tokenizer:
        content, folder = files.read_text(tokenizer), folder or Path(tokenizer).parent
    elif folder and (folder / TOKENIZER).is_file():
        content = files.read_text(folder / TOKENIZER)
    elif folder:
        content = _converted_tokenizer(folder)
    text = Text(None if content is None else np.frombuffer(content.encode(), np.uint8))
    if folder:
        text.conventions = _conventions(folder, text.tokenizer)
    return text
