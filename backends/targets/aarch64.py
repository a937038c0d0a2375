"""64-bit Arm, with NEON."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from icosa.backends.audit.objects import Instruction
from icosa.backends.audit.opcodes import COUNTED, AllowList
from icosa.backends.kernels.neon import NeonMachine
from icosa.backends.targets.target import CpuArchitecture, Target

_ALLOW_LIST = AllowList(
    allowed=r"""mov[knzi]? ldu?r(s?[bhw])? stu?r[bh]? ldp(sw)? stp (add|sub|neg|and|bic|adc|sbc)s? or[rn] eo[rn] mvn
        c?cm[pn] tst ls[lr] asr ror extr clz rev(16|32)? [su]?bf(x|xil|iz|i|m) [su]xt[bhw] cs(el|inc|inv|neg|et|etm)
        c(inc|inv|neg) b(\.[a-z]{2})? bl [ct]bn?z ret nop adrp? dup prfu?m yield lda?x?r stl?x?r clrex
        ld[1-4]r? st[1-4] mvni tb[lx] cm(eq|g[et]|h[is]|l[et]|tst) b(sl|it|if) [su]sh(l|r|ll2?) [su]sra shl s[lr]i
        shrn2? xtn2? (zip|uzp|trn)[12] ext [su]mov [su](max|min)[pv]? abs add[pv] [su](add|sub)[lw]2? [su]addl[pv]
        [su]r?h(add|sub) [su]r(shr|sra|shl) [su]adalp [su]abdl?2? (add|sub)hn2? rev64 cnt
        shll2? rshrn2? r(add|sub)hn2? [su]abal?2? [su]q(add|sub|xtu?n2?|shl) rbit cls""",
    counted="fmov",
    multiplier=r"[su]?(mul|madd|msub|mneg|div|ml[as]|dot).*",
    floating=r"f.* [su]cvtf",
    plain_multiply=r"[su]?(mul|madd|ml[as])[lh]?2?",
)


class AArch64(CpuArchitecture):
    name = "aarch64"
    aliases = ("arm64",)
    elf_machine = 183
    # Android, Apple and Windows own the register x18.
    llvm_options: ClassVar[dict[str, Any]] = {
        "features": "+reserve-x18",
        "opt": 2,
        "reloc": "pic",
        "codemodel": "small",
    }
    allow_list = _ALLOW_LIST
    capstone = "ARM64", "ARM"
    jumps = "bl", "b"

    def verdicts(self, instructions: Iterable[Instruction]) -> Iterator[str]:
        """LLVM makes some integer constants by flipping the top bit of another one, with `fneg`."""
        last_writer: dict[str, str] = {}  # of each vector register
        for opcode, operands, _ in instructions:
            source = operands.rpartition(" ")[2].partition(".")[0]
            flips_constant = opcode == "fneg" and last_writer.get(source) in ("movi", "mvni")
            yield COUNTED if flips_constant else self.allow_list.verdict(opcode)
            last_writer[operands.partition(".")[0]] = opcode

    def stack_bytes(self, instructions: Iterable[Instruction]) -> int:
        total = 0
        for instruction in instructions:
            if (instruction.opcode, instruction.fields[0]) == ("sub", "sp"):
                size, *shift = instruction.numbers
                total += size << sum(shift)
            elif re.search(r"\[sp.*!", instruction.operands):  # a store that also moves the stack pointer
                total += max(-instruction.numbers[-1], 0)
        return total


TARGETS = (Target("aarch64", AArch64(), "generic", lambda code: NeonMachine(code, 16), kernels="neon"),)
