"""Reads the arrays for a model's inputs from an `.npz`, an `.npy`, a folder of `.npy` files, or CSV."""

import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError
from icosa.ir.ports import Interface
from icosa.ir.types import Array
from icosa.serving.arrays import LABELS, Declared, read_npy, read_npz
from icosa.serving.strings import Strings

CSV_SUFFIXES = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


def holds_arrays(path: files.PathLike) -> bool:
    return Path(path).is_dir() or Path(path).suffix.lower() in (".npz", ".npy", *CSV_SUFFIXES, *_WORKBOOKS)


def _in_counting_order(path: Path) -> list[str | int]:
    """Sorts `2.npy` before `10.npy`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.stem)]


def _samples(paths: list[Path], name: str, declared: Declared) -> Array:
    """Joins files that each hold one row, or a batch of rows."""
    parts = list(map(read_npy, paths))
    are_batches = bool(declared) and declared[0] in (None, 1) and parts[0].ndim == len(declared)
    for path, part in zip(paths, parts, strict=True):
        if part.ndim != parts[0].ndim or part.shape[are_batches:] != parts[0].shape[are_batches:]:
            raise IcosaError(
                f"{paths[0]} is {list(parts[0].shape)} and {path.name} is {list(part.shape)}, so they are not "
                f"samples of one input: name the files {name}.npy and {LABELS}.npy"
            )
    return np.concatenate(parts) if are_batches else np.stack(parts)


def _read_folder(folder: Path, inputs: Mapping[str, Declared]) -> dict[str, Array]:
    visible = (path for path in folder.iterdir() if path.suffix.lower() == ".npy" and not path.name.startswith("."))
    paths = {path.stem: path for path in sorted(visible, key=_in_counting_order)}
    if not paths.keys() - {LABELS}:
        raise IcosaError(f"{folder} has no .npy file of inputs")
    if len(inputs) != 1 or inputs.keys() <= paths.keys():
        return {name: read_npy(path) for name, path in paths.items()}
    ((name, declared),) = inputs.items()
    labels = {LABELS: read_npy(paths.pop(LABELS))} if LABELS in paths else {}
    return {name: _samples(list(paths.values()), name, declared)} | labels


def read_arrays(
    path: files.PathLike, inputs: Mapping[str, Declared], as_text: Container[str] = (), with_labels: bool = True
) -> dict[str, Array]:
    """The arrays by name. `inputs` are those that the file must give, which is how unnamed arrays get their names."""
    suffix = Path(path).suffix.lower()
    if Path(path).is_dir():
        return _read_folder(Path(path), inputs)
    if suffix in _WORKBOOKS:
        raise IcosaError(f"{path} is a workbook: save its sheet as CSV")
    if suffix in CSV_SUFFIXES:
        from icosa.serving.csv_inputs import read_csv

        return read_csv(path, inputs, with_labels, as_text)
    if suffix != ".npy":
        return read_npz(path)
    if len(inputs) != 1:
        raise IcosaError(
            f"{path} is one array, and the model takes {', '.join(inputs) or 'none'}: "
            "give an .npz keyed by input name, or a folder with a NAME.npy for each"
        )
    return dict.fromkeys(inputs, read_npy(path))


def read_inputs(path: files.PathLike, interface: Interface, manifest: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays to run an artifact on."""
    strings = Strings.of(manifest.get("labels"))
    shapes = {name: port.node.shape for name, port in interface.inputs.items()}
    return strings.numbered(read_arrays(path, shapes, strings.holders, with_labels=False))
