"""Scores two models on the same rows, and holds the difference against a bar. No score uses a softmax."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from icosa import arrays
from icosa.ir.errors import IcosaError
from icosa.ir.ports import Interface
from icosa.ir.types import Array
from icosa.measure.rows import Rows
from icosa.rules.findings import Finding

SMALLEST_PROBABILITY = 2.0**-32


def _row_scores(interface: Interface, output: Array, labels: Array) -> tuple[dict[str, Array], str]:
    """Each row's loss and top-1 hit, as far as the labels and the output allow, and the loss's unit."""
    labels = arrays.as_numbers("labels", labels).astype(np.float64).ravel()
    if not np.isfinite(labels).all():
        raise IcosaError("the labels have a NaN or an infinite value")
    if labels.size == output.size:
        if next(iter(interface.outputs.values())).is_float:
            return {"loss": (output.ravel() - labels) ** 2}, "mean squared error"
        return {"top1": output.ravel() == labels}, ""
    rows = output.reshape(-1, output.shape[-1])
    if len(rows) != len(labels) or (labels % 1).any() or labels.min() < 0 or labels.max() >= rows.shape[1]:
        raise IcosaError(
            f"the labels must be {len(rows)} classes from 0 to {rows.shape[1] - 1}, or {output.size} target values"
        )
    scores = {"top1": rows.argmax(1) == labels}
    if interface.gives_weights:
        chosen = rows[np.arange(len(rows)), labels.astype(np.int64)] / rows.sum(1, dtype=np.float64).clip(1e-300)
        scores["loss"] = -np.log2(chosen.clip(SMALLEST_PROBABILITY))
    return scores, "bits per token" if interface.language else "bits"


def _standard_error(differences: Array, steps: int, streams: int) -> float:
    """The steps of a stream are not independent, so whole streams are the samples where there are several."""
    samples = differences.reshape(steps, streams, -1).mean((0, 2)) if streams > 1 else differences
    return float(samples.std(ddof=1) / np.sqrt(len(samples))) if len(samples) > 1 else 0.0


def _error(before: Array, after: Array, is_float: bool) -> float:
    if not is_float:
        return float((before != after).mean())
    size, error = (float(np.linalg.norm(x)) for x in (before.astype(np.float64), after.astype(np.float64) - before))
    return min(error / size, 1e9) if size else float(error > 0)


def compare(
    interface: Interface, rows: Rows, before: Mapping[str, Array], after: Mapping[str, Array]
) -> dict[str, Any]:
    """`after` against `before`. `relative_rms` is the worst output's; for an integer output, the share that differs."""
    for name, output in before.items():
        if not np.isfinite(output).all():
            raise IcosaError(f"the float model's output {name} is not finite on this data")
    name, port = next(iter(interface.outputs.items()))
    steps, streams = rows.steps, rows.streams
    errors = [_error(before[name], after[name], port.is_float) for name, port in interface.outputs.items()]
    result: dict[str, Any] = {"rows": steps * streams, "relative_rms": round(max(errors), 6)}
    if port.is_float and port.node.shape[-1:] > (1,):
        result["top1_agreement"] = round(float((before[name].argmax(-1) == after[name].argmax(-1)).mean()), 6)
    if rows.labels is not None:
        (old, unit), (new, _) = (_row_scores(interface, outputs[name], rows.labels) for outputs in (before, after))
        for score in sorted(old):
            change = new[score].astype(np.float64) - old[score]
            figures = old[score].mean(), new[score].mean(), change.mean(), _standard_error(change, steps, streams)
            names = ("before", "after", "gap", "standard_error")
            result[score] = {key: float(f"{x:.6g}") for key, x in zip(names, figures, strict=True)}
        if "loss" in result:
            result["loss"]["unit"] = unit
    return result


def over_the_bar(gap: Mapping[str, Any], bar: Mapping[str, float]) -> Iterator[Finding]:
    loss, top1 = gap.get("loss"), gap.get("top1")
    if loss and loss["gap"] > bar["loss"] * loss["before"]:
        message = f"the loss rises from {loss['before']:.4g} to {loss['after']:.4g}, over the bar of {bar['loss']:.1%}"
        yield Finding("export-gap", message)
    if top1 and -top1["gap"] > bar["top1"]:
        change = f"from {top1['before']:.2%} to {top1['after']:.2%}"
        yield Finding("export-gap", f"top-1 accuracy falls {change}, over the bar of {100 * bar['top1']:g} points")
    if not loss and not top1 and gap["relative_rms"] > bar["relative_rms"]:
        message = f"the relative RMS error is {gap['relative_rms']:.3g}, over the bar of {bar['relative_rms']:g}"
        yield Finding("export-gap", message)
