"""Scores two models on the same rows, and holds the difference against a bar. No score uses a softmax."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from icosa import arrays
from icosa.ir.errors import IcosaError
from icosa.ir.ports import Interface
from icosa.ir.types import Array
from icosa.measure.rows import Rows
from icosa.rules.findings import Finding
from icosa.rules.sheet import UOR_BAR

SMALLEST_PROBABILITY = 2.0**-32
FEWEST_ROWS, FEWEST_LABELLED = 16, 100  # with fewer labels, one row is more than a point of accuracy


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


def relative_error(before: Array, after: Array) -> float:
    size, error = (float(np.linalg.norm(x)) for x in (before.astype(np.float64), after.astype(np.float64) - before))
    return min(error / size, 1e9) if size else float(error > 0)


def _error(before: Array, after: Array, is_float: bool) -> float:
    return relative_error(before, after) if is_float else float((before != after).mean())


def _choices(before: Array, after: Array) -> dict[str, Any]:
    """A near tie is a row whose two best scores are within a twentieth of the best one's lead over the mean."""
    second, best = np.moveaxis(np.partition(before, -2)[..., -2:], -1, 0)
    close, changed = best - second <= (best - before.mean(-1)) / 20, before.argmax(-1) != after.argmax(-1)
    ties = {"rows": int(close.sum()), "changed": int((close & changed).sum())}
    return {"top1_agreement": round(1 - float(changed.mean()), 6), "near_ties": ties}


def _agreement(interface: Interface, before: Mapping[str, Array], after: Mapping[str, Array]) -> dict[str, float]:
    """The share of equal values in each output that is an integer, or a float that holds only signs."""
    signs = {name for name, x in before.items() if np.isin(x, (-1, 0, 1)).all() and x.any()}
    discrete = (name for name, port in interface.outputs.items() if name in signs or not port.is_float)
    return {name: round(float((np.abs(before[name] - after[name]) < 0.5).mean()), 6) for name in discrete}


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
        result |= _choices(before[name], after[name])
    if agreement := _agreement(interface, before, after):
        result["agreement"] = agreement
    if rows.labels is not None:
        (old, unit), (new, _) = (_row_scores(interface, outputs[name], rows.labels) for outputs in (before, after))
        for score in sorted(old):
            change = new[score].astype(np.float64) - old[score]
            figures = old[score].mean(), new[score].mean(), change.mean(), _standard_error(change, steps, streams)
            names = ("before", "after", "gap", "standard_error")
            result[score] = {key: float(f"{x:.6g}") for key, x in zip(names, figures, strict=True)}
        if "top1" in result:
            result["top1"] |= {
                "lost": int((old["top1"] > new["top1"]).sum()),
                "gained": int((old["top1"] < new["top1"]).sum()),
            }
        if "loss" in result:
            result["loss"]["unit"] = unit
    return result


def _over_uor_bar(
    loss: Mapping[str, Any] | None, top1: Mapping[str, Any] | None, noise_band: float
) -> Iterator[Finding]:
    if top1 and abs(top1["lost"] - top1["gained"]) > (
        allowed := max(24, math.ceil(2 * math.sqrt(top1["lost"] + top1["gained"])))
    ):
        yield Finding(
            "export-gap", f"{top1['lost']} rows are lost at top-1 and {top1['gained']} gained: over {allowed} apart"
        )
    if loss and abs(loss["gap"]) > noise_band:
        yield Finding("export-gap", f"the loss moves by {loss['gap']:+.4g}, outside the noise band of {noise_band:g}")


def findings(gap: Mapping[str, Any], bar: Mapping[str, Any]) -> Iterator[Finding]:
    loss, top1 = gap.get("loss"), gap.get("top1")
    if gap["rows"] < (needed := FEWEST_LABELLED if loss or top1 else FEWEST_ROWS):
        yield Finding("few-rows", f"the export gap is measured on {gap['rows']} rows, and judging it needs {needed}")
    if bar.get("kind") == UOR_BAR and (loss or top1):
        yield from _over_uor_bar(loss, top1, bar["noise_band"])
        return
    if loss and loss["gap"] > bar["loss"] * loss["before"]:
        message = f"the loss rises from {loss['before']:.4g} to {loss['after']:.4g}, over the bar of {bar['loss']:.1%}"
        yield Finding("export-gap", message)
    if top1 and -top1["gap"] > bar["top1"]:
        change = f"from {top1['before']:.2%} to {top1['after']:.2%}"
        yield Finding("export-gap", f"top-1 accuracy falls {change}, over the bar of {100 * bar['top1']:g} points")
    if not loss and not top1 and gap["relative_rms"] > bar["relative_rms"]:
        message = f"the relative RMS error is {gap['relative_rms']:.3g}, over the bar of {bar['relative_rms']:g}"
        yield Finding("export-gap", message)
