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

from icosa import backends, geometry, ir
from icosa.backends.codegen.code import ALIGNMENT
from icosa.backends.runtime.binary import Binary, Launch
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError

MAX_BYTES = 1 << 30
_HEADER = struct.Struct("<QQ")
_DIGEST = 32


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
    total = 0
    for entry in sorted(root.glob("*.icosa-code"), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MAX_BYTES:
            with suppress(PermissionError):  # Windows keeps an entry that a session has mapped
                entry.unlink(missing_ok=True)


def _read(path: Path) -> Binary | None:
    """The constants are mapped, so every process that serves the program shares one copy."""
    with suppress(OSError, IcosaError):
        content = files.mapped(path)
        if len(content) > _DIGEST and hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
            constants_at, code_at = _HEADER.unpack_from(content, _DIGEST)
            facts = json.loads(bytes(content[_DIGEST + _HEADER.size : constants_at]))
            facts["launches"] = [Launch(*launch) for launch in facts["launches"]]
            return Binary(bytes(content[code_at:]), content[constants_at:code_at], **facts)
    return None


def _write(path: Path, binary: Binary) -> None:
    facts = json.dumps({name: getattr(binary, name) for name in ("arena_size", "launches", "helped")}).encode()
    facts += b" " * (-(_DIGEST + _HEADER.size + len(facts)) % ALIGNMENT)
    start = _DIGEST + _HEADER.size + len(facts)
    body = b"".join([_HEADER.pack(start, start + len(binary.constants)), facts, binary.constants, binary.code])
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    files.write_atomically(path, hashlib.sha256(body).digest() + body)
    _trim(path.parent)


def cached(key: str, make: Callable[[], Binary]) -> Binary:
    """A damaged entry is rebuilt. A cache that cannot be written only costs time and memory."""
    try:
        path = folder() / f"{hashlib.sha256(f'{_compiler_hash()} {key}'.encode()).hexdigest()}.icosa-code"
    except RuntimeError:  # there is no home folder
        return make()
    if found := _read(path):
        return found
    binary = make()
    with suppress(OSError, IcosaError):
        _write(path, binary)
    return _read(path) or binary
