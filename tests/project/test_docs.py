"""The manual's snippets and commands run, its links hold, and its rules page is the one that the rules give."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from support import ROOT

from icosa import cli
from icosa.frontend.onnx_graph import CONVERTERS
from icosa.ir.text import parse_program, print_program
from icosa.rules.catalogue import RULES
from icosa.rules.policy_file import load_policy

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *(page for page in sorted(DOCS.glob("*.md")) if page.stem != "rules")]
BLOCK = re.compile(r"```(python|console|policy|ir)\n(.*?)```", re.S)


def outline(line):
    """A line without its figures, which differ a little from one machine to the next."""
    return " ".join(re.sub(r"(?<![A-Za-z\d])[-+]?\d[\d,.]*", "#", line).split())


def check_transcript(text, monkeypatch, capsys):
    """Each command must print the lines shown after it, in order, and fail just if one of them is an error."""
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        assert (sys.argv[0], stopped.value.code) == ("icosa", int("error[" in shown)), command
        printed = map(outline, "".join(capsys.readouterr()).splitlines())
        assert [line for line in shown.splitlines() if line != "..." and outline(line) not in printed] == []


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_snippets_and_commands(page, tmp_path, monkeypatch, capsys):
    """A page's blocks run in order, in one folder."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    names = {"__name__": "__main__"}
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(text, names)
        elif language == "console":
            check_transcript(text, monkeypatch, capsys)
        elif language == "ir":
            assert print_program(parse_program(text)) == text
        else:
            Path("p.policy").write_text(text)
            assert load_policy("p.policy").waivers


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (path or page.name)).read_text())
        assert not anchor or anchor in ["-".join(re.findall(r"\w+", heading.lower())) for heading in headings]


def test_every_verbs_help_has_an_example():
    commands = [*cli.app.registered_commands, *cli.sheet_app.registered_commands]
    assert len(commands) == 12
    assert all(command.epilog.startswith("Example: icosa ") for command in commands)


def test_the_page_of_ops_lists_every_converter():
    listed = set(re.findall(r"\w+", (DOCS / "ops.md").read_text()))
    assert {name.rpartition("::")[2] for name in CONVERTERS} <= listed


def test_the_rules_page_is_current():
    assert (DOCS / "rules.md").read_text().endswith("\n\n".join(rule.describe() for rule in RULES.values()) + "\n")
