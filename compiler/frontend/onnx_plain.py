"""Rewrites a model so that it holds only tensors of numbers, and ops that both icosa and ONNX Runtime can run.

A ZipMap's output becomes the tensor of scores that it wraps. A string becomes its position in one list of the model's
strings. QONNX's ops become the standard ops that define them.
"""

import json
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from icosa.frontend.onnx_qonnx import with_standard_quantisers
from icosa.frontend.onnx_strings import number_strings, string_ports, text
from icosa.ir.types import Array

_LABELS = "icosa.labels"  # the key of the metadata that records what was replaced
_ANY_RANGE: tuple[Array, Array] = np.array(1 / 16, np.float32), np.array(128, np.uint8)  # a scale and a zero point


def _unzip_maps(graph: onnx.GraphProto) -> dict[str, list[Any]]:
    """Replaces each ZipMap that gives an output. Returns the keys of each, which now name that output's columns."""
    columns, outputs = {}, {value.name: value for value in graph.output}
    for node in graph.node:
        if (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap") and node.output and node.output[0] in outputs:
            name = node.output[0]
            columns[name] = [key for x in node.attribute for key in (*x.ints, *(text(s) for s in x.strings))]
            outputs[name].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, len(columns[name])]))
            node.domain, node.op_type = "", "Identity"
            del node.attribute[:]
    return columns


def plain_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """The rewritten model. `model` itself may be changed."""
    ports, strings = string_ports(model.graph), number_strings(model.graph)
    columns = _unzip_maps(model.graph)
    if columns and not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    model = with_standard_quantisers(model)
    kept = {entry.key: entry.value for entry in model.metadata_props if entry.key != _LABELS}
    labels = {"strings": strings, "string_ports": ports if strings else [], "columns": columns}
    record = {_LABELS: json.dumps(labels)} if strings or columns else {}
    helper.set_model_props(model, kept | record)
    return model


def with_fixed_ranges(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy in which no DynamicQuantizeLinear looks at its input's range, or None if the model has no such op.

    That range spans the batch, so a row's rounding depends on its neighbours. Serving rounds each row as if it were
    alone, and the copy shows whether anything else mixes rows.
    """
    if not any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.node):
        return None
    copy: onnx.ModelProto = onnx.ModelProto.FromString(model.SerializeToString())
    for node in copy.graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            _, *parameters = node.output
            copy.graph.initializer.extend(
                numpy_helper.from_array(*x) for x in zip(_ANY_RANGE, parameters, strict=False)
            )
            node.op_type = "QuantizeLinear"
            node.input.extend(parameters)
            del node.output[1:]
    return copy


def labels_of(model: object) -> dict[str, Any] | None:
    """What `plain_model` replaced, if anything: the `strings`, their ports, and the classes of outputs' `columns`."""
    entries = model.metadata_props if isinstance(model, onnx.ModelProto) else []
    return next((json.loads(entry.value) for entry in entries if entry.key == _LABELS), None)
