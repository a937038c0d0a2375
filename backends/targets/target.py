"""What an architecture must supply, and a target: one processor of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from llvmlite import binding, ir

from icosa.backends.audit.objects import InstructionSet, ObjectFile, audit_object
from icosa.backends.audit.opcodes import Audit
from icosa.backends.codegen.code import Code, Isa
from icosa.backends.codegen.host import emit_host
from icosa.backends.codegen.machine import Machine
from icosa.backends.codegen.places import Plan
from icosa.backends.kernels.registry import PORTABLE
from icosa.backends.runtime.binary import Binary
from icosa.backends.targets import llvm


class Architecture(ABC):
    """How code for an instruction set is generated and audited."""

    name: ClassVar[str]  # the first part of its triple
    aliases: ClassVar[tuple[str, ...]] = ()  # what other systems' triples call it
    elf_machine: ClassVar[int]  # e_machine in an ELF header
    llvm_options: ClassVar[dict[str, Any]]  # for llvmlite's create_target_machine
    has_multiplier: ClassVar[bool] = True

    @property
    def is_host(self) -> bool:
        return llvm.host_architecture() in (self.name, *self.aliases)

    @abstractmethod
    def triple(self, exported: bool) -> str: ...

    @abstractmethod
    def assemble(self, machine: binding.TargetMachine, module: binding.ModuleRef) -> bytes:
        """LLVM's output for a module."""

    @abstractmethod
    def build(self, target: Target, plan: Plan, threads: int) -> Binary: ...

    @abstractmethod
    def audit(self, code: bytes, target: Target) -> tuple[bytes, list[Audit]]:
        """Takes what `assemble` gave. Gives the code in the form that is loaded, and an audit of each form."""

    @abstractmethod
    def audit_elf(self, content: bytes) -> Audit:
        """Audits an exported ELF file."""

    def report_name(self, target: Target) -> str:
        """What reports call a target. Targets that run the same code may share a name."""
        return target.name


class CpuArchitecture(Architecture, InstructionSet):
    """Its code is an object file, which LIEF reads and capstone disassembles."""

    def triple(self, exported: bool) -> str:
        """Code for this process follows the host system's conventions. Any other code is ELF."""
        return str(binding.get_process_triple()) if self.is_host and not exported else f"{self.name}-unknown-linux-gnu"

    def assemble(self, machine: binding.TargetMachine, module: binding.ModuleRef) -> bytes:
        return bytes(machine.emit_object(module))

    def build(self, target: Target, plan: Plan, threads: int) -> Binary:
        module, isa = ir.Module(), replace(target.isa, grows_stack="windows" in target.triple())
        team = emit_host(module, isa, plan, target.machine, threads)
        return Binary(target.generate(str(module)), plan.constants.content(), team.end, helped=bool(team.jobs))

    def audit(self, code: bytes, target: Target) -> tuple[bytes, list[Audit]]:
        return code, [audit_object(ObjectFile(code, self))]

    def audit_elf(self, content: bytes) -> Audit:
        return audit_object(ObjectFile(content, self))


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Architecture
    cpu: str  # LLVM's name for it
    machine: Callable[[Code], Machine] = Machine
    kernels: str = PORTABLE  # its family of map kernels in kernels/registry.py
    needs: tuple[str, ...] = ()  # the features that a host must have to run it
    isa: Isa = field(default_factory=Isa)

    def multiplying(self) -> Target:
        """The same target, with products by its multiplier if it has one."""
        return replace(self, isa=replace(self.isa, multiplies=self.architecture.has_multiplier))

    def triple(self, exported: bool = False) -> str:
        return self.architecture.triple(exported)

    def llvm_machine(self, exported: bool = False) -> binding.TargetMachine:
        return llvm.target_machine(self.triple(exported), self.cpu, self.architecture.llvm_options)

    def generate(self, text: str, exported: bool = False) -> bytes:
        """Machine code, or PTX, for the text of an LLVM module."""
        machine = self.llvm_machine(exported)
        return self.architecture.assemble(machine, llvm.optimised(text, machine))

    def object_file(self, content: bytes) -> ObjectFile:
        """Reads an object file that was generated for this CPU."""
        assert isinstance(self.architecture, CpuArchitecture)
        return ObjectFile(content, self.architecture)
