"""Walks an ONNX graph into float IR with static shapes.

An op with no form in the IR becomes an `opaque` node, and the walk goes on, so that the rest is still judged.
"""

from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import onnx
from onnx import TensorProto, helper

from icosa.frontend import onnx_functions, onnx_legacy, onnx_ops, onnx_widths, tensors  # noqa: F401 (for CONVERTERS)
from icosa.frontend.converters import CONVERTERS, Call, UnsupportedError, stand_in, tensors_in, unread_attributes
from icosa.frontend.locations import locate
from icosa.frontend.onnx_types import ElementTypes
from icosa.frontend.tensors import WeightStore
from icosa.ir.errors import IcosaError, IRError, first_line
from icosa.ir.graph import Node, Program, at, constant, current_location
from icosa.ir.types import F32, Location, Shape, Type

MAX_NESTING = 32
MAX_NODES = 2_000_000  # once functions and loops are expanded
_MALFORMED = (IRError, ValueError, IndexError, TypeError, KeyError, AttributeError, ZeroDivisionError)
type Scope = MutableMapping[str, Any]
type Opsets = Mapping[str, int]


@dataclass(frozen=True)
class Imported:
    program: Program
    uses: list[tuple[str, str, Location]]  # each ("op", name) and ("dtype", name) in the source
    names: dict[str, Node]  # the values of the main graph
    batch_axes: Mapping[str, int] = field(default_factory=dict)  # of the inputs that were read for some rows of a batch


class NodeError(IcosaError):
    """A node whose operands or attributes do not fit. `nodes` counts those that were reached."""

    def __init__(self, message: str, nodes: int = 0) -> None:
        super().__init__(message)
        self.nodes = nodes


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}


@cache
def _is_standard(op: str, version: int, domain: str) -> bool:
    return bool(onnx.defs.has(op, version, domain)) and (not domain or domain.startswith("ai.onnx"))


def _convert(name: str, call: Call) -> Sequence[Any]:
    """Runs the converter, with the steps that all ops share."""
    call = onnx_widths.with_unsigned_operands(onnx_legacy.upgraded(call))
    converted = CONVERTERS[name](call)
    results = [onnx_widths.with_wrapped_result(call, converted)] if isinstance(converted, Node) else converted
    if call.unread:
        raise unread_attributes(call.unread, reads=[*results, *call.operands])
    return results


def _not_real(tensor: TensorProto) -> Node:
    name = f"a tensor of {tensors.type_name(tensor.data_type)} values"
    return stand_in([], Type(F32, tensor.dims), name, "unsupported")


def _guesses(certain: Sequence[Node], group: int) -> Iterator[Shape]:
    """Candidate shapes for an operand of unknown shape, given the others. Those that fit weights come first."""
    for x in sorted(certain, key=lambda x: -x.size):
        if len(x.shape) > 1:
            yield from ((1, x.shape[-2]), (1, x.shape[-1]), (1, x.shape[1] * group, *x.shape[2:]))
        yield x.shape
    yield from ((16,) * rank for rank in range(2, 6))


class _Importer:
    def __init__(self, model: onnx.ModelProto, file: str, store: WeightStore) -> None:
        self.file, self.store, self.depth, self.count = file, store, 0, 0
        self.declared = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
        self.batch_axes = [value.type.tensor_type.shape.dim[:1] for value in model.graph.input]
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.uncertain: set[Node] = set()  # values whose shapes follow from a guess
        self.names: dict[str, Node] = {}
        self.types = ElementTypes()
        self.uses: list[tuple[str, str, Location]] = []

    def typed(self, x: Node, kind: int, place: Location) -> Node:
        """Gives `x` the element type that the file declares at `place`."""
        self.uses.append(("dtype", tensors.type_name(kind), place))
        return self.types.assign(x, kind)

    def initialiser(self, tensor: TensorProto) -> Node:
        place = Location(self.file, 0, tensor.name)
        if tensor.data_type in tensors.NOT_REAL:
            with at(place):
                return self.typed(_not_real(tensor), tensor.data_type, place)
        return self.typed(tensors.weights_node(tensor, self.store), tensor.data_type, place)

    def graph(self, outer: Scope, opsets: Opsets, graph: onnx.GraphProto, operands: Sequence[Any]) -> list[Any]:
        scope = {value.name: x for value, x in zip(tensors.graph_inputs(graph), operands, strict=True)}
        scope |= {tensor.name: self.initialiser(tensor) for tensor in graph.initializer}
        inner = ChainMap(scope, outer) if outer else scope
        self.nodes(graph.node, inner, opsets, is_function=False)
        self.names = {name: x for name, x in scope.items() if isinstance(x, Node)}  # the main graph ends last
        return [self.look_up(value.name, inner) for value in graph.output]

    def nodes(self, nodes: Iterable[onnx.NodeProto], scope: Scope, opsets: Opsets, is_function: bool) -> None:
        """Imports nodes. One with no source line takes its parent's location in a function, or if it has no name."""
        if self.depth >= MAX_NESTING:
            raise IcosaError(f"functions and subgraphs are nested more than {MAX_NESTING} deep")
        self.depth += 1
        try:
            for node in nodes:
                place = locate(node, self.file)
                is_placed = place.line or self.depth == 1 or (node.name and not is_function)
                with at(place if is_placed else current_location()):
                    self.node(node, scope, opsets)
        finally:
            self.depth -= 1

    def look_up(self, name: str, scope: Scope) -> Any:
        if name and name not in scope:
            raise IcosaError(f"{self.file} reads {name}, which nothing defines")
        return scope.get(name)

    def node(self, node: onnx.NodeProto, scope: Scope, opsets: Opsets) -> None:
        self.count += 1
        if self.count > MAX_NODES:
            raise IcosaError(f"{self.file} expands to more than {MAX_NODES:,} nodes")
        operands = [self.look_up(name, scope) for name in node.input]
        self.uses.append(("op", node.op_type, current_location()))
        guessing = bool(self.uncertain) and not self.uncertain.isdisjoint(tensors_in(operands))
        for attempt in self.attempts(node, operands) if guessing else [operands]:
            try:
                results = list(self.convert(node, attempt, scope, opsets))
                break
            except _MALFORMED as error:
                if not self.uncertain:
                    name = node.name or next(iter(node.output), "")
                    raise NodeError(f"{node.op_type} node {name}: {first_line(error)}", self.count) from None
        else:
            results = self.opaque(node, operands, node.op_type, "inherited")
        if any(node.output[len(results) :]):
            results += self.opaque(node, operands, f"an extra result of {node.op_type}", "unsupported")[len(results) :]
        if node.op_type in ("Cast", "Constant") and (
            kind := next((a.i or a.t.data_type for a in node.attribute if a.name in ("to", "value")), 0)
        ):
            results[0] = self.typed(results[0], kind, current_location())
        elif node.domain in ("", "ai.onnx"):
            results = self.types.assign_results(node.op_type, opsets.get("", 1), operands, results)
        if guessing:
            self.uncertain.update(x for x in tensors_in(results) if x.data is None)
        scope.update((name, x) for name, x in zip(node.output, results, strict=False) if name)

    def attempts(self, node: onnx.NodeProto, operands: list[Any]) -> Iterator[list[Any]]:
        """Yields the operands, and then variants with other shapes for those whose shapes were guessed."""
        yield operands
        group = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
        certain = [x for x in tensors_in(operands) if x not in self.uncertain]
        for shape in _guesses(certain, group):
            yield [
                stand_in([x], Type(x.dtype, shape)) if isinstance(x, Node) and x in self.uncertain else x
                for x in operands
            ]

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            if value.data_type in tensors.NOT_REAL:
                return _not_real(value)
            is_weights = attribute.name == "value"  # in other attributes a NaN may be a key, or end a list
            array = tensors.read_array(value, self.store) if is_weights else onnx.numpy_helper.to_array(value)
            return self.types.assign(constant(array, dtype=tensors.ir_dtype(value.data_type)), value.data_type)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def convert(self, node: onnx.NodeProto, operands: list[Any], scope: Scope, opsets: Opsets) -> Sequence[Any]:
        domain = "" if node.domain == "ai.onnx" else node.domain
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self.expand(function, node, operands, opsets)
        name, version = f"{domain}::{node.op_type}" if domain else node.op_type, opsets.get(domain, 1)
        if name not in CONVERTERS and not _is_standard(node.op_type, version, domain):
            return self.opaque(node, operands, name, "unknown")
        try:
            if name not in CONVERTERS:
                function = onnx_functions.schema_function(node, operands, self.types, version, domain)
                return self.expand(function, node, operands, opsets)
            attributes = {attribute.name: self.attribute(attribute) for attribute in node.attribute}
            context = len(node.output), self.types, partial(self.graph, scope, opsets)
            call = Call(node.op_type, opsets.get("", 1), operands, attributes, set(attributes), *context)
            return _convert(name, call)
        except UnsupportedError as error:
            folded = None if error.reads else onnx_functions.evaluate_constants(node, operands, self.types, version)
            described = f"{node.op_type} ({error})" if str(error) else node.op_type
            return folded or self.opaque(node, [*error.reads, *operands], described, error.reason)

    def expand(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, operands: list[Any], opsets: Opsets
    ) -> list[Any]:
        scope = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        self.nodes(onnx_functions.bound_body(function, call), scope, {**opsets, **_opsets(function)}, is_function=True)
        return [
            self.look_up(name if wanted else "", scope)
            for name, wanted in zip(function.output, call.output, strict=False)
        ]

    def opaque(self, node: onnx.NodeProto, operands: list[Any], name: str, reason: str) -> list[Node]:
        """Stand-ins for a node's results, with their declared types where the file gives them."""
        reads, results = list(tensors_in(operands)), []
        for output in node.output:
            type_, value = reads[0].type if reads else Type(F32, ()), self.declared.get(output)
            certain = False
            if value is not None and tensors.is_plain(value):
                dims = tensors.declared_shape(value)
                type_ = Type(tensors.ir_dtype(value.type.tensor_type.elem_type), tuple(n or 1 for n in dims))
                certain = None not in dims[value.type.tensor_type.shape.dim[:1] in self.batch_axes :]
            results.append(stand_in(reads, type_, name, reason))
            if not certain:
                self.uncertain.add(results[-1])
        return results

    def output(self, x: Any) -> Node:
        """Converts a model's output to its true value: a uint64 is no longer held in two's complement."""
        if not isinstance(x, Node):
            return stand_in(tensors_in([x]), Type(F32, ()), "a sequence", "unsupported")
        try:
            return onnx_widths.unsigned(x) if self.types.of(x) == TensorProto.UINT64 else x
        except UnsupportedError as error:
            return stand_in([x], x.type, str(error), error.reason)


def import_model(
    model: onnx.ModelProto, shapes: Mapping[str, Shape], states: Container[str], file: str, store: WeightStore
) -> Imported:
    """`shapes` gives each input's static shape, and `states` names those that are state. `file` names the model."""
    importer, inputs, operands = _Importer(model, file, store), [], []
    for value in tensors.graph_inputs(model.graph):
        place = Location(file, 0, value.name)
        x = importer.typed(
            tensors.input_node(value, shapes[value.name], value.name in states), value.type.tensor_type.elem_type, place
        )
        inputs.append(x)
        if not tensors.is_plain(value):
            with at(place):
                x = stand_in([x], x.type, "an input that is no tensor of real numbers of known rank", "unsupported")
            importer.uncertain.add(x)
        operands.append(x)
    outputs = {}
    for value, x in zip(model.graph.output, importer.graph({}, _opsets(model), model.graph, operands), strict=True):
        with at(Location(file, 0, value.name)):
            outputs[value.name] = importer.output(x)
    return Imported(Program("import", tuple(inputs), outputs), importer.uses, importer.names)
