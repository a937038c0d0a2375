"""Emits steps for one CUDA thread block, where latency is the cost: vectors stay in registers, and barriers are few.

Every short loop gives a thread the same positions. So a thread that later reads a vector in order already has its
elements, and a barrier is needed only where two steps touch the same memory and one of them writes it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from icosa.backends.codegen import nvptx
from icosa.backends.codegen.code import Memory, Value, Variable
from icosa.backends.codegen.places import Plan
from icosa.backends.codegen.step import StepEmitter
from icosa.backends.schedule.arena import words
from icosa.backends.schedule.steps import Task
from icosa.backends.schedule.vectors import Constant, Reduction, Vector
from icosa.backends.schedule.views import View

HELD_WORDS = 24  # of the 64 registers that a thread of the largest block has


class _Span(NamedTuple):
    memory: str
    start: int
    stop: int


def _overlap(first: Iterable[_Span], second: Sequence[_Span]) -> bool:
    return any(a.memory == b.memory and a.start < b.stop and b.start < a.stop for a in first for b in second)


def _is_fold(step: Task) -> bool:
    """Whether the whole block reduces one row."""
    return isinstance(step.vector, Reduction) and step.vector.size == 1


def _results(step: Task) -> list[Vector]:
    """The vectors that a loop gives, position by position."""
    return [*step.stored, step.vector] if step.vector.is_pointwise else step.stored


class BlockEmitter(StepEmitter):
    """`kernel_steps` are all that it will emit, if those are not the whole schedule."""

    machine: nvptx.Block

    def __init__(
        self, machine: nvptx.Block, plan: Plan, memories: Mapping[str, Memory], kernel_steps: list[Task] | None = None
    ) -> None:
        super().__init__(machine, plan, memories)
        self._held: dict[Vector, list[Variable]] = {}  # a variable for each turn of the loop
        self._unstored: set[Vector] = set()
        self._choose_held(self.schedule.steps if kernel_steps is None else kernel_steps)
        self._unrolled = False  # whether the step being emitted is such a loop
        self._loads: list[_Span] = []  # since the last barrier
        self._stores: list[_Span] = []

    def _turns(self, step: Task) -> int:
        """The positions that a thread takes, if the step is one unrolled loop. Otherwise 0."""
        if step.is_scalar or step.vector.live or not (step.vector.is_pointwise or _is_fold(step)):
            return 0
        size = step.vector.operands[0].size if _is_fold(step) else step.vector.size
        turns = -(-size // self.machine.threads)
        return turns if turns <= nvptx.MOST_TURNS else 0

    def _choose_held(self, steps: list[Task]) -> None:
        """In order, while the registers last. A vector that is only read from them is never stored."""
        numbers = {step: number for number, step in enumerate(steps) if self._turns(step)}
        readers: dict[Vector, list[int | None]] = defaultdict(list)  # None for one that must read memory
        for step in self.schedule.steps:
            for view in (view for view in step.views if view.vector not in step.fused):
                readers[view.vector].append(numbers.get(step) if view.is_whole else None)
        held: Counter[int] = Counter()  # words, after each step
        for step, number in numbers.items():
            for vector in _results(step):
                life = range(number, max(filter(None, readers[vector]), default=0))
                if life and all(held[n] + self._turns(step) <= HELD_WORDS for n in life):
                    held.update(dict.fromkeys(life, self._turns(step)))
                    self._held[vector] = []
                    if None not in readers[vector]:
                        self._unstored.add(vector)

    def barrier(self) -> None:
        super().barrier()
        self._loads, self._stores = [], []

    def _spans(self, vectors: Iterable[Vector]) -> list[_Span]:
        """Of those that lie in memory that can change."""
        places = ((x, self.plan.place(x)) for x in vectors if not isinstance(x, Constant) and not x.in_register)
        return [_Span(place.memory, place.start, place.start + words(x)) for x, place in places]

    def _step(self, step: Task) -> None:
        self._unrolled = self._turns(step) > 0
        loads = self._spans(x.vector for x in step.views if x.vector not in step.fused and not self._is_held(x))
        stores = self._spans(x for x in (*step.stored, step.vector) if x not in self._unstored)
        if _overlap(loads + stores, self._stores) or _overlap(stores, self._loads):
            self.barrier()
        for vector in filter(self._held.__contains__, _results(step)):
            self._held[vector] = [Variable(self.code.constant(0)) for _ in range(self._turns(step))]
        super()._step(step)
        if _is_fold(step):  # which has a barrier between its loop and its result
            self._loads, self._stores = [], self._spans([step.vector])
        else:
            self._loads += loads
            self._stores += stores

    def _is_held(self, view: View) -> bool:
        return self._unrolled and view.is_whole and view.vector in self._held

    def _read(self, view: View, position: Value, lanes: int, values: Mapping[Vector, Value]) -> Value:
        if self._is_held(view) and view.vector not in values:
            return self._held[view.vector][self.machine.turn].value
        return super()._read(view, position, lanes, values)

    def _write(self, vector: Vector, position: Value, value: Value, lanes: int) -> None:
        if vector in self._held:
            self._held[vector][self.machine.turn].value = value
        if vector not in self._unstored:
            super()._write(vector, position, value, lanes)
