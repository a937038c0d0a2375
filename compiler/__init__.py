"""icosa compiles a trained float model into an integer program that needs no float unit and no multiplier.

This file runs on every import of a subpackage, so it loads the public API only when a name is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icosa.auditing import audit as audit
    from icosa.benchmarking import bench as bench
    from icosa.codebooks import codebook as codebook
    from icosa.comparing import parity as parity
    from icosa.compiling import compile as compile
    from icosa.compiling import draft_sheet as draft_sheet
    from icosa.exporting import export as export
    from icosa.geometry import compute_axis_codebook as compute_axis_codebook
    from icosa.geometry import compute_axis_codebooks as compute_axis_codebooks
    from icosa.geometry import encode_axes as encode_axes
    from icosa.geometry import quantize_axes as quantize_axes
    from icosa.ir.errors import IcosaError as IcosaError
    from icosa.linting import lint as lint
    from icosa.linting import show_ir as show_ir
    from icosa.reports import RuleError as RuleError
    from icosa.session import Session as Session
    from icosa.session import inspect as inspect
    from icosa.session import load as load
    from icosa.training.audit import TrainingAudit as TrainingAudit

_API = {
    "auditing": ("audit",),
    "benchmarking": ("bench",),
    "codebooks": ("codebook",),
    "comparing": ("parity",),
    "compiling": ("compile", "draft_sheet"),
    "exporting": ("export",),
    "geometry": ("compute_axis_codebook", "compute_axis_codebooks", "encode_axes", "quantize_axes"),
    "ir.errors": ("IcosaError",),
    "linting": ("lint", "show_ir"),
    "reports": ("RuleError",),
    "session": ("Session", "inspect", "load"),
    "training.audit": ("TrainingAudit",),
}


def __getattr__(name: str) -> Any:
    for module, names in _API.items():
        if name in names:
            return getattr(importlib.import_module(f"icosa.{module}"), name)
    raise AttributeError(f"module 'icosa' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [name for names in _API.values() for name in names]
