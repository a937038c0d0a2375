"""What an engine needs to know of a program whose code is cached, so that the program is not read again.

An outline is kept under the checksum of an artifact's file, and only once that file's program has been verified. The
checksum is computed on every load, so an outline always speaks for the very bytes that were verified.
"""

import json
from typing import Any, NamedTuple

from icosa.backends.runtime import cache
from icosa.ir.artifact.container import Artifact, stated_checksum
from icosa.ir.graph import STATE, Node, Program, placeholder
from icosa.ir.types import I32, Type
from icosa.ir.verify import SERVED


class Outline(NamedTuple):
    program_hash: str
    ports: Program  # it has the program's inputs and outputs, with their ranges, and need have nothing between them


def _describe(name: str, node: Node) -> list[Any]:
    return [name, node.shape, node.bounds, STATE in node.attributes]


def _port(name: str, shape: list[int], bounds: list[int], is_state: bool) -> Node:
    return placeholder(name, Type(I32, shape), (bounds[0], bounds[1]), is_state)


def _key(content: bytes | memoryview) -> str:
    return f"outline {stated_checksum(content)}"


def keep_outline(artifact: Artifact, content: bytes | memoryview) -> None:
    """Records the outline of a verified artifact, whose file holds `content`."""
    inputs = [_describe(x.name, x) for x in artifact.program.inputs]
    outputs = [_describe(name, x) for name, x in artifact.program.outputs.items()]
    cache.write(_key(content), json.dumps([artifact.program_hash, inputs, outputs]).encode())


def outline(artifact: Artifact) -> Outline:
    """Verifies the artifact's program, unless this compiler has verified the same file before."""
    if artifact.content and (kept := cache.read(_key(artifact.content))):
        program_hash, inputs, outputs = json.loads(bytes(kept))
        ports = Program(SERVED, tuple(_port(*x) for x in inputs), {x[0]: _port(*x) for x in outputs})
        return Outline(program_hash, ports)
    if artifact.content:
        keep_outline(artifact, artifact.content)
    return Outline(artifact.program_hash, artifact.program)
