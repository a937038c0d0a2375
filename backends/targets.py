"""The targets, and the way from a served program to machine code for each."""

import platform
import re
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import binding

from icosa.backends.emitter import nvptx
from icosa.backends.emitter.code import Code
from icosa.backends.emitter.entry import emit_program
from icosa.backends.emitter.machine import Machine
from icosa.backends.emitter.maps import MapKernel, ScalarKernel
from icosa.backends.emitter.x86 import Avx2Kernel, Avx512Kernel, X86Machine
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program

X86, ARM, PTX = "x86_64", "aarch64", "nvptx64"
_V3 = ("avx", "avx2", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str
    machine: Callable[[Code], Machine] = Machine
    kernel: Callable[[Node], MapKernel] = ScalarKernel
    needs: tuple[str, ...] = ()  # features of the host


TARGETS = {
    target.name: target
    for target in (  # on each architecture, the fastest first
        Target("x86-64-v4", X86, "x86-64-v4", lambda code: X86Machine(code, 16, 2), Avx512Kernel, _V4),
        Target("x86-64-v3", X86, "x86-64-v3", lambda code: X86Machine(code, 8, 4), Avx2Kernel, _V3),
        Target("x86-64", X86, "x86-64"),
        Target("aarch64", ARM, "generic"),
        *(Target(name, PTX, "sm_80", nvptx.Block) for name in ("sm_80", "sm_90")),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise IcosaError(f"there is no target {name!r}: choose from {', '.join(TARGETS)}")
    return TARGETS[name]


def _host_architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": X86, "arm64": ARM}.get(name, name)


def host_targets() -> list[Target]:
    """The CPU targets that this machine can run, the fastest first."""
    native = [target for target in TARGETS.values() if target.architecture == _host_architecture()]
    if not native:
        raise IcosaError(f"there is no CPU target for {platform.machine()}: use the reference backend")
    return [target for target in native if all(binding.get_host_cpu_features().get(need) for need in target.needs)]


@dataclass(frozen=True)
class Binary:
    """An object file, or PTX text, with the data that it reads and the words of working memory that it needs."""

    code: bytes
    constants: bytes
    arena_size: int


def target_machine(target: Target) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    if target.architecture == PTX:
        # At any higher level LLVM forms addresses with mul.wide. ptxas does the optimising.
        return binding.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(target.cpu, "+ptx70", opt=0)
    native = target.architecture == _host_architecture()
    triple = binding.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    return binding.Target.from_triple(triple).create_target_machine(target.cpu, opt=2, reloc="pic", codemodel="small")


def generate(text: str, target: Target) -> bytes:
    """Machine code for LLVM IR. Only passes that cannot turn shifts and adds into a multiply are run."""
    machine = target_machine(target)
    attributes = '"min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins" "no-jump-tables"="true"'
    module = binding.parse_assembly(re.sub(r"(?m)^(define .* nounwind)$", rf"\1 {attributes}", text))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_new_gvn_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=0)))
    return bytes(machine.emit_assembly(module).encode() if target.architecture == PTX else machine.emit_object(module))


def build(program: Program, target: Target) -> Binary:
    emitted = emit_program(program, target.machine, target.kernel, nvptx.GLOBAL if target.architecture == PTX else 0)
    return Binary(generate(str(emitted.module), target), emitted.constants, emitted.arena_size)
