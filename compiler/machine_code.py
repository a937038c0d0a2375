"""Builds an artifact's machine code, audits it, and starts an engine on it. No code runs before it passes."""

from dataclasses import replace

from icosa.backends import cache, nvidia, targets
from icosa.backends.audit import Audit, audit_object, audit_ptx, audit_sass
from icosa.backends.engine import Engine
from icosa.backends.targets import PTX, Binary, Target
from icosa.ir.artifact import Artifact
from icosa.ir.errors import IcosaError
from icosa.ir.files import PathLike
from icosa.reports import AuditReport, RuleError

BACKENDS = ("cpu", "cuda", "reference")
MAX_THREADS = 1024


def _built(artifact: Artifact, target: Target) -> tuple[Binary, AuditReport]:
    binary = targets.build(artifact.program, target)
    audits: list[Audit]
    if target.architecture == PTX:
        cubin = nvidia.assemble(binary.code, target.name)
        audits = [audit_ptx(binary.code.decode()), audit_sass(nvidia.disassemble(cubin))]
        binary = replace(binary, code=cubin)
    else:
        audits = [audit_object(binary.code, target.architecture)]
    return binary, AuditReport(target.name, audits)


def audit(artifact: PathLike, target: str | None = None) -> AuditReport:
    """Builds the artifact afresh for `target` (by default this CPU), and checks every instruction."""
    chosen = targets.find_target(target) if target else targets.host_targets()[0]
    return _built(Artifact.load(artifact), chosen)[1]


def audited_binary(artifact: Artifact, target: Target) -> Binary:
    def make() -> Binary:
        binary, report = _built(artifact, target)
        if not report.ok:
            raise RuleError(report)
        return binary

    return cache.cached(f"{artifact.program_hash} {target.name}", make)


def start_engine(artifact: Artifact, backend: str, threads: int = 1, target: str | None = None) -> Engine:
    if not 1 <= threads <= MAX_THREADS:
        raise IcosaError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    if target and backend != "cpu":
        raise IcosaError("only the cpu backend takes a target")
    if backend == "cpu":
        from icosa.backends.cpu import Cpu

        runnable = targets.host_targets()
        chosen = targets.find_target(target) if target else runnable[0]
        if chosen not in runnable:
            raise IcosaError(f"this CPU cannot run {target}: choose from {', '.join(t.name for t in runnable)}")
        return Cpu(artifact.program, chosen, audited_binary(artifact, chosen), threads)
    if backend == "cuda":
        from icosa.runtime_cuda.driver import Device
        from icosa.runtime_cuda.engine import Cuda

        device = Device()
        chosen = replace(targets.TARGETS["sm_80"], name=device.architecture)
        return Cuda(artifact.program, audited_binary(artifact, chosen), device)
    if backend == "reference":
        from icosa.backends.reference import Reference

        return Reference(artifact.program)
    raise IcosaError(f"there is no backend {backend!r}: choose from {', '.join(BACKENDS)}")
