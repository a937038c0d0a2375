"""Searches for sizes of dynamic axes that fit a model, so that it can be judged when nothing gives them.

It climbs: a change is kept if the import gets further with it.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import onnx
from onnx import TensorProto, numpy_helper

from icosa.frontend.onnx_graph import Imported, NodeError
from icosa.ir.errors import IcosaError

type Sizes = Mapping[str, int]
FIRST_SIZE = 16
_LONGEST, _MOST_ELEMENTS = 1 << 16, 1 << 22
_NODE_BUDGET = 40_000  # the nodes that all attempts together may import
_DOUBLINGS = [1 << bits for bits in range(5, 17)]
_OTHER_SIZES = [*range(1, 65), *range(96, 513, 32)]


def _stated_sizes(graph: onnx.GraphProto) -> list[int]:
    """The sizes of the weights, and the numbers in constant shapes. A dynamic axis often has to equal one."""
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute if a.HasField("t"))]
    sizes = [n for tensor in tensors for n in tensor.dims]
    for tensor in tensors:
        if tensor.data_type == TensorProto.INT64 and math.prod(tensor.dims) <= 8 and not tensor.external_data:
            sizes += numpy_helper.to_array(tensor).ravel().tolist()
    return sorted({n for n in sizes if 0 < n <= _LONGEST})


def _changes(sizes: Sizes, graph: onnx.GraphProto) -> Iterator[Sizes]:
    """Other sizes to try, for all guessed axes together and for each alone."""
    guessed = [key for key, size in sizes.items() if size != 1]
    for size in dict.fromkeys([*_DOUBLINGS, *_stated_sizes(graph), *_OTHER_SIZES]):
        for keys in dict.fromkeys([tuple(guessed), *((key,) for key in sizes)]):
            changed = {**sizes, **dict.fromkeys(keys, size)}
            if changed != sizes and math.prod(changed.values()) <= _MOST_ELEMENTS:
                yield changed


class _Attempt:
    def __init__(self, read: Callable[[Sizes], Imported], sizes: Sizes) -> None:
        self.sizes = sizes
        self.result: Imported | NodeError
        try:
            self.result = read(sizes)
        except NodeError as error:
            self.result, self.nodes, self.fits = error, error.nodes, False
            self.progress = False, error.nodes
        else:  # an axis that is too short may also leave a slice empty
            self.nodes = len(self.result.uses)
            self.fits = all(node.size or node.data is not None for node in self.result.program.nodes)
            self.progress = True, int(self.fits)


def fitted(read: Callable[[Sizes], Imported], sizes: Sizes, graph: onnx.GraphProto, advice: str) -> Imported:
    """Imports the model, starting from those sizes. If none fit, the error ends with `advice`."""
    best, budget = _Attempt(read, sizes), _NODE_BUDGET
    changes = _changes(sizes, graph)
    while not best.fits and budget > 0 and (changed := next(changes, None)):
        try:
            attempt = _Attempt(read, changed)
        except IcosaError:  # an input would be over the limit of elements
            budget -= best.nodes
            continue
        budget -= attempt.nodes + len(graph.initializer)
        if attempt.progress > best.progress:
            best, changes = attempt, _changes(changed, graph)
    if isinstance(best.result, NodeError):
        raise IcosaError(f"{best.result}. {advice}")
    return best.result
