"""A program as one PTX module that holds its kernels, its weights, and a description of how to launch it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from icosa.backends import targets
from icosa.backends.codegen.code import ALIGNMENT
from icosa.backends.runtime.engine import Record, Records
from icosa.ir.graph import Program


def _global(name: str, content: bytes) -> str:
    words = np.frombuffer(content + bytes(-len(content) % 8), "<u8").tolist()
    lines = (", ".join(map(str, words[start : start + 8])) for start in range(0, len(words), 8))
    return f".visible .global .align {ALIGNMENT} .u64 {name}[{len(words)}] = {{\n" + ",\n".join(lines) + "\n};\n"


def _layout(record: Record) -> dict[str, Any]:
    fields = {name: {"word": span.start, "shape": record.shapes[name]} for name, span in record.fields.items()}
    return {"words": record.size, "fields": fields}


def to_ptx(program: Program, manifest: Mapping[str, Any], target: targets.Target) -> tuple[bytes, dict[str, Any]]:
    """The text, and the description that its global `icosa_description` holds as JSON, with the manifest."""
    binary, records = targets.build(program, target), Records.of(program)
    description = {
        "launches": [launch._asdict() for launch in binary.launches],
        "arena_words": binary.arena_size,
        "constant_bytes": len(binary.constants),
        **{kind: _layout(getattr(records, kind)) for kind in ("inputs", "outputs", "states")},
    }
    text = json.dumps(description | {"manifest": manifest})
    data = _global("icosa_description", text.encode() + b"\0") + _global("icosa_constants", bytes(binary.constants))
    return binary.code + f"\n// {text}\n{data}".encode(), description
