"""From PyTorch to ONNX, guarding against the exports that would be silently wrong."""

import contextlib
import importlib
import inspect
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.utils._pytree import tree_leaves

from icosa import nn
from icosa.frontend.locations import SCOPES
from icosa.frontend.source import Source, Trial
from icosa.frontend.torch_weights import detach_weights
from icosa.ir.errors import IcosaError, first_line
from icosa.ir.graph import next_name
from icosa.measure.dependence import row_fault
from icosa.nn.base import Stateful
from icosa.nn.weights import matched, read_weights

_TRACED_ROWS = 31  # the most rows whose dependence on each other is followed


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the exporter, which logs, warns and prints whole graphs even when it succeeds."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Turns any exception from user code or the exporter into an `IcosaError` that starts with `failure`."""
    try:
        yield
    except IcosaError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise IcosaError(f"{failure}: {' '.join(str(cause).split())[:400] or first_line(cause)}") from error


def _distances(a: torch.Tensor, b: torch.Tensor, p: float = 2, _mode: int | None = None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


_UNTRANSLATED: dict[Any, Any] = {torch.ops.aten.cdist.default: _distances}  # ops that PyTorch has no ONNX for


def _may_mutate(node: torch.fx.Node) -> bool:
    """Whether an op may write to its operands. Two norms update running statistics without declaring it."""
    schema = getattr(node.target, "_schema", None)
    if node.op != "call_function" or schema is None:
        return isinstance(node.target, torch._ops.HigherOrderOperator)
    return bool(schema.is_mutable or "batch_norm" in schema.name or "instance_norm" in schema.name)


def _to_onnx(program: torch.export.ExportedProgram, inputs: Sequence[str] | None, outputs: list[str] | None) -> Source:
    if any(node.target in _UNTRANSLATED for node in program.graph.nodes):
        program = program.run_decompositions(dict(_UNTRANSLATED))
    # Only the functional form lists what is changed in place, and it is slow to make.
    signature = (
        program.run_decompositions({}) if any(map(_may_mutate, program.graph.nodes)) else program
    ).graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise IcosaError(
            f"the module changes {changed[0]} in place, which an export would drop: "
            "take state as an input X and return it as next_X"
        )
    spec = program.call_spec.out_spec
    if outputs is None:
        count = len(signature.user_outputs)
        keyed = spec.type is dict and len(spec.context) == count
        numbered = ["output"] if count == 1 else [f"output_{i}" for i in range(count)]
        outputs = list(map(str, spec.context)) if keyed else list(getattr(spec.type, "_fields", numbered))
    exported = torch.onnx.export(program, input_names=inputs, output_names=outputs, optimize=False, verbose=False)
    assert exported is not None
    return Source("", *detach_weights(exported.model))


def _default_example(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """An input for a stack of icosa.nn layers, from the first one that knows its width."""
    for layer in module.modules() if type(module).__module__.startswith("icosa.nn") else ():
        if isinstance(layer, nn.Embedding | nn.NgramEmbedding):
            return {"token": torch.zeros(2, dtype=torch.int64)}
        if isinstance(layer, nn.GatedUnit):
            break
        if width := getattr(layer, "in_features", None) or getattr(layer, "features", None):
            return {"x": torch.zeros(2, width * (3 if isinstance(layer, nn.Recurrence) else 1))}
    raise IcosaError(f"{type(module).__name__} needs example inputs, to give its inputs their shapes")


def _named_examples(module: torch.nn.Module, examples: Any) -> dict[str, torch.Tensor]:
    if examples is None:
        return _default_example(module)
    if not isinstance(examples, Mapping):
        values = list(examples) if isinstance(examples, tuple | list) else [examples]
        parameters = inspect.signature(module.forward).parameters.values()
        names = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL and p.kind is not p.KEYWORD_ONLY]
        names += [f"input_{i}" for i in range(len(names), len(values))]
        examples = dict(zip(names, values, strict=False))
    order = list(inspect.signature(module.forward).parameters)
    names = sorted(examples, key=order.index) if set(examples) <= set(order) else list(examples)
    return {name: torch.as_tensor(examples[name]) for name in names}


def _rows_are_separate(module: torch.nn.Module, tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether one row stands for any batch, in a module that has to be traced at a fixed size.

    Its graph for a few rows shows whether they mix. A trial then shows constants that differ from row to row.
    """
    few = tuple(x[:_TRACED_ROWS] for x in tensors)
    one = tuple(x[:1] for x in tensors)
    single, batch = (_to_onnx(torch.export.export(module, x), None, None).read().program for x in (one, few))
    if row_fault(single, batch, len(few[0]), {x.name for x in batch.inputs}):
        return False
    with torch.no_grad():
        alone, together = tree_leaves(module(*one)), tree_leaves(module(*tensors))
    return all(torch.allclose(a, b[:1], rtol=1e-3, atol=1e-4) for a, b in zip(alone, together, strict=True))


def _trace(module: torch.nn.Module, tensors: tuple[torch.Tensor, ...]) -> torch.export.ExportedProgram:
    """Traces with a dynamic batch if the module allows one. An example of one row would freeze it, so it is doubled."""
    with contextlib.suppress(Exception):
        # Copies, because a dynamic axis is marked on the tensor itself.
        doubled = tuple(torch.cat([x, x]) if x.shape[:1] == (1,) else x.clone() for x in tensors)
        shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for x in doubled:
            shapes[x] = {0: torch.export.Dim.DYNAMIC} if x.ndim else {}
        return torch.export.export(module, doubled, dynamic_shapes=shapes)
    with contextlib.suppress(Exception):
        if len(tensors[0]) > 1 and _rows_are_separate(module, tensors):
            return torch.export.export(module, tuple(x[:1] for x in tensors))
    return torch.export.export(module, tensors)


class Wrapper(torch.nn.Module):
    """Calls a model with named inputs, and gives its first output."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _unwrap_paths(source: Source) -> None:
    """Makes module paths the user's own, without the `model.` that our wrapper adds."""
    assert isinstance(source.model, onnx.ModelProto)
    for note in (note for node in source.model.graph.node for note in node.metadata_props if note.key == SCOPES):
        note.value = note.value.replace("'model.", "'")


def _trial(module: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> Trial:
    """Runs the module once, to check the import against later. A constant example is replaced by noise."""
    noise = torch.Generator().manual_seed(0)
    blank = {name for name, x in inputs.items() if x.is_floating_point() and x.numel() and x.min() == x.max()}
    given = {name: torch.rand(x.shape, generator=noise).to(x) if name in blank else x for name, x in inputs.items()}
    with torch.no_grad():
        results = [x for x in tree_leaves(module(*given.values())) if isinstance(x, torch.Tensor)]
    feeds = {name: x.detach().cpu().double().numpy() for name, x in given.items()}
    return feeds, [x.cpu().double().numpy() for x in results]


def export_module(module: Any, examples: Any = None, dynamic_batch: bool = True) -> Source:
    """Exports a module to ONNX. A stack of icosa.nn layers with state is exported as its step function."""
    if not isinstance(module, torch.nn.Module):
        raise IcosaError(f"a model is a path or a torch.nn.Module, not {type(module).__name__}")
    with explained("PyTorch could not export the module"), quiet(), _evaluating(module):
        inputs, outputs = _named_examples(module, examples), None
        stack = isinstance(module, nn.Sequential | Stateful)
        if stack and (step := nn.Step(module)).zero_states(0):
            ((first, x),) = inputs.items()
            x = x[:, 0] if x.ndim > 1 + x.is_floating_point() else x  # one position of a sequence
            states = {f"state_{i}": state for i, state in enumerate(step.zero_states(len(x)))}
            module, inputs, outputs = step, {first: x, **states}, ["output", *(next_name(name) for name in states)]
        program = (_trace if dynamic_batch else torch.export.export)(module, tuple(inputs.values()))
        source = _to_onnx(program, list(inputs), outputs)
        if isinstance(module, nn.Step | Wrapper):
            _unwrap_paths(source)
        return replace(source, trial=_trial(module, inputs))


def export_graph(module: Wrapper, inputs: dict[str, torch.Tensor], output: str) -> Source:
    """Exports a model for inputs of exactly these shapes, and never runs it."""
    with explained("PyTorch could not export the module"), quiet():
        source = _to_onnx(torch.export.export(module, tuple(inputs.values())), list(inputs), [output])
    _unwrap_paths(source)
    return source


def export_checkpoint(folder: Path) -> Source:
    with explained(f"cannot load the checkpoint {folder}"):
        module = nn.load(folder)
    return export_module(module)


def export_saved_program(path: Path) -> Source:
    with explained(f"cannot load {path}"), quiet():
        return _to_onnx(torch.export.load(path), None, None)


def export_factory(weights: Path, factory: str) -> Source:
    """`factory` is `module:function`. The function returns the model, or the model and its example inputs."""
    module_name, _, function = factory.rpartition(":")
    if not module_name:
        raise IcosaError(f"a factory is written module:function, not {factory!r}")
    sys.path.insert(0, str(Path.cwd()))
    try:
        with explained(f"the factory {factory} failed"):
            made = getattr(importlib.import_module(module_name), function)()
    finally:
        sys.path.pop(0)
    module, examples = made if isinstance(made, tuple) else (made, None)
    with explained(f"cannot load {weights} into the model from {factory}"):
        module.load_state_dict(matched(module, read_weights(weights)))
    return export_module(module, examples)
