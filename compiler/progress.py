"""Says what a long command is doing, and about how long that will take."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

type Listener = Callable[[str], object]

_FIRST_ESTIMATE_SECONDS = 1  # an estimate from less work than this would mislead


@dataclass
class _Channel:
    listener: Listener
    open_loops: int = 0  # tracked loops of several items. The outermost has the estimate that matters


_channel: ContextVar[_Channel | None] = ContextVar("channel", default=None)


@contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    """Sends every message in this block to `listener`."""
    token = _channel.set(_Channel(listener))
    try:
        yield
    finally:
        _channel.reset(token)


def say(doing: str) -> None:
    if channel := _channel.get():
        channel.listener(doing)


def _duration(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < 100 else f"{round(seconds / 60)} min"


def tracked[T](items: Sequence[T], doing: str, cost: Callable[[T], float] = lambda _: 1) -> Iterator[T]:
    """Yields the items, and says before each how much is done. `cost` gives an item's share of the work.

    A loop says nothing inside another one that has several items.
    """
    channel = _channel.get()
    if not channel or channel.open_loops:
        yield from items
        return
    start, done, total = time.monotonic(), 0.0, sum(map(cost, items))
    channel.open_loops += len(items) > 1
    try:
        for number, item in enumerate(items, 1):
            elapsed, message = time.monotonic() - start, f"{doing}: {number:,} of {len(items):,}"
            if done and elapsed >= _FIRST_ESTIMATE_SECONDS:
                message += f", about {_duration(elapsed * (total - done) / done)} left"
            say(message)
            yield item
            done += cost(item)
    finally:
        channel.open_loops -= len(items) > 1
