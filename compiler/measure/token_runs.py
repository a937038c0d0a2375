"""Runs a transformer's source on whole texts. Arrays are `[steps, streams, *shape]`."""

from collections.abc import Mapping

import numpy as np

from icosa.frontend.text_models import TextSource
from icosa.ir.graph import Program
from icosa.ir.ports import MASK, POSITION, TOKENS
from icosa.ir.types import F32, Array

_TRIAL_TOKENS = 7


def run_source(source: TextSource, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The model's own outputs. An encoder is given each text at its true length."""
    steps, streams = inputs[TOKENS].shape[:2]
    results = {
        name: np.zeros((steps, streams, *x.shape), np.float32 if x.dtype == F32 else np.int64)
        for name, x in source.imported.program.results.items()
    }
    if MASK not in inputs:
        for stream in range(streams):
            for name, found in source.run({TOKENS: inputs[TOKENS][:, stream].reshape(1, -1)}).items():
                results[name][:, stream, 0] = found[0]
        return results
    for call in np.ndindex(steps, streams):
        length = np.flatnonzero(inputs[MASK][call]).max(initial=0) + 1
        for name, found in source.run({name: x[call][:, :length] for name, x in inputs.items()}).items():
            results[name][(*call, *map(slice, found.shape))] = found
    return results


def trial_inputs(program: Program) -> dict[str, Array]:
    """One short text of random tokens."""
    rng, ports = np.random.default_rng(0), {x.name: x for x in program.inputs}
    if POSITION in ports:
        steps = min(_TRIAL_TOKENS, ports[POSITION].bounds[1])
        return {TOKENS: rng.integers(*ports[TOKENS].bounds, (steps, 1, 1), endpoint=True)}
    is_shown = np.arange(ports[MASK].size) < _TRIAL_TOKENS
    values = {name: rng.integers(*x.bounds, x.shape, endpoint=True) for name, x in ports.items()} | {MASK: 1}
    return {name: (x * is_shown).reshape(1, 1, 1, -1) for name, x in values.items()}
