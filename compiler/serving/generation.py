"""Generating tokens for one or many streams, in chunks short enough that Ctrl-C is soon seen."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from icosa.backends.runtime.engine import RANDOM, UNDECIDED, Mode, Records, Workload, seeded_state
from icosa.ir.types import Array

_CHUNK_SECONDS = 0.05
_CHUNK_TOKENS = 1 << 22  # the most tokens in one call, over all streams
_GROWTH = 16


def start_states(records: Records, streams: int, seed: int | None) -> Array:
    """Makes each stream's zero state. Stream n samples as it would alone with `seed + n`."""
    states = records.states.zeros(streams)
    for stream in range(streams if seed is not None else 0):
        own = (seed or 0) + stream
        words = np.array(seeded_state(own, own >> 32, lambda word: word & 0xFFFFFFFF), np.uint32)
        states[stream, records.states.fields[RANDOM]] = words.view(np.int32)
    return states


def chunks(
    execute: Callable[[Workload], None],
    records: Records,
    states: Array,
    prompts: Sequence[Array],
    tokens: int,
    mode: Mode,
) -> Iterator[list[Array]]:
    """Each stream's next tokens, until all have `tokens`. A stream that is still reading its prompt gives none."""
    sizes = np.array([len(prompt) for prompt in prompts])
    steps, latest = (sizes - 1 + min(tokens, 1 << 62)) * bool(tokens), np.array([prompt[0] for prompt in prompts])
    outputs, done, chunk = records.outputs.zeros(1, len(prompts)), 0, 1
    while count := min(chunk, int(steps.max()) - done):
        rows = records.inputs.zeros(count + 1, len(prompts))
        rows[0, :, 0], rows[1:] = latest, UNDECIDED
        for stream in np.flatnonzero(sizes > done + 1).tolist():
            given = prompts[stream][done + 1 : done + count + 1]
            rows[1 : len(given) + 1, stream, 0] = given
        lengths, start = np.maximum(np.minimum(steps - done, count), 0).astype(np.int32), time.perf_counter()
        execute(Workload(states, rows, outputs, lengths, mode))
        fitting = count * _CHUNK_SECONDS / max(time.perf_counter() - start, 1e-9)
        spans = zip(np.maximum(sizes - done, 1).tolist(), lengths.tolist(), strict=True)
        yield [rows[first : last + 1, stream, 0] for stream, (first, last) in enumerate(spans)]
        latest, done = rows[-1, :, 0], done + count
        chunk = max(1, int(min(fitting, _GROWTH * count, _CHUNK_TOKENS // len(prompts))))
