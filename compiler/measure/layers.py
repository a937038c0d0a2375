"""What each map, and each place that clamps, costs on real rows."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import Node, Program
from icosa.ir.types import Array
from icosa.lowering.lower import CLAMPED, lower
from icosa.measure.distance import relative_error
from icosa.measure.probes import Probe, affordable, probed, spread
from icosa.measure.rows import Rows
from icosa.progress import say, tracked
from icosa.quantise.weights import Quantised
from icosa.serving.session import SaturationWarning, Session

_ROWS, _VALUES = 2048, 1 << 24
_BLOCKS = 1 << 12  # at a time, so that the work stays in cache


def _mean_angle(weights: Array, snapped: Array) -> float:
    """The mean angle in degrees between a block of weights and its snap. Zero blocks are left out."""
    a, b = weights.reshape(-1, 4), snapped.reshape(-1, 4)
    total, count = 0.0, 0
    for start in range(0, len(a), _BLOCKS):
        u, v = (np.ascontiguousarray(x[start : start + _BLOCKS].T, np.float64) for x in (a, b))
        sizes = np.sqrt((u * u).sum(0) * (v * v).sum(0))
        cosines = (u * v).sum(0)[sizes > 0] / sizes[sizes > 0]
        total, count = total + np.arccos(cosines.clip(-1, 1)).sum(), count + len(cosines)
    return float(np.degrees(total / max(count, 1)))


def _float_results(probe: Probe, served: Mapping[str, Array], weights: Array) -> Array:
    """What the float map makes of the served input with those weights, so that earlier errors do not count."""
    x, _, route = probe.operands(served)
    return probe.node.evaluate([x, weights[None], route]).reshape(served[probe.y].shape)


class Probed:
    """A copy of the served program that also outputs each map's operands and each clamp's count."""

    def __init__(self, program: Program, snaps: Mapping[Node, Quantised], activations: str, backend: str) -> None:
        say("building machine code that shows each map's values")
        self.program, self.probes = probed(program)
        self.snaps, self.lowered = snaps, lower(self.program, snaps, activations, count_each=True)
        self._session = Session(Artifact(self.lowered.program, {}), backend)

    def sample(self, rows: Rows) -> Rows:
        return affordable(rows, self.program, _ROWS, _VALUES)

    def run(self, rows: Rows) -> dict[str, Array]:
        with warnings.catch_warnings(action="ignore", category=SaturationWarning):
            return self._session.advance(rows.inputs, rows.steps, rows.streams)

    def costed_gaps(self, served: Mapping[str, Array]) -> list[dict[str, Any]]:
        """The lowering's record of each snap, table and clamp, with what it cost on these rows."""
        gaps, probes = [dict(gap) for gap in self.lowered.gaps], tracked(self.probes, "measuring each map")
        for number, gap in enumerate(gaps):
            if gap["kind"] == "snap":
                probe = next(probes)
                exact = _float_results(probe, served, probe.node.weights.array)
                gap["output_error"] = round(relative_error(exact, served[probe.y]), 6)
            if (counts := served.get(f"{CLAMPED}{number}")) is not None:
                gap["clamped"] = int(counts.sum())
        return gaps

    def _saturations(self, served: Mapping[str, Array]) -> list[int]:
        """For each map, the values clamped since the map before. The last also gets those clamped after it."""
        if not self.probes:
            return []
        counts = [0] * len(self.probes)
        maps_passed = 0
        for number, gap in enumerate(self.lowered.gaps):
            counts[min(maps_passed, len(counts) - 1)] += int(np.sum(served.get(f"{CLAMPED}{number}", 0)))
            if gap["kind"] == "snap":
                maps_passed += 1
        return counts

    def _weight_errors(self, probe: Probe, served: Mapping[str, Array]) -> dict[str, float]:
        """The error that one map adds, with its two causes, and how far its blocks were turned."""
        weights = probe.node.weights.array
        snapped = self.snaps[probe.node.weights].values().astype(np.float32, copy=False)
        exact, rounded = (_float_results(probe, served, x) for x in (weights, snapped))
        pairs = {"added": (exact, served[probe.y]), "rounding": (exact, rounded), "kernel": (rounded, served[probe.y])}
        errors = {name: round(relative_error(*pair), 6) for name, pair in pairs.items()}
        return errors | {"angle_degrees": round(_mean_angle(weights, snapped), 3)}

    def layers(self, served: Mapping[str, Array], trained: Mapping[str, Array]) -> list[dict[str, Any]]:
        """The errors of each map, for the parity report."""
        layers = []
        probes = tracked(self.probes, "measuring each map", lambda probe: probe.node.weights.size)
        for probe, saturations in zip(probes, self._saturations(served), strict=True):
            drift, flips = _input_drift(probe, served, trained)
            layers.append(
                {
                    "place": probe.node.location.scope or probe.node.weights.name,
                    **self._weight_errors(probe, served),
                    "drift": round(drift, 6),
                    "saturations": saturations,
                    "route_flips": round(flips, 6),
                }
            )
        return layers


def _input_drift(probe: Probe, served: Mapping[str, Array], trained: Mapping[str, Array]) -> tuple[float, float]:
    """The error of a map's input, and the share of the float model's routed blocks that the served one misses."""
    if not probe.route:
        return relative_error(trained[probe.x], served[probe.x]), 0.0
    sides = [probe.operands(values) for values in (trained, served)]
    before, after = (spread(np.ones_like(x), route, weights.shape[2]) > 0 for x, weights, route in sides)
    drift = relative_error(*(spread(x, route, weights.shape[2]) for x, weights, route in sides))
    return drift, float((before & ~after).sum() / before.sum())
