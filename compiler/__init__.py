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
    from icosa.commands.draft_sheet import draft_sheet as draft_sheet
    from icosa.commands.export import export as export
    from icosa.commands.lint import lint as lint
    from icosa.commands.parity import parity as parity
    from icosa.commands.show_ir import show_ir as show_ir
    from icosa.geometry import compute_axis_codebook as compute_axis_codebook
    from icosa.geometry import compute_axis_codebooks as compute_axis_codebooks
    from icosa.geometry import encode_axes as encode_axes
    from icosa.geometry import quantize_axes as quantize_axes
    from icosa.ir.errors import IcosaError as IcosaError
    from icosa.reports.report import RuleError as RuleError
    from icosa.serving.session import Session as Session
    from icosa.serving.session import inspect as inspect
    from icosa.serving.session import load as load
    from icosa.training.audit import TrainingAudit as TrainingAudit

# The module that defines each public name. The imports above say the same to type checkers.
_MODULES = {
    "audit": "commands.audit",
    "bench": "commands.bench",
    "codebook": "commands.codebook",
    "compile": "commands.compile",
    "draft_sheet": "commands.draft_sheet",
    "export": "commands.export",
    "lint": "commands.lint",
    "parity": "commands.parity",
    "show_ir": "commands.show_ir",
    "compute_axis_codebook": "geometry",
    "compute_axis_codebooks": "geometry",
    "encode_axes": "geometry",
    "quantize_axes": "geometry",
    "IcosaError": "ir.errors",
    "RuleError": "reports.report",
    "Session": "serving.session",
    "inspect": "serving.session",
    "load": "serving.session",
    "TrainingAudit": "training.audit",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'icosa' has no attribute {name!r}")
    return getattr(importlib.import_module(f"icosa.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(_MODULES)
