"""The example and a large model of its kind, against their dense controls in the peers. All decode greedily."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from artifacts import compiled
from maps import AVX2
from peer_graph import Work, map_weights
from tables import Row
from timing import Sampler, Warm, cores

import icosa
from icosa.serving.session import Session

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "bytelm"))
import model as models

WIDTH, DEPTH = models.CONTROL_WIDTH, 1
LARGE = (1024, 10)  # width and depth
STREAMS, POSITIONS = 64, 256
_TOKENS, _LARGE_TOKENS, _STREAM_TOKENS = 4000, 16, 256
_START = [ord("\n")]


def _one_stream(session: Session, tokens: int = _TOKENS) -> Sampler:
    return Warm(partial(session.generate, _START, tokens), tokens)


def _many_streams(session: Session) -> Sampler:
    return Warm(partial(session.generate, [_START] * STREAMS, _STREAM_TOKENS), STREAMS * _STREAM_TOKENS)


def _against(
    name: str,
    equal: str,
    ours: Sampler,
    control: torch.nn.Module,
    work: Work | None = None,
    target: float | None = None,
    avx2: bool = False,
) -> Row:
    with cores(1):
        times, rivals = peers.contest({name: ours}, peers.warm(control, work or peers.decoding(control), avx2))
    return Row(name, equal, times[name], rivals, target, tokens=True)


def equal_bytes_width(budget: int, bits: int) -> int:
    """The widest control, in steps of 8, whose maps fit the budget. Its scales, biases and table rows are free."""
    width = 8
    with torch.device("meta"):
        while map_weights(models.control(width + 8, DEPTH)) * bits <= 8 * budget:
            width += 8
    return width


def example(artifact: Path) -> Iterator[Row]:
    ours, budget = _one_stream(icosa.load(artifact)), icosa.bench(artifact, seconds=0).measured["bytes_read"]
    yield _against(f"The example, control of width {WIDTH}", "quality", ours, models.control(WIDTH, DEPTH), target=2)
    for bits in (8, 4):
        width = equal_bytes_width(budget, bits)
        name = f"The example, control of width {width}"
        yield _against(name, f"bytes at {bits} bits", ours, models.control(width, DEPTH), target=2)


def example_avx2(artifact: Path) -> Iterator[Row]:
    ours = _one_stream(icosa.load(artifact, target=AVX2))
    yield _against(f"The example, control of width {WIDTH}", "quality", ours, models.control(WIDTH, DEPTH), avx2=True)


def batches(artifact: Path) -> Iterator[Row]:
    session, control = icosa.load(artifact), models.control(WIDTH, DEPTH)
    text = np.random.default_rng(0).integers(ord("a"), ord("z"), POSITIONS)
    for name, ours, work in (
        (f"A prompt of {POSITIONS} tokens", partial(session.generate, text.tolist(), 1), "prompt"),
        (
            f"Evaluating {POSITIONS} tokens",
            partial(session.run, dict.fromkeys(session.interface.inputs, text)),
            "evaluate",
        ),
    ):
        yield _against(name, "quality", Warm(ours, POSITIONS), control, Work(work, POSITIONS))
    yield _against(f"{STREAMS} streams", "quality", _many_streams(session), control, peers.decoding(control, STREAMS))


def _large() -> tuple[str, Path, torch.nn.Module]:
    control = models.control(*LARGE)
    return f"The {map_weights(control) / 1e6:.0f} M model", compiled(models.lawful, *LARGE, 0.25), control


def large() -> Iterator[Row]:
    name, artifact, control = _large()
    yield _against(name, "shape", _one_stream(icosa.load(artifact), _LARGE_TOKENS), control)


def threads(artifact: Path) -> Iterator[Row]:
    """Two threads against icosa's one, and against the peers at one or two, whichever is faster."""
    small = models.control(WIDTH, DEPTH)
    for name, path, control, equal, streams, sampler, target in (
        (*_large(), "shape", 1, partial(_one_stream, tokens=_LARGE_TOKENS), 1.7),
        (f"{STREAMS} streams", artifact, small, "quality", STREAMS, _many_streams, 1.7),
        ("The example", artifact, small, "quality", 1, _one_stream, 1.0),
    ):
        with cores(2):
            ours = {
                f"icosa: {word}": sampler(icosa.load(path, threads=n)) for n, word in ((1, "one thread"), (2, "two"))
            }
            theirs = {
                f"{peer}, threads {n}": sample
                for n in (1, 2)
                for peer, sample in peers.warm(control, peers.decoding(control, streams, n)).items()
            }
            times, rivals = peers.contest(ours, theirs)
        two = times.pop("icosa: two")
        yield Row(f"{name}, two threads against one", "model", two, times, target, tokens=True)
        yield Row(f"{name}, two cores each", equal, two, rivals, tokens=True)
