"""Reading and writing users' files."""

import mmap
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from icosa.ir.artifact.temporaries import Temporary, clear_abandoned
from icosa.ir.errors import IcosaError

type PathLike = str | os.PathLike[str]
type Content = bytes | list[bytes | memoryview]  # a large file may come in pieces, which saves joining them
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


def write_together(contents: Mapping[Any, Content]) -> None:
    """No file is replaced until all have been written in full. A replaced file keeps its mode."""
    written: dict[PathLike, Temporary] = {}
    try:
        with ExitStack() as stack:
            for path, content in contents.items():
                target = Path(path).resolve()
                if target.exists() and not target.is_file():
                    raise IcosaError(f"cannot write {path}: it is not a regular file")
                clear_abandoned(target.parent)
                written[path] = stack.enter_context(Temporary(target))
                written[path].write(content if isinstance(content, list) else [content])
            for path in written:
                written[path].commit()
    except OSError as error:
        raise IcosaError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: PathLike, content: Content) -> None:
    """The file holds all of `content` afterwards, or is as it was."""
    write_together({path: content})
