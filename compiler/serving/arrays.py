"""The caller's arrays: reading them, checking them against a model's inputs, and cutting them into calls."""

import io
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from icosa.commands import outputs
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.ports import Port
from icosa.ir.types import Array

LABELS = "labels"
type Declared = Sequence[int | None]  # a shape, with None for each dynamic size


def shape_text(sizes: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if n is None else str(n) for n in sizes)}]"


def read_npy(path: files.PathLike) -> Array:
    try:
        return np.asarray(np.lib.format.read_array(io.BytesIO(files.read_bytes(path)), allow_pickle=False))
    except (ValueError, EOFError, SyntaxError) as error:
        raise IcosaError(f"{path} is not a whole .npy file of numbers: {first_line(error)}") from None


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
    shape, size, axis = port.node.shape, port.node.size, port.batch_axis or 0
    fits = array.shape[:axis] == shape[:axis] and array.shape[axis + 1 :] == shape[axis + 1 :]
    along_batch = array.ndim == len(shape) and fits and array.size % size == 0
    stacked = not along_batch and array.shape[1:] == shape
    if not (along_batch or stacked or array.size == size == 1):
        taken: list[int | str] = list(shape)
        if port.batch_axis is not None:
            taken[axis : axis + 1] = ["n" if shape[axis : axis + 1] in ((), (1,)) else f"a multiple of {shape[axis]}"]
        raise IcosaError(f"input {port.name} has shape {list(array.shape)}, but the model takes {shape_text(taken)}")
    if not array.size:
        raise IcosaError(f"input {port.name} has no rows")
    return array.size // size, stacked and shape[:1] != (1,)


def in_call_order(array: Array, shape: Sequence[int], axis: int | None) -> Array:
    """Moves the calls that lie along a later axis of `shape` to an axis of their own, in front."""
    if not axis or array.ndim != len(shape) or array.shape[axis] == shape[axis]:
        return array
    cut = array.reshape(*array.shape[:axis], -1, shape[axis], *array.shape[axis + 1 :])
    return np.moveaxis(cut, axis, 0)


def _is_shared(port: Port, array: Any) -> bool:
    """Whether it is given once for all rows, as a scalar is."""
    has_no_batch = port.batch_axis is None or not port.node.shape
    return has_no_batch and isinstance(array, np.ndarray) and array.shape == port.node.shape


def as_calls(
    ports: Mapping[str, Port], given: Mapping[str, Any], resident: Callable[[str, Any], Any] = lambda *_: None
) -> tuple[dict[str, Any], int, bool]:
    """The array of each port, the number of calls in them, and whether results should keep an axis of calls.

    Each array has its calls one after another. `resident` may claim an array that lies so on a device.
    """
    if not hasattr(given, "keys"):
        raise IcosaError(f"inputs are given by name, as a dict with the keys: {', '.join(ports)}")
    calls, counts, shared, stacked = {}, {}, [], False
    for name, port in ports.items():
        if name not in given:
            raise IcosaError(f"input {name} is missing (given: {', '.join(map(str, given)) or 'nothing'})")
        claimed = resident(name, given[name]) if port.batch_axis == 0 else None
        calls[name] = array = as_numbers(name, given[name]) if claimed is None else claimed
        if _is_shared(port, array):
            shared.append(name)
            continue
        counts[name], is_stacked = _count_calls(port, array)
        if port.batch_axis is not None and (port.node.shape or len(counts) == 1):
            stacked = is_stacked
        calls[name] = in_call_order(array, port.node.shape, port.batch_axis)
    first, count = next(iter(counts.items()), ("", 1))
    if other := next((name for name in counts if counts[name] != count), None):
        sizes = (f"{name} is {list(np.shape(given[name]))}, which makes {counts[name]}" for name in (first, other))
        raise IcosaError(f"the inputs have different numbers of rows: {', and '.join(sizes)}")
    for name in shared if count > 1 else ():
        calls[name] = np.broadcast_to(calls[name], (count, *ports[name].node.shape))
    return calls, count, stacked


def merged(result: Array, stacked: bool, axis: int | None = 0) -> Array:
    """Reshapes a result `[steps, streams, *shape]` to the layout that its inputs had. `axis` is its batch axis."""
    if stacked or not axis:
        return result.reshape(-1, *result.shape[2 if stacked else 3 :])
    shape = result.shape[2:]
    return np.moveaxis(result.reshape(-1, *shape), 0, axis).reshape(*shape[:axis], -1, *shape[axis + 1 :])
