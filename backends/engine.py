"""What every backend implements: steps of a served program over records of 32-bit integers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from icosa.ir.graph import Node, Program
from icosa.ir.ports import Interface
from icosa.ir.types import Array, Bounds, Shape

RANDOM = ".random"  # the sampler's four words, which travel with the state
_ALIGNMENT = 16


class Sampling(IntEnum):
    NONE = 0
    GREEDY = 1  # the largest weight, ties to the lowest index
    SEEDED = 2  # the first token whose running sum exceeds floor(total * random / 2^32)


def next_random(state: list[Any]) -> tuple[Any, list[Any]]:
    """One step of xoshiro128++, which needs no multiplier. It serves uint32 arrays and emitted values alike."""

    def rotated(x: Any, bits: int) -> Any:
        return x << bits | (x >> 32 - bits) & (1 << bits) - 1

    a, b, c, d = state
    c, d = c ^ a, d ^ b
    return rotated(a + state[3], 7) + a, [a ^ d, b ^ c, c ^ b << 9, rotated(d, 11)]


class Record:
    """Named tensors packed into one row of words."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes, self.size = dict(shapes), 0
        self.fields: dict[str, slice] = {}
        sizes = {name: int(np.prod(shape)) for name, shape in shapes.items()}
        for name in sorted(sizes, key=lambda name: sizes[name] % _ALIGNMENT > 0):
            self.fields[name] = slice(self.size, self.size + sizes[name])
            self.size += sizes[name]
        self.size = max(1, self.size + -self.size % (_ALIGNMENT if self.size > _ALIGNMENT else 1))

    def zeros(self, *leading: int) -> Array:
        return np.zeros((*leading, self.size), np.int32)

    def pack(self, rows: Array, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            rows[..., self.fields[name]] = value.reshape(*value.shape[: rows.ndim - 1], -1)

    def unpack(self, rows: Array) -> dict[str, Array]:
        """Views of the fields: writing to them writes to `rows`."""
        leading = rows.shape[:-1]
        return {name: rows[..., field].reshape(leading + self.shapes[name]) for name, field in self.fields.items()}


@dataclass(frozen=True)
class Records:
    inputs: Record
    outputs: Record
    states: Record
    state_ranges: dict[str, Bounds]
    results: dict[str, Node]  # the outputs that are not state
    language: tuple[str, str] | None  # the names of the token input and the weights output

    @staticmethod
    def of(program: Program) -> "Records":
        states = {x.name: x.shape for x in program.states}
        results = {name: x for name, x in program.outputs.items() if name not in {f"next_{state}" for state in states}}
        language = Interface.of(program).language
        return Records(
            Record({x.name: x.shape for x in program.inputs if x.name not in states}),
            Record({name: x.shape for name, x in results.items()}),
            Record(states | {RANDOM: (4,)}),
            {x.name: x.bounds for x in program.states},
            results,
            language and (language[0].name, language[1].name),
        )


class Engine(ABC):
    """It has one set of working memory, so it serves one call at a time."""

    def __init__(self, program: Program) -> None:
        self.records = Records.of(program)

    @abstractmethod
    def bind(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int) -> Callable[[], None]:
        """A function that advances independent streams, in place. All three arrays are C-contiguous int32.

        `states` is `[streams, words]`, and `inputs` is `[steps, streams, words]`. `outputs` is `[steps, streams,
        words]`, or has one row that keeps the last step. With sampling, `inputs` has one more row than there are
        steps, and each step writes the next row's token, except into the first `forced` rows.
        """
