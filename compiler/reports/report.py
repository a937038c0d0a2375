"""The base of what every verb returns. A report prints as text, and gives the same facts as JSON."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from icosa.ir.errors import IcosaError, printable
from icosa.reports.formatting import common_path, counted
from icosa.rules.catalogue import RULES
from icosa.rules.findings import Finding
from icosa.rules.policy import refuses
from icosa.rules.sarif import to_sarif


def _finding_lines(finding: Finding) -> Iterator[str]:
    yield f"{'waived' if finding.waiver else finding.severity}[{finding.decision} {finding.rule}]: {finding.message}"
    if places := finding.places:
        place = replace(places[0], scope=common_path([place.scope for place in places]))
        repeats = f"  ({len(places)} places)" if len(places) > 1 else ""
        yield f"  --> {place}{repeats}"
        if place.code:
            yield f"   |  {place.code}"
    if finding.note:
        yield f"   = {finding.note}"
    if finding.waiver:
        yield f"   = waived: {finding.waiver}"
    else:
        yield f"   = help: {RULES[finding.rule].help}; see `icosa explain {finding.rule}`"
    yield ""


def tally_recorded(findings: list[dict[str, Any]]) -> str:
    """Counts findings by severity, given as a manifest records them: "1 error, 2 warnings"."""
    kinds = Counter("waiver" if finding["waiver"] else finding["severity"] for finding in findings)
    return ", ".join(counted(count, kind) for kind, count in sorted(kinds.items())) or "no findings"


def tally(findings: list[Finding]) -> str:
    return tally_recorded([finding.to_json() for finding in findings])


class Report(ABC):
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not refuses(self.findings)

    @abstractmethod
    def summary(self) -> Iterator[str]: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]: ...

    def to_json(self) -> dict[str, Any]:
        return self.facts() | {"findings": [finding.to_json() for finding in self.findings]}

    def to_sarif(self) -> dict[str, Any]:
        return to_sarif(self.findings)

    def __str__(self) -> str:
        lines = [line for finding in self.findings for line in _finding_lines(finding)]
        return "\n".join(map(printable, [*lines, *self.summary()]))


class RuleError(IcosaError):
    """A rule or a bar failed. `report` holds every finding."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report
