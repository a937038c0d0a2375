"""Measures icosa beside its peers, prints the tables, and rewrites them and their plot in the manual."""

import argparse
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

import language_model
import maps
import plot
import tables
from tables import Row, factor
from timing import CORES

from icosa.backends.targets import host_targets

SECTIONS: dict[str, tuple[str, Callable[[Path], Iterable[Row]]]] = {
    "example": ("The example, one stream", language_model.example),
    "maps": ("Maps", lambda _: maps.rows()),
    "avx2": ("The AVX2 path", lambda artifact: chain(language_model.example_avx2(artifact), maps.rows(avx2=True))),
    "batches": ("Prompts, evaluation and many streams", language_model.batches),
    "large": ("A large model, one stream", lambda _: language_model.large()),
    "threads": ("Two threads", language_model.threads),
}


def _summarise(page: Path) -> None:
    """Lists the losses and draws the plot from the page, so that they cover the sections that were not run too."""
    text = page.read_text()
    groups = {title: rows for section, (title, _) in SECTIONS.items() if (rows := tables.read(text, section))}
    if not groups:
        return
    losses = [row | {"Section": title} for title, rows in groups.items() for row in rows if factor(row["Ratio"]) < 1]
    listed = tables.table(losses, ("Section", "Work", "At equal", "Fastest peer", "Ratio"))
    page.write_text(tables.rewritten(text, "losses", listed if losses else "No ratio on this page is below 1x."))
    bars = {
        title: [
            (f"{row['Work']} (equal {row['At equal']})", factor(row["Ratio"]), factor(row["Target"])) for row in rows
        ]
        for title, rows in groups.items()
    }
    title = "icosa's speed over the fastest peer's. A black tick marks the target"
    page.with_name("speed.svg").write_text(plot.ratio_bars(title, bars))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path, help="the compiled example")
    parser.add_argument("sections", nargs="*", metavar="section", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs" / "performance.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    if missing := [path for path in (arguments.artifact, arguments.page) if not path.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    runnable = {"avx2": maps.AVX2 in [target.name for target in host_targets()], "threads": len(CORES) > 1}
    for section in arguments.sections or SECTIONS:
        if not runnable.get(section, True):
            print(f"This machine cannot run the {section} section.", file=sys.stderr)
            continue
        title, measure = SECTIONS[section]
        text = tables.table(row.cells() for row in measure(arguments.artifact))
        print(f"\n{title}\n\n{text}", flush=True)
        if not tables.has_place(page := arguments.page.read_text(), section):
            print(f"{arguments.page} has no <!-- bench:{section} --> markers.", file=sys.stderr)
        arguments.page.write_text(tables.rewritten(page, section, text))
        _summarise(arguments.page)


if __name__ == "__main__":
    main()
