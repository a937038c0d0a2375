"""The models that the fair test trains. Each is kept once it is done, so a run resumes where it stopped."""

import io
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from icosa import nn
from icosa.ir.artifact import files

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "examples" / "bytelm"))
import corpus  # noqa: E402
import model as models  # noqa: E402
import train as training  # noqa: E402

DENSE_WIDTHS = (32, 44, 48, 64, 80, 96, 128)
SNAPPED = "static-snapped"
MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    SNAPPED: models.lawful,
    **{f"dense-{width}": partial(models.control, width) for width in DENSE_WIDTHS},
    "static": models.lawful,
    "all-inputs": partial(models.lawful, keep=1),
    "top-k": partial(models.lawful, kind=nn.TopKLinear),
}


def trained(folder: Path, name: str, seed: int, steps: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    model, path = MODELS[name](), folder / f"{name}-{seed}-{steps}.pt"
    if not path.exists():
        print(f"training {name}, seed {seed}", file=sys.stderr)
        snap = training.soft_to_hard if name == SNAPPED else None
        rate = training.CONTROL_RATE if name.startswith("dense") else training.PEAK_RATE
        training.train(model, corpus.load(None)[0], steps, seed, True, snap, rate)
        torch.save(model.state_dict(), content := io.BytesIO())
        folder.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, content.getvalue())
    model.load_state_dict(torch.load(path))
    return model.eval()
