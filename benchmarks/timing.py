"""Times contestants side by side: in turn, for several rounds, on the same cores."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

BUILD = Path(__file__).parents[1] / "build" / "bench"
ROUNDS = 21
_SAMPLE_SECONDS = 0.004
_SWEPT_BYTES = 128 << 20  # several times a last-level cache
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))

type Call = Callable[[], object]
type Sampler = Callable[[], float]  # takes one sample, in microseconds a unit of work
type Times = dict[str, float]


def _pin(chosen: Sequence[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, chosen)


def use_one_core() -> None:
    _pin(CORES[-1:])


@contextmanager
def cores(count: int) -> Iterator[None]:
    """Holds this thread, and those that it starts, to `count` cores."""
    _pin(CORES[-count:])
    try:
        yield
    finally:
        _pin(CORES)


def _microseconds(calls: Sequence[Call]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls) * 1e6


@dataclass(frozen=True)
class Warm:
    """A call that does `units` of work, repeated after a warm-up, so that whatever fits the cache is in it."""

    call: Call
    units: int = 1

    def __call__(self) -> float:
        _microseconds([self.call] * 2)
        repeats = 1 + int(_SAMPLE_SECONDS * 1e6 / _microseconds([self.call]))
        return _microseconds([self.call] * repeats) / self.units


@cache
def _swept() -> np.ndarray:
    return np.ones(_SWEPT_BYTES // 8, np.int64)


@dataclass(frozen=True)
class Streamed:
    """Calls with their own copies of the weights, once each after the caches are emptied. The first only warms code."""

    calls: Sequence[Call]

    def __call__(self) -> float:
        _swept()[:] += 1
        _microseconds(self.calls[:1])
        return _microseconds(self.calls[1:])


def medians(samplers: Mapping[str, Sampler], rounds: int = ROUNDS) -> Times:
    """Each contestant's median microseconds a unit."""
    samples = [{name: sample() for name, sample in samplers.items()} for _ in range(rounds)]
    return {name: statistics.median(round_[name] for round_ in samples) for name in samplers}


def race(contestants: Mapping[str, Call], units: int) -> Times:
    """Median microseconds a unit, where one call does `units` of work."""
    return medians({name: Warm(call, units) for name, call in contestants.items()})
