"""Stateless layers: the embedding, the norm, algebraic gates, and a head that is no softmax."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from icosa.nn.base import Layer


def gate(z: Tensor) -> Tensor:
    """`(1 + z / (1 + |z|)) / 2`: the algebraic gate, from 0 to 1."""
    return 0.5 + 0.5 * functional.softsign(z)


def log_score(weights: Tensor, targets: Tensor) -> Tensor:
    """The mean negative log probability, in nats, of `targets` under non-negative `weights` on the last axis."""
    return (weights.sum(-1) / weights.gather(-1, targets[..., None]).squeeze(-1)).log().mean()


class Embedding(Layer):
    """One row of `features` values for each of `vocabulary` tokens."""

    def __init__(self, vocabulary: int, features: int) -> None:
        super().__init__()
        self.vocabulary, self.features = vocabulary, features
        self.weight = nn.Parameter(torch.randn(vocabulary, features))

    def forward(self, token: Tensor) -> Tensor:
        return functional.embedding(token, self.weight)


class RMSNorm(Layer):
    """Divides by the root mean square of the last axis, then applies a learned gain unless `gain` is false."""

    def __init__(self, features: int, gain: bool = True, eps: float = 1e-5) -> None:
        super().__init__()
        self.features, self.gain, self.eps = features, gain, eps
        self.weight = nn.Parameter(torch.ones(features)) if gain else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, (self.features,), self.weight, self.eps)


class ReLU(Layer):
    """`max(x, 0)`."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return x.relu()


class Resize(Layer):
    """Pads the last axis with zeros, or crops it, so that a map can have whole blocks and groups."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        spare = self.out_features - self.in_features
        return functional.pad(x, (0, spare)) if spare > 0 else x[..., : self.out_features]


class Gate(Layer):
    """The function `gate` as a layer."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, z: Tensor) -> Tensor:
        return gate(z)


class GatedUnit(Layer):
    """Splits the channels into halves `a, b` and gives `relu(a) * b`."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return a.relu() * b


class Head(Layer):
    """Scores to positive weights, `(z/4 + sqrt(1 + z^2/16))^4`, with polynomial tails. Train it with `log_score`."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, z: Tensor) -> Tensor:
        quarter = z.to(torch.promote_types(z.dtype, torch.float32)) / 4
        return (quarter + (1 + quarter * quarter).sqrt()) ** 4
