"""A lossless compressor that drives a range coder with a language model's integer probabilities.

    python compress.py pack   model.icosa notes.txt notes.packed
    python compress.py unpack model.icosa notes.packed notes.txt

Unpacking repeats every prediction, so one differing bit would lose the file. An artifact gives the same integers on
every machine, so a file that is packed on one unpacks on any other.
"""

import argparse
import hashlib
import lzma
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from range_coder import Decoder, Encoder

import icosa
from icosa.ir.artifact.files import write_atomically

MAGIC = b"icz1"
HEADER = struct.Struct("4s6s4s4s")  # the magic, and digests of the artifact, the original bytes and the code
SHORTEST_TEXT = 16  # bytes: a shorter piece that the tokenizer cannot spell is not searched for text

# A file is runs of tokens, each ended by one more symbol. Bytes that no tokens spell lie between the runs.
MORE_TEXT, END = 256, 257
BYTE_SUMS = np.cumsum([0, *[1] * 256, 8, 8])


def digest(content: bytes, size: int) -> bytes:
    return hashlib.sha256(content).digest()[:size]


class Model:
    """Gives the running sums of each symbol's frequency. The symbol after the last token ends a run."""

    def __init__(self, artifact: Path, **options: object) -> None:
        self.session, self.identity = icosa.load(artifact, **options), digest(artifact.read_bytes(), 6)
        self.tokenizer, self.longest = self.session.text.tokenizer, self.session.interface.longest
        self.restart()

    def restart(self) -> None:
        self.context: list[int] = []
        self.session.reset()
        self.read(next(iter(self.session.text.conventions.end_tokens), 0))  # the token that lies between documents

    def read(self, token: int) -> None:
        """Predicts what follows the token. A full context is replaced by its last quarter."""
        unread = [token]
        if len(self.context) == self.longest:
            unread = [*self.context[len(self.context) - len(self.context) // 4 :], token]
            self.context = []
            self.session.reset()
        if self.longest:
            self.context += unread
        weights = self.session.probabilities(unread)
        self.stop = len(weights)
        self.sums = np.concatenate([[0], weights + 1, [(weights.sum() >> 14) + 1]]).cumsum()

    def spell(self, tokens: list[int]) -> bytes:
        return self.tokenizer.decode(tokens, skip_special_tokens=False).encode() if self.tokenizer else bytes(tokens)

    def pieces(self, content: bytes) -> Iterator[list[int] | bytes]:
        """Cuts `content` into tokens that spell their part exactly, and bytes that no tokens do."""
        tokens = list(content)
        if self.tokenizer:
            tokens = self.tokenizer.encode(content.decode(errors="ignore"), add_special_tokens=False).ids
        if max(tokens, default=0) < self.stop and self.spell(tokens) == content:
            yield tokens
        elif len(content) < 2 * SHORTEST_TEXT:
            yield content
        else:
            middle = len(content) // 2
            while content[middle] & 0xC0 == 0x80 and middle > len(content) // 2 - 3:  # it is inside a character
                middle -= 1
            yield from self.pieces(content[:middle])
            yield from self.pieces(content[middle:])


def pack(model: Model, content: bytes) -> bytes:
    model.restart()
    encoder = Encoder()
    for piece in model.pieces(content):
        if isinstance(piece, bytes):
            for byte in piece:
                encoder.write(BYTE_SUMS, byte)
            continue
        encoder.write(BYTE_SUMS, MORE_TEXT)
        for token in piece:
            encoder.write(model.sums, token)
            model.read(token)
        encoder.write(model.sums, model.stop)
    encoder.write(BYTE_SUMS, END)
    code = encoder.finish()
    return HEADER.pack(MAGIC, model.identity, digest(content, 4), digest(code, 4)) + code


def unpack(model: Model, packed: bytes) -> bytes:
    if len(packed) < HEADER.size or not packed.startswith(MAGIC):
        raise ValueError("this is not a packed file")
    _, identity, content_digest, code_digest = HEADER.unpack_from(packed)
    code = packed[HEADER.size :]
    if identity != model.identity:
        raise ValueError("this file was packed with another artifact")
    if code_digest != digest(code, 4):
        raise ValueError("this file is damaged")
    model.restart()
    decoder, content = Decoder(code), bytearray()
    while (symbol := decoder.read(BYTE_SUMS)) != END:
        if symbol != MORE_TEXT:
            content.append(symbol)
            continue
        tokens = []
        while (token := decoder.read(model.sums)) != model.stop:
            tokens.append(token)
            model.read(token)
        content += model.spell(tokens)
    if content_digest != digest(content, 4):
        raise ValueError("this file is damaged: it does not unpack to the bytes that were packed")
    return bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=["pack", "unpack"])
    for name in ("artifact", "source", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--backend", default="cpu", help="cpu, cuda or reference")
    parser.add_argument("--target", help="a CPU path other than the fastest")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    given = parser.parse_args()
    try:
        if given.output.exists() and not given.force:
            raise ValueError(f"{given.output} exists: it will not be overwritten without --force")
        source = given.source.read_bytes()
        model = Model(given.artifact, backend=given.backend, target=given.target, threads=given.threads)
        result = pack(model, source) if given.verb == "pack" else unpack(model, source)
        write_atomically(given.output, result)
    except (icosa.IcosaError, OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    if given.verb == "pack" and source:
        ours, xz = (8 * len(x) / len(source) for x in (result, lzma.compress(source, preset=9 | lzma.PRESET_EXTREME)))
        print(f"{len(source):,} -> {len(result):,} bytes: {ours:.3f} bits a byte, where xz -9e takes {xz:.3f}")


if __name__ == "__main__":
    main()
