"""One map's weights at one of the precisions, with all that the lowering needs to serve them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.snap import SnappedMap, row_slices
from icosa.ir import encodings
from icosa.ir.encodings.encoding import Encoding
from icosa.ir.graph import Node
from icosa.ir.types import Array
from icosa.quantise.basis import SHARED_SPREAD, Basis

type Snapper = Callable[[Encoding, Array], SnappedMap]


@dataclass(frozen=True)
class Level:
    """A precision that a map can have."""

    name: str
    bits: int  # of a block of four weights in an artifact
    decibels: float  # of signal over error, on Gaussian blocks

    @property
    def noise(self) -> float:
        """The energy of the error, as a share of the signal's."""
        return float(10 ** (-self.decibels / 10))


@dataclass(frozen=True)
class EncodedLevel(Level):
    encoding: Encoding
    parts: int = 1  # each part after the first holds what the earlier ones missed


PAIR = EncodedLevel("pair", encodings.PAIR.bits, 21.6, encodings.PAIR)
TRIPLE = EncodedLevel("triple", encodings.TRIPLE.bits, 31.8, encodings.TRIPLE)
FULL = EncodedLevel("full", 2 * encodings.PAIR.bits, 43.3, encodings.PAIR, parts=2)
LEVELS = {level.name: level for level in (PAIR, TRIPLE, FULL)}  # those that a user can ask for, from the fewest bits

# Only `auto` gives these, where `full` is not enough.
EXTRA = EncodedLevel("extra", 2 * encodings.TRIPLE.bits, 63.6, encodings.TRIPLE, parts=2)
EXACT = Level("exact", 160, 140)  # for small maps only: each weight has 32 bits and a byte of exponent


@dataclass(frozen=True)
class Reading:
    """How a map's input is brought to the 11 bits that its tables take."""

    basis: Basis = field(default_factory=Basis)
    rounded: bool = False  # the kernel rounds each term to the nearest. Otherwise it is the one that training models
    wide: bool = False  # the large and the small values of a row are read apart, each at their own exponent
    by_group: bool = False  # each group of outputs scales its own inputs


class Quantised(ABC):
    """The weights that are served in place of one float tensor."""

    level: Level
    error: float  # the relative RMS distance from the float weights, in the basis in which they were snapped

    @property
    def description(self) -> str:
        """The precision, and what is done to the input, as in `triple, shifts, Hadamard 64`."""
        return self.level.name

    @property
    def reads_small_values(self) -> bool:
        """Whether inputs count even when they are far below the largest of their row."""
        return True

    @property
    def reads_rows_as_they_are(self) -> bool:
        """Whether the input is only rounded, with one exponent for a row."""
        return False

    @abstractmethod
    def values(self) -> Array:
        """The float32 weights that are served, in the shape and the basis of those that were given."""


class Exact(Quantised):
    """Weights that are not snapped. Their map is served as elementwise products and a sum."""

    def __init__(self, weights: Node) -> None:
        self.level, self.error, self._weights = EXACT, 0, weights

    def values(self) -> Array:
        return self._weights.array


@dataclass
class Encoded(Quantised):
    """Within each group of the route, `snapped` holds the outputs of one part after those of the part before."""

    snapped: SnappedMap
    level: EncodedLevel
    route: Array  # [groups, fan_in]. A dynamic route is one group that lists every choice
    reading: Reading
    error: float
    is_table: bool = False  # whether its rows are read by index, and not multiplied

    @property
    def description(self) -> str:
        basis, reading = self.reading.basis, self.reading
        extras = {
            "shifts": basis.shifts is not None,
            f"Hadamard {4 * basis.run}": basis.run > 1,
            "wide": reading.wide,
            "by group": reading.by_group,
        }
        return ", ".join([self.level.name, *(name for name, is_used in extras.items() if is_used)])

    @property
    def reads_small_values(self) -> bool:
        return self.reading.wide or self.reading.by_group or self.reading.basis.spread > SHARED_SPREAD

    @property
    def reads_rows_as_they_are(self) -> bool:
        return not self.reads_small_values and self.reading.basis.shifts is None

    def by_part(self, rows: Array) -> Array:
        """Rearranges an array with an entry for each row of `snapped` as `[groups, parts, outputs in a group, ...]`."""
        return rows.reshape(len(self.route), self.level.parts, -1, *rows.shape[1:])

    def _values_of(self, outputs: slice) -> Array:
        """The weights of those outputs in every group, as `[groups, outputs, fan_in, 4]`."""
        some = (self.by_part(x)[:, :, outputs].reshape(-1, *x.shape[1:]) for x in self.snapped)
        total = self.by_part(type(self.snapped)(*some).values(np.float32)).sum(1)
        weights = self.reading.basis.restored(total.reshape(-1, *total.shape[2:]), self.route).reshape(total.shape)
        return icosians.conjugate(weights) if self.is_table else weights

    def values(self) -> Array:
        groups, _, outputs, fan_in = self.by_part(self.snapped.codes).shape
        weights = np.empty((groups, outputs, fan_in, 4), np.float32)
        for some in row_slices(outputs, groups * fan_in):
            weights[:, some] = self._values_of(some)
        return weights.reshape(groups * outputs, -1) if self.is_table else weights.reshape(-1, fan_in, 4)


def _stacked(parts: list[SnappedMap], groups: int) -> SnappedMap:
    if len(parts) == 1:
        return parts[0]

    def stacked(arrays: tuple[Array, ...]) -> Array:
        joined = np.stack([x.reshape(groups, -1) for x in arrays], 1)
        return joined.reshape(-1, *arrays[0].shape[1:])

    return type(parts[0])(*map(stacked, zip(*parts, strict=True)))


def _norm(x: Array) -> float:
    return float(np.sqrt(np.einsum("ofc,ofc->", x, x, dtype=np.float64)))


def quantise(
    weights: Array, route: Array, level: EncodedLevel, reading: Reading, plain: Snapper, last: Snapper
) -> Encoded:
    """Snaps float `weights [outputs, fan_in, 4]`. `last` snaps the last part, and `plain` those before it."""
    rest = reading.basis.of_weights(weights, route)
    size = _norm(rest)
    parts: list[SnappedMap] = []
    for snap in [plain] * (level.parts - 1) + [last]:
        part = snap(level.encoding, rest)
        if parts:  # an output that is already exact must not bring an exponent of its own
            part = part._replace(exponents=np.where(rest.any((1, 2)), part.exponents, parts[0].exponents))
        parts.append(part)
        rest = rest - part.values(np.float32)
    return Encoded(_stacked(parts, len(route)), level, route, reading, _norm(rest) / (size or 1))
