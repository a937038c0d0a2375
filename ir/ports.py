"""How the caller's values meet a served program.

A float tensor `X` is served as two integer tensors, `X` and `X.exponent`, with the value `X * 2^exponent`. Each element
has its own exponent, except where a row's can share one at no loss. Converting at this boundary is not part of serving.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program, next_name, placeholder
from icosa.ir.types import Array, Shape

EXPONENT = ".exponent"
EXPONENT_RANGE = (-512, 511)
SATURATED = ".saturated"  # the state that counts values clamped to a table's domain
POSITION = ".position"  # a decoder's state that counts the tokens it has read
TOKENS, MASK, TOKEN_TYPES = "input_ids", "attention_mask", "token_type_ids"  # an encoder's inputs, each `[1, longest]`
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


def bad_value(name: str, values: Array, is_bad: Array) -> IcosaError:
    """Builds the error for the first of an input's values that `is_bad` flags."""
    place = np.argwhere(is_bad)[0]
    where = f" at {place.tolist()}" if len(place) else ""
    if np.isnan(values[tuple(place)]):
        return IcosaError(f"input {name} has a NaN{where}: fill in or drop missing values")
    return IcosaError(f"input {name} has an infinity{where}, which a map would read: keep it within float32's range")


@dataclass(frozen=True)
class Layout:
    """How the source model arranges and names its arrays, where a served program does not show that."""

    batch_axes: Mapping[str, int | None] = field(default_factory=dict)  # other than the first. None: rows share it
    next_names: Mapping[str, str] = field(default_factory=dict)  # the output that feeds a state X, if it is not next_X

    @staticmethod
    def recorded(manifest: Mapping[str, Any]) -> Layout:
        return Layout(**manifest.get("layout", {}))

    def to_json(self) -> dict[str, Any]:
        return {"batch_axes": dict(self.batch_axes), "next_names": dict(self.next_names)}


@dataclass(frozen=True)
class Port:
    """An input or output as the source model names it. Arrays may have leading axes of calls."""

    name: str
    node: Node  # its type and range alone, so that a port keeps no weights alive
    is_float: bool
    shares_exponents: bool  # whether a row of several elements has one
    batch_axis: int | None = 0  # the axis on which the caller's array holds several calls, unless they share it
    next_name: str = ""  # of a state: the output that feeds it, as the source model names that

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
            raise bad_value(self.name, values, self.refused(values))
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

    def laid_out(self, layout: Layout) -> Interface:
        def placed(ports: Mapping[str, Port]) -> dict[str, Port]:
            return {name: replace(port, batch_axis=layout.batch_axes.get(name, 0)) for name, port in ports.items()}

        states = {
            name: replace(port, next_name=layout.next_names.get(name, next_name(name)))
            for name, port in placed(self.states).items()
        }
        return replace(self, inputs=placed(self.inputs), outputs=placed(self.outputs), states=states)

    @cached_property
    def language(self) -> tuple[Port, Port] | None:
        """The token input and the output over the vocabulary, if this is a language model."""
        if len(self.inputs) != 1 or len(self.outputs) != 1:
            return None
        (token,), (weights,) = self.inputs.values(), self.outputs.values()
        fits = weights.is_float and not token.is_float and is_language(token.node, weights.node)
        return (token, weights) if fits else None

    @cached_property
    def encoder(self) -> bool:
        """Whether it reads one padded text a call: its tokens, their mask and perhaps their types."""
        shapes = {port.node.shape for port in self.inputs.values()}
        is_text = self.inputs.keys() - {TOKEN_TYPES} == {TOKENS, MASK} and len(shapes) == 1
        return is_text and len(shapes.pop()) == 2 and not self.states

    @cached_property
    def longest(self) -> int | None:
        """The most tokens that a decoder or an encoder can read."""
        if POSITION in self.states:
            return self.states[POSITION].node.bounds[1]
        return self.inputs[TOKENS].node.shape[1] if self.encoder else None

    @property
    def gives_weights(self) -> bool:
        """Whether the first output is proved not to be negative. If it can be, it holds scores."""
        first = next(iter(self.outputs.values()), None)
        return first is not None and first.is_float and first.node.bounds[0] >= 0
