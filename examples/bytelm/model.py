"""A lawful byte-level language model, and the dense control that it is measured against."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from icosa import nn

VOCABULARY = 256
ORDERS, NGRAM_WEIGHTS = 4, 1 << 20  # every model has n-gram tables of this size: a narrower one has more rows
WIDTH, CONTROL_WIDTH = 128, 40  # the smallest control that matches the example
Module = torch.nn.Module


def _stack(
    width: int,
    depth: int,
    linear: Callable[..., Module],
    recurrence: Callable[[int], Module],
    feed: Callable[[], list[Module]],
    head: Module,
) -> nn.Sequential:
    layers: list[Module] = [nn.NgramEmbedding(VOCABULARY, width, ORDERS, NGRAM_WEIGHTS // width)]
    for _ in range(depth):
        mix = [linear(width, 3 * width, bias=True), recurrence(width), linear(width, width)]
        layers += [nn.Residual(nn.RMSNorm(width, gain=False), *branch) for branch in (mix, feed())]
    return nn.Sequential(*layers, nn.RMSNorm(width), linear(width, VOCABULARY, bias=True), head)


def lawful(width: int = WIDTH, depth: int = 1, keep: float = 0.5, kind: type = nn.RoutedLinear) -> nn.Sequential:
    """Quaternion maps that read a share of their inputs, ReLU, algebraic gates and an algebraic head."""
    linear = partial(kind, keep=keep)

    def feed() -> list[Module]:
        return [linear(width, 4 * width), nn.ReLU(), linear(4 * width, width)]

    return _stack(width, depth, linear, nn.Recurrence, feed, nn.Head())


class _SigmoidRecurrence(nn.Recurrence):
    def gate(self, z: Tensor) -> Tensor:
        return z.sigmoid()


class _SwiGLU(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.nn.functional.silu(a) * b


class _Softmax(torch.nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return z.float().softmax(-1)


def control(width: int = CONTROL_WIDTH, depth: int = 1) -> nn.Sequential:
    """The same stack as people usually build it, outside the rules: dense maps, sigmoid, SwiGLU and softmax."""

    def linear(inputs: int, outputs: int, bias: bool = False) -> Module:
        return torch.nn.Linear(inputs, outputs, bias)

    def feed() -> list[Module]:
        return [linear(width, 4 * width), _SwiGLU(), linear(2 * width, width)]

    return _stack(width, depth, linear, _SigmoidRecurrence, feed, _Softmax())
