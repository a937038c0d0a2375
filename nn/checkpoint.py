"""Checkpoint folders: `config.json` lists the layers and `model.safetensors` holds their weights."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from icosa.nn import containers, layers, ngrams, quaternion, recurrent
from icosa.nn.base import Layer
from icosa.nn.weights import matched, read_weights

FORMAT = 1
_TYPES: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (
        containers.Residual,
        containers.Sequential,
        layers.Embedding,
        layers.Gate,
        layers.GatedUnit,
        layers.Head,
        layers.ReLU,
        layers.Resize,
        layers.RMSNorm,
        ngrams.NgramEmbedding,
        quaternion.RoutedLinear,
        quaternion.TopKLinear,
        recurrent.CausalConv,
        recurrent.Recurrence,
    )
}


def _describe(layer: nn.Module) -> dict[str, Any]:
    name = type(layer).__name__
    if _TYPES.get(name) is not type(layer):
        raise ValueError(f"{name} is not an icosa.nn layer, so config.json cannot list it")
    if isinstance(layer, Layer):
        return {"type": name, **layer.arguments()}
    return {"type": name, "layers": [_describe(child) for child in layer.children()]}


def _build(description: dict[str, Any]) -> nn.Module:
    arguments = dict(description)
    name = arguments.pop("type", None)
    if name not in _TYPES:
        raise ValueError(f"config.json has a layer of type {name!r}, which is not an icosa.nn layer")
    children = [_build(child) for child in arguments.pop("layers", [])]
    try:
        return _TYPES[name](*children, **arguments)
    except TypeError:
        raise ValueError(f"config.json gives {name} the arguments {arguments}, which it does not take") from None


def _static_maps(model: nn.Module) -> dict[str, quaternion.RoutedLinear]:
    return {
        f"{path}.quaternion".lstrip("."): layer
        for path, layer in model.named_modules()
        if isinstance(layer, quaternion.RoutedLinear)
    }


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model made of icosa.nn layers. A static map stores only the blocks on its route."""
    config = json.dumps({"icosa": FORMAT, "model": _describe(model)}, indent=1) + "\n"
    tensors = model.state_dict() | {name: layer.routed_blocks() for name, layer in _static_maps(model).items()}
    weights = safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    files = {"model.safetensors": weights, "config.json": config.encode()}
    for name, content in files.items():
        (path / f".{name}.new").write_bytes(content)
    for name in files:
        (path / f".{name}.new").replace(path / name)


def load(folder: str | os.PathLike[str]) -> nn.Module:
    """Reads a folder written by `save`, as a float32 model in evaluation mode. It runs no code from the folder."""
    path = Path(folder)
    config = json.loads((path / "config.json").read_bytes())
    if not isinstance(config, dict) or config.get("icosa") != FORMAT:
        raise ValueError(f"config.json is not in icosa.nn's format {FORMAT}")
    with torch.random.fork_rng(devices=[]):
        model = _build(config["model"])
    tensors = matched(model, read_weights(path))
    routed = {name: (layer, tensors[name]) for name, layer in _static_maps(model).items()}
    model.load_state_dict(tensors | {name: layer.quaternion for name, (layer, _) in routed.items()})
    for name, (layer, blocks) in routed.items():
        if blocks.shape != layer.routed_blocks().shape:
            raise ValueError(f"{name} has shape {list(blocks.shape)}, which does not fit its layer")
        if not torch.equal(layer.route.flatten().sort().values, torch.arange(layer.route.numel())):
            raise ValueError(f"the route of {name} does not list each input block once")
        layer.set_routed_blocks(blocks)
    return model.eval()
