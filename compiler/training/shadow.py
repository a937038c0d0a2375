"""Mirrors ATen calls as shapeless IR, so that the rules on functions judge training as they judge a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from icosa.ir import build
from icosa.ir.graph import INPUT, Node, Program, ancestors, constant, make, placeholder
from icosa.ir.types import F32, Type

_TYPE = Type(F32, (2,))


def _softmax(x: Node, *_: Any) -> Node:
    weights = make("exp", x)
    return weights / _sum(weights)


def _sum(x: Node, *_: Any) -> Node:
    return build.broadcast(build.reduce_sum(build.broadcast(x, _TYPE.shape), [0]), _TYPE.shape)


def _clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = build.maximum(x, low) if low else x
    return build.minimum(x, high) if high else x


_MEANINGS: dict[str, Callable[..., Node]] = {
    **{op: lambda x, op=op: make(op, x) for op in ("neg", "abs", "sqrt", "exp", "log", "sin", "cos", "atan", "asinh")},
    **{op: lambda x, *_, op=op: make(op, x) for op in ("tanh", "sigmoid", "erf", "softplus")},
    **{op: lambda a, b, op=op: make(op, a, b) for op in ("mul", "div", "pow")},
    **dict.fromkeys(("sum", "mean", "nansum", "cumsum"), _sum),
    **dict.fromkeys(("softmax", "safe_softmax"), _softmax),
    **dict.fromkeys(
        ("log_softmax", "logsumexp", "logcumsumexp", "logaddexp"), lambda x, *_: make("log", _sum(make("exp", x)))
    ),
    "gelu": lambda x: x * make("erf", x),
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / make("sqrt", x),
    "exp2": lambda x: make("pow", 2.0, x),
    "expm1": lambda x: make("exp", x) - 1,
    "log1p": lambda x: make("log", x + 1),
    "log2": lambda x: make("log", x) * 1.442695,
    "relu": lambda x: build.maximum(x, 0),
    "minimum": build.minimum,
    "maximum": build.maximum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": build.minimum,
}


class Shadow:
    def __init__(self) -> None:
        self.nodes: Any = WeakIdKeyDictionary()
        self.results: list[Node] = []

    def knows(self, name: str) -> bool:
        return name in _MEANINGS

    def node(self, value: Any) -> Node | None:
        if not isinstance(value, torch.Tensor):
            return constant(float(value)) if isinstance(value, int | float) else None
        if value not in self.nodes:
            fixed = value.numel() == 1 and not value.requires_grad and not value.is_complex()
            self.nodes[value] = constant(float(value)) if fixed else placeholder("", _TYPE)
        found: Node = self.nodes[value]
        return found

    def record(
        self, name: str, arguments: Sequence[Any], options: dict[str, Any], result: torch.Tensor, moves: bool
    ) -> None:
        """A move of every element changes nothing. Any other op with no meaning here gives a new, unknown value."""
        given = [*arguments, *(options[key] for key in ("alpha", "min", "max") if key in options)]
        tensors = [x for x in (arguments[0] if name in ("cat", "stack") else arguments) if isinstance(x, torch.Tensor)]
        if name in _MEANINGS and "rounding_mode" not in options:
            node = _MEANINGS[name](*map(self.node, given))
            node = node if node.data is None else placeholder("", _TYPE)
        elif moves and len(tensors) == 1 and result.numel() >= tensors[0].numel():
            node = self.node(tensors[0]) or placeholder("", _TYPE)
        else:
            passed_on = [x for x in map(self.node, tensors) if x] if moves or name in ("where", "masked_fill") else []
            node = make("opaque", *passed_on, name=name, reason="inherited", dtype=F32, shape=_TYPE.shape)
        self.nodes[result] = node
        self.results.append(node)

    def take_program(self) -> Program:
        """All that was recorded since the last call. It is then forgotten, so that a long run takes no more memory."""
        inputs = tuple(node for node in ancestors(self.results) if node.op == INPUT)
        program = Program("training", inputs, {str(number): node for number, node in enumerate(self.results)})
        self.nodes.clear()
        self.results = []
        return program
