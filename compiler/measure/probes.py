"""A program with each map's input, route and output as further outputs, and the rows that there is room to probe."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program
from icosa.ir.loop_building import with_turns_collected
from icosa.ir.types import Array
from icosa.measure.choices import choices
from icosa.measure.rows import Rows


class Probe(NamedTuple):
    node: Node
    x: str
    route: str  # empty for a static one
    y: str

    def operands(self, values: Mapping[str, Array]) -> list[Array]:
        """The map's operands, with steps and streams as one axis of samples."""
        _, weights, route = self.node.inputs
        chosen = (
            values[self.route].reshape(-1, *values[self.route].shape[2:]).astype(int)
            if self.route
            else route.array[None]
        )
        return [values[self.x].reshape(-1, *values[self.x].shape[2:]), weights.array[None], chosen]


def probed(program: Program, input_rows: int | None = None) -> tuple[Program, list[Probe]]:
    """Adds each map's input, dynamic route and result to the program's outputs, and each codebook's choices.

    Without, the choices of each codebook are outputs too.
    """
    outputs, probes = dict(program.outputs) | ({} if input_rows else choices(program)), []
    for number, node in enumerate(node for node in program.nodes if node.op == "quaternion_map"):
        route = f".route.{number}" if node.attributes["route"] == "dynamic" else ""
        probes.append(Probe(node, f".x.{number}", route, "" if input_rows else f".y.{number}"))
        for name, x in zip(probes[-1][1:], (node.inputs[0], node.inputs[2], node), strict=True):
            if name:
                kept = np.linspace(0, x.shape[0] - 1, min(input_rows or x.shape[0], x.shape[0])).astype(np.int64)
                outputs[name] = x if len(kept) == x.shape[0] else build.take(x, kept)
    return with_turns_collected(Program(program.stage, program.inputs, outputs)), probes


def affordable(rows: Rows, program: Program, most_rows: int, most_values: int, short: int | None = None) -> Rows:
    """Samples evenly spaced streams and their first steps, within both limits. Many streams get `short` steps."""
    count = max(1, min(most_rows, most_values // sum(x.size for x in program.outputs.values())))
    steps = min(rows.steps, count, max(short or count, count // rows.streams))
    stride = -(-rows.streams // max(1, count // steps))
    inputs = {name: x[:steps, ::stride] for name, x in rows.inputs.items()}
    return Rows(inputs, steps, len(range(0, rows.streams, stride)), None)


def spread(x: Array, route: Array, choices: int) -> Array:
    """Scatters the blocks that a dynamic route picked to their places in `[rows, choices, 4]`. The rest are zero."""
    route = route.reshape(-1, route.shape[-1])
    blocks = np.zeros((len(route), choices, 4), np.float32)
    np.add.at(blocks, (np.arange(len(route))[:, None], route), x.reshape(*route.shape, 4))
    return blocks
