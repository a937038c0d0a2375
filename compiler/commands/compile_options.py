"""What `compile` is asked to do: its options, checked, with the files that they name loaded."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from icosa.geometry.icosian.snap import Snap
from icosa.ir.artifact import files
from icosa.ir.artifact.container import TOKENIZER
from icosa.ir.errors import IcosaError
from icosa.ir.types import Shape
from icosa.lowering.maps import ACTIVATIONS
from icosa.measure.rows import Data, DataLike
from icosa.rules import sheet as sheets
from icosa.rules.policy import Policy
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


@dataclass(frozen=True)
class Options:
    policy: Policy
    strict: bool
    sheet: sheets.Sheet | None
    text: Text
    snap: Snap
    activations: str
    backend: str

    @property
    def bar(self) -> Mapping[str, float]:
        return self.sheet.bar if self.sheet else self.policy.bar

    @property
    def allows_multiplier(self) -> bool:
        return "multiplier-at-serving" not in self.policy.severities


def choose_snap(method: str, mantissa_bits: int, activations: str) -> Snap:
    if activations not in ACTIVATIONS:
        raise IcosaError(f"activations are {' or '.join(ACTIVATIONS)}, not {activations!r}")
    try:
        return Snap(method, mantissa_bits)
    except ValueError as error:
        raise IcosaError(str(error)) from None


def load_tokenizer(model: Any, path: files.PathLike | None) -> Text:
    """Loads the file given, or else the one in the model's folder. With neither, text is read as bytes."""
    if path is None and isinstance(model, str | os.PathLike) and Path(model, TOKENIZER).is_file():
        path = Path(model, TOKENIZER)
    text = Text(np.frombuffer(files.read_text(path).encode(), np.uint8) if path else None)
    _ = text.tokenizer  # a file that is no tokenizer is refused now, and not at serving
    return text


def _load_data(given: DataLike | None, role: str, options: Options) -> Data | None:
    """Loads the data given, or else the file that the sheet names for that role."""
    source = given
    if given is None and options.sheet:
        source = options.sheet.data_file(role)
    if source is None or (isinstance(source, str) and source in (sheets.SPLIT, sheets.NONE)):
        return None
    return Data.load(source, options.text)


def _may_split(calibration: DataLike | None, options: Options) -> bool:
    if calibration is not None:
        return isinstance(calibration, str) and calibration == sheets.SPLIT
    if options.sheet and options.sheet.fields["data.calibration"] == sheets.NONE:
        return False
    return options.snap.method == "nearest"


def load_datasets(
    options: Options, data: DataLike | None, calibration: DataLike | None, fresh: DataLike | None
) -> Datasets:
    return Datasets(
        held_out=_load_data(data, "evaluation", options),
        calibration=_load_data(calibration, "calibration", options),
        fresh=_load_data(fresh, "fresh", options),
        may_split=_may_split(calibration, options),
    )
