"""Runs a float program in NumPy over many steps and streams, a node at a time.

Only the nodes on a cycle through a state must go step by step. Every other node is evaluated for many steps at once,
so a map's weights are read once for all of them, by one matrix product.
"""

from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from icosa.ir.graph import CONST, Node, Program
from icosa.ir.types import F32, Array
from icosa.measure.evaluation import Walk
from icosa.progress import tracked

_MOST_SAMPLES = 4096  # steps times streams, at a time
_MOST_VALUES = 1 << 25  # in one node's array


class Snapped(Protocol):
    def values(self) -> Array:
        """The float weights that are served."""


class _Stage(NamedTuple):
    """One node, or all those of a cycle."""

    nodes: list[Node]
    states: dict[Node, Node]  # those among them, with their next values
    reads: set[Node]  # from outside
    gives: set[Node]  # to later stages, and as results


def _in_cycles(needs: Mapping[Node, tuple[Node, ...]]) -> list[list[Node]]:
    """Groups the nodes that depend on each other, and orders the groups so that each follows all that it reads."""
    numbers = {node: number for number, node in enumerate(needs)}
    edges = np.array([(numbers[node], numbers[x]) for node in needs for x in needs[node] if x in numbers], int)
    graph = sparse.coo_array((np.ones(len(edges)), edges.reshape(-1, 2).T), shape=(len(needs), len(needs)))
    _, labels = csgraph.connected_components(graph, connection="strong")
    groups: dict[int, list[Node]] = {}
    order = TopologicalSorter[int]()
    for node, label in zip(needs, labels, strict=True):
        groups.setdefault(label, []).append(node)
        order.add(label, *({labels[numbers[x]] for x in needs[node] if x in numbers} - {label}))
    return [groups[label] for label in order.static_order()]


def _stages(program: Program) -> list[_Stage]:
    """A program with no state is one stage. So is one with loops, whose nodes must stay together."""
    computed = [node for node in program.nodes if node.inputs or node in program.states]
    needs = {node: node.inputs or (program.states[node],) for node in computed}
    stays_whole = program.loops or not program.states
    stages, wanted = [], set(program.results.values())
    for nodes in reversed([computed] if stays_whole else _in_cycles(needs)):
        states = {node: program.states[node] for node in nodes if node in program.states}
        reads = {x for node in nodes for x in needs[node]}.difference(nodes)
        stages.append(_Stage(nodes, states, reads, wanted.intersection(nodes)))
        wanted |= reads
    return stages[::-1]


def _held_type(node: Node) -> type[np.generic]:
    return np.float32 if node.dtype == F32 else np.int64


class FloatRun:
    """Every array has a leading axis of samples: the streams of one step, then those of the next, or one for all.

    The weights of `snaps` take the place of the program's own. A subclass may change what `value` gives.
    """

    def __init__(self, program: Program, snaps: Mapping[Node, Snapped] | None = None) -> None:
        self.program, self._snaps = program, snaps or {}
        self.streams = range(0)  # those that are being evaluated
        self._stages = _stages(program)
        self._last_reader = {x: number for number, stage in enumerate(self._stages) for x in stage.reads}
        self._results = set(program.results.values())

    def value(self, node: Node, operands: list[Array]) -> Array:
        if node in self._snaps:
            return self._snaps[node].values().astype(np.float32, copy=False)[None]
        return node.evaluate(operands) if node.inputs else node.array[None]

    def _step_by_step(
        self, stage: _Stage, values: Mapping[Node, Array], states: dict[Node, Array], steps: int
    ) -> dict[Node, Array]:
        """Evaluates a stage that has states, and advances them in `states`."""
        count = len(self.streams)
        outside = {x: self.value(x, []) if x.op == CONST else values[x] for x in stage.reads}
        one_step = Walk(stage.nodes, {*stage.gives, *stage.states.values()}, self.program.loops)
        results = {x: np.empty((steps * count, *x.shape), _held_type(x)) for x in stage.gives}
        for start in range(0, steps * count, count):
            now = slice(start, start + count)
            given = {node: x if len(x) == 1 else x[now] for node, x in outside.items()}
            found = one_step(given | {x: states[x] for x in stage.states}, self.value)
            for node, result in results.items():
                result[now] = found[node]
            for state, following in stage.states.items():
                states[state] = np.broadcast_to(found[following], states[state].shape).astype(_held_type(state))
        return results

    def _advance(self, values: dict[Node, Array], states: dict[Node, Array], steps: int) -> dict[str, Array]:
        """Takes some steps, given the inputs' `values`."""
        for number, stage in enumerate(self._stages):
            if stage.states:
                values |= self._step_by_step(stage, values, states, steps)
            else:
                given = {x: values[x] for x in stage.reads if x.op != CONST}
                values |= Walk(stage.nodes, stage.gives, self.program.loops)(given, self.value)
            for x in stage.reads - self._results:
                if self._last_reader[x] == number:
                    values.pop(x, None)
        return {name: self.value(x, []) if x.op == CONST else values[x] for name, x in self.program.results.items()}

    def _pieces(self, steps: int, streams: int) -> Iterator[tuple[range, range]]:
        """The steps and the streams to take together, with each stream's steps in order."""
        largest = max(node.size for node in self.program.nodes if node.op != CONST)
        samples = max(1, min(_MOST_SAMPLES, _MOST_VALUES // max(1, largest)))
        together = min(samples, streams)
        for first in range(0, streams, together):
            for start in range(0, steps, samples // together):
                yield range(steps)[start : start + samples // together], range(streams)[first : first + together]

    def __call__(self, inputs: Mapping[str, Array], doing: str = "") -> dict[str, Array]:
        """Runs each stream from zero state. Arrays are `[steps, streams, *shape]`, and results float32 or int64.

        Progress is reported under `doing`, if that is given.
        """
        program, leading = self.program, next(iter(inputs.values())).shape[:2]
        results = {name: np.empty((*leading, *x.shape), _held_type(x)) for name, x in program.results.items()}
        pieces = list(self._pieces(*leading))
        for steps, self.streams in tracked(pieces, doing) if doing else pieces:
            piece = slice(steps.start, steps.stop), slice(self.streams.start, self.streams.stop)
            if not steps.start:
                states = {x: np.zeros((len(self.streams), *x.shape), _held_type(x)) for x in program.states}
            samples = len(steps) * len(self.streams)
            with np.errstate(over="ignore"):
                fed = (x for x in program.inputs if x not in states)
                given = {x: inputs[x.name][piece].astype(_held_type(x)).reshape(samples, *x.shape) for x in fed}
                for name, x in self._advance(given, states, len(steps)).items():
                    results[name][piece] = x if len(x) == 1 else x.reshape(results[name][piece].shape)
        return results
