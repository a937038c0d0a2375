"""The source ONNX model with its maps rewritten, so that ONNX Runtime can run it with other weights.

Only the few ops around a map are written from the IR, or the whole loop if the map is in one. Everything else stays
the user's own graph, so a fault in importing it cannot hide in the comparison.
"""

import copy
from collections.abc import Callable, Mapping

import onnx
from onnx import helper, version_converter

from icosa.backends.exporters import onnx_maps
from icosa.backends.exporters.onnx_builder import OPSET, Builder, Value
from icosa.backends.exporters.onnx_forms import FORMS
from icosa.backends.exporters.onnx_writer import Writer, element_type
from icosa.ir.graph import CONST, Node, Program, ancestors
from icosa.ir.types import Array

type Weights = Callable[[Node], Array]  # given a map's weights, the values to run it with

_PREFIX = ".icosa."  # of every name that is added to the source's


class _Graft:
    """Copies the source's nodes in order. Each value that a map has just gone into is replaced by one from the IR."""

    def __init__(self, program: Program, named: Mapping[str, Node], weights: Weights) -> None:
        def quaternion_map(writer: Writer, node: Node) -> Value:
            return onnx_maps.quaternion_map(writer, node, weights(node.weights))

        self.builder = Builder(_PREFIX)
        self._writer = Writer(program, FORMS | {"quaternion_map": quaternion_map}, batch=self.builder.literal([1]))
        live = {node for node in program.nodes if node.op != CONST}
        self._named = {name: node for name, node in {**named, **program.outputs}.items() if node in live}
        self._seen: set[Node] = set()  # the nodes that have had a name in the source so far
        self._replaced: set[Node] = set()
        for node in program.inputs:
            self._use_source(node, node.name)

    def copy_node(self, source: onnx.NodeProto) -> None:
        producer = copy.deepcopy(source)
        self.builder.nodes.append(producer)
        for position, name in enumerate(source.output):
            if (node := self._named.get(name)) is None:
                continue
            if node in self._replaced or self._follows_new_map(node):
                original = self.builder.parameter(onnx.TensorProto.UNDEFINED)  # it now only gives its type
                producer.output[position] = original.name
                self.builder.emit_named(name, "CastLike", self._from_ir(node), original)
                self._replaced.add(node)
                self._seen.add(node)
            else:
                self._use_source(node, name)

    def add_output(self, name: str, node: Node) -> onnx.ValueInfoProto:
        self.builder.emit_named(name, "Identity", self._from_ir(node))
        return helper.make_tensor_value_info(name, element_type(node), None)

    def _follows_new_map(self, node: Node) -> bool:
        """Whether a map lies between the node and the source's earlier values."""
        return any(x.op == "quaternion_map" and x not in self._seen for x in ancestors([node], stop=self._seen))

    def _use_source(self, node: Node, name: str) -> None:
        """Lets the writer read the node from the source's own value, as a batch of one."""
        if not self._writer.has(node):
            value = Value(self.builder, name, onnx.TensorProto.UNDEFINED)
            self._writer.bind(node, value.convert(element_type(node)).reshape(1, *node.shape))
        self._seen.add(node)

    def _from_ir(self, node: Node) -> Value:
        return self._writer.batched(node).signed().reshape(*node.shape)


def graft(source: onnx.ModelProto, program: Program, named: Mapping[str, Node], weights: Weights) -> onnx.ModelProto:
    """`named` gives the node of `program` for each ONNX value. Outputs that only `program` has are added."""
    version = next(entry.version for entry in source.opset_import if entry.domain in ("", "ai.onnx"))
    model = version_converter.convert_version(source, OPSET) if version < OPSET else copy.deepcopy(source)
    graph, grafted = model.graph, _Graft(program, named, weights)
    for node in graph.node:
        grafted.copy_node(node)
    own_outputs = {value.name for value in graph.output}
    graph.output.extend(grafted.add_output(name, x) for name, x in program.outputs.items() if name not in own_outputs)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(grafted.builder.nodes)
    graph.initializer.extend(grafted.builder.tensors)
    return model
