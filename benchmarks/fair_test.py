"""Whether a lawful model, served in integers, is as good as a dense one. fair_test.toml registers the test.

It trains whatever is not yet in build/fair, scores every arm on the same windows, and rewrites its table and plot.
"""

import argparse
import copy
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import peers
import plot
import tables
import torch
from fair_training import DENSE_WIDTHS, ROOT, SNAPPED, corpus, trained, training
from timing import Warm, cores

import icosa
from icosa.backends.exporters.c_header import identifier
from icosa.ir.artifact import files
from icosa.rules.sheet import Sheet

SHEET = Sheet.load(Path(__file__).with_suffix(".toml"))
WINDOW, CALIBRATION_BYTES, BLOCK = 512, 1 << 16, 32


@dataclass(frozen=True)
class Arm:
    label: str
    model: str
    bits: int = 32  # of a dense model's maps
    options: dict[str, str] | None = field(default=None, hash=False)  # of `compile`, if it is served

    @property
    def dense(self) -> bool:
        return self.model.startswith("dense")


_ROLES = {44: ": equal parameters", 128: ": equal width"}
CONTROL = Arm("Dense 48, 4 bits: equal bytes", "dense-48", 4)
LAWFUL = Arm("Served, snap trained in", SNAPPED, options={})
ARMS = [
    *(Arm(f"Dense {width}{_ROLES.get(width, '')}", f"dense-{width}") for width in DENSE_WIDTHS),
    Arm("Dense 32, int8: equal bytes", "dense-32", 8),
    CONTROL,
    Arm("Quaternion, all inputs", "all-inputs"),
    Arm("Routed, top-k", "top-k"),
    Arm("Routed, static", "static"),
    Arm("Served, greedy snap", "static", options={"snap": "greedy"}),
    Arm("Served, default snap", "static", options={}),
    LAWFUL,
    Arm("Served, snapped activations", SNAPPED, options={"activations": "icosian"}),
]


def _fresh() -> str:
    return "\n".join(topics.values())


@cache
def _texts() -> dict[str, np.ndarray]:
    """Windows of tokens, each of which starts from zero state."""
    texts = {"held-out": corpus.load(None)[1], "fresh": _fresh().encode()}
    return {name: training.as_tokens(text).unfold(0, WINDOW + 1, WINDOW).numpy() for name, text in texts.items()}


def _quantised(model: torch.nn.Module, bits: int) -> torch.nn.Module:
    """Its maps as ggml's Q8_0 or Q4_0 rounds them, with a float16 scale for each 32 weights. Activations stay exact."""
    model = copy.deepcopy(model)
    for layer in (x for x in model.modules() if isinstance(x, torch.nn.Linear) and bits < 32):
        for block in layer.weight.data.split(BLOCK, 1):
            extreme = block.gather(1, block.abs().argmax(1, keepdim=True))
            scale = extreme.abs() / 127 if bits == 8 else extreme / -8
            block.copy_((block / scale).round().clamp(max=2 ** (bits - 1) - 1) * scale.half())
    return model


def _window_bits(weights_of: Callable[[np.ndarray], np.ndarray], windows: np.ndarray) -> list[float]:
    scores = []
    for part in np.split(windows, range(32, len(windows), 32)):
        weights = weights_of(part[:, :-1])
        chosen = np.take_along_axis(weights, part[:, 1:, None], -1)[..., 0]
        scores += np.log2(weights.sum(-1, dtype=float) / chosen).mean(1).tolist()
    return scores


def _artifact(folder: Path, arm: Arm, seed: int, steps: int) -> Path:
    """Compiled under the registered sheet, with this model's hash filled in."""
    path = folder / f"{'-'.join([arm.model, *(arm.options or {}).values()])}-{seed}-{steps}.icosa"
    if not path.exists():
        model, sheet, text = trained(folder, arm.model, seed, steps), folder / "sheet.toml", folder / "calibration.txt"
        sheet.unlink(missing_ok=True)
        icosa.draft_sheet(model, sheet)
        digest = Sheet.load(sheet).fields["model.sha256"]
        sheet.write_text(SHEET.path.read_text().replace('sha256 = ""', f'sha256 = "{digest}"', 1))
        training_text, held_out = corpus.load(None)
        text.write_text(training_text[-CALIBRATION_BYTES:].decode(errors="ignore"), encoding="utf-8")
        (folder / "held-out.txt").write_bytes(held_out)
        (folder / "fresh.txt").write_text(_fresh(), encoding="utf-8")
        data = {"data": folder / "held-out.txt", "fresh": folder / "fresh.txt"}
        options: dict[str, Any] = {
            "calibration": "none" if "snap" in (arm.options or {}) else text,
            "precision": "pair",
            **data,
            **(arm.options or {}),
        }
        icosa.compile(model, path, sheet=sheet, waive="export-gap:this test reports it", **options)
    return path


def _scores(folder: Path, arm: Arm, seed: int, steps: int) -> dict[str, list[float]]:
    path = folder / f"{identifier(arm.label)}-{seed}-{steps}.json"
    if not path.exists():
        print(f"scoring {arm.label}, seed {seed}", file=sys.stderr)
        if arm.options is None:
            model = _quantised(trained(folder, arm.model, seed, steps), arm.bits).requires_grad_(False)

            def weights_of(tokens: np.ndarray) -> np.ndarray:
                return model(torch.from_numpy(tokens)).numpy()
        else:
            session = icosa.load(_artifact(folder, arm, seed, steps))

            def weights_of(tokens: np.ndarray) -> np.ndarray:
                return session.advance({"token": tokens.T}, WINDOW, len(tokens))["output"][:, :, 0].swapaxes(0, 1)

        scores = {name: _window_bits(weights_of, windows) for name, windows in _texts().items()}
        files.write_atomically(path, json.dumps(scores).encode())
    return json.loads(path.read_text())


def _speeds(folder: Path, steps: int) -> dict[Arm, float]:
    """Tokens a second, side by side. A dense arm has the fastest peer of 8 bits or more, unless it has 4 itself."""
    ours = {x.label: icosa.load(_artifact(folder, x, 0, steps)) for x in ARMS if x.options is not None}
    samplers = {name: Warm(partial(session.generate, [10], 1000), 1000) for name, session in ours.items()}
    speeds = {}
    with cores(1):
        for arm in (x for x in ARMS if x.dense):
            model = trained(folder, arm.model, 0, steps)
            coarse = () if arm.bits == 4 else ("Q4", "TQ2", "NBits")
            theirs = peers.warm(model, peers.decoding(model))
            times, rivals = peers.contest(
                samplers, {k: x for k, x in theirs.items() if not any(q in k for q in coarse)}
            )
            speeds[arm] = 1e6 / min(rivals.values())
    return speeds | {x: 1e6 / times[x.label] for x in ARMS if x.label in times}


def _row(arm: Arm, scores: dict[Arm, dict[str, np.ndarray]], speed: float | None) -> dict[str, str]:
    row = {"Arm": arm.label, "Rules": "outside" if arm.dense or arm.model == "all-inputs" else "lawful"}
    for text, own in scores[arm].items():
        difference = (own - scores[CONTROL][text]).mean(0)
        error = difference.std(ddof=1) / math.sqrt(len(difference))
        row[f"BPB, {text}"] = f"{own.mean():.3f} ({', '.join(f'{x:.3f}' for x in own.mean(1))})"
        row[f"Less the 4-bit control, {text}"] = "" if arm == CONTROL else f"{difference.mean():+.3f} +- {error:.3f}"
    return row | {"Tokens/s": f"{float(f'{speed:.3g}'):,.0f}" if speed else ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=training.STEPS)
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "fair")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "fair-test.md")
    arguments = parser.parse_args()
    scores = {}
    for arm in ARMS:
        runs = [_scores(arguments.folder, arm, seed, arguments.steps) for seed in SHEET.fields["experiment.seeds"]]
        scores[arm] = {text: np.array([run[text] for run in runs]) for text in runs[0]}
    speeds, bpb = _speeds(arguments.folder, arguments.steps), {x: float(scores[x]["held-out"].mean()) for x in ARMS}
    rows = [_row(arm, scores, speeds.get(arm)) for arm in ARMS]
    gap, band = bpb[LAWFUL] - bpb[CONTROL], SHEET.fields["experiment.noise_band"]
    outcome = "met" if gap <= band else "missed"
    verdict = f"**The bar is {outcome}:** {gap:+.3f} BPB on held-out text, where the sheet allows {band:+.3f}."
    print(text := f"{tables.table(rows, tuple(rows[0]))}\n\n{verdict}")
    files.write_atomically(arguments.page, tables.rewritten(arguments.page.read_text(), "fair", text).encode())
    series = {
        name: [
            (x.label.partition(":")[0].removeprefix("Served, "), speed, bpb[x])
            for x, speed in speeds.items()
            if x.dense == dense
        ]
        for name, dense in (("dense, in the fastest peer", True), ("lawful, in icosa", False))
    }
    picture = plot.scatter(
        "Quality against speed: lower and further right is better", series, "tokens/s", "held-out BPB"
    )
    files.write_atomically(arguments.page.with_suffix(".svg"), picture.encode())


if __name__ == "__main__":
    main()
