"""Held-out data, cut into the streams that every comparator runs."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from icosa.frontend.source import Source
from icosa.ir.artifact import files
from icosa.ir.errors import IcosaError
from icosa.ir.ports import TOKENS, Interface, Layout, bad_value
from icosa.ir.types import Array, Shape
from icosa.serving import arrays, data_files, encoder
from icosa.serving.arrays import LABELS
from icosa.serving.text import Text

type DataLike = files.PathLike | Mapping[str, Any]
FEWEST_TO_CALIBRATE = 32
WINDOW, WINDOWS = 512, 64  # text is scored on this many evenly spaced windows, each from zero state
_MOST_SCORES, _FEWEST_WINDOWS = 1 << 28, 4  # a wide vocabulary gets fewer windows
LINES = 256  # an encoder is scored on this many evenly spaced lines


@dataclass(frozen=True)
class Rows:
    inputs: dict[str, Array]  # [steps, streams, *shape]
    steps: int
    streams: int
    labels: Array | None  # in the order of the rows, steps first


def _read(path: files.PathLike, source: Source) -> str | dict[str, Array]:
    if not data_files.holds_arrays(path):
        return files.read_text(path)
    try:
        return data_files.read_arrays(path, source.data_shapes, source.strings.holders)
    except IcosaError:
        if source.takes_tokens and Path(path).suffix.lower() in data_files.CSV_SUFFIXES:  # a table is text as well
            return files.read_text(path)
        raise


@dataclass(frozen=True)
class Data:
    """Text, or arrays by name."""

    content: str | dict[str, Array]
    text: Text
    layout: Layout = field(default_factory=Layout)  # how the arrays hold their rows

    @staticmethod
    def load(data: DataLike, text: Text, source: Source) -> Data:
        """Reads data for that model, whose inputs give their names to a file's unnamed arrays and columns."""
        if not isinstance(data, Mapping | str | os.PathLike):
            raise IcosaError(f"data is a path, or a dict of arrays by input name, not {type(data).__name__}")
        found = data if isinstance(data, Mapping) else _read(data, source)
        if isinstance(found, str):
            return Data(found, text)
        content = source.strings.numbered(found)
        used = content.keys() if isinstance(data, Mapping) else source.data_shapes.keys() & content.keys()
        content |= {name: arrays.as_numbers(name, content[name]) for name in used}
        for name in source.data_shapes:
            if name in content and (is_nan := np.isnan(content[name])).any():
                raise bad_value(name, content[name], is_nan)
        return Data(content, text)

    def laid_out(self, layout: Layout) -> Data:
        return replace(self, layout=layout)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {} if isinstance(self.content, str) else {name: x.shape for name, x in self.content.items()}

    def sha256(self) -> str:
        """Hashes the values, whatever their dtype and however the file was saved."""
        if isinstance(self.content, str):
            return hashlib.sha256(self.content.encode()).hexdigest()
        digest = hashlib.sha256()
        for name, array in sorted(self.content.items()):
            with np.errstate(over="ignore"):
                digest.update(f"{name}{array.shape}".encode() + arrays.as_numbers(name, array).astype("<f4").tobytes())
        return digest.hexdigest()

    def split(self, interface: Interface) -> tuple[Data | None, Data]:
        """Splits off a quarter to calibrate on. Too little data is all kept for evaluation."""
        if isinstance(self.content, str):
            cut = len(self.content) // 4
            if interface.encoder:
                cut = self.content.rfind("\n", 0, cut) + 1
            return (
                (Data(self.content[:cut], self.text), Data(self.content[cut:], self.text))
                if cut >= WINDOW
                else (None, self)
            )
        rows = self.rows(interface)
        count = rows.steps * rows.streams
        aside = np.arange(count) < count // 4 if interface.states else np.arange(count) % 4 == 3
        if aside.sum() < FEWEST_TO_CALIBRATE or (rows.labels is not None and rows.labels.size % count):
            return None, self
        calls = {name: x.reshape(count, *x.shape[2:]) for name, x in rows.inputs.items()}
        if rows.labels is not None:
            calls[LABELS] = rows.labels.reshape(count, -1)
        first, second = (Data({name: x[part] for name, x in calls.items()}, self.text) for part in (aside, ~aside))
        return first, second

    def overlaps(self, other: Data, interface: Interface) -> bool:
        """Whether a tenth of the rows or windows that would be used here are in `other` too."""
        if isinstance(self.content, str) and isinstance(other.content, str):
            starts = np.linspace(0, max(0, len(self.content) - WINDOW), WINDOWS).astype(int)
            return 10 * sum(self.content[at : at + WINDOW] in other.content for at in starts) > WINDOWS

        def distinct(rows: Rows) -> set[bytes]:
            columns = [x.reshape(rows.steps * rows.streams, -1).astype(np.float32) for x in rows.inputs.values()]
            return set(map(np.ndarray.tobytes, np.hstack(columns)))

        if sum(port.node.size for port in interface.inputs.values()) < 4:  # such small rows repeat by chance
            return self.sha256() == other.sha256()
        own = distinct(self.rows(interface))
        return 10 * len(own & distinct(other.rows(interface))) > len(own)

    def rows(self, interface: Interface) -> Rows:
        if isinstance(self.content, str):
            return (_line_rows if interface.encoder else _text_rows)(interface, self.content, self.text)
        interface = interface.laid_out(self.layout)
        is_ragged = interface.encoder and np.ndim(self.content.get(TOKENS, ())) < 3
        given = encoder.padded(interface, self.content) if is_ragged else self.content
        calls, count, _ = arrays.as_calls(interface.inputs, given)
        steps, streams = (count, 1) if interface.states else (1, count)
        labels = None if LABELS in interface.inputs else self.content.get(LABELS)
        axis = next((port.batch_axis for port in interface.outputs.values()), 0)
        if labels is not None and axis and labels.ndim > axis:  # they lie as the output does
            labels = np.moveaxis(labels, axis, 0)
        inputs = {name: x.reshape(steps, streams, *interface.inputs[name].node.shape) for name, x in calls.items()}
        return Rows(inputs, steps, streams, labels)


def _line_rows(interface: Interface, content: str, text: Text) -> Rows:
    lines = [line for line in content.split("\n") if line.strip()]
    if not lines:
        raise IcosaError("the text is empty: give an encoder one text on each line")
    chosen = [lines[at] for at in np.linspace(0, len(lines) - 1, min(LINES, len(lines))).astype(int)]
    inputs = encoder.padded(interface, encoder.tokenized(interface, text, chosen)[0])
    return Rows({name: x[None, :, None] for name, x in inputs.items()}, 1, len(chosen), None)


def _text_rows(interface: Interface, content: str, text: Text) -> Rows:
    if not interface.language:
        raise IcosaError(
            "text is data for a language model or an encoder only: give this model an .npz, .npy or .csv file"
        )
    port, vocabulary = interface.language[0], interface.language[1].node.size
    tokens = text.encode(content, vocabulary)
    if len(tokens) < 2:
        raise IcosaError("the text has fewer than two tokens, so there is nothing to predict")
    length = min(WINDOW, interface.longest or WINDOW, len(tokens) - 1)
    count = min(WINDOWS, max(_FEWEST_WINDOWS, _MOST_SCORES // (length * vocabulary)), (len(tokens) - 1) // length)
    starts = np.linspace(0, len(tokens) - 1 - length, count).astype(np.int64)
    windows = tokens[np.arange(length + 1)[:, None] + starts].astype(np.int64)
    if (frame := text.encode("", vocabulary)).size and frame[0] == tokens[0]:  # the tokenizer adds a start token
        windows[0] = frame[0]
    return Rows({port.name: windows[:-1].reshape(length, count, *port.node.shape)}, length, count, windows[1:].ravel())
