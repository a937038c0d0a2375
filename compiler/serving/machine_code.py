"""Builds an artifact's machine code, audits it, and starts an engine on it. No code runs before it passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from icosa.backends import targets
from icosa.backends.runtime import cache
from icosa.backends.runtime.binary import Binary
from icosa.backends.runtime.engine import Engine
from icosa.backends.runtime.outline import outline
from icosa.backends.targets import Target, nvidia
from icosa.ir.artifact.container import Artifact
from icosa.ir.errors import IcosaError
from icosa.reports.audit_report import AuditReport
from icosa.reports.report import RuleError

if TYPE_CHECKING:
    from icosa.runtime_cuda.driver import Device

BACKENDS = ("cpu", "cuda", "reference")
MAX_THREADS = 1024


def allowed_target(artifact: Artifact, target: Target) -> Target:
    """The target, with its multiplier in use if the artifact's policy allows one."""
    return target.multiplying() if artifact.manifest.get("multiplier") else target


def audit_code(code: bytes, target: Target) -> tuple[bytes, AuditReport]:
    """Gives the code in the form that is loaded, which for PTX is a cubin, and the report of its audit."""
    code, audits = target.architecture.audit(code, target)
    return code, AuditReport(target.name, [x.with_multiplier() if target.isa.multiplies else x for x in audits])


def audited(key: str, target: Target, build: Callable[[], Binary]) -> Binary:
    """The code that `build` gives, once it has passed the audit. It is cached under `key` and the target."""

    def make() -> Binary:
        binary = build()
        code, report = audit_code(binary.code, target)
        if not report.ok:
            raise RuleError(report)
        return replace(binary, code=code)

    system = target.triple()  # one cache folder may be shared between systems, as with WSL or a container
    return cache.cached(f"{key} {target.name} {system} {target.isa}", make)


def audited_binary(artifact: Artifact, target: Target, threads: int = 1) -> Binary:
    target = allowed_target(artifact, target)
    key = f"{outline(artifact).program_hash} {threads}"
    return audited(key, target, lambda: targets.build(artifact.program, target, threads))


def _device() -> Device:
    from icosa.runtime_cuda.driver import Device

    device = Device()
    if device.release < (needed := nvidia.release()):
        raise IcosaError(f"the NVIDIA driver serves CUDA {device.release}, and ptxas needs {needed}: upgrade it")
    return device


def check_backend(backend: str) -> None:
    """Fails early if a backend cannot start, for a caller that has long work to do first."""
    if backend not in BACKENDS:
        raise IcosaError(f"there is no backend {backend!r}: choose from {', '.join(BACKENDS)}")
    if backend == "cuda":
        _device()


def cpu_target(name: str | None) -> Target:
    """The named target, which this CPU must be able to run, or else the fastest one that it can."""
    runnable = targets.host_targets()
    chosen = targets.find_target(name) if name else runnable[0]
    if chosen not in runnable:
        raise IcosaError(f"this CPU cannot run {name}: choose from {', '.join(t.name for t in runnable)}")
    return chosen


def start_engine(artifact: Artifact, backend: str, threads: int = 1, target: str | None = None) -> Engine:
    if not 1 <= threads <= MAX_THREADS:
        raise IcosaError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    if target and backend != "cpu":
        raise IcosaError("only the cpu backend takes a target")
    if backend == "cpu":
        from icosa.backends.runtime.cpu import Cpu, usable_threads

        chosen, threads = cpu_target(target), usable_threads(threads)
        return Cpu(outline(artifact).ports, chosen, audited_binary(artifact, chosen, threads), threads)
    if backend == "cuda":
        from icosa.runtime_cuda.engine import Cuda

        device = _device()
        chosen = targets.gpu_target(device.architecture)
        return Cuda(outline(artifact).ports, audited_binary(artifact, chosen), device)
    from icosa.backends.runtime.reference import Reference

    check_backend(backend)
    return Reference(artifact.program)
