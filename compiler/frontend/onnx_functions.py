"""Function bodies: a model's own, and those by which ONNX defines its composite ops."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper

from icosa.frontend.converters import UnsupportedError, unread_attributes
from icosa.frontend.onnx_types import ElementTypes
from icosa.frontend.tensors import NOT_REAL, ir_dtype
from icosa.ir.errors import first_line
from icosa.ir.graph import Node, constant
from icosa.ir.types import F32

_RANDOM = ("Random", "Bernoulli", "Dropout", "Multinomial")


def _kind(x: Node, types: ElementTypes) -> int:
    return types.of(x) or (TensorProto.FLOAT if x.dtype == F32 else TensorProto.INT64)


def _type(x: Any, types: ElementTypes) -> bytes:
    if not isinstance(x, Node):
        return b""
    return bytes(helper.make_tensor_type_proto(_kind(x, types), x.shape).SerializeToString())


def schema_function(
    node: onnx.NodeProto, operands: Sequence[Any], types: ElementTypes, version: int, domain: str
) -> onnx.FunctionProto:
    """The body of a standard op, with its attributes' defaults."""
    schema: Any = onnx.defs.get_schema(node.op_type, version, domain)
    if unknown := {attribute.name for attribute in node.attribute} - schema.attributes.keys():
        raise unread_attributes(unknown, reads=operands)
    body = b""
    try:
        if versions := schema.function_opset_versions:
            body = schema.get_function_with_opset_version(min(versions))
        elif versions := schema.context_dependent_function_opset_versions:
            call = node.SerializeToString(), [_type(x, types) for x in operands]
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


def _typed_constant(value: Any, name: str, types: ElementTypes) -> Node:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError("it is no tensor")
    if (kind := helper.np_dtype_to_tensor_dtype(value.dtype)) in NOT_REAL:
        raise TypeError("it holds no real numbers")
    return types.assign(constant(value, name, ir_dtype(kind)), kind)


def evaluate_constants(
    node: onnx.NodeProto, operands: Sequence[Any], types: ElementTypes, opset: int
) -> list[Node] | None:
    """Folds a node whose operands are all constant, with ONNX's own evaluator."""
    known = all(x is None or (isinstance(x, Node) and x.data is not None) for x in operands)
    if not known or node.op_type.startswith(_RANDOM) or node.domain:
        return None
    from onnx.reference import ReferenceEvaluator

    feeds = {
        name: x.array.astype(helper.tensor_dtype_to_np_dtype(_kind(x, types)), copy=False)
        for name, x in zip(node.input, operands, strict=True)
        if x is not None
    }
    name = max(filter(None, operands), key=lambda x: x.size, default=constant(0)).name
    try:
        results = ReferenceEvaluator(node, opsets={"": opset}).run(None, feeds)
        return [_typed_constant(result, name, types) for result in results]
    except RuntimeError, TypeError, ValueError, ImportError:
        return None
