"""`icosa lint`: reports every rule that a model breaks.

A model is an `.onnx`, `.pt2` or IR text file, a checkpoint folder, weights with a `factory`, or a `torch.nn.Module`
with `example_inputs`. A `.pt2` file can run code as it is loaded, so it needs `trust`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from icosa.frontend.source import Hints, open_source
from icosa.ir.artifact import files
from icosa.pipeline import Pipeline
from icosa.reports.lint_report import LintReport
from icosa.rules import sheet as sheets
from icosa.rules.catalogue import RULES
from icosa.rules.policy_file import load_policy

MODEL_RULES = [rule.name for rule in RULES.values() if rule.decision != "D37"]  # all but the rules on sheets and gaps


def listed(value: str | Iterable[str], separator: str | None = None) -> list[str]:
    """An option that may be given as one string or as several."""
    if not isinstance(value, str):
        return list(value)
    return value.split(separator) if separator else [value]


def lint(
    model: Any,
    example_inputs: Any = None,
    *,
    policy: files.PathLike = "lawful",
    select: str | Iterable[str] = (),
    sheet: files.PathLike | None = None,
    strict: bool = False,
    waive: str | Iterable[str] = (),
    factory: str | None = None,
    trust: bool = False,
    shape: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    max_length: int | None = None,
) -> LintReport:
    """Every finding of `policy`, in one run. D37 is judged only if there is a sheet."""
    rules = load_policy(policy, strict, listed(waive), listed(select, ","))
    registered = sheets.Sheet.load(sheet) if sheet else None
    source = open_source(model, example_inputs, factory, trust, Hints(shape, state, max_length))
    pipeline = Pipeline(source)
    findings = list(pipeline.findings(rules))
    if registered:
        findings += registered.findings(sheets.weights_hash(pipeline.judged), None)
    return LintReport(rules.name, rules.judge(findings, MODEL_RULES), pipeline.judged)
