"""The artifact: one safetensors file with packed weights, the served IR, a manifest and a checksum of all of it."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from icosa.ir.artifact import files
from icosa.ir.encodings import ENCODINGS
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Node, Program, with_states_by_name
from icosa.ir.text import external_constants, parse_program, print_program
from icosa.ir.types import Array, Bounds, Type
from icosa.ir.verify import verify_served

FORMAT = 2
TOKENIZER = "tokenizer.json"  # the extra tensor that holds that file
STAMP_BYTES = 256  # the checksum lies within the first this many bytes
_UNSIGNED = "0" * 64
_CHECKSUM = re.compile(rb'"icosa":"\{\\"checksum\\": \\"([0-9a-f]{64})')


def narrowest(bounds: Bounds) -> type[np.signedinteger[Any]]:
    """The smallest signed type that holds a range."""
    fits = (kind for kind in (np.int8, np.int16) if np.iinfo(kind).min <= bounds[0] and bounds[1] <= np.iinfo(kind).max)
    return next(fits, np.int32)


def pack(node: Node) -> Array:
    """A constant as an artifact stores it."""
    if node.dtype in ENCODINGS:
        return ENCODINGS[node.dtype].pack(node.array)
    return np.ascontiguousarray(node.array, narrowest(node.bounds))


def _unpack(stored: Array, type_: Type) -> Array:
    return ENCODINGS[type_.dtype].unpack(stored, type_.size) if type_.dtype in ENCODINGS else stored


def is_artifact(path: files.PathLike) -> bool:
    """Whether a file starts as an artifact does."""
    try:
        with Path(path).open("rb") as file:
            return bool(_CHECKSUM.search(file.read(STAMP_BYTES)))
    except OSError:
        return False


def _checksum(content: bytes | memoryview, span: tuple[int, int]) -> bytes:
    digest = hashlib.sha256(bytes(content[: span[0]]) + _UNSIGNED.encode())
    digest.update(memoryview(content)[span[1] :])
    return digest.hexdigest().encode()


@dataclass(frozen=True)
class Artifact:
    program: Program
    manifest: dict[str, Any]
    extras: dict[str, Array] = field(default_factory=dict)  # tensors that the manifest names, and serving does not need
    content: bytes | memoryview | None = None  # the bytes that it was read from
    stored_format: int = FORMAT  # the format of those bytes

    @cached_property
    def text(self) -> str:
        return print_program(self.program)

    @cached_property
    def tensors(self) -> dict[str, Array]:
        return {f"@{name}": pack(node) for name, node in external_constants(self.program).items()}

    @cached_property
    def program_hash(self) -> str:
        """Identifies what is computed, whatever the manifest says."""
        digest = hashlib.sha256(self.text.encode())
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.data)
        return digest.hexdigest()

    def to_bytes(self) -> bytes:
        header = {"checksum": _UNSIGNED, "format": FORMAT, "manifest": self.manifest, "ir": self.text}
        content = safetensors.numpy.save(self.tensors | self.extras, {"icosa": json.dumps(header, allow_nan=False)})
        start = content.index(_UNSIGNED.encode())
        return content[:start] + _checksum(content, (start, start + 64)) + content[start + 64 :]

    def save(self, path: files.PathLike) -> None:
        files.write_atomically(path, self.to_bytes())

    @staticmethod
    def load(path: files.PathLike) -> Artifact:
        """The file stays free to be replaced while the artifact is in use."""
        return Artifact.from_bytes(files.read_bytes(path) if files.MAPPING_LOCKS else files.mapped(path), str(path))

    @staticmethod
    def from_bytes(content: bytes | memoryview, name: str) -> Artifact:
        stamp = _CHECKSUM.search(bytes(content[:STAMP_BYTES]))
        if not stamp:
            raise IcosaError(f"{name} is not an icosa artifact, or its header is damaged")
        if _checksum(content, stamp.span(1)) != stamp[1]:
            raise IcosaError(f"{name} is truncated or altered: its checksum does not match")
        try:
            length = int.from_bytes(content[:8], "little")
            header = json.loads(json.loads(bytes(content[8 : 8 + length]))["__metadata__"]["icosa"])
            if (stored := header["format"]) not in (1, FORMAT):
                raise IcosaError(f"it has format {stored}, and this version reads up to {FORMAT}: upgrade icosa")
            tensors = safetensors.numpy.load(bytes(content))
            program = parse_program(header["ir"], lambda key, type_: _unpack(tensors[f"@{key}"], type_))
            if stored == 1:  # it had no declarations of state, and is otherwise a subset of format 2
                program = with_states_by_name(program)
            verify_served(program)
        except (IcosaError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise IcosaError(f"cannot load {name}: {first_line(error)}") from None
        extras = {key: x for key, x in tensors.items() if key[0] != "@"}
        artifact = Artifact(program, header["manifest"], extras, content, stored)
        if stored == FORMAT:  # the file already holds the text and the packed tensors
            vars(artifact).update(text=header["ir"], tensors={key: x for key, x in tensors.items() if key[0] == "@"})
        return artifact
