"""What a training audit returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from icosa.reports.formatting import counted
from icosa.reports.report import Report, tally
from icosa.rules.findings import Finding


@dataclass
class TrainingReport(Report):
    policy: str
    findings: list[Finding]
    ops: int
    forward: int  # multiply-adds
    backward: int

    def facts(self) -> dict[str, Any]:
        return {
            "policy": self.policy,
            "ops": self.ops,
            "multiply_adds": {"forward": self.forward, "backward": self.backward},
        }

    def summary(self) -> Iterator[str]:
        yield f"{tally(self.findings)} under policy {self.policy}, in {counted(self.ops, 'op')} of training;"
        yield f"multiply-adds in matrix products: {self.forward:,} forward, {self.backward:,} backward"
