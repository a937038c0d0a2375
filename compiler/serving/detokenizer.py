"""Turns a tokenizer's tokens into text as they come, whatever order a model gives them in."""

import codecs
import os
import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTEXT = 8  # the pieces before a token that may affect how it is spelled
_MOST_HELD = 64  # the pieces that may wait for a character to be completed


class Detokenizer:
    """Decodes tokens one at a time, and never retracts text. Bytes that are not UTF-8 become U+FFFD.

    A byte-fallback decoder discards a whole run of byte tokens if one is invalid, so such runs are decoded here.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder
        self._has_byte_tokens = self._text(["<0x41>"]) == "A"
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")
        self._context = [piece for token in prompt for piece in self._pieces(token)][-_CONTEXT:]
        self._held: list[str] = []

    def _text(self, pieces: list[str]) -> str:
        return str(self._decoder.decode(pieces)) if self._decoder and pieces else " ".join(pieces)

    def _end_bytes(self) -> list[str]:
        return list(self._bytes.decode(b"", final=True))

    def _pieces(self, token: int) -> list[str]:
        """The token's text, or the characters that its byte completes. An id outside the vocabulary gives none."""
        piece = self._tokenizer.id_to_token(token)
        if piece is None:
            return []
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return list(self._bytes.decode(bytes.fromhex(byte[1])))
        return [*self._end_bytes(), piece]

    def _release(self, text: str) -> str:
        """Decodes the pending pieces in the context of those before them, and adds them to that context."""
        known = os.path.commonprefix([self._text(self._context), text])  # noqa: RUF071 (these are not paths)
        self._context = (self._context + self._held)[-_CONTEXT:]
        self._held = []
        return text[len(known) :]

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that it completes."""
        self._held += self._pieces(token)
        text = self._text(self._context + self._held)
        if text.endswith("\ufffd") and len(self._held) < _MOST_HELD:
            return ""
        return self._release(text)

    def finish(self) -> str:
        """Flushes the text that was still waiting for the rest of a character."""
        self._held += self._end_bytes()
        return self._release(self._text(self._context + self._held))
