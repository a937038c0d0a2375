"""How the caller's values meet a served program.

A float tensor `X` is served as two integer tensors, `X` and `X.exponent`, with the value `X * 2^exponent`. Each element
has its own exponent, except where a row's can share one at no loss. Converting at this boundary is not part of serving.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program, placeholder
from icosa.ir.types import Array, Shape

EXPONENT = ".exponent"
EXPONENT_RANGE = (-512, 511)
SATURATED = ".saturated"  # the state that counts values clamped to a table's domain
INFINITY = 2.0**400  # stands for it: no float32 factor brings it back into range
_ROW = 32


def row_axes(shape: Shape) -> tuple[int, ...]:
    """The trailing axes that share an exponent: enough for 32 values, but never the first of several."""
    first = max(len(shape) - 1, 0)
    while first > 1 and math.prod(shape[first:]) < _ROW:
        first -= 1
    return tuple(range(first, len(shape)))


def exponent_shape(shape: Shape) -> Shape:
    return tuple(1 if axis in row_axes(shape) else n for axis, n in enumerate(shape))


def is_language(token: Node, scores: Node) -> bool:
    """Whether these are one token, and one row over its vocabulary."""
    return token.size == 1 and token.bounds == (0, scores.size - 1) and scores.shape[-1:] == (scores.size,)


def not_finite(names: Iterable[str]) -> IcosaError:
    return IcosaError(f"input {' or '.join(names)} has a NaN, or an infinity that a map would read")


@dataclass(frozen=True)
class Port:
    """An input or output as the source model names it. Arrays may have leading axes of calls."""

    name: str
    node: Node  # its type and range alone, so that a port keeps no weights alive
    is_float: bool
    shares_exponents: bool  # whether a row of several elements has one

    @cached_property
    def _row_axes(self) -> tuple[int, ...]:
        return tuple(axis - len(self.node.shape) for axis in row_axes(self.node.shape) if self.shares_exponents)

    def refused(self, floats: Array) -> Array:
        """Which float32 values it cannot take. An infinity would erase the values that share its exponent."""
        return np.asarray(~np.isfinite(floats) if self.shares_exponents else np.isnan(floats))

    def check_integers(self, values: Array) -> None:
        low, high = self.node.bounds
        least, most = (values.item(),) * 2 if values.size == 1 else (values.min(), values.max())
        if not (low <= least and most <= high and (values.dtype.kind != "f" or not (values % 1).any())):
            raise IcosaError(f"input {self.name} takes whole numbers from {low} to {high}")

    def encode(self, values: Array, integers: Mapping[str, Array]) -> None:
        """Writes `values`, which must be in range, into this port's arrays among `integers`."""
        m = integers[self.name]
        values = values.reshape(m.shape)
        if not self.is_float:
            self.check_integers(values)
            m[...] = values
            return
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False)
        if self.refused(values).any():
            raise not_finite([self.name])
        values = values.astype(np.float64).clip(-INFINITY, INFINITY)
        exponents = np.frexp(np.abs(values).max(self._row_axes, keepdims=True))[1] - 30
        m[...], integers[self.name + EXPONENT][...] = np.ldexp(values, -exponents), exponents

    def decode(self, integers: Mapping[str, Array]) -> Array:
        if not self.is_float:
            return integers[self.name].astype(np.int64)
        with np.errstate(over="ignore"):
            return np.asarray(np.ldexp(integers[self.name].astype(float), integers[self.name + EXPONENT]), np.float32)


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    states: dict[str, Port]

    @staticmethod
    def of(program: Program) -> Interface:
        def port(name: str, node: Node, exponent: Node | None) -> Port:
            shell = placeholder(name, node.type, node.proven)
            return Port(name, shell, exponent is not None, exponent is not None and exponent.size < node.size)

        def ports(nodes: Mapping[str, Node]) -> dict[str, Port]:
            names = (name for name in nodes if not name.endswith((EXPONENT, SATURATED)))
            return {name: port(name, nodes[name], nodes.get(name + EXPONENT)) for name in names}

        states = {x.name: x for x in program.states}
        return Interface(
            ports({x.name: x for x in program.inputs if x.name not in states}),
            ports(program.results),
            ports(states),
        )

    @cached_property
    def language(self) -> tuple[Port, Port] | None:
        """The token input and the output over the vocabulary, if this is a language model."""
        if len(self.inputs) != 1 or len(self.outputs) != 1:
            return None
        (token,), (weights,) = self.inputs.values(), self.outputs.values()
        fits = weights.is_float and not token.is_float and is_language(token.node, weights.node)
        return (token, weights) if fits else None

    @property
    def gives_weights(self) -> bool:
        """Whether the first output is proved not to be negative. If it can be, it holds scores."""
        first = next(iter(self.outputs.values()), None)
        return first is not None and first.is_float and first.node.bounds[0] >= 0
