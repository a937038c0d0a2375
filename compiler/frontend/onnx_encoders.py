"""An ONNX encoder that takes tokens and a mask of any length, served for any length up to `--max-length`."""

from dataclasses import replace
from pathlib import Path

import onnx

from icosa.frontend.onnx_graph import import_model
from icosa.frontend.tensors import declared_shape, graph_inputs
from icosa.frontend.text_models import TextSource, longest_text, onnx_run, text_source
from icosa.ir import build
from icosa.ir.graph import Node, Program, make
from icosa.ir.ports import MASK, TOKEN_TYPES, TOKENS
from icosa.ir.types import F32


def is_encoder(model: onnx.ModelProto) -> bool:
    shapes = {x.name: declared_shape(x) for x in graph_inputs(model.graph)}
    return shapes.keys() - {TOKEN_TYPES} == {TOKENS, MASK} and all(shape[1:] == [None] for shape in shapes.values())


def read_encoder(model: onnx.ModelProto, path: Path, max_length: int) -> TextSource:
    length = longest_text(max_length, None)
    shapes = {x.name: (1, length) for x in graph_inputs(model.graph)}
    whole = import_model(model, shapes, (), path.name, path.parent)
    (mask,) = (x for x in whole.program.inputs if x.name == MASK)
    sizes = {x.name: declared_shape(x) for x in model.graph.output}

    def without_padding(name: str, y: Node) -> Node:
        if y.shape[:2] != mask.shape or any(sizes[name][1:2]):
            return y
        shown = build.reshape(mask, *mask.shape, *(1,) * (len(y.shape) - 2))
        return y * (make("to_float", shown) if y.dtype == F32 else shown)

    outputs = {name: without_padding(name, y) for name, y in whole.program.outputs.items()}
    program = Program(whole.program.stage, whole.program.inputs, outputs)
    run = onnx_run(model, path, {name: name for name in outputs})
    return text_source(path.name, replace(whole, program=program), run, "ONNX Runtime")
