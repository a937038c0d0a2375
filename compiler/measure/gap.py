"""Scores two models on the same rows, and holds the difference against a bar."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from icosa.ir.errors import IcosaError
from icosa.ir.ports import MASK, Interface
from icosa.ir.types import Array
from icosa.measure import distance, statistics
from icosa.measure.divergence import Distributions
from icosa.measure.kinds import Kind
from icosa.measure.rows import Rows
from icosa.rules.findings import Finding
from icosa.rules.sheet import UOR_BAR
from icosa.serving import arrays
from icosa.serving.encoder import EMBEDDING

FEWEST_ROWS, FEWEST_LABELLED = 16, 100  # with fewer labels, one row is more than a point of accuracy
_PART_SCORES = 1 << 25  # a text model is run on this many scores at a time, or else on one stream
_BLOCK_SCORES = 1 << 17  # scores that are worked on at a time, so that they stay in the cache
_SAMPLE_SCORES = 1 << 22  # a text model's balanced error is taken on evenly spaced rows with at most this many


def _row_scores(output: Array, labels: Array, kind: Kind, shares: Distributions | None) -> dict[str, Array]:
    """Each row's loss and top-1 hit, as far as the labels and the output allow. `shares` gives a loss to classes."""
    if labels.size == output.size:
        if kind != Kind.CHOICE:
            return {"loss": (output.ravel() - labels) ** 2}
        return {"top1": output.ravel() == labels}
    scores = {"top1": output.reshape(len(labels), -1).argmax(1) == labels}
    return scores | ({"loss": shares.bits(labels.astype(np.int64))} if shares else {})


def _checked_labels(given: Array, output: Array) -> Array:
    labels = arrays.as_numbers("labels", given).astype(np.float64).ravel()
    if not np.isfinite(labels).all():
        raise IcosaError("the labels have a NaN or an infinite value")
    classes = output.shape[-1]
    are_classes = labels.size * classes == output.size and np.isin(labels, np.arange(classes)).all()
    if not (are_classes or labels.size == output.size):
        count = output.size // classes
        raise IcosaError(f"the labels must be {count} classes from 0 to {classes - 1}, or {output.size} target values")
    return labels


def output_error(before: Array, after: Array, kind: Kind) -> float:
    """The error that the bar limits: the share of choices that differ, or else the balanced RMS error."""
    if kind == Kind.CHOICE:
        return float((before != after).mean())
    rows = before.shape[0] * before.shape[1]
    if before.ndim > 2 and distance.holds_quantised_shares(before):
        return distance.relative_error(before, after)
    by_column = kind == Kind.QUANTITY and not (before.ndim > 2 and distance.holds_shares(before))
    return distance.balanced_error(before.reshape(rows, -1), after.reshape(rows, -1), by_column)


def _beats_guessing(hits: Array, labels: Array) -> bool:
    """Whether the float model is right more often than the commonest label is, by two standard errors.

    If it is not, a served model that is wholly wrong could be as accurate, so the labels cannot vouch for it.
    """
    commonest = np.unique(labels, return_counts=True)[1].max() / labels.size
    return bool(hits.mean() > commonest + 2 * math.sqrt(commonest * (1 - commonest) / labels.size))


def _near_ties(scores: Array) -> Array:
    """Which rows have their top two within 1/20 of the best one's lead over the mean."""
    rows, others = np.arange(len(scores)), scores.astype(np.result_type(scores, np.float32))
    first = others.argmax(1)
    best = others[rows, first].astype(np.float64)
    others[rows, first] = -np.inf
    return np.asarray(best - others.max(1) <= (best - scores.mean(1, np.float64)) / 20)


def _agreement(interface: Interface, before: Mapping[str, Array], after: Mapping[str, Array]) -> dict[str, float]:
    """The share of equal values in each output that is an integer, or a float that holds only signs."""
    signs = {name for name, x in before.items() if np.isin(x, (-1, 0, 1)).all() and x.any()}
    discrete = (name for name, port in interface.outputs.items() if name in signs or not port.is_float)
    return {
        name: round(float(np.isclose(before[name], after[name], rtol=0, atol=0.499).mean()), 6) for name in discrete
    }


def _reads_text(interface: Interface) -> bool:
    return bool(interface.language or interface.encoder)


def parts(interface: Interface, rows: Rows) -> Iterator[Rows]:
    """Cuts a text model's rows into groups of whole streams, whose outputs fit in memory. Others stay whole."""
    labels_fit = rows.labels is None or rows.labels.size % (rows.steps * rows.streams) == 0
    if not (_reads_text(interface) and labels_fit):
        yield rows
        return
    count = max(1, _PART_SCORES // (rows.steps * sum(port.node.size for port in interface.outputs.values())))
    for first in range(0, rows.streams, count):
        chosen = np.s_[:, first : first + count]
        labels = None if rows.labels is None else rows.labels.reshape(rows.steps, rows.streams, -1)[chosen].ravel()
        inputs = {name: x[chosen] for name, x in rows.inputs.items()}
        yield replace(rows, inputs=inputs, streams=min(count, rows.streams - first), labels=labels)


def _live_tokens(rows: Rows, *sides: Mapping[str, Array]) -> tuple[Rows, list[dict[str, Array]]]:
    """Makes a row of each token that an encoder read, so that padding does not count as agreement."""
    is_live = np.asarray(rows.inputs[MASK], bool)
    labels = rows.labels
    if labels is not None and labels.size % is_live.size == 0:
        labels = labels.reshape(*is_live.shape, -1)[is_live]
    live_rows = replace(rows, steps=1, streams=int(is_live.sum()), labels=labels)
    return live_rows, [{name: x[is_live][None] for name, x in side.items()} for side in sides]


class Comparison:
    """Scores outputs against reference outputs, a part of the rows at a time.

    Of a text model it keeps a few figures a row, and a bounded sample of the scores. With `softmax`, the scores
    of a language model, and an output named `logits`, are read as logits.
    """

    def __init__(self, interface: Interface, kinds: Mapping[str, Kind], softmax: bool = False) -> None:
        if not interface.outputs:
            states = ", ".join(interface.states)
            raise IcosaError(
                f"the model gives only the next value of {states}, which makes that state, so no gap can be measured: "
                f"add {states} to the data if it is an ordinary input, or give the model another output"
            )
        self._interface, self._kinds = interface, kinds
        self._first, port = next(iter(interface.outputs.items()))
        self._is_embedding = self._first == EMBEDDING
        self._has_classes = kinds[self._first] != Kind.CHOICE and port.node.shape[-1:] > (1,) and not self._is_embedding
        is_named = bool(interface.language) or self._first == "logits"
        self._are_logits = softmax and is_named and port.is_float and not interface.gives_weights
        self._has_divergence = self._has_classes and (self._are_logits or (is_named and interface.gives_weights))
        self._has_log_loss = interface.gives_weights or (self._are_logits and bool(interface.language))
        self._loss_unit = "bits per token" if interface.language else "bits"
        self._count = 0
        self._columns: dict[str, list[Array]] = {}  # each figure of each row: `[steps, streams, n]` for each part
        self._squares = {name: np.zeros(2) for name in interface.outputs}
        self._kept: list[tuple[dict[str, Array], dict[str, Array]]] = []  # whole outputs, or a sample of their rows
        self._stride = 1

    def add(self, rows: Rows, before: Mapping[str, Array], after: Mapping[str, Array]) -> None:
        names, longest = self._interface.outputs, self._interface.longest
        if self._interface.encoder and all(port.node.shape[1:-1] == (longest,) for port in names.values()):
            rows, (before, after) = _live_tokens(rows, *({x: side[x] for x in names} for side in (before, after)))
        count = rows.steps * rows.streams
        old, new = ({x: side[x].reshape(count, 1, *side[x].shape[2:]) for x in names} for side in (before, after))
        labels = None if rows.labels is None else _checked_labels(rows.labels, old[self._first])
        if labels is not None and labels.size == old[self._first].size:
            self._loss_unit = "mean squared error"
        size = max(1, _BLOCK_SCORES // old[self._first][0].size)
        blocks = [
            self._block_figures(
                {name: x[block] for name, x in old.items()},
                {name: x[block] for name, x in new.items()},
                None if labels is None else labels.reshape(count, -1)[block].ravel(),
            )
            for block in (np.s_[first : first + size] for first in range(0, count, size))
        ]
        for key in blocks[0]:
            column = np.concatenate([block[key] for block in blocks])
            self._columns.setdefault(key, []).append(column.reshape(rows.steps, rows.streams, -1))
        self._count += count
        self._keep(old, new)

    def _keep(self, old: dict[str, Array], new: dict[str, Array]) -> None:
        def thinned(sides: tuple[dict[str, Array], ...], stride: int) -> Any:
            return tuple({name: np.ascontiguousarray(x[::stride]) for name, x in side.items()} for side in sides)

        scores = self._count * sum(x[0].size for x in old.values())
        while _reads_text(self._interface) and scores > _SAMPLE_SCORES * self._stride:
            self._stride *= 2
            self._kept = [thinned(sides, 2) for sides in self._kept]
        self._kept.append(thinned((old, new), self._stride))

    def _block_figures(self, old: dict[str, Array], new: dict[str, Array], labels: Array | None) -> dict[str, Array]:
        """Adds a few rows to the sums of squares, and gives the figures of each one's first output."""
        for name, output in old.items():
            if np.isnan(output).any():
                raise IcosaError(f"the float model's output {name} has a NaN on this data")
            self._squares[name] += distance.squares(output, new[name])
        kind, figures = self._kinds[self._first], {}
        before, after = (distance.finite(x).reshape(-1, x.shape[-1]) for x in (old[self._first], new[self._first]))
        shares: list[Any] = [None, None]
        if self._has_divergence or (self._has_log_loss and labels is not None):
            shares = [Distributions(x, self._are_logits) for x in (before, after)]
        if self._has_divergence:
            figures["kl"] = shares[0].divergence(shares[1])
        if self._is_embedding:
            figures["cosine"] = distance.cosines(before, after)
        if self._has_classes:
            figures |= {"changed": before.argmax(1) != after.argmax(1), "close": _near_ties(before)}
        if labels is not None:
            figures["labels"] = labels
            for side, output, own in zip(("before", "after"), (before, after), shares, strict=True):
                scores = _row_scores(output, labels, kind, own if self._has_log_loss else None)
                figures |= {f"{score} {side}": x for score, x in scores.items()}
        return figures

    def _output_figures(self, name: str, before: Array, after: Array, labelled: bool) -> dict[str, Any]:
        """One output's errors. The bar limits `differs` or `balanced_rms`; with `labelled`, accuracy replaces both."""
        is_choice = self._kinds[name] == Kind.CHOICE
        figures = {} if is_choice else {"relative_rms": distance.error_of_squares(self._squares[name])}
        if not labelled:
            figures["differs" if is_choice else "balanced_rms"] = output_error(before, after, self._kinds[name])
        return {key: round(x, 6) for key, x in figures.items()}

    def figures(self) -> dict[str, Any]:
        """`outputs` has each output's errors, and `relative_rms` is the worst of those that hold quantities."""
        names = self._interface.outputs
        columns = {key: np.concatenate(column, 1) for key, column in self._columns.items()}
        before, after = (
            {name: distance.finite(np.concatenate([part[name] for part in side])) for name in names}
            for side in zip(*self._kept, strict=True)
        )
        is_labelled = "top1 before" in columns and _beats_guessing(columns["top1 before"], columns["labels"])
        outputs = {
            name: self._output_figures(name, before[name], after[name], is_labelled and name == self._first)
            for name in names
        }
        worst = max((x["relative_rms"] for x in outputs.values() if "relative_rms" in x), default=None)
        result: dict[str, Any] = {"rows": self._count, "relative_rms": worst, "outputs": outputs}
        if self._has_classes:
            result |= statistics.top_choices(columns["changed"], columns["close"])
        if self._is_embedding:
            result["cosine"] = statistics.cosine_figures(columns["cosine"])
        if self._has_divergence:
            result["kl"] = statistics.divergence_figures(columns["kl"])
        if agreement := _agreement(self._interface, before, after):
            result["agreement"] = agreement
        return result | statistics.label_figures(columns, self._loss_unit)


def compare(
    interface: Interface,
    rows: Rows,
    before: Mapping[str, Array],
    after: Mapping[str, Array],
    kinds: Mapping[str, Kind],
    softmax: bool = False,
) -> dict[str, Any]:
    """Scores the outputs `after` against the reference outputs `before`, all at once."""
    comparison = Comparison(interface, kinds, softmax)
    comparison.add(rows, before, after)
    return comparison.figures()


def _over_uor_bar(
    loss: Mapping[str, Any] | None, top1: Mapping[str, Any] | None, noise_band: float
) -> Iterator[Finding]:
    if top1:
        lost, gained = top1["lost"], top1["gained"]
        allowed = max(24, math.ceil(2 * math.sqrt(lost + gained)))
        if abs(lost - gained) > allowed:
            message = f"{lost} rows are lost at top-1 and {gained} gained, which differ by more than {allowed}"
            yield Finding("export-gap", message)
    if loss and abs(loss["gap"]) > noise_band:
        yield Finding("export-gap", f"the loss moves by {loss['gap']:+.4g}, outside the noise band of {noise_band:g}")


def _outputs_over_bar(outputs: Mapping[str, Mapping[str, float]], bar: Mapping[str, Any]) -> Iterator[Finding]:
    for name, figures in outputs.items():
        limit = bar["relative_rms"]
        if (share := figures.get("differs", 0)) > limit:
            message = f"{share:.1%} of output {name} differs from the float model's, over the bar of {limit:.1%}"
            yield Finding("export-gap", message)
        if (balanced := figures.get("balanced_rms", 0)) > limit:
            whole = figures["relative_rms"]
            message = f"the relative RMS error of output {name} is {balanced:.3g}, over the bar of {limit:g}"
            note = (
                f"that error is in its smaller values: the plain RMS error, which the largest dominate, is {whole:.3g}"
            )
            yield Finding("export-gap", message, note="" if whole > limit else note)


def findings(gap: Mapping[str, Any], bar: Mapping[str, Any]) -> Iterator[Finding]:
    """Reports each figure of a measured gap that is over the bar, and too few rows to judge it on."""
    loss, top1 = gap.get("loss"), gap.get("top1")
    if gap["rows"] < (needed := FEWEST_LABELLED if loss or top1 else FEWEST_ROWS):
        yield Finding("few-rows", f"the export gap is measured on {gap['rows']} rows, and judging it needs {needed}")
    yield from _outputs_over_bar(gap.get("outputs", {}), bar)
    if bar.get("kind") == UOR_BAR and (loss or top1):
        yield from _over_uor_bar(loss, top1, bar["noise_band"])
        return
    if loss and loss["gap"] > bar["loss"] * loss["before"]:
        message = f"the loss rises from {loss['before']:.4g} to {loss['after']:.4g}, over the bar of {bar['loss']:.1%}"
        yield Finding("export-gap", message)
    if top1 and -top1["gap"] > bar["top1"]:
        change = f"from {top1['before']:.2%} to {top1['after']:.2%}"
        yield Finding("export-gap", f"top-1 accuracy falls {change}, over the bar of {100 * bar['top1']:g} points")
