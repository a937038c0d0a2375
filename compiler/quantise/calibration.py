"""Fits the snap of every map in a program to calibration rows."""

import math
from collections.abc import Mapping

import numpy as np

from icosa.geometry.icosian import feedback
from icosa.geometry.icosian.snap import Snap, SnappedMap
from icosa.ir import encodings
from icosa.ir.graph import Node, Program, constant
from icosa.ir.types import Array
from icosa.measure.comparators import run_program
from icosa.measure.probes import Probe, affordable, probed, spread
from icosa.measure.rows import Rows

_ROWS, _VALUES = 8192, 1 << 26  # the most input rows, and input values, that are kept
_STEPS = 128  # how many steps of each stream are run when there are plenty of streams
_SAMPLE_ROWS = 16  # the fewest rows kept from each sample, for a map with many, such as a convolution
_HESSIAN_ELEMENTS = 1 << 25  # a map with more is snapped without feedback
# The most multiply-adds in one pass over the weights: (rounds, scales tried, refining passes).
_EFFORTS = {1 << 30: (7, 8, 2), 1 << 36: (11, 8, 1), math.inf: (1, 1, 0)}


def off_the_lattice(snaps: dict[Node, SnappedMap]) -> set[Node]:
    """The weights that the snap changed, which calibration can therefore improve."""
    return {weights for weights, snapped in snaps.items() if snapped.error(weights.array) > 1e-5}


def _group_inputs(node: Node, x: Array, route: Array) -> Array:
    """`[groups, rows, 4 * blocks]`: what each group of outputs sees. A block off a dynamic route is zero."""
    blocks = x.reshape(-1, x.shape[-1] // 4, 4)
    if node.attributes["route"] == "static":
        return blocks[:, route[0]].reshape(len(blocks), route.shape[1], -1).swapaxes(0, 1)
    return spread(x, route, node.weights.shape[1]).reshape(1, len(blocks), -1)


def _fit(
    probe: Probe, trained: Mapping[str, Array], served: Mapping[str, Array], snap: Snap, search: list[int]
) -> SnappedMap | None:
    weights, (x, _, route) = probe.node.weights, probe.operands(trained)
    groups, size = 1 if probe.route else route.shape[1], 4 * weights.shape[1]
    if groups * size**2 > _HESSIAN_ELEMENTS or not np.isfinite(x).all():
        return None
    row_count = x.size // x.shape[-1]
    stride, scale = math.ceil(row_count * groups * size / _VALUES), np.abs(x).max() or 1

    def inputs(values: Mapping[str, Array]) -> Array:
        x, _, route = probe.operands(values)
        return _group_inputs(probe.node, np.nan_to_num(x[::stride] / scale), route[::stride])

    before = inputs(trained)
    after = before if served is trained else inputs(served)
    refitted, hessian = feedback.least_squares(weights.array, before, after, probe.node.attributes["components"])
    return encodings.DEFAULT.calibrated_snap(refitted, hessian, snap, *search)


def calibrated_snaps(program: Program, snap: Snap, rows: Rows, wanted: set[Node]) -> tuple[dict[Node, SnappedMap], int]:
    """The `wanted` weights, and how many rows they were fitted on. Shared weights are fitted to their first map.

    Maps are fitted in order, in a few rounds. Each round sees the inputs that the maps snapped so far give it.
    """
    with_inputs, probes = probed(program, max(_SAMPLE_ROWS, _ROWS // (rows.steps * rows.streams)))
    rows = affordable(rows, with_inputs, _ROWS, _VALUES, _STEPS)
    trained = served = run_program(with_inputs, rows.inputs)
    work = sum(4 * weights.size * weights.shape[1] for weights in wanted)
    rounds, *search = next(effort for most, effort in _EFFORTS.items() if work <= most)
    snaps: dict[Node, SnappedMap] = {}

    def snapped(node: Node, *_: object) -> Node | None:
        return constant(snaps[node].values()) if node in snaps else None

    maps_per_round = math.ceil(len(probes) / rounds)
    for number, probe in enumerate(probes):
        if number and number % maps_per_round == 0:
            served = run_program(with_inputs.rewrite(program.stage, snapped), rows.inputs)
        weights = probe.node.weights
        if weights in wanted and weights not in snaps and (fitted := _fit(probe, trained, served, snap, search)):
            snaps[weights] = fitted
    return snaps, rows.steps * rows.streams
