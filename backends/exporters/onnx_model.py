"""An artifact as an ONNX model of integer ops, with no multiply or divide."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from onnx import helper

from icosa.backends.exporters.onnx_builder import INT32, INT64, OPSET, Builder, Value, check_size
from icosa.backends.exporters.onnx_forms import FORMS
from icosa.backends.exporters.onnx_writer import Writer
from icosa.ir.artifact.container import TOKENIZER, Artifact
from icosa.ir.graph import Node, Program, next_name
from icosa.ir.ports import EXPONENT

IR_VERSION = 8  # of the ONNX format, as released with that opset
BATCH = "batch"
_FRAMING = 8  # bytes, at most, for the tag and length of a field


def _sample_shape(node: Node) -> tuple[int, ...]:
    """What follows the batch axis, which takes the place of a leading axis of 1."""
    return node.shape[node.shape[:1] == (1,) :]


def _declared(name: str, node: Node) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, INT32, [BATCH, *_sample_shape(node)])


def _output_names(program: Program) -> dict[str, str]:
    """An ONNX name stands for one tensor, so an output that is named like an input gains a suffix."""
    inputs, names = {x.name for x in program.inputs}, {}
    taken = inputs | program.outputs.keys()
    for name in program.outputs:
        names[name] = name
        while name in inputs and names[name] in taken:
            names[name] += ".out"
        taken.add(names[name])
    return names


def _scales(nodes: Mapping[str, Node], names: Mapping[str, str]) -> dict[str, Any]:
    """For each tensor but the exponents: its range, and the tensor e that gives it the value `integer * 2^e`."""
    return {
        names[name]: {"range": node.bounds, "exponent": names.get(name + EXPONENT)}
        for name, node in nodes.items()
        if not name.endswith(EXPONENT)
    }


def _metadata(artifact: Artifact, outputs: Mapping[str, str]) -> dict[str, str]:
    program = artifact.program
    inputs = {x.name: x for x in program.inputs}
    records = {
        "inputs": _scales(inputs, {name: name for name in inputs}),
        "outputs": _scales(program.outputs, outputs),
        "states": {x.name: outputs[next_name(x.name)] for x in program.states},
        "manifest": artifact.manifest,
    }
    texts = {key: json.dumps(record) for key, record in records.items()} | {"program_sha256": artifact.program_hash}
    if (tokenizer := artifact.extras.get(TOKENIZER)) is not None:
        texts["tokenizer"] = tokenizer.tobytes().decode()
    return {f"icosa.{key}": text for key, text in texts.items()}


def _unused_prefix(names: Iterable[str]) -> str:
    """More underscores than any of the names starts with."""
    return "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in names))


def _graph(program: Program, outputs: Mapping[str, str]) -> onnx.GraphProto:
    builder = Builder(_unused_prefix([*(x.name for x in program.inputs), *outputs.values()]))
    inputs = [Value(builder, node.name, INT32) for node in program.inputs]
    batch = builder.emit("Shape", inputs[:1], INT64, end=1) if inputs else builder.literal([1])
    writer = Writer(program, FORMS, batch)
    for node, x in zip(program.inputs, inputs, strict=True):
        writer.bind(node, x if _sample_shape(node) == node.shape else x.reshape(0, *node.shape))
    for name, node in program.outputs.items():
        shape = builder.literal([0, *_sample_shape(node)])
        builder.emit_named(outputs[name], "Reshape", writer.batched(node).signed(), shape)
    return builder.graph(
        [_declared(x.name, x) for x in program.inputs],
        [_declared(outputs[name], node) for name, node in program.outputs.items()],
    )


def to_onnx(artifact: Artifact) -> bytes:
    """One step of the served program, for any batch of independent streams. The same artifact gives the same bytes."""
    outputs = _output_names(artifact.program)
    graph, metadata = _graph(artifact.program, outputs), _metadata(artifact, outputs)
    parts = (*graph.node, *graph.initializer, *graph.input, *graph.output)
    sizes = [*(part.ByteSize() for part in parts), *(len(f"{key}{text}".encode()) for key, text in metadata.items())]
    check_size(sum(sizes) + _FRAMING * len(sizes))
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="icosa",
        producer_version=artifact.manifest.get("icosa", ""),
        doc_string=f"A float tensor X is served as the integers X and X{EXPONENT}, with the value X * 2^exponent.",
    )
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString(deterministic=True))
