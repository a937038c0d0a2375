"""`icosa ir`: prints the IR after a pass, or a target's schedule."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from icosa.frontend.source import Hints, open_source
from icosa.ir.artifact.container import Artifact, is_artifact
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program
from icosa.ir.text import print_program
from icosa.pipeline import SCHEDULE, Pipeline
from icosa.reports.precision_text import precision_comments


def _schedule(program: Program, target: str | None) -> str:
    from icosa.backends import targets
    from icosa.backends.schedule.text import print_schedule

    chosen = targets.find_target(target) if target else targets.host_targets()[0]
    return print_schedule(targets.planned(program, chosen), chosen.name)


def show_ir(
    model: Any,
    example_inputs: Any = None,
    *,
    after: str | None = None,
    target: str | None = None,
    factory: str | None = None,
    trust: bool = False,
    shape: Mapping[str, Sequence[int]] | None = None,
    state: Mapping[str, str] | None = None,
    max_length: int | None = None,
) -> str:
    """The IR after a pass: by default `recognise`, which has one line a map. An artifact shows its served program.

    After `schedule`, it gives the steps of the machine code for `target`, or for this CPU.
    """
    if target and after != SCHEDULE:
        raise IcosaError(f"only the schedule depends on a target: ask for the IR after {SCHEDULE}")
    if isinstance(model, str | os.PathLike) and (Path(model).suffix.lower() == ".icosa" or is_artifact(model)):
        if after not in (None, "lower", SCHEDULE):
            raise IcosaError("an artifact holds only the served program: give the model to see an earlier pass")
        artifact = Artifact.load(model)
        return (
            _schedule(artifact.program, target)
            if after == SCHEDULE
            else precision_comments(artifact.manifest.get("maps", {})) + artifact.text
        )
    source = open_source(model, example_inputs, factory, trust, Hints(shape, state, max_length))
    pipeline = Pipeline(source)
    if after == SCHEDULE:
        return _schedule(pipeline.after("lower"), target)
    as_given = "import" if isinstance(pipeline.source.model, Program) else "recognise"
    return print_program(pipeline.after(after or as_given))
