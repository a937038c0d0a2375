"""The caller's arrays: reading them, checking them against a model's inputs, and cutting them into calls."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from icosa.ir import files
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
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    files.write_atomically(path, content.getvalue())


def as_numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise IcosaError(f"{name} is not an array: {first_line(error)}") from None
    if array.dtype.kind not in "biuf":
        raise IcosaError(f"{name} holds {array.dtype}, not real numbers")
    return array


def _as_calls(port: Port, value: Any) -> tuple[Array, bool]:
    """`[calls, *shape]`, and whether the calls came on an axis of their own instead of along the batch axis."""
    array, shape = as_numbers(f"input {port.name}", value), port.node.shape
    along_batch = array.ndim == len(shape) and array.shape[1:] == shape[1:] and array.size % port.node.size == 0
    stacked = array.ndim == len(shape) + 1 and array.shape[1:] == shape
    if not (along_batch or stacked or array.size == port.node.size == 1):
        batch = "n" if shape[:1] == (1,) else f"a multiple of {shape[0]}" if shape else ""
        raise IcosaError(
            f"input {port.name} has shape {list(array.shape)}, "
            f"but the model takes [{', '.join([batch, *map(str, shape[1:])])}]"
        )
    if not array.size:
        raise IcosaError(f"input {port.name} has no rows")
    return array.reshape(-1, *shape), stacked and shape[:1] != (1,)


def as_calls(ports: Mapping[str, Port], given: Mapping[str, Any]) -> tuple[dict[str, Array], bool]:
    """Each input as `[calls, *shape]`, and whether results should keep that axis of calls."""
    if not isinstance(given, Mapping):
        raise IcosaError(f"inputs are given by name, as a dict with the keys: {', '.join(ports)}")
    calls, stacked = {}, False
    for name, port in ports.items():
        if name not in given:
            raise IcosaError(f"input {name} is missing (given: {', '.join(map(str, given)) or 'nothing'})")
        calls[name], stacked = _as_calls(port, given[name])
    if len(calls) > 1 and len({len(array) for array in calls.values()}) > 1:
        raise IcosaError("the inputs have different numbers of rows")
    return calls, stacked


def from_calls(array: Array, stacked: bool) -> Array:
    """A result `[calls, *shape]`, laid out as its inputs were."""
    return array if stacked or array.ndim < 2 else array.reshape(-1, *array.shape[2:])
