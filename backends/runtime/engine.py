"""What every backend implements: steps of a served program over records of 32-bit integers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntFlag
from typing import Any

import numpy as np

from icosa.backends.codegen.code import LINE_WORDS
from icosa.ir.graph import Program
from icosa.ir.ports import Interface
from icosa.ir.types import Array, Bounds, Shape

RANDOM = ".random"  # the sampler's four words, which travel with the state
INVALID = ".invalid"  # a word there that becomes non-zero when a float input is refused
UNDECIDED = -1  # a token that the sampler is to choose
type Results = Mapping[str, tuple[np.dtype[Any], Shape]]
_SEED_WORDS, _SEED_ROUNDS = (0x243F6A88, 0x13198A2E), 32


class Mode(IntFlag):
    """With neither way of sampling, every input is given. Floats lie in their port's field, as float32."""

    GREEDY = 1  # the largest weight, ties to the lowest index
    SEEDED = 2  # the first token whose running sum exceeds floor(total * random / 2^32)
    FLOAT_INPUTS = 4  # which are overwritten
    FLOAT_OUTPUTS = 8
    SAMPLING = GREEDY | SEEDED


def next_random(state: list[Any]) -> tuple[Any, list[Any]]:
    """One step of xoshiro128++, which needs no multiplier. It serves uint32 arrays and emitted values alike."""

    def rotated(x: Any, bits: int) -> Any:
        return (x << bits) | ((x >> (32 - bits)) & ((1 << bits) - 1))

    a, b, c, d = state
    c, d = c ^ a, d ^ b
    return rotated(a + state[3], 7) + a, [a ^ d, b ^ c, c ^ (b << 9), rotated(d, 11)]


def seeded_state(low: Any, high: Any, word: Callable[[Any], Any]) -> list[Any]:
    """The sampler's state for a seed of two words. `word` makes a 32-bit value of what it is given."""
    state = list(map(word, (low, high, *_SEED_WORDS)))
    for _ in range(_SEED_ROUNDS):
        state = list(map(word, next_random(state)[1]))
    return state


def aligned_zeros(words: int) -> Array:
    """Allocates zeros aligned to a cache line."""
    block = np.zeros(words + LINE_WORDS, np.int32)
    return block[-block.ctypes.data // 4 % LINE_WORDS :][:words]


class Record:
    """Named tensors packed into one row of words."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes, self.size = dict(shapes), 0
        self.fields: dict[str, slice] = {}
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        for name in sorted(sizes, key=lambda name: sizes[name] % LINE_WORDS > 0):
            self.fields[name] = slice(self.size, self.size + sizes[name])
            self.size += sizes[name]
        self.size = max(1, self.size + -self.size % (LINE_WORDS if self.size > LINE_WORDS else 1))

    def zeros(self, *leading: int) -> Array:
        return aligned_zeros(math.prod(leading) * self.size).reshape(*leading, self.size)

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
    interface: Interface

    @staticmethod
    def of(program: Program) -> Records:
        states = {x.name: x.shape for x in program.states}
        return Records(
            Record({x.name: x.shape for x in program.inputs if x.name not in states}),
            Record({name: x.shape for name, x in program.results.items()}),
            Record(states | {RANDOM: (4,), INVALID: ()}),
            {x.name: x.bounds for x in program.states},
            Interface.of(program),
        )


@dataclass(frozen=True)
class Workload:
    """Work for independent streams, in C-contiguous int32 arrays that are changed in place.

    With sampling, `inputs` has one more row than there are steps, and each step chooses the next row's token if that
    is `UNDECIDED`. The outputs are then only working memory.
    """

    states: Array  # [streams, words]
    inputs: Array  # [steps, streams, words]
    outputs: Array  # [steps, streams, words], or one row that every step overwrites
    lengths: Array  # [streams]: the steps that each takes
    mode: Mode

    @property
    def counts(self) -> tuple[int, int, int]:
        """The mode, and the words from one step's inputs to the next step's, and likewise for outputs."""
        return self.mode.value, self.inputs[0].size, self.outputs[0].size if len(self.outputs) > 1 else 0


class Engine(ABC):
    """It has one set of working memory, so it serves one call at a time."""

    def __init__(self, program: Program) -> None:
        self.records = Records.of(program)

    @abstractmethod
    def bind(self, call: Workload) -> Callable[[], None]:
        """A function that does the work on what the arrays then hold."""

    def resident(self, name: str, value: Any) -> Any:
        """An input that already lies on this engine's device, as it will be served from. Otherwise None."""
        return None

    def run_resident(self, call: Workload, inputs: Mapping[str, Any], results: Results) -> dict[str, Any]:
        """Does the work with those inputs in their fields, and leaves the results on the device."""
        raise NotImplementedError
