"""A transformer as a source: its graph for the longest text, rewritten to do the work of one token at a time."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from icosa.frontend.onnx_graph import Imported
from icosa.frontend.source import Source
from icosa.frontend.tensors import graph_inputs, numpy_type
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import INPUT, Node, Program, placeholder
from icosa.ir.ops.attention import MOST_TOKENS
from icosa.ir.ports import MASK
from icosa.ir.types import Array, Shape
from icosa.lowering.obstacles import input_range
from icosa.passes.tokens.decoder import as_decoder
from icosa.passes.tokens.encoder import as_encoder
from icosa.passes.tokens.layers import TokenError

DEFAULT_LENGTH = 2048  # the longest text, if the model allows more and the user asks for nothing
_FEWEST_TOKENS = 2
type TextRun = Callable[[dict[str, Array]], dict[str, Array]]  # the model itself, on inputs of `[1, n]` for any n


@dataclass(frozen=True, kw_only=True)
class TextSource(Source):
    """Its `model` is the rewritten program. `run` is the model itself, in the framework that `runner` names."""

    imported: Imported
    run: TextRun
    runner: str

    def read(self, known: Mapping[str, Shape] | None = None) -> Imported:
        return self.imported


def read_settings(path: Path, missing: Any = None) -> Any:
    """A JSON file of a model's folder, or `missing` if there is none."""
    try:
        return json.loads(files.read_text(path)) if path.exists() else missing
    except (ValueError, RecursionError) as error:
        raise IcosaError(f"{path} is not JSON: {first_line(error)}") from None


def longest_text(asked: int | None, trained: int | None, usual: int | None = None) -> int:
    """The length to compile for. The model has positions for `trained` tokens, and may have a `usual` cut."""
    if asked is None:
        return min(x for x in (trained, usual, DEFAULT_LENGTH) if x)
    most = min(trained or MOST_TOKENS, MOST_TOKENS)
    if not isinstance(asked, int) or not _FEWEST_TOKENS <= asked <= most:
        raise IcosaError(f"--max-length is from {_FEWEST_TOKENS} to {most:,} for this model, not {asked}")
    return asked


def onnx_run(model: onnx.ModelProto, path: Path, outputs: Mapping[str, str]) -> TextRun:
    """Runs the file in ONNX Runtime, which is started on first use. `outputs` gives the file's name for each result."""
    types = {x.name: numpy_type(x) for x in graph_inputs(model.graph)}

    @cache
    def session() -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(inputs: dict[str, Array]) -> dict[str, Array]:
        try:
            results = session().run(list(outputs.values()), {name: x.astype(types[name]) for name, x in inputs.items()})
        except Exception as error:  # its errors share no base class
            raise IcosaError(f"ONNX Runtime cannot run {path.name} on a short text: {first_line(error)}") from None
        return dict(zip(outputs, results, strict=True))

    return run


def _with_ranges(program: Program) -> Program:
    """Gives each input its range now, since the rewrite hides which tables it indexes."""

    def ranged(node: Node, *_: object) -> Node | None:
        if node.op != INPUT:
            return None
        return placeholder(node.name, node.type, (0, 1) if node.name == MASK else input_range(program, node))

    return program.rewrite(program.stage, ranged)


def text_source(name: str, whole: Imported, run: TextRun, runner: str) -> TextSource:
    """`whole` reads the longest text at once. It is an encoder if it takes a mask, and otherwise a decoder."""
    program = _with_ranges(whole.program)
    if any(node.op == "opaque" for node in program.nodes):
        pass  # the rules name that op, whatever the policy
    elif any(x.name == MASK for x in program.inputs):
        program = as_encoder(program)
    else:
        try:
            program = as_decoder(program)
        except TokenError as error:
            raise IcosaError(
                f"this decoder cannot be served one token at a time: {error}. "
                "Export its step to ONNX, with each state X returned as next_X"
            ) from None
    return TextSource(name, program, imported=replace(whole, program=program, names={}), run=run, runner=runner)
