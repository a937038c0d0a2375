"""Cuts data down to the rows that a budget of float work allows."""

import numpy as np

from icosa.ir.graph import Program
from icosa.measure.rows import Rows

_VALUE_COST = 24  # NumPy makes one value in the time that BLAS takes for this many multiply-adds
_FEWEST_ROWS, MOST_ROWS = 16, 8192
_LARGE_RESULT, _FEWEST_LARGE_ROWS = 1 << 16, 3  # one such result, as an image is, holds many samples of the error
_FEWEST_STEPS, _MOST_STEPS = 128, 512  # of each stream: steps run one after another, and streams together


def _cost_of_a_row(program: Program) -> int:
    """A loop's body counts once for each turn that it may take. A write costs nothing, however large its table is."""
    costs = {x: _VALUE_COST * x.size for x in program.nodes if x.inputs and x.op not in ("reshape", "update", "carry")}
    costs |= {x: costs[x] + 4 * x.size * x.route.shape[1] for x in program.nodes if x.op == "quaternion_map"}
    for loop in program.loops.values():
        _, most_turns = loop.count.proven or (1, 1)
        costs |= {x: costs[x] * most_turns for x in loop.body if x in costs}
    return sum(costs.values())


def affordable_rows(program: Program, multiply_adds: int, most_rows: int) -> int:
    is_large = sum(x.size for x in program.results.values()) >= _LARGE_RESULT
    return max(
        _FEWEST_LARGE_ROWS if is_large else _FEWEST_ROWS,
        min(most_rows, multiply_adds // max(1, _cost_of_a_row(program))),
    )


def within_budget(rows: Rows, program: Program, multiply_adds: int, most_rows: int = MOST_ROWS) -> Rows:
    """Evenly spaced streams and their first steps, with their labels."""
    count = affordable_rows(program, multiply_adds, most_rows)
    steps = min(rows.steps, _MOST_STEPS, max(_FEWEST_STEPS, count // rows.streams))
    streams = np.linspace(0, rows.streams, min(rows.streams, max(1, count // steps)), endpoint=False).astype(int)
    labels = rows.labels
    if labels is not None and labels.size % (rows.steps * rows.streams) == 0:
        labels = labels.reshape(rows.steps, rows.streams, -1)[:steps, streams].ravel()
    return Rows({name: x[:steps, streams] for name, x in rows.inputs.items()}, steps, len(streams), labels)
