"""The verb `export`. Nothing is written until it has passed the audit, and no export uses a multiplier."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from icosa.backends import targets
from icosa.backends.runtime.engine import Records
from icosa.commands import outputs
from icosa.ir.artifact import files
from icosa.ir.artifact.container import Artifact
from icosa.ir.errors import IcosaError, printable
from icosa.reports.audit_report import AuditReport
from icosa.reports.report import RuleError
from icosa.serving.machine_code import audit_code

FORMS = ("onnx", "object", "ptx", "cubin")
_Exported = tuple[dict[Path, bytes], AuditReport, dict[str, Any]]


class ExportReport(AuditReport):
    def __init__(self, audited: AuditReport, sizes: dict[Path, int], needs: dict[str, Any]) -> None:
        super().__init__(audited.target, audited.audits)
        self.sizes, self.needs = sizes, needs

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"files": {str(path): size for path, size in self.sizes.items()}} | self.needs

    def summary(self) -> Iterator[str]:
        yield from (printable(f"{path}: {size:,} bytes") for path, size in self.sizes.items())
        for kind in ("flash", "ram"):
            if parts := self.needs.get(kind):
                listed = ", ".join(f"{size:,} of {part}" for part, size in parts.items())
                yield f"{kind.replace('ram', 'RAM')}: {sum(parts.values()):,} bytes ({listed})"
        yield from super().summary()


def _target(form: str, name: str | None) -> targets.Target:
    wanted = [x.name for x in targets.TARGETS.values() if (x.architecture == targets.PTX) == (form != "object")]
    if name is None and form == "object":
        return targets.host_targets()[0]
    if name is None or name.lower() not in wanted:
        problem = f"{form} needs a target" if name is None else f"there is no target {name!r} for {form}"
        raise IcosaError(f"{problem}: choose from {', '.join(wanted)}")
    return targets.find_target(name)


def _onnx(artifact: Artifact, output: Path) -> _Exported:
    from icosa.backends.exporters.onnx_audit import audit_onnx
    from icosa.backends.exporters.onnx_model import to_onnx

    content = to_onnx(artifact)
    return {output: content}, AuditReport("exported", [audit_onnx(content)]), {}


def _object(artifact: Artifact, output: Path, target: targets.Target, name: str) -> _Exported:
    from icosa.backends.exporters.c_header import identifier, to_header
    from icosa.backends.exporters.c_object import to_object

    if output.suffix.lower() == ".h":
        raise IcosaError(f"{output} is where the header goes: name the object file, such as {output.stem}.o")
    name = identifier(name)
    content, work_words = to_object(artifact.program, target, name, f"icosa {json.dumps(artifact.manifest)}")
    header = to_header(artifact.program, artifact.manifest, target.name, name, work_words)
    file, state_words = target.object_file(content), Records.of(artifact.program).states.size
    needs = {
        "name": name,
        "flash": {"code": file.code_bytes, "weights and tables": file.contents.loaded_bytes - file.code_bytes},
        "ram": {"state": 4 * state_words, "working memory": 4 * work_words, "stack": file.stack_bytes},
    }
    return {output: content, output.with_suffix(".h"): header.encode()}, audit_code(content, target)[1], needs


def _cuda(artifact: Artifact, output: Path, target: targets.Target, form: str) -> _Exported:
    from icosa.backends.exporters.ptx_module import to_ptx

    text, description = to_ptx(artifact.program, artifact.manifest, target)
    cubin, report = audit_code(text, target)
    return {output: text if form == "ptx" else cubin}, report, description


def export(
    artifact: files.PathLike,
    output: files.PathLike,
    *,
    to: str,
    target: str | None = None,
    name: str | None = None,
    force: bool = False,
) -> ExportReport:
    """Writes the served program as `onnx`, `object`, `ptx` or `cubin`.

    An object comes with a header beside it. Its C names start with `name`, which by default is the output's stem.
    `force` lets it replace a file that is not an export of the same form.
    """
    form, path = to.lower(), Path(output)
    if form not in FORMS:
        raise IcosaError(f"there is no export {to!r}: choose from {', '.join(FORMS)}")
    if (target and form == "onnx") or (name and form != "object"):
        raise IcosaError(f"{form} takes no {'target' if target and form == 'onnx' else 'name'}")
    if not path.name:
        raise IcosaError(f"cannot write {output}: it is not a regular file")
    loaded = Artifact.load(artifact)
    if form == "onnx":
        contents, report, needs = _onnx(loaded, path)
    elif form == "object":
        contents, report, needs = _object(loaded, path, _target(form, target), name or path.stem)
    else:
        contents, report, needs = _cuda(loaded, path, _target(form, target), form)
    if not report.ok:
        raise RuleError(report)
    for written in contents:
        outputs.check_place(written, [artifact])
        outputs.check_kind(written, outputs.EXPORTS[form] if written == path else outputs.HEADER, force)
    files.write_together(contents)
    return ExportReport(report, {written: len(content) for written, content in contents.items()}, needs)
