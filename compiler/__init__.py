"""icosa compiles a trained float model into an integer program that needs no float unit and no multiplier.

This file runs on every import of a subpackage, so it loads the public API only when a name is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from icosa.api import compile, draft_sheet, lint, parity, show_ir
    from icosa.ir.errors import IcosaError
    from icosa.machine_code import audit
    from icosa.reports import RuleError
    from icosa.session import Session, inspect, load

__all__ = [
    "IcosaError",
    "RuleError",
    "Session",
    "audit",
    "compile",
    "draft_sheet",
    "inspect",
    "lint",
    "load",
    "parity",
    "show_ir",
]
_HOMES = {
    "IcosaError": "ir.errors",
    "RuleError": "reports",
    "audit": "machine_code",
    **dict.fromkeys(("Session", "inspect", "load"), "session"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'icosa' has no attribute {name!r}")
    return getattr(importlib.import_module(f"icosa.{_HOMES.get(name, 'api')}"), name)
