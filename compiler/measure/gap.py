"""Scores two models on the same rows, and holds the difference against a bar. No score uses a softmax."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.ports import Interface
from icosa.ir.types import Array
from icosa.measure import distance
from icosa.measure.kinds import Kind
from icosa.measure.rows import Rows
from icosa.rules.findings import Finding
from icosa.rules.sheet import UOR_BAR
from icosa.serving import arrays

SMALLEST_PROBABILITY = 2.0**-32
FEWEST_ROWS, FEWEST_LABELLED = 16, 100  # with fewer labels, one row is more than a point of accuracy


def _row_scores(interface: Interface, output: Array, labels: Array, kind: Kind) -> tuple[dict[str, Array], str]:
    """Each row's loss and top-1 hit, as far as the labels and the output allow, and the loss's unit."""
    labels = arrays.as_numbers("labels", labels).astype(np.float64).ravel()
    if not np.isfinite(labels).all():
        raise IcosaError("the labels have a NaN or an infinite value")
    if labels.size == output.size:
        if kind != Kind.CHOICE:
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
    """The standard error of the mean. Steps are correlated, so with several streams each is one sample."""
    samples = differences.reshape(steps, streams, -1).mean((0, 2)) if streams > 1 else differences
    return float(samples.std(ddof=1) / np.sqrt(len(samples))) if len(samples) > 1 else 0.0


def _score_gaps(old: Mapping[str, Array], new: Mapping[str, Array], unit: str, rows: Rows) -> dict[str, Any]:
    """The means of two models' row scores, and the difference between them."""
    result: dict[str, Any] = {}
    for score in sorted(old):
        change = new[score].astype(np.float64) - old[score]
        figures = {
            "before": old[score].mean(),
            "after": new[score].mean(),
            "gap": change.mean(),
            "standard_error": _standard_error(change, rows.steps, rows.streams),
        }
        result[score] = {name: float(f"{x:.6g}") for name, x in figures.items()}
    if "top1" in result:
        result["top1"]["lost"] = int((old["top1"] > new["top1"]).sum())
        result["top1"]["gained"] = int((old["top1"] < new["top1"]).sum())
    if "loss" in result:
        result["loss"]["unit"] = unit
    return result


def output_error(before: Array, after: Array, kind: Kind) -> float:
    """The error that the bar limits: the share of choices that differ, or else the balanced RMS error."""
    if kind == Kind.CHOICE:
        return float((before != after).mean())
    rows = before.shape[0] * before.shape[1]
    by_column = kind == Kind.QUANTITY and not (before.ndim > 2 and distance.holds_shares(before))
    return distance.balanced_error(before.reshape(rows, -1), after.reshape(rows, -1), by_column)


def _output_figures(before: Array, after: Array, kind: Kind, labelled: bool) -> dict[str, Any]:
    """One output's errors. The bar limits `differs` or `balanced_rms`; with `labelled`, accuracy replaces both."""
    is_choice = kind == Kind.CHOICE
    figures = {} if is_choice else {"relative_rms": distance.relative_error(before, after)}
    if not labelled:
        figures["differs" if is_choice else "balanced_rms"] = output_error(before, after, kind)
    return {name: round(x, 6) for name, x in figures.items()}


def _beats_guessing(hits: Array, labels: Array) -> bool:
    """Whether the float model is right more often than the commonest label is, by two standard errors.

    If it is not, a served model that is wholly wrong could be as accurate, so the labels cannot vouch for it.
    """
    commonest = np.unique(labels, return_counts=True)[1].max() / labels.size
    return bool(hits.mean() > commonest + 2 * math.sqrt(commonest * (1 - commonest) / labels.size))


def _top_choices(before: Array, after: Array) -> dict[str, Any]:
    """Top-1 agreement, and near ties: rows whose top two are within 1/20 of the best one's lead over the mean."""
    second, best = np.moveaxis(np.partition(before, -2)[..., -2:].astype(np.float64), -1, 0)
    close = best - second <= (best - before.mean(-1, np.float64)) / 20
    changed = before.argmax(-1) != after.argmax(-1)
    ties = {"rows": int(close.sum()), "changed": int((close & changed).sum())}
    return {"top1_agreement": round(1 - float(changed.mean()), 6), "near_ties": ties}


def _agreement(interface: Interface, before: Mapping[str, Array], after: Mapping[str, Array]) -> dict[str, float]:
    """The share of equal values in each output that is an integer, or a float that holds only signs."""
    signs = {name for name, x in before.items() if np.isin(x, (-1, 0, 1)).all() and x.any()}
    discrete = (name for name, port in interface.outputs.items() if name in signs or not port.is_float)
    return {
        name: round(float(np.isclose(before[name], after[name], rtol=0, atol=0.499).mean()), 6) for name in discrete
    }


def compare(
    interface: Interface, rows: Rows, before: Mapping[str, Array], after: Mapping[str, Array], kinds: Mapping[str, Kind]
) -> dict[str, Any]:
    """Scores the outputs `after` against the reference outputs `before`.

    `outputs` has each output's errors, and `relative_rms` is the worst of those that hold quantities.
    """
    if not interface.outputs:
        raise IcosaError("the model gives only its next state, so no gap can be measured: give it another output")
    for name, output in before.items():
        if np.isnan(output).any():
            raise IcosaError(f"the float model's output {name} has a NaN on this data")
    before, after = ({name: distance.finite(x) for name, x in side.items()} for side in (before, after))
    name, port = next(iter(interface.outputs.items()))
    scores, labelled = {}, None
    if rows.labels is not None:
        old, unit = _row_scores(interface, before[name], rows.labels, kinds[name])
        new, _ = _row_scores(interface, after[name], rows.labels, kinds[name])
        scores = _score_gaps(old, new, unit, rows)
        labelled = name if "top1" in old and _beats_guessing(old["top1"], rows.labels) else None
    outputs = {key: _output_figures(before[key], after[key], kinds[key], key == labelled) for key in interface.outputs}
    worst = max((x["relative_rms"] for x in outputs.values() if "relative_rms" in x), default=None)
    result: dict[str, Any] = {"rows": rows.steps * rows.streams, "relative_rms": worst, "outputs": outputs}
    has_classes = port.node.shape[-1:] > (1,)
    if kinds[name] != Kind.CHOICE and has_classes:
        result |= _top_choices(before[name], after[name])
    if agreement := _agreement(interface, before, after):
        result["agreement"] = agreement
    return result | scores


def _over_uor_bar(
    loss: Mapping[str, Any] | None, top1: Mapping[str, Any] | None, noise_band: float
) -> Iterator[Finding]:
    if top1:
        lost, gained = top1["lost"], top1["gained"]
        allowed = max(24, math.ceil(2 * math.sqrt(lost + gained)))
        if abs(lost - gained) > allowed:
            message = f"{lost} rows are lost at top-1 and {gained} gained, which differ by more than {allowed}"
            yield Finding("export-gap", message)
    if loss and abs(loss["gap"]) > noise_band:
        yield Finding("export-gap", f"the loss moves by {loss['gap']:+.4g}, outside the noise band of {noise_band:g}")


def _outputs_over_bar(outputs: Mapping[str, Mapping[str, float]], bar: Mapping[str, Any]) -> Iterator[Finding]:
    for name, figures in outputs.items():
        limit = bar["relative_rms"]
        if (share := figures.get("differs", 0)) > limit:
            message = f"{share:.1%} of output {name} differs from the float model's, over the bar of {limit:.1%}"
            yield Finding("export-gap", message)
        if (balanced := figures.get("balanced_rms", 0)) > limit:
            whole = figures["relative_rms"]
            message = f"the relative RMS error of output {name} is {balanced:.3g}, over the bar of {limit:g}"
            note = (
                f"that error is in its smaller values: the plain RMS error, which the largest dominate, is {whole:.3g}"
            )
            yield Finding("export-gap", message, note="" if whole > limit else note)


def findings(gap: Mapping[str, Any], bar: Mapping[str, Any]) -> Iterator[Finding]:
    """Reports each figure of a measured gap that is over the bar, and too few rows to judge it on."""
    loss, top1 = gap.get("loss"), gap.get("top1")
    if gap["rows"] < (needed := FEWEST_LABELLED if loss or top1 else FEWEST_ROWS):
        yield Finding("few-rows", f"the export gap is measured on {gap['rows']} rows, and judging it needs {needed}")
    yield from _outputs_over_bar(gap.get("outputs", {}), bar)
    if bar.get("kind") == UOR_BAR and (loss or top1):
        yield from _over_uor_bar(loss, top1, bar["noise_band"])
        return
    if loss and loss["gap"] > bar["loss"] * loss["before"]:
        message = f"the loss rises from {loss['before']:.4g} to {loss['after']:.4g}, over the bar of {bar['loss']:.1%}"
        yield Finding("export-gap", message)
    if top1 and -top1["gap"] > bar["top1"]:
        change = f"from {top1['before']:.2%} to {top1['after']:.2%}"
        yield Finding("export-gap", f"top-1 accuracy falls {change}, over the bar of {100 * bar['top1']:g} points")
