"""Runs a float program in NumPy over many steps and streams, a node at a time.

Only the nodes on a cycle through a state must go step by step. Every other node is evaluated for many steps at once,
so a map's weights are read once for all of them, by one matrix product. So is a decoder's attention, since a
step reads only the part of the cache that was written before it.
"""

from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from icosa.ir.graph import CONST, Node, Program
from icosa.ir.ports import POSITION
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


def _cache_writes(program: Program, steps: int) -> set[Node]:
    """A decoder's writes at its position, to caches that it only attends to, unless it would run past their end."""
    writes = {x for state, x in program.states.items() if x.op == "update" and program.users[state] == [x]}
    others = [state for state, x in program.states.items() if x not in writes]
    is_decoder = [x.name for x in others] == [POSITION] and not program.loops
    only_attends = all(y.op == "attention" for x in writes for y in program.users[x])
    return writes if is_decoder and only_attends and steps <= others[0].bounds[1] else set()


def _stages(program: Program, cache_writes: set[Node]) -> list[_Stage]:
    """A program with no state is one stage. So is one with loops, whose nodes must stay together."""
    caches = {x.table for x in cache_writes}
    computed = [node for node in program.nodes if node.inputs or (node in program.states and node not in caches)]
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
        self._results = set(program.results.values())
        self._writes: set[Node] = set()

    def _attended(self, node: Node, operands: list[Array]) -> Array:
        query, keys, values, *others = operands
        count, results = len(self.streams), []
        for stream in range(count):
            own_query, *own_others = (x[stream::count] if len(x) > 1 else x for x in (query, *others))
            results.append(node.evaluate([own_query, keys[stream][None], values[stream][None], *own_others]))
        return np.stack(results, 1).reshape(-1, *node.shape)

    def value(self, node: Node, operands: list[Array]) -> Array:
        if node in self._snaps:
            return self._snaps[node].values().astype(np.float32, copy=False)[None]
        if node in self._writes:  # a cache has one sample for each stream, which all of its steps share
            cache, rows, position = operands
            cache[np.arange(len(position)) % len(cache), position] = rows[:, 0]
            return cache
        if node.op == "attention" and self._writes.issuperset(node.inputs[1:3]):
            return self._attended(node, operands)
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

    def _advance(
        self, stages: list[_Stage], values: dict[Node, Array], states: dict[Node, Array], steps: int
    ) -> dict[str, Array]:
        """Takes some steps, given the `values` of the inputs and the caches."""
        last_reader = {x: number for number, stage in enumerate(stages) for x in stage.reads}
        for number, stage in enumerate(stages):
            if stage.states:
                values |= self._step_by_step(stage, values, states, steps)
            else:
                given = {x: values[x] for x in stage.reads if x.op != CONST}
                values |= Walk(stage.nodes, stage.gives, self.program.loops)(given, self.value)
            for x in stage.reads - self._results:
                if last_reader[x] == number:
                    values.pop(x, None)
        return {name: self.value(x, []) if x.op == CONST else values[x] for name, x in self.program.results.items()}

    def _pieces(self, steps: int, streams: int) -> Iterator[tuple[range, range]]:
        """The steps and the streams to take together, with each stream's steps in order."""
        shared = {x for write in self._writes for x in (write, write.table)}
        largest = max(node.size for node in self.program.nodes if node.op != CONST and node not in shared)
        samples = max(1, min(_MOST_SAMPLES, _MOST_VALUES // max(1, largest)))
        together = min(max(1, samples // steps) if shared else samples, streams)
        for first in range(0, streams, together):
            for start in range(0, steps, samples // together):
                yield range(steps)[start : start + samples // together], range(streams)[first : first + together]

    def __call__(self, inputs: Mapping[str, Array], doing: str = "") -> dict[str, Array]:
        """Runs each stream from zero state. Arrays are `[steps, streams, *shape]`, and results float32 or int64.

        Progress is reported under `doing`, if that is given.
        """
        program, leading = self.program, next(iter(inputs.values())).shape[:2]
        self._writes = _cache_writes(program, leading[0])
        stages, pieces = _stages(program, self._writes), list(self._pieces(*leading))
        cache_shapes = {x.table: (leading[0], *x.shape[1:]) for x in self._writes}
        results = {name: np.empty((*leading, *x.shape), _held_type(x)) for name, x in program.results.items()}
        for steps, self.streams in tracked(pieces, doing) if doing else pieces:
            piece, count = np.s_[steps.start : steps.stop, self.streams.start : self.streams.stop], len(self.streams)
            if not steps.start:
                states = {x: np.zeros((count, *cache_shapes.get(x, x.shape)), _held_type(x)) for x in program.states}
            given = {x: states[x] for x in cache_shapes}
            with np.errstate(over="ignore"):
                for x in (x for x in program.inputs if x not in states):
                    given[x] = inputs[x.name][piece].astype(_held_type(x)).reshape(len(steps) * count, *x.shape)
                for name, found in self._advance(stages, given, states, len(steps)).items():
                    results[name][piece] = found if len(found) == 1 else found.reshape(results[name][piece].shape)
        return results
