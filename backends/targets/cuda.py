"""NVIDIA GPUs. LLVM gives PTX, ptxas turns that into a cubin of SASS, and both forms are audited."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from llvmlite import binding, ir

from icosa.backends.audit.opcodes import COUNTED, AllowList, Audit
from icosa.backends.codegen import nvptx
from icosa.backends.codegen.device import emit_device
from icosa.backends.codegen.places import Plan
from icosa.backends.runtime.binary import Binary
from icosa.backends.targets import nvidia
from icosa.backends.targets.target import Architecture, Target

_PTX = AllowList(
    floating=r".*\.(b?f|tf)(16|32|64).* call.*",
    multiplier=r"(mul|mad|div|rem|dp[24]a|w?g?mma).*",
    allowed=r"""(abs|add|sub|neg|and|x?or|not|min|max|sh[lrf]|bf[ei]|prmt|clz|popc|cvta?|mov|selp|setp|ld|st|shfl)\..*
        redux\.sync\.(add|min|max)\.s32 vote\.sync\.ballot\.b32 (atom|red)\.[\w.]*add\.u32 bar\.sync bra(\.uni)? ret""",
    plain_multiply=r"(mul|mad)\.(lo|hi|wide)\.[su](32|64)",
)
_SASS = AllowList(
    allowed=r"""U?(IADD3?|VIADD|VIADDMNMX|V?IMNMX3?|IABS|ISETP|LEA|P?LOP3|SHF|SGXT|BMSK|PRMT|FLO|POPC|SEL|MOV|LDCU?)(\..*)?
        (LD[GSL]|ST[GSL]|BAR|BRA|BSSY|BSYNC|BREAK|WARPSYNC|ENDCOLLECTIVE|YIELD|EXIT|NOP|DEPBAR|SHFL|VOTEU?)(\..*)?
        (C?REDUX|ATOM[GS]|REDG?)\.?(?!.*F(16|32|64)).*
        (CS2U?R|S2U?R|P2R|R2P|R2UR|UP2UR|CALL\.REL|RET\.REL|BPT\.TRAP)(\..*)?""",
    multiplier=r"U?(IMAD|IMUL|IDP|[IBH]G?MMA).*",
    floating=r"([FDH]|MUFU|I2F).*",
    plain_multiply=r"U?IMAD.*",
)


def audit_ptx(text: str) -> Audit:
    audit = Audit("PTX", allow_list=_PTX)
    for statement in re.split(r"[;{}]|^[$\w]+:", re.sub(r"//.*", "", text), flags=re.MULTILINE):
        if found := re.match(r"\s*(?:@!?%\w+\s+)?([a-z][\w.]*)(?:\s|$)", statement):
            audit.add(found[1], _PTX.verdict(found[1]))
    return audit


def _sass_instructions(text: str) -> Iterator[tuple[str, str]]:
    """The opcode and operands of each instruction in nvdisasm's listing."""
    for found in re.finditer(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([^\s;]+)([^;]*);", text, re.MULTILINE):
        yield found[1], found[2]


def _only_shifts(opcode: str, operands: str) -> bool:
    """ptxas writes moves, adds and shifts as an IMAD by zero or a power of two, and loads constants with HFMA2."""
    factors = [x.strip() for x in operands.split(",")[1:] if not re.fullmatch(r"\s*U?P\w", x)][:2]
    if opcode.startswith("HFMA2"):
        return factors == ["-RZ", "RZ"]
    sizes = (x.lstrip("-") for x in factors) if opcode.startswith(("IMAD", "UIMAD")) else ()
    return any(re.fullmatch(r"U?RZ|0x[1248]0*", size) for size in sizes)


def audit_sass(text: str) -> Audit:
    audit = Audit("SASS", allow_list=_SASS)
    for opcode, operands in _sass_instructions(text):
        audit.add(opcode, COUNTED if _only_shifts(opcode, operands) else _SASS.verdict(opcode))
    return audit


class Cuda(Architecture):
    name = "nvptx64"
    elf_machine = 190
    # At any higher level LLVM forms addresses with mul.wide. ptxas does the optimising.
    llvm_options: ClassVar[dict[str, Any]] = {"features": "+ptx70", "opt": 0}

    def triple(self, exported: bool) -> str:
        return "nvptx64-nvidia-cuda"

    def assemble(self, machine: binding.TargetMachine, module: binding.ModuleRef) -> bytes:
        return str(machine.emit_assembly(module)).encode()

    def build(self, target: Target, plan: Plan, threads: int) -> Binary:
        module = ir.Module()
        launches, arena_size = emit_device(module, target.isa, plan)
        return Binary(target.generate(str(module)), plan.constants.content(), arena_size, launches)

    def audit(self, code: bytes, target: Target) -> tuple[bytes, list[Audit]]:
        """If ptxas's optimiser puts a multiply into code that had none, the code is assembled again without it."""
        cubin = nvidia.assemble(code, target.name)
        ptx, sass = audit_ptx(code.decode()), self.audit_elf(cubin)
        if sass.violations and not ptx.violations:
            cubin = nvidia.assemble(code, target.name, optimise=False)
            sass = self.audit_elf(cubin)
        return cubin, [ptx, sass]

    def audit_elf(self, content: bytes) -> Audit:
        return audit_sass(nvidia.disassemble(content))

    def report_name(self, target: Target) -> str:
        return "cuda"


PTX = Cuda()


def gpu_target(name: str) -> Target:
    """For whatever a device or a PTX file calls its architecture, listed or not: all of them run the same PTX."""
    return Target(name, PTX, "sm_80", kernels="cuda", isa=nvptx.ISA)


TARGETS = tuple(map(gpu_target, ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")))
