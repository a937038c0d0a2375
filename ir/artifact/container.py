"""The artifact: one safetensors file with packed weights, the served IR, a manifest and a checksum of all of it."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from icosa.ir.artifact import files
from icosa.ir.artifact.bundle import bundled, deflated, inflated, unbundled
from icosa.ir.encodings import ENCODINGS
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Node, Program, with_states_by_name
from icosa.ir.text import external_constants, parse_program, print_program
from icosa.ir.types import Array, Bounds, Type
from icosa.ir.verify import verify_served

FORMAT = 2
TOKENIZER = "tokenizer.json"  # the extra tensor that holds that file
_TEXT = "ir.zlib"  # the tensor that holds the program's text
_BUNDLE = "constants.zlib"  # and the one that holds its small or regular constants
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


def is_artifact(path: files.PathLike) -> bool:
    """Whether a file starts as an artifact does."""
    try:
        with Path(path).open("rb") as file:
            return bool(stated_checksum(file.read(STAMP_BYTES)))
    except OSError:
        return False


def _checksum(content: bytes | memoryview, span: tuple[int, int]) -> bytes:
    digest = hashlib.sha256(bytes(content[: span[0]]) + _UNSIGNED.encode())
    digest.update(memoryview(content)[span[1] :])
    return digest.hexdigest().encode()


def stated_checksum(content: bytes | memoryview) -> str | None:
    """The checksum that a file's first bytes hold, if they are an artifact's."""
    stamp = _CHECKSUM.search(bytes(content[:STAMP_BYTES]))
    return stamp[1].decode() if stamp else None


class Artifact:
    """A served program with its manifest. `extras` are tensors that the manifest names, and the program does not."""

    content: bytes | memoryview | None = None  # the bytes that it was read from
    stored_format = FORMAT  # the format of those bytes

    def __init__(self, program: Program, manifest: dict[str, Any], extras: dict[str, Array] | None = None) -> None:
        self._program, self.manifest, self.extras = program, manifest, extras or {}

    @property
    def program(self) -> Program:
        return self._program

    @cached_property
    def text(self) -> str:
        return print_program(self.program)

    def _tensors(self) -> Iterator[tuple[str, Array]]:
        """Each constant as it is stored, in the order of their names. They are packed one at a time."""
        for name, node in sorted(external_constants(self.program).items()):
            yield f"@{name}", pack(node)

    @cached_property
    def program_hash(self) -> str:
        """Identifies what is computed, whatever the manifest says."""
        digest = hashlib.sha256(self.text.encode())
        for _, tensor in self._tensors():
            digest.update(tensor.data)
        return digest.hexdigest()

    def to_bytes(self) -> bytes:
        header = {"checksum": _UNSIGNED, "format": FORMAT, "manifest": self.manifest}
        bundle, others = bundled(dict(self._tensors()))
        tensors = others | self.extras | {_TEXT: deflated(self.text.encode()), _BUNDLE: bundle}
        content = safetensors.numpy.save(tensors, {"icosa": json.dumps(header, allow_nan=False)})
        del tensors, others  # joining copies the content once more
        start = content.index(_UNSIGNED.encode())
        view = memoryview(content)
        return b"".join([view[:start], _checksum(content, (start, start + 64)), view[start + 64 :]])

    def save(self, path: files.PathLike) -> None:
        files.write_atomically(path, self.to_bytes())

    @staticmethod
    def open(path: files.PathLike) -> Artifact:
        """Checks the file's checksum. Its program is parsed and verified when it is first used.

        The file stays free to be replaced while the artifact is in use.
        """
        return _Stored(files.read_bytes(path) if files.MAPPING_LOCKS else files.mapped(path), str(path))

    @staticmethod
    def load(path: files.PathLike) -> Artifact:
        """Opens the file, and verifies its program at once."""
        artifact = Artifact.open(path)
        _ = artifact.program
        return artifact

    @staticmethod
    def from_bytes(content: bytes | memoryview, name: str) -> Artifact:
        """As `open`, for a file's bytes."""
        return _Stored(content, name)


def _tensor_view(data: memoryview, entry: dict[str, Any]) -> Array:
    """A tensor as the file's header lists it. The safetensors library would copy it."""
    kind, bits = entry["dtype"][0].lower(), int(entry["dtype"][1:])
    return np.frombuffer(data[slice(*entry["data_offsets"])], f"<{kind}{bits // 8}").reshape(entry["shape"])


class _Stored(Artifact):
    """An artifact in a file whose checksum matches."""

    def __init__(self, content: bytes | memoryview, name: str) -> None:
        stamp = _CHECKSUM.search(bytes(content[:STAMP_BYTES]))
        if not stamp:
            raise IcosaError(f"{name} is not an icosa artifact, or its header is damaged")
        if _checksum(content, stamp.span(1)) != stamp[1]:
            raise IcosaError(f"{name} is truncated or altered: its checksum does not match")
        self.content, self._name = content, name
        with self._explained():
            data_start = 8 + int.from_bytes(content[:8], "little")
            entries = json.loads(bytes(content[8:data_start]))
            header = json.loads(entries.pop("__metadata__")["icosa"])
            if (stored := header["format"]) not in (1, FORMAT):
                raise IcosaError(f"it has format {stored}, and this version reads up to {FORMAT}: upgrade icosa")
            self.stored_format, self.manifest = stored, header["manifest"]
            views = {key: _tensor_view(memoryview(content)[data_start:], entry) for key, entry in entries.items()}
            self._stored_text: str = header["ir"] if "ir" in header else inflated(views.pop(_TEXT)).decode()
            self._bundle = views.pop(_BUNDLE, None)
        self.extras = {key: x.copy() for key, x in views.items() if not key.startswith("@")}
        self._unbundled = {key: x for key, x in views.items() if key.startswith("@")}
        if stored == FORMAT:  # the file already holds the text
            self.text = self._stored_text

    @cached_property
    def _stored_tensors(self) -> dict[str, Array]:
        return self._unbundled if self._bundle is None else self._unbundled | unbundled(self._bundle)

    def _tensors(self) -> Iterator[tuple[str, Array]]:
        with self._explained():
            return iter(sorted(self._stored_tensors.items())) if self.stored_format == FORMAT else super()._tensors()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (IcosaError, LookupError, TypeError, ValueError, zlib.error, safetensors.SafetensorError) as error:
            raise IcosaError(f"cannot load {self._name}: {first_line(error)}") from None

    def _constant(self, name: str, type_: Type) -> Array:
        stored = self._stored_tensors[f"@{name}"]
        return ENCODINGS[type_.dtype].unpack(stored, type_.size) if type_.dtype in ENCODINGS else stored

    @cached_property
    def program(self) -> Program:
        with self._explained():
            program = parse_program(self._stored_text, self._constant)
            if self.stored_format == 1:  # it had no declarations of state, and is otherwise a subset of format 2
                program = with_states_by_name(program)
            verify_served(program)
        return program
