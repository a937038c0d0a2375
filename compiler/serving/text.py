"""A language model's text: the bytes of UTF-8, or the tokens of the `tokenizer.json` that it carries."""

import codecs
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from icosa.ir.artifact.container import TOKENIZER
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.types import Array
from icosa.serving.detokenizer import Detokenizer

BYTES = 256


class Text:
    def __init__(self, tokenizer: Array | None = None) -> None:
        self.stored = tokenizer  # the file's bytes

    @cached_property
    def tokenizer(self) -> Any:
        if self.stored is None:
            return None
        try:
            import tokenizers
        except ImportError:
            raise IcosaError("this model's text needs a package that is missing: pip install tokenizers") from None
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.stored.tobytes().decode())
        except Exception as error:  # it raises nothing narrower
            raise IcosaError(f"{TOKENIZER} is not a valid tokenizer: {first_line(error)}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str, vocabulary: int) -> Array:
        content = text.encode(errors="surrogateescape")
        if self.tokenizer:
            tokens = np.array(self.tokenizer.encode(content.decode(errors="replace")).ids, np.int64)
        elif vocabulary <= BYTES:
            tokens = np.frombuffer(content, np.uint8)
        else:
            raise IcosaError(
                f"the model has {vocabulary} tokens and no {TOKENIZER}: compile it with one, or give token numbers"
            )
        if tokens.size and tokens.max() >= vocabulary:
            raise IcosaError(f"the text has the token {tokens.max()}, but the model has only {vocabulary}")
        return tokens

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
