"""Function bodies: a model's own, and those by which ONNX defines its composite ops."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto, helper

from icosa.frontend.converters import UnsupportedError
from icosa.ir.errors import first_line
from icosa.ir.graph import Node, constant
from icosa.ir.types import F32

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def _type(x: Any) -> bytes:
    if not isinstance(x, Node):
        return b""
    flags = x.proven is not None and x.bounds[0] >= 0 and x.bounds[1] <= 1  # the IR has no booleans of its own
    kind = TensorProto.FLOAT if x.dtype == F32 else TensorProto.BOOL if flags else TensorProto.INT64
    return bytes(helper.make_tensor_type_proto(kind, x.shape).SerializeToString())


def schema_function(node: onnx.NodeProto, operands: Sequence[Any], version: int, domain: str) -> onnx.FunctionProto:
    """The body of a standard op, with its attributes' defaults."""
    schema: Any = onnx.defs.get_schema(node.op_type, version, domain)
    body = b""
    try:
        if versions := schema.function_opset_versions:
            body = schema.get_function_with_opset_version(min(versions))
        elif versions := schema.context_dependent_function_opset_versions:
            call = node.SerializeToString(), list(map(_type, operands))
            body = schema.get_context_dependent_function_with_opset_version(min(versions), *call)
    except (onnx.shape_inference.InferenceError, RuntimeError) as error:
        raise UnsupportedError(first_line(error)) from None
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise UnsupportedError()
    function.attribute_proto.extend(attribute.default_value for attribute in schema.attributes.values())
    return function


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
            elif attribute.type == AttributeProto.GRAPH:
                _bind(attribute.g.node, given)


def bound_body(function: onnx.FunctionProto, call: onnx.NodeProto) -> Sequence[onnx.NodeProto]:
    """The function's nodes, with the caller's attributes in place of references to them."""
    body: Sequence[onnx.NodeProto] = onnx.FunctionProto(node=function.node).node
    _bind(
        body,
        {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute) if attribute.type},
    )
    return body


def evaluate_constants(node: onnx.NodeProto, operands: Sequence[Any], opset: int) -> list[Node] | None:
    """Folds a node whose operands are all constant, with ONNX's own evaluator."""
    known = all(x is None or (isinstance(x, Node) and x.data is not None) for x in operands)
    if not known or node.op_type.startswith(_RANDOM) or node.domain:
        return None
    from onnx.reference import ReferenceEvaluator

    feeds = {name: x.array for name, x in zip(node.input, operands, strict=True) if name}
    name = max(filter(None, operands), key=lambda x: x.size, default=constant(0)).name
    try:
        return [constant(result, name) for result in ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)]
    except RuntimeError, TypeError, ValueError, ImportError:
        return None
