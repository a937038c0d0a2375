"""The `codebook` verb: collapses rows to axes, and judges them beside chance and the icosians."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from icosa import geometry
from icosa.commands import outputs
from icosa.frontend.tensor_files import read_tensor
from icosa.geometry.codebooks.extraction import aggregate
from icosa.geometry.codebooks.projective import THRESHOLD, Collapse, as_real
from icosa.geometry.icosian import icosians
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError
from icosa.ir.types import Array
from icosa.reports.codebook_report import CodebookReport
from icosa.serving import arrays

_UNRELATED = 5  # random codebooks that stand beside a similarity


def _rows(source: Any, inputs: Any, tensor: str | None, dimension: int | None, aggregation: dict[str, Any]) -> Array:
    stored = isinstance(source, str | os.PathLike)
    if callable(source) or inputs is not None:
        return aggregate(source, inputs, **aggregation)
    if tensor is not None and not stored:
        raise IcosaError("a tensor's name needs a checkpoint to look in")
    rows = as_real(read_tensor(Path(source), tensor) if stored else source)
    if dimension is not None:
        if dimension < 2 or not rows.ndim or not rows.size or rows.shape[-1] % dimension:
            raise IcosaError(f"the last axis of {list(rows.shape)} is not whole rows of {dimension} channels")
        rows = rows.reshape(*rows.shape[:-2], -1, dimension)
    if aggregation:
        return aggregate(rows, **aggregation)
    if rows.ndim > 2 and rows.size and (dimension or (stored and Path(source).suffix.lower() != ".npy")):
        return rows.reshape(-1, rows.shape[-1])  # weights: every block is a row
    if rows.ndim in (3, 4):
        raise IcosaError(
            f"the rows must be [V, D], not {list(rows.shape)}: "
            "if these are [images, patches, V, D], say how to join them, as with --sample-agg mean"
        )
    return rows


def _check_places(paths: list[files.PathLike], inputs: list[Any]) -> None:
    for path in paths:
        outputs.check_place(path, inputs)
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise IcosaError(f"{paths[0]} is already written by this command: it will not be overwritten")


def _write(report: CodebookReport, output: files.PathLike | None, svg: files.PathLike | None, force: bool) -> None:
    contents = {}
    if svg:
        contents[svg] = report.to_svg().encode()
        outputs.check_kind(svg, outputs.drawing(contents[svg]), force)
    if output:
        contents[output] = arrays.npy_bytes(report.axes)
        outputs.check_kind(output, outputs.AXES, force)
    files.write_together(contents)


def _compared(axes: Array, other: Array, seed: int) -> dict[str, float]:
    score, rng = geometry.similarity(axes, other), np.random.default_rng([seed, *other.shape])
    unrelated = [geometry.similarity(axes, rng.normal(size=other.shape)) for _ in range(_UNRELATED)]
    return {"value": score, "chance": float(np.mean(unrelated))}


def _figures(found: Collapse, threshold: float, mutual: bool, seed: int) -> dict[str, Any]:
    return geometry.statistics(found, threshold, mutual)._asdict() | {
        "snap_error": geometry.snap_error(found.axes, seed=seed),
        "random_axes_snap_error": geometry.random_snap_error(len(found.axes), found.axes.shape[1], seed),
    }


def _judged(rows: Array, found: Collapse, threshold: float, mutual: bool, seed: int) -> dict[str, Any]:
    live, dimension = 2 * len(found.pairs) + len(found.unpaired), rows.shape[1]
    return {
        "rows": live,
        "zero_rows": len(rows) - live,
        "dimension": dimension,
        **_figures(found, threshold, mutual, seed),
        "pentachoron_cv": geometry.pentachoron_cv(rows, seed),
        "chance": geometry.random_control(live, dimension, threshold, mutual, seed),
        "icosians": _figures(geometry.collapse(icosians.roots()), THRESHOLD, False, seed),
    }


def codebook(
    source: Any,
    inputs: Any = None,
    *,
    tensor: str | None = None,
    dim: int | None = None,
    sample_agg: str | None = None,
    patch_agg: str | None = None,
    patch_idx: int | None = None,
    threshold: float = THRESHOLD,
    mutual: bool = False,
    seed: int = 0,
    compare: Any = None,
    output: files.PathLike | None = None,
    svg: files.PathLike | None = None,
    force: bool = False,
) -> CodebookReport:
    """`source` is rows `[V, D]`, an `.npy` file of them, a checkpoint with a `tensor`, or a model with `inputs`.

    `dim` cuts the last axis into rows of that many channels. `compare` is another codebook's axes, or an `.npy` file of
    them. `output` gets the axes as `.npy`, and `svg` a drawing. `force` lets them replace files of another kind.
    """
    _check_places([path for path in (output, svg) if path], [source, compare])
    given = {"sample_agg": sample_agg, "patch_agg": patch_agg, "patch_idx": patch_idx}
    try:
        rows = _rows(source, inputs, tensor, dim, {name: x for name, x in given.items() if x is not None})
        found = geometry.collapse(rows, threshold, mutual)
        alike = None if compare is None else _compared(found.axes, _rows(compare, None, None, None, {}), seed)
        measured = _judged(rows, found, threshold, mutual, seed) | {"similarity": alike}
    except ValueError as error:
        raise IcosaError(str(error)) from error
    name = Path(source).name if isinstance(source, str | os.PathLike) else ""
    report = CodebookReport(f"{name} {tensor or ''}".strip(), found.axes, measured)
    _write(report, output, svg, force)
    return report
