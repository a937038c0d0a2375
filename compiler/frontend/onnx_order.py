"""Puts ONNX nodes in an order in which each value is defined before it is read. Graph editors often do not."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

import onnx

from icosa.ir.errors import IcosaError


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _sort(owner: onnx.GraphProto | onnx.FunctionProto) -> set[str]:
    """Sorts the nodes here and in every subgraph. Returns the names that they read from an outer graph."""
    reads = [set(node.input).union(*map(_sort, _subgraphs(node))) for node in owner.node]
    if isinstance(owner, onnx.GraphProto):
        given = {value.name for value in owner.input} | {tensor.name for tensor in owner.initializer}
        results = {value.name for value in owner.output}
    else:
        given, results = set(owner.input), set(owner.output)
    producers: dict[str, int] = {}
    for number, node in enumerate(owner.node):
        for name in set(node.output) - given - {""}:
            producers.setdefault(name, number)
    needs = {
        number: [producers[name] for name in sorted(names & producers.keys())] for number, names in enumerate(reads)
    }
    if any(needed >= number for number in needs for needed in needs[number]):
        try:
            nodes = [owner.node[number] for number in TopologicalSorter(needs).static_order()]
        except CycleError as error:
            node = owner.node[error.args[1][0]]
            raise IcosaError(f"{node.op_type} node {node.name or node.output[0]} depends on its own result") from None
        del owner.node[:]
        owner.node.extend(nodes)
    return results.union(*reads) - given - producers.keys()


def sort_nodes(model: onnx.ModelProto) -> None:
    """Sorts in place. Nodes that are in order stay as they are."""
    _sort(model.graph)
    for function in model.functions:
        _sort(function)
