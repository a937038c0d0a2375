"""Replaces QONNX's quantisers, as Brevitas and FINN write them, by the standard ops that define them.

ONNX Runtime can then run the float model too. A quantiser is left as it is, and so is `unverified`, unless its
parameters are constants in the file.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from icosa.frontend.onnx_strings import stored_tensors
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.types import Array

_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
_FIRST_OPSET = 11  # that has Round
_ATTRIBUTES = {"signed", "narrow", "rounding_mode"}


class _Expansion:
    """Collects the nodes that replace one quantiser. Values are known by name."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.node, self.nodes = node, list[onnx.NodeProto]()
        self.attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}

    def op(self, op: str, *operands: str | Array | float, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        output = f"{self.node.output[0]}/{len(self.nodes)}.{op}"
        self.nodes.append(helper.make_node(op, names, [output], output, **attributes))
        self.nodes[-1].metadata_props.extend(self.node.metadata_props)  # they hold its place in the source
        return output

    def constant(self, value: Array | float) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, np.float32)))

    def plus(self, x: str, amount: Array) -> str:
        return self.op("Add", x, amount) if amount.any() else x

    def sign(self, x: str) -> str:
        """1 or -1. Zero counts as positive."""
        return self.op("Where", self.op("Less", x, 0), -1, 1)

    def rounded(self, x: str, default: bytes) -> str:
        match mode := self.attributes.get("rounding_mode", default).decode().upper():
            case "ROUND" | "HALF_EVEN":
                return self.op("Round", x)
            case "CEIL" | "FLOOR":
                return self.op(mode.title(), x)
            case "UP" | "DOWN":
                size = self.op("Ceil" if mode == "UP" else "Floor", self.op("Abs", x))
            case "HALF_UP":
                size = self.op("Floor", self.op("Add", self.op("Abs", x), 0.5))
            case "HALF_DOWN":
                size = self.op("Ceil", self.op("Sub", self.op("Abs", x), 0.5))
            case _:
                raise ValueError(f"there is no rounding_mode {mode!r}")
        return self.op("Where", self.op("Less", x, 0), self.op("Neg", size), size)

    def clamped(self, x: str, bits: Array) -> str:
        narrow = self.attributes.get("narrow", 0)
        if self.attributes.get("signed", 1):
            low, high = narrow - 2.0 ** (bits - 1), 2.0 ** (bits - 1) - 1
        else:
            low, high = 0, 2.0**bits - 1 - narrow
        return self.op("Min", self.op("Max", x, low), high)


def _bipolar_quant(nodes: _Expansion, x: str, parameters: Sequence[Array]) -> str:
    (scale,) = parameters
    return nodes.op("Mul", nodes.sign(x), scale)


def _quant(nodes: _Expansion, x: str, parameters: Sequence[Array]) -> str:
    scale, zero, bits = parameters
    steps = nodes.plus(nodes.op("Div", x, scale), zero)
    is_bipolar = (bits == 1).all() and nodes.attributes.get("signed", 1)
    steps = nodes.sign(steps) if is_bipolar else nodes.rounded(nodes.clamped(steps, bits), b"ROUND")
    return nodes.op("Mul", nodes.plus(steps, -zero), scale)


def _trunc(nodes: _Expansion, x: str, parameters: Sequence[Array]) -> str:
    """The second version of the op has a scale for its result, and clamps it."""
    scale, zero, bits, *result = parameters
    steps = nodes.op("Round", nodes.plus(nodes.op("Div", x, scale), zero))
    if len(result) == 1:
        steps = nodes.op("Div", steps, 2.0 ** (bits - result[0]))
    else:
        result_scale, result_bits = result
        divisor = 2.0 ** np.round(np.log2(result_scale / scale))
        steps, scale, zero = nodes.clamped(nodes.op("Div", steps, divisor), result_bits), result_scale, zero / divisor
    return nodes.op("Mul", nodes.plus(nodes.rounded(steps, b"FLOOR"), -zero), scale)


QUANTISERS: dict[str, Callable[[_Expansion, str, Sequence[Array]], str]] = {
    "BipolarQuant": _bipolar_quant,
    "IntQuant": _quant,
    "Quant": _quant,
    "Trunc": _trunc,
}


def _is_quantiser(node: onnx.NodeProto) -> bool:
    is_known = node.domain in _DOMAINS and node.op_type in QUANTISERS and len(node.output) == 1
    return is_known and {x.name for x in node.attribute} <= _ATTRIBUTES


def _expanded(node: onnx.NodeProto, constants: dict[str, TensorProto]) -> list[onnx.NodeProto]:
    if not _is_quantiser(node) or not all(name in constants for name in node.input[1:]):
        return [node]
    expansion = _Expansion(node)
    try:
        parameters = [numpy_helper.to_array(constants[name]).astype(np.float32) for name in node.input[1:]]
        QUANTISERS[node.op_type](expansion, node.input[0], parameters)
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise IcosaError(f"{node.op_type} node {node.name or node.output[0]}: {first_line(error)}") from None
    expansion.nodes[-1].output[0] = node.output[0]
    return expansion.nodes


def with_standard_quantisers(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its quantisers replaced. `model` itself may be changed."""
    if not any(map(_is_quantiser, model.graph.node)):
        return model
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    undeclared = sorted({node.domain for node in filter(_is_quantiser, model.graph.node)} - opsets.keys())
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in undeclared)
    if "" not in opsets:
        model.opset_import.append(helper.make_opsetid("", _FIRST_OPSET))
    elif opsets[""] < _FIRST_OPSET:
        try:
            model = version_converter.convert_version(model, _FIRST_OPSET)
        except (RuntimeError, onnx.shape_inference.InferenceError, version_converter.ConvertError) as error:
            raise IcosaError(f"QONNX's ops need opset {_FIRST_OPSET}: {first_line(error)}") from None
    graph = model.graph
    constants = {name: x for name, x in stored_tensors(graph) if x.data_location != TensorProto.EXTERNAL}
    replaced = onnx.GraphProto(node=[new for node in graph.node for new in _expanded(node, constants)])
    del graph.node[:]
    graph.node.extend(replaced.node)
    return model
