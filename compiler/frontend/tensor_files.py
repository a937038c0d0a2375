"""Reads one tensor from an array file or a checkpoint. It runs no code from the file."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from icosa.ir.errors import IcosaError, first_line
from icosa.serving import arrays

_CHECKPOINTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")
_LISTED = 8


def _chosen(path: Path, shapes: Mapping[str, Any], name: str | None) -> str:
    if name is None and len(shapes) == 1:
        return next(iter(shapes))
    if name is not None and name in shapes:
        return name
    likely = sorted(
        shapes, key=lambda key: (not name or name not in key, len(shapes[key]) < 2, shapes[key][-1:] != [4])
    )
    listed = ", ".join(f"{key} {shapes[key]}" for key in likely[:_LISTED]) or "none"
    fault = f"{path} needs --tensor NAME" if name is None else f"{path} has no tensor {name}"
    raise IcosaError(f"{fault}. It has {listed}" + f", and {len(likely) - _LISTED} more" * (len(likely) > _LISTED))


def _picked(path: Path, tensors: Mapping[str, Any], name: str | None) -> Any:
    return tensors[_chosen(path, {key: list(x.shape) for key, x in tensors.items()}, name)]


def _from_npy(path: Path, name: str | None) -> Any:
    if name is not None:
        raise IcosaError(f"{path} is one array, so it has no tensor {name}")
    return arrays.read_npy(path)


def _from_onnx(path: Path, name: str | None) -> Any:
    from icosa.frontend.source import open_source
    from icosa.frontend.tensors import read_array

    model: Any = open_source(path).model
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    return read_array(tensors[_chosen(path, {key: list(x.dims) for key, x in tensors.items()}, name)], path.parent)


def _from_checkpoint(path: Path, name: str | None) -> Any:
    """Reads one tensor. A single safetensors file needs no torch, unless NumPy lacks the tensor's type."""
    file = path / "model.safetensors" if path.is_dir() else path
    with suppress(SafetensorError, OSError, TypeError, AttributeError), safe_open(file, "numpy") as stored:
        shapes = {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118
        if (tensor := stored.get_tensor(_chosen(path, shapes, name))).dtype.kind in "biuf":
            return tensor
    try:
        from icosa.nn.weights import read_weights
    except ImportError:
        raise IcosaError(f"reading {path} needs torch: install icosa with its torch extra") from None
    try:
        tensors = read_weights(path)
    except Exception as error:  # the loaders' errors share no base class
        raise IcosaError(f"cannot load the checkpoint {path}: {first_line(error)}") from None
    return _picked(path, tensors, name)


def read_tensor(path: Path, name: str | None) -> Any:
    """Reads a tensor, as an array or a torch tensor. A file with one tensor needs no name."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise IcosaError(f"cannot read {path}: no such file or folder")
    if path.is_dir() or suffix in _CHECKPOINTS:
        return _from_checkpoint(path, name)
    if suffix == ".npz":
        return _picked(path, arrays.read_npz(path), name)
    if suffix not in (".npy", ".onnx"):
        raise IcosaError(f"{path} holds no rows: give an .npy, .npz, .safetensors, .pt or .onnx file, or a checkpoint")
    return (_from_npy if suffix == ".npy" else _from_onnx)(path, name)
