"""Proves that an ONNX file has only integer tensors, and only ops that need no multiplier."""

from collections.abc import Iterable, Iterator

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from icosa.backends.audit.opcodes import ALLOWED, FLOAT, MULTIPLIER, UNKNOWN, Audit
from icosa.ir.errors import IcosaError, first_line

# None of these gives a float unless it reads one, or has an attribute that holds one or names its type.
_ALLOWED = """Abs Add And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Clip Concat
    Constant CumSum Equal Expand Flatten Gather GatherElements GatherND Greater GreaterOrEqual Identity If Less
    LessOrEqual Loop Max Min Neg Not Or Pad Range ReduceMax ReduceMin ReduceSum Relu Reshape Scan ScatterElements Shape
    Sign Size Slice Split Squeeze Sub Tile TopK Transpose Unsqueeze Where Xor"""
_MULTIPLIERS = """Conv ConvInteger ConvTranspose CumProd Div Einsum Gemm MatMul MatMulInteger Mean Mod Mul Pow PRelu
    QLinearConv QLinearMatMul Reciprocal ReduceL2 ReduceMean ReduceProd ReduceSumSquare"""
_VERDICTS = dict.fromkeys(_ALLOWED.split(), ALLOWED) | dict.fromkeys(_MULTIPLIERS.split(), MULTIPLIER)
_STANDARD = ("", "ai.onnx")
_TYPE_NAMES = {kind: name.lower() for name, kind in TensorProto.DataType.items()}
_CONSTANT_KINDS = {"value_float": TensorProto.FLOAT, "value_string": TensorProto.STRING}


def _declared_kinds(values: Iterable[onnx.ValueInfoProto]) -> Iterator[int]:
    """A type that is no tensor's is undefined. One that is left out follows from the ops."""
    return (value.type.tensor_type.elem_type for value in values if value.type.WhichOneof("value"))


def _attribute_kinds(attribute: onnx.AttributeProto) -> Iterator[int]:
    if attribute.ref_attr_name and attribute.name.startswith(("to", "value", "sparse_value")):
        yield TensorProto.UNDEFINED  # a caller chooses it
    elif attribute.name == "to":
        yield attribute.i
    elif kind := _CONSTANT_KINDS.get(attribute.name.removesuffix("s")):
        yield kind
    if attribute.HasField("t"):
        yield attribute.t.data_type
    if attribute.HasField("sparse_tensor"):
        yield attribute.sparse_tensor.values.data_type


def _verdict(node: onnx.NodeProto) -> str:
    """A scatter multiplies if its `reduction` says so, which a function may leave to its caller."""
    for attribute in node.attribute:
        if attribute.name == "reduction" and (attribute.s == b"mul" or attribute.ref_attr_name):
            return UNKNOWN if attribute.ref_attr_name else MULTIPLIER
    return _VERDICTS.get(node.op_type, UNKNOWN)


class _Walk:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.audit = Audit("ONNX")
        self.functions = {(f.domain, f.name, f.overload) for f in model.functions if f.domain not in _STANDARD}
        self.graph(model.graph)
        for function in model.functions:
            self.kinds(_declared_kinds(function.value_info))
            self.attributes(function.attribute_proto)
            self.nodes(function.node)

    def kinds(self, kinds: Iterable[int]) -> None:
        for name in (_TYPE_NAMES.get(kind, "undefined") for kind in kinds):
            if not name.startswith(("int", "uint", "bool")):
                self.audit.violations[UNKNOWN if name in ("undefined", "string") else FLOAT, f"{name} tensor"] += 1

    def graph(self, graph: onnx.GraphProto) -> None:
        self.kinds(_declared_kinds([*graph.input, *graph.output, *graph.value_info]))
        self.kinds(x.data_type for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer)))
        self.nodes(graph.node)

    def attributes(self, attributes: Iterable[onnx.AttributeProto]) -> None:
        for attribute in attributes:
            self.kinds(_attribute_kinds(attribute))
            for graph in (attribute.g, *attribute.graphs):
                self.graph(graph)

    def nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            if node.domain in _STANDARD:
                self.audit.add(node.op_type, _verdict(node))
            elif (node.domain, node.op_type, node.overload) not in self.functions:
                self.audit.add(f"{node.domain}::{node.op_type}", UNKNOWN)
            self.attributes(node.attribute)


def audit_onnx(content: bytes) -> Audit:
    """Checks every node and type, in subgraphs and functions too. An op that is not on the allow-list fails."""
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise IcosaError(f"this is not a whole ONNX model: {first_line(error)}") from None
    if not model.graph.output or not model.opset_import:
        raise IcosaError("this is not a whole ONNX model: it has no output or no opset")
    return _Walk(model).audit
