"""Allow-lists of opcodes, and the tally of an audit. Each architecture's own list is in `backends/targets/`."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

ALLOWED, COUNTED = "allowed", "counted"
FLOAT, MULTIPLIER, UNKNOWN = "float-at-serving", "multiplier-at-serving", "unverified"
_VERDICTS = {"allowed": ALLOWED, "counted": COUNTED, "floating": FLOAT, "multiplier": MULTIPLIER}


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()))


class AllowList:
    """Each argument is a list of regular expressions, separated by spaces. The first argument that matches decides.

    Only `allowed` and `counted` opcodes pass. `floating` and `multiplier` say why another one fails.
    `plain_multiply` picks out the multiplies of two integers, which a policy may allow.
    """

    def __init__(self, plain_multiply: str = "", **patterns: str) -> None:
        self.plain_multiply = _any_of(plain_multiply)
        self._patterns = {_VERDICTS[name]: _any_of(listed) for name, listed in patterns.items()}

    def verdict(self, opcode: str) -> str:
        return next((verdict for verdict, pattern in self._patterns.items() if pattern.fullmatch(opcode)), UNKNOWN)


@dataclass
class Audit:
    """`counted` instructions use float registers or the multiplier's opcode, but only move or shift bits."""

    form: str
    instructions: int = 0
    counted: Counter[str] = field(default_factory=Counter)
    violations: Counter[tuple[str, str]] = field(default_factory=Counter)  # by rule and opcode
    multiplies: int = 0  # how many multiplies the policy allowed
    allow_list: AllowList = field(default_factory=AllowList)

    def with_multiplier(self) -> Audit:
        """A copy in which a multiply of two integers is allowed. Dividing and summing products still are not."""
        is_plain = self.allow_list.plain_multiply.fullmatch
        plain = Counter({(rule, opcode): n for (rule, opcode), n in self.violations.items() if is_plain(opcode)})
        return replace(self, violations=self.violations - plain, multiplies=plain.total())

    def add(self, opcode: str, verdict: str) -> None:
        self.instructions += 1
        if verdict == COUNTED:
            self.counted[opcode] += 1
        elif verdict != ALLOWED:
            self.violations[verdict, opcode] += 1
