"""The token loops of one or many streams, in calls short enough that Ctrl-C is soon seen."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from icosa.backends.runtime.engine import RANDOM, UNDECIDED, Mode, Records, Workload, seeded_state
from icosa.ir.types import Array

type Bind = Callable[[Workload], Callable[[], None]]
type Choose = Callable[[Array, Array], int]  # gives a token for a stream's output record and its random words

_CHUNK_SECONDS = 0.05
_CHUNK_TOKENS = 1 << 22  # the most tokens in one call, over all streams
_GROWTH = 16
_PROMPT_TILE = 32  # a prompt is read in multiples of this, since a decoder takes that many tokens at a time


def start_states(records: Records, streams: int, seed: int | None) -> Array:
    """Makes each stream's zero state. Stream n samples as it would alone with `seed + n`."""
    states = records.states.zeros(streams)
    for stream in range(streams if seed is not None else 0):
        own = (seed or 0) + stream
        words = np.array(seeded_state(own, own >> 32, lambda word: word & 0xFFFFFFFF), np.uint32)
        states[stream, records.states.fields[RANDOM]] = words.view(np.int32)
    return states


class Streams:
    """Independent streams of a language model, whose `states` are advanced in place."""

    def __init__(self, bind: Bind, records: Records, states: Array) -> None:
        self._bind, self._records, self.states = bind, records, states
        self._outputs = records.outputs.zeros(1, len(states))

    def _run_chunk(self, rows: Array, left: Array, mode: Mode) -> int:
        """Takes a step for all but the last of `rows`, while a stream has steps `left`. Gives the next chunk's size."""
        count, start = len(rows) - 1, time.perf_counter()
        self._bind(Workload(self.states, rows, self._outputs, left.clip(0, count).astype(np.int32), mode))()
        fitting = count * _CHUNK_SECONDS / max(time.perf_counter() - start, 1e-9)
        return max(1, int(min(fitting, _GROWTH * count, _CHUNK_TOKENS // len(self.states))))

    def read(self, prompts: Sequence[Array]) -> None:
        """Advances each stream through its tokens. Every next token is given, so no output is computed."""
        sizes, done, chunk = np.array([len(prompt) for prompt in prompts]), 0, _PROMPT_TILE
        while count := min(chunk, int(sizes.max()) - done):
            rows = self._records.inputs.zeros(count + 1, len(prompts))
            for stream in np.flatnonzero(sizes > done).tolist():
                given = prompts[stream][done : done + count]
                rows[: len(given), stream, 0] = given
            chunk = _PROMPT_TILE * max(1, self._run_chunk(rows, sizes - done, Mode.GREEDY) // _PROMPT_TILE)
            done += count

    def outputs_after(self, tokens: Array) -> Array:
        """Advances each stream by its one token, and gives the output records."""
        rows = self._records.inputs.zeros(1, len(tokens))
        rows[0, :, 0] = tokens
        self._bind(Workload(self.states, rows, self._outputs, np.ones(len(tokens), np.int32), Mode(0)))()
        return np.asarray(self._outputs[0])

    def in_chunks(self, latest: Array, counts: Array, mode: Mode) -> Iterator[list[Array]]:
        """Each stream's next tokens after its `latest`, until it has its count. The engine chooses many in a call."""
        done, chunk = 0, 1
        while count := min(chunk, int(counts.max()) - done):
            rows = self._records.inputs.zeros(count + 1, len(latest))
            rows[0, :, 0], rows[1:] = latest, UNDECIDED
            left = (counts - done).clip(0, count)
            chunk = self._run_chunk(rows, left, mode)
            yield [rows[1 : made + 1, stream, 0] for stream, made in enumerate(left.tolist())]
            latest, done = rows[-1, :, 0], done + count

    def one_by_one(
        self, latest: Array, counts: Array, choice: Mode | Choose, ends: Collection[int]
    ) -> Iterator[list[Array]]:
        """The same, a token a call, so that a function can choose it, and a stream can stop at one of `ends`."""
        rows, is_live = self._records.inputs.zeros(2, len(latest)), np.ones(len(latest), np.int32)
        mode = choice if isinstance(choice, Mode) else Mode(0)
        execute = self._bind(Workload(self.states, rows, self._outputs, is_live, mode))
        given, chosen = rows[:, :, 0]
        random = self.states[:, self._records.states.fields[RANDOM]]
        given[:], left = latest, counts.tolist()
        while any(left):
            is_live[:], chosen[:] = [count > 0 for count in left], UNDECIDED
            execute()
            pieces = []
            for stream, count in enumerate(left):
                if count:
                    if not isinstance(choice, Mode):
                        chosen[stream] = choice(self._outputs[0, stream], random[stream])
                    given[stream] = chosen[stream]
                    left[stream] = 0 if int(chosen[stream]) in ends else count - 1
                pieces.append(chosen[stream : stream + bool(count)].copy())
            yield pieces
