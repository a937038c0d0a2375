"""Chooses how a model's weights are served: whether to calibrate, and each map's precision."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from icosa.ir.graph import Node, Program
from icosa.measure.comparators import explaining_bad_data
from icosa.measure.gap import FEWEST_ROWS
from icosa.measure.rows import Rows
from icosa.quantise import samples, search, sensitivity
from icosa.quantise.calibration import CalibratedQuantiser
from icosa.quantise.moments import gather_moments
from icosa.quantise.prior import snaps_without_data
from icosa.quantise.quantiser import Method, Plan, Quantiser
from icosa.quantise.sites import Site
from icosa.quantise.trials import FloatModel, Outcome, Trials
from icosa.quantise.weights import PAIR, Encoded, Quantised

# The float work in one trial of a plan, in multiply-adds: so much for each weight, within these limits.
_WORK_PER_WEIGHT, _LEAST_WORK, _MOST_WORK = 1 << 15, 1 << 34, 1 << 38
_TRIAL_VALUES, _SENSITIVITY_ROWS = 1 << 26, 256
_SHARES_OF_THE_BAR = (0.8, 0.5)  # what weight rounding may take. The rest is for the kernels and for other rows


@dataclass(frozen=True)
class Choice:
    sites: list[Site]
    snaps: dict[Node, Quantised]
    calibration_rows: int = 0  # zero unless a calibration was made
    is_calibrated: bool = False  # whether that was kept
    trial_rows: int = 0  # the held-out rows on which it was chosen
    damages: Mapping[Site, float] = field(default_factory=dict)  # what each map would cost as pairs, where measured
    damage_is_kl: bool = False


def without_data(program: Program, sites: list[Site], method: Method) -> Choice:
    return Choice(sites, snaps_without_data(program, sites, method))


class Chooser:
    """Chooses on the held-out `rows`. With too few to judge on, it keeps a calibration and takes the safe plan."""

    def __init__(self, model: FloatModel, sites: list[Site], plain: Quantiser, rows: Rows | None) -> None:
        self._model, self._sites = model, sites
        self._rows = rows if rows and rows.steps * rows.streams >= FEWEST_ROWS else None
        self._quantiser, self._method = plain, plain.method
        self._coarsest = plain.method.coarsest_plan(sites)
        self._free = [site for site in sites if not plain.method.fixed_level(site)]
        self._outcomes: dict[tuple[str, ...], Outcome] = {}
        self._damages: dict[Site, float] = {}
        self._calibration_rows = 0
        weights = 4 * sum(site.blocks for site in sites)
        self._work = min(max(_WORK_PER_WEIGHT * weights, _LEAST_WORK), _MOST_WORK)

    def _make_trials(self, work: int, most_rows: int) -> Trials:
        assert self._rows
        return Trials(self._model, samples.within_budget(self._rows, self._model.program, work, most_rows))

    @cached_property
    def _trials(self) -> Trials:
        values = sum(port.node.size for port in self._model.interface.outputs.values())
        return self._make_trials(self._work, min(samples.MOST_ROWS, _TRIAL_VALUES // max(values, 1)))

    def _outcome(self, plan: Plan) -> Outcome:
        if (key := tuple(level.name for level in plan.values())) not in self._outcomes:
            self._outcomes[key] = self._trials(self._quantiser(plan))
        return self._outcomes[key]

    def calibrate(self, rows: Rows) -> None:
        """Fits the snap to those rows, and keeps the fit if it lowers the error on the held-out ones."""
        rows = samples.within_budget(rows, self._model.program, 2 * self._work)
        inexact = [site for site in self._sites if not site.is_on_alphabet]
        with explaining_bad_data():
            fitted = CalibratedQuantiser(self._method, gather_moments(self._model.program, inexact, rows))
        self._calibration_rows = rows.steps * rows.streams
        if not self._rows:
            self._quantiser = fitted
            return
        before, after = self._outcome(self._coarsest), self._trials(fitted(self._coarsest))
        if after.damage <= before.damage:
            self._quantiser.keep_only({})
            self._quantiser, self._outcomes = fitted, dict.fromkeys(self._outcomes, after)

    def _measure_damages(self) -> dict[Site, float]:
        trials = self._make_trials(self._work // 8, _SENSITIVITY_ROWS)
        return sensitivity.damages(self._free, lambda some: trials(self._quantiser(dict.fromkeys(some, PAIR))).damage)

    def _plan(self, bar: Mapping[str, Any], share: float) -> Plan:
        def passes(plan: Plan) -> bool:
            return self._outcome(plan).meets(bar, share)

        if not self._free or not self._rows:
            return self._method.safe_plan(self._sites)
        if passes(self._coarsest):
            return self._coarsest
        self._damages = self._damages or self._measure_damages()
        return search.fewest_bytes(self._coarsest, self._damages, passes)

    def _choice(self, snaps: dict[Node, Quantised]) -> Choice:
        return Choice(
            self._sites,
            snaps,
            self._calibration_rows,
            is_calibrated=isinstance(self._quantiser, CalibratedQuantiser),
            trial_rows=self._trials.rows.steps * self._trials.rows.streams if self._outcomes else 0,
            damages=self._damages,
            damage_is_kl=any("kl" in outcome.figures for outcome in self._outcomes.values()),
        )

    def choices(self, bar: Mapping[str, Any]) -> Iterator[Choice]:
        """Yields the choice with the fewest bytes, and then finer ones, for when the artifact misses the bar."""
        tried: list[Plan] = []
        for share in _SHARES_OF_THE_BAR:
            if (plan := self._plan(bar, share)) not in tried:
                tried.append(plan)
                self._quantiser.keep_only(plan)
                yield self._choice(self._quantiser(plan))
        if self._free:
            snaps = self._quantiser(self._method.finest_plan(self._sites))
            widened = {site.weights: _widened(snaps[site.weights]) for site in self._free if site.maps}
            yield self._choice(snaps | widened)


def _widened(weights: Quantised) -> Quantised:
    if not isinstance(weights, Encoded):
        return weights
    return replace(weights, reading=replace(weights.reading, wide=True))
