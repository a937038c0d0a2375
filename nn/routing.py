"""Turns a dense model into a lawful one that is ready for fine-tuning."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from icosa.geometry.icosian.icosians import left_matrix
from icosa.nn.containers import Sequential
from icosa.nn.layers import Gate, Head, ReLU, Resize
from icosa.nn.quaternion import QuaternionMap, RoutedLinear

FEW_INPUTS = 8  # a layer with no more than this is lawful as it is
_LAWFUL: dict[type[nn.Module], Callable[[], nn.Module]] = {
    nn.Sigmoid: Gate,
    nn.Tanh: nn.Softsign,
    nn.Softmax: Head,
    **dict.fromkeys((nn.GELU, nn.SiLU, nn.Mish, nn.Softplus), ReLU),
}


def _projected(weight: Tensor) -> Tensor:
    """The quaternion nearest each 4 x 4 block of a real matrix."""
    basis = torch.from_numpy(left_matrix(torch.eye(4).numpy())).to(weight)
    return torch.einsum("oaib,cab->oic", weight.reshape(len(weight) // 4, 4, -1, 4), basis) / 4


def _best_route(blocks: Tensor, groups: int) -> Tensor:
    """Gives each input block to the group that weights it most, while that group has room."""
    energy = blocks.square().reshape(groups, -1, blocks.shape[1], 4).sum((1, 3))
    routes: list[list[int]] = [[] for _ in range(groups)]
    free = set(range(blocks.shape[1]))
    for place in energy.flatten().argsort(descending=True, stable=True).tolist():
        group, block = divmod(place, blocks.shape[1])
        if block in free and len(routes[group]) < blocks.shape[1] // groups:
            routes[group].append(block)
            free.remove(block)
    return torch.tensor(list(map(sorted, routes)))


@torch.no_grad()
def _routed(layer: nn.Linear | QuaternionMap, keep: float) -> nn.Module:
    groups = round(1 / keep)
    inputs, outputs = (n + -n % (4 * groups) for n in (layer.in_features, layer.out_features))
    spare_in, spare_out = inputs - layer.in_features, outputs - layer.out_features
    if isinstance(layer, nn.Linear):
        blocks = _projected(functional.pad(layer.weight, (0, spare_in, 0, spare_out)))
        size = layer.weight.norm() / 2  # a quaternion's 4 x 4 matrix has twice its norm
    else:
        blocks = functional.pad(layer.quaternion, (0, 0, 0, spare_in // 4, 0, spare_out // 4))
        size = layer.quaternion.norm()
    routed = RoutedLinear(inputs, outputs, keep, layer.bias is not None).to(blocks)
    routed.route.copy_(_best_route(blocks, groups))
    routed.quaternion.copy_(blocks)
    kept = routed.routed_blocks()
    routed.set_routed_blocks(kept * size / kept.norm().clamp(min=1e-30))  # so that activations keep their size
    if routed.bias is not None and layer.bias is not None:
        routed.bias.copy_(functional.pad(layer.bias, (0, spare_out)))
    before = [Resize(layer.in_features, inputs)] if spare_in else []
    after = [Resize(outputs, layer.out_features)] if spare_out else []
    return Sequential(*before, routed, *after) if before or after else routed


def route(model: nn.Module, keep: float = 0.25, swap_activations: bool = False) -> nn.Module:
    """Copies the model, with each `torch.nn.Linear` and each denser quaternion map as a `RoutedLinear`.

    Each starts from the nearest routed quaternion map to its weights. With `swap_activations`, banned activation
    modules become their lawful counterparts, and a softmax becomes `Head`.
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep must be above 0 and at most 1, not {keep}")
    done: dict[nn.Module, nn.Module] = {}

    def converted(layer: nn.Module) -> nn.Module:
        dense = type(layer) is nn.Linear or (isinstance(layer, QuaternionMap) and layer.keep > keep)
        if dense and isinstance(layer, nn.Linear | QuaternionMap) and layer.in_features > FEW_INPUTS:
            return _routed(layer, keep).train(layer.training)
        if swap_activations and type(layer) in _LAWFUL:
            return _LAWFUL[type(layer)]()
        for name, child in layer._modules.items():
            if child is None:
                continue
            if child not in done:  # a shared module stays shared
                done[child] = converted(child)
            layer._modules[name] = done[child]
        return layer

    return converted(copy.deepcopy(model))
