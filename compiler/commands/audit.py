"""The verb `audit`, on an artifact or on a file that was exported from one."""

import re

from icosa.backends import targets
from icosa.backends.audit.object_formats import ELF
from icosa.ir.artifact import files
from icosa.ir.artifact.container import Artifact, is_artifact
from icosa.ir.errors import IcosaError
from icosa.reports.audit_report import AuditReport
from icosa.serving.machine_code import allowed_target, audit_code

_ONNX_START = b"\x08"  # the field that holds its IR version


def _exported(content: bytes, target: str | None) -> AuditReport | None:
    if content[: 1 << 12].count(b".target sm_"):
        named = re.findall(rb"\.target (sm_\w+)", content)[0].decode()
        chosen = targets.find_target(target) if target else targets.gpu_target(named)
        if chosen.architecture != targets.PTX:
            raise IcosaError(f"PTX is not for {target}")
        return audit_code(content, chosen)[1]
    if not content.startswith((ELF, _ONNX_START)):
        return None
    if target:
        raise IcosaError("an exported file has its own target: give none")
    if content.startswith(_ONNX_START):
        from icosa.backends.exporters.onnx_audit import audit_onnx

        return AuditReport("exported", [audit_onnx(content)])
    architecture = targets.elf_architecture(content)
    return AuditReport(architecture.name, [architecture.audit_elf(content)])


def audit(path: files.PathLike, target: str | None = None) -> AuditReport:
    """Checks every instruction of an exported file, or of an artifact built afresh for `target` or for this CPU."""
    if not is_artifact(path) and (report := _exported(files.read_bytes(path), target)):
        return report
    chosen, artifact = targets.find_target(target) if target else targets.host_targets()[0], Artifact.load(path)
    chosen = allowed_target(artifact, chosen)
    return audit_code(targets.build(artifact.program, chosen).code, chosen)[1]
