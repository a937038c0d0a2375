"""Emits the sampler that `runtime/sampling.py` defines, for a CPU.

    icosa_sample(constants, arena, values, exponents, settings, random) -> token

It leaves each token's weight at the start of the arena.
"""

from collections.abc import Callable
from typing import Any

from icosa.backends.codegen import boundary, selection
from icosa.backends.codegen.code import LINE_WORDS, Code, Constants, Isa, Value, Variable
from icosa.backends.codegen.machine import Machine, Term
from icosa.backends.codegen.primitives import shift_and_add
from icosa.backends.kernels.maps import rounded_up
from icosa.backends.runtime import sampling
from icosa.backends.runtime.engine import next_random
from icosa.backends.runtime.sampling import OCTAVE_BITS, TABLE_BITS, WEIGHT_BITS, Scores, Settings

SAMPLE = "icosa_sample"
_TOKEN_BITS = 28  # a rank is a 32-bit key, and then this many bits that put lower tokens first
_DIGIT_BITS = 10
_DIGITS = 1 << _DIGIT_BITS


class SamplerEmitter:
    """Emits the function into `module`. Afterwards `constants` and `arena_size` say what it must be given."""

    def __init__(self, module: Any, isa: Isa, make_machine: Callable[[Code], Machine], scores: Scores) -> None:
        self.code = Code(module, isa, SAMPLE, 6, 0, returns=True)
        self.machine, self.scores, self.size = make_machine(self.code), scores, scores.size
        self.data, arena, self.values, self.exponents, settings, self.random = self.code.pointers
        self.settings = {name: settings.load(number) for number, name in enumerate(Settings._fields)}
        self.constants = Constants()

        row = rounded_up(scores.size + 1, LINE_WORDS)
        self.weights, self.candidates = arena, arena + row
        self.keys = self.values if scores.share_exponent else arena + 2 * row
        self.levels, self.histogram = (arena + 3 * row).of(64), (arena + 5 * row).of(64)
        self.arena_size = 5 * row + 2 * _DIGITS

    def emit(self) -> None:
        code, top_k, top_p = self.code, self.settings["top_k"], self.settings["top_p"]
        self._weigh()
        if not self.scores.share_exponent:
            with code.when((top_k | top_p).nonzero()):
                self._fill_keys()
        with code.when(top_k.nonzero()):
            self._keep_best(top_k.resized(64), lambda weight: code.constant(1))
        with code.when(top_p.nonzero()):
            total = selection.total(self.machine, self.weights, self.size)
            self._keep_best(shift_and_add(total, top_p, WEIGHT_BITS, (1 << WEIGHT_BITS) - 1), lambda weight: weight)
        word, following = next_random([self.random.load(number) for number in range(4)])
        for number, value in enumerate(following):
            self.random.store(number, value)
        code.finish(selection.weighted_draw(self.machine, self.weights, self.size, word))

    def _fill_keys(self) -> None:
        def fill(position: Value, lanes: int) -> None:
            self.keys.store(position, boundary.order_keys(self.values, self.exponents, position, lanes))

        self.machine.sweep(self.size, fill)

    def _weigh(self) -> None:
        code, is_tempered = self.code, self.settings["factor"].nonzero()
        if self.scores.are_logits:
            shared = self.exponents.load()
            self._temper(self.values.load, (lambda *_: shared) if self.scores.share_exponent else self.exponents.load)
            return
        with code.when(is_tempered):
            self._temper(self._log2, lambda *_: code.constant(-OCTAVE_BITS))
        with code.when(is_tempered.equals(0)):
            self.machine.sweep(self.size, lambda *at: self.weights.store(at[0], self.values.load(*at)))

    def _log2(self, position: Value, lanes: int) -> Value:
        weight = self.values.load(position, lanes).maximum(1)
        zeros = weight.leading_zeros()
        leading = (weight << zeros).logical_shift(31 - TABLE_BITS) & ((1 << TABLE_BITS) - 1)
        fraction = self.machine.gather(self.constants.add(self.data, sampling.logarithms()), leading)
        return ((zeros ^ 31) << OCTAVE_BITS) + fraction

    def _temper(self, values: Term, exponents: Term) -> None:
        """Stores the weights of the logarithms `values * 2^exponents`."""
        powers = self.constants.add(self.data, sampling.powers())

        def level(position: Value, lanes: int) -> Value:
            shift = exponents(position, lanes) + self.settings["shift"] + OCTAVE_BITS
            reduced = values(position, lanes) >> (-shift).maximum(0).minimum(31)
            result = reduced.resized(64) << shift.maximum(0).minimum(31)
            self.levels.store(position, result)
            return result

        best = self.machine.fold(self.size, level, Value.maximum, self.code.constant(-(1 << 62), 64))

        def weigh(position: Value, lanes: int) -> None:
            gap = (best - self.levels.load(position, lanes)).minimum(sampling.LARGEST_GAP).resized(32)
            octaves = shift_and_add(gap, self.settings["factor"].spread(lanes), sampling.FACTOR_BITS)
            steps = ((octaves >> (OCTAVE_BITS - TABLE_BITS - 1)) + 1) >> 1
            weight = self.machine.gather(powers, steps & ((1 << TABLE_BITS) - 1)) >> (steps >> TABLE_BITS).minimum(31)
            if not self.scores.are_logits:
                weight = self.values.load(position, lanes).nonzero().choose(weight, 0)
            self.weights.store(position, weight)

        self.machine.sweep(self.size, weigh)

    def _rank(self, token: Value) -> Value:
        """A number of 60 bits that no other token has, and that is larger for a better one."""
        key = self.keys.load(token).resized(64) + (1 << 31)
        return (key << _TOKEN_BITS) | (token ^ ((1 << _TOKEN_BITS) - 1))

    def _narrow(self, count: Variable, token_at: Callable[[Value], Value], stays: Callable[[Value], Value]) -> None:
        """Lists as candidates those of `count` tokens that stay, and sets `count` to their number."""
        kept = Variable(self.code.index(0))
        with self.code.loop(count.value) as position:
            token = token_at(position)
            self.candidates.store(kept.value, token)
            kept.advance(stays(token))
        count.value = kept.value

    def _keep_best(self, wanted: Value, measure: Callable[[Value], Value]) -> None:
        """Keeps the fewest of the best tokens whose measures add up to `wanted`, by a radix search for the last.

        Each round sums the candidates' measures by one digit of their rank, and keeps the digit where the sum is met.
        """
        code, count, missing = self.code, Variable(self.code.index(self.size)), Variable(wanted)
        self._narrow(count, lambda position: position.resized(32), lambda token: self.weights.load(token).nonzero())
        with code.when(count.value > 1):
            shift = Variable(code.constant(32 + _TOKEN_BITS - _DIGIT_BITS, 64))

            def digit(token: Value) -> Value:
                return (self._rank(token) >> shift.value) & (_DIGITS - 1)

            with code.repeat() as again:
                self.machine.sweep(_DIGITS, lambda at, lanes: self.histogram.store(at, code.constant(0, 64, lanes)))
                with code.loop(count.value) as position:
                    token = self.candidates.load(position)
                    total = self.histogram + digit(token)
                    total.store(0, total.load() + measure(self.weights.load(token)))
                found = self._digit_that_meets(missing)
                self._narrow(count, self.candidates.load, lambda token: digit(token).equals(found))
                shift.advance(-_DIGIT_BITS)
                again.value = count.value > 1
            with code.when(count.value.nonzero()):
                self._drop_after(self.candidates.load())

    def _digit_that_meets(self, missing: Variable) -> Value:
        """Takes the larger digits' sums off `missing`. It gives -1 if all of them together are too little."""
        digit = Variable(self.code.index(_DIGITS - 1))
        with self.code.repeat() as again:
            total = self.histogram.load(digit.value)
            falls_short = total < missing.value
            missing.value -= falls_short.choose(total, 0)
            digit.value -= falls_short
            again.value = falls_short & (digit.value > -1)
        return digit.value

    def _drop_after(self, last: Value) -> None:
        least = self.keys.load(last)

        def drop(position: Value, lanes: int) -> None:
            key, is_later = self.keys.load(position, lanes), selection.indices(position, lanes) > last
            is_worse = (key < least) | (key.equals(least) & is_later)
            self.weights.store(position, self.weights.load(position, lanes) & (is_worse.resized(32) - 1))

        self.machine.sweep(self.size, drop)
