"""Keeps built code on disk, by program, target and compiler, so that a later run starts at once."""

import hashlib
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from icosa.backends.targets import Binary
from icosa.geometry import icosians
from icosa.ir import files, kernel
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
    for module in (__file__, kernel.__file__, icosians.__file__):
        for source in sorted(Path(module).parent.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _trim(root: Path) -> None:
    total = 0
    for entry in sorted(root.glob("*.icosa-code"), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MAX_BYTES:
            entry.unlink()


def cached(key: str, make: Callable[[], Binary]) -> Binary:
    """A damaged entry is rebuilt. A cache that cannot be written only costs time."""
    name = hashlib.sha256(f"{_compiler_hash()} {key}".encode()).hexdigest()
    with suppress(OSError, RuntimeError):
        content = (folder() / f"{name}.icosa-code").read_bytes()
        body = content[_DIGEST:]
        if hashlib.sha256(body).digest() == content[:_DIGEST]:
            code_size, arena_size = _HEADER.unpack_from(body)
            return Binary(body[_HEADER.size : _HEADER.size + code_size], body[_HEADER.size + code_size :], arena_size)
    binary = make()
    body = _HEADER.pack(len(binary.code), binary.arena_size) + binary.code + binary.constants
    with suppress(OSError, RuntimeError, IcosaError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        files.write_atomically(folder() / f"{name}.icosa-code", hashlib.sha256(body).digest() + body)
        _trim(folder())
    return binary
