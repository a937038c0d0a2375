"""Findings, one for each cause."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from icosa.ir.types import Location
from icosa.rules.catalogue import POLICY, RULES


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


def _cause(finding: Finding) -> tuple[Any, ...]:
    place = finding.places[0] if finding.places else Location()
    if finding.decision in ("D11", "D30", POLICY) or not finding.places:  # the message names the cause
        return finding.message, place.line or re.sub(r"\d+", "", place.scope)
    return (place.line or re.sub(r"all \d+|\d+( of the \d+)?", "", f"{place.scope} {finding.message}"),)


def _joined(group: list[Finding]) -> Finding:
    first, places = group[0], tuple(dict.fromkeys(place for finding in group for place in finding.places))
    differ = any(finding.message != first.message for finding in group)
    return replace(first, places=places, message=first.message + " (in the first of several)" * differ)


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Joins a rule's findings on one source line, or, with no line, at nodes whose names differ only in numbers."""
    groups: dict[tuple[Any, ...], list[Finding]] = {}
    for finding in findings:
        files = [place.file for place in finding.places[:1]]
        groups.setdefault((finding.rule, finding.waiver, *files, *_cause(finding)), []).append(finding)
    return list(map(_joined, groups.values()))
