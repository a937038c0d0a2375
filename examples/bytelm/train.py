"""Trains the lawful model, or its dense control, and prints the held-out bits per byte.

python train.py -o my-checkpoint [--text my.txt] [--steps 2000]
python train.py -o control --control
"""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import corpus
import model as models
import safetensors.torch
import torch
from rich.console import Console
from rich.progress import Progress, TextColumn

from icosa import nn

BATCH, LENGTH = 8, 128
PEAK_RATE, CONTROL_RATE, TABLE_RATE, WARM_UP = 2e-2, 1.2e-2, 4e-2, 100
STEPS = 12_000
SNAP_FROM, SNAP_HARD, SNAP_EVERY = 0.7, 0.85, 4  # shares of the run, and steps
HELD_OUT_LENGTH, HELD_OUT_WINDOWS = 512, 512


def as_tokens(text: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).long()


def bits_per_byte(model: torch.nn.Module, text: bytes) -> float:
    """The float32 loss on evenly spaced windows, each started from zero state."""
    tokens = as_tokens(text)
    length = min(HELD_OUT_LENGTH, len(tokens) - 1)
    windows = tokens.unfold(0, length + 1, length)
    windows = windows[torch.linspace(0, len(windows) - 1, min(len(windows), HELD_OUT_WINDOWS)).long()]
    with torch.no_grad():
        nats = sum(float(nn.log_score(model(part[:, :-1]), part[:, 1:])) * len(part) for part in windows.split(4))
    return nats / len(windows) / math.log(2)


def soft_to_hard(model: torch.nn.Module, progress: float) -> None:
    if progress > SNAP_FROM:
        nn.snap_weights(model, min(1, (progress - SNAP_FROM) / (SNAP_HARD - SNAP_FROM)))


def train(
    model: torch.nn.Module,
    text: bytes,
    steps: int,
    seed: int,
    bfloat16: bool,
    snap: Callable[[torch.nn.Module, float], None] | None = soft_to_hard,
    rate: float = PEAK_RATE,
    table_rate: float = TABLE_RATE,
) -> None:
    tokens = as_tokens(text)
    windows = tokens.unfold(0, min(LENGTH + 1, len(tokens)), 1)
    order = torch.Generator().manual_seed(seed)
    tables, *layers = model.children()
    groups = [{"params": tables.parameters(), "lr": table_rate}, {"params": torch.nn.ModuleList(layers).parameters()}]
    optimiser = torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda n: min(1, (n + 1) / WARM_UP) * (1 - n / steps))
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[loss]:.3f} bits per byte"))
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("training", total=steps, loss=8.0)
        smoothed = 8.0
        for step in range(steps):
            if snap and step % SNAP_EVERY == 0:
                snap(model, step / steps)
            batch = windows[torch.randint(len(windows), (BATCH,), generator=order)]
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                loss = nn.log_score(model(batch[:, :-1]), batch[:, 1:])
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            smoothed += 0.05 * (loss.item() / math.log(2) - smoothed)
            progress.update(task, advance=1, loss=smoothed)
    if snap:
        nn.harden(model)


def save(model: torch.nn.Module, folder: Path) -> None:
    """The n-gram tables are nearly all of the weights, and lose nothing that matters as float16."""
    ngrams = model[0].ngrams
    ngrams.data = ngrams.data.half()
    nn.save(model, folder)
    ngrams.data = ngrams.data.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the checkpoint folder to write")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the source of Python's standard library)")
    parser.add_argument("--control", action="store_true", help="train the dense control, which breaks the rules")
    parser.add_argument(
        "--width", type=int, help=f"channels (default: {models.WIDTH}, or {models.CONTROL_WIDTH} for the control)"
    )
    parser.add_argument("--depth", type=int, default=1)
    parser.add_argument("--keep", type=float, default=0.5, help="the share of its inputs that a map's output reads")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-snap", action="store_true", help="leave the weights off the alphabet")
    parser.add_argument("--bfloat16", action="store_true", help="products in bfloat16: faster where the CPU has it")
    arguments = parser.parse_args()
    try:
        training, held_out = corpus.load(arguments.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the text: {error}")
    if len(held_out) < 2:
        parser.error("the text is too short: it needs at least 40 characters")

    torch.manual_seed(arguments.seed)
    width = arguments.width or (models.CONTROL_WIDTH if arguments.control else models.WIDTH)
    build = models.control if arguments.control else partial(models.lawful, keep=arguments.keep)
    model = build(width, arguments.depth)
    arguments.output.mkdir(parents=True, exist_ok=True)
    train(
        model,
        training,
        arguments.steps,
        arguments.seed,
        arguments.bfloat16,
        None if arguments.no_snap else soft_to_hard,
        CONTROL_RATE if arguments.control else PEAK_RATE,
    )
    if arguments.control:
        safetensors.torch.save_model(model, str(arguments.output / "model.safetensors"))
    else:
        save(model, arguments.output)
    record = {name: getattr(arguments, name) for name in ("control", "depth", "steps", "seed", "bfloat16")}
    print(json.dumps(record | {"width": width, "held_out_bpb": round(bits_per_byte(model, held_out), 4)}))


if __name__ == "__main__":
    main()
