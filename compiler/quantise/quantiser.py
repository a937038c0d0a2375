"""Snaps a program's weights, one map at a time, at the precisions that are asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from icosa import progress
from icosa.geometry.icosian.snap import Snap, SnappedMap
from icosa.ir.encodings.encoding import Encoding
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node
from icosa.ir.types import Array
from icosa.quantise.basis import Basis, Channels, channel_shifts, longest_run
from icosa.quantise.sites import Site, by_node
from icosa.quantise.weights import (
    EXACT,
    EXTRA,
    FULL,
    LEVELS,
    PAIR,
    EncodedLevel,
    Exact,
    Level,
    Quantised,
    Reading,
    Snapper,
    quantise,
)

AUTO = "auto"
_LONG_ROW = 64  # blocks
type Plan = Mapping[Site, Level]


def levels_of(site: Site) -> list[Level]:
    """The precisions that `auto` may give a site, from the fewest bits."""
    return [*LEVELS.values(), EXTRA, *[EXACT] * site.may_be_exact]


@dataclass(frozen=True)
class Method:
    """What the user asked of the quantiser."""

    precision: str = AUTO
    snap: Snap = field(default_factory=Snap)
    activations: str = "integer"

    def __post_init__(self) -> None:
        if self.precision not in (AUTO, *LEVELS):
            raise IcosaError(f"precision is one of {', '.join([AUTO, *LEVELS])}, not {self.precision!r}")
        if self.is_variant and self.precision not in (AUTO, PAIR.name):
            raise IcosaError(
                f"precision {self.precision} takes no other snap, mantissa bits or activations: those vary the pair"
            )

    @property
    def is_variant(self) -> bool:
        """Whether it is a variant of the pair for comparison, which is served with no change of basis."""
        return self.snap != Snap() or self.activations != "integer"

    def fixed_level(self, site: Site) -> Level | None:
        """The precision of a site, unless it is left to be chosen."""
        if self.precision != AUTO:
            return LEVELS[self.precision]
        if self.is_variant or site.is_on_alphabet:
            return PAIR
        return EXACT if site.is_classical else None

    def coarsest_plan(self, sites: list[Site]) -> Plan:
        return {site: self.fixed_level(site) or PAIR for site in sites}

    def safe_plan(self, sites: list[Site]) -> Plan:
        """The plan for when nothing can be measured."""
        return {site: self.fixed_level(site) or FULL for site in sites}

    def finest_plan(self, sites: list[Site]) -> Plan:
        return {site: self.fixed_level(site) or levels_of(site)[-1] for site in sites}


class Quantiser:
    """Snaps each block by itself, in a basis that the weights alone suggest. It remembers what it has made."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self._made: dict[tuple[Site, str], Quantised] = {}

    def _mean_squares(self, site: Site) -> Array | None:
        """The mean square of each group's inputs, `[groups, fan_in, 4]`, if that is known."""
        return None

    def _should_mix(self, site: Site, channels: Channels, mixed: Basis, level: EncodedLevel) -> bool:
        """In a long row, one value can be so far above the rest that 11 bits are too few. Mixing spreads it out."""
        return level is not PAIR and site.fan_in >= _LONG_ROW

    def _basis(self, site: Site, level: EncodedLevel) -> Basis:
        if not site.is_static:
            return Basis()
        channels = Channels.of(site.array, site.route, site.input_blocks, site.components, self._mean_squares(site))
        mixed = Basis(channel_shifts(channels), longest_run(site.route, site.input_blocks))
        may_mix = mixed.run > 1 and bool(site.maps) and not site.wants_groups_apart
        return mixed if may_mix and self._should_mix(site, channels, mixed, level) else Basis(mixed.shifts)

    def _is_wide(self, site: Site, basis: Basis, level: EncodedLevel) -> bool:
        return level.parts > 1 and basis.run == 1 and site.reads_exact_values and site.keeps_small_values

    def _reading(self, site: Site, level: EncodedLevel) -> Reading:
        if self.method.is_variant or site.is_on_alphabet:
            return Reading()
        basis = self._basis(site, level)
        return Reading(basis, rounded=True, wide=self._is_wide(site, basis, level), by_group=site.wants_groups_apart)

    def _plain_snap(self, encoding: Encoding, weights: Array) -> SnappedMap:
        return encoding.snap(weights, self.method.snap)

    def _feedback_snap(self, hessian: Array | None, scales: int, passes: int) -> Snapper:
        """A snap with error feedback, or the plain one for a map that has no Hessian."""
        if hessian is None:
            return self._plain_snap
        return lambda encoding, weights: encoding.calibrated_snap(weights, hessian, self.method.snap, scales, passes)

    def _last_snap(self, site: Site, basis: Basis, level: EncodedLevel) -> Snapper:
        return self._plain_snap

    def _make(self, site: Site, level: Level) -> Quantised:
        if not isinstance(level, EncodedLevel):
            return Exact(site.weights)
        reading = self._reading(site, level)
        last_snap = self._last_snap(site, reading.basis, level)
        return quantise(site.array, site.route, level, reading, self._plain_snap, last_snap)

    def keep_only(self, plan: Plan) -> None:
        """Frees the weights that were made for other plans."""
        wanted = {(site, level.name) for site, level in plan.items()}
        self._made = {key: weights for key, weights in self._made.items() if key in wanted}

    def __call__(self, plan: Plan) -> dict[Node, Quantised]:
        """The weights of each site in the plan, under their nodes."""
        missing = [(site, level) for site, level in plan.items() if (site, level.name) not in self._made]
        missing.sort(key=lambda job: -job[0].blocks)  # the largest temporaries come while least else is held
        for site, level in progress.tracked(missing, "snapping weights", lambda job: job[0].blocks):
            self._made[site, level.name] = self._make(site, level)
        snaps: dict[Node, Quantised] = {}
        for site, level in plan.items():
            snaps |= by_node(site, self._made[site, level.name])
        return snaps
