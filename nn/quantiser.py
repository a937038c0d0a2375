"""A quantiser that compiles to axis indices and signs."""

from typing import Any

import torch
from torch import Tensor, nn

from icosa.geometry.codebooks.projective import unit_axes


class AxisQuantiser(nn.Module):
    """Gives each block of D adjacent channels its nearest axis of `codebook [axes, D]`, and its sign, -1 or +1.

    It is `icosa.geometry.quantize_axes` as a layer: `[..., blocks * D]` becomes two integer tensors `[..., blocks]`.
    """

    codebook: Tensor

    def __init__(self, codebook: Any) -> None:
        super().__init__()
        self.register_buffer("codebook", torch.from_numpy(unit_axes(codebook)).float())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if x.shape[-1] % self.codebook.shape[1]:
            raise ValueError(f"{x.shape[-1]} channels are not whole blocks of {self.codebook.shape[1]}")
        scores = torch.unflatten(x, -1, (-1, self.codebook.shape[1])) @ self.codebook.T
        index = scores.abs().argmax(-1, keepdim=True)
        return {"index": index[..., 0], "sign": torch.where(scores.gather(-1, index)[..., 0] < 0, -1, 1)}
