"""Training with the compiler's own snap, so that compiling changes no weight."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from icosa.geometry.snap import snap_map
from icosa.nn.quaternion import QuaternionMap


def _snapped(model: nn.Module) -> Iterator[tuple[QuaternionMap, Tensor]]:
    for layer in model.modules():
        if isinstance(layer, QuaternionMap):
            blocks = layer.routed_blocks().detach()
            yield layer, torch.from_numpy(snap_map(blocks.cpu().double().numpy()).values()).to(blocks)


def snap_weights(model: nn.Module, alpha: float) -> None:
    """Makes each map compute with `alpha * snap(w) + (1 - alpha) * w`, with a straight-through gradient.

    The snap is taken now and kept, so call this every few steps, with `alpha` rising from 0 to 1.
    """
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
    for layer, points in _snapped(model):
        layer.snapped = alpha, points


def harden(model: nn.Module) -> None:
    """Replaces each map's weights with their snap. Call it when training ends."""
    for layer, points in _snapped(model):
        layer.set_routed_blocks(points)
        layer.snapped = None
