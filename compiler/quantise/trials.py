"""Runs the float program with snapped weights on held-out rows, and says how near the bar that comes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from icosa.ir.graph import Node, Program
from icosa.ir.ports import Interface
from icosa.ir.types import Array
from icosa.measure import distance, gap
from icosa.measure.comparators import run_program
from icosa.measure.kinds import Kind, output_kinds
from icosa.measure.rows import Rows
from icosa.quantise.weights import Quantised

_SCALED_LIMITS = ("loss", "top1", "relative_rms", "noise_band")
_FEWEST_CLOSE_ROWS = 8
_FLIP_MARGIN = 2  # a few flips in a few hundred rows may well be twice as many as expected


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, Any]  # as `gap.compare` gives them
    flips: float  # the share of rows whose top class is expected to change, or zero if there are no classes

    @property
    def damage(self) -> float:
        """One smooth figure that is about the sum of what each map's rounding would cost alone."""
        if kl := self.figures.get("kl"):
            return float(kl["mean"])
        outputs = self.figures["outputs"].values()
        return float(sum(x.get("differs", 0) + x.get("balanced_rms", x.get("relative_rms", 0)) ** 2 for x in outputs))

    def meets(self, bar: Mapping[str, Any], share: float) -> bool:
        """Whether it is within that share of every limit of the bar.

        Changed top classes count against the limit on accuracy, since on other rows they may all be losses.
        """
        tighter = {name: limit * share if name in _SCALED_LIMITS else limit for name, limit in bar.items()}
        figures = self.figures
        if "kl" in figures and "loss" in figures:  # the gap in loss that is expected, without the luck of these rows
            figures = figures | {"loss": figures["loss"] | {"gap": figures["kl"]["mean"] / math.log(2)}}
        is_over = any(x.rule == "export-gap" for x in gap.findings(figures, tighter))
        return not is_over and _FLIP_MARGIN * self.flips <= tighter["top1"]


def _expected_flips(before: Array, after: Array) -> float:
    """The share of top classes that errors of this size would change, which is steadier than counting those that did.

    Few rows have a lead as small as an error, so leads are taken to be spread evenly up to that of the closest tenth.
    """
    before, after = (distance.finite(x).reshape(-1, x.shape[-1]).astype(np.float64) for x in (before, after))
    if distance.holds_shares(before):
        before, after = (np.log(x.clip(1e-30)) for x in (before, after))
    top_two = np.argpartition(before, -2)[:, -2:]
    old, new = (np.diff(np.take_along_axis(x, top_two, 1)).ravel() for x in (before, after))
    leads, changes = np.sort(old), np.abs(new - old)
    closest = min(len(leads), max(_FEWEST_CLOSE_ROWS, len(leads) // 10))
    evenly = closest * np.minimum(1, changes / max(leads[closest - 1], np.finfo(float).tiny))
    overturned = np.maximum(leads.searchsorted(changes), evenly)
    return float(overturned.mean() / len(leads) / 2)  # half of the changes widen a lead


def _class_scores(interface: Interface, kinds: Mapping[str, Kind], rows: Rows, outputs: Mapping[str, Array]) -> str:
    """The name of the output that may be a classifier's scores, or an empty one.

    That is one vector for each row, unless it is fitted to target values, has an input's size or has unit length.
    """
    if interface.language:
        return ""
    input_sizes = {port.node.size for port in interface.inputs.values()}
    for name, port in interface.outputs.items():
        x, size = outputs[name], port.node.size
        if kinds[name] == Kind.CHOICE or size < 2 or size != port.node.shape[-1]:
            continue
        if rows.labels is not None:
            return name if rows.labels.size < x.size else ""
        is_unit = np.allclose(np.linalg.norm(x.astype(np.float64), axis=-1), 1, atol=1e-3)
        if distance.holds_shares(x) or not (size in input_sizes or is_unit):
            return name
    return ""


class FloatModel(NamedTuple):
    program: Program
    interface: Interface
    allows_softmax: bool  # whether logits may be scored through one


class Trials:
    """The kernels' own rounding is left out, so the gap of the real artifact is still to be measured."""

    def __init__(self, model: FloatModel, rows: Rows) -> None:
        self._model, self.rows = model, rows
        self._kinds, self._trained = output_kinds(model.program), run_program(model.program, rows.inputs)
        self._scores = _class_scores(model.interface, self._kinds, rows, self._trained)

    def __call__(self, snaps: Mapping[Node, Quantised]) -> Outcome:
        """Weights that are not in `snaps` keep their float values."""
        program, interface, allows_softmax = self._model
        outputs = run_program(program, self.rows.inputs, snaps)
        figures = gap.compare(interface, self.rows, self._trained, outputs, self._kinds, allows_softmax)
        flips = _expected_flips(self._trained[self._scores], outputs[self._scores]) if self._scores else 0
        return Outcome(figures, flips)
