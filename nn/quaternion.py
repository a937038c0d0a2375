"""Routed quaternion maps. Neither pass, forward or backward, runs a product over all inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from icosa.nn.base import Layer


def hamilton(p: Tensor, q: Tensor) -> Tensor:
    """The Hamilton product of quaternions (w, x, y, z) on the last axis."""
    a, b, c, d = p.unbind(-1)
    w, x, y, z = q.unbind(-1)
    parts = (
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    )
    return torch.stack(parts, -1)


def _expand(blocks: Tensor) -> Tensor:
    """`[..., inputs, outputs, 4]` quaternions as the real matrix `[..., 4 inputs, 4 outputs]` of their left product."""
    w, x, y, z = blocks.unbind(-1)
    rows = ((w, x, y, z), (-x, w, z, -y), (-y, -z, w, x), (-z, y, -x, w))
    return torch.stack([torch.stack(row, -1).flatten(-2) for row in rows], -2).flatten(-3, -2)


class _Shuffle(torch.autograd.Function):
    """Permutes blocks. The backward pass is the inverse permutation, which is far faster than a scatter-add."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return _select_blocks(blocks, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _select_blocks(gradient, ctx.saved_tensors[0].argsort()), None


def _select_blocks(x: Tensor, order: Tensor) -> Tensor:
    channels = (4 * order[:, None] + torch.arange(4, device=order.device)).flatten()
    return x.index_select(-1, channels)


class QuaternionMap(Layer):
    """The base of the routed maps. During `snap_weights`, its forward pass blends its weights with their snap."""

    def __init__(self, in_features: int, out_features: int, keep: float, bias: bool) -> None:
        super().__init__()
        if min(in_features, out_features) < 4 or in_features % 4 or out_features % 4:
            raise ValueError(f"features must be positive multiples of 4, not {in_features} and {out_features}")
        if not 0 < keep <= 1:
            raise ValueError(f"keep is the share of inputs that an output reads, above 0 and at most 1, not {keep}")
        self.in_features, self.out_features, self.keep = in_features, out_features, keep
        self.fan_in = max(1, round(keep * in_features / 4))
        self.quaternion = nn.Parameter(torch.randn(out_features // 4, in_features // 4, 4) / (12 * self.fan_in) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None
        self.snapped: tuple[float, Tensor] | None = None
        self.snap_input: Callable[[Tensor], Tensor] | None = None  # snaps the rows that the product reads

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"bias": self.bias is not None}

    def routed_blocks(self) -> Tensor:
        """The blocks that can be read: `[out/4, fan_in, 4]` on a static route, and all of them on a dynamic one."""
        return self.quaternion

    def set_routed_blocks(self, blocks: Tensor) -> None:
        with torch.no_grad():
            self.quaternion.copy_(blocks)

    def _blocks(self) -> Tensor:
        blocks = self.routed_blocks()
        if self.snapped is None or torch.compiler.is_exporting():
            return blocks
        alpha, points = self.snapped
        return blocks + alpha * (points - blocks).detach()  # the gradient passes straight through

    def _input(self, rows: Tensor) -> Tensor:
        return self.snap_input(rows) if self.snap_input and not torch.compiler.is_exporting() else rows

    def _finish(self, y: Tensor, x: Tensor) -> Tensor:
        y = y.reshape(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


class RoutedLinear(QuaternionMap):
    """A quaternion map with a static route: each of `1 / keep` groups of outputs reads its own random inputs.

    `quaternion` is `[out/4, in/4, 4]`. Blocks off the route are zero and are never read. `route[g]` lists the input
    blocks of group `g`.
    """

    route: Tensor

    def __init__(self, in_features: int, out_features: int, keep: float = 0.25, bias: bool = False) -> None:
        super().__init__(in_features, out_features, keep, bias)
        groups = round(1 / keep)
        if abs(groups * keep - 1) > 1e-6 or in_features % (4 * groups) or out_features % (4 * groups):
            raise ValueError(
                f"keep={keep} must be 1/n, where 4n divides both {in_features} and {out_features} features"
            )
        self.register_buffer("route", torch.randperm(in_features // 4).view(groups, -1).sort().values)
        self.set_routed_blocks(self.routed_blocks().detach())

    def _positions(self) -> Tensor:
        columns = self.route.repeat_interleave(self.out_features // 4 // len(self.route), dim=0)
        return columns[..., None].expand(-1, -1, 4)

    def routed_blocks(self) -> Tensor:
        return self.quaternion.gather(1, self._positions())

    def set_routed_blocks(self, blocks: Tensor) -> None:
        with torch.no_grad():
            self.quaternion.zero_().scatter_(1, self._positions(), blocks.to(self.quaternion))

    def forward(self, x: Tensor) -> Tensor:
        groups = len(self.route)
        matrices = _expand(self._blocks().reshape(groups, -1, self.fan_in, 4).transpose(1, 2))
        shuffle = _select_blocks if torch.compiler.is_exporting() else _Shuffle.apply
        rows = shuffle(self._input(x.reshape(-1, self.in_features)), self.route.flatten())
        y = torch.bmm(rows.unflatten(1, (groups, -1)).transpose(0, 1), matrices)
        return self._finish(y.transpose(0, 1), x)


class TopKLinear(QuaternionMap):
    """A quaternion map with a dynamic route: every output reads the `keep` share of blocks that are largest in L1.

    `quaternion` is `[out/4, in/4, 4]`. Ties go to the lowest index, as they do when served.
    """

    def __init__(self, in_features: int, out_features: int, keep: float = 0.25, bias: bool = False) -> None:
        super().__init__(in_features, out_features, keep, bias)

    def forward(self, x: Tensor) -> Tensor:
        blocks = x.reshape(-1, self.in_features // 4, 4)
        sizes = blocks.detach().abs().sum(-1)
        matrix = _expand(self._blocks().transpose(0, 1))
        exporting = torch.compiler.is_exporting()
        if exporting:
            route = sizes.topk(self.fan_in).indices
        else:
            route = sizes.argsort(dim=-1, descending=True, stable=True)[:, : self.fan_in]
        chosen = self._input(blocks.gather(1, route[..., None].expand(-1, -1, 4)).flatten(1))
        if exporting:  # embedding_bag would export as a Loop
            y = chosen[:, None] @ matrix.view(-1, 4, self.out_features)[route].flatten(1, 2)
        else:
            channels = (4 * route[..., None] + torch.arange(4, device=x.device)).flatten(1)
            y = functional.embedding_bag(channels, matrix, per_sample_weights=chosen.to(matrix.dtype), mode="sum")
        return self._finish(y, x)
