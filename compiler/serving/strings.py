"""A model that takes or gives strings is served with their positions in a list. Data may hold the strings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.serving.arrays import LABELS

_UNKNOWN = -1  # an input string that the model does not hold


@dataclass(frozen=True)
class Strings:
    known: tuple[str, ...] = ()
    holders: frozenset[str] = frozenset()  # the names of the arrays that are strings in the source model

    @staticmethod
    def of(record: Mapping[str, Any] | None, first_output: str = "") -> Strings:
        """`record` is the manifest's `labels`. The labels are strings if the first output is."""
        if not record:
            return Strings()
        ports = frozenset(record.get("string_ports", ()))
        return Strings(tuple(record["strings"]), ports | {LABELS} if first_output in ports else ports)

    def numbered(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The arrays, with positions in place of strings. Those that already hold numbers stay as they are."""
        positions = {string: position for position, string in enumerate(self.known)}
        results = dict(arrays)
        for name in self.holders & arrays.keys():
            given = np.asarray(arrays[name])
            if given.dtype.kind not in "OSUT":
                continue
            strings = given.astype(str).ravel().tolist()
            if name == LABELS and (unknown := [x for x in strings if x not in positions]):
                raise IcosaError(f"the label {unknown[0]!r} is not one of the model's classes")
            results[name] = np.array([positions.get(x, _UNKNOWN) for x in strings], np.int64).reshape(given.shape)
        return results
