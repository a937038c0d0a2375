"""How much of its weights a program stores, and reads in one step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from icosa.geometry.icosian import alphabet
from icosa.ir.artifact.container import narrowest
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import F32, ICOSIAN

_FLOAT_BITS = 16  # that a weight outside a map takes when served


def elements_read(user: Node, tensor: Node) -> int:
    if user.op in ("take", "take_along") and tensor is user.inputs[0]:
        return min(user.size, tensor.size)
    if user.op in MAPS and user.attributes["route"] == "dynamic" and tensor is user.inputs[1]:
        return min(tensor.size // tensor.shape[1] * user.inputs[2].size, tensor.size)
    return tensor.size


def scalars(node: Node) -> int:
    """The weights in one element of a constant. A block counts as four."""
    return {F32: 1, ICOSIAN: 4}.get(node.dtype, 0)


def _reads(program: Program) -> Iterator[tuple[Node, int]]:
    """Each tensor of constants, with the elements of it that a step reads."""
    for node in program.nodes:
        if node.op == CONST and node.size > 1:
            yield node, min(node.size, sum(elements_read(user, node) for user in program.users[node]))


def weight_counts(program: Program) -> dict[str, Any]:
    """Scalar weights, read in a step and stored."""
    read = stored = 0
    for node, count in _reads(program):
        read, stored = read + scalars(node) * count, stored + scalars(node) * node.size
    return {"read": read, "stored": stored, "share": round(read / stored, 4) if stored else 0.0}


def byte_counts(program: Program) -> tuple[int, int]:
    """Bytes read in a step and stored, as an artifact holds them. For a float program this is an estimate."""
    read = stored = 0.0
    for node, count in _reads(program):
        bits: float
        if node.dtype == F32:
            bits = alphabet.BITS / 4 if any(user.op in MAPS for user in program.users[node]) else _FLOAT_BITS
        else:
            bits = alphabet.BITS if node.dtype == ICOSIAN else np.iinfo(narrowest(node.proven or (0, 1 << 30))).bits
        read, stored = read + bits * count, stored + bits * node.size
    return int(read) // 8, int(stored) // 8
