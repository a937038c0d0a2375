"""Training with the compiler's own snap, so that compiling changes no weight."""

from functools import partial

import torch
from torch import Tensor, nn

from icosa.geometry.icosian.snap import Snap, snap_map
from icosa.nn.quaternion import QuaternionMap


def _maps(model: nn.Module, alpha: float = 1) -> list[QuaternionMap]:
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha}")
    return [layer for layer in model.modules() if isinstance(layer, QuaternionMap)]


def _snapped(blocks: Tensor, snap: Snap) -> Tensor:
    return torch.from_numpy(snap_map(blocks.detach().cpu().float().numpy(), snap).values()).to(blocks)


def snap_weights(model: nn.Module, alpha: float, snap: str = "nearest", mantissa_bits: int = 2) -> None:
    """Makes each map compute with `alpha * snap(w) + (1 - alpha) * w`, with a straight-through gradient.

    The snap is taken now and kept, so call this every few steps, with `alpha` rising from 0 to 1.
    """
    for layer in _maps(model, alpha):
        layer.snapped = alpha, _snapped(layer.routed_blocks(), Snap(snap, mantissa_bits))


def _blended(rows: Tensor, alpha: float) -> Tensor:
    points = _snapped(rows.reshape(len(rows), -1, 4), Snap("direction")).view_as(rows)
    return rows + alpha * (points - rows).detach()


def snap_activations(model: nn.Module, alpha: float) -> None:
    """Blends each map's inputs with their snap, as `--activations icosian` serves them. `alpha=0` turns it off."""
    for layer in _maps(model, alpha):
        layer.snap_input = partial(_blended, alpha=alpha) if alpha else None


def harden(model: nn.Module, snap: str = "nearest", mantissa_bits: int = 2) -> None:
    """Replaces each map's weights with their snap. Call it when training ends."""
    for layer in _maps(model):
        layer.set_routed_blocks(_snapped(layer.routed_blocks(), Snap(snap, mantissa_bits)))
        layer.snapped = None
