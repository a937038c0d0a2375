"""Where a sum starts to count as dense."""

from collections.abc import Mapping
from typing import NamedTuple


class Threshold(NamedTuple):
    terms: float
    share: float

    @staticmethod
    def of(settings: Mapping[str, float]) -> Threshold:
        return Threshold(settings["dense-terms"], settings["dense-share"])

    def is_dense(self, terms: int, part: int, whole: int) -> bool:
        """For an output of `terms` real terms that reads `part` of its source's `whole` channels."""
        return terms > self.terms and part > 1 and part > self.share * whole

    def reach(self, part: int, whole: int, unit: str) -> str:
        amount = f"all {whole}" if part == whole else f"{part} of the {whole}"
        return f"an output sums over {amount} {unit}, where {int(self.share * whole)} would be lawful"
