"""Serving an artifact. Nothing here imports torch, onnx or scipy."""

import hashlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from icosa import arrays
from icosa.backends.engine import RANDOM, Engine, Sampling
from icosa.ir.artifact import FORMAT, Artifact
from icosa.ir.errors import IcosaError
from icosa.ir.files import PathLike
from icosa.ir.ports import EXPONENT, SATURATED, Interface, Port
from icosa.ir.types import Array
from icosa.machine_code import start_engine
from icosa.text import TOKENIZER, Text

_KEPT_BYTES = 1 << 24  # the records of a call are kept for the next, up to this size
_LARGEST_CHUNK = 1024  # tokens generated between two results of `stream`


class SaturationWarning(UserWarning):
    """A value lay outside a table's domain or an index range, and was clamped."""


class _Frame:
    """The records of one call, bound to an engine. A call of the same size reuses them."""

    def __init__(self, engine: Engine, steps: int, streams: int) -> None:
        records = engine.records
        self.size, self.states = (steps, streams), records.states.zeros(streams)
        inputs, outputs = records.inputs.zeros(steps, streams), records.outputs.zeros(steps, streams)
        self.execute = engine.bind(self.states, inputs, outputs, Sampling.NONE, 0)
        self.integers = records.inputs.unpack(inputs) | records.states.unpack(self.states[None])
        self.results = records.outputs.unpack(outputs)
        self.small = inputs.nbytes + outputs.nbytes + self.states.nbytes <= _KEPT_BYTES


def _decode(integers: Mapping[str, Array], ports: Mapping[str, Port], raw: bool) -> dict[str, Array]:
    if raw:
        return {name: x.copy() for name, x in integers.items() if name.removesuffix(EXPONENT) in ports}
    return {name: port.decode(integers) for name, port in ports.items()}


class Session:
    """A loaded artifact, with the state of one stream. Every backend gives the same integers."""

    def __init__(self, artifact: Artifact, backend: str = "cpu", threads: int = 1, target: str | None = None) -> None:
        self.manifest, self.interface = artifact.manifest, Interface.of(artifact.program)
        self.text = Text(artifact.extras.get(TOKENIZER))
        self.saturated = 0  # values clamped so far
        self._engine = start_engine(artifact, backend, threads, target)
        self._records = self._engine.records
        self._state = self._records.states.zeros(1)
        self._frame: _Frame | None = None
        self._counter = self._records.states.fields.get(SATURATED)
        self._busy = threading.RLock()

    def _note_saturation(self, states: Array) -> None:
        if self._counter and np.count_nonzero(counts := states[:, self._counter]):
            self.saturated += (count := int(counts.sum()))
            counts[:] = 0
            warnings.warn(f"{count} values were clamped to a table's domain or an index range", SaturationWarning, 4)

    def advance(
        self, inputs: Mapping[str, Array], steps: int, streams: int, raw: bool = False, state: Array | None = None
    ) -> dict[str, Array]:
        """Runs independent streams. Arrays are `[steps, streams, *shape]`.

        They start from zero, from `state` (which is updated), or from state among `inputs` (whose next is returned).
        """
        interface = self.interface
        with self._busy:
            frame = self._frame
            if frame is None or frame.size != (steps, streams):
                frame = _Frame(self._engine, steps, streams)
                self._frame = frame if frame.small else None
            if interface.states:
                frame.states[:] = 0 if state is None else state
            for name, values in inputs.items():
                (interface.inputs.get(name) or interface.states[name]).encode(values, frame.integers)
            frame.execute()
            self._note_saturation(frame.states)
            if state is not None:
                state[:] = frame.states
            results = _decode(frame.results, interface.outputs, raw)
            if len(inputs) > len(interface.inputs):
                results |= {f"next_{name}": x for name, x in _decode(frame.integers, interface.states, raw).items()}
            return results

    def run(self, inputs: Mapping[str, Any], raw: bool = False) -> dict[str, Array]:
        """The outputs for a batch, as floats, or with `raw` as the served integers and their exponents.

        For a stateful model the rows are consecutive steps from zero state. If the state inputs are given too, the
        rows are independent and each `next_X` is returned. Neither touches the session's own state.
        """
        ports, states = self.interface.inputs, self.interface.states
        in_turn = bool(states) and states.keys().isdisjoint(inputs)
        calls, count, stacked = arrays.as_calls(ports | states if states and not in_turn else ports, inputs)
        results = self.advance(calls, count, 1, raw) if in_turn else self.advance(calls, 1, count, raw)
        return arrays.from_calls(results, stacked)

    def step(self, inputs: Any, raw: bool = False) -> dict[str, Array]:
        """Advances the session's state by one step for each row. A language model also takes a bare token."""
        if self.interface.language and not isinstance(inputs, Mapping):
            inputs = {self.interface.language[0].name: inputs}
        calls, count, stacked = arrays.as_calls(self.interface.inputs, inputs)
        return arrays.from_calls(self.advance(calls, count, 1, raw, self._state), stacked)

    def reset(self) -> None:
        self._state = self._records.states.zeros(1)

    def save_state(self) -> dict[str, Array]:
        """The state as integer arrays, which any backend can restore."""
        return {name: x[0].copy() for name, x in self._records.states.unpack(self._state).items()}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        record, restored = self._records.states, self._records.states.zeros(1)
        for name, shape in record.shapes.items():
            array = arrays.as_numbers(name, state.get(name, ()))
            low, high = self._records.state_ranges.get(name, (-(1 << 31), (1 << 31) - 1))
            if array.shape != shape or array.dtype.kind not in "iu" or array.min() < low or array.max() > high:
                raise IcosaError(f"this is not a saved state of this model: {name} does not fit")
            record.pack(restored, {name: array[None]})
        self._state = restored

    def _prompt_tokens(self, prompt: str | Sequence[int], tokens: int, seed: int | None) -> Array:
        if not self.interface.language:
            raise IcosaError(
                "this is not a language model: that has one token input and one output over its vocabulary"
            )
        if seed is not None and not self.interface.gives_weights:
            raise IcosaError("the model's outputs can be negative, so they are scores: decode greedily, with no seed")
        given = (
            self.text.encode(prompt, self.interface.language[1].node.size)
            if isinstance(prompt, str)
            else arrays.as_numbers("a prompt", prompt)
        )
        if given.ndim != 1 or not given.size or tokens < 0:
            raise IcosaError("generating needs a prompt of at least one token, and a count that is not negative")
        self.interface.language[0].check_integers(given)
        return given

    def _chunks(self, prompt: Array, tokens: int, seed: int | None) -> Iterator[Array]:
        """Generates from zero state, in growing chunks. It is greedy unless there is a seed."""
        pending, records = prompt, self._records
        state = self._state = records.states.zeros(1)  # its own, should two generations be interleaved
        if seed is not None:
            words = np.frombuffer(hashlib.sha256(str(int(seed)).encode()).digest()[:16], "<i4")
            records.states.pack(state, {RANDOM: words[None]})
        sampling, chunk = Sampling.GREEDY if seed is None else Sampling.SEEDED, 1
        while count := min(chunk, tokens):
            rows = records.inputs.zeros(len(pending) + count, 1)
            rows[: len(pending), 0, 0] = pending
            with self._busy:
                self._engine.bind(state, rows, records.outputs.zeros(1, 1), sampling, len(pending))()
                self._note_saturation(state)
            yield rows[len(pending) :, 0, 0]
            pending, tokens, chunk = rows[-1:, 0, 0], tokens - count, min(8 * chunk, _LARGEST_CHUNK)

    def stream(self, prompt: str, tokens: int = 200, seed: int | None = None) -> Iterator[str]:
        """The text that follows `prompt`, as it is generated."""
        given = self._prompt_tokens(prompt, tokens, seed)
        return self.text.decode(given, self._chunks(given, tokens, seed))

    @overload
    def generate(self, prompt: str, tokens: int = ..., seed: int | None = ...) -> str: ...
    @overload
    def generate(self, prompt: list[int], tokens: int = ..., seed: int | None = ...) -> list[int]: ...
    def generate(self, prompt: str | list[int], tokens: int = 200, seed: int | None = None) -> str | list[int]:
        """What follows `prompt`: text for text, and token numbers for token numbers."""
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, tokens, seed))
        given = self._prompt_tokens(prompt, tokens, seed)
        return [token for chunk in self._chunks(given, tokens, seed) for token in chunk.tolist()]


def load(path: PathLike, backend: str = "cpu", threads: int = 1, target: str | None = None) -> Session:
    """Verifies an artifact and readies it on `cpu`, `cuda` or `reference`. `target` picks a narrower CPU path."""
    return Session(Artifact.load(path), backend, threads, target)


def describe(artifact: Artifact, size: int) -> dict[str, Any]:
    return {"format": FORMAT, "bytes": size, **artifact.manifest}


def inspect(path: PathLike) -> dict[str, Any]:
    """Verifies an artifact and gives its manifest."""
    return describe(Artifact.load(path), Path(path).stat().st_size)
