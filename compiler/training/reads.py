"""What a sum of products reads while PyTorch runs. Moves are replayed on positions, when a sum asks for them."""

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

_PAIR = 31  # a product of two activations has both their positions, this many bits apart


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
        name, joins = func.overloadpacket.__name__, not isinstance(arguments[0], Tensor)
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
        tensors, shape = [x for x in operands if x.numel() > 1], result.shape
        origins = [self.origin(x) for x in tensors]
        weights = [x.shape for x, origin in zip(tensors, origins, strict=True) if origin.is_weights]
        others = [origin for origin in origins if not origin.is_weights]
        found = _fresh(
            result, shape in weights and not any(x.requires_grad and not self.origin(x).is_weights for x in tensors)
        )
        if found.is_weights or not others:
            found = _fresh(result, bool(weights))
        elif name in ("mul", "div", "neg") and len(others) == 1 and (weights or others[0].products):
            x = others[0]
            products = max(x.products, bool(weights))
            found = _Origin(x.source, x.shape, lambda: x.positions().expand(shape), products=products)
        elif name in ("mul", "div", "neg", "add") and len(others) == 1:  # a scale or a bias
            found = replace(found, pairs=others[0].pairs if name != "add" else None, mapped=others[0].mapped)
        elif (
            name == "mul"
            and len(others) == 2
            and all(x.requires_grad for x in tensors)
            and tensors[0] is not tensors[1]
        ):
            a, b = others
            found = replace(found, pairs=lambda: (a.positions() << _PAIR | b.positions()).expand(shape))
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
        origin, count = self.origin(x), x.numel() // max(result.numel(), 1)
        if not (origin.pairs or origin.products) or not x.numel():
            return
        positions = (
            (origin.pairs or origin.positions)()
            .movedim(tuple(axes), tuple(range(-len(axes), 0)))
            .reshape(result.numel(), count)
        )
        reads, terms = torch.unique(positions[0]), count * origin.products
        if origin.pairs:
            sides = reads >> _PAIR, reads & (1 << _PAIR) - 1
            if count > self.threshold.terms and all(len(torch.unique(side)) > 1 for side in sides):
                yield Finding("dense-contraction", f"it sums {count} products of two activations")
        elif terms <= 4:  # one block of a larger sum
            self.origins[result] = replace(origin, positions=lambda: positions[:, 0].view(result.shape), products=terms)
        else:
            whole = self._channels(origin, reads)
            yield from self.dense(terms, min(len(reads) * origin.products, whole), whole)

    def product(self, a: Tensor, b: Tensor, result: Tensor) -> Iterator[Finding]:
        """`a @ b`, for vectors, matrices or batches of them."""
        inner, on_left = a.shape[-1], self.origin(a).is_weights and not self.origin(b).is_weights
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
        first, whole = torch.unique(reads[0, 0]), self._channels(origin, reads[:, 0] if grouped else reads[0, 0])
        self.origins[result] = replace(_fresh(result), mapped=(origin, first))
        if self.threshold.is_dense(inner, len(first), whole):
            used = int(as_rows(weights, not on_left).count_nonzero(-1).max()) or inner  # all zero is only a start
            routed = Finding("dense-kernel", "a routed map is computed as a full product")
            yield from list(self.dense(used, min(used, len(first)), whole)) or [routed]
