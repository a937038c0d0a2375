"""Stacks of layers, and the step function that serves one."""

import torch
from torch import Tensor, nn

from icosa.nn.base import Stateful


class Sequential(nn.Sequential):
    """Layers applied in order."""

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        """The container's output, given its input and the output of its last layer."""
        return y

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for layer in self:
            y = layer(y)
        return self.join(x, y)


class Residual(Sequential):
    """Layers applied in order, with the input added to the result."""

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class Step(nn.Module):
    """One position of a stack: `(x, *states) -> (y, *next_states)`, the form that icosa compiles."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def zero_states(self, batch: int) -> list[Tensor]:
        layers = (layer for layer in self.model.modules() if isinstance(layer, Stateful))
        return [torch.zeros(batch, layer.state_size, dtype=layer.state_dtype) for layer in layers]

    def forward(self, x: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        following: list[Tensor] = []

        def advance(layer: nn.Module, x: Tensor) -> Tensor:
            if isinstance(layer, Sequential):
                y = x
                for child in layer:
                    y = advance(child, y)
                return layer.join(x, y)
            if isinstance(layer, Stateful):
                stepped: tuple[Tensor, Tensor] = layer(x, states[len(following)])
                following.append(stepped[1])
                return stepped[0]
            if any(isinstance(child, Stateful) for child in layer.modules()):
                raise ValueError(
                    f"{type(layer).__name__} holds a stateful layer: put it in an icosa.nn.Sequential or Residual, "
                    "or write the step function yourself"
                )
            result: Tensor = layer(x)
            return result

        return (advance(self.model, x), *following)
