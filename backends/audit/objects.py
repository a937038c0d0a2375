"""Disassembles a CPU's object file, and proves that it has no float arithmetic, multiply, divide or library call."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from icosa.backends.audit import object_formats
from icosa.backends.audit.object_formats import CodeSection, Contents
from icosa.backends.audit.opcodes import FLOAT, AllowList, Audit

_DIRECT_TARGET = re.compile(r"#?(0x[0-9a-f]+|\d+)")


class Instruction(NamedTuple):
    opcode: str
    operands: str
    leaves: bool  # whether it is a call or jump that may lead anywhere but to this file's code

    @property
    def fields(self) -> list[str]:
        """The operands, one by one."""
        return re.split(r", *", self.operands)

    @property
    def numbers(self) -> list[int]:
        """The immediate values among the operands."""
        return [int(x, 0) for x in re.findall(r"(?<!\w)-?(?:0x[0-9a-f]+|\d+)\b", self.operands)]


class InstructionSet(ABC):
    """What the audit needs to know of a CPU architecture."""

    allow_list: ClassVar[AllowList]
    capstone: ClassVar[tuple[str, str]]  # the names of its CS_ARCH_ and CS_MODE_ constants
    jumps: ClassVar[tuple[str, ...]] = ()  # opcodes whose only operand is a target, which must lie in the file

    def verdicts(self, instructions: Iterable[Instruction]) -> Iterator[str]:
        """One for each instruction. Override it where a verdict depends on earlier instructions."""
        return (self.allow_list.verdict(instruction.opcode) for instruction in instructions)

    @abstractmethod
    def stack_bytes(self, instructions: Iterable[Instruction]) -> int:
        """An upper bound: the sum of every function's frame, since none is recursive."""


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
    instruction_set: InstructionSet

    @cached_property
    def contents(self) -> Contents:
        return object_formats.read(self.content)

    def instructions(self) -> Iterator[Instruction]:
        """Bytes that do not decode appear as an unknown opcode."""
        import capstone

        family, mode = self.instruction_set.capstone
        disassembler = capstone.Cs(getattr(capstone, f"CS_ARCH_{family}"), getattr(capstone, f"CS_MODE_{mode}"))
        disassembler.skipdata = True
        for section in self.contents.code:
            for offset, size, opcode, operands in disassembler.disasm_lite(section.content, 0):
                jumps = opcode in self.instruction_set.jumps
                yield Instruction(opcode, operands, jumps and _leaves(section, range(offset, offset + size), operands))

    @property
    def code_bytes(self) -> int:
        return sum(len(section.content) for section in self.contents.code)

    @property
    def stack_bytes(self) -> int:
        return self.instruction_set.stack_bytes(self.instructions())


def audit_object(file: ObjectFile) -> Audit:
    audit = Audit("machine code", allow_list=file.instruction_set.allow_list)
    instructions = list(file.instructions())
    for instruction, verdict in zip(instructions, file.instruction_set.verdicts(instructions), strict=True):
        audit.add(instruction.opcode, FLOAT if instruction.leaves else verdict)
    audit.violations.update((FLOAT, f"a reference to {name}") for name in file.contents.undefined)
    return audit
