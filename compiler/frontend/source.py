"""Opens whatever the user calls a model."""

import importlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from icosa.frontend import other_formats
from icosa.frontend.input_axes import InputAxes, check_shapes, declared_shapes
from icosa.frontend.onnx_graph import Imported
from icosa.frontend.onnx_order import sort_nodes
from icosa.frontend.onnx_plain import labels_of, plain_model
from icosa.frontend.onnx_state import declare_states, state_inputs
from icosa.frontend.reading import Reading
from icosa.frontend.tensors import WeightStore, graph_inputs, ir_dtype
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Program, next_name, with_states_by_name
from icosa.ir.text import parse_program
from icosa.ir.types import I32, Array, Shape
from icosa.serving.arrays import Declared
from icosa.serving.strings import Strings

IR_SUFFIXES = (".ir", ".txt")
HUB = "hf:"
type Trial = tuple[dict[str, Array], list[Array]]  # inputs, and what the module gave for them


@dataclass(frozen=True)
class Hints:
    """What the user says of a model that its file does not."""

    shape: Mapping[str, Sequence[int]] | None = None  # fixes the dynamic axes of those inputs
    state: Mapping[str, str] | None = None  # for each input that is state, the output that holds its next value
    max_length: int | None = None  # the longest sequence or cache

    def __post_init__(self) -> None:
        for option, pairs in (("shape", self.shape), ("state", self.state)):
            if pairs is not None and not isinstance(pairs, Mapping):
                raise IcosaError(f"{option} is a dict by input name, not {type(pairs).__name__}")

    def to_json(self) -> dict[str, Any]:
        shapes = {name: list(map(int, sizes)) for name, sizes in (self.shape or {}).items()}
        return {"shape": shapes, "state": dict(self.state or {}), "max_length": self.max_length}

    def or_recorded(self, manifest: Mapping[str, Any]) -> Hints:
        """Adds the hints that an artifact was compiled with. Any that are given again must agree with them."""
        if "hints" not in manifest:
            return self
        recorded = Hints(**manifest["hints"])
        for name, following in (self.state or {}).items():
            if (recorded.state or {}).get(name, next_name(name)) != following or name not in manifest["states"]:
                raise IcosaError(f"the artifact was not compiled with --state {name}={following}: leave that out")
        for name, sizes in (self.shape or {}).items():
            port = (manifest["inputs"] | manifest["states"]).get(name)
            if port and not np.array_equal(sizes, port["shape"]):
                raise IcosaError(f"the artifact takes {name} as {port['shape']}: leave out --shape")
        if recorded.max_length and self.max_length not in (None, recorded.max_length):
            raise IcosaError(f"the artifact was compiled with --max-length {recorded.max_length}: leave that out")
        shapes = {**(self.shape or {}), **(recorded.shape or {})}
        return Hints(shapes, recorded.state, self.max_length or recorded.max_length)


@dataclass(frozen=True)
class Source:
    """A float model: ONNX, or a program parsed from IR text."""

    name: str
    model: onnx.ModelProto | Program
    store: WeightStore = Path()  # where any external weights lie
    trial: Trial | None = None  # if it came from a module
    hints: Hints = Hints()

    @property
    def input_shapes(self) -> dict[str, Declared]:
        """The shape that the file declares for each input, or that `--shape` gives it."""
        if isinstance(self.model, Program):
            return {x.name: x.shape for x in self.model.inputs}
        return declared_shapes(self.model.graph) | dict(self.hints.shape or {})

    @property
    def data_shapes(self) -> dict[str, Declared]:
        """Those of the inputs that data must give, which are all but the state."""
        model = self.model
        states = {x.name for x in model.states} if isinstance(model, Program) else state_inputs(model.graph, ())
        return {name: sizes for name, sizes in self.input_shapes.items() if name not in states}

    @property
    def strings(self) -> Strings:
        if isinstance(self.model, Program):
            return Strings()
        return Strings.of(labels_of(self.model), self.model.graph.output[0].name)

    @property
    def takes_tokens(self) -> bool:
        """Whether it has one input besides its state, of one integer a row, as a language model has."""
        shapes = self.data_shapes
        if isinstance(self.model, Program):
            dtypes = [x.dtype for x in self.model.inputs if x.name in shapes]
        else:
            dtypes = [
                ir_dtype(x.type.tensor_type.elem_type) for x in graph_inputs(self.model.graph) if x.name in shapes
            ]
        return dtypes == [I32] and all(n in (None, 1) for sizes in shapes.values() for n in sizes[1:])

    def reading(self, model: onnx.ModelProto, known: Mapping[str, Shape]) -> Reading:
        """`model` is this source's own, or a variant of it with the same inputs and outputs."""
        inputs = InputAxes(model.graph, self.hints.shape or {}, known)
        return Reading(self.name, model, self.store, inputs, state_inputs(model.graph, known), self.hints.state or {})

    def read(self, known: Mapping[str, Shape] | None = None) -> Imported:
        """Imports float IR for one row.

        Dynamic sizes come from `--shape` and from `known`, the shapes of the data. If that is None, they are guessed.
        """
        if isinstance(self.model, Program):
            return Imported(self.model, [], {})
        reading = self.reading(self.model, known or {})
        read = reading.with_guessed_sizes() if known is None else reading.with_known_sizes()
        reading.check_states(read)
        return read


def _reader(module: str = "torch_export", extra: str = "torch") -> Any:
    try:
        importlib.import_module("onnxscript")
        return importlib.import_module(f"icosa.frontend.{module}")
    except ImportError as error:
        raise IcosaError(f"reading this model needs {error.name}: install icosa with its {extra} extra") from None


def _named(source: Source, name: str) -> Source:
    return replace(source, name=name)


def _read_onnx(path: Path, hints: Hints) -> Source:
    files.refuse_pointer(path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError, ValueError) as error:
        fault = other_formats.advice(path) or f"{path} is not a whole ONNX model: {first_line(error)}"
        raise IcosaError(fault) from None
    if not model.graph.output or not model.opset_import:
        raise IcosaError(f"{path} is not a whole ONNX model: it has no output or no opset")
    sort_nodes(model)
    from icosa.frontend import onnx_decoders, onnx_encoders  # which build on this module

    if onnx_decoders.is_decoder(model) and not hints.shape and not hints.state:
        return onnx_decoders.read_decoder(model, path, hints.max_length)
    if onnx_encoders.is_encoder(model) and hints.max_length is not None and not hints.shape:
        return onnx_encoders.read_encoder(model, path, hints.max_length)
    return Source(path.name, plain_model(model), path.parent)


def _read_folder(folder: Path, hints: Hints) -> Source:
    found = next((path for path in (folder / "model.onnx", folder / "onnx" / "model.onnx") if path.exists()), None)
    is_pooled = (folder / "modules.json").exists() and any(folder.glob("*.safetensors"))  # which its ONNX file is not
    if found and not is_pooled:
        return _read_onnx(found, hints)
    if not (folder / "config.json").exists():
        fault = f"{folder} is not a checkpoint folder: it has no config.json and no model.onnx"
        raise IcosaError(other_formats.advice(folder) or fault)
    try:
        config = json.loads(files.read_text(folder / "config.json"))
    except (ValueError, RecursionError) as error:
        raise IcosaError(f"{folder / 'config.json'} is not JSON: {first_line(error)}") from None
    if isinstance(config, dict) and "model_type" in config:
        return _named(_reader("hugging_face", "hf").export_folder(folder, hints.max_length), "config.json")
    return _named(_reader().export_checkpoint(folder), "config.json")


def open_source(
    model: Any, example_inputs: Any = None, factory: str | None = None, trust: bool = False, hints: Hints = Hints()
) -> Source:
    """Loads a model of any supported kind. `trust` allows a `.pt2` file, which can run code as it loads."""
    source = _open(model, example_inputs, factory, trust, hints)
    check_shapes(source.input_shapes, hints.shape or {})
    if hints.state:
        if isinstance(source.model, Program):
            raise IcosaError("--state does not apply to IR text: name the output that feeds input X next_X")
        declare_states(source.model.graph, hints.state)
    return replace(source, hints=hints)


def _open(model: Any, example_inputs: Any, factory: str | None, trust: bool, hints: Hints) -> Source:
    if not isinstance(model, str | os.PathLike):
        return _named(_reader().export_module(model, example_inputs), type(model).__name__)
    path = Path(model)
    suffix = path.suffix.lower()
    if not path.exists():
        if path.as_posix().startswith(HUB):
            return _read_folder(_reader("hugging_face", "hf").download(path.as_posix().removeprefix(HUB)), hints)
        raise IcosaError(f"cannot read {path}: no such file or folder")
    if factory:
        return _named(_reader().export_factory(path, factory), factory)
    if path.is_dir():
        return _read_folder(path, hints)
    if suffix == ".onnx":
        return _read_onnx(path, hints)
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
        other_formats.advice(path)
        or f"{path} is not a model: give an .onnx, .pt2 or .ir file, a checkpoint folder, or weights with --factory"
    )
