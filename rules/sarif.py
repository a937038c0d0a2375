"""Findings as SARIF 2.1.0, which code-scanning services read."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from icosa.ir.types import Location
from icosa.rules.catalogue import RULES
from icosa.rules.findings import Finding


def _uri(place: Location) -> str:
    """A file's URI: relative to the working folder if it lies inside it, and otherwise its name alone."""
    path = Path(os.path.abspath(place.path or place.file))  # noqa: PTH100 (a link is not followed)
    return quote(path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else place.file)


def _result(finding: Finding) -> dict[str, Any]:
    text = f"{finding.message}{f' ({finding.note})' * bool(finding.note)}".replace("{", "{{").replace("}", "}}")
    result: dict[str, Any] = {"ruleId": finding.rule, "ruleIndex": list(RULES).index(finding.rule)}
    result |= {"level": finding.severity, "message": {"text": text.replace("[", "\\[").replace("]", "\\]")}}
    if finding.places:
        first = finding.places[0]
        physical = {"artifactLocation": {"uri": _uri(first)}} | (
            {"region": {"startLine": first.line}} if first.line else {}
        )
        logical = [{"fullyQualifiedName": scope} for scope in dict.fromkeys(x.scope for x in finding.places) if scope]
        result["locations"] = [{"physicalLocation": physical, "logicalLocations": logical}]
    if finding.waiver:
        result["suppressions"] = [{"kind": "external", "justification": finding.waiver}]
    return result


def to_sarif(findings: Iterable[Finding]) -> dict[str, Any]:
    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": f"{rule.decision} {rule.name}"},
            "fullDescription": {"text": rule.explanation},
            "help": {"text": rule.help, "markdown": rule.describe()},
        }
        for rule in RULES.values()
    ]
    run = {"tool": {"driver": {"name": "icosa", "rules": rules}}, "results": list(map(_result, findings))}
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
