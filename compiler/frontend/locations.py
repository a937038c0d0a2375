"""Source locations, from the notes that PyTorch's exporter leaves on each ONNX node."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

import onnx

from icosa.ir.types import Location

SCOPES = "pkg.torch.onnx.name_scopes"
_FRAME = re.compile(r'File "(?P<path>[^"\n]*)", line (?P<line>\d{1,9}), in [^\n]*(?:\n {4}(?P<code>[^\n]*))?')
_TORCH = re.compile(r"[/\\]torch[/\\]|^<")
_OUR_LAYERS = re.compile(r"[/\\]nn[/\\](base|containers|layers|quaternion|recurrent)\.py$")


def users_frame(paths: Sequence[str]) -> int | None:
    """Picks a stack's innermost frame outside PyTorch, and if possible outside icosa.nn. Outermost comes first."""
    outside = [number for number, path in enumerate(paths) if not _TORCH.search(path)]
    own = [number for number in outside if not _OUR_LAYERS.search(paths[number])]
    return (own or outside)[-1] if outside else None


def locate(node: onnx.NodeProto, file: str) -> Location:
    """Locates a node: at the user's innermost line, or else a line of icosa.nn, or else by its name in the file."""
    scope = node.name or next(iter(node.output), "")
    if not node.metadata_props:
        return Location(file, 0, scope)
    notes = {entry.key: entry.value for entry in node.metadata_props}
    frames = list(_FRAME.finditer(notes.get("pkg.torch.onnx.stack_trace", "")))
    with suppress(ValueError, SyntaxError, IndexError, TypeError, KeyError, RecursionError):
        scope = str(ast.literal_eval(notes[SCOPES])[-2])
    if (number := users_frame([frame["path"] for frame in frames])) is None:
        return Location(file, 0, scope)
    frame = frames[number]
    name = re.split(r"[/\\]", frame["path"])[-1]
    return Location(name, int(frame["line"]), scope, (frame["code"] or "").strip(), frame["path"])
