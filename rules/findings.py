"""Findings, one for each cause."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from icosa.ir.types import Location
from icosa.rules.catalogue import RULES


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    places: tuple[Location, ...] = ()
    note: str = ""
    severity: str = ""  # as the policy sets it
    waiver: str = ""  # the reason, if it is waived

    @property
    def decision(self) -> str:
        return RULES[self.rule].decision

    def to_json(self) -> dict[str, Any]:
        first = self.places[0] if self.places else Location()
        return {
            "decision": self.decision,
            "rule": self.rule,
            "severity": self.severity,
            "message": self.message,
            "file": first.file,
            "line": first.line,
            "places": [place.scope for place in self.places],
            "note": self.note,
            "help": RULES[self.rule].help,
            "waiver": self.waiver,
        }


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Joins findings that say the same of the same source line."""
    groups: dict[tuple[Any, ...], list[Finding]] = {}
    for finding in findings:
        line = [(place.file, place.line) for place in finding.places[:1]]
        groups.setdefault((finding.rule, finding.message, finding.note, *line), []).append(finding)
    return [
        replace(group[0], places=tuple(dict.fromkeys(place for finding in group for place in finding.places)))
        for group in groups.values()
    ]
