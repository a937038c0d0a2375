"""The parts of an artifact's manifest that describe its program and its status."""

from collections.abc import Mapping
from typing import Any

from icosa.ir.ports import Interface, Port
from icosa.rules.findings import Finding
from icosa.rules.policy import status


def artifact_status(findings: list[Finding], is_measured: bool) -> str:
    """An artifact with no measured gap is never `released` or a `candidate`."""
    found = status(findings)
    return found if is_measured or found in ("refused", "waived") else "unmeasured"


def _describe_ports(ports: Mapping[str, Port]) -> dict[str, Any]:
    return {
        name: {"shape": list(port.node.shape), "type": "float" if port.is_float else "integer"}
        for name, port in ports.items()
    }


def describe_interface(interface: Interface) -> dict[str, Any]:
    return {
        "inputs": _describe_ports(interface.inputs),
        "outputs": _describe_ports(interface.outputs),
        "states": _describe_ports(interface.states),
    }
