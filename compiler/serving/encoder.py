"""Feeds an encoder texts or token numbers of any lengths. Its program takes rows of its longest length, and a mask."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.ports import MASK, TOKEN_TYPES, TOKENS, Interface
from icosa.ir.types import Array
from icosa.serving import arrays
from icosa.serving.text import Passage, Text, warn_of_length

EMBEDDING = "sentence_embedding"  # the output of a model that pools its tokens
_GROUP_WORDS = 1 << 22  # rows are served together until their inputs and outputs take this much


def _longest(interface: Interface) -> int:
    if not (interface.encoder and interface.longest):
        instead = "give it a prompt to continue" if interface.language else "give it arrays by input name"
        raise IcosaError(f"this model is not a text encoder: {instead}")
    return interface.longest


def _stacked(rows: Sequence[Any], width: int) -> Array:
    """Rows of unequal lengths, with zeros after each."""
    result = np.zeros((len(rows), width), np.result_type(np.int64, *{np.asarray(row).dtype for row in rows}))
    for padded, row in zip(result, rows, strict=True):
        padded[: len(row)] = row
    return result


def tokenized(interface: Interface, text: Text, passages: Sequence[Passage]) -> tuple[dict[str, list[Any]], int]:
    """Each input's row for each passage, and how many passages lost their end to the model's length."""
    longest = _longest(interface)
    encodings = text.encode_passages(passages, min(longest, text.conventions.longest or longest))
    inputs = {TOKENS: [x.ids for x in encodings], TOKEN_TYPES: [x.type_ids for x in encodings]}
    return inputs, sum(bool(x.overflowing) for x in encodings)


def _rows(name: str, value: Any) -> list[Array]:
    """One input's rows, from a matrix, a list of rows of any lengths, or one row."""
    is_list_of_rows = isinstance(value, list | tuple) and any(hasattr(row, "__len__") for row in value[:1])
    given = value if is_list_of_rows else np.atleast_2d(arrays.as_numbers(name, value))
    rows = [arrays.as_numbers(name, row) for row in given]
    if not rows or any(row.ndim != 1 or not row.size for row in rows):
        raise IcosaError(f"input {name} takes rows of at least one token each")
    return rows


def _checked_rows(interface: Interface, inputs: Mapping[str, Any]) -> dict[str, list[Array]]:
    """The rows of every input. A mask that is not given is ones, and token types are zeros."""
    longest = _longest(interface)
    if TOKENS not in inputs:
        raise IcosaError(f"input {TOKENS} is missing (given: {', '.join(map(str, inputs)) or 'nothing'})")
    given = {name: _rows(name, inputs[name]) for name in interface.inputs if name in inputs}
    lengths = list(map(len, given[TOKENS]))
    if max(lengths) > longest:
        raise IcosaError(
            f"a row has {max(lengths):,} tokens, and the model reads at most {longest:,}: "
            "shorten it, or compile with a larger --max-length"
        )
    for name, rows in given.items():
        if list(map(len, rows)) != lengths:
            raise IcosaError(f"input {name} does not have the shape of {TOKENS}")
    for name in interface.inputs.keys() - given.keys():
        given[name] = [np.full(length, int(name == MASK)) for length in lengths]
    return given


def padded(interface: Interface, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Every input as `[rows, longest]`, which is how the program takes it."""
    return {name: _stacked(rows, _longest(interface)) for name, rows in _checked_rows(interface, inputs).items()}


def serve(
    interface: Interface, text: Text, inputs: Any, run: Callable[[dict[str, Array]], dict[str, Array]]
) -> dict[str, Array]:
    """The outputs for texts, or for token numbers by input name. A token's outputs run to the longest row's end."""
    longest = _longest(interface)
    if not hasattr(inputs, "keys"):
        if not (passages := listed(inputs)):
            raise IcosaError("there is no text to read")
        inputs, cut = tokenized(interface, text, passages)
        if cut:
            warn_of_length(f"{cut:,} of {len(passages):,} texts were longer than the model reads, and lost their end")
    rows = _checked_rows(interface, inputs)
    width = max(map(len, rows[TOKENS]))
    words = sum(port.node.size for port in (interface.inputs | interface.outputs).values())
    group_size, parts = max(1, _GROUP_WORDS // words), []
    for first in range(0, len(rows[TOKENS]), group_size):
        results = run({name: _stacked(x[first : first + group_size], longest) for name, x in rows.items()})
        parts.append({name: x[:, :width].copy() if x.shape[1:-1] == (longest,) else x for name, x in results.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def embedding_width(interface: Interface) -> int:
    _longest(interface)
    if EMBEDDING not in interface.outputs:
        raise IcosaError(
            f"this model gives {', '.join(interface.outputs)} and no embedding, since its folder has no "
            "sentence-transformers modules.json to say how to pool: use run"
        )
    return interface.outputs[EMBEDDING].node.shape[-1]


def listed(texts: Any) -> list[Passage]:
    try:
        return [texts] if isinstance(texts, str) else list(texts)
    except TypeError:
        raise IcosaError(f"an encoder reads a list of texts, or arrays by name, not {type(texts).__name__}") from None
