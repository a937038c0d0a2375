"""The quantiser for when there is no data. It guesses which errors matter by running the model on made-up inputs.

Real inputs are seldom white noise. Pixels and rectified values share a large mean, and neighbours are alike, so errors
that do not sum to zero along a row of weights are multiplied many times over. Error feedback cancels those. It is
damped so heavily that a wrong guess costs little.
"""

import math
from collections.abc import Mapping

import numpy as np

from icosa.ir.graph import Node, Program
from icosa.ir.types import F32, Array
from icosa.measure.distance import relative_error
from icosa.measure.kinds import Kind, output_kinds
from icosa.measure.rows import Rows
from icosa.measure.timeline import FloatRun
from icosa.quantise import samples
from icosa.quantise.basis import Basis
from icosa.quantise.moments import Moments, gather_moments
from icosa.quantise.quantiser import Method, Quantiser
from icosa.quantise.sites import Site
from icosa.quantise.weights import EXTRA, EncodedLevel, Quantised, Snapper

_MOST_WEIGHTS = 1 << 24  # a larger model is snapped plainly, which is several times as fast
_WORK, _MOST_ROWS, _STEPS = 1 << 33, 128, 8
_DAMPING = 0.25
_LARGEST_ERROR = 0.025  # of the plain snap. Feedback about halves it, which leaves room under the default bar
_NARROW_RANGE = 1 << 18  # an integer input with a wider one is kept to 0 and 1


def _smooth_noise(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Values from 0 to 1: the mean of some noises, each of which is constant along a random half of the axes."""
    layers = [rng.random([size if rng.random() < 0.5 else 1 for size in shape]) for _ in range(3)]
    return np.asarray((sum(layers) + rng.random(shape) / 2) / 3.5)


def _made_up(node: Node, rng: np.random.Generator) -> Array:
    """One call's values for an input. Floats come in several units."""
    values = _smooth_noise(node.shape, rng)
    if node.dtype == F32:
        return np.asarray(values * rng.choice([1, 16, 255]), np.float32)
    low, high = node.proven if node.proven and np.ptp(node.proven) <= _NARROW_RANGE else (0, 1)
    return np.asarray(np.rint(low + values * (high - low)), np.int64)


def _made_up_rows(program: Program) -> Rows:
    rng, steps = np.random.default_rng(0), _STEPS if program.states else 1
    streams = math.ceil(samples.affordable_rows(program, _WORK, _MOST_ROWS) / steps)
    inputs = {
        node.name: np.array([[_made_up(node, rng) for _ in range(streams)] for _ in range(steps)])
        for node in program.inputs
        if node not in program.states
    }
    return Rows(inputs, steps, streams, None)


class _PriorQuantiser(Quantiser):
    def __init__(self, method: Method, moments: Mapping[Site, Moments]) -> None:
        super().__init__(method)
        self._moments = moments

    def _is_wide(self, site: Site, basis: Basis, level: EncodedLevel) -> bool:
        is_spiky = site in self._moments and self._moments[site].needs_wide_input(basis, level)
        return is_spiky or super()._is_wide(site, basis, level)

    def _last_snap(self, site: Site, basis: Basis, level: EncodedLevel) -> Snapper:
        hessian = self._moments[site].correlations(basis.run, _DAMPING) if site in self._moments else None
        return self._feedback_snap(hessian, scales=1, passes=0)


def _error(program: Program, snaps: Mapping[Node, Quantised], rows: Rows) -> float:
    """The largest relative RMS error that those weights cause in an output that is no choice."""
    before, after = (FloatRun(program, weights)(rows.inputs) for weights in (None, snaps))
    names = (name for name, kind in output_kinds(program).items() if kind != Kind.CHOICE)
    return max((relative_error(np.nan_to_num(before[x]), np.nan_to_num(after[x])) for x in names), default=0)


def snaps_without_data(program: Program, sites: list[Site], method: Method) -> dict[Node, Quantised]:
    """Only `auto` guesses. Made-up inputs can show that `full` is too coarse, but never that less would do."""
    plan = method.safe_plan(sites)
    free = [site for site in sites if not method.fixed_level(site)]
    plain = Quantiser(method)(plan)
    if not free or 4 * sum(site.blocks for site in sites) > _MOST_WEIGHTS or len(program.inputs) == len(program.states):
        return plain
    rows = _made_up_rows(program)
    try:
        moments = gather_moments(program, free, rows)
        if _error(program, plain, rows) > _LARGEST_ERROR:
            plan = {**plan, **dict.fromkeys(free, EXTRA)}
    except IndexError:  # a made-up integer went on to index a table
        return plain
    return _PriorQuantiser(method, moments)(plan)
