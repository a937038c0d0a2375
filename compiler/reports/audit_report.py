"""What `audit` and `export` return: the instructions found in each form of the machine code."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from icosa.reports.formatting import counted
from icosa.reports.report import Report
from icosa.rules.findings import Finding
from icosa.rules.policy_file import load_policy

if TYPE_CHECKING:
    from icosa.backends.audit.opcodes import Audit


class AuditReport(Report):
    def __init__(self, target: str, audits: list[Audit]) -> None:
        self.target, self.audits = target, audits
        self.findings = load_policy().judge(
            Finding(rule, f"the {audit.form} for {target} has {count} of {opcode}")
            for audit in audits
            for (rule, opcode), count in audit.violations.items()
        )

    def facts(self) -> dict[str, Any]:
        forms = {x.form: {"instructions": x.instructions, "counted": dict(x.counted)} for x in self.audits}
        return {"target": self.target, "code": forms}

    def summary(self) -> Iterator[str]:
        for audit in self.audits:
            verdict = "FAILED" if audit.violations else "no float, multiply, divide or library call"
            if audit.multiplies and not audit.violations:
                verdict = f"no float, divide or library call; {audit.multiplies:,} multiply, as the policy allows"
            yield f"{self.target} {audit.form}: {counted(audit.instructions, 'instruction')}, {verdict}"
            if audit.counted:
                yield "  only moving or shifting bits: " + ", ".join(
                    f"{n} {op}" for op, n in audit.counted.most_common()
                )
