"""Layers that remember: the depthwise causal convolution and the gated linear recurrence."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from icosa.nn.base import Stateful
from icosa.nn.layers import gate


class CausalConv(Stateful):
    """A depthwise convolution over the current position and the `taps - 1` before it."""

    def __init__(self, features: int, taps: int = 2) -> None:
        super().__init__()
        if taps < 2:
            raise ValueError(f"a causal convolution needs at least 2 taps, not {taps}")
        self.features, self.taps, self.state_size = features, taps, (taps - 1) * features
        self.weight = nn.Parameter(torch.randn(taps, features) / taps**0.5)

    def _mix(self, delayed: list[Tensor]) -> Tensor:
        y = delayed[0] * self.weight[0]
        for lag in range(1, self.taps):
            y = y + delayed[lag] * self.weight[lag]
        return y

    def sequence(self, x: Tensor) -> Tensor:
        return self._mix([x] + [functional.pad(x, (0, 0, lag, 0))[..., :-lag, :] for lag in range(1, self.taps)])

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        delayed = [x, *state.chunk(self.taps - 1, -1)]
        return self._mix(delayed), torch.cat(delayed[:-1], -1)


class _Scan(torch.autograd.Function):
    """`h[t] = h[t-1] + rate[t] * (value[t] - h[t-1])` along axis 1, with one buffer for each pass."""

    @staticmethod
    def forward(ctx: Any, rate: Tensor, value: Tensor) -> Tensor:
        states = value.new_zeros(value.shape[0], value.shape[1] + 1, value.shape[2])
        h = states.unbind(1)
        for t, (r, v) in enumerate(zip(rate.unbind(1), value.unbind(1), strict=True)):
            torch.lerp(h[t], v, r, out=h[t + 1])
        ctx.save_for_backward(rate, value, states)
        return states[:, 1:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rate, value, states = ctx.saved_tensors
        total = gradient.clone()
        g, kept = total.unbind(1), (1 - rate).unbind(1)
        for t in range(len(g) - 1, 0, -1):
            g[t - 1].addcmul_(kept[t], g[t])
        return total * (value - states[:, :-1]), total * rate


class Recurrence(Stateful):
    """A gated linear recurrence. Its input has `3 * features` channels `r, v, o`, and its output `features`:

    `h = h + gate(r) * (v - h)`, `y = gate(o) * h`.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = self.state_size = features

    def gate(self, z: Tensor) -> Tensor:
        return gate(z)

    def sequence(self, x: Tensor) -> Tensor:
        rate, value, out = x.to(torch.promote_types(x.dtype, torch.float32)).chunk(3, -1)
        states: Tensor = _Scan.apply(self.gate(rate), value)
        return self.gate(out) * states

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        rate, value, out = x.chunk(3, -1)
        state = state + self.gate(rate) * (value - state)
        return self.gate(out) * state, state
