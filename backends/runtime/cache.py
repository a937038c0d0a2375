"""Keeps built code on disk, by program, target and compiler, so that a later run starts at once."""

import hashlib
import json
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import xxhash

from icosa import backends, geometry, ir
from icosa.backends.codegen.code import ALIGNMENT
from icosa.backends.runtime.binary import Binary, Launch
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError

MAX_BYTES = 1 << 30
_HEADER = struct.Struct("<QQ")
_DIGEST = 16  # bytes of XXH3, which finds damage ten times as fast as SHA-256
_UNUSABLE = (OSError, IcosaError, RuntimeError)  # the last means that there is no home folder


def folder() -> Path:
    if chosen := os.environ.get("ICOSA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "icosa"


@cache
def _compiler_hash() -> str:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for package in (backends, geometry, ir):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _trim(root: Path) -> None:
    """Deletes each entry that has `MAX_BYTES` of newer ones, so that a program larger than that is still kept."""
    newer = 0
    for entry in sorted(root.glob("*.icosa-code"), key=lambda entry: -entry.stat().st_mtime):
        size = entry.stat().st_size
        if newer >= MAX_BYTES:
            with suppress(PermissionError):  # Windows keeps an entry that a session has mapped
                entry.unlink(missing_ok=True)
        newer += size


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(f'{_compiler_hash()} {key}'.encode()).hexdigest()}.icosa-code"


def read(key: str) -> memoryview | None:
    """What was written under `key`, unless it is damaged. It is mapped, so processes share one copy."""
    with suppress(*_UNUSABLE):
        content = files.mapped(_path(key))
        if len(content) > _DIGEST and xxhash.xxh3_128_digest(content[_DIGEST:]) == content[:_DIGEST]:
            return content[_DIGEST:]
    return None


def write(key: str, *pieces: bytes | memoryview) -> memoryview | None:
    """Gives the entry as `read` would, or None if the cache cannot be written, which only costs time and memory."""
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    with suppress(*_UNUSABLE):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        files.write_atomically(_path(key), [digest.digest(), *pieces])
        _trim(folder())
        return files.mapped(_path(key))[_DIGEST:]
    return None


def _decoded(content: memoryview) -> Binary:
    constants_at, code_at = _HEADER.unpack_from(content)
    facts = json.loads(bytes(content[_HEADER.size : constants_at]))
    facts["launches"] = [Launch(*launch) for launch in facts["launches"]]
    return Binary(bytes(content[code_at:]), content[constants_at:code_at], **facts)


def _encoded(binary: Binary) -> list[bytes | memoryview]:
    facts = json.dumps({name: x for name, x in vars(binary).items() if name not in ("code", "constants")}).encode()
    facts += b" " * (-(_DIGEST + _HEADER.size + len(facts)) % ALIGNMENT)
    start = _HEADER.size + len(facts)
    return [_HEADER.pack(start, start + len(binary.constants)), facts, binary.constants, binary.code]


def cached(key: str, make: Callable[[], Binary]) -> Binary:
    """The code that is kept under `key`. A missing or damaged entry is built again."""
    if found := read(key):
        return _decoded(found)
    binary = make()
    written = write(key, *_encoded(binary))
    return _decoded(written) if written else binary
