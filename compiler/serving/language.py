"""Serves a language model: checks its prompts, picks the loop and the sampler, and knows when to stop."""

import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np

from icosa.backends.runtime.engine import Mode, Records
from icosa.backends.runtime.sampling import Scores, Settings
from icosa.ir.errors import IcosaError
from icosa.ir.ports import EXPONENT, MASK, POSITION, Interface
from icosa.ir.types import Array
from icosa.serving import arrays, chat
from icosa.serving.generation import Bind, Choose, Streams, start_states
from icosa.serving.sampler import Sampler, Sampling
from icosa.serving.text import Text, warn_of_length

DEFAULT_TOKENS = 200
_GROUP_BYTES = 1 << 29  # prompts are served together until their states take this much


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. Any of the first three turns sampling on, by default with seed 0."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    chat: bool  # makes the prompt a user's message, in the model's chat template
    ignore_end: bool  # goes on past an end token


@dataclass(frozen=True)
class Request:
    """What is asked of a generation, beside its prompts."""

    tokens: int | None
    sampling: Sampling
    chat: bool
    ignore_end: bool

    @staticmethod
    def of(
        tokens: int | None, seed: int | None, chat: bool = False, ignore_end: bool = False, **sampling: Any
    ) -> Request:
        return Request(tokens, Sampling(seed, **sampling), chat, ignore_end)


@dataclass
class Continuation:
    """One prompt, and how far what follows it has come."""

    prompt: Array
    wanted: int  # the tokens that were asked for
    room: int  # those of them that fit the model's longest length
    is_text: bool  # whether the prompt was text, and not token numbers
    made: int = 0
    has_ended: bool = False  # whether the latest token is an end token
    reading_seconds: float = 0  # the time that the prompt took

    def visible(self, tokens: Array) -> Array:
        """The latest tokens, without an end token."""
        return tokens[:-1] if self.has_ended else tokens


class TextStream(Iterator[str]):
    """Text as it is generated. `progress` counts its tokens."""

    def __init__(self, pieces: Iterator[str], progress: Continuation) -> None:
        self._pieces, self.progress = pieces, progress

    def __next__(self) -> str:
        return next(self._pieces)


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(message, Mapping) for message in prompt[:1])


def are_many(prompt: Any) -> bool:
    """Whether this is a list of prompts, and not one prompt's tokens or messages."""
    return isinstance(prompt, list | tuple) and any(isinstance(x, str | list | tuple) or np.ndim(x) for x in prompt[:1])


class Language:
    """Generates on a session's engine. `keep` is given the final state of a lone stream."""

    def __init__(
        self,
        records: Records,
        text: Text,
        bind: Bind,
        keep: Callable[[Array], None],
        sampler_for: Callable[[Scores], Sampler],
    ) -> None:
        self._records, self._text, self._bind, self._keep = records, text, bind, keep
        self._sampler_for, interface = sampler_for, records.interface
        if not interface.language:
            definition = "that has one token input and one output over its vocabulary"
            raise IcosaError(f"this is not a language model: {'it is an encoder' if interface.encoder else definition}")
        self._token, output = interface.language
        self._longest = interface.longest
        self._scores = Scores(output.node.size, not interface.gives_weights, output.shares_exponents)
        self._fields = [records.outputs.fields[output.name + suffix] for suffix in ("", EXPONENT)]

    def _choose(self, sampler: Sampler, settings: Settings, outputs: Array, random: Array) -> int:
        with sampler.busy:
            return sampler.choose(outputs[self._fields[0]], outputs[self._fields[1]], settings, random)

    def _choice(self, sampling: Sampling) -> Mode | Choose:
        """The engine's own way of choosing tokens, if it has the one that is wanted."""
        if sampling.is_greedy:
            return Mode.GREEDY
        settings = sampling.settings(self._scores)
        if not (settings.factor or settings.top_k or settings.top_p):
            return Mode.SEEDED
        return partial(self._choose, self._sampler_for(self._scores), settings)

    def _checked(self, name: str, tokens: Any) -> Array:
        given = arrays.as_numbers(name, tokens)
        if given.ndim != 1 or not given.size:
            raise IcosaError(f"{name} must be a row of at least one token")
        self._token.check_integers(given)
        return given.astype(np.int64)

    def _prompt_tokens(self, prompt: Any, is_chat: bool) -> Array:
        if is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if _is_conversation(prompt):
            prompt = self._text.encode(chat.render(self._text, prompt), self._scores.size, framed=False)
        elif is_chat:
            raise IcosaError("a chat takes text, or a list of messages, and not token numbers")
        elif isinstance(prompt, str):
            prompt = self._text.encode(prompt, self._scores.size)
        return self._checked("a prompt", prompt)

    def _start(self, prompt: Any, request: Request) -> Continuation:
        given, wanted = self._prompt_tokens(prompt, request.chat), request.tokens
        is_reply = request.chat or _is_conversation(prompt)
        if wanted is None:
            wanted = self._longest if self._longest and is_reply else DEFAULT_TOKENS
        if not isinstance(wanted, numbers.Integral) or wanted < 0:
            raise IcosaError(f"the count of tokens must be a whole number that is not negative, not {wanted!r}")
        room = self._longest - len(given) if self._longest else 1 << 62
        if room <= 0:
            raise IcosaError(
                f"the prompt has {len(given):,} tokens, and the model holds {self._longest:,} with those that it "
                "generates: shorten the prompt, or compile with a larger --max-length"
            )
        return Continuation(given, int(wanted), min(int(wanted), room), is_reply or isinstance(prompt, str))

    def _pieces(
        self, group: Sequence[Continuation], request: Request, choice: Mode | Choose, first: int | None
    ) -> Iterator[list[Array]]:
        """Each one's next tokens. `first` is the group's place among many prompts, or None for a lone prompt."""
        seed = None if request.sampling.is_greedy else int(request.sampling.seed or 0) + (first or 0)
        streams = Streams(self._bind, self._records, start_states(self._records, len(group), seed))
        ends = () if request.ignore_end else self._text.conventions.end_tokens
        latest, counts = np.array([x.prompt[-1] for x in group]), np.array([x.room for x in group])
        if not counts.any():
            return
        start = time.perf_counter()
        streams.read([x.prompt[:-1] for x in group])
        for continuation in group:
            continuation.reading_seconds = time.perf_counter() - start
        if isinstance(choice, Mode) and not ends:
            chunks = streams.in_chunks(latest, counts, choice)
        else:
            chunks = streams.one_by_one(latest, counts, choice, ends)
        for pieces in chunks:
            for continuation, tokens in zip(group, pieces, strict=True):
                continuation.made += len(tokens)
                continuation.has_ended |= bool(ends and len(tokens)) and int(tokens[-1]) in ends
            yield pieces
        if first is None:
            self._keep(streams.states)
        if any(x.made < x.wanted and not x.has_ended for x in group):
            warn_of_length(f"generation stopped at the model's longest length, {self._longest:,} tokens")

    def stream(self, prompt: Any, request: Request) -> TextStream:
        continuation, choice = self._start(prompt, request), self._choice(request.sampling)
        chunks = (continuation.visible(tokens) for (tokens,) in self._pieces([continuation], request, choice, None))
        return TextStream(self._text.decode(continuation.prompt, chunks), continuation)

    def _result(self, continuation: Continuation, pieces: list[Array]) -> str | list[int]:
        tokens = np.concatenate([np.zeros(0, np.int32), *pieces])
        if continuation.is_text:
            return "".join(self._text.decode(continuation.prompt, [continuation.visible(tokens)]))
        return list(tokens.tolist())

    def generate(self, prompts: Sequence[Any], request: Request) -> list[str | list[int]]:
        started, choice = [self._start(prompt, request) for prompt in prompts], self._choice(request.sampling)
        group_size, results = max(1, _GROUP_BYTES // (4 * self._records.states.size)), []
        for first in range(0, len(started), group_size):
            group = started[first : first + group_size]
            chunks = list(self._pieces(group, request, choice, first if len(started) > 1 else None))
            results += [self._result(x, [chunk[stream] for chunk in chunks]) for stream, x in enumerate(group)]
        return results

    def probabilities(self, state: Array, tokens: Any, sampling: Sampling) -> Array:
        """Advances one stream's `state` through the tokens, and gives the sampler's weight for each next one."""
        given = self._checked("the tokens", [tokens] if isinstance(tokens, numbers.Integral) else tokens)
        sampler, streams = self._sampler_for(self._scores), Streams(self._bind, self._records, state)
        check_room(self._records, state, len(given))
        streams.read([given[:-1]])
        (outputs,) = streams.outputs_after(given[-1:])
        with sampler.busy:
            self._choose(sampler, sampling.settings(self._scores), outputs, np.zeros(4, np.int32))
            return sampler.weights.astype(np.int64)


def refuse_padding(interface: Interface, inputs: Any) -> None:
    """A decoder takes no mask, so it would read padding as text."""
    has_mask = interface.longest and interface.language and isinstance(inputs, Mapping) and MASK in inputs
    if has_mask and not arrays.as_numbers(MASK, inputs[MASK]).all():
        raise IcosaError(f"a decoder reads every token, and {MASK} hides some: give the tokens without padding")


def check_room(records: Records, state: Array | None, steps: int) -> None:
    """Refuses steps that would take a decoder past its longest length. No `state` stands for zero state."""
    longest, field = records.interface.longest, records.states.fields.get(POSITION)
    if longest and field:
        held = 0 if state is None else int(state[0, field.start])
        if held + steps > longest:
            advice = "reset the session" if held else "give fewer"
            raise IcosaError(
                f"the model holds at most {longest:,} tokens, and this would make {held + steps:,}: "
                f"{advice}, or compile with a larger --max-length"
            )
