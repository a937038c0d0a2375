"""The caller's arrays: reading them, checking them against a model's inputs, and cutting them into calls."""

import io
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from icosa.commands import outputs
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.ports import Port
from icosa.ir.types import Array


def read_npz(path: files.PathLike) -> dict[str, Array]:
    content = files.read_bytes(path)
    if not content.startswith(b"PK"):
        raise IcosaError(f"{path} is not an .npz file: write one with numpy.savez, keyed by input name")
    try:
        return dict(np.load(io.BytesIO(content), allow_pickle=False))
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise IcosaError(f"{path} is not a whole .npz file of numbers: {first_line(error)}") from None


def write_npz(path: files.PathLike, arrays: Mapping[str, Array]) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # numpy.savez would refuse an output named `file`
        archive.comment = outputs.NPZ_COMMENT
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    files.write_atomically(path, content.getvalue())


def npy_bytes(matrix: Array) -> bytes:
    """An `.npy` file, with its header padded to the length that marks it as icosa's."""
    np.save(saved := io.BytesIO(), matrix)
    header, _, values = saved.getvalue().partition(b"\n")
    magic, fields = header[:8], header[10:]
    length = outputs.NPY_HEADER_BYTES - 10
    return magic + length.to_bytes(2, "little") + fields.ljust(length - 1) + b"\n" + values


def as_numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise IcosaError(f"{name} is not an array: {first_line(error)}") from None
    if array.dtype.kind not in "biuf":
        raise IcosaError(f"{name} holds {array.dtype}, not real numbers")
    return array


def _count_calls(port: Port, array: Array) -> tuple[int, bool]:
    """How many calls an array holds, and whether they lie on an axis of their own instead of along the batch axis."""
    shape, size = port.node.shape, port.node.size
    along_batch = array.ndim == len(shape) and array.shape[1:] == shape[1:] and array.size % size == 0
    stacked = not along_batch and array.shape[1:] == shape
    if not (along_batch or stacked or array.size == size == 1):
        batch = "n" if shape[:1] in ((), (1,)) else f"a multiple of {shape[0]}"
        raise IcosaError(
            f"input {port.name} has shape {list(array.shape)}, "
            f"but the model takes [{', '.join([batch, *map(str, shape[1:])])}]"
        )
    if not array.size:
        raise IcosaError(f"input {port.name} has no rows")
    return array.size // size, stacked and shape[:1] != (1,)


def as_calls(
    ports: Mapping[str, Port], given: Mapping[str, Any], resident: Callable[[str, Any], Any] = lambda *_: None
) -> tuple[dict[str, Any], int, bool]:
    """The array of each port, the number of calls in them, and whether results should keep an axis of calls.

    `resident` may claim an array that lies on a device.
    """
    if not hasattr(given, "keys"):
        raise IcosaError(f"inputs are given by name, as a dict with the keys: {', '.join(ports)}")
    calls, count, stacked = {}, 0, False
    for name, port in ports.items():
        if name not in given:
            raise IcosaError(f"input {name} is missing (given: {', '.join(map(str, given)) or 'nothing'})")
        claimed = resident(name, given[name])
        calls[name] = as_numbers(name, given[name]) if claimed is None else claimed
        previous, (count, stacked) = count, _count_calls(port, calls[name])
        if previous and previous != count:
            raise IcosaError("the inputs have different numbers of rows")
    return calls, count or 1, stacked


def merged(result: Array, stacked: bool) -> Array:
    """Reshapes a result `[steps, streams, *shape]` to the layout that its inputs had."""
    return result.reshape(-1, *result.shape[2 if stacked else 3 :])
