"""x86-64, at three levels: AVX-512, AVX2 and the baseline."""

from collections.abc import Iterable
from typing import Any, ClassVar

from icosa.backends.audit.objects import Instruction
from icosa.backends.audit.opcodes import AllowList
from icosa.backends.kernels.x86 import X86Machine
from icosa.backends.targets.target import CpuArchitecture, Target

_ALLOW_LIST = AllowList(
    allowed=r"""mov(abs|zx|sx|sxd|be)? cdqe? cwde cqo lea push pop xchg nop ret call j[a-z]{1,3} cmov[a-z]{1,3}
        set[a-z]{1,3} add adc sub sbb inc dec neg not andn? x?or cmp test bt[crs]? bs[fr] bswap [lt]zcnt popcnt bextr
        bzhi bls(i|r|msk) s[ah][lr]x? sh[lr]d ro[lr]x? vzeroupper k(mov|andn?|x?n?or|not|(or)?test|shift[lr])[bwdq]
        kunpck(bw|wd|dq) v?mov(d|q|dq[au](8|16|32|64)?) v?p(add|sub)(u?s)?[bwdq] v?p(abs|sign|avg)[bwdq]
        v?p(min|max)[su][bwdq] v?p(andn?|x?or)[dq]? vpternlog[dq] v?ps(ll|rl|ra)v?([wdq]|dq) vpro[lr]v?[dq]
        v?pcmp(eq|gt|lt|le|neq|nlt|nle)?u?[bwdq] v?ptest vptestn?m[bwdq] vplzcnt[dq] v?pmov[sz]x[bwd][wdq]
        vpmov(u?s)?[wdq][bwd] vpmov([bwdq]2m|m2[bwdq]) v?pmovmskb v?pack[su]s(wb|dw) v?punpck[lh](bw|wd|dq|qdq)
        v?pshuf(b|d|[lh]w) v?palignr valign[dq] v?pblend(w|d|vb|m[bwdq]) vperm([it]2)?[wdq] vperm2i128
        v?p(insr|extr)[bwdq] v(insert|extract|broadcast|shuf)i(128|(32|64)x[248]) vpbroadcast[bwdq]
        vp(expand|compress|gather[dq]|maskmov)[dq] prefetcht0 pause lock.cmpxchg""",
    counted=r"""v?mov([aulh]p[sd]|s[sd]|ddup|s[lh]dup|lhps|hlps|mskp[sd]) v?(andn?|x?or|shuf|unpck[lh]|blend[vm]?)p[sd]
        v(test|maskmov)p[sd] vbroadcasts[sd] vperm(il|[it]2)?p[sd] vperm2f128 v?(insert|extract)ps
        v(insert|extract|broadcast|shuf)f(128|(32|64)x[248])""",
    multiplier=r"i?mulx? i?div v?p(mul|madd|dp|clmul).* tdp.*",
    floating=r"f.* v?cvt.* .*[ps][sdh]",
    plain_multiply=r"i?mulx? v?pmul(u?dq|l[dq])",
)
_RED_ZONE = 128  # bytes that code may use below its stack pointer
_MOST_ALIGNMENT = 64  # bytes that aligning the stack pointer can take
_V3 = ("avx", "avx2", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


class X86(CpuArchitecture):
    name = "x86_64"
    elf_machine = 62
    llvm_options: ClassVar[dict[str, Any]] = {"opt": 2, "reloc": "pic", "codemodel": "small"}
    allow_list = _ALLOW_LIST
    capstone = "X86", "64"
    jumps = "call", "jmp"

    def stack_bytes(self, instructions: Iterable[Instruction]) -> int:
        total = _RED_ZONE
        for instruction in instructions:
            match instruction.opcode, instruction.fields[0]:
                case "push" | "ret", _:  # each `ret` stands for its function's return address
                    total += 8
                case "sub", "rsp":
                    total += instruction.numbers[0]
                case "and", "rsp":
                    total += _MOST_ALIGNMENT
        return total


_X86 = X86()
TARGETS = (
    Target("x86-64-v4", _X86, "x86-64-v4", lambda code: X86Machine(code, 16, 2), kernels="avx512", needs=_V4),
    Target("x86-64-v3", _X86, "x86-64-v3", lambda code: X86Machine(code, 8, 4), kernels="avx2", needs=_V3),
    Target("x86-64", _X86, "x86-64", lambda code: X86Machine(code, 1, 1)),
)
