"""Runs a model on a few made-up rows, together and one at a time. A constant could tell rows their position."""

from collections.abc import Mapping

import numpy as np

from icosa.ir.graph import INPUT, Node, Program, next_name
from icosa.ir.types import F32, Array
from icosa.lowering.obstacles import input_range
from icosa.measure.dependence import FEW_ROWS, Dependence
from icosa.measure.evaluation import walk

type Arrays = dict[str, Array]
_LARGEST_INTEGER = 15


def is_close(a: Array, b: Array, tolerance: float = 1e-3) -> bool:
    largest = float(np.finfo(np.float32).max)
    a, b = (np.nan_to_num(x.astype(np.float64)).clip(-largest, largest) for x in (a, b))
    return bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a))


def _run(program: Program, feeds: Mapping[str, Array]) -> Arrays:
    """Works in float64, since a matrix product rounds differently for each number of rows."""

    def value_of(node: Node, operands: list[Array]) -> Array:
        if node.op == INPUT:
            return feeds[node.name]
        if node.inputs:
            return node.evaluate(operands)
        return node.array[None].astype(np.float64) if node.dtype == F32 and node.size == 1 else node.array[None]

    return walk(program, value_of)


def _made_up(program: Program, x: Node, count: int, rng: np.random.Generator) -> Array:
    if x.dtype == F32:
        return rng.random((count, *x.shape)) + 0.25
    low, high = input_range(program, x)
    return rng.integers(max(low, 0), min(high, _LARGEST_INTEGER) + 1, (count, *x.shape))


def _as_steps(program: Program, feeds: Arrays, batched: Mapping[str, int]) -> Arrays:
    """The results of each step, and the last value of the state that all rows share."""
    shared = {next_name(x.name): x.name for x in program.states if x.name not in batched}
    given, steps = dict(feeds), []
    for row in range(FEW_ROWS):
        steps.append(_run(program, given | {name: feeds[name][row : row + 1] for name in batched}))
        given |= {name: steps[-1][following] for following, name in shared.items()}
    results = {name: np.concatenate([step[name] for step in steps]) for name in program.outputs}
    return results | {name: steps[-1][name] for name in shared}


def differing_output(single: Program, batch: Program, batched: Mapping[str, int], found: Dependence) -> str | None:
    """An output that differs between `FEW_ROWS` calls and one call on them all.

    It raises `IndexError` if the made-up integers lie outside a table.
    """
    rng = np.random.default_rng(0)
    feeds = {x.name: _made_up(single, x, FEW_ROWS if x.name in batched else 1, rng) for x in single.inputs}
    together = _run(batch, feeds | {name: feeds[name].swapaxes(0, axis + 1) for name, axis in batched.items()})
    alone = _as_steps(single, feeds, batched) if found.is_time else _run(single, feeds)
    for name, x in alone.items():
        if name in found.axes:
            rows = np.moveaxis(together[name][0], found.axes[name], 0)
            x = np.broadcast_to(x, (FEW_ROWS, *x.shape[1:]))
            x = np.moveaxis(x, found.axes[name] + 1, 1) if found.axes[name] else x
            if not is_close(x.ravel(), rows.ravel()):
                return name
        elif found.is_time and not is_close(x, together[name]):
            return name
    return None
