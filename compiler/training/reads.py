"""Finds dense sums while PyTorch runs, by tracking which elements of an earlier tensor each sum reads.

Ops that only move elements are recorded lazily. When a sum needs them, they are replayed on a tensor of positions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from icosa.rules.findings import Finding
from icosa.rules.sums.threshold import Threshold

_POSITION_BITS = 31  # a product of two activations packs both their positions into one integer


@dataclass(frozen=True)
class _Origin:
    """Where a tensor's elements lie in its source: the last value that was computed, and not just moved."""

    source: object
    shape: tuple[int, ...]
    positions: Callable[[], Tensor]
    is_weights: bool = False
    gathered: bool = False  # read with an index, and so perhaps different for each sample
    products: int = 0  # each element sums this many weights times that element, or times its block
    pairs: Callable[[], Tensor] | None = None  # for products of two different activations: the positions of both
    mapped: tuple[_Origin, Tensor] | None = None  # for a map's result: its input, and what one output reads of that


def _fresh(tensor: Tensor, is_weights: bool = False) -> _Origin:
    """The origin of a tensor that is its own source."""
    shape = tuple(tensor.shape)
    return _Origin(object(), shape, lambda: torch.arange(math.prod(shape)).view(shape), is_weights)


class Reads:
    def __init__(self, threshold: Threshold) -> None:
        self.threshold = threshold
        self.origins: Any = WeakIdKeyDictionary()

    def origin(self, tensor: Tensor) -> _Origin:
        if tensor not in self.origins:
            self.origins[tensor] = _fresh(tensor, isinstance(tensor, torch.nn.Parameter))
        found: _Origin = self.origins[tensor]
        return found

    def dense(self, terms: int, part: int, whole: int) -> Iterator[Finding]:
        if self.threshold.is_dense(terms, part, whole):
            yield Finding("dense-contraction", self.threshold.reach(part, whole, "input channels"))

    def _channels(self, x: _Origin, reads: Tensor) -> int:
        """How many channels the source has: the axes along which `reads` differ are its channel axes."""
        coordinates = np.unravel_index(reads.numpy().ravel(), x.shape or (1,))
        return math.prod(size for size, along in zip(x.shape, coordinates, strict=False) if np.ptp(along))

    def move(self, func: Any, arguments: Sequence[Any], options: dict[str, Any], results: Sequence[Tensor]) -> None:
        """Records an op that only rearranges or copies elements."""
        name = func.overloadpacket.__name__
        joins = not isinstance(arguments[0], Tensor)  # `cat` and `stack` take a list
        parts = [self.origin(x) for x in (arguments[0] if joins else arguments[:1])]
        if len({part.source for part in parts}) > 1 or name == "embedding":
            weights = all(part.is_weights for part in parts) and name != "embedding"
            self.origins.update({result: _fresh(result, weights) for result in results})
            return
        rest = tree_map_only(Tensor, Tensor.cpu, arguments[1:])

        def replay(field: str, number: int) -> Tensor:
            given = [getattr(part, field)().contiguous() for part in parts]
            moved = given[0] if name in ("_to_copy", "clone") else func(given if joins else given[0], *rest, **options)
            result: Tensor = moved if isinstance(moved, Tensor) else moved[number]
            return result

        gathered = parts[0].gathered or name in ("index", "index_select")
        for number, result in enumerate(results):
            positions, pairs = (partial(replay, field, number) for field in ("positions", "pairs"))
            self.origins[result] = replace(
                parts[0], positions=positions, pairs=parts[0].pairs and pairs, gathered=gathered
            )

    def elementwise(self, name: str, operands: Sequence[Tensor], result: Tensor) -> Iterator[Finding]:
        """Records an elementwise op. It yields a finding if it adds maps that are dense together."""
        tensors = [x for x in operands if x.numel() > 1]
        shape = result.shape
        origins = [self.origin(x) for x in tensors]
        weights = [x.shape for x, origin in zip(tensors, origins, strict=True) if origin.is_weights]
        others = [origin for origin in origins if not origin.is_weights]
        has_activation = any(x.requires_grad and not self.origin(x).is_weights for x in tensors)
        only_changes_weights = shape in weights and not has_activation
        multiplies_activations = (
            name == "mul"
            and len(others) == 2
            and all(x.requires_grad for x in tensors)
            and tensors[0] is not tensors[1]
        )
        found = _fresh(result)
        if only_changes_weights or not others:
            found = _fresh(result, bool(weights))
        elif name in ("mul", "div", "neg") and len(others) == 1 and (weights or others[0].products):
            x = others[0]
            products = max(x.products, bool(weights))
            found = _Origin(x.source, x.shape, lambda: x.positions().expand(shape), products=products)
        elif name in ("mul", "div", "neg", "add") and len(others) == 1:  # a scale or a bias
            found = replace(found, pairs=others[0].pairs if name != "add" else None, mapped=others[0].mapped)
        elif multiplies_activations:
            a, b = others
            found = replace(found, pairs=lambda: ((a.positions() << _POSITION_BITS) | b.positions()).expand(shape))
        elif name in ("add", "sub") and len(others) == 2:
            a, b = others
            if a.products and b.products and a.source is b.source:
                found = replace(a, products=a.products + b.products)
            elif a.mapped and b.mapped and a.mapped[0].source is b.mapped[0].source:
                reads = torch.unique(torch.cat([a.mapped[1], b.mapped[1]]))
                found = replace(found, mapped=(a.mapped[0], reads))
                yield from self.dense(len(reads), len(reads), self._channels(a.mapped[0], reads))
        self.origins[result] = found

    def total(self, x: Tensor, axes: Sequence[int], result: Tensor) -> Iterator[Finding]:
        """Judges a sum of `x` over `axes`, if its terms are products."""
        origin = self.origin(x)
        count = x.numel() // max(result.numel(), 1)
        if not (origin.pairs or origin.products) or not x.numel():
            return
        positions = origin.pairs() if origin.pairs else origin.positions()
        last_axes = tuple(range(-len(axes), 0))
        positions = positions.movedim(tuple(axes), last_axes).reshape(result.numel(), count)
        reads, terms = torch.unique(positions[0]), count * origin.products
        if origin.pairs:
            sides = reads >> _POSITION_BITS, reads & ((1 << _POSITION_BITS) - 1)
            if count > self.threshold.terms and all(len(torch.unique(side)) > 1 for side in sides):
                yield Finding("dense-contraction", f"it sums {count} products of two activations")
        elif terms <= 4:  # one block of a larger sum
            self.origins[result] = replace(origin, positions=lambda: positions[:, 0].view(result.shape), products=terms)
        else:
            whole = self._channels(origin, reads)
            yield from self.dense(terms, min(len(reads) * origin.products, whole), whole)

    def product(self, a: Tensor, b: Tensor, result: Tensor) -> Iterator[Finding]:
        """Judges `a @ b`, for vectors, matrices or batches of them."""
        inner = a.shape[-1]
        on_left = self.origin(a).is_weights and not self.origin(b).is_weights
        if not a.numel() or not b.numel():
            return

        def as_rows(operand: Tensor, is_right: bool) -> Tensor:
            rows = operand.mT if is_right and operand.ndim > 1 else operand
            return rows.reshape(len(rows) if rows.ndim == 3 else 1, -1, inner)

        x, weights = (b, a) if on_left else (a, b)
        origin, reads = self.origin(x), as_rows(self.origin(x).positions(), on_left)
        if not self.origin(weights).is_weights:
            other = self.origin(weights)
            squares = other.source is origin.source and torch.equal(as_rows(other.positions(), True), reads)
            if inner > self.threshold.terms and not (squares and reads.shape[1] == 1):
                yield Finding("dense-contraction", f"it sums {inner} products of two activations")
            return
        grouped = weights.ndim == 3 and weights.stride(0) and not self.origin(weights).gathered
        first = torch.unique(reads[0, 0])  # what the first output reads
        whole = self._channels(origin, reads[:, 0] if grouped else reads[0, 0])
        self.origins[result] = replace(_fresh(result), mapped=(origin, first))
        if self.threshold.is_dense(inner, len(first), whole):
            used = int(as_rows(weights, not on_left).count_nonzero(-1).max()) or inner  # all zeros are untrained
            routed = Finding("dense-kernel", "a routed map is computed as a full product")
            yield from list(self.dense(used, min(used, len(first)), whole)) or [routed]
