"""Where each vector of a plan lies: in which of the memories that emitted code is given, and how far in."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from icosa.backends.codegen.code import Constants
from icosa.backends.runtime.engine import Records
from icosa.backends.schedule.arena import Arena
from icosa.backends.schedule.stages import Stages
from icosa.backends.schedule.steps import Schedule
from icosa.backends.schedule.vectors import Constant, Field, Store, Vector
from icosa.backends.schedule.views import View
from icosa.ir.artifact.container import narrowest
from icosa.ir.types import Array

CONSTANTS = "constants"


class Place(NamedTuple):
    memory: str
    start: int  # in elements of `bits`
    bits: int = 32


@dataclass(frozen=True)
class Plan:
    """What every function of one program shares. With `stages`, it takes many tokens at a time."""

    schedule: Schedule
    records: Records
    stages: Stages | None = None
    constants: Constants = field(default_factory=Constants)

    @cached_property
    def arena(self) -> Arena:
        return Arena(self.schedule.steps)

    def constant(self, array: Array) -> Place:
        return Place(CONSTANTS, self.constants.offset(array) // array.itemsize, 8 * array.itemsize)

    def place(self, vector: Vector) -> Place:
        """Of the vector as 32-bit words."""
        if isinstance(vector, Constant):
            return self.constant(vector.node.array.astype(np.int32))
        home, start = vector.home, vector.start if isinstance(vector, Store) else 0
        if isinstance(home, Field):
            return Place(home.record, int(getattr(self.records, home.record).fields[home.name].start) + start)
        memory, first = self.stages.places[home] if self.stages else ("arena", self.arena.offsets[home])
        return Place(memory, first + start)

    def narrow_place(self, vector: Vector) -> Place:
        """A constant is stored in as few bits as it needs."""
        if isinstance(vector, Constant):
            return self.constant(vector.node.array.astype(narrowest(vector.node.bounds), copy=False))
        return self.place(vector)

    def expanded_place(self, view: View) -> Place:
        """Of the elements that a view of a constant reads, in its order."""
        assert isinstance(view.vector, Constant)
        node = view.vector.node
        return self.constant(node.array.ravel()[view.indices()].astype(narrowest(node.bounds)))
