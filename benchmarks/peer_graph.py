"""A dense model's work as a few primitives, which each peer builds in its own way, and the check of what it built."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from timing import Call

from icosa import nn
from icosa.nn.base import Stateful

type Value = Any  # a peer's tensor: a matrix with a row for each stream or position, or a list of row numbers
type Built = tuple[Call, Callable[[], Sequence[np.ndarray]]]  # the call, and what reads its last scores and tokens
_DISTINCT_ROWS = 256


@dataclass(frozen=True)
class Work:
    """What one call does. `rows` counts streams for "decode", and positions for "prompt" and "evaluate"."""

    kind: Literal["decode", "prompt", "evaluate", "map"] = "decode"
    rows: int = 1
    steps: int = 1
    threads: int = 1

    @property
    def units(self) -> int:
        return self.rows * self.steps


class UnfitError(Exception):
    """A peer's setting cannot run this model."""


def linears(model: torch.nn.Module) -> list[torch.nn.Linear]:
    return [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]


def map_weights(model: torch.nn.Module) -> int:
    return sum(layer.weight.numel() for layer in linears(model))


def by_rows(convert: Callable[[np.ndarray], np.ndarray], layer: torch.nn.Linear) -> np.ndarray:
    """Converts each row of a `Task`'s matrix, doing the work only for those that are distinct."""
    return convert(layer.weight.numpy()[:_DISTINCT_ROWS])[np.arange(layer.out_features) % _DISTINCT_ROWS]


class Task:
    """A copy of a model, with fixed weights and inputs for one kind of work.

    Speed does not depend on the weights. So matrices are ternary, which every format holds well enough to be checked,
    and repeat their rows, which makes them quick to quantise.
    """

    def __init__(self, model: torch.nn.Module, work: Work) -> None:
        self.model, self.work = copy.deepcopy(model).eval().requires_grad_(False), work
        rng, matrices = np.random.default_rng(0), {id(layer.weight) for layer in linears(self.model)}
        for parameter in self.model.parameters():
            if id(parameter) in matrices:
                rows = rng.integers(-1, 2, (_DISTINCT_ROWS, parameter.shape[1])) / parameter.shape[1] ** 0.5
                parameter.numpy()[:] = rows.astype(np.float32)[np.arange(len(parameter)) % _DISTINCT_ROWS]
            else:
                parameter.numpy()[:] = rng.standard_normal(parameter.shape, np.float32) / 2
        if work.kind == "map":
            self.inputs = [rng.standard_normal((work.rows, self.model.in_features), np.float32)]
            return
        self.embedding, *self.body, _ = self.model  # greedy decoding needs no softmax
        self.inputs = [rng.integers(0, len(self.embedding.weight), work.rows, np.int32)]
        if isinstance(self.embedding, nn.NgramEmbedding):  # peers are given the row numbers, and do no hashing
            orders, rows = self.embedding.orders, self.embedding.rows
            hashes = rng.integers(0, rows, (work.units, orders)) + rows * np.arange(orders)
            self.inputs.append(hashes.astype(np.int32).ravel())

    def error(self, scores: np.ndarray, tokens: np.ndarray | None = None) -> float:
        """The relative RMS distance of a peer's scores from the module's own, after the tokens that the peer chose."""
        first, *hashes = map(torch.from_numpy, self.inputs)
        if self.work.kind == "map":
            expected = self.model(first)
        else:
            if tokens is not None:
                if not np.array_equal(scores[np.arange(len(scores)), tokens[-len(scores) :]], scores.max(-1)):
                    return np.inf
                first = torch.cat([first, torch.from_numpy(tokens[: -len(scores)])])
            x = self.embedding.weight[first]
            for rows in hashes:
                x = x + self.embedding.ngrams[rows].view_as(x)
            x = x[None] if tokens is None else x.view(self.work.steps, self.work.rows, -1).transpose(0, 1)
            y = nn.Sequential(*self.body)(x)
            expected = y[0] if self.work.kind == "evaluate" else y[:, -1]
        return float(np.linalg.norm(scores - expected.numpy()) / np.linalg.norm(expected))


class Graph(ABC):
    """One peer at one setting. `build` walks the task's layers and calls the primitives."""

    def __init__(self, task: Task, setting: str) -> None:
        self.task, self.work, self.setting = task, task.work, setting
        self._made: dict[object, Any] = {}
        self._states: dict[torch.nn.Module, list[Value]] = {}

    @abstractmethod
    def build(self) -> Built: ...

    @abstractmethod
    def constant(self, array: np.ndarray) -> Value: ...

    @abstractmethod
    def apply(self, op: str, *inputs: Value) -> Value:
        """One of add, sub, mul, sigmoid, relu, swiglu and argmax."""

    @abstractmethod
    def linear(self, x: Value, layer: torch.nn.Linear) -> Value: ...

    @abstractmethod
    def norm(self, x: Value, layer: nn.RMSNorm) -> Value: ...

    @abstractmethod
    def gather(self, table: Value, rows: Value, width: int | None = None) -> Value:
        """The table's rows, laid end to end in rows of `width` if that is given."""

    @abstractmethod
    def split(self, x: Value, axis: int, sizes: list[int]) -> Sequence[Value]: ...

    @abstractmethod
    def concat(self, above: Value, below: Value) -> Value: ...

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Lets the steps of an unrolled graph share their weights."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def weight(self, tensor: torch.Tensor) -> Value:
        return self.once((tensor.data_ptr(), tensor.shape), lambda: self.constant(tensor.numpy()))

    def _zeros(self, *shape: int) -> Value:
        return self.once(shape, lambda: self.constant(np.zeros(shape, np.float32)))

    def _delayed(self, x: Value, lag: int, width: int) -> Value:
        return self.concat(self._zeros(lag, width), self.split(x, 0, [self.work.rows - lag, lag])[0])

    def _recur(self, x: Value, layer: nn.Recurrence) -> Value:
        apply, width = self.apply, layer.features
        rate, value, out = self.split(x, 1, [width] * 3)
        rate = apply("sigmoid", rate)
        if self.work.kind == "decode":
            (h,) = self._states.get(layer) or [self._zeros(self.work.rows, width)]
            h = apply("add", apply("mul", rate, apply("sub", value, h)), h)
            self._states[layer] = [h]
        else:  # a parallel scan, so that the maps on either side take all positions at once
            ones = self.constant(np.ones((self.work.rows, width), np.float32))
            h, kept = apply("mul", rate, value), apply("sub", ones, rate)
            for lag in (1 << level for level in range((self.work.rows - 1).bit_length())):
                h = apply("add", h, apply("mul", kept, self._delayed(h, lag, width)))
                kept = apply("mul", kept, self._delayed(kept, lag, width)) if 2 * lag < self.work.rows else None
        return apply("mul", apply("sigmoid", out), h)

    def _through(self, x: Value, layers: Sequence[torch.nn.Module]) -> Value:
        for layer in layers:
            match layer:
                case nn.Residual():
                    x = self.apply("add", self._through(x, list(layer)), x)
                case nn.Sequential():
                    x = self._through(x, list(layer))
                case torch.nn.Linear():
                    x = self.linear(x, layer)
                case nn.RMSNorm():
                    x = self.norm(x, layer)
                case nn.Recurrence():
                    x = self._recur(x, layer)
                case _ if (op := type(layer).__name__.strip("_").lower()) in ("relu", "swiglu"):
                    x = self.apply(op, x)
                case _:
                    raise NotImplementedError(f"the peers have no {type(layer).__name__}")
        return x

    def trace(self, first: Value, hashes: Value | None = None) -> tuple[Value, list[Value]]:
        """The scores, and for decoding each step's tokens, given the task's inputs."""
        task, work = self.task, self.work
        if work.kind == "map":
            return self.linear(first, task.model), []
        self._states, width = {}, task.embedding.features
        ngrams: Sequence[Value | None] = [None] * work.steps
        if hashes is not None:
            ngrams = self.split(
                self.gather(self.weight(task.embedding.ngrams), hashes, width), 0, [work.rows] * work.steps
            )

        def embedded(token: Value, ngram: Value | None) -> Value:
            x = self.gather(self.weight(task.embedding.weight), token)
            return x if ngram is None else self.apply("add", x, ngram)

        if work.kind == "decode":
            tokens = [first]
            for ngram in ngrams:
                scores = self._through(embedded(tokens[-1], ngram), task.body)
                tokens.append(self.apply("argmax", scores))
            return scores, tokens[1:]
        stateful = [any(isinstance(child, Stateful) for child in layer.modules()) for layer in task.body]
        shared = len(stateful) - stateful[::-1].index(True)
        x = self._through(embedded(first, ngrams[0]), task.body[:shared])
        if work.kind == "prompt":  # only the last position goes past the last layer with state
            x = self.split(x, 0, [work.rows - 1, 1])[1]
        return self._through(x, task.body[shared:]), []
