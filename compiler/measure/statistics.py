"""Sums up a figure of each row as a mean with its standard error. Arrays are `[steps, streams, n]`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from icosa.ir.types import Array

_FEWEST_SAMPLES = 16


def _standard_error(values: Array) -> float:
    """The standard error of the mean. Steps are correlated, so each stream is one sample.

    A few streams would be too few samples, so each is cut into runs of steps.
    """
    steps, streams, _ = values.shape
    runs = np.array_split(values, min(steps, math.ceil(_FEWEST_SAMPLES / streams)))
    samples = np.concatenate([run.mean((0, 2)) for run in runs]) if steps * streams > 1 else values.ravel()
    return float(samples.std(ddof=1) / np.sqrt(len(samples))) if len(samples) > 1 else 0.0


def _rounded(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(f"{x:.6g}") for name, x in figures.items()}


def _score_gap(old: Array, new: Array) -> dict[str, Any]:
    """The means of two models' row scores, and the difference between them."""
    change = new.astype(np.float64) - old
    figures = {"before": old.mean(), "after": new.mean(), "gap": change.mean()}
    return _rounded(figures | {"standard_error": _standard_error(change)})


def divergence_figures(divergences: Array) -> dict[str, Any]:
    median, p99, largest = np.percentile(divergences, [50, 99, 100])
    figures = {"mean": divergences.mean(), "standard_error": _standard_error(divergences)}
    return _rounded(figures | {"median": median, "p99": p99, "largest": largest})


def cosine_figures(cosines: Array) -> dict[str, Any]:
    return _rounded({"mean": cosines.mean(), "standard_error": _standard_error(cosines), "least": cosines.min()})


def top_choices(changed: Array, close: Array) -> dict[str, Any]:
    """Top-1 agreement, and how many of the near ties changed."""
    return {
        "top1_agreement": round(1 - float(changed.mean()), 6),
        "top1_agreement_error": round(_standard_error(changed), 6),
        "near_ties": {"rows": int(close.sum()), "changed": int((close & changed).sum())},
    }


def label_figures(columns: Mapping[str, Array], unit: str) -> dict[str, Any]:
    """The gaps in loss and in top-1 accuracy, as far as `columns` has each `before` and `after`."""
    result = {}
    if "loss before" in columns:
        result["loss"] = _score_gap(columns["loss before"], columns["loss after"]) | {"unit": unit}
    if "top1 before" in columns:
        old, new = columns["top1 before"], columns["top1 after"]
        result["top1"] = _score_gap(old, new) | {"lost": int((old > new).sum()), "gained": int((old < new).sum())}
    return result
