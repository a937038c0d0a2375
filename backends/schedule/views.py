"""The elements of a flat vector that an op reads. Every layout op of the IR becomes one of these, and costs no code."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from icosa.ir.strided import Strided
from icosa.ir.types import Array

if TYPE_CHECKING:
    from icosa.backends.schedule.vectors import Vector


@dataclass(frozen=True, eq=False)
class View:
    """`places` are positions in the vector. They are a flat array only where they have no strides."""

    vector: Vector
    places: Strided | Array

    @staticmethod
    def whole(vector: Vector) -> View:
        return View(vector, Strided.whole([vector.size]).merged())

    @property
    def size(self) -> int:
        return self.places.size

    @cached_property
    def start(self) -> int | None:
        """The first place, if the rest follow it one by one."""
        places = self.places
        return places.offset if isinstance(places, Strided) and places.strides in ((), (1,)) else None

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.size == self.vector.size

    @property
    def only_place(self) -> int | None:
        """The one element that is read at every position, if there is one."""
        places = self.places
        return places.offset if isinstance(places, Strided) and not any(places.strides) else None

    def indices(self, every: int = 1) -> Array:
        """The place at each position that is a multiple of `every`."""
        if not isinstance(self.places, Strided):
            return self.places[::every]
        chosen = self.places.select(Strided((self.size // every,), (every,))) if self.size % every == 0 else None
        return chosen.indices().ravel() if chosen else self.places.indices().ravel()[::every]

    def run_length(self, step: int, limit: int) -> int:
        """The largest power of two, up to `limit`, such that each aligned run of that many places rises by `step`."""
        if isinstance(self.places, Strided):
            size, stride = self.places.axes[-1] if self.places.axes else (1, step)
            common = math.gcd(limit, size) if stride == step else 1
        else:
            breaks = np.flatnonzero(np.diff(self.places) != step) + 1
            common = int(np.gcd.reduce(breaks, initial=math.gcd(limit, self.size)))
        return common & -common

    def select(self, chosen: Strided | Array) -> View:
        """Those of its own elements that are `chosen`, in that order."""
        if isinstance(chosen, Strided):
            if isinstance(self.places, Strided) and (places := self.places.select(chosen)):
                return View(self.vector, places)
            chosen = chosen.indices()
        index = self.indices()[chosen.ravel()]
        strided = Strided.of_indices(index)
        return View(self.vector, strided.merged() if strided else index)
