"""How much of its constants a program reads in one step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from icosa.geometry import alphabet
from icosa.ir.artifact import narrowest
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.types import F32, ICOSIAN


def _reads(program: Program) -> Iterator[tuple[Node, int]]:
    """Each tensor of constants, with the elements of it that a step reads."""

    def read_by(user: Node, tensor: Node) -> int:
        if user.op in ("take", "take_along") and tensor is user.inputs[0]:
            return user.size
        if user.op in MAPS and user.attributes["route"] == "dynamic" and tensor is user.inputs[1]:
            return tensor.size // tensor.shape[1] * user.inputs[2].size
        return tensor.size

    for node in program.nodes:
        if node.op == CONST and node.size > 1:
            yield node, min(node.size, sum(read_by(user, node) for user in program.users[node]))


def weight_counts(program: Program) -> dict[str, Any]:
    """Scalar weights, read in a step and stored. A block counts as four."""
    read = stored = 0
    for node, count in _reads(program):
        scalars = {F32: 1, ICOSIAN: 4}.get(node.dtype, 0)
        read, stored = read + scalars * count, stored + scalars * node.size
    return {"read": read, "stored": stored, "share": round(read / stored, 4) if stored else 0.0}


def bytes_read(program: Program) -> int:
    """Of a served program's constants, as the artifact stores them."""
    bits = 0
    for node, count in _reads(program):
        bits += count * (alphabet.BITS if node.dtype == ICOSIAN else np.iinfo(narrowest(node.bounds)).bits)
    return bits // 8
