"""How much of its weights a program stores, and reads in one step.

Bytes are counted here as an artifact stores them. `backends/targets/traffic.py` counts what a target's kernels read.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from icosa.ir.artifact.container import narrowest
from icosa.ir.encodings import ENCODINGS, PAIR
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import F32

_FLOAT_BITS = 16  # the size that a float weight outside a map is expected to have when served


def elements_read(user: Node, tensor: Node) -> int:
    """How many different elements of `tensor` one call of `user` can read."""
    if user.op in ("take", "take_along") and tensor is user.inputs[0]:
        return min(user.size, tensor.size)
    if user.op in MAPS and user.attributes["route"] == "dynamic" and tensor is user.weights:
        return min(tensor.size // tensor.shape[1] * user.route.size, tensor.size)
    return tensor.size


def scalars(node: Node) -> int:
    """The weights in one element of a constant. A block counts as four."""
    return 4 if node.dtype in ENCODINGS else int(node.dtype == F32)


def _reads(program: Program) -> Iterator[tuple[Node, int]]:
    """Each tensor of constants, with the elements of it that a step reads."""
    for node in program.nodes:
        if node.op == CONST and node.size > 1:
            yield node, min(node.size, sum(elements_read(user, node) for user in program.users[node]))


def weight_counts(program: Program, shared: int = 0) -> dict[str, Any]:
    """Scalar weights, read in a step and stored. `shared` of them are copies that an artifact holds only once."""
    read, stored = 0, -shared
    for node, count in _reads(program):
        read, stored = read + scalars(node) * count, stored + scalars(node) * node.size
    read = min(read, stored)
    return {"read": read, "stored": stored, "share": round(read / stored, 4) if stored else 0.0}


def _is_map_weights(program: Program, tensor: Node) -> bool:
    return any(user.op in MAPS and user.weights is tensor for user in program.users[tensor])


def _stored_bits(program: Program, tensor: Node) -> float:
    """The size of one element in an artifact. For a float tensor this is an estimate, with a map as pairs."""
    if tensor.dtype in ENCODINGS:
        return ENCODINGS[tensor.dtype].bits
    if tensor.dtype == F32:
        return PAIR.bits / 4 if _is_map_weights(program, tensor) else _FLOAT_BITS
    return np.iinfo(narrowest(tensor.proven or (0, 1 << 30))).bits


def stored_bytes(program: Program) -> int:
    return int(sum(_stored_bits(program, tensor) * tensor.size for tensor, _ in _reads(program))) // 8


def bytes_read_outside_maps(program: Program) -> int:
    """Bytes that a step reads of every constant but the maps' weights."""
    others = ((tensor, count) for tensor, count in _reads(program) if not _is_map_weights(program, tensor))
    return int(sum(_stored_bits(program, tensor) * count for tensor, count in others)) // 8
