"""A model's text: the bytes of UTF-8, or the tokens of the `tokenizer.json` that it carries, and its conventions."""

import codecs
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from icosa.ir.artifact.container import TOKENIZER
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.types import Array
from icosa.serving.detokenizer import Detokenizer

type Passage = str | tuple[str, str]  # what an encoder reads: one text, or a pair such as a question and an answer

BYTES = 256
CONVENTIONS = "text.json"  # the artifact's tensor that holds them
MISSING_PACKAGE = "this model's text needs a package that is missing: pip install 'icosa[text]'"


class LengthWarning(UserWarning):
    """Generation stopped at the model's longest length, or a text was cut to it."""


def warn_of_length(message: str) -> None:
    warnings.warn(message, LengthWarning, skip_file_prefixes=(str(Path(__file__).parent),))


@dataclass(frozen=True)
class Conventions:
    """What a model's folder says of its text, beside the tokenizer."""

    end_tokens: list[int] = field(default_factory=list)  # generation stops at any of these
    chat_template: str = ""
    special_tokens: dict[str, str] = field(default_factory=dict)  # the template's variables, such as `bos_token`
    labels: list[str] = field(default_factory=list)  # a classifier's names for its classes
    longest: int = 0  # the most tokens of a text that an encoder was meant to read, if that is known
    prefix: str = ""  # an encoder reads this before each text
    lower_case: bool = False


def _repaired(text: str) -> str:
    """Replaces lone surrogates, which a tokenizer refuses. They stand for bytes that were not UTF-8."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Text:
    def __init__(self, tokenizer: Array | None = None, conventions: Conventions | None = None) -> None:
        self.stored = tokenizer  # the file's bytes
        self.conventions = conventions or Conventions()
        self._cutters: dict[int, Any] = {}

    @staticmethod
    def of(extras: Mapping[str, Array]) -> Text:
        """Reads what `extras` gave an artifact to carry."""
        try:
            stored = json.loads(extras[CONVENTIONS].tobytes()) if CONVENTIONS in extras else {}
            conventions, defaults = Conventions(**stored), Conventions()
            if wrong := [name for name, value in stored.items() if type(value) is not type(getattr(defaults, name))]:
                raise TypeError(f"{wrong[0]} has the wrong type")
            return Text(extras.get(TOKENIZER), conventions)
        except (ValueError, TypeError) as error:
            raise IcosaError(f"the artifact's {CONVENTIONS} cannot be read: {first_line(error)}") from None

    def extras(self) -> dict[str, Array]:
        """The tensors that carry this in an artifact."""
        arrays = {} if self.stored is None else {TOKENIZER: self.stored}
        if stated := {name: value for name, value in asdict(self.conventions).items() if value}:
            arrays[CONVENTIONS] = np.frombuffer(json.dumps(stated).encode(), np.uint8)
        return arrays

    def _parsed(self, stored: Array) -> Any:
        try:
            import tokenizers
        except ImportError:
            raise IcosaError(MISSING_PACKAGE) from None
        try:
            tokenizer = tokenizers.Tokenizer.from_str(stored.tobytes().decode())
        except Exception as error:  # it raises nothing narrower
            raise IcosaError(f"{TOKENIZER} is not a valid tokenizer: {first_line(error)}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        return None if self.stored is None else self._parsed(self.stored)

    def encode(self, text: str, vocabulary: int, framed: bool = True) -> Array:
        """The text's tokens. With `framed`, the tokenizer adds its own around them, such as one for the start."""
        if self.tokenizer:
            tokens = np.array(_encoded(self.tokenizer, [text], framed).ids, np.int64)
        elif vocabulary <= BYTES:
            try:
                tokens = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
            except UnicodeEncodeError as error:
                raise IcosaError(f"the text cannot be written as UTF-8: {first_line(error)}") from None
        else:
            raise IcosaError(
                f"the model has {vocabulary} tokens and no {TOKENIZER}: compile it with one, or give token numbers"
            )
        if tokens.size and tokens.max() >= vocabulary:
            raise IcosaError(f"the text has the token {tokens.max()}, but the model has only {vocabulary}")
        return tokens

    def encode_passages(self, passages: Iterable[Passage], longest: int) -> list[Any]:
        """The tokenizer's `Encoding` of each passage. One of more than `longest` tokens loses its end."""
        if self.stored is None:
            raise IcosaError(f"the model has no {TOKENIZER}: compile it with one, or give token numbers")
        if longest not in self._cutters:
            cutter = self._parsed(self.stored)
            if longest <= cutter.num_special_tokens_to_add(False):
                raise IcosaError(f"the model reads {longest} tokens, which leaves no room for text")
            cutter.enable_truncation(longest)
            self._cutters[longest] = cutter
        return [_encoded(self._cutters[longest], self._prepared(passage), True) for passage in passages]

    def _prepared(self, passage: Passage) -> list[str]:
        """The one or two texts of a passage, as sentence-transformers gives them to its tokenizer."""
        parts = [passage] if isinstance(passage, str) else passage
        if not (isinstance(parts, list | tuple) and len(parts) in (1, 2) and all(isinstance(x, str) for x in parts)):
            raise IcosaError(f"an encoder reads texts, or pairs of texts, not {type(passage).__name__}")
        texts = [text.strip() for text in (self.conventions.prefix + parts[0], *parts[1:])]
        return [text.lower() for text in texts] if self.conventions.lower_case else texts

    def decode(self, prompt: Array, chunks: Iterable[Array]) -> Iterator[str]:
        """The text that follows the prompt, in pieces. Bytes that are not UTF-8 become U+FFFD."""
        if not self.tokenizer:
            yield from codecs.iterdecode((chunk.astype(np.uint8).tobytes() for chunk in chunks), "utf-8", "replace")
            return
        detokenizer = Detokenizer(self.tokenizer, prompt.tolist())
        for chunk in chunks:
            yield "".join(map(detokenizer.add, chunk.tolist()))
        if rest := detokenizer.finish():
            yield rest


def _encoded(tokenizer: Any, texts: Sequence[str], framed: bool) -> Any:
    try:
        return tokenizer.encode(*map(_repaired, texts), add_special_tokens=framed)
    except Exception as error:  # it raises nothing narrower
        raise IcosaError(f"the tokenizer cannot read this text: {first_line(error)}") from None
