"""Embeddings of the last few tokens. They are table reads, so they cost almost nothing to serve."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from icosa.nn.base import Stateful


class NgramEmbedding(Stateful):
    """A row for the token, plus a narrower row for each of the `orders` runs of 2, 3, ... tokens that end in it.

    Each length has `rows` rows, and its own share of the channels. A run's row is found by Pearson hashing: adding a
    token to the hash of the run before it, and reading a fixed permutation.
    """

    scramble: Tensor
    state_dtype = torch.int64

    def __init__(self, vocabulary: int, features: int, orders: int = 4, rows: int = 8192) -> None:
        super().__init__()
        if orders < 1 or rows < 1 or features % orders:
            raise ValueError(f"orders and rows must be positive, and {orders} orders must divide {features} features")
        self.vocabulary, self.features, self.orders, self.rows = vocabulary, features, orders, rows
        self.state_size = orders
        self.weight = nn.Parameter(torch.randn(vocabulary, features))
        self.ngrams = nn.Parameter(torch.zeros(orders * rows, features // orders))
        self.register_buffer("scramble", torch.randperm(rows))

    def _extended(self, hashes: Tensor, token: Tensor) -> Tensor:
        return self.scramble[(hashes + token) % self.rows]

    def _embedded(self, token: Tensor, hashes: Tensor) -> Tensor:
        starts = torch.arange(self.orders, device=token.device) * self.rows
        return functional.embedding(token, self.weight) + functional.embedding(hashes + starts, self.ngrams).flatten(-2)

    def sequence(self, x: Tensor) -> Tensor:
        hashes = [self._extended(torch.zeros_like(x), x)]
        for _ in range(self.orders):
            hashes.append(self._extended(functional.pad(hashes[-1], (1, 0))[..., :-1], x))
        return self._embedded(x, torch.stack(hashes[1:], -1))

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hashes = self._extended(functional.pad(state, (1, 0)), x[:, None])
        return self._embedded(x, hashes[:, 1:]), hashes[:, :-1]
