"""Finds the batch among a model's dynamic axes. Where its place and name leave doubt, the graph decides.

The batch is the first of them along which the model keeps rows apart. In `[time, batch, width]`, as PyTorch's
recurrent layers take it, that is the second.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from icosa.frontend.input_axes import Axis, BatchAxes, InputAxes
from icosa.ir.errors import IcosaError
from icosa.ir.graph import Program
from icosa.measure.dependence import FEW_ROWS, follow_rows


class Batch(NamedTuple):
    axes: BatchAxes
    sizes: Mapping[str, int]  # by key, for other axes whose size nothing gives


type Reader = Callable[[Batch, int], Program]  # imports the model for that many rows


class _Verdict(Enum):
    SEPARATE = auto()
    MIXED = auto()
    ONE_ROW = auto()  # the model's shapes fit no more
    UNFIT = auto()


def _verdict(read: Reader, batch: Batch) -> _Verdict:
    try:
        single = read(batch, 1)
    except IcosaError:
        return _Verdict.UNFIT
    try:
        several = read(batch, FEW_ROWS)
    except IcosaError:
        return _Verdict.ONE_ROW
    return _Verdict.MIXED if follow_rows(single, several, FEW_ROWS, batch.axes).fault else _Verdict.SEPARATE


def _first_axes(inputs: InputAxes, states: Collection[str]) -> Iterator[Axis]:
    """The axes that could be the batch, likeliest first. State makes rows consecutive steps, which may well be time."""
    free = [x for x in inputs.dynamic if inputs.fixed_size(x) in (None, 1)]
    free = [x for x in free if x.input not in states] or free
    for axis in sorted(free, key=lambda x: (bool(x.position) if states else not x.is_named_batch, x.position)):
        if axis.is_named_batch or inputs.declared[axis.input][0] != 1:  # otherwise that 1 is the batch
            yield axis


def _candidates(inputs: InputAxes, first: Axis, states: Collection[str]) -> list[Batch]:
    certain, possible = inputs.batch_with(first, states)
    ones = {axis.key: 1 for axis in inputs.dynamic if possible.get(axis.input) == axis.position}
    return [Batch(certain | possible, {}), Batch(certain, ones)] if possible else [Batch(certain, {})]


def _is_usual(first: Axis) -> bool:
    return first.position == 0 or first.is_named_batch


def presumed(inputs: InputAxes, states: Collection[str]) -> Batch:
    """The batch that an axis's place or name suggests."""
    first = next(filter(_is_usual, _first_axes(inputs, states)), None)
    return _candidates(inputs, first, states)[0] if first else Batch({}, {})


def chosen(inputs: InputAxes, states: Collection[str], read: Reader) -> Batch:
    """The batch that the graph bears out. If none has separate rows, it is one that will be refused for that."""
    firsts: dict[frozenset[tuple[str, int]], Axis] = {}
    for first in _first_axes(inputs, states):
        firsts.setdefault(frozenset(inputs.batch_with(first, states)[0].items()), first)
    mixed = []
    for first in firsts.values():
        candidates = _candidates(inputs, first, states)
        if len(candidates) == 1 and (first.is_named_batch or (len(firsts) == 1 and _is_usual(first))):
            return candidates[0]
        verdicts = []
        for batch in candidates:
            verdicts.append(_verdict(read, batch))
            if verdicts[-1] == _Verdict.SEPARATE:
                return batch
        if _is_usual(first) and _Verdict.MIXED in verdicts:
            mixed.append(candidates[verdicts.index(_Verdict.MIXED)])
        elif _is_usual(first) and not mixed and _Verdict.ONE_ROW in verdicts:
            return candidates[verdicts.index(_Verdict.ONE_ROW)]
    return mixed[0] if mixed else presumed(inputs, states)
