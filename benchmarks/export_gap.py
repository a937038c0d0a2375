"""The export gap of each snap on a float checkpoint of the example, and of snapped activations on the shipped one.

Train the float checkpoint with:  train.py -o FOLDER --no-snap --bfloat16
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from timing import race, use_one_core

import icosa
from icosa import nn
from icosa.geometry.icosian.snap import snap_map

EXAMPLE = Path(__file__).parents[1] / "examples" / "bytelm"
sys.path.insert(0, str(EXAMPLE))
import corpus  # noqa: E402
import train  # noqa: E402

TUNING_STEPS, TUNING_RATE = 1000, 5e-4
SNAPS = {
    "one icosian": {"snap": "single"},
    "greedy pair": {"snap": "greedy"},
    **{f"nearest, {bits} mantissa bits": {"mantissa_bits": bits, "calibration": "none"} for bits in range(3)},
}


def measure(name: str, model: object, folder: Path, **options: object) -> None:
    """On the last three quarters of the held-out text, so that the first can calibrate."""
    artifact, start = folder / "model.icosa", time.perf_counter()
    options = {"precision": "pair", **options}
    report = icosa.compile(
        model, artifact, data=folder / "judged.txt", policy="integer", waive="export-gap:a trial", **options
    )
    loss, seconds = report.manifest["export_gap"]["loss"], time.perf_counter() - start
    speed = 1e6 / race({name: partial(icosa.load(artifact).generate, "\n", 200)}, 200)[name]
    figures = f"{loss['before']:.4f} | {loss['after']:.4f} | {loss['gap']:+.4f} +- {loss['standard_error']:.4f}"
    print(f"| {name} | {figures} | {speed:,.0f} | {seconds:.0f} |", flush=True)


def tuned(text: bytes, hard_from: float) -> nn.Sequential:
    """The shipped checkpoint, trained on with its activations snapped: fully so from that share of the steps."""

    def schedule(model: nn.Sequential, progress: float) -> None:
        nn.snap_weights(model, 1)
        nn.snap_activations(model, 1 if progress >= hard_from else progress / hard_from)

    model = nn.load(EXAMPLE / "checkpoint")
    train.train(model, text, TUNING_STEPS, 1, True, schedule, TUNING_RATE, TUNING_RATE)
    nn.snap_activations(model, 0)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, nargs="?", help="trained without the snap")
    checkpoint = parser.parse_args().checkpoint
    use_one_core()
    weights = np.random.default_rng(0).normal(size=(1024, 1024, 4)).astype(np.float32)
    print(f"The nearest snap: {1 / race({'': partial(snap_map, weights)}, 1 << 20)['']:.1f} M blocks/s\n")
    print("| | float BPB | served BPB | gap | tokens/s | seconds to compile |\n|---|---|---|---|---|---|")
    training, held_out = corpus.load(None)
    with tempfile.TemporaryDirectory() as name:
        folder, text = Path(name), held_out.decode()
        (folder / "seen.txt").write_text(text[: len(text) // 4], encoding="utf-8")
        (folder / "judged.txt").write_text(text[len(text) // 4 :], encoding="utf-8")
        for variant, options in (
            (SNAPS | {"calibrated": {"calibration": folder / "seen.txt"}}).items() if checkpoint else ()
        ):
            measure(variant, checkpoint, folder, **options)
        measure("trained in", EXAMPLE / "checkpoint", folder)
        measure("trained in, compiled greedily", EXAMPLE / "checkpoint", folder, snap="greedy")
        measure("icosian activations, after training", EXAMPLE / "checkpoint", folder, activations="icosian")
        for variant, hard_from in (("trained in", 0), ("soft to hard", 0.5)):
            measure(f"icosian activations, {variant}", tuned(training, hard_from), folder, activations="icosian")


if __name__ == "__main__":
    main()
