"""The ONNX element type of each imported value. The IR has one integer type, so widths are kept beside it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto

from icosa.frontend.tensors import ir_dtype
from icosa.ir import graph
from icosa.ir.graph import Node, constant

# These all stand for real numbers, and are held as float32.
REAL_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


class _ResultRule(NamedTuple):
    """What a schema says of a result's type."""

    fixed: int | None  # the only type that it may have
    like: tuple[int, ...]  # the positions of the operands that have the same type


def _result_rule(schema: Any, result: Any) -> _ResultRule:
    allowed = [name.removeprefix("tensor(").removesuffix(")").upper() for name in result.types]
    if len(allowed) == 1 and allowed[0] in TensorProto.DataType.keys():  # noqa: SIM118 (it is no dict)
        return _ResultRule(TensorProto.DataType.Value(allowed[0]), ())
    if not result.is_homogeneous:
        return _ResultRule(None, ())
    return _ResultRule(None, tuple(i for i, x in enumerate(schema.inputs) if x.type_str == result.type_str))


@cache
def _result_rules(op: str, opset: int) -> list[_ResultRule]:
    if not onnx.defs.has(op, opset):
        return [_ResultRule(None, ())]
    schema = onnx.defs.get_schema(op, opset)
    return [_result_rule(schema, result) for result in schema.outputs]


def _copy(x: Node) -> Node:
    return constant(x.array, x.name) if x.data is not None else graph.build("reshape", [x], {"shape": x.shape})


class ElementTypes:
    """Tracks the ONNX element type of each IR node. A node has at most one, which never changes."""

    def __init__(self) -> None:
        self._kinds: dict[Node, int] = {}

    def of(self, x: Any) -> int | None:
        """The type of a tensor, where that is known."""
        return self._kinds.get(x) if isinstance(x, Node) else None

    def assign(self, x: Node, kind: int | None) -> Node:
        """Gives `x` the type `kind`. If it has another type already, returns a new node with the same value."""
        if not kind or ir_dtype(kind) != x.dtype:
            return x
        kind = TensorProto.FLOAT if kind in REAL_TYPES else kind
        if self._kinds.get(x, kind) != kind:
            x = _copy(x)
        self._kinds[x] = kind
        return x

    def assign_results(self, op: str, opset: int, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Gives a standard op's results the types that its schema specifies."""
        rules, typed = _result_rules(op, opset), []
        for position, x in enumerate(results):
            rule = rules[min(position, len(rules) - 1)]  # the last result may be variadic
            kinds = [rule.fixed, *(self.of(operands[i]) for i in rule.like if i < len(operands))]
            typed.append(self.assign(x, next(filter(None, kinds), None)) if isinstance(x, Node) else x)
        return typed
