"""Watches every ATen call inside a `with` block, and judges it under a policy."""

import inspect
import linecache
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from icosa.frontend.locations import users_frame
from icosa.ir.artifact import files
from icosa.ir.graph import at
from icosa.ir.types import Location
from icosa.reports.training_report import TrainingReport
from icosa.rules import sheet
from icosa.rules.findings import Finding
from icosa.rules.nonlinear import functions
from icosa.rules.policy_file import load_policy
from icosa.rules.sums.threshold import Threshold
from icosa.training.reads import Reads
from icosa.training.shadow import Shadow

# The position of a product's left operand.
_PRODUCTS = {
    "mm": 0,
    "bmm": 0,
    "mv": 0,
    "dot": 0,
    "vdot": 0,
    "int_mm": 0,
    "addmm": 1,
    "baddbmm": 1,
    "addmv": 1,
    "addbmm": 1,
}
_COPIES = {
    "to_copy",
    "clone",
    "cat",
    "stack",
    "gather",
    "index",
    "index_select",
    "embedding",
    "flip",
    "roll",
    "repeat",
    "unsafe_view",
}
# Ops outside ATen's core that only move, compare, draw, normalise or update, and so can hide nothing.
_PLAIN = """fused_adam fused_adamw fused_sgd fused_adagrad norm linalg_vector_norm zero copy fill set resize sort
    argsort unique2 kthvalue median bernoulli uniform normal random exponential index_put index_put_impl index_add
    scatter_add native_batch_norm batch_norm_with_update native_batch_norm_backward embedding_bag_backward equal
    embedding_bag_per_sample_weights_backward allclose max min std var_mean is_same_size count_nonzero bincount"""
_RESULTS_KEPT = 100_000


@cache
def _decompositions() -> dict[Any, Any]:
    return dict(core_aten_decompositions())


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


class TrainingAudit(TorchDispatchMode):
    """A context manager that checks the rules on some steps of training. `report` then holds the findings.

    It changes no result, but slows training, so audit a few steps and not a whole run.
    """

    def __init__(self, policy: files.PathLike = "lawful", strict: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._policy = load_policy(policy, strict)
        self._shadow, self._reads = Shadow(), Reads(Threshold.of(self._policy.settings))
        self._findings: dict[Finding, None] = {}
        self._forward_places: dict[int, Location] = {}  # by autograd's sequence number
        self._multiply_adds = {False: 0, True: 0}  # forward and backward
        self._costliest = 0, Location()  # the multiply-adds and place of the costliest backward product
        self._ops, self._was_backward = 0, False
        self._in_derivative = False  # whether the current op is part of a derivative that autograd supplies

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, backward = kwargs or {}, torch._C._current_graph_task_id() != -1
        if (self._was_backward and not backward) or len(self._shadow.results) > _RESULTS_KEPT:
            self._judge_functions()
        self._ops, self._was_backward = self._ops + 1, backward
        result, place = func(*args, **options), self._place(backward)
        with at(place):
            for finding in self._judge(func, args, options, result, place, backward):
                self._findings[replace(finding, places=(place,))] = None
        return result

    def _place(self, backward: bool) -> Location:
        """Locates the current op at the user's innermost line. A built-in backward op takes its forward op's."""
        frames, frame = [], inspect.currentframe()
        while frame and not (backward and frame.f_code.co_name == "_engine_run_backward"):
            if Path(frame.f_code.co_filename).parent != Path(__file__).parent:
                frames.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        number, node = users_frame([path for path, _ in reversed(frames)]), torch._C._current_autograd_node()
        self._in_derivative = backward and number is None and not isinstance(node, BackwardCFunction)
        if number is None:
            sequence = node._sequence_nr() if node else -2  # an op in place is recorded under the next number
            return self._forward_places.get(sequence) or self._forward_places.get(sequence + 1, Location())
        path, line = frames[-1 - number]
        place = Location(Path(path).name, line, "", linecache.getline(path, line).strip(), path)
        if not backward:
            self._forward_places[torch._C._autograd._get_sequence_nr() - 1] = place
        return place

    def _count(self, multiply_adds: int, place: Location, backward: bool) -> None:
        self._multiply_adds[backward] += multiply_adds
        if backward and multiply_adds > self._costliest[0]:
            self._costliest = multiply_adds, place

    def _judge(
        self, func: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any, place: Location, backward: bool
    ) -> Iterable[Finding]:
        name, operands, results = func.overloadpacket.__name__.strip("_"), _tensors(arguments), _tensors(result)
        unverified = [Finding("unverified", f"the inside of {func.name()} cannot be seen")]
        if func.namespace not in ("aten", "profiler", "prim"):
            return unverified
        if many := name.startswith("foreach_"):
            name, arguments = name.removeprefix("foreach_"), [x[0] if isinstance(x, list) else x for x in arguments]
            results = results or operands
        if not operands or not results or name.startswith("new_") or name.endswith("_like"):
            return []
        if "attention" in name:
            fused = (Finding(rule, f"{func.name()} is fused attention") for rule in ("softmax", "dense-contraction"))
            return [] if backward else fused
        if func._schema.is_mutable and not many:  # an op that works in place is judged as the one that does not
            func = getattr(getattr(torch.ops.aten, name, None), func._overloadname, func)
        moves = func.is_view or name in _COPIES
        sums = self._sums(name, arguments, results[0], place, backward)
        known = moves or sums is not None or self._shadow.knows(name) or name in _PLAIN.split()
        if (
            not known
            and func in _decompositions()
            and not func._schema.is_mutable
            and torch.Tag.nondeterministic_seeded not in func.tags
        ):
            return [] if self._look_inside(func, arguments, options, results) else unverified
        # A built-in derivative is not judged: that of a lawful norm divides by a sum, as a softmax does.
        if not self._in_derivative:
            for value in results if moves else results[:1]:
                self._shadow.record(name, arguments, options, value, moves)
        if moves and not backward:
            self._reads.move(func, arguments, options, results)
        elif not (known or {torch.Tag.core, torch.Tag.pointwise} & set(func.tags) or many):
            return unverified
        if backward or moves:
            return []
        return sums if sums is not None else self._reads.elementwise(name, operands, results[0])

    def _look_inside(self, func: Any, arguments: Sequence[Any], options: dict[str, Any], results: list[Tensor]) -> bool:
        """Runs a composite op again as its parts, which are judged in turn."""
        with self, torch.no_grad():
            parts = _decompositions()[func](*arguments, **options)
        for result, part in zip(results, _tensors(parts), strict=False):
            self._shadow.nodes[result] = self._shadow.node(part)
        return parts is not NotImplemented

    def _sums(
        self, name: str, arguments: Sequence[Any], result: Tensor, place: Location, backward: bool
    ) -> Iterator[Finding] | None:
        """Counts the multiply-adds of a product, and returns its findings, which only the forward pass should use."""
        if name in _PRODUCTS:
            a, b = arguments[_PRODUCTS[name] :][:2]
            self._count(result.numel() * a.shape[-1], place, backward)
            return self._reads.product(a, b, result)
        if name == "convolution":
            x, weights, transposed, groups = arguments[0], arguments[1], arguments[6], arguments[8]
            self._count((x if transposed else result).numel() * weights[0].numel(), place, backward)
            part = x.shape[1] // groups
            return self._reads.dense(part * weights[0, 0].numel(), part, x.shape[1])
        if name.startswith("embedding_bag") and name != "embedding_bag_backward" and "per_sample" not in name:
            terms = len(arguments[1]) // max(len(result), 1) if len(arguments) > 6 and arguments[6] is not None else 0
            self._count(terms * result.numel(), place, backward)
            return self._reads.dense(terms, terms, len(arguments[0]))
        if name == "sum":
            x = arguments[0]
            return self._reads.total(x, (arguments[1] if len(arguments) > 1 else None) or range(x.ndim), result)
        return None

    def _judge_functions(self) -> None:
        found = functions.findings(self._shadow.take_program(), self._policy.settings["activation-fit"])
        self._findings.update(dict.fromkeys(found))

    @property
    def report(self) -> TrainingReport:
        self._judge_functions()
        findings, (forward, backward) = list(self._findings), self._multiply_adds.values()
        if backward > (allowed := self._policy.settings["backward-cost"]) * forward:
            message = f"the backward pass takes {backward:,} multiply-adds: over {allowed:g} times {forward:,}"
            findings.append(Finding("dense-contraction", message, (self._costliest[1],)))
        return TrainingReport(self._policy.name, self._policy.judge(findings), self._ops, forward, backward)

    def check(self) -> None:
        """Raises AssertionError, with the report, if a rule was broken or nothing ran."""
        if not (report := self.report).ok or not report.ops:
            raise AssertionError(str(report))

    def enter_in_sheet(self, path: files.PathLike) -> None:
        """Records the result, pass or fail, as the sheet's `experiment.scan`."""
        sheet.enter_scan(path, self.report.findings, " ".join(self.report.summary()))
