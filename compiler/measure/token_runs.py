"""Runs a transformer's source on whole texts. Arrays are `[steps, streams, *shape]`."""

from collections.abc import Mapping

import numpy as np

from icosa.frontend.text_models import TextSource
from icosa.ir.graph import Program
from icosa.ir.ports import MASK, POSITION, TOKENS
from icosa.ir.types import Array

_TRIAL_TOKENS = 7


def run_source(source: TextSource, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The model's own outputs. An encoder is given each text at its true length."""
    ((name, output),) = source.imported.program.results.items()
    steps, streams = inputs[TOKENS].shape[:2]
    results = np.zeros((steps, streams, *output.shape), np.float32)
    if MASK not in inputs:
        for stream in range(streams):
            results[:, stream, 0] = source.run({TOKENS: inputs[TOKENS][:, stream].reshape(1, -1)})[0]
        return {name: results}
    for call in np.ndindex(steps, streams):
        length = np.flatnonzero(inputs[MASK][call]).max(initial=0) + 1
        found = source.run({name: x[call][:, :length] for name, x in inputs.items()})
        results[call][:, : found.shape[1]] = found
    return {name: results}


def trial_inputs(program: Program) -> dict[str, Array]:
    """One short text of random tokens."""
    rng, ports = np.random.default_rng(0), {x.name: x for x in program.inputs}
    if POSITION in ports:
        steps = min(_TRIAL_TOKENS, ports[POSITION].bounds[1])
        return {TOKENS: rng.integers(*ports[TOKENS].bounds, (steps, 1, 1), endpoint=True)}
    is_shown = np.arange(ports[MASK].size) < _TRIAL_TOKENS
    values = {name: rng.integers(*x.bounds, x.shape, endpoint=True) for name, x in ports.items()} | {MASK: 1}
    return {name: (x * is_shown).reshape(1, 1, 1, -1) for name, x in values.items()}
