"""Proves from machine code that a program has no float arithmetic, multiply, divide or library call.

Each instruction set has an allow-list. The other patterns only say why an instruction is not on it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from icosa.backends.audit.objects import ARM, RISCV, X86, ObjectFile

ALLOWED, COUNTED = "allowed", "counted"
FLOAT, MULTIPLIER, UNKNOWN = "float-at-serving", "multiplier-at-serving", "unverified"


def _patterns(**verdicts: str) -> list[tuple[str, re.Pattern[str]]]:
    names = {"allowed": ALLOWED, "counted": COUNTED, "floating": FLOAT, "multiplier": MULTIPLIER}
    return [(names[verdict], re.compile("|".join(pattern.split()))) for verdict, pattern in verdicts.items()]


_X86 = _patterns(
    allowed=r"""mov(abs|zx|sx|sxd|be)? cdqe? cwde cqo lea push pop xchg nop ret call j[a-z]{1,3} cmov[a-z]{1,3}
        set[a-z]{1,3} add adc sub sbb inc dec neg not andn? x?or cmp test bt[crs]? bs[fr] bswap [lt]zcnt popcnt bextr
        bzhi bls(i|r|msk) s[ah][lr]x? sh[lr]d ro[lr]x? vzeroupper k(mov|andn?|x?n?or|not|(or)?test|shift[lr])[bwdq]
        kunpck(bw|wd|dq) v?mov(d|q|dq[au](8|16|32|64)?) v?p(add|sub)(u?s)?[bwdq] v?p(abs|sign|avg)[bwdq]
        v?p(min|max)[su][bwdq] v?p(andn?|x?or)[dq]? vpternlog[dq] v?ps(ll|rl|ra)v?([wdq]|dq) vpro[lr]v?[dq]
        v?pcmp(eq|gt|lt|le|neq|nlt|nle)?u?[bwdq] v?ptest vptestn?m[bwdq] vplzcnt[dq] v?pmov[sz]x[bwd][wdq]
        vpmov(u?s)?[wdq][bwd] vpmov([bwdq]2m|m2[bwdq]) v?pmovmskb v?pack[su]s(wb|dw) v?punpck[lh](bw|wd|dq|qdq)
        v?pshuf(b|d|[lh]w) v?palignr valign[dq] v?pblend(w|d|vb|m[bwdq]) vperm([it]2)?[wdq] vperm2i128
        v?p(insr|extr)[bwdq] v(insert|extract|broadcast|shuf)i(128|(32|64)x[248]) vpbroadcast[bwdq]
        vp(expand|compress|gather[dq])[dq] prefetcht0 pause lock.cmpxchg""",
    counted=r"""v?mov([aulh]p[sd]|s[sd]|ddup|s[lh]dup|lhps|hlps|mskp[sd]) v?(andn?|x?or|shuf|unpck[lh]|blend[vm]?)p[sd]
        vtestp[sd] vbroadcasts[sd] vperm(il|[it]2)?p[sd] vperm2f128 v?(insert|extract)ps
        v(insert|extract|broadcast|shuf)f(128|(32|64)x[248])""",
    multiplier=r"i?mulx? i?div v?p(mul|madd|dp|clmul).* tdp.*",
    floating=r"f.* v?cvt.* .*[ps][sdh]",
)
_ARM = _patterns(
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
)
_RISCV = _patterns(
    allowed=r"""addi? sub neg lui auipc (and|x?or)i? not s(ll|rl|ra)i? slti?u? s(eq|ne|lt|gt)z l[bh]u? lw s[bhw] mv nop
        b(eq|ne|lt|ge|gt|le)[uz]? j(al)? ret""",
    multiplier=r"mul.* div.* rem.*",
    floating=r"f.* j(al)?r",
)
_PTX = _patterns(
    floating=r".*\.(b?f|tf)(16|32|64).* call.*",
    multiplier=r"(mul|mad|div|rem|dp[24]a|w?g?mma).*",
    allowed=r"""(abs|add|sub|neg|and|x?or|not|min|max|sh[lrf]|bf[ei]|prmt|clz|popc|cvta?|mov|selp|setp|ld|st|shfl)\..*
        redux\.sync\.(add|min|max)\.s32 vote\.sync\.ballot\.b32 (atom|red)\.[\w.]*add\.u32 bar\.sync bra(\.uni)? ret""",
)
_SASS = _patterns(
    allowed=r"""U?(IADD3?|VIADD|VIADDMNMX|V?IMNMX3?|IABS|ISETP|LEA|P?LOP3|SHF|SGXT|BMSK|PRMT|FLO|POPC|SEL|MOV|LDCU?)(\..*)?
        (LD[GSL]|ST[GSL]|BAR|BRA|BSSY|BSYNC|BREAK|WARPSYNC|ENDCOLLECTIVE|YIELD|EXIT|NOP|DEPBAR|SHFL|VOTEU?)(\..*)?
        (C?REDUX|ATOM[GS]|REDG?)\.?(?!.*F(16|32|64)).*
        (CS2U?R|S2U?R|P2R|R2P|R2UR|UP2UR|CALL\.REL|RET\.REL|BPT\.TRAP)(\..*)?""",
    multiplier=r"U?(IMAD|IMUL|IDP|[IBH]G?MMA).*",
    floating=r"([FDH]|MUFU|I2F).*",
)
_PLAIN_MULTIPLY = re.compile(
    r"i?mulx?|v?pmul(u?dq|l[dq])|[su]?(mul|madd|ml[as])[lh]?2?|(mul|mad)\.(lo|hi|wide)\.[su](32|64)|U?IMAD.*"
)


@dataclass
class Audit:
    """`counted` instructions use float registers or the multiplier's opcode, but only move or shift bits."""

    form: str
    instructions: int = 0
    counted: Counter[str] = field(default_factory=Counter)
    violations: Counter[tuple[str, str]] = field(default_factory=Counter)  # by rule and opcode
    multiplies: int = 0  # that a policy allowed

    def with_multiplier(self) -> Audit:
        """The same, where a multiply of two integers is allowed. Dividing and summing products still are not."""
        plain = Counter({key: n for key, n in self.violations.items() if _PLAIN_MULTIPLY.fullmatch(key[1])})
        return replace(self, violations=self.violations - plain, multiplies=plain.total())

    def add(self, opcode: str, verdict: str) -> None:
        self.instructions += 1
        if verdict == COUNTED:
            self.counted[opcode] += 1
        elif verdict != ALLOWED:
            self.violations[verdict, opcode] += 1


def _verdict(patterns: list[tuple[str, re.Pattern[str]]], opcode: str) -> str:
    return next((verdict for verdict, pattern in patterns if pattern.fullmatch(opcode)), UNKNOWN)


def audit_object(file: ObjectFile) -> Audit:
    audit, previous, patterns = Audit("machine code"), "", {X86: _X86, ARM: _ARM, RISCV: _RISCV}[file.architecture]
    writers: dict[str, str] = {}
    for opcode, operands, leaves in file.instructions():
        if opcode == "jalr" and previous == "auipc":  # RISC-V's call of a symbol
            audit.add(opcode, ALLOWED)
        elif opcode == "fneg" and writers.get(operands.split()[-1].partition(".")[0]) in ("movi", "mvni"):
            audit.add(opcode, COUNTED)  # AArch64 makes some constants by flipping the top bit of another
        else:
            audit.add(opcode, FLOAT if leaves else _verdict(patterns, opcode))
        previous = writers[operands.partition(".")[0]] = opcode
    audit.violations.update((FLOAT, f"a reference to {name}") for name in file.contents.undefined)
    return audit


def audit_ptx(text: str) -> Audit:
    audit = Audit("PTX")
    for statement in re.split(r"[;{}]|^[$\w]+:", re.sub(r"//.*", "", text), flags=re.MULTILINE):
        if found := re.match(r"\s*(?:@!?%\w+\s+)?([a-z][\w.]*)(?:\s|$)", statement):
            audit.add(found[1], _verdict(_PTX, found[1]))
    return audit


def _sass_instructions(text: str) -> Iterator[tuple[str, str]]:
    """Each one's opcode and operands."""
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
    audit = Audit("SASS")
    for opcode, operands in _sass_instructions(text):
        audit.add(opcode, COUNTED if _only_shifts(opcode, operands) else _verdict(_SASS, opcode))
    return audit
