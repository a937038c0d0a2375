"""Serving an artifact. Nothing here imports torch, onnx or scipy."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, overload

import numpy as np

from icosa.backends.runtime.engine import INVALID, Workload
from icosa.backends.runtime.sampling import Scores
from icosa.ir.artifact import files
from icosa.ir.artifact.container import STAMP_BYTES, Artifact
from icosa.ir.artifact.files import PathLike
from icosa.ir.errors import IcosaError
from icosa.ir.ports import SATURATED, Layout
from icosa.ir.types import Array
from icosa.serving import arrays, encoder
from icosa.serving.chat import Conversation
from icosa.serving.frames import Frame
from icosa.serving.language import Language, Options, Request, TextStream, are_many, check_room, refuse_padding
from icosa.serving.machine_code import cpu_target, start_engine
from icosa.serving.sampler import CpuSampler, Sampler, Sampling, allows_softmax
from icosa.serving.text import Passage, Text

type Texts = list[str] | list[Conversation]

_COPIED_STATE_BYTES = 1 << 16  # `step` works on a copy of a state up to this size, and drops it if an input is bad


class SaturationWarning(UserWarning):
    """A value lay outside a table's domain or an index range, and was clamped."""


class Session:
    """A loaded artifact, with the state of one stream. Every backend gives the same integers.

    It serves one call at a time. Separate sessions run at once, since machine code does not hold the GIL.
    """

    def __init__(self, artifact: Artifact, backend: str = "cpu", threads: int = 1, target: str | None = None) -> None:
        self._engine = start_engine(artifact, backend, threads, target)
        interface = self._engine.records.interface.laid_out(Layout.recorded(artifact.manifest))
        self._engine.records = replace(self._engine.records, interface=interface)
        self._records, self._options = self._engine.records, (backend, threads, target)
        self._source, self._stamp = artifact.content or artifact, bytes((artifact.content or b"")[:STAMP_BYTES])
        self.manifest, self.interface = artifact.manifest, interface
        self.text = Text.of(artifact.extras)
        self.saturated = 0  # values clamped so far
        self._frame: Frame | None = None
        self._sampler: Sampler | None = None
        self._counter = self._records.states.fields.get(SATURATED)
        self._busy = threading.RLock()
        self._vocabulary = self.interface.language[1].node.size if self.interface.language else 0
        self._take_state(self._records.states.zeros(1))

    def _take_state(self, state: Array) -> None:
        self._state = state
        self._state_frame: Frame | None = None  # one that works on that state in place
        if self._vocabulary:  # a bare token has a frame of its own, which works on the state in place
            self._token_frame = Frame(self._engine, 1, 1, False, self._state)
            self._token_frame.lay_out({}, stacked=False)
            self._token = self._token_frame.call.inputs.reshape(-1).data

    def __reduce__(self) -> tuple[Any, ...]:
        if not (isinstance(self._source, Artifact) or files.unchanged(self._source, self._stamp)):
            raise IcosaError("this session cannot be pickled: its artifact was overwritten after it was loaded")
        content = self._source.to_bytes() if isinstance(self._source, Artifact) else bytes(self._source)
        return _unpickled, (content, self._options, self.save_state())

    def _note_saturation(self, states: Array) -> None:
        if self._counter and np.count_nonzero(counts := states[:, self._counter]):
            self.saturated += (count := int(counts.sum()))
            counts[:] = 0
            warnings.warn(f"{count} values were clamped to a table's domain or an index range", SaturationWarning, 4)

    def _frame_for(self, steps: int, streams: int, raw: bool, state: Array | None = None) -> Frame:
        check_room(self._records, state, steps)
        frame = self._frame
        if frame is None or frame.key != (steps, streams, raw):
            frame = Frame(self._engine, steps, streams, raw)
            self._frame = frame if frame.small else None
            if state is None:  # the new state is zero already, and its pages stay untouched
                return frame
        frame.states[:] = 0 if state is None else state
        return frame

    def _checked(self, frame: Frame, inputs: Mapping[str, Any]) -> None:
        if any(frame.invalid):
            frame.refuse_invalid(inputs)
        if self._counter:
            self._note_saturation(frame.states)

    def advance(self, inputs: Mapping[str, Array], steps: int, streams: int) -> dict[str, Array]:
        """Runs independent streams from zero state. Arrays are `[steps, streams, *shape]`."""
        with self._busy:
            frame = self._frame_for(steps, streams, False)
            frame.fill(inputs)
            frame.execute()
            self._checked(frame, inputs)
            return {name: x.astype(x.dtype if x.dtype.kind == "f" else np.int64) for name, x in frame.results.items()}

    def _serve(self, inputs: Any, raw: bool, state: Array | None) -> dict[str, Any]:
        ports, states, frame = self.interface.inputs, self.interface.states, self._frame
        if frame and frame.raw == raw and frame.refill(inputs):
            if states:
                frame.states[:] = 0 if state is None else state
            frame.execute()
            self._checked(frame, inputs)
            results = frame.take()
        else:
            given = state is None and hasattr(inputs, "keys") and not states.keys().isdisjoint(inputs.keys())
            calls, count, stacked = arrays.as_calls(ports | states if given else ports, inputs, self._engine.resident)
            frame = self._frame_for(*((count, 1) if states and not given else (1, count)), raw, state)
            results = frame.serve(calls, stacked)
            self._checked(frame, calls)
            if given:
                results |= frame.following_states(stacked)
        if states and state is not None:
            state[:] = frame.states
        return results

    def run(self, inputs: Mapping[str, Any] | str | Iterable[Passage], raw: bool = False) -> dict[str, Array]:
        """The outputs for a batch, as floats, or with `raw` as the served integers and their exponents.

        For a stateful model the rows are consecutive steps from zero state. If the state inputs are given too, the
        rows are independent and each `next_X` is returned. Neither touches the session's own state.
        An encoder takes rows of any lengths up to its longest, or texts.
        """
        with self._busy:
            if self.interface.encoder:
                return encoder.serve(self.interface, self.text, inputs, lambda rows: self._serve(rows, raw, None))
            refuse_padding(self.interface, inputs)
            return self._serve(inputs, raw, None)

    def step(self, inputs: Any, raw: bool = False) -> dict[str, Array]:
        """Advances the session's state by one step for each row. A language model also takes a bare token."""
        with self._busy:
            if isinstance(inputs, int | np.integer) and 0 <= inputs < self._vocabulary and not raw:
                if self.interface.longest:
                    check_room(self._records, self._state, 1)
                self._token[0] = int(inputs)
                self._token_frame.execute()
                if self._counter:
                    self._note_saturation(self._state)
                return self._token_frame.take()
            if self.interface.language and not isinstance(inputs, Mapping):
                inputs = {self.interface.language[0].name: inputs}
            refuse_padding(self.interface, inputs)
            if self._state.nbytes > _COPIED_STATE_BYTES and (results := self._step_in_place(inputs, raw)) is not None:
                return results
            return self._serve(inputs, raw, self._state)

    def _step_in_place(self, inputs: Any, raw: bool) -> dict[str, Array] | None:
        """Works on the session's own state, so inputs are checked first. Those on a GPU cannot be: they give None."""
        calls, count, stacked = arrays.as_calls(self.interface.inputs, inputs, self._engine.resident)
        if not all(isinstance(x, np.ndarray) for x in calls.values()):
            return None
        check_room(self._records, self._state, count)
        if self._state_frame is None or self._state_frame.key != (count, 1, raw):
            self._state_frame = Frame(self._engine, count, 1, raw, self._state)
        self._state_frame.check_floats(calls)
        results = self._state_frame.serve(calls, stacked)
        self._note_saturation(self._state)
        return results

    def reset(self) -> None:
        with self._busy:
            self._state[:] = 0

    def save_state(self) -> dict[str, Array]:
        """The state as integer arrays, which any backend can restore."""
        with self._busy:
            return {
                name: x[0].copy() for name, x in self._records.states.unpack(self._state).items() if name != INVALID
            }

    def restore_state(self, state: Mapping[str, Any]) -> None:
        record, restored = self._records.states, self._records.states.zeros(1)
        for name in (name for name in record.shapes if name != INVALID):
            array = arrays.as_numbers(name, state.get(name, ()))
            low, high = self._records.state_ranges.get(name, (-(1 << 31), (1 << 31) - 1))
            fits = array.shape == record.shapes[name] and array.dtype.kind in "iu"
            if not fits or array.min() < low or array.max() > high:
                raise IcosaError(f"this is not a saved state of this model: {name} does not fit")
            record.pack(restored, {name: array[None]})
        with self._busy:
            self._state[:] = restored

    def _bind(self, call: Workload) -> Callable[[], None]:
        work = self._engine.bind(call)

        def execute() -> None:
            with self._busy:
                work()
                self._note_saturation(call.states)

        return execute

    def _keep_state(self, state: Array) -> None:
        """Makes `state` the session's own. A large one is taken over, since a copy would touch all of its pages."""
        with self._busy:
            if state.nbytes <= _COPIED_STATE_BYTES:
                self._state[:] = state
            else:
                self._take_state(state)

    def _sampler_for(self, scores: Scores) -> Sampler:
        if scores.are_logits and not allows_softmax(self.manifest.get("decisions", ())):
            raise IcosaError(
                "the model's outputs can be negative, so they are scores, and its policy allows no softmax "
                "to make probabilities of them: decode greedily, with no seed"
            )
        backend, _, target = self._options
        if not self._sampler:
            self._sampler = Sampler(scores) if backend == "reference" else CpuSampler(scores, cpu_target(target))
        return self._sampler

    def _language(self) -> Language:
        return Language(self._records, self.text, self._bind, self._keep_state, self._sampler_for)

    def stream(
        self, prompt: str | Conversation, tokens: int | None = None, seed: int | None = None, **options: Unpack[Options]
    ) -> TextStream:
        """The text that follows `prompt`, as it is generated."""
        return self._language().stream(prompt, Request.of(tokens, seed, **options))

    @overload
    def generate(
        self, prompt: str | Conversation, tokens: int | None = ..., seed: int | None = ..., **options: Unpack[Options]
    ) -> str: ...
    @overload
    def generate(
        self, prompt: list[int], tokens: int | None = ..., seed: int | None = ..., **options: Unpack[Options]
    ) -> list[int]: ...
    @overload
    def generate(
        self, prompt: Texts, tokens: int | None = ..., seed: int | None = ..., **options: Unpack[Options]
    ) -> list[str]: ...
    @overload
    def generate(
        self, prompt: list[list[int]], tokens: int | None = ..., seed: int | None = ..., **options: Unpack[Options]
    ) -> list[list[int]]: ...
    def generate(
        self, prompt: Any, tokens: int | None = None, seed: int | None = None, **options: Unpack[Options]
    ) -> Any:
        """What follows `prompt`: text for text or a conversation, and token numbers for token numbers.

        It stops after `tokens`, at an end token, or at the model's longest length. The default is 200 tokens, and for
        a chat no limit. A list of prompts is served together and gives a list. Prompt n is sampled with `seed + n`.
        """
        many = are_many(prompt)
        results = self._language().generate(prompt if many else [prompt], Request.of(tokens, seed, **options))
        return results if many else results[0]

    def probabilities(
        self,
        tokens: int | Sequence[int],
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Array:
        """Advances the session's state by a token, or several, and gives each next token's chance as an integer.

        A probability is its integer over the sum of them all. They are the same on every machine and backend.
        """
        with self._busy:
            return self._language().probabilities(self._state, tokens, Sampling(None, temperature, top_k, top_p))

    def embed(self, texts: str | Iterable[str]) -> Array:
        """One row for each text, pooled and normalised as the model's folder says. A lone text gives a lone row."""
        width, passages = encoder.embedding_width(self.interface), encoder.listed(texts)
        rows = self.run(passages)[encoder.EMBEDDING] if passages else np.zeros((0, width), np.float32)
        return np.asarray(rows[0]) if isinstance(texts, str) else rows


def _unpickled(content: bytes, options: tuple[str, int, str | None], state: dict[str, Array]) -> Session:
    session = Session(Artifact.from_bytes(content, "the pickled artifact"), *options)
    session.restore_state(state)
    return session


def load(path: PathLike, backend: str = "cpu", threads: int = 1, target: str | None = None) -> Session:
    """Verifies an artifact and readies it on `cpu`, `cuda` or `reference`. `target` picks a narrower CPU path."""
    return Session(Artifact.open(path), backend, threads, target)


def describe(artifact: Artifact, size: int) -> dict[str, Any]:
    return {"format": artifact.stored_format, "bytes": size, **artifact.manifest}


def inspect(path: PathLike) -> dict[str, Any]:
    """Verifies an artifact and gives its manifest."""
    return describe(Artifact.load(path), Path(path).stat().st_size)
