"""Quaternion maps against dense maps of equal shape, one float row a call, through Python.

Equal shape is not equal quality: a quarter-routed map has a sixteenth of the dense one's parameters.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import peers
import torch
from artifacts import compiled, distinct_sessions
from peer_graph import Work
from tables import Row
from timing import Call, Sampler, Streamed, Warm, cores

from icosa import nn

SHAPES = ((1024, 1024), (4096, 4096), (4096, 14336), (14336, 4096))
AVX2 = "x86-64-v3"
_STREAMED_WEIGHTS = 1 << 24  # a sample reads copies of a small map until it has this many
_ROUTES = {  # the layer, the share of inputs that it reads, and the target
    "static quarter": (nn.RoutedLinear, 0.25, 2.0),
    "top-k quarter": (nn.TopKLinear, 0.25, 2.0),
    "all inputs": (nn.RoutedLinear, 1.0, 1.0),
}
_PLACES: dict[str, Callable[[Sequence[Call]], Sampler]] = {
    "in cache": lambda calls: Warm(calls[0]),
    "streamed": Streamed,
}


def rows(avx2: bool = False) -> Iterator[Row]:
    for inputs, outputs in SHAPES:
        copies = 1 + max(1, _STREAMED_WEIGHTS // (inputs * outputs))
        x = {"x": np.random.default_rng(0).standard_normal((1, inputs), np.float32)}
        ours = {}
        for route, (layer, keep, _) in _ROUTES.items():
            if keep < 1 or not avx2:
                sessions = distinct_sessions(compiled(layer, inputs, outputs, keep), copies, AVX2 if avx2 else None)
                ours[route] = [partial(session.run, x) for session in sessions]
        with cores(1):
            theirs = peers.build(torch.nn.Linear(inputs, outputs, bias=False), Work("map"), avx2, copies)
            results = {
                place: peers.contest(
                    *({name: sampler(calls) for name, calls in side.items()} for side in (ours, theirs))
                )
                for place, sampler in _PLACES.items()
            }
        for route in ours:
            for place, (times, rivals) in results.items():
                yield Row(f"{inputs} x {outputs}, {route}, {place}", "shape", times[route], rivals, _ROUTES[route][2])
