"""A lawful byte-level language model, and the dense control that it is measured against."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from icosa import nn

VOCABULARY = 256
ORDERS, ROWS = 4, 8192  # of the hashed n-gram tables


def _stack(
    width: int,
    depth: int,
    linear: Callable[..., torch.nn.Module],
    recurrence: Callable[[int], torch.nn.Module],
    unit: Callable[[], torch.nn.Module],
    head: torch.nn.Module,
) -> nn.Sequential:
    layers: list[torch.nn.Module] = [nn.NgramEmbedding(VOCABULARY, width, ORDERS, ROWS)]
    for _ in range(depth):
        mix = [linear(width, 3 * width, bias=True), recurrence(width), linear(width, width)]
        feed = [linear(width, 4 * width), unit(), linear(2 * width, width)]
        layers += [nn.Residual(nn.RMSNorm(width, gain=False), *branch) for branch in (mix, feed)]
    return nn.Sequential(*layers, nn.RMSNorm(width), linear(width, VOCABULARY, bias=True), head)


def lawful(width: int = 256, depth: int = 3, keep: float = 0.5) -> nn.Sequential:
    """Quaternion maps that read a static share of their inputs, algebraic gates and an algebraic head."""
    return _stack(width, depth, partial(nn.RoutedLinear, keep=keep), nn.Recurrence, nn.GatedUnit, nn.Head())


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


def control(width: int = 80, depth: int = 3) -> nn.Sequential:
    """The same stack as people usually build it, outside the rules: dense maps, sigmoid, SiLU and softmax."""

    def linear(inputs: int, outputs: int, bias: bool = False) -> torch.nn.Module:
        return torch.nn.Linear(inputs, outputs, bias)

    return _stack(width, depth, linear, _SigmoidRecurrence, _SwiGLU, _Softmax())
