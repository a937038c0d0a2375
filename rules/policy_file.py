"""Reads the policy language, in which the built-in policies are written too."""

import os
from collections.abc import Collection, Iterable
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import lark

from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError
from icosa.ir.types import Location
from icosa.rules.catalogue import ERROR, RULES, WARNING, find_rule, select_rules
from icosa.rules.policy import Policy, Waiver

BUILT_IN = {
    name: Path(__file__).with_name("policies") / f"{name}.policy" for name in ("lawful", "lawful-multiply", "integer")
}
SETTINGS = ("dense-terms", "dense-share", "activation-fit", "backward-cost", "bar-loss", "bar-top1", "bar-relative-rms")
LIMITS = ("weight-bytes", "bytes-per-step", "reads-per-step")
DTYPES = ("bool", "bfloat16", *(f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (4, 8, 16, 32, 64)))
MAX_EXTENDS = 32
_OFF = "off"


@cache
def _parser() -> lark.Lark:
    return lark.Lark(Path(__file__).with_name("policy.lark").read_text(encoding="utf-8"), parser="lalr")


class _Reader:
    """Applies a file's statements to a policy. `token` is the place to report if one is wrong."""

    def __init__(self, policy: Policy, path: Path, read: list[Path]) -> None:
        self.policy, self.path, self.read = policy, path, read
        self.token: Any = None

    def run(self) -> None:
        try:
            statements: list[Any] = _parser().parse(files.read_text(self.path)).children
        except lark.UnexpectedInput as error:
            names = getattr(error, "accepts", None) or getattr(error, "allowed", ())
            terminals = {terminal.name: terminal.pattern for terminal in _parser().terminals}
            wanted = sorted(
                terminals[x].value if terminals[x].type == "str" else f"a {x.lower()}" for x in names if x in terminals
            )
            raise IcosaError(f"{self.path}:{error.line}:{error.column}: expected {' or '.join(wanted)}") from None
        for statement in statements:
            try:
                getattr(self, statement.data)(*statement.children)
            except IcosaError as error:
                raise IcosaError(f"{self.path}:{self.token.line}:{self.token.column}: {error}") from None

    def text(self, token: lark.Token) -> str:
        self.token = token
        return token[1:-1].strip() if token.type == "STRING" else str(token)

    def choice(self, token: lark.Token, kind: str, options: Collection[str]) -> str:
        if (name := self.text(token).lower()) not in options:
            raise IcosaError(f"there is no {kind} {name!r}: choose from {', '.join(options)}")
        return name

    def extends(self, token: lark.Token) -> None:
        named = token.type == "NAME"
        path = BUILT_IN[self.choice(token, "policy", BUILT_IN)] if named else self.path.parent / self.text(token)
        if len(self.read) >= MAX_EXTENDS or (not named and path.resolve() in self.read):
            raise IcosaError(f"a file is extended twice, or more than {MAX_EXTENDS} are")
        self.read.append(path.resolve())
        _Reader(self.policy, path, self.read).run()

    def severity(self, names: Any, token: lark.Token) -> None:
        severity = self.choice(token, "severity", (ERROR, WARNING, _OFF))
        for rule in (rule for name in names.children for rule in select_rules([self.text(name)])):
            if rule.name == "export-gap" and severity != ERROR:
                if self.token.upper() == rule.decision:
                    continue
                raise IcosaError("the bar binds under every policy: set it, or waive export-gap with a reason")
            self.policy.severities[rule.name] = severity
            if severity == _OFF:
                del self.policy.severities[rule.name]

    def setting(self, name: lark.Token, value: lark.Token) -> None:
        self.policy.settings[self.choice(name, "setting", SETTINGS)] = float(Fraction(value.replace("_", "")))

    def limit(self, name: lark.Token, value: lark.Token) -> None:
        self.policy.limits[self.choice(name, "limit", LIMITS)] = float(Fraction(value.replace("_", "")))

    def waiver(self, rule: lark.Token, path: lark.Token | None, reason: lark.Token) -> None:
        name, where = find_rule(self.text(rule)).name, self.text(path) if path else ""
        if not self.text(reason):
            raise IcosaError("a waiver needs a reason")
        self.policy.waivers.append(Waiver(name, self.text(reason), where, Location(self.path.name, rule.line or 0)))

    def forbid(self, token: lark.Token, names: Any, reason: lark.Token | None) -> None:
        kind = self.choice(token, "kind of thing to forbid", ("op", "dtype"))
        for name in names.children:
            thing = self.choice(name, "dtype", DTYPES) if kind == "dtype" else name.lower()
            self.policy.forbidden[kind, thing] = self.text(reason) if reason else ""


def load_policy(
    source: files.PathLike = "lawful", strict: bool = False, waive: Iterable[str] = (), select: Iterable[str] = ()
) -> Policy:
    """Loads a built-in policy or a file. A file starts from `lawful`, unless it `extends` another.

    A waiver is written `RULE:REASON`. `select` narrows the policy to some rules or decisions.
    """
    path = BUILT_IN.get(os.fspath(source), Path(source))
    if not os.path.exists(path):  # noqa: PTH110 (it is False for a name that is too long)
        raise IcosaError(f"there is no policy {os.fspath(source)!r}: choose from {', '.join(BUILT_IN)}, or give a file")
    policy = Policy(path.stem if path in BUILT_IN.values() else path.name)
    for file in dict.fromkeys((BUILT_IN["lawful"], path)):
        _Reader(policy, file, [path.resolve()]).run()
    for waiver in waive:
        name, _, reason = waiver.partition(":")
        rule = find_rule(name.strip())
        if not reason.strip():
            raise IcosaError(f"a waiver needs a reason: write {rule.name}:REASON")
        policy.waivers.append(Waiver(rule.name, reason.strip()))
    selected = {rule.name for rule in select_rules(list(select))} or set(RULES)
    policy.severities = {name: ERROR if strict else x for name, x in policy.severities.items() if name in selected}
    return policy
