"""The source ONNX model with its maps rewritten, so that ONNX Runtime can run it with other weights.

Only the few ops around a map are written from the IR. Everything else stays the user's own graph, so a fault in
importing it cannot hide in the comparison.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from icosa.geometry.icosian import icosians
from icosa.ir.graph import CONST, Node, Program, ancestors
from icosa.ir.types import F32, Array

OPSET = 18
_SAME = {
    "take_along": "GatherElements",
    "take": "Gather",
    "matmul": "MatMul",
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
}


def _kind(node: Node) -> int:
    return TensorProto.FLOAT if node.dtype == F32 else TensorProto.INT64


class _Writer:
    def __init__(self, graph: onnx.GraphProto, weights: Callable[[Node], Array]) -> None:
        self.graph, self.weights = graph, weights
        self.nodes: list[onnx.NodeProto] = []
        self.written: dict[Node, str] = {}

    def op(self, op: str, *operands: Any, results: int = 1, **attributes: Any) -> str:
        """Gives its last result. An operand is a name, or the values of a constant."""
        names = [f".icosa.{len(self.nodes)}.{i}" for i in range(results)]
        self.nodes.append(
            helper.make_node(op, [x if isinstance(x, str) else self.constant(x) for x in operands], names, **attributes)
        )
        return names[-1]

    def constant(self, values: Any) -> str:
        array = np.asarray(values, np.int64 if isinstance(values, tuple | list) else None)
        self.graph.initializer.append(numpy_helper.from_array(array, f".icosa.constant.{len(self.graph.initializer)}"))
        return str(self.graph.initializer[-1].name)

    def map(self, node: Node, x: str, route: str) -> str:
        rows, components = node.shape[0], node.attributes["components"]
        matrices = icosians.left_matrix(self.weights(node.inputs[1]).astype(np.float32))[:, :, :components]
        if node.attributes["route"] == "dynamic":
            chosen = self.op("Gather", matrices.transpose(1, 3, 0, 2).reshape(matrices.shape[1], 4, -1), route)
            y = self.op(
                "MatMul", self.op("Reshape", x, (rows, 1, -1)), self.op("Reshape", chosen, (rows, -1, node.shape[1]))
            )
        else:
            groups, fan_in = node.inputs[2].shape
            grouped = matrices.reshape(groups, -1, fan_in, components, 4).transpose(0, 2, 4, 1, 3)
            seen = self.op(
                "Reshape", self.op("Gather", self.op("Reshape", x, (rows, -1, 4)), route, axis=1), (rows, groups, -1)
            )
            y = self.op("MatMul", self.op("Transpose", seen, perm=[1, 0, 2]), grouped.reshape(groups, 4 * fan_in, -1))
            y = self.op("Transpose", y, perm=[1, 0, 2])
        return self.op("Reshape", y, node.shape)

    def write(self, node: Node) -> str:
        if node.op == CONST:
            return self.constant(node.array)
        operands = [self.value(x) for x in (node.inputs[::2] if node.op == "quaternion_map" else node.inputs)]
        given = dict(node.attributes)
        match node.op:
            case "quaternion_map":
                return self.map(node, *operands)
            case "reshape" | "broadcast":
                return self.op("Reshape" if node.op == "reshape" else "Expand", *operands, node.shape)
            case "transpose":
                return self.op("Transpose", *operands, perm=given["order"])
            case "slice":
                return self.op("Slice", *operands, *([given[name]] for name in ("start", "stop", "axis")))
            case "reduce_sum" | "reduce_max":
                return self.op(_SAME[node.op], *operands, given["axes"])
            case "top_k":
                return self.op("TopK", *operands, [given["k"]], results=2)
            case "select":
                return self.op("Where", self.op("Cast", operands[0], to=TensorProto.BOOL), *operands[1:])
            case "less" | "equal":
                return self.op("Cast", self.op(node.op.capitalize(), *operands), to=_kind(node))
            case "to_int" | "to_float":
                return self.op("Cast", *operands, to=_kind(node))
        return self.op(
            _SAME.get(node.op, "BitwiseAnd" if node.op == "and" else node.op.capitalize()), *operands, **given
        )

    def value(self, node: Node) -> str:
        for step in ancestors([node], stop=self.written):
            if step not in self.written and (step.op != CONST or step is node):
                self.written[step] = self.write(step)
        return self.written[node]


def _definitions(graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto | None, list[str]]]:
    yield None, [value.name for value in graph.input]
    yield from ((node, list(node.output)) for node in graph.node)


def graft(
    source: onnx.ModelProto, program: Program, named: Mapping[str, Node], weights: Callable[[Node], Array]
) -> onnx.ModelProto:
    """`named` gives the node of `program` for each ONNX value. Outputs that only `program` has are added."""
    version = next(entry.version for entry in source.opset_import if entry.domain in ("", "ai.onnx"))
    model = version_converter.convert_version(source, OPSET) if version < OPSET else source.__deepcopy__()
    graph, live = model.graph, set(program.nodes)
    writer, boundary = _Writer(graph, weights), set[Node]()
    mapped: set[Node] = set()
    for node, names in _definitions(graph):
        if node is not None:
            writer.nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        producer = writer.nodes[-1] if node is not None else None
        for position, name in enumerate(names):
            if (value := named.get(name)) is None or value not in live or value.op == CONST:
                continue
            if value not in boundary and any(
                x.op == "quaternion_map" and x not in boundary for x in ancestors([value], stop=boundary)
            ):
                mapped.add(value)
            if value in mapped and producer is not None:
                producer.output[position] = original = f".icosa.original.{name}"
                replacement = writer.value(value)
                writer.nodes.append(helper.make_node("CastLike", [replacement, original], [name]))
            elif value not in writer.written:
                writer.written[value] = writer.op("Cast", name, to=_kind(value))
            boundary.add(value)
    for name in program.outputs.keys() - {value.name for value in graph.output}:
        result = writer.value(program.outputs[name])
        writer.nodes.append(helper.make_node("Identity", [result], [name]))
        graph.output.append(helper.make_tensor_value_info(name, _kind(program.outputs[name]), None))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(writer.nodes)
    grafted: onnx.ModelProto = model
    return grafted
