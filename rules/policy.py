"""Policies: which rules bind and how severely, their thresholds, waivers, and the user's own rules."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from icosa.ir.types import Location
from icosa.rules.catalogue import ERROR, RULES
from icosa.rules.findings import Finding, grouped


@dataclass(frozen=True)
class Waiver:
    rule: str
    reason: str
    path: str = ""  # a module path or pattern, which covers its children; empty covers everything
    origin: Location = field(default_factory=Location)

    def covers(self, finding: Finding) -> bool:
        scope = finding.places[0].scope if finding.places else ""
        within = not self.path or fnmatchcase(scope, self.path) or fnmatchcase(scope, f"{self.path}[./]*")
        return within and finding.rule == self.rule


@dataclass
class Policy:
    name: str
    severities: dict[str, str] = field(default_factory=dict)  # a rule that is off is absent
    settings: dict[str, float] = field(default_factory=dict)
    waivers: list[Waiver] = field(default_factory=list)
    forbidden: dict[tuple[str, str], str] = field(default_factory=dict)  # ("op" or "dtype", lower-case name): reason
    limits: dict[str, float] = field(default_factory=dict)

    @property
    def decisions(self) -> list[str]:
        """The decisions (D11, D23, ...) for which this policy enforces every rule."""
        partial = {rule.decision for rule in RULES.values() if rule.name not in self.severities}
        return sorted({rule.decision for rule in RULES.values() if rule.decision[0] == "D"} - partial)

    @property
    def bar(self) -> dict[str, float]:
        return {
            name.removeprefix("bar-").replace("-", "_"): value
            for name, value in self.settings.items()
            if name.startswith("bar-")
        }

    def forbidden_uses(self, uses: Iterable[tuple[str, str, Location]]) -> Iterator[Finding]:
        """Checks the `forbid` statements."""
        for kind, name, place in uses if self.forbidden else ():
            if (reason := self.forbidden.get((kind, name.lower()))) is not None:
                yield Finding("forbidden", f"the policy forbids the {kind} {name.lower()}", (place,), reason)

    def over_limit(self, name: str, size: int, where: str = "") -> Iterator[Finding]:
        """Checks one `limit` statement, if the policy has it. `where` names the target that the size depends on."""
        if name in self.limits and size > self.limits[name]:
            yield Finding(
                "over-limit", f"{name} is {size:,}{where}, over the policy's limit of {self.limits[name]:,.0f}"
            )

    def judge(self, findings: Iterable[Finding], checked: Collection[str] = ()) -> list[Finding]:
        """Keeps the enforced findings, groups them, and applies severities and waivers.

        Reports unused waivers of `checked` rules.
        """
        binding, used = [], set()
        for finding in findings:
            waivers = [waiver for waiver in self.waivers if waiver.covers(finding)]
            used.update(waivers)
            binding.append(replace(finding, waiver=waivers[-1].reason) if waivers else finding)
        for waiver in self.waivers:
            if waiver not in used and waiver.rule in checked and waiver.rule in self.severities:
                message = f"the waiver of {waiver.rule}{f' at {waiver.path}' * bool(waiver.path)} matches no finding"
                binding.append(Finding("unused-waiver", message, (waiver.origin,) if waiver.origin.file else ()))
        return [replace(x, severity=self.severities[x.rule]) for x in grouped(binding) if x.rule in self.severities]


def refuses(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == ERROR and not finding.waiver for finding in findings)


def status(findings: list[Finding]) -> str:
    """The status of an artifact with these findings."""
    if refuses(findings):
        return "refused"
    if any(finding.waiver for finding in findings):
        return "waived"
    return "candidate" if findings else "released"
