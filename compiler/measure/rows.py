"""Held-out data, cut into the streams that every comparator runs."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from icosa import arrays
from icosa.ir import files
from icosa.ir.errors import IcosaError
from icosa.ir.ports import Interface
from icosa.ir.types import Array, Shape
from icosa.session import text_tokens

LABELS = "labels"
WINDOW, WINDOWS = 512, 64  # text is scored on this many evenly spaced windows, each from zero state


@dataclass(frozen=True)
class Rows:
    inputs: dict[str, Array]  # [steps, streams, *shape]
    steps: int
    streams: int
    labels: Array | None  # in the order of the rows, steps first


@dataclass(frozen=True)
class Data:
    """Text, or arrays by name."""

    content: str | dict[str, Array]

    @staticmethod
    def load(data: files.PathLike | Mapping[str, Any]) -> "Data":
        if isinstance(data, Mapping):
            return Data({name: arrays.as_numbers(name, value) for name, value in data.items()})
        if not isinstance(data, str | os.PathLike):
            raise IcosaError(f"data is a path, or a dict of arrays by input name, not {type(data).__name__}")
        return Data(arrays.read_npz(data) if Path(data).suffix.lower() in (".npz", ".npy") else files.read_text(data))

    @property
    def shapes(self) -> dict[str, Shape]:
        return {} if isinstance(self.content, str) else {name: x.shape for name, x in self.content.items()}

    def sha256(self) -> str:
        """Of the values, whatever their dtype and however the file was saved."""
        if isinstance(self.content, str):
            return hashlib.sha256(self.content.encode()).hexdigest()
        digest = hashlib.sha256()
        for name, array in sorted(self.content.items()):
            with np.errstate(over="ignore"):
                digest.update(f"{name}{array.shape}".encode() + arrays.as_numbers(name, array).astype("<f4").tobytes())
        return digest.hexdigest()

    def rows(self, interface: Interface) -> Rows:
        if isinstance(self.content, str):
            return _text_rows(interface, self.content)
        calls, count, _ = arrays.as_calls(interface.inputs, self.content)
        steps, streams = (count, 1) if interface.states else (1, count)
        labels = None if LABELS in interface.inputs else self.content.get(LABELS)
        inputs = {name: x.reshape(steps, streams, *interface.inputs[name].node.shape) for name, x in calls.items()}
        return Rows(inputs, steps, streams, labels)


def _text_rows(interface: Interface, text: str) -> Rows:
    if not interface.language:
        raise IcosaError("text is data for a language model only: give this model an .npz keyed by input name")
    tokens, port = text_tokens(interface, text), interface.language[0]
    if len(tokens) < 2:
        raise IcosaError("the text has fewer than two bytes, so there is nothing to predict")
    length = min(WINDOW, len(tokens) - 1)
    count = min(WINDOWS, (len(tokens) - 1) // length)
    starts = np.linspace(0, len(tokens) - 1 - length, count).astype(np.int64)
    windows = tokens[np.arange(length + 1)[:, None] + starts].astype(np.int64)
    return Rows({port.name: windows[:-1].reshape(length, count, *port.node.shape)}, length, count, windows[1:].ravel())
