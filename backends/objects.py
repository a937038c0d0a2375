"""Reading a CPU's object file: its instructions, its symbols and its sizes."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llvmlite import binding

from icosa.ir.errors import IcosaError

X86, ARM, RISCV, CUBIN = "x86_64", "aarch64", "riscv32", "cubin"
ELF = b"\x7fELF"
_MACHINES = {62: X86, 183: ARM, 243: RISCV, 190: CUBIN}
_CAPSTONE = {X86: ("X86", "64"), ARM: ("ARM64", "ARM"), RISCV: ("RISCV", "RISCV32")}
_SYMBOLS, _NO_BITS, _ALLOCATED, _CODE = 2, 8, 2, 4  # two types of section, and two of their flags
_RED_ZONE = 128  # bytes that x86-64 code may use below its stack pointer


class _Section(NamedTuple):
    kind: int
    flags: int
    content: bytes
    link: int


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
    def _sections(self) -> list[_Section]:
        """Of an ELF file. LLVM's reader gives no flags, and ends the process on a damaged file."""
        header, entry = ("<40xQ10xHH", "<4xIQ8xQQI") if self.content[4] == 2 else ("<32xI10xHH", "<4xII4xIII")
        try:
            start, size, count = struct.unpack_from(header, self.content)
            found = [struct.unpack_from(entry, self.content, start + size * number) for number in range(count)]
        except struct.error, OverflowError:
            raise IcosaError("this object file is truncated or damaged") from None
        return [_Section(kind, flags, self.content[at : at + size], link) for kind, flags, at, size, link in found]

    def _code(self) -> list[bytes]:
        if not self.content.startswith(ELF):  # it was just built for this process, on macOS or Windows
            file = binding.ObjectFileRef.from_data(self.content)
            return [section.data() for section in file.sections() if section.is_text()]
        if not (code := [x.content for x in self._sections if x.flags & _CODE and x.content]):
            raise IcosaError("this object file has no code")
        return code

    def instructions(self) -> Iterator[tuple[int, int, str, str]]:
        """Each one's address, size, opcode and operands. Bytes that do not decode appear as an unknown opcode."""
        import capstone

        family, mode = _CAPSTONE[self.architecture]
        disassembler = capstone.Cs(getattr(capstone, f"CS_ARCH_{family}"), getattr(capstone, f"CS_MODE_{mode}"))
        disassembler.skipdata = True
        for code in self._code():
            yield from disassembler.disasm_lite(code, 0)

    def undefined_symbols(self) -> Iterator[str]:
        layout = struct.Struct("<I2xH16x" if self.content[4] == 2 else "<I10xH")  # a name and its section
        for table in (x for x in (self._sections if self.content.startswith(ELF) else ()) if x.kind == _SYMBOLS):
            if len(table.content) % layout.size or table.link >= len(self._sections):
                raise IcosaError("this object file is truncated or damaged")
            for name, home in layout.iter_unpack(table.content):
                if name and not home:
                    yield self._sections[table.link].content[name:].partition(b"\0")[0].decode(errors="replace")

    @property
    def code_bytes(self) -> int:
        return sum(map(len, self._code()))

    @property
    def flash_bytes(self) -> int:
        return sum(len(x.content) for x in self._sections if x.flags & _ALLOCATED and x.kind != _NO_BITS)

    @property
    def stack_bytes(self) -> int:
        """An upper bound: the sum of every function's frame, since none is recursive."""
        total, constants = _RED_ZONE * (self.architecture == X86), dict[str, int]()
        for _, _, opcode, operands in self.instructions():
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
