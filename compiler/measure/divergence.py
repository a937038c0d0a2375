"""The Kullback-Leibler divergence of one model's distribution from another's, row by row, in nats."""

import math

import numpy as np

from icosa.ir.types import Array

SMALLEST_PROBABILITY = 2.0**-32
_LEAST_LOGIT = -80  # relative to the row's best; below this, float32's exponential is subnormal, and slow


class Distributions:
    """The distribution in each row of `[rows, classes]`. Logits meet a softmax, and weights only their sum."""

    def __init__(self, scores: Array, are_logits: bool) -> None:
        best = scores.max(1, keepdims=True)
        if are_logits:
            with np.errstate(over="ignore"):
                self._logs = np.maximum(scores - best, _LEAST_LOGIT)
            self._weights = np.exp(self._logs)
        else:
            self._weights = np.maximum(scores / np.where(best > 0, best, 1), SMALLEST_PROBABILITY)
            self._logs = np.log(self._weights)
        self._totals = self._weights.sum(1).astype(np.float64)

    def bits(self, labels: Array) -> Array:
        """The information in each row's label."""
        nats = np.log(self._totals) - self._logs[np.arange(len(labels)), labels]
        return np.asarray(np.minimum(nats / math.log(2), -math.log2(SMALLEST_PROBABILITY)))

    def divergence(self, other: Distributions) -> Array:
        """KL(self || other) for each row."""
        weighted = (self._weights * (self._logs - other._logs)).sum(1)
        return np.asarray(np.maximum(weighted / self._totals + np.log(other._totals / self._totals), 0))
