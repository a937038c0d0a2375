"""The activations that a recurrent or fused op names in an attribute."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from icosa.frontend.converters import Call, UnsupportedError, as_op
from icosa.ir import build
from icosa.ir.graph import Node, make


class Activation(NamedTuple):
    op: str
    parameters: tuple[str, ...] = ()

    def apply(self, call: Call, x: Node, given: Mapping[str, float]) -> Node:
        """Applies the activation. A parameter that is not `given` takes the ONNX op's default."""
        if self.op in _WITHOUT_CONVERTER:
            return _WITHOUT_CONVERTER[self.op](x, **given)
        return as_op(call.with_attributes(**given), self.op, x)


def _affine(x: Node, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return x * alpha + beta


def _thresholded_relu(x: Node, alpha: float = 1.0) -> Node:
    return build.select(x > alpha, x, 0)


def _scaled_tanh(x: Node, alpha: float | None = None, beta: float | None = None) -> Node:
    if alpha is None or beta is None:
        raise ValueError("ScaledTanh needs an alpha and a beta, which have no defaults")
    return make("tanh", x * beta) * alpha


_WITHOUT_CONVERTER: dict[str, Callable[..., Node]] = {
    "Affine": _affine,
    "ScaledTanh": _scaled_tanh,
    "ThresholdedRelu": _thresholded_relu,
}
_ACTIVATIONS = [
    *map(Activation, ("Identity", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
    *(Activation(op, ("alpha",)) for op in ("Elu", "LeakyRelu", "ThresholdedRelu")),
    *(Activation(op, ("alpha", "beta")) for op in ("Affine", "HardSigmoid", "ScaledTanh")),
    Activation("Clip", ("min", "max")),
]


def activation_named(name: str) -> Activation:
    """Looks up an activation by its ONNX name, in any letter case."""
    for activation in _ACTIVATIONS:
        if activation.op.lower() == name.lower():
            return activation
    raise UnsupportedError(f"the activation {name}", reason="unknown")
