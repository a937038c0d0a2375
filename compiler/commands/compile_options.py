"""What `compile` is asked to do: its options, checked, with the files that they name loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from icosa.frontend.source import Source
from icosa.geometry.icosian.snap import Snap
from icosa.ir.errors import IcosaError
from icosa.ir.ports import Interface, Layout
from icosa.ir.types import Shape
from icosa.lowering.maps import ACTIVATIONS
from icosa.measure.rows import Data, DataLike
from icosa.quantise.quantiser import Method
from icosa.rules import sheet as sheets
from icosa.rules.policy import Policy
from icosa.serving.sampler import allows_softmax
from icosa.serving.text import Text


@dataclass(frozen=True)
class Datasets:
    held_out: Data | None  # measures the export gap
    calibration: Data | None  # fits the snap
    fresh: Data | None  # played no part in any choice, and gives a second figure
    may_split: bool  # whether part of `held_out` may be set aside for calibration

    @property
    def shapes(self) -> Mapping[str, Shape]:
        """The inputs' shapes, which fix the model's dynamic axes."""
        return next((part.shapes for part in (self.held_out, self.calibration, self.fresh) if part), {})

    @property
    def can_measure(self) -> bool:
        return bool(self.held_out or self.fresh)

    def laid_out(self, layout: Layout) -> Datasets:
        held_out, calibration, fresh = (x and x.laid_out(layout) for x in (self.held_out, self.calibration, self.fresh))
        return replace(self, held_out=held_out, calibration=calibration, fresh=fresh)

    def divided(self, interface: Interface) -> tuple[Data | None, Data | None, dict[str, Any] | None]:
        """The rows to calibrate on, those left for measuring, and the manifest's record of where the first are from."""
        if self.calibration:
            if any(self.calibration.overlaps(part, interface) for part in (self.held_out, self.fresh) if part):
                raise IcosaError("calibration rows are among the held-out rows: keep them apart, or give only --data")
            return self.calibration, self.held_out, {"sha256": self.calibration.sha256(), "split": False}
        if self.held_out and self.may_split:
            seen, rest = self.held_out.split(interface)
            if seen:
                return seen, rest, {"sha256": self.held_out.sha256(), "split": True}
        return None, self.held_out, None


@dataclass(frozen=True)
class Options:
    policy: Policy
    strict: bool
    sheet: sheets.Sheet | None
    text: Text
    method: Method
    backend: str

    @property
    def bar(self) -> Mapping[str, float]:
        return self.sheet.bar if self.sheet else self.policy.bar

    @property
    def allows_softmax(self) -> bool:
        return allows_softmax(self.policy.decisions)

    @property
    def allows_multiplier(self) -> bool:
        return "multiplier-at-serving" not in self.policy.severities


def choose_method(precision: str, snap: str, mantissa_bits: int, activations: str) -> Method:
    if activations not in ACTIVATIONS:
        raise IcosaError(f"activations are {' or '.join(ACTIVATIONS)}, not {activations!r}")
    try:
        return Method(precision, Snap(snap, mantissa_bits), activations)
    except ValueError as error:
        raise IcosaError(str(error)) from None


def _load_data(given: DataLike | None, role: str, options: Options, model: Source) -> Data | None:
    """Loads the data given, or else the file that the sheet names for that role."""
    source = given
    if given is None and options.sheet:
        source = options.sheet.data_file(role)
    if source is None or (isinstance(source, str) and source in (sheets.SPLIT, sheets.NONE)):
        return None
    return Data.load(source, options.text, model)


def _may_split(calibration: DataLike | None, options: Options) -> bool:
    if calibration is not None:
        return isinstance(calibration, str) and calibration == sheets.SPLIT
    if options.sheet and options.sheet.fields["data.calibration"] == sheets.NONE:
        return False
    return options.method.snap.method == "nearest"


def load_datasets(
    options: Options, source: Source, data: DataLike | None, calibration: DataLike | None, fresh: DataLike | None
) -> Datasets:
    return Datasets(
        held_out=_load_data(data, "evaluation", options, source),
        calibration=_load_data(calibration, "calibration", options, source),
        fresh=_load_data(fresh, "fresh", options, source),
        may_split=_may_split(calibration, options),
    )
