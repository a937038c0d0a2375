"""What every layer shares: arguments that a checkpoint can record, and state that a step function can carry."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn


class Layer(nn.Module):
    """A module that keeps each constructor argument in the attribute of the same name."""

    def arguments(self) -> dict[str, Any]:
        parameters = inspect.signature(type(self)).parameters.values()
        return {p.name: getattr(self, p.name) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.arguments().items())


class Stateful(Layer, ABC):
    """A causal layer. Called with a state it takes one step; without, it runs whole sequences."""

    state_size: int
    state_dtype = torch.float32

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        return self.sequence(x) if state is None else self.step(x, state)

    @abstractmethod
    def sequence(self, x: Tensor) -> Tensor:
        """The outputs for `x [batch, time, channels]`."""

    @abstractmethod
    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The output for `x [batch, channels]` and the next state `[batch, state_size]`. State starts at zero."""
