"""The parts of an artifact's manifest that describe its program and its status."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from icosa.geometry.icosian.snap import Snap, SnappedMap
from icosa.ir import encodings
from icosa.ir.graph import Node, Program
from icosa.ir.ops import MAPS
from icosa.ir.ports import Interface, Port
from icosa.rules import sheet as sheets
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


def describe_maps(program: Program, snaps: Mapping[Node, SnappedMap], method: Snap, activations: str) -> dict[str, Any]:
    hashes = [
        {"weights": sheets.array_hash(weights.array), "codes": sheets.array_hash(snapped.codes)}
        for weights, snapped in snaps.items()
    ]
    return {
        "count": sum(node.op in MAPS for node in program.nodes),
        "blocks": sum(x.codes.size for x in snaps.values()),
        "bits_per_block": encodings.DEFAULT.bits,
        "snap": asdict(method),
        "activations": activations,
        "snapped": hashes,
    }
