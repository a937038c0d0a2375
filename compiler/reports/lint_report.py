"""What `lint` returns: the findings, and a table of the model's maps."""

import re
from collections.abc import Iterator
from typing import Any

from icosa.ir import usage
from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS
from icosa.reports.formatting import common_path, table_lines, weights_text
from icosa.reports.report import Report, tally
from icosa.rules.findings import Finding
from icosa.rules.sums.density import counts_blocks


def _describe_map(node: Node) -> dict[str, Any]:
    weights, attributes = node.weights, node.attributes
    return {
        "place": node.location.scope or weights.name,
        "kind": "quaternion" if attributes["components"] == 4 else "real",
        "route": attributes["route"],
        "fan_in": f"{attributes['fan_in']} {'blocks' if counts_blocks(node) else 'channels'}",
        "weights_read": usage.elements_read(node, weights) * usage.scalars(weights),
    }


def _map_table(maps: list[dict[str, Any]]) -> Iterator[str]:
    """One row for maps that are alike and whose paths differ only in numbers."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for place, *facts in map(dict.values, maps):
        groups.setdefault((re.sub(r"\d+", "", place), *facts), []).append(place)
    rows: list[tuple[str, ...]] = [("map", "count", "kind", "route", "fan-in", "weights read")]
    rows += [(common_path(places), str(len(places)), *key[1:-1], f"{key[-1]:,}") for key, places in groups.items()]
    return table_lines(rows, (1, 5))


class LintReport(Report):
    def __init__(self, policy: str, findings: list[Finding], program: Program) -> None:
        self.policy, self.findings, self.weights = policy, findings, usage.weight_counts(program)
        self.maps = [_describe_map(node) for node in program.nodes if node.op in MAPS]

    def facts(self) -> dict[str, Any]:
        return {"policy": self.policy, "weights": self.weights, "maps": self.maps}

    def summary(self) -> Iterator[str]:
        yield from _map_table(self.maps)
        yield f"{tally(self.findings)} under policy {self.policy}"
        if self.weights["stored"]:
            yield f"weights read per step: {weights_text(self.weights)}"
