"""Serving an artifact. Nothing here imports torch, onnx or scipy."""

import codecs
import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from icosa import arrays
from icosa.backends.engine import RANDOM, Record, Sampling
from icosa.ir.artifact import FORMAT, Artifact
from icosa.ir.errors import IcosaError
from icosa.ir.files import PathLike
from icosa.ir.ports import SATURATED, Interface, Port
from icosa.ir.types import Array
from icosa.machine_code import start_engine

BYTES = 256
_LARGEST_CHUNK = 1024  # tokens generated between two results of `stream`


class SaturationWarning(UserWarning):
    """A value lay outside a table's domain or an index range, and was clamped."""


def text_tokens(interface: Interface, text: str) -> Array:
    """A language model's tokens are the bytes of UTF-8."""
    assert interface.language
    vocabulary = interface.language[1].node.size
    if vocabulary > BYTES:
        raise IcosaError(f"text is read as bytes, but the model has {vocabulary} tokens: give token numbers instead")
    tokens = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
    if tokens.size and tokens.max() >= vocabulary:
        raise IcosaError(f"the text has the byte {tokens.max()}, but the model has only {vocabulary} tokens")
    return tokens


def _encode(record: Record, rows: Array, ports: Mapping[str, Port], values: Mapping[str, Array]) -> None:
    for name, port in ports.items():
        record.pack(rows, port.encode(values[name]))


def _decode(record: Record, rows: Array, ports: Mapping[str, Port], raw: bool) -> dict[str, Array]:
    integers = record.unpack(rows)
    if raw:
        return {name: x for name, x in integers.items() if name not in (RANDOM, SATURATED)}
    return {name: port.decode(integers) for name, port in ports.items()}


class Session:
    """A loaded artifact, with the state of one stream. Every backend gives the same integers."""

    def __init__(self, artifact: Artifact, backend: str = "cpu", threads: int = 1, target: str | None = None) -> None:
        self.manifest, self.interface = artifact.manifest, Interface.of(artifact.program)
        self.saturated = 0  # values clamped so far
        self._engine = start_engine(artifact, backend, threads, target)
        self._records = self._engine.records
        self._state = self._records.states.zeros(1)

    def _execute(self, states: Array, inputs: Array, outputs: Array, sampling: Sampling, forced: int = 0) -> None:
        self._engine.execute(states, inputs, outputs, sampling, forced)
        if (field := self._records.states.fields.get(SATURATED)) and (count := int(states[:, field].sum())):
            self.saturated += count
            states[:, field] = 0
            warnings.warn(f"{count} values were clamped to a table's domain or an index range", SaturationWarning, 3)

    def advance(self, inputs: Mapping[str, Array], states: Array | None = None, raw: bool = False) -> dict[str, Array]:
        """Runs independent streams, from zero state by default. Arrays are `[steps, streams, *shape]`."""
        records = self._records
        leading = next(iter(inputs.values())).shape[:2] if inputs else (1, 1)
        rows, outputs = records.inputs.zeros(*leading), records.outputs.zeros(*leading)
        _encode(records.inputs, rows, self.interface.inputs, inputs)
        self._execute(records.states.zeros(leading[1]) if states is None else states, rows, outputs, Sampling.NONE)
        return _decode(records.outputs, outputs, self.interface.outputs, raw)

    def run(self, inputs: Mapping[str, Any], raw: bool = False) -> dict[str, Array]:
        """The outputs for a batch, as floats, or with `raw` as the served integers and their exponents.

        For a stateful model the rows are consecutive steps from zero state. If the state inputs are given too, the
        rows are independent and each `next_X` is returned. Neither touches the session's own state.
        """
        interface, record = self.interface, self._records.states
        if interface.states.keys().isdisjoint(inputs):
            calls, stacked = arrays.as_calls(interface.inputs, inputs)
            results = self._in_turn(calls, None, raw) if interface.states else self._side_by_side(calls, None, raw)
        else:
            calls, stacked = arrays.as_calls(interface.inputs | interface.states, inputs)
            states = record.zeros(len(next(iter(calls.values()))))
            _encode(record, states, interface.states, calls)
            results = self._side_by_side(calls, states, raw)
            results |= {f"next_{name}": x for name, x in _decode(record, states, interface.states, raw).items()}
        return {name: arrays.from_calls(x, stacked) for name, x in results.items()}

    def _side_by_side(self, calls: Mapping[str, Array], states: Array | None, raw: bool) -> dict[str, Array]:
        results = self.advance({name: x[None] for name, x in calls.items()}, states, raw)
        return {name: x[0] for name, x in results.items()}

    def _in_turn(self, calls: Mapping[str, Array], state: Array | None, raw: bool) -> dict[str, Array]:
        results = self.advance({name: x[:, None] for name, x in calls.items()}, state, raw)
        return {name: x[:, 0] for name, x in results.items()}

    def step(self, inputs: Mapping[str, Any] | int, raw: bool = False) -> dict[str, Array]:
        """Advances the session's state by one step for each row. A language model also takes a bare token."""
        if self.interface.language and not isinstance(inputs, Mapping):
            inputs = {self.interface.language[0].name: inputs}
        calls, stacked = arrays.as_calls(self.interface.inputs, inputs)  # type: ignore[arg-type]
        return {name: arrays.from_calls(x, stacked) for name, x in self._in_turn(calls, self._state, raw).items()}

    def reset(self) -> None:
        self._state[:] = 0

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
            raise IcosaError("this is not a language model: that has one token input and one output over its vocabulary")
        if seed is not None and not self.interface.gives_weights:
            raise IcosaError("the model's outputs can be negative, so they are scores: decode greedily, with no seed")
        given = text_tokens(self.interface, prompt) if isinstance(prompt, str) else arrays.as_numbers("a prompt", prompt)
        if given.ndim != 1 or not given.size or tokens < 0:
            raise IcosaError("generating needs a prompt of at least one token, and a count that is not negative")
        port = self.interface.language[0]
        return port.encode(given)[port.name]

    def stream_tokens(self, prompt: str | Sequence[int], tokens: int = 200, seed: int | None = None) -> Iterator[Array]:
        """Generates from zero state, in growing chunks. It is greedy unless there is a seed."""
        pending, records = self._prompt_tokens(prompt, tokens, seed), self._records
        self.reset()
        if seed is not None:
            words = np.frombuffer(hashlib.sha256(str(int(seed)).encode()).digest()[:16], "<i4")
            records.states.pack(self._state, {RANDOM: words[None]})
        sampling, chunk = Sampling.GREEDY if seed is None else Sampling.SEEDED, 1
        while count := min(chunk, tokens):
            rows = records.inputs.zeros(len(pending) + count, 1)
            rows[: len(pending), 0, 0] = pending
            self._execute(self._state, rows, records.outputs.zeros(1, 1), sampling, len(pending))
            yield rows[len(pending) :, 0, 0]
            pending, tokens, chunk = rows[-1:, 0, 0], tokens - count, min(8 * chunk, _LARGEST_CHUNK)

    def stream(self, prompt: str, tokens: int = 200, seed: int | None = None) -> Iterator[str]:
        """The text that follows `prompt`, as it is generated. Bytes that are not UTF-8 become U+FFFD."""
        chunks = (chunk.astype(np.uint8).tobytes() for chunk in self.stream_tokens(prompt, tokens, seed))
        return codecs.iterdecode(chunks, "utf-8", "replace")

    @overload
    def generate(self, prompt: str, tokens: int = ..., seed: int | None = ...) -> str: ...
    @overload
    def generate(self, prompt: list[int], tokens: int = ..., seed: int | None = ...) -> list[int]: ...
    def generate(self, prompt: str | list[int], tokens: int = 200, seed: int | None = None) -> str | list[int]:
        """What follows `prompt`: text for text, and token numbers for token numbers."""
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, tokens, seed))
        return [token for chunk in self.stream_tokens(prompt, tokens, seed) for token in chunk.tolist()]


def load(path: PathLike, backend: str = "cpu", threads: int = 1, target: str | None = None) -> Session:
    """Verifies an artifact and readies it on `cpu`, `cuda` or `reference`. `target` picks a narrower CPU path."""
    return Session(Artifact.load(path), backend, threads, target)


def describe(artifact: Artifact, size: int) -> dict[str, Any]:
    return {"format": FORMAT, "bytes": size, **artifact.manifest}


def inspect(path: PathLike) -> dict[str, Any]:
    """Verifies an artifact and gives its manifest."""
    return describe(Artifact.load(path), Path(path).stat().st_size)
