"""The text form: one line a node, with weights by name. What is printed parses, and prints back unchanged."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import lark
import numpy as np

from icosa.ir.errors import IRError, first_line
from icosa.ir.graph import CONST, INPUT, STATE, Node, Program, at, build, constant, placeholder
from icosa.ir.ops import OPS, require
from icosa.ir.types import F32, I32, Array, Location, Share, Type
from icosa.ir.verify import verify

INLINE_ELEMENTS = 16  # a constant up to this size is written out in the text


def _word(text: str, pattern: str = r"[A-Za-z_][\w.]*") -> str:
    return text if re.fullmatch(pattern, text, re.ASCII) else json.dumps(text)


def _number(value: Any) -> str:
    if not isinstance(value, np.floating):
        return str(value)
    return str(value) if np.isfinite(value) else f"{float(value):+}"


def _attribute(value: Any) -> str:
    if type(value) is tuple:
        return f"[{','.join(map(str, value))}]"
    return _word(value) if isinstance(value, str) else str(value)


def _is_literal(node: Node) -> bool:
    return node.data is not None and node.shape == () and node.dtype in (F32, I32)


def _is_inline(node: Node) -> bool:
    return node.data is not None and node.size <= INLINE_ELEMENTS and node.dtype in (F32, I32)


def _names(program: Program) -> dict[Node, str]:
    names: dict[Node, str] = {}
    taken: set[tuple[bool, str]] = set()
    counts: dict[tuple[bool, str], int] = {}
    for node in program.nodes:
        if not _is_literal(node):
            is_constant = node.op == CONST
            name = stem = node.name
            while (is_constant, name) in taken or not name:
                count = counts[is_constant, stem] = counts.get((is_constant, stem), 0) + 1
                name = f"{stem}.{count}" if stem else str(count)
            taken.add((is_constant, name))
            names[node] = name
    return names


def external_constants(program: Program) -> dict[str, Node]:
    """The constants that the text only names."""
    return {name: node for node, name in _names(program).items() if node.op == CONST and not _is_inline(node)}


def print_program(program: Program) -> str:
    names = _names(program)

    def operand(node: Node) -> str:
        if _is_literal(node):
            return _number(node.array[()])
        return ("@" if node.op == CONST else "%") + _word(names[node], r"[\w.]+")

    def line(node: Node) -> str:
        if node.op == CONST:
            values = f" = [{', '.join(map(_number, node.array.flat))}]" if _is_inline(node) else ""
            return f"const {operand(node)} : {node.type}{values}"
        order = OPS[node.op].attributes if node.op in OPS else node.attributes.keys() - {STATE}
        op = STATE if STATE in node.attributes else node.op
        attributes = ", ".join(f"{name} = {_attribute(node.attributes[name])}" for name in order)
        parts = (op, ", ".join(map(operand, node.inputs)), attributes and f"{{{attributes}}}")
        text = f"{operand(node)} = {' '.join(filter(None, parts))} : {node.type}"
        if (place := node.location) != Location():
            scope = f", {json.dumps(place.scope)}" if place.scope else ""
            text += f"  loc({json.dumps(place.file)}:{place.line}{scope})"
        return text

    lines = [line(node) for node in names]
    lines += [f"output {_word(name)} = {operand(node)}" for name, node in program.outputs.items()]
    return "\n  ".join([f"program {_word(program.stage)} {{", *lines]) + "\n}\n"


def _unquote(text: str) -> str:
    return str(json.loads(text) if text.startswith('"') else text)


class _Leaves(lark.Transformer[lark.Token, Any]):
    """Turns the small parts of a line into Python values while parsing."""

    def word(self, items: list[str]) -> str:
        return _unquote(items[0])

    def number(self, items: list[lark.Token]) -> int | float:
        return int(items[0]) if items[0].type == "INTEGER" else float(items[0])

    def integers(self, items: list[str]) -> tuple[int, ...]:
        return tuple(map(int, items))

    def share(self, items: list[str]) -> Share:
        return Share(*map(int, items))

    def attribute(self, items: list[Any]) -> tuple[str, Any]:
        return str(items[0]), items[1]

    def location(self, items: list[str]) -> Location:
        return Location(_unquote(items[0]), int(items[1]), _unquote(items[2] or ""))

    operands = values = type = list
    attributes = dict


@cache
def _parser() -> lark.Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", transformer=_Leaves())


type Weights = Callable[[str, Type], Array]


def _operand(item: Any, scope: Mapping[str, Node]) -> Node:
    if not isinstance(item, str):
        return constant(item, dtype=I32 if isinstance(item, int) else F32)
    require(item in scope, f"{item} is not defined")
    return scope[item]


def _definition(tree: lark.Tree[Any], scope: Mapping[str, Node], weights: Weights | None) -> Node:
    fields: list[Any] = tree.children
    require(fields[0] not in scope, f"{fields[0]} is defined twice")
    name, type_ = _unquote(fields[0][1:]), Type(str(fields[-2][0]), fields[-2][1])
    if tree.data == "constant":
        data = weights(name, type_) if weights and fields[-1] is None else fields[-1]
        if data is None:
            return Node(CONST, (), {}, type_, name)
        require(np.size(data) == type_.size, f"{np.size(data)} values do not fill {type_}")
        return constant(np.reshape(data, type_.shape), name, type_.dtype)
    _, op, operands, attributes, _, location = fields
    with at(location):
        if op in (INPUT, STATE):
            bounds = attributes.pop("range", None)
            valid = bounds is None or (type(bounds) is tuple and len(bounds) == 2)
            require(valid and not operands and not attributes, "an input takes only {range = [low,high]}")
            return placeholder(name, type_, bounds, op == STATE)
        node = build(str(op), [_operand(item, scope) for item in operands], attributes, name)
    require(node.type == type_, f"{op} gives {node.type}, not {type_}")
    return node


def parse_program(text: str, weights: Weights | None = None) -> Program:
    """Reads and verifies a program. Without `weights`, constants that the text only names stay unknown."""
    try:
        items: list[Any] = _parser().parse(text).children
    except lark.UnexpectedInput as error:
        raise IRError(f"line {error.line}, column {error.column}: this is not valid IR text") from None
    except ValueError as error:
        raise IRError(f"a string is malformed: {first_line(error)}") from None
    scope: dict[str, Node] = {}
    outputs = {}
    for tree in items[1:]:
        head = tree.children[0]
        try:
            if tree.data == "output":
                require(head not in outputs, "it is defined twice")
                outputs[head] = _operand(tree.children[1], scope)
            else:
                scope[head] = _definition(tree, scope, weights)
        except (IRError, OverflowError, ValueError) as error:
            place = f"output {head}" if tree.data == "output" else f"line {head.line}"
            raise IRError(f"{place}: {error}") from None
    program = Program(items[0], tuple(node for node in scope.values() if node.op == INPUT), outputs)
    verify(program)
    return program
