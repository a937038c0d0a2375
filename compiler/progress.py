"""Says what a long command is doing, and about how long that will take."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

type Listener = Callable[[str], object]

_listener: ContextVar[Listener] = ContextVar("listener", default=lambda _: None)
_FIRST_ESTIMATE_SECONDS = 1  # an estimate from less work than this would mislead


@contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    """Sends every message in this block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def say(doing: str) -> None:
    _listener.get()(doing)


def _duration(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < 100 else f"{round(seconds / 60)} min"


def tracked[T](items: Sequence[T], doing: str, cost: Callable[[T], float] = lambda _: 1) -> Iterator[T]:
    """Yields the items, and says before each how much is done. `cost` gives an item's share of the work."""
    start, done, total = time.monotonic(), 0.0, sum(map(cost, items))
    for number, item in enumerate(items, 1):
        elapsed, message = time.monotonic() - start, f"{doing}: {number:,} of {len(items):,}"
        if done and elapsed >= _FIRST_ESTIMATE_SECONDS:
            message += f", about {_duration(elapsed * (total - done) / done)} left"
        say(message)
        yield item
        done += cost(item)
