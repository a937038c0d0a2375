"""Policies: which rules bind, how severely, and which are waived."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from icosa.ir.errors import IcosaError
from icosa.rules.catalogue import ERROR, RULES, find_rule, select_rules
from icosa.rules.findings import Finding, grouped

_BUILT_IN = {
    "lawful": frozenset(RULES),
    "lawful-multiply": frozenset(RULES) - {"multiplier-at-serving"},
    "integer": frozenset(rule.name for rule in select_rules(["D11", "unverified", "export-gap"])),
}


@dataclass(frozen=True)
class Policy:
    name: str
    rules: frozenset[str]
    strict: bool = False
    waivers: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def named(name: str, strict: bool = False, waive: Iterable[str] = (), select: Iterable[str] = ()) -> "Policy":
        """A waiver is written `RULE:REASON`. `select` narrows the policy to some rules or decisions."""
        if name not in _BUILT_IN:
            raise IcosaError(f"there is no policy {name!r}: choose from {', '.join(_BUILT_IN)}")
        waivers = {}
        for waiver in waive:
            rule_name, _, reason = waiver.partition(":")
            rule = find_rule(rule_name.strip())
            if not rule.waivable:
                raise IcosaError(f"{rule.name} cannot be waived: there would be no integer program to serve")
            if not reason.strip():
                raise IcosaError(f"a waiver needs a reason: write {rule.name}:REASON")
            waivers[rule.name] = reason.strip()
        selected = {rule.name for rule in select_rules(list(select))}
        return Policy(name, _BUILT_IN[name] & (selected or set(RULES)), strict, waivers)

    @property
    def decisions(self) -> list[str]:
        """The decisions of which every rule binds."""
        partial = {rule.decision for rule in RULES.values() if rule.name not in self.rules}
        return sorted({rule.decision for rule in RULES.values()} - partial)

    def judge(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings that bind, grouped, with their severities and waivers."""
        return [
            replace(x, severity=ERROR if self.strict else RULES[x.rule].severity, waiver=self.waivers.get(x.rule, ""))
            for x in grouped(findings)
            if x.rule in self.rules
        ]


def refuses(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == ERROR and not finding.waiver for finding in findings)


def status(findings: list[Finding]) -> str:
    """Of an artifact with these findings."""
    if refuses(findings):
        return "refused"
    return "waived" if any(finding.waiver for finding in findings) else "candidate" if findings else "released"
