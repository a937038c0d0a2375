"""32-bit RISC-V with no extensions, on bare metal."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from icosa.backends.audit.objects import Instruction
from icosa.backends.audit.opcodes import ALLOWED, AllowList
from icosa.backends.codegen.code import Isa
from icosa.backends.targets.target import CpuArchitecture, Target

_ALLOW_LIST = AllowList(
    allowed=r"""addi? sub neg lui auipc (and|x?or)i? not s(ll|rl|ra)i? slti?u? s(eq|ne|lt|gt)z l[bh]u? lw s[bhw] mv nop
        b(eq|ne|lt|ge|gt|le)[uz]? j(al)? ret""",
    multiplier=r"mul.* div.* rem.*",
    floating=r"f.* j(al)?r",
)
_MOST_ADDED = 1 << 11  # what an `addi` can add to the result of a `lui`


class RiscV32(CpuArchitecture):
    name = "riscv32"
    elf_machine = 243
    llvm_options: ClassVar[dict[str, Any]] = {"codemodel": "small"}  # bare-metal code is not relocated
    has_multiplier = False
    allow_list = _ALLOW_LIST
    capstone = "RISCV", "RISCV32"

    def triple(self, exported: bool) -> str:
        return "riscv32-unknown-elf"

    def verdicts(self, instructions: Iterable[Instruction]) -> Iterator[str]:
        """`auipc` and then `jalr` is the call of a symbol. Any other `jalr` could lead anywhere."""
        previous = ""
        for opcode, _, _ in instructions:
            yield ALLOWED if (previous, opcode) == ("auipc", "jalr") else self.allow_list.verdict(opcode)
            previous = opcode

    def stack_bytes(self, instructions: Iterable[Instruction]) -> int:
        total = 0
        constants: dict[str, int] = {}  # by register: a large frame's size is built in one
        for instruction in instructions:
            match instruction.opcode, instruction.fields:
                case "lui", [register, _]:
                    constants[register] = instruction.numbers[0] << 12
                case "sub", ["sp", _, register]:
                    total += constants[register] + _MOST_ADDED
                case "addi", ["sp", *_]:
                    total += max(-instruction.numbers[-1], 0)
        return total


TARGETS = (Target("rv32i", RiscV32(), "generic-rv32", isa=Isa(address_bits=32, index_bits=32, counts_zeros=False)),)
