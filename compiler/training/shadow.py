"""Mirrors ATen calls as shapeless IR, so that the rules on functions judge training as they judge a graph."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import permutations
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from icosa.ir import build
from icosa.ir.graph import INPUT, Node, Program, ancestors, constant, make, placeholder
from icosa.ir.types import F32, Type
from icosa.rules.nonlinear.softmax import TRAINING

_TYPE, _SCALAR = Type(F32, (2,)), Type(F32, (1,))
# The position of each product's first factor among its tensor operands.
_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "convolution": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


def _softmax(x: Node, *_: Any) -> Node:
    weights = make("exp", x)
    return weights / _sum(weights)


def _sum(x: Node, *_: Any) -> Node:
    return build.broadcast(build.reduce_sum(build.broadcast(x, _TYPE.shape), [0]), _TYPE.shape)


def _largest(x: Node, *_: Any) -> Node:
    return build.broadcast(make("reduce_max", build.broadcast(x, _TYPE.shape), axes=(0,)), _TYPE.shape)


def _norm(x: Node, order: Node | None = None, *_: Any) -> Node:
    power = 2.0 if order is None else float(order.array)
    if not power or math.isinf(power):  # a count, or an extreme
        return placeholder("", _TYPE)
    return make("pow", _sum(make("pow", abs(x), power)), 1 / power)


def _elu(x: Node, alpha: Node | float = 1, scale: Node | float = 1, rate: Node | float = 1) -> Node:
    return (build.maximum(x, 0) + (make("exp", build.minimum(x, 0) * rate) - 1) * alpha) * scale


def _clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = build.maximum(x, low) if low else x
    return build.minimum(x, high) if high else x


def _totalled(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The factors of a product that it sums: a product with no negative weight is a weighted total of the other."""
    factors = tensors[_FACTORS[name] :][:2] if name in _FACTORS else ()
    return [x for x, other in permutations(factors, 2) if not other.is_complex() and (other >= 0).all()]


_MEANINGS: dict[str, Callable[..., Node]] = {
    **{op: lambda x, op=op: make(op, x) for op in ("neg", "abs", "sqrt", "exp", "log", "sin", "cos", "atan", "asinh")},
    **{op: lambda x, *_, op=op: make(op, x) for op in ("tanh", "sigmoid", "erf", "softplus")},
    **{op: lambda a, b, op=op: make(op, a, b) for op in ("mul", "div", "pow")},
    **dict.fromkeys(("sum", "mean", "nansum", "cumsum", "avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d"), _sum),
    **dict.fromkeys(("scatter_add", "index_add"), lambda start, _, __, terms, *___: start + _sum(terms)),
    **dict.fromkeys(("softmax", "safe_softmax"), _softmax),
    **dict.fromkeys(
        ("log_softmax", "logsumexp", "logcumsumexp", "logaddexp"), lambda x, *_: make("log", _sum(make("exp", x)))
    ),
    **dict.fromkeys(("max", "amax"), _largest),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "sinh": lambda x: (make("exp", x) - make("exp", -x)) * 0.5,
    "cosh": lambda x: (make("exp", x) + make("exp", -x)) * 0.5,
    "elu": _elu,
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
    "log10": lambda x: make("log", x) * 0.4342945,
    "relu": lambda x: build.maximum(x, 0),
    "minimum": build.minimum,
    "maximum": build.maximum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": build.minimum,
}


class Shadow:
    """The IR node that mirrors each live tensor. Shapes are dropped: a node stands for any element of its tensor."""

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
            kind = _SCALAR if value.numel() == 1 else _TYPE
            self.nodes[value] = constant(float(value)) if fixed else placeholder("", kind)
        found: Node = self.nodes[value]
        return found

    def record(
        self, name: str, arguments: Sequence[Any], options: dict[str, Any], result: torch.Tensor, moves: bool
    ) -> None:
        """Mirrors one PyTorch op in IR. A move keeps its operand's node, and an unknown op becomes opaque."""
        given = [*arguments, *(options[key] for key in ("alpha", "min", "max") if key in options)]
        tensors = [x for x in (arguments[0] if name in ("cat", "stack") else arguments) if isinstance(x, torch.Tensor)]
        if name in _MEANINGS and "rounding_mode" not in options:
            node = _MEANINGS[name](*map(self.node, given))
            node = node if node.data is None else placeholder("", _TYPE)
        elif terms := _totalled(name, tensors):
            node = _sum(reduce(Node.__mul__, filter(None, map(self.node, terms))))
        elif moves and len(tensors) == 1 and result.numel() >= tensors[0].numel():
            node = self.node(tensors[0]) or placeholder("", _TYPE)
        else:
            passed_on = [x for x in map(self.node, tensors) if x] if moves or name in ("where", "masked_fill") else []
            node = make("opaque", *passed_on, name=name, reason="inherited", dtype=F32, shape=_TYPE.shape)
        self.nodes[result] = node
        self.results.append(node)

    def take_program(self) -> Program:
        """Returns what was recorded since the last call, and forgets it, so that memory does not grow."""
        inputs = tuple(node for node in ancestors(self.results) if node.op == INPUT)
        program = Program(TRAINING, inputs, {str(number): node for number, node in enumerate(self.results)})
        self.nodes.clear()
        self.results = []
        return program
