"""The verb `bench`: how fast an artifact runs here, through the calls that users make."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from icosa.backends.targets import gpu_target
from icosa.backends.targets.traffic import bytes_read
from icosa.ir.artifact.container import Artifact
from icosa.ir.artifact.files import PathLike
from icosa.ir.errors import IcosaError
from icosa.ir.ports import Port
from icosa.ir.types import Array
from icosa.reports.formatting import counted
from icosa.reports.report import Report
from icosa.serving.machine_code import cpu_target
from icosa.serving.session import SaturationWarning, Session, load

MAX_STREAMS = 1 << 16
_PERCENTILES = (50, 90, 99)
_SHORTEST_RUN = 0.02  # seconds: a generation is lengthened to this, so that its start-up does not count
_MOST_SAMPLES = 1 << 20


class BenchReport(Report):
    def __init__(self, measured: dict[str, Any]) -> None:
        self.findings, self.measured = [], measured

    def facts(self) -> dict[str, Any]:
        return self.measured

    def summary(self) -> Iterator[str]:
        x, unit = self.measured, self.measured["unit"]
        setting = f"{x['backend']}, {counted(x['threads'], 'thread')}, {counted(x['streams'], 'stream')}"
        latencies = ", ".join(f"{name} {value:,.1f} us" for name, value in x["latency_us"].items())
        yield f"speed            {x['per_second']:,.0f} {unit}s/s ({setting})"
        yield f"latency          {latencies} (one {unit} a call from Python, {counted(x['calls'], 'call')})"
        if x["target"]:
            yield f"weights read     {x['bytes_read']:,} bytes a {unit} on {x['target']}"


def _times(call: Callable[[], object], seconds: float) -> Array:
    """The seconds that each of at least three calls takes, after one to warm up."""
    call()
    marks = [time.perf_counter()]
    while len(marks) < 4 or (marks[-1] - marks[0] < seconds and len(marks) < _MOST_SAMPLES):
        call()
        marks.append(time.perf_counter())
    return np.diff(marks)


def _random(port: Port, rng: np.random.Generator, calls: int) -> Array:
    shape, (low, high) = (calls, *port.node.shape), port.node.bounds
    if port.is_float:
        return rng.standard_normal(shape, np.float32)
    return rng.integers(min(max(low, 0), high), max(min(high, 255), low), shape, endpoint=True)


def _tokens_per_second(session: Session, streams: int, seconds: float) -> float:
    """Sampled where the model allows it, since greedy text soon repeats and then reads only cached rows."""
    seed, tokens = 0 if session.interface.gives_weights else None, 1
    most = (session.interface.longest or 1 << 62) - 1

    def generate() -> None:
        session.generate([[0]] * streams, tokens, seed, ignore_end=True)

    while tokens < most and np.median(_times(generate, 0)) < _SHORTEST_RUN:
        tokens = min(4 * tokens, most)
    return float(streams * tokens / np.median(_times(generate, seconds)))


def _stepper(session: Session, steps: list[Any]) -> Callable[[], object]:
    """Gives a function that takes the next of these steps. A decoder starts again when it is full."""
    inputs, longest = itertools.cycle(steps), session.interface.longest
    if not (longest and session.interface.language):
        return lambda: session.step(next(inputs))
    positions = itertools.cycle(range(longest))

    def step() -> object:
        if not next(positions):
            session.reset()
        return session.step(next(inputs))

    return step


def _weights_read(artifact: PathLike, backend: str, target: str | None) -> dict[str, Any]:
    """The target that ran, and the bytes of weights that it reads in a step. The reference has no target."""
    if backend == "reference":
        return {"target": None, "bytes_read": None}
    chosen = cpu_target(target) if backend == "cpu" else gpu_target("sm_80")  # every GPU runs the same kernels
    count = bytes_read(Artifact.load(artifact).program, chosen)
    return {"target": chosen.architecture.report_name(chosen), "bytes_read": count}


def bench(
    artifact: PathLike,
    *,
    backend: str = "cpu",
    threads: int = 1,
    target: str | None = None,
    streams: int = 1,
    seconds: float = 2,
) -> BenchReport:
    """Times generation, or rows of seeded random inputs, for about `seconds`."""
    if not (1 <= streams <= MAX_STREAMS and 0 <= seconds <= 3600):
        raise IcosaError(f"streams must be from 1 to {MAX_STREAMS:,}, and seconds from 0 to 3,600")
    session, rng = load(artifact, backend, threads, target), np.random.default_rng(0)
    ports, language = session.interface.inputs, session.interface.language
    with warnings.catch_warnings(action="ignore", category=SaturationWarning):
        if language:
            steps: list[Any] = _random(language[0], rng, 1024).ravel().tolist()
            speed = _tokens_per_second(session, streams, seconds / 2)
        else:
            batch = {name: _random(port, rng, streams) for name, port in ports.items()}
            steps = [{name: x[0, ...] for name, x in batch.items()}]
            call = (
                partial(session.advance, batch, 1, streams) if session.interface.states else partial(session.run, batch)
            )
            speed = float(streams / np.median(_times(call, seconds / 2)))
        latencies = 1e6 * _times(_stepper(session, steps), seconds / 2)
    return BenchReport(
        {
            "backend": backend,
            "threads": threads,
            "streams": streams,
            "unit": "token" if language else "step",
            "per_second": speed,
            "calls": len(latencies),
            "latency_us": {f"p{n}": float(np.percentile(latencies, n)) for n in _PERCENTILES},
            **_weights_read(artifact, backend, target),
        }
    )
