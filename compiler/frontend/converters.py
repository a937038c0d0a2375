"""The table of ONNX converters, and the view of an ONNX node that each receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from icosa.ir.graph import Node


class UnsupportedError(Exception):
    """A valid use of an op that has no form in the IR."""


@dataclass(frozen=True)
class Call:
    """One ONNX node, with its operands already imported. An omitted operand is None."""

    op: str
    opset: int
    operands: Sequence[Any]
    attributes: dict[str, Any]
    results: int

    def __getitem__(self, position: int) -> Node:
        operand = self.optional(position)
        if operand is None:
            raise ValueError(f"operand {position} is missing")
        return operand

    def optional(self, position: int) -> Node | None:
        return self.operands[position] if position < len(self.operands) else None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """A constant list of integers, which older opsets give as an attribute."""
        operand = self.optional(position)
        if operand is None:
            value = self.get(attribute)
            return [value] if isinstance(value, int) else value
        if operand.data is None:
            raise UnsupportedError("a shape that depends on the data")
        return [int(value) for value in operand.array.flat]

    def axis(self, default: int, rank: int | None = None) -> int:
        return normal_axis(self.get("axis", default), len(self[0].shape) if rank is None else rank)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


Converter = Callable[[Call], Node | Sequence[Any]]
CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register
