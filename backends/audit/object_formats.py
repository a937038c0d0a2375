"""Reads ELF, Mach-O and COFF object files into one form, with LIEF. It is slow to import, so only an audit loads it."""

import io
from typing import Any, NamedTuple

from icosa.ir.errors import IcosaError

ELF, _MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"  # how each starts; COFF has no such mark
_COFF_EXECUTABLE = 0x2000_0000  # IMAGE_SCN_MEM_EXECUTE


class CodeSection(NamedTuple):
    content: bytes
    reaches_code: dict[int, bool]  # by each relocation's offset: whether a jump through it lands in this file's code


class Contents(NamedTuple):
    code: list[CodeSection]
    undefined: list[str]  # the symbols that another file would have to supply
    loaded_bytes: int  # of code and data


def _place(section: Any) -> tuple[int, int]:
    """Tells sections apart. LIEF's own `==` reads both in full, which is slow for each of many relocations."""
    return section.offset, section.size


def _elf(file: Any) -> Contents:
    loaded = [x for x in file.sections if x.has(x.FLAGS.ALLOC) and x.type != x.TYPE.NOBITS]
    code = {
        index: CodeSection(bytes(x.content), {}) for index, x in enumerate(file.sections) if x.has(x.FLAGS.EXECINSTR)
    }
    places = {index: _place(file.sections[index]) for index in code}
    for relocation in file.object_relocations:
        for index, section in code.items():
            if relocation.has_section and _place(relocation.section) == places[index]:
                section.reaches_code[relocation.address] = relocation.has_symbol and relocation.symbol.shndx in code
    undefined = [symbol.name for symbol in file.symbols if symbol.name and not symbol.shndx]
    return Contents(list(code.values()), undefined, sum(x.size for x in loaded))


def _mach_o(file: Any) -> Contents:
    code = {number: x for number, x in enumerate(file.sections, 1) if x.has(x.FLAGS.SOME_INSTRUCTIONS)}

    def relocations(section: Any) -> dict[int, bool]:
        """A jump's relocation always names a symbol, but LIEF leaves out symbol 0. Its addresses are file offsets."""
        return {
            x.address - x.section.offset: (x.symbol if x.has_symbol else file.symbols[0]).numberof_sections in code
            for x in section.relocations
        }

    undefined = [symbol.name for symbol in file.symbols if not symbol.numberof_sections]
    sections = [CodeSection(bytes(x.content), relocations(x)) for x in code.values()]
    return Contents(sections, undefined, sum(x.size for x in file.sections))


def _coff(file: Any) -> Contents:
    code = {number: x for number, x in enumerate(file.sections, 1) if x.characteristics & _COFF_EXECUTABLE}
    sections = [
        CodeSection(bytes(section.content), {x.address: x.symbol.section_idx in code for x in section.relocations})
        for section in code.values()
    ]
    undefined = [symbol.name for symbol in file.symbols if not symbol.section_idx]
    return Contents(sections, undefined, sum(x.size for x in file.sections))


def read(content: bytes) -> Contents:
    import lief

    parse: Any
    if content.startswith(ELF):
        parse, convert = lief.ELF.parse, _elf
    else:
        parse, convert = (lief.parse, _mach_o) if content.startswith(_MACH_O) else (lief.COFF.parse, _coff)
    with lief.logging.level_scope(lief.logging.LEVEL.OFF):
        file = parse(io.BytesIO(content))
        if file is None or not len(file.sections):
            raise IcosaError("this object file is truncated or damaged")
        contents = convert(file)
    if not any(section.content for section in contents.code):
        raise IcosaError("this object file has no code")
    return contents
