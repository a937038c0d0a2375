"""A CPU's object file as instructions, and the memory that it needs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from icosa.backends.audit import object_formats
from icosa.backends.audit.object_formats import CodeSection, Contents
from icosa.ir.errors import IcosaError

X86, ARM, RISCV, CUBIN = "x86_64", "aarch64", "riscv32", "cubin"
_MACHINES = {62: X86, 183: ARM, 243: RISCV, 190: CUBIN}
_CAPSTONE = {X86: ("X86", "64"), ARM: ("ARM64", "ARM"), RISCV: ("RISCV", "RISCV32")}
_DIRECT_TARGET = re.compile(r"#?(0x[0-9a-f]+|\d+)")
_RED_ZONE = 128  # bytes that x86-64 code may use below its stack pointer


class Instruction(NamedTuple):
    opcode: str
    operands: str
    leaves: bool  # whether it is a call or jump that may lead anywhere but to this file's code


def _leaves(section: CodeSection, jump: range, operands: str) -> bool:
    """A jump's target is a register, or else what its relocation names, or else the offset that it holds."""
    if not (target := _DIRECT_TARGET.fullmatch(operands)):
        return True
    if relocated := [section.reaches_code[offset] for offset in jump if offset in section.reaches_code]:
        return not all(relocated)
    return int(target[1], 0) >= len(section.content)


@dataclass(frozen=True)
class ObjectFile:
    content: bytes
    architecture: str

    @staticmethod
    def of_elf(content: bytes) -> ObjectFile:
        if not (architecture := _MACHINES.get(int.from_bytes(content[18:20], "little"))):
            raise IcosaError("this object file is not for x86-64, AArch64, RISC-V or CUDA")
        return ObjectFile(content, architecture)

    @cached_property
    def contents(self) -> Contents:
        return object_formats.read(self.content)

    def instructions(self) -> Iterator[Instruction]:
        """Bytes that do not decode appear as an unknown opcode."""
        import capstone

        family, mode = _CAPSTONE[self.architecture]
        disassembler = capstone.Cs(getattr(capstone, f"CS_ARCH_{family}"), getattr(capstone, f"CS_MODE_{mode}"))
        disassembler.skipdata = True
        for section in self.contents.code:
            for offset, size, opcode, operands in disassembler.disasm_lite(section.content, 0):
                jumps = opcode in ("call", "jmp", "bl", "b")
                yield Instruction(opcode, operands, jumps and _leaves(section, range(offset, offset + size), operands))

    @property
    def code_bytes(self) -> int:
        return sum(len(section.content) for section in self.contents.code)

    @property
    def stack_bytes(self) -> int:
        """An upper bound: the sum of every function's frame, since none is recursive."""
        total, constants = _RED_ZONE * (self.architecture == X86), dict[str, int]()
        for opcode, operands, _ in self.instructions():
            first, *rest = re.split(r", *", operands)
            numbers = [int(x, 0) for x in re.findall(r"(?<!\w)-?(?:0x[0-9a-f]+|\d+)\b", operands)]
            if opcode == "push" or (opcode, self.architecture) == ("ret", X86):
                total += 8
            elif opcode == "lui":  # RISC-V builds a large frame's size in a register
                constants[first] = numbers[0] << 12
            elif first in ("sp", "rsp") and opcode == "sub":
                total += numbers[0] << sum(numbers[1:]) if numbers else constants[rest[-1]] + (1 << 11)
            elif first == "rsp" and opcode == "and":
                total += 64
            elif numbers and numbers[-1] < 0 and ((opcode, first) == ("addi", "sp") or re.search(r"\[sp.*!", operands)):
                total -= numbers[-1]
        return total
