"""icosa compiles a trained float model into an integer program that needs no float unit and no multiplier.

This file runs on every import of a subpackage, so it loads the public API only when a name is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icosa.commands.audit import audit as audit
    from icosa.commands.bench import bench as bench
    from icosa.commands.codebook import codebook as codebook
    from icosa.commands.compile import compile as compile
    from icosa.commands.compile import draft_sheet as draft_sheet
    from icosa.commands.export import export as export
    from icosa.commands.lint import lint as lint
    from icosa.commands.lint import show_ir as show_ir
    from icosa.commands.parity import parity as parity
    from icosa.geometry import compute_axis_codebook as compute_axis_codebook
    from icosa.geometry import compute_axis_codebooks as compute_axis_codebooks
    from icosa.geometry import encode_axes as encode_axes
    from icosa.geometry import quantize_axes as quantize_axes
    from icosa.ir.errors import IcosaError as IcosaError
    from icosa.reports.verdicts import RuleError as RuleError
    from icosa.serving.session import Session as Session
    from icosa.serving.session import inspect as inspect
    from icosa.serving.session import load as load
    from icosa.training.audit import TrainingAudit as TrainingAudit

_API = {
    "commands.audit": ("audit",),
    "commands.bench": ("bench",),
    "commands.codebook": ("codebook",),
    "commands.parity": ("parity",),
    "commands.compile": ("compile", "draft_sheet"),
    "commands.export": ("export",),
    "geometry": ("compute_axis_codebook", "compute_axis_codebooks", "encode_axes", "quantize_axes"),
    "ir.errors": ("IcosaError",),
    "commands.lint": ("lint", "show_ir"),
    "reports.verdicts": ("RuleError",),
    "serving.session": ("Session", "inspect", "load"),
    "training.audit": ("TrainingAudit",),
}


def __getattr__(name: str) -> Any:
    for module, names in _API.items():
        if name in names:
            return getattr(importlib.import_module(f"icosa.{module}"), name)
    raise AttributeError(f"module 'icosa' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [name for names in _API.values() for name in names]
