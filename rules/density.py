"""D25 and D30 on sums of products. They run once maps are recognised."""

import math
from collections.abc import Iterator

import numpy as np

from icosa.ir.build import positions
from icosa.ir.chains import chain_sources
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import Array
from icosa.rules.findings import Finding
from icosa.rules.functions import GATED_RECURRENCES

MAX_TERMS = 8


def _map(node: Node) -> Iterator[Finding]:
    (part, whole), terms, quaternion = (
        node.attributes["fan_in"],
        node.attributes["terms"],
        node.attributes["components"] == 4,
    )
    if terms > MAX_TERMS and part > 1 and 2 * part > whole:
        reach = f"all {whole}" if part == whole else f"{part} of the {whole}"
        unit = "input blocks" if quaternion and terms >= 4 * part else "input channels"
        kind = "it is a quaternion map, so it only lacks a route"
        note = kind if quaternion else "it is a real map: its weights do not form Hamilton blocks"
        yield Finding("dense-contraction", f"an output sums over {reach} {unit}", (node.location,), note)
    elif node.attributes["masked"]:
        yield Finding("dense-kernel", "a routed map is computed as a full product", (node.location,))


def _origin(node: Node) -> tuple[Node, Array]:
    """The node that `node` only rearranges, and which of its elements each one is."""
    moves = []
    while node.rearranges:
        moves.append(node)
        node = node.inputs[0]
    index = positions(node)
    for move in reversed(moves):
        index = move.rearrange(index)
    return node, index


def _summed_factors(node: Node) -> tuple[int, list[tuple[Node, Array]]] | None:
    """For a sum of products: its length, and each factor's origin with its elements as `[sums, terms]`."""
    if node.op == "matmul":
        (a, rows), (b, columns) = map(_origin, node.inputs)
        return rows.shape[2], [(a, rows.reshape(-1, rows.shape[2])), (b, columns.mT.reshape(-1, rows.shape[2]))]
    if node.op != "reduce_sum":
        return None
    (product, index), axes = _origin(node.inputs[0]), node.attributes["axes"]
    length = math.prod(index.shape[axis] for axis in axes)
    if product.op != "mul" or length <= MAX_TERMS or any(x.data is not None for x in product.inputs):
        return None
    index = np.moveaxis(index, axes, range(-len(axes), 0)).reshape(-1, length)
    return length, [(x, np.broadcast_to(own, product.shape).ravel()[index]) for x, own in map(_origin, product.inputs)]


def dense_contractions(program: Program) -> Iterator[Finding]:
    sources = chain_sources(program)
    for node in program.nodes:
        if node.op in MAPS:
            yield from _map(node)
        elif node.op == "opaque" and (op := node.attributes["name"].split(" ")[0]) in GATED_RECURRENCES:
            yield Finding("dense-contraction", f"{op} sums over all of its inputs and state", (node.location,))
        elif (found := _summed_factors(node)) and found[0] > MAX_TERMS:
            length, ((a, left), (b, right)) = found
            squares = sources.get(a, a) is sources.get(b, b) and np.array_equal(left, right)
            squares &= node.op != "matmul" or node.shape[1:] == (1, 1)
            if missing := next((x for x in (a, b) if x.op == CONST and x.data is None), None):
                yield Finding("unverified", f"the weights {missing.name} are missing", (node.location,))
            elif not squares and np.ptp(left, axis=1).any() and np.ptp(right, axis=1).any():
                yield Finding("dense-contraction", f"it sums {length} products of two activations", (node.location,))
