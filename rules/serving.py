"""D11 and D30 on what can be served: opaque ops in the source, and anything but primitives in the served program."""

from collections.abc import Iterator

from icosa.ir.graph import Program
from icosa.ir.types import F32
from icosa.rules.findings import Finding

_MULTIPLIES = ("mul", "div", "pow", "matmul", "quaternion_map")


def opaque_ops(program: Program) -> Iterator[Finding]:
    for node in program.nodes:
        if node.op == "opaque":
            name, reason = node.attributes["name"], node.attributes["reason"]
            if reason == "unsupported":
                yield Finding("no-integer-form", f"{name} has no integer form", (node.location,))
            elif reason == "unknown":
                yield Finding("unverified", f"the inside of {name} cannot be seen", (node.location,))


def served_primitives(program: Program) -> Iterator[Finding]:
    for node in program.nodes:
        if node.op in _MULTIPLIES:
            yield Finding("multiplier-at-serving", f"the served program has a {node.op}", (node.location,))
        if node.dtype == F32:
            yield Finding("float-at-serving", "the served program has float values", (node.location,))
