"""The modules that a sentence-transformers folder puts after its transformer: pooling, dense layers and a norm."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from icosa.frontend.text_models import read_settings
from icosa.ir.errors import IcosaError
from icosa.nn.weights import read_weights

MODULES = "modules.json"
_LOWEST = -1e9  # stands for the padding in a maximum
type Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of `[1, n, width]`, and a mask `[1, n, 1]`


def _numbers(mask: torch.Tensor) -> torch.Tensor:
    """Each token's number, counted from 1, and 0 for the padding."""
    return mask * torch.arange(1, mask.shape[1] + 1)[:, None]


def _weighted(tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)


def _last(tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return tokens[0].index_select(0, _numbers(mask).argmax(1)[0])


# Each has its name, and its flag in older folders. Several are joined in this order.
_POOLS: dict[tuple[str, str], Pool] = {
    ("cls", "cls_token"): lambda tokens, _: tokens[:, 0],
    ("max", "max_tokens"): lambda tokens, mask: tokens.masked_fill(mask == 0, _LOWEST).amax(1),
    ("mean", "mean_tokens"): _weighted,
    ("mean_sqrt_len_tokens",) * 2: lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).clamp(min=1).sqrt(),
    ("weightedmean", "weightedmean_tokens"): lambda tokens, mask: _weighted(tokens, _numbers(mask)),
    ("lasttoken",) * 2: _last,
}


def _pools(settings: Mapping[str, Any]) -> list[Pool]:
    if not (modes := settings.get("pooling_mode")):
        return [pool for (_, flag), pool in _POOLS.items() if settings.get(f"pooling_mode_{flag}")]
    named = {name: pool for (name, _), pool in _POOLS.items()}
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := set(modes) - named.keys():
        raise IcosaError(f"there is no pooling mode {min(unknown)!r}: icosa has {', '.join(named)}")
    return [named[mode] for mode in modes]


def _dense(folder: Path, settings: Mapping[str, Any]) -> torch.nn.Module:
    linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    weights = read_weights(folder / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): x for name, x in weights.items()})
    name = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if name != "Identity" and name not in torch.nn.modules.activation.__all__:
        raise IcosaError(f"the dense module {folder.name} has the activation {name}, which PyTorch lacks")
    return torch.nn.Sequential(linear, getattr(torch.nn, name)())


class _Normalise(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(x)


class SentenceModules(torch.nn.Module):
    """Makes one row of a text's tokens."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.pools: list[Pool] = []
        self.layers = torch.nn.Sequential()
        for module in read_settings(folder / MODULES):
            kind, own = module["type"].rpartition(".")[2], folder / Path(module["path"]).name
            if kind == "Pooling":
                self.pools = _pools(read_settings(own / "config.json", {}))
            elif kind == "Dense":
                self.layers.append(_dense(own, read_settings(own / "config.json", {})))
            elif kind == "Normalize":
                self.layers.append(_Normalise())
            elif kind != "Transformer":
                raise IcosaError(f"{MODULES} lists a {kind} module: icosa has Pooling, Dense and Normalize")
        if not self.pools:
            raise IcosaError(f"{folder} names no way to pool its tokens: its pooling module needs a config.json")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.layers(torch.cat([pool(tokens, mask) for pool in self.pools], 1))
