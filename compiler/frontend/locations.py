"""Source locations, from the notes that PyTorch's exporter leaves on each ONNX node."""

import ast
import re
from contextlib import suppress

import onnx

from icosa.ir.types import Location

_FRAME = re.compile(r'File "(?P<path>[^"\n]*)", line (?P<line>\d{1,9}), in [^\n]*(?:\n {4}(?P<code>[^\n]*))?')
_TORCH = re.compile(r"[/\\]torch[/\\]|^<")
_OUR_LAYERS = re.compile(r"[/\\]nn[/\\](containers|layers|quaternion|recurrent)\.py$")


def locate(node: onnx.NodeProto, file: str) -> Location:
    """The innermost line of the user's own code; failing that of our layers; failing that the node in its file."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    frames = [f for f in _FRAME.finditer(notes.get("pkg.torch.onnx.stack_trace", "")) if not _TORCH.search(f["path"])]
    scope = node.name or next(iter(node.output), "")
    with suppress(ValueError, SyntaxError, IndexError, TypeError, KeyError, RecursionError):
        scope = str(ast.literal_eval(notes["pkg.torch.onnx.name_scopes"])[-2])
    if not frames:
        return Location(file, 0, scope)
    frame = ([f for f in frames if not _OUR_LAYERS.search(f["path"])] or frames)[-1]
    return Location(re.split(r"[/\\]", frame["path"])[-1], int(frame["line"]), scope, (frame["code"] or "").strip())
