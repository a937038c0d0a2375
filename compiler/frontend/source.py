"""Opens whatever the user calls a model."""

import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from icosa.frontend.onnx_graph import declared_shape, graph_inputs, import_model
from icosa.ir import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Program
from icosa.ir.text import parse_program
from icosa.ir.types import Shape

IR_SUFFIXES = (".ir", ".txt")
_STAND_IN_SIZE = 16  # of a dynamic axis other than the batch, when the model is only being read


@dataclass(frozen=True)
class Source:
    """A float model: ONNX, or a program parsed from IR text."""

    name: str
    model: onnx.ModelProto | Program

    @property
    def batched(self) -> bool:
        """Whether every input has a dynamic leading axis."""
        inputs = [] if isinstance(self.model, Program) else graph_inputs(self.model.graph)
        return bool(inputs) and all(declared_shape(value)[:1] == [None] for value in inputs)

    def program(self, known: Mapping[str, Shape] | None = None, batch: int = 1) -> Program:
        """Float IR for `batch` samples. Other dynamic sizes come from `known` shapes, or with None from a stand-in."""
        if isinstance(self.model, Program):
            return self.model
        shapes = {}
        for value in graph_inputs(self.model.graph):
            dims = declared_shape(value)
            if not value.type.tensor_type.HasField("shape"):
                raise IcosaError(f"input {value.name} of {self.name} has no declared shape")
            example = (_STAND_IN_SIZE,) * len(dims) if known is None else known.get(value.name, ())
            if None in dims[1:] and len(example) != len(dims):
                raise IcosaError(
                    f"input {value.name} has a dynamic axis besides the batch: "
                    "give .npz data that fixes its size, or export the model with that size fixed"
                )
            shapes[value.name] = tuple(n or (example[axis] if axis else batch) for axis, n in enumerate(dims))
        return import_model(self.model, shapes, self.name)


def _torch_export() -> Any:
    try:
        importlib.import_module("onnxscript")
        return importlib.import_module("icosa.frontend.torch_export")
    except ImportError as error:
        raise IcosaError(f"reading this model needs {error.name}: install icosa with its torch extra") from None


def _read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise IcosaError(f"{path} is not a whole ONNX model: {first_line(error)}") from None
    if not model.graph.output or not model.opset_import:
        raise IcosaError(f"{path} is not a whole ONNX model: it has no output or no opset")
    return model


def open_source(model: Any, example_inputs: Any = None, factory: str | None = None) -> Source:
    if not isinstance(model, str | os.PathLike):
        return Source(type(model).__name__, _torch_export().export_module(model, example_inputs))
    path = Path(model)
    name, suffix = path.resolve().name, path.suffix.lower()
    if not path.exists():
        raise IcosaError(f"cannot read {path}: no such file or folder")
    if factory:
        return Source(name, _torch_export().export_factory(path, factory))
    if path.is_dir():
        if (path / "model.onnx").exists():
            return Source("model.onnx", _read_onnx(path / "model.onnx"))
        if missing := [part for part in ("config.json", "model.safetensors") if not (path / part).exists()]:
            raise IcosaError(f"{path} is not a checkpoint folder: it has no {missing[0]} and no model.onnx")
        return Source("config.json", _torch_export().export_checkpoint(path))
    if suffix == ".onnx":
        return Source(name, _read_onnx(path))
    if suffix == ".pt2":
        return Source(name, _torch_export().export_saved_program(path))
    if suffix in IR_SUFFIXES:
        text = files.read_text(path)
        try:
            return Source(name, parse_program(text))
        except IcosaError as error:
            raise IcosaError(f"{path}: {error}") from None
    raise IcosaError(
        f"{path} is not a model: give an .onnx, .pt2 or .ir file, a checkpoint folder, or weights with --factory"
    )
