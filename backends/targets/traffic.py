"""The bytes of weights that a step reads on each target. Nothing here depends on the host.

Each kernel lays a map's blocks out in its own way, with padding, so this is more than the artifact stores.
"""

from dataclasses import replace

import numpy as np

from icosa.backends.kernels.registry import kernel_for
from icosa.backends.targets import TARGETS, Target
from icosa.ir import encodings, usage
from icosa.ir.graph import Node, Program, constant
from icosa.ir.ops import MAPS
from icosa.ir.types import F32


def _as_served(node: Node) -> Node:
    """A float map as one of pairs. A kernel's layout depends only on the route and on which blocks are zero."""
    if node.dtype != F32:
        return node
    x, weights, route = node.inputs
    is_live = np.ones(weights.shape[:2], bool) if weights.data is None else weights.array.any(-1)
    zero = np.uint32(encodings.PAIR.zero_block)
    codes = constant(np.where(is_live, ~zero, zero), dtype=encodings.PAIR.dtype)
    return replace(node, op=encodings.PAIR.products["integer"].op, inputs=(x, codes, route))


def _map_bytes(program: Program, family: str) -> int:
    """A byte that several rows read counts once, and so does one that several maps read."""
    read: dict[Node, int] = {}
    for node in (node for node in program.nodes if node.op in MAPS):
        whole, weights = kernel_for(_as_served(node), family).weight_bytes, node.weights
        own = whole * usage.elements_read(node, weights) // weights.size
        read[weights] = min(read.get(weights, 0) + own, whole)
    return sum(read.values())


def bytes_read(program: Program, target: Target) -> int:
    """The maps' weights as the target's kernels hold them, and other constants at their stored width."""
    return _map_bytes(program, target.kernels) + usage.bytes_read_outside_maps(program)


def bytes_read_by_target(program: Program) -> dict[str, int]:
    named = {target.architecture.report_name(target): target for target in TARGETS.values()}
    by_family = {target.kernels: target for target in named.values()}
    counts = {family: bytes_read(program, target) for family, target in by_family.items()}
    return {name: counts[target.kernels] for name, target in named.items()}
