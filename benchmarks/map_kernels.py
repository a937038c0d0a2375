"""Times the map kernels alone on one core, in blocks a second: `map_kernels.py [PART OF A NAME [TARGET]]`."""

import sys
import time
from collections.abc import Callable

import numpy as np
from timing import use_one_core

from icosa.backends import targets
from icosa.backends.runtime.cpu import Cpu
from icosa.backends.runtime.engine import Mode, Workload
from icosa.geometry.icosian.alphabet import ZERO
from icosa.ir import build
from icosa.ir.encodings import PAIR, TRIPLE
from icosa.ir.encodings.encoding import Encoding
from icosa.ir.graph import Program, constant, make, placeholder
from icosa.ir.types import I32, Share, Type
from icosa.ir.verify import SERVED

MAPS = {  # components, inputs, outputs and rows
    "Real, 576 to 1,536": (1, 576, 1536, 1),
    "Real, 576 to 192": (1, 576, 192, 1),
    "Real, 576 to 196,608, from memory": (1, 576, 196_608, 1),
    "Real, 576 to 1,536, 16 rows": (1, 576, 1536, 16),
    "Real, 576 to 1,536, 128 rows": (1, 576, 1536, 128),
    "Real, 1,536 to 384, 128 rows": (1, 1536, 384, 128),
    "Real, 576 to 64, 192 rows": (1, 576, 64, 192),
    "Quaternion, 1,024 to 1,024": (4, 1024, 1024, 1),
    "Quaternion, 1,024 to 1,024, 64 rows": (4, 1024, 1024, 64),
}
_ROUNDS, _BLOCKS_A_SAMPLE = 15, 10_000_000


def one_map(encoding: Encoding, components: int, inputs: int, outputs: int, rows: int) -> Program:
    """Only the first few results leave the program, so that copying them takes no time."""
    rng, blocks, product = np.random.default_rng(0), inputs // 4, encoding.products["rounded"]
    tops = (*[ZERO] * encoding.alphabet.terms, 4, 4)
    fields = [rng.integers(0, top, (outputs // components, blocks), np.uint8) for top in tops]
    codes = constant(encoding.alphabet.codes(fields), dtype=encoding.dtype)
    x = placeholder("x", Type(I32, (rows, inputs)), (-product.input_limit, product.input_limit))
    density = {"fan_in": Share(blocks, blocks), "terms": inputs, "masked": 0}
    y = make(product.op, x, codes, constant(np.arange(blocks)[None]), route="static", components=components, **density)
    return Program(SERVED, (x,), {"y": build.sliced(y, 1, 0, 8)})


def bound_call(program: Program, target: targets.Target, steps: int) -> Callable[[], None]:
    engine = Cpu(program, target, targets.build(program, target))
    states, inputs, outputs = engine.records.states, engine.records.inputs, engine.records.outputs
    return engine.bind(
        Workload(states.zeros(1), inputs.zeros(steps, 1), outputs.zeros(1, 1), np.int32([steps]), Mode(0))
    )


def least_seconds(calls: list[Callable[[], None]]) -> list[float]:
    """The least processor time of each call. They take turns."""
    times = np.empty((_ROUNDS, len(calls)))
    for sample, number in np.ndindex(times.shape):
        start = time.process_time()
        calls[number]()
        times[sample, number] = time.process_time() - start
    return list(times.min(0))


def main(wanted: str = "", target_name: str = "") -> None:
    """Times the maps whose names hold `wanted`."""
    use_one_core()
    target = targets.find_target(target_name) if target_name else targets.host_targets()[0]
    print(f"| Map, on `{target.name}` | Pair | Triple | Triple's time |\n|---|---|---|---|")
    for name, (components, inputs, outputs, rows) in MAPS.items():
        if wanted in name:
            blocks = rows * inputs // 4 * outputs // components
            steps = max(_BLOCKS_A_SAMPLE // blocks, 1)
            programs = (one_map(encoding, components, inputs, outputs, rows) for encoding in (PAIR, TRIPLE))
            pair, triple = least_seconds([bound_call(program, target, steps) for program in programs])
            rates = " | ".join(f"{blocks * steps / seconds / 1e9:.1f} G" for seconds in (pair, triple))
            print(f"| {name} | {rates} | {triple / pair:.2f}x |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
