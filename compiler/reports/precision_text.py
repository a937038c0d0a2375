"""Each map's precision and what it bought, from a manifest's `maps`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from icosa.ir.errors import printable
from icosa.reports.formatting import counted, table_lines

_NO_ERROR = 1e-5


def _entries(maps: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An artifact of format 1 records no choices, and has only pairs."""
    return [entry for entry in maps.get("snapped", ()) if "precision" in entry]


def is_plain(maps: Mapping[str, Any]) -> bool:
    """Whether every map is pairs, with nothing done to its input."""
    return all(entry["description"] == "pair" for entry in _entries(maps))


def precision_summary(maps: Mapping[str, Any]) -> Iterator[str]:
    if not (counts := Counter(entry["precision"] for entry in _entries(maps))):
        return
    if maps["precision"] != "auto":
        reason = "as asked"
    elif maps["trial_rows"]:
        reason = f"chosen against the bar on {counted(maps['trial_rows'], 'held-out row')}"
    elif not counts.keys() <= {"pair", "exact"}:
        reason = "the safe choice. Given enough rows with --data, each map gets only what the bar needs"
    else:
        reason = "as asked" if any(entry["error"] > _NO_ERROR for entry in _entries(maps)) else "no weight needed more"
    yield f"{', '.join(f'{count:,} {name}' for name, count in counts.most_common())}: {reason}"


def _bought(entry: Mapping[str, Any]) -> str:
    """The error that the map's rounding would cause in the model's outputs as pairs, and is expected to as chosen."""
    if not (cost := entry.get("cost")):
        return ""
    form = "KL {:.2g}" if cost["measure"] == "kl" else "{:.2%}"
    return " -> ".join(dict.fromkeys(form.format(cost[key]) for key in ("as_pairs", "as_chosen")))


def precision_table(maps: Mapping[str, Any], most: int | None = None) -> Iterator[str]:
    """A line for each tensor of weights, or for the `most` largest."""
    entries = _entries(maps)
    largest = {entry["weights"] for entry in sorted(entries, key=lambda entry: -entry["bytes"])[:most]}
    has_costs = any("cost" in entry for entry in entries)
    rows = [["weights", "precision", "bytes", "weight error", "output error, from pairs"]]
    rows += [
        [entry["place"], entry["description"], f"{entry['bytes']:,}", f"{entry['error']:.2%}", _bought(entry)]
        for entry in entries
        if entry["weights"] in largest
    ]
    yield from table_lines([row[: 4 + has_costs] for row in rows], range(2, 5))
    if others := len(entries) - len(largest):
        yield f"`icosa inspect` also lists the other {others:,}"


def precision_comments(maps: Mapping[str, Any]) -> str:
    """The same table, as comments for the top of a served program's text."""
    return "" if is_plain(maps) else "".join(f"// {printable(line)}".rstrip() + "\n" for line in precision_table(maps))
