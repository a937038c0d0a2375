"""The manual's snippets run, and its rules page is the one that the rules give."""

import re
from pathlib import Path

import pytest

from icosa.frontend import coverage
from icosa.ir.text import parse_program, print_program
from icosa.rules.catalogue import RULES
from icosa.rules.policy_file import load_policy

DOCS = Path(__file__).parents[1] / "docs"
SNIPPETS = [
    pytest.param(*found, id=f"{page.stem}-{found[0]}")
    for page in sorted(DOCS.glob("*.md"))
    if page.stem != "rules"
    for found in re.findall(r"```(python|policy|ir)\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize(("language", "text"), SNIPPETS)
def test_snippets(language, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if language == "python":
        exec(text, {})
    elif language == "ir":
        assert print_program(parse_program(text)) == text
    else:
        Path("p.policy").write_text(text)
        assert load_policy("p.policy").waivers


def test_the_page_of_ops_lists_every_converter():
    listed = set(re.findall(r"\w+", (DOCS / "ops.md").read_text()))
    assert {name.rpartition("::")[2] for name in coverage.CONVERTERS} <= listed & set(
        re.findall(r"\w+", coverage.page())
    )


def test_the_rules_page_is_current():
    assert (DOCS / "rules.md").read_text().endswith("\n\n".join(rule.describe() for rule in RULES.values()) + "\n")
