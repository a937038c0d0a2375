"""The targets, and the way from a served program to machine code for each. Each architecture has a file here."""

from dataclasses import replace

from llvmlite import binding

from icosa.backends.codegen.host import HELPED_BLOCKS, SHARED_BLOCKS
from icosa.backends.codegen.places import Plan
from icosa.backends.kernels.maps import MapKernel, blocks_read
from icosa.backends.kernels.registry import kernel_for
from icosa.backends.runtime.binary import Binary
from icosa.backends.runtime.engine import Records
from icosa.backends.schedule.flat import Flattened
from icosa.backends.schedule.stages import TILE, Stages
from icosa.backends.schedule.steps import Schedule
from icosa.backends.targets import aarch64, cuda, llvm, riscv, x86
from icosa.backends.targets.cuda import PTX, gpu_target
from icosa.backends.targets.target import Architecture, CpuArchitecture, Target
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS

__all__ = [
    "PTX",
    "TARGETS",
    "Target",
    "build",
    "elf_architecture",
    "find_target",
    "gpu_target",
    "host_targets",
    "planned",
]

# Each architecture lists its fastest target first.
TARGETS: dict[str, Target] = {
    target.name: target for module in (x86, aarch64, riscv, cuda) for target in module.TARGETS
}


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise IcosaError(f"there is no target {name!r}: choose from {', '.join(TARGETS)}")
    return TARGETS[name.lower()]


def host_targets() -> list[Target]:
    """The CPU targets that this machine can run, the fastest first."""
    native = [target for target in TARGETS.values() if target.architecture.is_host]
    if not native:
        raise IcosaError(f"there is no CPU target for {llvm.host_architecture()}: use the reference backend")
    return [target for target in native if all(binding.get_host_cpu_features().get(need) for need in target.needs)]


def elf_architecture(content: bytes) -> Architecture:
    """The architecture that an ELF file's header names."""
    known = {target.architecture.elf_machine: target.architecture for target in TARGETS.values()}
    machine = int.from_bytes(content[18:20], "little")
    if machine not in known:
        raise IcosaError(f"this object file is not for any of {', '.join(x.name for x in known.values())}")
    return known[machine]


def planned(program: Program, target: Target, threads: int = 1, in_tiles: bool = False) -> Plan:
    """The program's schedule, with a kernel for each map. `in_tiles` is for a CPU that takes many tokens at a time."""

    def kernel(node: Node) -> MapKernel:
        threads_share_a_row = (in_tiles or node.shape[0] < threads) and blocks_read(node) >= SHARED_BLOCKS
        rows = max(node.shape[0], TILE) if in_tiles else None
        return kernel_for(node, target.kernels, threads if threads_share_a_row else 1, rows)

    schedule = Schedule(program, Flattened(program, kernel))
    return Plan(schedule, Records.of(program), Stages(schedule) if in_tiles else None)


def build(program: Program, target: Target, threads: int = 1) -> Binary:
    """The code that this process runs. `threads` may share a stream's wide maps."""
    if sum(blocks_read(x) for x in program.nodes if x.op in MAPS) < HELPED_BLOCKS:
        threads = 1
    in_tiles = isinstance(target.architecture, CpuArchitecture) and any(x.op == "value_sum" for x in program.nodes)
    binary = target.architecture.build(target, planned(program, target, threads, in_tiles), threads)
    return replace(binary, work=sum(blocks_read(x) if x.op in MAPS else x.size // 4 for x in program.nodes if x.inputs))
