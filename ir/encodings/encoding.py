"""What a weight encoding must supply. `ir/types.py` imports the encodings, so they import nothing else of the IR."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from icosa.geometry.icosian.snap import Snap, SnappedMap

type Array = NDArray[Any]


@dataclass(frozen=True)
class Product:
    """A served op that multiplies an encoding's blocks by rows of integers."""

    op: str
    reference: Callable[[Array, Array, Array, int], Array]  # of one row; see `kernel.icosian_map` for its arguments
    largest_sum: Callable[[int], int]  # the largest magnitude of an output that sums this many blocks
    input_limit: int | None = None  # the largest magnitude of an input, if there is one
    fraction_bits: int = 0  # with integer activations, an output is the float product times 2^fraction_bits
    parts: int = 1  # the integers that make up one output


class Encoding(ABC):
    """One way to hold a block of four weights in a code of up to 32 bits."""

    dtype: ClassVar[str]  # the IR type of a tensor of codes
    bits: ClassVar[int]  # the size of a block in an artifact
    zero_block: ClassVar[int]  # the code of four zeros, with which kernels pad
    snapped_type: ClassVar[type[SnappedMap]]  # what `snap` gives: its `values` are the weights that the codes stand for
    products: ClassVar[dict[str, Product]]  # by the form of the activations: "integer", and perhaps "icosian"

    @abstractmethod
    def snap(self, weights: Array, method: Snap) -> SnappedMap:
        """Encodes float `weights [outputs, inputs, 4]`."""

    def calibrated_snap(self, weights: Array, hessian: Array, method: Snap, scales: int, passes: int) -> SnappedMap:
        """A snap that keeps the map's outputs close, as `feedback.snap_with_feedback` does. By default, a plain one."""
        return self.snap(weights, method)

    @abstractmethod
    def pack(self, codes: Array) -> Array:
        """The bytes that an artifact stores."""

    @abstractmethod
    def unpack(self, stored: Array, count: int) -> Array:
        """The `count` codes that `pack` was given, as flat uint32."""

    @abstractmethod
    def is_valid(self, codes: Array) -> bool:
        """Whether kernels can read these codes without leaving their tables."""
