"""Every peer at every setting that fits a model, checked against torch, and the race that finds the fastest."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import peer_ggml
import peer_onnx
import peer_torch
import torch
from peer_graph import Graph, Task, UnfitError, Work, map_weights
from timing import Call, Sampler, Times, Warm, medians

_FINALISTS, _HEATS = 3, 3
_FLOAT_ERROR, _QUANTISED_ERROR = 1e-3, 0.25


def decoding(control: torch.nn.Module, streams: int = 1, threads: int = 1) -> Work:
    """Greedy decoding, with enough steps in a call to hide the call's own cost."""
    return Work("decode", streams, 16 if streams * map_weights(control) < 1 << 20 else 2, threads)


def _graphs(avx2: bool) -> Iterator[tuple[str, Callable[[Task], Graph]]]:
    """With `avx2`, ggml is held to it. ONNX Runtime has no such switch, and PyTorch's is for a whole process."""
    for peer, graph, settings in (
        ("ONNX Runtime", peer_onnx.OnnxGraph, peer_onnx.SETTINGS),
        ("ggml AVX2" if avx2 else "ggml", partial(peer_ggml.GgmlGraph, avx2=avx2), peer_ggml.SETTINGS),
        ("PyTorch", peer_torch.TorchGraph, () if avx2 else peer_torch.SETTINGS),
    ):
        for setting in settings:
            yield f"{peer}: {setting}", partial(graph, setting=setting)


def _checked(name: str, graph: Graph) -> Call:
    call, read = graph.build()
    call()
    error = graph.task.error(*read())
    if not error < (_FLOAT_ERROR if name.endswith("float32") else _QUANTISED_ERROR):
        raise RuntimeError(f"{name} is {error:.2g} from torch's result on {graph.work}")
    return call


def build(model: torch.nn.Module, work: Work, avx2: bool = False, copies: int = 1) -> dict[str, list[Call]]:
    """Calls that do the work, by "peer: setting". Each copy has its own weights."""
    task, calls = Task(model, work), {}
    for name, graph in _graphs(avx2):
        with suppress(UnfitError), warnings.catch_warnings(action="ignore"):
            calls[name] = [_checked(name, graph(task)), *(graph(task).build()[0] for _ in range(copies - 1))]
    return calls


def best_settings(times: Times) -> Times:
    """Each peer at its fastest setting, the fastest peer first."""
    best: dict[str, str] = {}
    for name in sorted(times, key=times.__getitem__):
        best.setdefault(name.split(":")[0], name)
    return {name: times[name] for name in best.values()}


def contest(ours: Mapping[str, Sampler], theirs: Mapping[str, Sampler]) -> tuple[Times, Times]:
    """Our times and the peers'. Short heats pick the settings that meet us in the final."""
    heats = medians(theirs, _HEATS)
    finalists = [*sorted(heats, key=heats.__getitem__)[:_FINALISTS], *best_settings(heats)]
    times = medians({**ours, **{name: theirs[name] for name in finalists}})
    return {name: times.pop(name) for name in ours}, times


def warm(model: torch.nn.Module, work: Work, avx2: bool = False) -> dict[str, Sampler]:
    return {name: Warm(call, work.units) for name, (call,) in build(model, work, avx2).items()}
