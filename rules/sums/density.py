"""D25 and D30 on sums of products. They run once maps are recognised."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from icosa.ir.build import positions
from icosa.ir.chains import chain_sources
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import Array
from icosa.rules.findings import Finding
from icosa.rules.sums import long_sums, shift_add, table_sums
from icosa.rules.sums.threshold import Threshold

_ACTIVATION_PRODUCTS = ("contract", "attention", "key_scores", "value_sum")
_TABLES = "a table for each input is a product by another name"


def counts_blocks(node: Node) -> bool:
    """Whether a map's `fan_in` is in blocks, and not in channels."""
    return bool(node.attributes["components"] == 4 and node.attributes["terms"] >= 4 * node.attributes["fan_in"].part)


def _map(node: Node, threshold: Threshold) -> Iterator[Finding]:
    part, whole = node.attributes["fan_in"]
    if threshold.is_dense(node.attributes["terms"], part, whole):
        outputs = node.shape[1]
        if node.attributes["components"] == 4:
            note = "it is a quaternion map, so it only lacks a route"
        elif outputs % 4 or whole % 4:
            note = f"it is no quaternion map: its {whole} inputs and {outputs} outputs are not both multiples of 4"
        else:
            note = "it is no quaternion map: its weights form no Hamilton blocks, in adjacent or planar order"
        message = threshold.reach(part, whole, "input blocks" if counts_blocks(node) else "input channels")
        yield Finding("dense-contraction", message, (node.location,), note)
    elif node.attributes["masked"]:
        yield Finding("dense-kernel", "a routed map is computed as a full product", (node.location,))


def _behind(node: Node) -> Iterator[Node]:
    """The node, and what it only moves, casts or scales by a constant, back to where that starts."""
    while True:
        yield node
        variables = [x for x in node.inputs if x.op != CONST]
        scales = node.op in ("mul", "neg", "to_float") or (node.op == "div" and node.inputs[1].op == CONST)
        if node.op == "update" and node.inputs[1].shape[node.attributes["axis"]] == 1:
            node = node.inputs[1]  # the row that is written, which any of the table's may be
        elif node.rearranges or (scales and len(variables) == 1):
            node = node.inputs[0] if node.rearranges else variables[0]
        else:
            return


def _origin(node: Node) -> tuple[Node, Array]:
    """The last node behind `node`, and which of its elements each one comes from."""
    *steps, origin = _behind(node)
    index = positions(origin)
    for step in reversed(steps):
        index = step.rearrange(index) if step.rearranges else np.broadcast_to(index, step.shape)
    return origin, index


def _varies(index: Array) -> bool:
    return bool((index != index[:, :1]).any())


def _summed_factors(node: Node) -> list[tuple[Node, Array]]:
    """For a sum of products or table reads, each operand's origin, with its elements as `[sums, terms]`."""
    if node.op == "matmul":
        (a, rows), (b, columns) = map(_origin, node.inputs)
        return [(a, rows.reshape(-1, rows.shape[2])), (b, columns.mT.reshape(-1, rows.shape[2]))]
    *_, summed = _behind(node.inputs[0])
    reads_tables = summed.op in ("take", "take_along") and summed.inputs[0].op == CONST
    if not reads_tables and (summed.op not in ("mul", "div") or any(x.data is not None for x in summed.inputs)):
        return []
    index, axes = _origin(node.inputs[0])[1], node.attributes["axes"]
    index = np.moveaxis(index, axes, range(-len(axes), 0)).reshape(node.size, -1)
    if not reads_tables:
        operands = map(_origin, summed.inputs)
        return [(x, np.broadcast_to(own, summed.shape).ravel()[index]) for x, own in operands]
    return _table_reads(summed, index)


def _table_reads(read: Node, index: Array) -> list[tuple[Node, Array]]:
    """Which table and which input each term uses. One table for every term is an embedding and an equal-weight sum."""
    (table, chosen), axis = read.inputs, read.attributes["axis"]
    if read.op == "take_along":
        coordinates = np.unravel_index(index, read.shape)
        tables = sum((c for other, c in enumerate(coordinates) if other != axis), np.zeros_like(index))
        x, own = _origin(chosen)
        return [(table, tables), (x, own.ravel()[index])]
    place = index // math.prod(table.shape[axis + 1 :]) % chosen.size
    start, own = _origin(chosen)
    while start.op == "select":  # the wrap-around of a negative index
        start = start.inputs[2]
    offsets = [x for x in start.inputs if x.data is not None] if start.op == "add" else []
    if not offsets:
        return []
    x, inner = _origin(next(x for x in start.inputs if x is not offsets[0]))
    tables, inputs = (
        np.broadcast_to(part, start.shape).ravel()[own.ravel()[place]] for part in (offsets[0].array, inner)
    )
    return [(table, tables), (x, inputs)]


def _activation_products(node: Node, length: int) -> Finding:
    return Finding("dense-contraction", f"it sums {length} products of two activations", (node.location,))


def _sum(node: Node, threshold: Threshold, sources: Mapping[Node, Node]) -> Iterator[Finding]:
    length = node.inputs[0].shape[2] if node.op == "matmul" else node.inputs[0].size // node.size
    if node.op == "reduce_sum" and length > 1 and (found := table_sums.reach(node)):
        if threshold.is_dense(found.part, int(found.part * table_sums.certain_share(node)), found.whole):
            yield Finding("dense-contraction", threshold.reach(*found, "inputs"), (node.location,), _TABLES)
        return
    if length <= threshold.terms or not (factors := _summed_factors(node)):
        return
    (a, left), (b, right) = factors
    squares = sources.get(a, a) is sources.get(b, b) and np.array_equal(left, right)
    if missing := next((x for x in (a, b) if x.op == CONST and x.data is None), None):
        yield Finding("unverified", f"the weights {missing.name} are missing", (node.location,))
    elif (squares and (node.op != "matmul" or node.shape[1:] == (1, 1))) or not (_varies(left) and _varies(right)):
        return
    elif a.op != CONST:
        yield _activation_products(node, length)
    else:
        coordinates = np.unravel_index(right[0], b.shape)
        part, whole = (
            len(np.unique(right[0])),
            math.prod(n for n, c in zip(b.shape, coordinates, strict=True) if np.ptp(c)),
        )
        if threshold.is_dense(length, part, whole):
            yield Finding("dense-contraction", threshold.reach(part, whole, "inputs"), (node.location,), _TABLES)


def findings(program: Program, threshold: Threshold) -> Iterator[Finding]:
    sources, reported = chain_sources(program), set[Node]()
    for node in program.nodes:
        if node.op in (*MAPS, "matmul", "reduce_sum") and node.size:
            for finding in _map(node, threshold) if node.op in MAPS else _sum(node, threshold, sources):
                reported.add(node)
                yield finding
        elif node.op in _ACTIVATION_PRODUCTS:
            length = max(node.inputs[0].shape[2], node.inputs[1].shape[0] if node.op == "attention" else 0)
            if length > threshold.terms:
                yield _activation_products(node, length)
    yield from long_sums.findings(program, threshold, reported)
    yield from shift_add.findings(program, threshold.terms)
