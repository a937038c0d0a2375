"""Chooses tokens by temperature, top-k and top-p, in audited machine code or in the NumPy reference."""

import ctypes
import math
import numbers
import threading
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from icosa.backends.codegen.sampler import SAMPLE, SamplerEmitter
from icosa.backends.runtime import sampling
from icosa.backends.runtime.binary import Binary
from icosa.backends.runtime.cpu import loaded
from icosa.backends.runtime.engine import aligned_zeros
from icosa.backends.runtime.sampling import Scores, Settings
from icosa.backends.targets import Target
from icosa.ir.errors import IcosaError
from icosa.ir.types import Array
from icosa.serving.machine_code import audited

_COLDEST = 1e-6  # a lower temperature is taken as 0


def allows_softmax(decisions: Collection[str]) -> bool:
    """Whether a policy that enforces these decisions lets scores be read as logits, in sampling and in reports."""
    return "D23" not in decisions


@dataclass(frozen=True)
class Sampling:
    """How the caller wants tokens chosen. With nothing given, the choice is greedy."""

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        seed, temperature, top_k, top_p = self.seed, self.temperature, self.top_k, self.top_p
        if not (seed is None or isinstance(seed, numbers.Integral)):
            raise IcosaError(f"the seed must be a whole number, not {seed!r}")
        if not (temperature is None or (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf)):
            raise IcosaError(f"the temperature must be a number from 0 up, not {temperature!r}")
        if not (top_k is None or (isinstance(top_k, numbers.Integral) and top_k >= 0)):
            raise IcosaError(f"top-k must be a whole number of tokens, or 0 for all, not {top_k!r}")
        if not (top_p is None or (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1)):
            raise IcosaError(f"top-p must be above 0 and at most 1, not {top_p!r}")

    @property
    def is_greedy(self) -> bool:
        is_cold = self.temperature is not None and self.temperature < _COLDEST
        return self == Sampling() or is_cold or self.top_k == 1

    def settings(self, scores: Scores) -> Settings:
        if self.temperature is not None and self.temperature < _COLDEST:
            return Settings.of(scores, 1, 1, 1)
        return Settings.of(scores, float(self.temperature or 1), int(self.top_k or 0), float(self.top_p or 1))


class Sampler:
    """The reference sampler. `weights` holds each token's weight in the latest choice. A caller holds `busy`."""

    def __init__(self, scores: Scores) -> None:
        self.scores, self.busy = scores, threading.RLock()
        self.weights: Array = np.zeros(scores.size, np.int32)

    def choose(self, values: Array, exponents: Array, settings: Settings, random: Array) -> int:
        """Draws a token for the scores `values * 2^exponents`, and advances the `random` words. All are int32."""
        self.weights = sampling.weigh(self.scores, settings, values, exponents)
        return int(sampling.draw(self.weights[None], random[None])[0])


def build_sampler(scores: Scores, target: Target) -> Binary:
    module = ir.Module()
    emitter = SamplerEmitter(module, target.isa, target.machine, scores)
    emitter.emit()
    return Binary(target.generate(str(module)), emitter.constants.content(), emitter.arena_size)


class CpuSampler(Sampler):
    """The same choices, in machine code."""

    def __init__(self, scores: Scores, target: Target) -> None:
        super().__init__(scores)
        binary = audited(str(scores), target, lambda: build_sampler(scores, target))
        self._jit = loaded(binary.code, target)
        self._call = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 6)(self._jit.get_function_address(SAMPLE))
        self._memory = np.frombuffer(binary.constants, np.int32), aligned_zeros(binary.arena_size)
        self._addresses = [array.ctypes.data for array in self._memory]
        self.weights = self._memory[1][: scores.size]

    def choose(self, values: Array, exponents: Array, settings: Settings, random: Array) -> int:
        words = (ctypes.c_int32 * len(settings))(*settings)
        return int(self._call(*self._addresses, values.ctypes.data, exponents.ctypes.data, words, random.ctypes.data))
