"""Copies the project for a GPU machine whose own Python is older than icosa's, back to 3.12.

The copy's annotations are deferred by a future import, and its lists of exceptions are bracketed. This script runs
on that older Python, so it must itself use nothing newer.
"""

import ast
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
_UNBRACKETED = re.compile(r"(?m)^( *except\*? )([\w.]+(?:, [\w.]+)+):")
_LEFT_OUT = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")


def for_older_python(source: str) -> str:
    module = ast.parse(_UNBRACKETED.sub(r"\1(\2):", source))
    after_docstring = int(ast.get_docstring(module) is not None)
    module.body.insert(after_docstring, ast.parse("from __future__ import annotations").body[0])
    return ast.unparse(module) + "\n"


def stage(copy: Path) -> None:
    shutil.copytree(ROOT, copy, ignore=_LEFT_OUT)
    for path in copy.rglob("*.py"):
        path.write_text(for_older_python(path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    stage(Path(sys.argv[1]))
