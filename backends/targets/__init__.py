"""The targets, and the way from a served program to machine code for each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from llvmlite import binding, ir

from icosa.backends.audit.objects import ARM, RISCV, X86
from icosa.backends.codegen import nvptx
from icosa.backends.codegen.code import Code, Isa
from icosa.backends.codegen.device import emit_device
from icosa.backends.codegen.host import HELPED_BLOCKS, LARGEST_FRAME, SHARED_BLOCKS, emit_host
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.step import Plan
from icosa.backends.kernels.block_kernel import cuda_kernel
from icosa.backends.kernels.maps import MapKernel, blocks_read
from icosa.backends.kernels.neon import NeonKernel, NeonMachine
from icosa.backends.kernels.packed import PackedKernel
from icosa.backends.kernels.x86 import Avx2Kernel, X86Machine, avx512_kernel
from icosa.backends.runtime.binary import Binary
from icosa.backends.runtime.engine import Records
from icosa.backends.schedule.flat import Flattened
from icosa.backends.schedule.steps import Schedule
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS

PTX = "nvptx64"
_V3 = ("avx", "avx2", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_GPUS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    cpu: str
    machine: Callable[[Code], Machine] = Machine
    kernel: Callable[[Node, int], MapKernel] = lambda node, _: PackedKernel(node)  # given the threads that share a row
    needs: tuple[str, ...] = ()  # features of the host
    isa: Isa = field(default_factory=Isa)

    def multiplying(self) -> Target:
        """The same target, with products by its multiplier if it has one."""
        return self if self.architecture == RISCV else replace(self, isa=replace(self.isa, multiplies=True))


TARGETS = {
    target.name: target
    for target in (  # on each architecture, the fastest first
        Target("x86-64-v4", X86, "x86-64-v4", lambda code: X86Machine(code, 16, 2), avx512_kernel, _V4),
        Target("x86-64-v3", X86, "x86-64-v3", lambda code: X86Machine(code, 8, 4), Avx2Kernel, _V3),
        Target("x86-64", X86, "x86-64", lambda code: X86Machine(code, 1, 1)),
        Target("aarch64", ARM, "generic", lambda code: NeonMachine(code, 16), NeonKernel),
        Target("rv32i", RISCV, "generic-rv32", isa=Isa(32, 32, counts_zeros=False)),
        *(Target(name, PTX, "sm_80", kernel=cuda_kernel, isa=nvptx.ISA) for name in _GPUS),
    )
}


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise IcosaError(f"there is no target {name!r}: choose from {', '.join(TARGETS)}")
    return TARGETS[name.lower()]


def gpu_target(name: str) -> Target:
    """For whatever a device or a PTX file calls its architecture, listed or not: all of them run the same PTX."""
    return replace(TARGETS[_GPUS[0]], name=name)


def _host_architecture() -> str:
    """This process's own, which under emulation is not the machine's."""
    name = str(binding.get_process_triple()).partition("-")[0]
    return ARM if name == "arm64" else name


def host_targets() -> list[Target]:
    """The CPU targets that this machine can run, the fastest first."""
    native = [target for target in TARGETS.values() if target.architecture == _host_architecture()]
    if not native:
        raise IcosaError(f"there is no CPU target for {_host_architecture()}: use the reference backend")
    return [target for target in native if all(binding.get_host_cpu_features().get(need) for need in target.needs)]


def triple(target: Target, exported: bool = False) -> str:
    """Code for this process follows the host system's conventions. Any other CPU code is ELF."""
    if target.architecture == PTX:
        return "nvptx64-nvidia-cuda"
    if target.architecture == RISCV:
        return "riscv32-unknown-elf"
    native = target.architecture == _host_architecture() and not exported
    return str(binding.get_process_triple()) if native else f"{target.architecture}-unknown-linux-gnu"


def target_machine(target: Target, exported: bool = False) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    create = binding.Target.from_triple(triple(target, exported)).create_target_machine
    if target.architecture == PTX:
        # At any higher level LLVM forms addresses with mul.wide. ptxas does the optimising.
        return create(target.cpu, "+ptx70", opt=0)
    if target.architecture == RISCV:  # for bare metal, where code is not relocated
        return create(target.cpu, codemodel="small")
    features = "+reserve-x18" if target.architecture == ARM else ""  # Android, Apple and Windows own that register
    return create(target.cpu, features, opt=2, reloc="pic", codemodel="small")


def generate(text: str, target: Target, exported: bool = False) -> bytes:
    """Machine code for LLVM IR. Only passes that cannot turn shifts and adds into a multiply are run."""
    machine = target_machine(target, exported)
    attributes = '"min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins" "no-jump-tables"="true"'
    attributes += f' "stack-probe-size"="{LARGEST_FRAME}"'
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


def planned(program: Program, target: Target, threads: int = 1) -> Plan:
    def kernel(node: Node) -> MapKernel:
        return target.kernel(node, threads if node.shape[0] < threads and blocks_read(node) >= SHARED_BLOCKS else 1)

    return Plan(Schedule(program, Flattened(program, kernel)), Records.of(program))


def build(program: Program, target: Target, threads: int = 1) -> Binary:
    """The code that this process runs. `threads` may share a stream's wide maps."""
    threads = threads if sum(blocks_read(x) for x in program.nodes if x.op in MAPS) >= HELPED_BLOCKS else 1
    module, plan = ir.Module(), planned(program, target, threads)
    if target.architecture == PTX:
        launches, arena_size = emit_device(module, target.isa, plan)
        return Binary(generate(str(module), target), plan.constants.content(), arena_size, launches)
    isa = replace(target.isa, grows_stack="windows" in triple(target))
    team = emit_host(module, isa, plan, target.machine, threads)
    return Binary(generate(str(module), target), plan.constants.content(), team.arena_size, helped=bool(team.jobs))
