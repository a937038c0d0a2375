"""D37: the sheet that registers an experiment, and the hash that ties it to one model."""

import hashlib
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import Program
from icosa.ir.ops import MAPS
from icosa.ir.types import F32, Array, Location
from icosa.rules.catalogue import RULES
from icosa.rules.findings import Finding
from icosa.rules.policy import refuses

FORMAT = 1
SPLIT, NONE, UOR_BAR = "split", "none", "uor-r4"
# Each field, with its default and what it is for.
_FIELDS: dict[str, dict[str, tuple[Any, str]]] = {
    "experiment": {
        "question": ("", "what this experiment is to find out"),
        "author": ("", "who wrote this sheet"),
        "controls": ([], "what the model is compared with"),
        "seeds": ([], "the seeds of the runs"),
        "noise_band": (0.0, "how far the loss moves between seeds"),
        "cost": ("", "the time and hardware that it takes"),
        "scan": ("", "what icosa.TrainingAudit found in the float module's training"),
    },
    "model": {"sha256": ("", "of the canonical weights")},
    "data": {
        "calibration": (SPLIT, "a file, none, or split: a quarter of the evaluation file is set aside"),
        "evaluation": ("", "the held-out file, relative to this sheet"),
        "evaluation_sha256": ("", "of its rows; leave it empty to accept any"),
        "fresh": ("", "a file that played no part in any choice"),
    },
    "bar": {
        "kind": ("icosa", "or uor-r4, which holds rows lost against rows gained, and the loss within the noise band"),
        "loss": (0.01, "the served loss may be this share above the float loss"),
        "top1": (0.01, "the served top-1 accuracy may be this much lower"),
        "relative_rms": (0.03, "the error allowed in each output that no class labels score"),
    },
    "outcomes": {"pass": ("", "what follows if the bar is met"), "fail": ("", "and if it is not")},
    "review": {"by": ("", "someone other than the author"), "sha256": ("", "of the weights that they reviewed")},
    "release": {"by": ("", "the owner")},
}
# A draft writes every field out. These are what format 1 means by a sheet that leaves them out.
_UNWRITTEN = {"bar.loss": 0.02, "bar.relative_rms": 0.25}
_NOT_REQUIRED = ("data.evaluation_sha256", "review.by", "review.sha256", "release.by")
_PLAIN_NUMBERS = (0, 0.5, 1, 2)  # exporters add and drop these as they spell an op


def array_hash(values: Array) -> str:
    """Names one tensor by its values."""
    return hashlib.sha256(np.ascontiguousarray(values + 0).data).hexdigest()[:16]  # -0 becomes 0


def weights_hash(program: Program) -> str:
    """SHA-256 of the weights and routes of a recognised program, whatever their names, order and file."""
    routes = {node.inputs[2] for node in program.nodes if node.op in MAPS}
    digests = set()
    for node in program.nodes:
        if node.data is not None and (node.dtype == F32 or node in routes):
            values = np.ascontiguousarray(node.array.ravel() + np.float32(0), "<f4")  # -0 becomes 0
            if not np.isin(np.abs(values[:1]), _PLAIN_NUMBERS).all() or (values != values[:1]).any():
                digests.add(hashlib.sha256(values.data).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def draft(given: Mapping[str, str]) -> str:
    """A sheet's text, with the `section.field` values given and every other field at its default."""
    lines = [f"format = {FORMAT}"]
    for section, fields in _FIELDS.items():
        lines += ["", f"[{section}]"]
        for name, (default, purpose) in fields.items():
            value = _toml(given.get(f"{section}.{name}", default))
            lines.append(f"{name} = {value}  # {purpose}")
    return "\n".join(lines) + "\n"


def enter_scan(path: files.PathLike, findings: list[Finding], summary: str) -> None:
    """Sets `experiment.scan`, and leaves the rest of the file as it is. A failed scan names the rules that it broke."""
    fields = Sheet.load(path).fields
    broken = sorted({finding.rule for finding in findings if refuses([finding])})
    scan = f"failed ({', '.join(broken)}): {summary}" if broken else f"passed: {summary}"
    text = re.sub(
        r"""(?m)^([ \t]*scan[ \t]*=[ \t]*)("(?:[^"\\\n]|\\.)*"|'[^'\n]*')""",
        lambda x: x[1] + _toml(scan),
        files.read_text(path),
        count=1,
    )
    if Sheet.parse(text, path).fields != fields | {"experiment.scan": scan}:
        raise IcosaError(f'{path} needs a line scan = "" in its [experiment] section')
    files.write_atomically(path, text.encode())


def _checked(name: str, value: Any, default: Any) -> Any:
    if isinstance(default, float):
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a number that is not negative")
    elif isinstance(default, list):
        if not isinstance(value, list) or any(type(item) not in (str, int) for item in value):
            raise ValueError(f"{name} must be a list of strings or integers")
    elif not isinstance(value, str):
        raise ValueError(f"{name} must be a string")
    return value.strip() if isinstance(value, str) else value


@dataclass(frozen=True)
class Sheet:
    path: Path
    fields: dict[str, Any]  # by `section.field`

    @staticmethod
    def load(path: files.PathLike) -> Sheet:
        return Sheet.parse(files.read_text(path), path)

    @staticmethod
    def parse(text: str, path: files.PathLike) -> Sheet:
        defaults = {f"{section}.{name}": x for section, fields in _FIELDS.items() for name, (x, _) in fields.items()}
        fields = defaults | _UNWRITTEN
        try:
            document = tomllib.loads(text)
            if document.pop("format", None) != FORMAT:
                raise ValueError(f"it must start with format = {FORMAT}")
            for section, table in document.items():
                for key, value in table.items() if isinstance(table, dict) else [("", table)]:
                    if (name := f"{section}.{key}".rstrip(".")) not in defaults:
                        raise ValueError(f"there is no field {name}")
                    fields[name] = _checked(name, value, defaults[name])
            if fields["bar.kind"] not in ("icosa", UOR_BAR):
                raise ValueError(f"bar.kind must be icosa or {UOR_BAR}")
        except (ValueError, RecursionError) as error:
            raise IcosaError(f"{path} is not a valid sheet: {first_line(error)}") from None
        return Sheet(Path(path), fields)

    @property
    def bar(self) -> dict[str, Any]:
        return {name: self.fields[f"bar.{name}"] for name in _FIELDS["bar"]} | {
            "noise_band": self.fields["experiment.noise_band"]
        }

    def data_file(self, role: str) -> Path | None:
        """The file that a field of `data` names. One with no file suffix only describes the data."""
        name = self.fields[f"data.{role}"]
        path = self.path.parent / name
        named = name not in (SPLIT, NONE) and os.path.isfile(path)  # noqa: PTH113 (it is False for a name that is too long)
        return path if named or name.lower().endswith((".npz", ".txt")) else None

    def record(self) -> dict[str, Any]:
        """The fields as an artifact keeps them, with no absolute path."""
        absolute = (name for name, x in self.fields.items() if name.startswith("data.") and PurePath(x).is_absolute())
        return self.fields | {name: PurePath(self.fields[name]).name for name in absolute}

    def findings(self, model_hash: str, data_hash: str | None) -> Iterator[Finding]:
        fields, place = self.fields, (Location(self.path.name),)
        if fields["model.sha256"].lower() != model_hash:
            note = f"this model's weights have the SHA-256 {model_hash}"
            yield Finding("sheet-mismatch", "the sheet registers other weights", place, note)
        if data_hash and fields["data.evaluation_sha256"].lower() not in ("", data_hash):
            note = f"the rows given have the SHA-256 {data_hash}"
            yield Finding("sheet-mismatch", "the sheet registers other evaluation data", place, note)
        failed = re.match(r"failed \((.*?)\):", fields["experiment.scan"])
        for rule in filter(RULES.__contains__, failed[1].split(", ") if failed else ()):
            yield Finding(rule, "the sheet's scan of training found this rule broken", place)
        if empty := [
            name for name, value in fields.items() if not value and name not in _NOT_REQUIRED and "bar." not in name
        ]:
            yield Finding("sheet-incomplete", f"the sheet leaves {len(empty)} fields empty", place, ", ".join(empty))
        reviewed = fields["review.by"].casefold() not in ("", fields["experiment.author"].casefold())
        lacks = ["review by a second person"] * (not reviewed) + ["release"] * (not fields["release.by"])
        if reviewed and fields["review.sha256"].lower() != model_hash:
            yield Finding("unreviewed", "the review is of other weights, so it and the release are void", place)
        elif lacks:
            yield Finding("unreviewed", f"the sheet has no {' and no '.join(lacks)}", place)
