"""The loops of a program: which nodes lie in each, and how its turns are evaluated. `ops/looping.py` has the ops."""

from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from icosa.ir.ops import align_rank, require
from icosa.ir.types import Array

if TYPE_CHECKING:
    from icosa.ir.graph import Node

type ValueOf = Callable[[Node, list[Array]], Array]  # gives a node's value from those of its operands


@dataclass(eq=False)
class Loop:
    turn: Node
    body: list[Node] = field(default_factory=list)  # in order, without the turn and the carries
    carried: dict[Node, Node] = field(default_factory=dict)  # each carry, with its value for the next turn

    @property
    def count(self) -> Node:
        return self.turn.inputs[0]

    @property
    def members(self) -> list[Node]:
        return [self.turn, *self.carried, *self.body]

    @property
    def only_collects(self) -> bool:
        """Whether no turn depends on another: each writes its own row of every carry, and reads none."""
        writes = {x for carry, x in self.carried.items() if x.op == "update" and x.inputs[::2] == (carry, self.turn)}
        touched = {*self.carried, *writes}
        others = (node.inputs[1:] if node in writes else node.inputs for node in self.body)
        is_one_row = all(x.inputs[1].shape[x.attributes["axis"]] == 1 for x in writes)
        return len(writes) == len(self.carried) and is_one_row and all(map(touched.isdisjoint, others))

    def _collect(self, values: MutableMapping[Node, Array], value_of: ValueOf) -> None:
        """Takes all the turns of one sample at once, as samples of their own."""
        writes, read = set(self.carried.values()), {x for node in self.body for x in node.inputs} - {*self.members}
        samples = max(len(values[x]) for x in (self.count, *read, *self.carried))
        tables = {x: np.broadcast_to(values[x], (samples, *x.shape)).copy() for x in self.carried}
        for sample, count in enumerate(np.broadcast_to(values[self.count], samples)):
            own = {x: values[x][sample % len(values[x])][None] for x in read} | {self.turn: np.arange(max(count, 1))}
            for node in self.body:
                if node not in writes:
                    own[node] = value_of(node, [own[x] for x in node.inputs])
            for carry, write in self.carried.items():
                axis, rows = write.attributes["axis"], own[write.inputs[1]]
                tables[carry] = tables[carry].astype(np.result_type(tables[carry], rows), copy=False)
                np.moveaxis(tables[carry][sample], axis, 0)[:count] = rows.squeeze(axis + 1)[:count]
        values.update(tables)

    def finish(self, values: MutableMapping[Node, Array], value_of: ValueOf) -> None:
        """Given `values` for the first turn, takes the others, and leaves each carry's last value there."""
        if self.only_collects:
            self._collect(values, value_of)
            return
        counts = values[self.count]
        for turn in range(counts.max()):
            if turn:
                values[self.turn] = np.array([turn])
                for node in self.body:
                    values[node] = value_of(node, [values[x] for x in node.inputs])
            following = {carry: values[x] for carry, x in self.carried.items()}
            for carry, x in following.items():
                goes_on = align_rank(turn < counts, len(carry.shape))
                values[carry] = x if goes_on.all() else np.where(goes_on, x, values[carry])


def find_loops(nodes: Iterable[Node], outputs: Iterable[Node] = ()) -> dict[Node, Loop]:
    """Each loop under its `end_loop`. It raises unless loops are apart, and values leave them only by `after`."""
    owners: dict[Node, Loop] = {}
    ended: dict[Node, Loop] = {}
    for node in nodes:
        around = {owners[x] for x in node.inputs if x in owners} if owners else set()
        if node.op == "after":
            carry, end = node.inputs
            require(end in ended and carry in ended[end].carried, "after needs a carry, and the end of its loop")
        elif node.op == "loop":
            require(not around, "a loop is inside another")
            owners[node] = Loop(node)
        elif around or node.op in ("carry", "end_loop"):
            require(len(around) == 1, f"{node.op} must read from exactly one loop")
            (loop,) = around
            require(loop not in ended.values(), f"{node.op} reads from a loop that has ended")
            if node.op == "end_loop":
                ended[node] = _ended(loop, node)
            else:
                owners[node] = loop
                _add(loop, node, owners)
    require(owners.keys().isdisjoint(outputs), "an output lies inside a loop")
    return ended


def _add(loop: Loop, node: Node, owners: dict[Node, Loop]) -> None:
    if node.op == "carry":
        initial, turn = node.inputs
        require(
            turn is loop.turn and initial not in owners, "a carry needs a value from outside its loop, and the turn"
        )
        loop.carried[node] = node
    else:
        loop.body.append(node)


def _ended(loop: Loop, end: Node) -> Loop:
    turn, carries, following = end.inputs[0], end.inputs[1::2], end.inputs[2::2]
    each_once = len(carries) == len(loop.carried) and loop.carried.keys() == set(carries)
    require(turn is loop.turn and each_once, "end_loop needs its loop's turn, and each of its carries once")
    loop.carried = dict(zip(carries, following, strict=True))
    return loop
