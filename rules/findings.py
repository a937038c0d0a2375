"""Findings, one for each cause."""

import re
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
    """Joins a rule's findings on one source line, or, with no line, at nodes whose names differ only in numbers."""
    groups: dict[tuple[Any, ...], list[Finding]] = {}
    for finding in findings:
        place = finding.places[0] if finding.places else Location()
        where = (
            place.line
            if place.line and finding.rule != "forbidden"
            else (re.sub(r"\d+", "", place.scope), finding.message)
        )
        groups.setdefault((finding.rule, finding.waiver, place.file, place.line, where), []).append(finding)
    return [
        replace(group[0], places=tuple(dict.fromkeys(place for finding in group for place in finding.places)))
        for group in groups.values()
    ]
