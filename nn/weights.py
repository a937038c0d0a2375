"""Reads weights as people save them, and puts every one in its place or says why not."""

import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

INDEX = "model.safetensors.index.json"
_WRAPPERS = ("module", "_orig_mod")  # prefixes that DataParallel and torch.compile add
_NESTS = ("state_dict", "model_state_dict", "model")  # keys under which trainers keep the weights


def _unloadable(path: Path) -> str:
    """Says why PyTorch's safe loader refuses a file. Its list of classes is read without running anything."""
    try:
        classes = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)))
    except Exception:  # it is no zip archive of a pickle
        classes = ""
    fault = f"holds {classes}, which" if classes else "is damaged, or holds objects that"
    return f"{path.name} {fault} could run code: save only its state_dict, with torch.save(model.state_dict(), path)"


def _read_file(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path.name} is a Git LFS pointer: fetch the file with `git lfs pull`")
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(_unloadable(path)) from None
    while isinstance(saved, Mapping) and (nest := next((x for x in _NESTS if isinstance(saved.get(x), Mapping)), None)):
        saved = saved[nest]
    if not isinstance(saved, Mapping) or not all(isinstance(x, Tensor) for x in saved.values()):
        raise ValueError(f"{path.name} holds no state_dict")
    return dict(saved)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Reads a weights file, or a folder's `model.safetensors` or indexed shards. Unindexed shards are ignored."""
    index = path / INDEX if path.is_dir() else path
    if not index.name.endswith(".index.json") or not index.exists():
        return _read_file(path / "model.safetensors" if path.is_dir() else path)
    homes: dict[str, str] = json.loads(index.read_bytes())["weight_map"]
    if (index.parent / "model.safetensors").exists() and path.is_dir():
        raise ValueError("it has both model.safetensors and an index of shards: name the one to use")
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(homes.values())):
        if Path(name).name != name or not (index.parent / name).is_file():
            raise ValueError(f"the shard {name} is missing from the folder")
        tensors |= {key: x for key, x in _read_file(index.parent / name).items() if homes.get(key) == name}
    return tensors


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def matched(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames `tensors` to the model's own keys, which must all be found. Tied weights need only one of their names."""
    own, given = model.state_dict(keep_vars=True), {_bare(key): x for key, x in tensors.items()}
    if len(given) < len(tensors):
        raise ValueError("two weights have the same name once `module.` and `_orig_mod.` are removed")
    wanted = {_bare(key) for key in own}
    if given and wanted.isdisjoint(given) and len({re.sub(r"\..*", "", key) for key in given}) == 1:
        given = {key.partition(".")[2]: x for key, x in given.items()}  # the attribute that a trainer kept it in
    names: dict[int, list[str]] = {}
    for key, x in own.items():
        names.setdefault(id(x), []).append(key)
    result: dict[str, Tensor] = {}
    for tied in names.values():
        found = [given[_bare(key)] for key in tied if _bare(key) in given]
        if not found:
            raise ValueError(f"the weights {tied[0]} are missing")
        if not all(torch.equal(x, found[0]) for x in found[1:]):
            raise ValueError(f"{' and '.join(tied)} are tied in the model, but differ in the file")
        result |= dict.fromkeys(tied, found[0])
    if extra := given.keys() - wanted:
        raise ValueError(f"the model has no place for the weights {min(extra)}")
    return result
