"""Rewrites calls from opsets 1 to 6 in the form that the op has had since, so that each converter reads one form."""

from collections.abc import Callable
from dataclasses import replace

from onnx import TensorProto

from icosa.frontend.converters import Call, UnsupportedError, normal_axis
from icosa.ir import build
from icosa.ir.graph import constant

_LAST_LEGACY_OPSET = 6


def _with_second_operand_at(call: Call, axis: int) -> Call:
    """Appends unit axes to the second operand, so that its first axis aligns with `axis` of the first."""
    first, second = call[0], call[1]
    spare = len(first.shape) - normal_axis(axis, len(first.shape)) - len(second.shape)
    if spare < 0:
        raise ValueError(f"{second.type} does not fit {first.type} at axis {axis}")
    aligned = build.reshape(second, *second.shape, *(1,) * spare)
    return replace(call, operands=[first, call.types.assign(aligned, call.element_type(1))])


def _broadcast(call: Call) -> Call:
    """Old opsets align broadcast shapes from `axis`, if it is given, and not from their ends."""
    enabled, axis = call.get("broadcast"), call.get("axis")
    return _with_second_operand_at(call, axis) if enabled and axis is not None and call[1].size > 1 else call


def _prelu(call: Call) -> Call:
    """In old opsets, a vector of slopes has one for each channel."""
    return _with_second_operand_at(call, 1) if call[1].shape == call[0].shape[1:2] != () else call


def _inference_only(call: Call) -> Call:
    """As in ONNX's own version converter, only an explicit `is_test=0` asks for training."""
    if not call.get("is_test", 1):
        raise UnsupportedError("training mode")
    return call


def _gemm(call: Call) -> Call:
    call.ignore("broadcast")  # it only allows a smaller bias
    return call


def _recurrent(call: Call) -> Call:
    call.ignore("output_sequence")  # it only says whether the first result may be left out
    return call


def _cast(call: Call) -> Call:
    """Old opsets give the target type by name."""
    to = call.get("to")
    if not isinstance(to, str):
        return call
    return replace(call, attributes=call.attributes | {"to": TensorProto.DataType.Value(to)})


def _concat(call: Call) -> Call:
    return call.with_defaults(axis=1)


def _pad(call: Call) -> Call:
    return call.with_defaults(pads=call.get("paddings"))


def _tile(call: Call) -> Call:
    """In old opsets, Tile repeats one axis, which its third operand names."""
    if not (axes := call.integers(2)):
        return call
    rank = len(call[0].shape)
    repeats = [1] * rank
    (repeats[normal_axis(axes[0], rank)],) = call.integers(1) or []
    return replace(call, operands=[call[0], constant(repeats)])


_UPGRADES: dict[str, Callable[[Call], Call]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"), _broadcast),
    **dict.fromkeys(("BatchNormalization", "Dropout"), _inference_only),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    "Cast": _cast,
    "Concat": _concat,
    "Gemm": _gemm,
    "Pad": _pad,
    "PRelu": _prelu,
    "Tile": _tile,
}


def upgraded(call: Call) -> Call:
    if call.opset > _LAST_LEGACY_OPSET:
        return call
    call.ignore("consumed_inputs")  # a hint for reusing memory
    return _UPGRADES[call.op](call) if call.op in _UPGRADES else call
