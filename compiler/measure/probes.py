"""A program with each map's input, route and output as further outputs, and the rows that there is room to probe."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from icosa.ir import build
from icosa.ir.graph import Node, Program
from icosa.ir.loop_building import with_turns_collected
from icosa.ir.types import Array
from icosa.measure.choices import choices
from icosa.measure.rows import Rows


def _merge_steps(values: Array) -> Array:
    """Makes one axis of samples from the steps and the streams."""
    return values.reshape(-1, *values.shape[2:])


class Probe(NamedTuple):
    """A map, and the names of the extra outputs that show its values. A name is empty if there is no such output."""

    node: Node
    x: str
    route: str  # only a dynamic route is an output
    y: str

    def operands(self, values: Mapping[str, Array]) -> list[Array]:
        """The map's input, weights and route in a probed run, each with a leading axis of samples."""
        route = _merge_steps(values[self.route]).astype(int) if self.route else self.node.route.array[None]
        return [_merge_steps(values[self.x]), self.node.weights.array[None], route]


def _spaced_rows(x: Node, most_rows: int | None) -> Node:
    rows = x.shape[0]
    if not most_rows or rows <= most_rows:
        return x
    return build.take(x, np.linspace(0, rows - 1, most_rows).astype(np.int64))


def probed(program: Program, input_rows: int | None = None) -> tuple[Program, list[Probe]]:
    """Adds each map's input, dynamic route and result to the program's outputs, and each codebook's choices.

    With `input_rows`, it adds only the inputs and routes, and at most that many evenly spaced rows of each.
    """
    outputs = dict(program.outputs)
    if not input_rows:
        outputs |= choices(program)
    probes = []
    maps = (node for node in program.nodes if node.op == "quaternion_map")
    for number, node in enumerate(maps):
        probe = Probe(
            node,
            x=f".x.{number}",
            route=f".route.{number}" if node.attributes["route"] == "dynamic" else "",
            y="" if input_rows else f".y.{number}",
        )
        probes.append(probe)
        for name, value in ((probe.x, node.inputs[0]), (probe.route, node.route), (probe.y, node)):
            if name:
                outputs[name] = _spaced_rows(value, input_rows)
    return with_turns_collected(Program(program.stage, program.inputs, outputs)), probes


def affordable(rows: Rows, program: Program, most_rows: int, most_values: int) -> Rows:
    """Samples evenly spaced streams and their first steps, within both limits."""
    count = max(1, min(most_rows, most_values // max(1, sum(x.size for x in program.results.values()))))
    steps = min(rows.steps, count)
    stride = math.ceil(rows.streams / max(1, count // steps))
    inputs = {name: x[:steps, ::stride] for name, x in rows.inputs.items()}
    return Rows(inputs, steps, len(range(0, rows.streams, stride)), None)


def spread(x: Array, route: Array, choices: int) -> Array:
    """Scatters the blocks that a dynamic route picked to their places in `[rows, choices, 4]`. The rest are zero."""
    route = route.reshape(-1, route.shape[-1])
    blocks = np.zeros((len(route), choices, 4), np.float32)
    np.add.at(blocks, (np.arange(len(route))[:, None], route), x.reshape(*route.shape, 4))
    return blocks
