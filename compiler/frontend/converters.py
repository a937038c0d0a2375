"""The table of ONNX converters, and the view of an ONNX node that each receives."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from icosa.frontend.onnx_types import ElementTypes
from icosa.ir.graph import Node, make
from icosa.ir.types import Type


class UnsupportedError(Exception):
    """A valid use of an op that has no form in the IR. `reads` holds what could be built of it, for the rules."""

    def __init__(self, detail: str = "", reads: Sequence[Any] = (), reason: str = "unsupported") -> None:
        super().__init__(detail)
        self.reads, self.reason = reads, reason


def tensors_in(values: Iterable[Any]) -> Iterator[Node]:
    """Yields the tensors among operands, skipping omitted ones and flattening sequences."""
    for value in values:
        yield from value if isinstance(value, list) else filter(None, [value])


def stand_in(reads: Iterable[Node], type_: Type, name: str = "a guess", reason: str = "inherited") -> Node:
    return make("opaque", *reads, name=name, reason=reason, dtype=type_.dtype, shape=type_.shape)


def unread_attributes(names: Iterable[str], reads: Sequence[Any] = ()) -> UnsupportedError:
    """Builds the error for a node with unread attributes, which may change what it computes."""
    return UnsupportedError(f"with {', '.join(sorted(names))}, which icosa does not read", reads)


@dataclass(frozen=True)
class Call:
    """One ONNX node, with its operands already imported. An omitted operand is None.

    A converter must `get` or `ignore` each attribute. The node is refused if any is left in `unread`.
    """

    op: str
    opset: int
    operands: Sequence[Any]
    attributes: dict[str, Any]
    unread: set[str]
    results: int
    types: ElementTypes
    run: Callable[[Any, Sequence[Any]], list[Any]]  # imports a subgraph, given its inputs

    def __getitem__(self, position: int) -> Node:
        operand = self.optional(position)
        if operand is None:
            raise ValueError(f"operand {position} is missing")
        return operand

    def optional(self, position: int) -> Node | None:
        return self.operands[position] if position < len(self.operands) else None

    def element_type(self, position: int) -> int | None:
        """The ONNX type of an operand, where that is known."""
        return self.types.of(self.optional(position))

    def get(self, attribute: str, default: Any = None) -> Any:
        self.unread.discard(attribute)
        return self.attributes.get(attribute, default)

    def ignore(self, *attributes: str) -> None:
        """Declares that these attributes cannot change the results."""
        self.unread.difference_update(attributes)

    def with_attributes(self, **attributes: Any) -> Call:
        """A call with only these attributes. Reading them does not count as reading this call's."""
        return replace(self, attributes=attributes, unread=set())

    def with_defaults(self, **defaults: Any) -> Call:
        """The same call, with these values for any attributes that it lacks."""
        return replace(self, attributes=defaults | self.attributes)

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


type Converter = Callable[[Call], Node | Sequence[Any]]
CONVERTERS: dict[str, Converter] = {}


def converts[Registered: Converter](*ops: str) -> Callable[[Registered], Registered]:
    """Registers a converter for these ops. An op outside the standard domain is named `domain::op`."""

    def register(converter: Registered) -> Registered:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register


def as_op(call: Call, op: str, *operands: Node | None) -> Node:
    """Runs another op's converter with this call's attributes, and returns its first result."""
    y = CONVERTERS[op](replace(call, op=op, operands=operands, results=1))
    return y if isinstance(y, Node) else y[0]
