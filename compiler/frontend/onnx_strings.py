"""Replaces each string in a graph by its position in a list, if the graph only moves, compares and looks up strings."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

UNKNOWN = -1  # stands for any string that the model does not hold
# These ops give strings if they are given strings.
_MOVES = frozenset(
    "ArrayFeatureExtractor Concat Expand Flatten Gather GatherElements Identity Reshape Slice Split Squeeze "  # noqa: SIM905
    "Tile Transpose Unsqueeze Where".split()
)
_READS = frozenset({"Equal", "LabelEncoder", "OneHotEncoder", "Shape", "Size"})
# The attribute that takes the place of each list of strings, by op.
_CLASSES = "classlabels_strings"
_AS_INTEGERS = {
    "LinearClassifier": {_CLASSES: "classlabels_ints"},
    "SVMClassifier": {_CLASSES: "classlabels_ints"},
    "TreeEnsembleClassifier": {_CLASSES: "classlabels_int64s"},
    "OneHotEncoder": {"cats_strings": "cats_int64s"},
    "LabelEncoder": {"keys_strings": "keys_int64s", "values_strings": "values_int64s"},
}


def text(stored: bytes) -> str:
    return stored.decode(errors="backslashreplace")


def _casts_to_strings(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(x.name == "to" and x.i == TensorProto.STRING for x in node.attribute)


def stored_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Yields each initialiser and each Constant node's tensor, under the name that nodes read."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from ((node.output[0], x.t) for x in node.attribute if x.name == "value")


def _string_tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, TensorProto]]:
    return ((name, x) for name, x in stored_tensors(graph) if x.data_type == TensorProto.STRING)


def _hides_strings(node: onnx.NodeProto) -> bool:
    """Whether it is a LabelEncoder whose strings are in a form other than plain lists of keys and values."""
    is_other_form = (x.name == "classes_strings" or x.t.data_type == TensorProto.STRING for x in node.attribute)
    return node.op_type == "LabelEncoder" and any(is_other_form)


def _string_values(graph: onnx.GraphProto) -> set[str] | None:
    """The names of the values that hold strings. None if some op needs their characters."""
    found = {value.name for value in graph.input if value.type.tensor_type.elem_type == TensorProto.STRING}
    found.update(name for name, _ in _string_tensors(graph))
    for node in graph.node:
        names, reads_strings = {x.name for x in node.attribute}, not found.isdisjoint(node.input)
        if reads_strings and (node.op_type in _MOVES or _casts_to_strings(node)):
            found.update(node.output)
        elif _casts_to_strings(node) or (reads_strings and node.op_type not in _READS) or _hides_strings(node):
            return None
        elif node.op_type in _AS_INTEGERS and not names.isdisjoint((_CLASSES, "values_strings")):
            found.update(node.output[:1])
    return found


def _number_attributes(node: onnx.NodeProto, positions: dict[bytes, int]) -> None:
    given, renamed = {x.name: x for x in node.attribute}, _AS_INTEGERS[node.op_type]
    numbered: dict[str, int | list[int]] = {
        renamed[name]: [positions.setdefault(x, len(positions)) for x in given[name].strings]
        for name in given
        if name in renamed
    }
    if "values_int64s" in numbered:
        default = given.get("default_string")
        numbered["default_int64"] = positions.setdefault(default.s, len(positions)) if default else UNKNOWN
    kept = [x for name, x in given.items() if name not in renamed and name not in numbered]
    replaced = onnx.NodeProto(attribute=[*kept, *(helper.make_attribute(*pair) for pair in numbered.items())])
    del node.attribute[:]
    node.attribute.extend(replaced.attribute)


def string_ports(graph: onnx.GraphProto) -> list[str]:
    """The names of the inputs and outputs that hold strings."""
    return [x.name for x in (*graph.input, *graph.output) if x.type.tensor_type.elem_type == TensorProto.STRING]


def number_strings(graph: onnx.GraphProto) -> list[str]:
    """Changes the graph, and returns the list. It starts with the class labels, in the classifier's order."""
    values = _string_values(graph)
    if not values:
        return []
    classes = (label for node in graph.node for x in node.attribute if x.name == _CLASSES for label in x.strings)
    positions = {label: position for position, label in enumerate(dict.fromkeys(classes))}
    for _, tensor in _string_tensors(graph):
        numbers = np.array([positions.setdefault(x, len(positions)) for x in tensor.string_data], np.int64)
        tensor.CopyFrom(numpy_helper.from_array(numbers.reshape(tensor.dims), tensor.name))
    for node in graph.node:
        if node.op_type in _AS_INTEGERS and any(x.name in _AS_INTEGERS[node.op_type] for x in node.attribute):
            _number_attributes(node, positions)
        elif _casts_to_strings(node):
            node.op_type = "Identity"
            del node.attribute[:]
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.name in values:
            value.type.tensor_type.elem_type = TensorProto.INT64
    return list(map(text, positions))
