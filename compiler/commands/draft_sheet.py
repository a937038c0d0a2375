"""`icosa sheet init`: drafts the sheet that registers a model and its data."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from icosa.commands import outputs
from icosa.frontend.source import Hints, open_source
from icosa.ir.artifact import files
from icosa.measure.rows import Data, DataLike
from icosa.pipeline import Pipeline
from icosa.rules import sheet as sheets
from icosa.serving.text import Text


def draft_sheet(
    model: Any,
    output: files.PathLike,
    example_inputs: Any = None,
    *,
    data: DataLike | None = None,
    factory: str | None = None,
    trust: bool = False,
    shape: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    max_length: int | None = None,
    force: bool = False,
) -> None:
    """Writes a sheet that `compile` accepts unedited, with the status `candidate`. Only `force` replaces a file."""
    outputs.check_place(output, [model, data])
    outputs.check_kind(output, outputs.DRAFT, force)
    source = open_source(model, example_inputs, factory, trust, Hints(shape, state, max_length))
    held_out = Data.load(data, Text(), source) if data is not None else None
    shapes = held_out.shapes if held_out else None
    pipeline = Pipeline(source, shapes or None)
    fields = {"model.sha256": sheets.weights_hash(pipeline.recognised)}
    if held_out:
        fields["data.evaluation_sha256"] = held_out.sha256()
    if isinstance(data, str | os.PathLike):
        path, folder = Path(data).resolve(), Path(output).resolve().parent
        same_drive = path.anchor == folder.anchor  # on Windows, no relative path leads to another
        fields["data.evaluation"] = (path.relative_to(folder, walk_up=True) if same_drive else path).as_posix()
    files.write_atomically(output, sheets.draft(fields).encode(errors="replace"))
