"""An ONNX decoder that takes `past_key_values`. With an empty past, it is a causal model of a whole text."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from icosa.frontend.onnx_graph import import_model
from icosa.frontend.tensors import declared_shape, graph_inputs, numpy_type
from icosa.frontend.text_models import TextSource, longest_text, onnx_run, read_settings, text_source
from icosa.ir.errors import IcosaError
from icosa.ir.graph import INPUT, Node, Program, constant
from icosa.ir.ports import MASK, TOKENS
from icosa.ir.types import Array

_PAST, _POSITIONS, _SCORES = "past_key_values", "position_ids", "logits"


def is_decoder(model: onnx.ModelProto) -> bool:
    """Whether it takes tokens and a past of any length, and nothing else that a caller must choose."""
    inputs = {x.name: x for x in graph_inputs(model.graph)}
    past = {name for name, x in inputs.items() if name.startswith(_PAST) and None in declared_shape(x)[1:]}
    return bool(past) and inputs.keys() - past - {MASK, _POSITIONS} == {TOKENS}


def _other_inputs(model: onnx.ModelProto, length: int) -> dict[str, Array]:
    """What it is given beside a text of `length` tokens."""
    values = {}
    for x in graph_inputs(model.graph):
        if x.name.startswith(_PAST):
            values[x.name] = np.zeros([1, *(size or 0 for size in declared_shape(x)[1:])], numpy_type(x))
        elif x.name != TOKENS:
            values[x.name] = (np.ones(length) if x.name == MASK else np.arange(length))[None].astype(numpy_type(x))
    return values


def _trained_length(path: Path) -> int | None:
    """From the configuration beside the file, or beside its `onnx` folder."""
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent
    config = read_settings(folder / "config.json")
    limits = map(config.get, ("max_position_embeddings", "n_positions")) if isinstance(config, dict) else ()
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def read_decoder(model: onnx.ModelProto, path: Path, max_length: int | None) -> TextSource:
    length = longest_text(max_length, _trained_length(path))
    given = _other_inputs(model, length)
    names = [x.name for x in model.graph.output]
    scores = _SCORES if _SCORES in names else names[0]

    def bound(node: Node, *_: object) -> Node | None:
        return constant(given[node.name], dtype=node.dtype) if node.op == INPUT and node.name in given else None

    try:
        shapes = {TOKENS: (1, length)} | {name: x.shape for name, x in given.items()}
        whole = import_model(model, shapes, (), path.name, path.parent)
        needed = Program(whole.program.stage, whole.program.inputs, {_SCORES: whole.program.outputs[scores]})
        program = needed.rewrite(needed.stage, bound)
    except IcosaError as error:
        raise IcosaError(f"{error}. If the model has fewer than {length:,} positions, give --max-length") from None
    program = Program(program.stage, tuple(x for x in program.inputs if x.op == INPUT), program.outputs)

    run_file = onnx_run(model, path, {_SCORES: scores})

    def run(inputs: dict[str, Array]) -> dict[str, Array]:
        return run_file(inputs | _other_inputs(model, inputs[TOKENS].size))

    return text_source(path.name, replace(whole, program=program), run, "ONNX Runtime")
