"""Walks an ONNX graph into float IR with static shapes, for one sample where the batch is dynamic."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from icosa.frontend import onnx_arithmetic, onnx_contraction, onnx_layout  # noqa: F401 (they fill CONVERTERS)
from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError
from icosa.frontend.locations import locate
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Node, Program, at, constant, make, placeholder
from icosa.ir.types import F32, I32, Array, Shape, Type

INTEGER_INPUT_LIMIT = 1 << 24
MAX_NESTING = 32
_STANDARD = ("", "ai.onnx")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
Scope = MutableMapping[str, Any]


def numpy_type(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    kind = value.type.tensor_type.elem_type
    if kind in (TensorProto.UNDEFINED, TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        raise IcosaError(f"{value.name} is not a tensor of real numbers")
    return helper.tensor_dtype_to_np_dtype(kind)


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    """None marks a dynamic size."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _input(value: onnx.ValueInfoProto, shape: Shape) -> Node:
    dtype = numpy_type(value)
    if dtype.kind not in "biu":
        return placeholder(value.name, Type(F32, shape))
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return placeholder(value.name, Type(I32, shape), (max(low, -INTEGER_INPUT_LIMIT), min(high, INTEGER_INPUT_LIMIT)))


def _array(tensor: TensorProto) -> Array:
    try:
        array = numpy_helper.to_array(tensor)
        array = array if array.dtype.kind in "biu" else constant(array).array
    except (ValueError, TypeError, KeyError) as error:
        raise IcosaError(f"cannot read the weights {tensor.name}: {first_line(error)}") from None
    if np.isnan(array).any():
        raise IcosaError(f"the weights {tensor.name or 'of a Constant node'} contain NaN")
    return array


def _attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return _array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _element_type(x: Node) -> int:
    return TensorProto.FLOAT if x.dtype == F32 else TensorProto.INT64


class _Importer:
    def __init__(self, model: onnx.ModelProto, file: str) -> None:
        self.file, self.depth = file, 0
        self.declared = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.uncertain: set[Node] = set()  # values whose shapes follow from a guess

    def graph(self, graph: onnx.GraphProto, scope: Scope, opset: int) -> list[Any]:
        scope.update({tensor.name: constant(_array(tensor), tensor.name) for tensor in graph.initializer})
        return self.nodes(graph.node, scope, opset, [value.name for value in graph.output], located=True)

    def nodes(
        self, nodes: Iterable[onnx.NodeProto], scope: Scope, opset: int, results: list[str], located: bool
    ) -> list[Any]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise IcosaError(f"functions and subgraphs are nested more than {MAX_NESTING} deep")
        for node in nodes:
            if located:
                with at(locate(node, self.file)):
                    self.node(node, scope, opset)
            else:
                self.node(node, scope, opset)
        self.depth -= 1
        return [self.look_up(name, scope) for name in results]

    def look_up(self, name: str, scope: Scope) -> Any:
        if name and name not in scope:
            raise IcosaError(f"{self.file} reads {name}, which nothing defines")
        return scope.get(name)

    def node(self, node: onnx.NodeProto, scope: Scope, opset: int) -> None:
        operands = [self.look_up(name, scope) for name in node.input]
        tensors = [x for x in operands if isinstance(x, Node)]
        guessing = not self.uncertain.isdisjoint(tensors)
        try:
            results = self.convert(node, operands, scope, opset)
        except UnsupportedError as error:
            results = self.opaque(
                node, tensors, f"{node.op_type} ({error})", "inherited" if guessing else "unsupported"
            )
        except (IcosaError, ValueError, IndexError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
            if not guessing:
                raise IcosaError(f"{node.op_type} node {node.name or node.output[0]}: {first_line(error)}") from None
            results = self.opaque(node, tensors, node.op_type, "inherited")
        results = [results] if isinstance(results, Node) else results
        if guessing:
            self.uncertain.update(x for x in results if isinstance(x, Node))
        scope.update((name, x) for name, x in zip(node.output, results, strict=False) if name)

    def convert(self, node: onnx.NodeProto, operands: list[Any], scope: Scope, opset: int) -> Node | Sequence[Any]:
        tensors = [x for x in operands if isinstance(x, Node)]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self.expand(function, node, operands, function.attribute_proto, opset)
        if node.domain not in _STANDARD or not onnx.defs.has(node.op_type, opset):
            return self.opaque(node, tensors, f"{node.domain}::{node.op_type}".lstrip(":"), "unknown")
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        known = all(x is None or (isinstance(x, Node) and x.data is not None) for x in operands)
        if node.op_type == "If" and known:
            branch = attributes["then_branch" if operands[0].array.item() else "else_branch"]
            return self.graph(branch, ChainMap({}, scope), opset)
        if any(attribute.type == AttributeProto.GRAPH for attribute in node.attribute):
            return self.opaque(node, tensors, node.op_type, "unknown")
        try:
            if node.op_type in CONVERTERS:
                return CONVERTERS[node.op_type](Call(node.op_type, opset, operands, attributes, len(node.output)))
            return self.composite(node, operands, opset)
        except UnsupportedError:
            if not known or node.op_type.startswith(_RANDOM):
                raise
            return _evaluate(node, operands, opset)

    def composite(self, node: onnx.NodeProto, operands: list[Any], opset: int) -> Sequence[Any]:
        """Expands a standard op by the function body in its schema."""
        schema: Any = onnx.defs.get_schema(node.op_type, opset)
        if node.op_type == "Range":
            start, stop, step = (x.array.item() if x.data is not None else 1 for x in operands)
            Type(I32, (max(0, (stop - start) // step),))  # refuses a range over the size limit
            raise UnsupportedError("bounds that depend on the data")
        if versions := schema.function_opset_versions:
            body = schema.get_function_with_opset_version(min(versions))
        elif versions := schema.context_dependent_function_opset_versions:
            types = [
                helper.make_tensor_type_proto(_element_type(x), x.shape) if x else onnx.TypeProto() for x in operands
            ]
            body = schema.get_context_dependent_function_with_opset_version(
                min(versions), node.SerializeToString(), [type_.SerializeToString() for type_ in types]
            )
        else:
            raise UnsupportedError("icosa has no lowering for it")
        defaults = [attribute.default_value for attribute in schema.attributes.values()]
        return self.expand(onnx.FunctionProto.FromString(body), node, operands, defaults, min(versions))

    def expand(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        operands: list[Any],
        defaults: Iterable[AttributeProto],
        opset: int,
    ) -> list[Any]:
        given = {attribute.name: attribute for attribute in (*defaults, *call.attribute) if attribute.type}
        body = [_bind(node, given) for node in function.node]
        scope = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        results = list(function.output)[: len(call.output)]
        return self.nodes(body, scope, _opset(function, opset), results, located=False)

    def opaque(self, node: onnx.NodeProto, operands: list[Node], name: str, reason: str) -> list[Node]:
        """Stand-ins for a node's results, so that the rest of the graph is still judged."""
        results = []
        for output in node.output:
            type_ = operands[0].type if operands else Type(F32, ())
            value = self.declared.get(output)
            certain = value is not None and value.type.tensor_type.HasField("shape")
            if value is not None and certain:
                dims = declared_shape(value)
                certain = None not in dims[1:]
                type_ = Type(I32 if numpy_type(value).kind in "biu" else F32, tuple(n or 1 for n in dims))
            results.append(make("opaque", *operands, name=name, reason=reason, dtype=type_.dtype, shape=type_.shape))
            if not certain:
                self.uncertain.add(results[-1])
        return results


def _bind(node: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    """A node of a function body, with the caller's attributes in place of references to them."""
    bound = helper.make_node(
        node.op_type, node.input, node.output, node.name, domain=node.domain, overload=node.overload
    )
    for attribute in node.attribute:
        if not attribute.ref_attr_name or attribute.ref_attr_name in given:
            bound.attribute.append(given.get(attribute.ref_attr_name, attribute))
            bound.attribute[-1].name = attribute.name
    return bound


def _evaluate(node: onnx.NodeProto, operands: list[Any], opset: int) -> list[Node]:
    """Folds a node whose operands are all constant, with ONNX's own evaluator."""
    from onnx.reference import ReferenceEvaluator

    feeds = {name: x.array for name, x in zip(node.input, operands, strict=True) if name}
    try:
        results = ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)
    except RuntimeError as error:
        raise UnsupportedError(first_line(error)) from None
    name = max((x for x in operands if x), key=lambda x: x.size, default=constant(0)).name
    return [constant(result, name) for result in results]


def _opset(owner: onnx.ModelProto | onnx.FunctionProto, default: int) -> int:
    return next((entry.version for entry in owner.opset_import if entry.domain in _STANDARD), default)


def import_model(model: onnx.ModelProto, shapes: Mapping[str, Shape], file: str) -> Program:
    """`shapes` gives every input's static shape. `file` names the model in the locations of nodes that have none."""
    inputs = {value.name: _input(value, shapes[value.name]) for value in graph_inputs(model.graph)}
    results = _Importer(model, file).graph(model.graph, dict(inputs), _opset(model, onnx.defs.onnx_opset_version()))
    outputs = {value.name: x for value, x in zip(model.graph.output, results, strict=True)}
    for name, x in outputs.items():
        if not isinstance(x, Node):
            raise IcosaError(f"output {name} is not a tensor")
    return Program("import", tuple(inputs.values()), outputs)
