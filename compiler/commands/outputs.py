"""The kinds of file that the verbs write. A verb replaces a file only if it wrote that kind, or if it is forced to."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from icosa.ir.artifact import files
from icosa.ir.artifact.container import is_artifact
from icosa.ir.errors import IcosaError

NPZ_COMMENT = b"written by icosa run"  # the comment that ends the zip archive
NPY_HEADER_BYTES = 448  # NumPy pads the header of a matrix to 128 bytes, so this length marks a file as ours
_ELF, _RELOCATABLE, _CUDA = b"\x7fELF", b"\x01\x00", b"\xbe\x00"


@dataclass(frozen=True)
class Kind:
    objection: str  # what is said of a file of another kind
    recognises: Callable[[Path], bool]


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(NPY_HEADER_BYTES)


def _is_onnx(path: Path) -> bool:
    """Whether the ONNX producer is icosa. Its name follows the two bytes of the IR version."""
    return _start(path)[2:].startswith(b"\x12\x05icosa")


def _is_object(path: Path) -> bool:
    """Whether it is an exported object. A program linked with one has its comment too, but is not relocatable."""
    start = _start(path)
    return start.startswith(_ELF) and start[16:18] == _RELOCATABLE and b'\0icosa {"' in path.read_bytes()


def _is_header(path: Path) -> bool:
    return b"exported by icosa" in _start(path).partition(b"\n")[0]


def _is_ptx(path: Path) -> bool:
    return b"\n.target sm_" in _start(path) and b".u64 icosa_description[" in path.read_bytes()


def _is_cubin(path: Path) -> bool:
    start = _start(path)
    return start.startswith(_ELF) and start[18:20] == _CUDA and b"icosa_description" in path.read_bytes()


def _is_results(path: Path) -> bool:
    return _start(path).startswith(b"PK") and files.mapped(path)[-len(NPZ_COMMENT) :] == NPZ_COMMENT


def _is_axes(path: Path) -> bool:
    start = _start(path)
    return start.startswith(b"\x93NUMPY\x01\x00") and 10 + int.from_bytes(start[8:10], "little") == NPY_HEADER_BYTES


def drawing(svg: bytes) -> Kind:
    """Drawings that open with the same tag as `svg`."""
    return Kind("was not drawn by `icosa codebook`", lambda path: _start(path).startswith(svg.partition(b"\n")[0]))


ARTIFACT = Kind("is not an artifact", is_artifact)
RESULTS = Kind("was not written by `icosa run`", _is_results)
AXES = Kind("was not written by `icosa codebook`", _is_axes)
HEADER = Kind("was not written by icosa as a header", _is_header)
DRAFT = Kind("exists", lambda _: False)  # a sheet holds its author's work, so none is replaced unasked
EXPORTS = {
    "onnx": Kind("was not written by icosa as ONNX", _is_onnx),
    "object": Kind("was not written by icosa as an object file", _is_object),
    "ptx": Kind("was not written by icosa as PTX", _is_ptx),
    "cubin": Kind("was not written by icosa as a cubin", _is_cubin),
}


def _files_read(inputs: Iterable[object]) -> list[Path]:
    """The inputs that are paths. A model's folder stands for the files that may be read from it."""
    paths = [Path(x) for x in inputs if isinstance(x, str | os.PathLike)]
    inside = ("config.json", "model.safetensors", "model.onnx", "onnx/model.onnx", "tokenizer.json")
    return paths + [path / name for path in paths for name in inside]


def check_place(output: files.PathLike, inputs: Iterable[object] = ()) -> None:
    """Refuses a path where no file can be written, and one of the command's own `inputs`. No force overrides this."""
    path = Path(output)
    if not path.parent.is_dir():
        raise IcosaError(f"cannot write {path}: there is no folder {path.parent}. Name a file in a folder that exists")
    if path.exists() and not path.is_file():
        raise IcosaError(f"cannot write {path}: it is not a regular file")
    if path.exists() and any(os.path.isfile(x) and path.samefile(x) for x in _files_read(inputs)):  # noqa: PTH113
        raise IcosaError(f"{path} is read by this command: it will not be overwritten")


def check_kind(output: files.PathLike, kind: Kind, force: bool) -> None:
    """Refuses to replace a file of another kind without `force`. An empty file has nothing to lose."""
    path = Path(output)
    try:
        replaceable = force or not path.is_file() or not path.stat().st_size or kind.recognises(path)
    except OSError as error:
        raise IcosaError(f"cannot read {path}, which would be overwritten: {error.strerror}") from None
    if not replaceable:
        raise IcosaError(f"{path} {kind.objection}: it will not be overwritten without --force (force=True in Python)")
