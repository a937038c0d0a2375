"""Reading and writing users' files."""

import mmap
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from icosa.ir.errors import IcosaError

type PathLike = str | os.PathLike[str]
MAPPING_LOCKS = os.name == "nt"  # whether a mapped file can be neither replaced nor deleted
_POINTER = b"version https://git-lfs"


def refuse_pointer(path: PathLike) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if os.path.isfile(path) and Path(path).stat().st_size < 1024 and Path(path).read_bytes().startswith(_POINTER):  # noqa: PTH113
        raise IcosaError(f"{path} is a Git LFS pointer: fetch the file with `git lfs pull`")


def read_bytes(path: PathLike) -> bytes:
    refuse_pointer(path)
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise IcosaError(f"cannot read {path}: {error.strerror}") from None


def mapped(path: PathLike) -> memoryview:
    """A file's bytes, without copying them."""
    refuse_pointer(path)
    try:
        with Path(path).open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError, ValueError:  # it is missing, empty or a pipe
        return memoryview(read_bytes(path))


def unchanged(content: bytes | memoryview, start: bytes) -> bool:
    """Whether mapped bytes are all still there, and start as they did. A file can be overwritten where it lies."""
    source = content.obj if isinstance(content, memoryview) else content
    return (not isinstance(source, mmap.mmap) or source.size() == len(content)) and content[: len(start)] == start


def read_text(path: PathLike) -> str:
    """UTF-8 text, without a byte-order mark and with `\\n` line ends."""
    refuse_pointer(path)
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise IcosaError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise IcosaError(f"{path} is not UTF-8 text (byte {error.start})") from None


def refuse_overwriting(output: PathLike, *read: PathLike) -> None:
    if Path(output).exists() and any(Path(path).exists() and Path(output).samefile(path) for path in read):
        raise IcosaError(f"{output} is read by this command: it will not be overwritten")


def write_together(contents: Mapping[Any, bytes]) -> None:
    """No file is replaced until all have been written in full."""
    temporaries: dict[PathLike, Path] = {}
    try:
        for path, content in contents.items():
            if Path(path).exists() and not Path(path).is_file():
                raise IcosaError(f"cannot write {path}: it is not a regular file")
            temporaries[path] = Path(path).resolve().parent / f".icosa-{secrets.token_hex(8)}.tmp"
            with temporaries[path].open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in temporaries.items():
            temporary.replace(Path(path).resolve())
    except OSError as error:
        raise IcosaError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                temporary.unlink()


def write_atomically(path: PathLike, content: bytes) -> None:
    """The file holds all of `content` afterwards, or is as it was."""
    write_together({path: content})
