"""Opens whatever the user calls a model."""

import importlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from icosa.frontend.onnx_graph import Imported, import_model
from icosa.frontend.tensors import declared_shape, graph_inputs
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Program, with_states_by_name
from icosa.ir.text import parse_program
from icosa.ir.types import Array, Shape

IR_SUFFIXES = (".ir", ".txt")
HUB = "hf:"
type Trial = tuple[dict[str, Array], list[Array]]  # inputs, and what the module gave for them
_STAND_IN_SIZE = 16  # the size given to a dynamic axis other than the batch, when no data fixes it


@dataclass(frozen=True)
class Hints:
    """What the user says of a model that its file does not."""

    shape: Mapping[str, Sequence[int]] | None = None  # fixes the dynamic axes of those inputs
    state: Mapping[str, str] | None = None  # for each input that is state, the output that holds its next value
    max_length: int | None = None  # the longest sequence or cache


@dataclass(frozen=True)
class Source:
    """A float model: ONNX, or a program parsed from IR text."""

    name: str
    model: onnx.ModelProto | Program
    folder: Path = Path()  # where any external weights lie
    trial: Trial | None = None  # if it came from a module
    hints: Hints = Hints()

    @property
    def batched(self) -> bool:
        """Whether every input has a dynamic leading axis."""
        inputs = [] if isinstance(self.model, Program) else graph_inputs(self.model.graph)
        return bool(inputs) and all(declared_shape(value)[:1] == [None] for value in inputs)

    def read(self, known: Mapping[str, Shape] | None = None, batch: int = 1) -> Imported:
        """Imports float IR for `batch` samples.

        Other dynamic sizes come from `known`, or are defaults if it is None.
        """
        if isinstance(self.model, Program):
            return Imported(self.model, [], {})
        shapes = {}
        for value in graph_inputs(self.model.graph):
            dims = declared_shape(value)
            example = (_STAND_IN_SIZE,) * len(dims) if known is None else known.get(value.name, ())
            if None in dims[1:] and len(example) != len(dims):
                raise IcosaError(
                    f"input {value.name} has a dynamic axis besides the batch: "
                    "give .npz data that fixes its size, or export the model with that size fixed"
                )
            shapes[value.name] = tuple(n or (example[axis] if axis else batch) for axis, n in enumerate(dims))
        return import_model(self.model, shapes, self.name, self.folder)


def _reader(module: str = "torch_export", extra: str = "torch") -> Any:
    try:
        importlib.import_module("onnxscript")
        return importlib.import_module(f"icosa.frontend.{module}")
    except ImportError as error:
        raise IcosaError(f"reading this model needs {error.name}: install icosa with its {extra} extra") from None


def _named(source: Source, name: str) -> Source:
    return replace(source, name=name)


def _read_onnx(path: Path) -> Source:
    files.refuse_pointer(path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError, ValueError) as error:
        raise IcosaError(f"{path} is not a whole ONNX model: {first_line(error)}") from None
    if not model.graph.output or not model.opset_import:
        raise IcosaError(f"{path} is not a whole ONNX model: it has no output or no opset")
    return Source(path.name, model, path.parent)


def _read_folder(folder: Path) -> Source:
    if found := next((path for path in (folder / "model.onnx", folder / "onnx" / "model.onnx") if path.exists()), None):
        return _read_onnx(found)
    if not (folder / "config.json").exists():
        raise IcosaError(f"{folder} is not a checkpoint folder: it has no config.json and no model.onnx")
    try:
        config = json.loads(files.read_text(folder / "config.json"))
    except (ValueError, RecursionError) as error:
        raise IcosaError(f"{folder / 'config.json'} is not JSON: {first_line(error)}") from None
    if isinstance(config, dict) and "model_type" in config:
        return _named(_reader("hugging_face", "hf").export_folder(folder), "config.json")
    return _named(_reader().export_checkpoint(folder), "config.json")


def open_source(
    model: Any, example_inputs: Any = None, factory: str | None = None, trust: bool = False, hints: Hints = Hints()
) -> Source:
    """Loads a model of any supported kind. `trust` allows a `.pt2` file, which can run code as it loads."""
    return replace(_open(model, example_inputs, factory, trust, hints), hints=hints)


def _open(model: Any, example_inputs: Any, factory: str | None, trust: bool, hints: Hints) -> Source:
    if not isinstance(model, str | os.PathLike):
        return _named(_reader().export_module(model, example_inputs), type(model).__name__)
    path = Path(model)
    suffix = path.suffix.lower()
    if not path.exists():
        if path.as_posix().startswith(HUB):
            return _read_folder(_reader("hugging_face", "hf").download(path.as_posix().removeprefix(HUB)))
        raise IcosaError(f"cannot read {path}: no such file or folder")
    if factory:
        return _named(_reader().export_factory(path, factory), factory)
    if path.is_dir():
        return _read_folder(path)
    if suffix == ".onnx":
        return _read_onnx(path)
    if suffix == ".pt2":
        files.refuse_pointer(path)
        if not trust:
            raise IcosaError(
                f"loading {path} can run code that it holds: "
                "pass --trust (trust=True in Python) if you trust its author, or give the model as ONNX"
            )
        return _named(_reader().export_saved_program(path), path.name)
    if suffix in IR_SUFFIXES:
        text = files.read_text(path)
        try:
            return Source(path.name, with_states_by_name(parse_program(text)))
        except IcosaError as error:
            raise IcosaError(f"{path}: {error}") from None
    raise IcosaError(
        f"{path} is not a model: give an .onnx, .pt2 or .ir file, a checkpoint folder, or weights with --factory"
    )
