"""Checkpoint folders: `config.json` lists the layers and `model.safetensors` holds their weights."""

import json
import os
import shutil
from contextlib import suppress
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


def _is_ours(config: Path) -> bool:
    try:
        return "icosa" in json.loads(config.read_bytes()).keys()  # noqa: SIM118 (only a JSON object has keys)
    except OSError, ValueError, AttributeError:
        return False


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    """Replaces no file until all are written, and keeps each one's mode.

    The temporary files have fixed names, so those that a killed save left behind are cleared by the next.
    """
    temporaries = {name: folder / f".{name}.new" for name in contents}
    try:
        for name, temporary in temporaries.items():
            temporary.unlink(missing_ok=True)
            with temporary.open("xb") as file:
                with suppress(OSError):  # there is no such file yet, or the file system has no modes
                    shutil.copymode(folder / name, temporary)
                file.write(contents[name])
                file.flush()
                os.fsync(file.fileno())
        for name, temporary in temporaries.items():
            temporary.replace(folder / name)
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                temporary.unlink()


def save(model: nn.Module, folder: str | os.PathLike[str], *, force: bool = False) -> None:
    """Writes a model made of icosa.nn layers. A static map stores only the blocks on its route.

    It raises `FileExistsError` if the folder holds a checkpoint of another kind, unless `force` is given.
    """
    config = json.dumps({"icosa": FORMAT, "model": _describe(model)}, indent=1) + "\n"
    tensors = model.state_dict() | {name: layer.routed_blocks() for name, layer in _static_maps(model).items()}
    weights = safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
    path = Path(folder)
    contents = {"config.json": config.encode(), "model.safetensors": weights}
    existing = [path / name for name in contents if (path / name).exists()]
    if existing and not force and not _is_ours(path / "config.json"):
        raise FileExistsError(
            f"{existing[0]} was not written by icosa.nn: it will not be overwritten without force=True"
        )
    path.mkdir(parents=True, exist_ok=True)
    _write(path, contents)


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
