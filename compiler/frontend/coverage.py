"""Prints the page that lists the ONNX ops which icosa reads."""

import textwrap
from typing import Any

import onnx

from icosa.frontend import onnx_graph  # noqa: F401 (it fills CONVERTERS)
from icosa.frontend.converters import CONVERTERS


def page() -> str:
    standard: dict[str, Any] = {schema.name: schema for schema in onnx.defs.get_all_schemas() if not schema.domain}
    composite = {
        name for name, schema in standard.items() if schema.has_function or schema.has_context_dependent_function
    }
    sections = {
        "Converted": (
            "Shapes, axes and paddings must not depend on the data. Integers divide only by one positive constant. "
            "Shifts, and casts to uint32, compile where ranges show that no value passes 31 bits. "
            "DeformConv is judged, and not compiled.",
            standard.keys() & CONVERTERS.keys(),
        ),
        "Expanded": ("These compile if the ops in ONNX's definition of them do.", composite - CONVERTERS.keys()),
        "ONNX Runtime's own": (
            "The attention ops and BiasSoftmax are judged, and not compiled.",
            {name.rpartition("::")[2] for name in CONVERTERS.keys() - standard.keys()},
        ),
    }
    parts = ["# Supported ops", "Any other standard op is `no-integer-form`, unless all its operands are constant."]
    for title, (note, names) in sections.items():
        parts += [f"## {title}", textwrap.fill(note, 120), textwrap.fill(", ".join(sorted(names)), 120)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
