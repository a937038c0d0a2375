"""icosa on a GPU beside PyTorch in bfloat16 under CUDA graphs. Times are microseconds a step of all the streams."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from language_model import equal_bytes_width, models
from timing import Call, Times, Warm, medians

import icosa
from icosa import nn

DEVICE, MAP_WIDTH, BATCHES = "cuda", 8192, (1, 2, 4, 8, 16, 32, 64, 128, 256)
_UNROLLED, _TOKENS, _MAP_STEPS, _ROUNDS, _INT4_GROUP = 32, 2048, 256, 7, 128
type TorchStep = Callable[..., tuple[torch.Tensor, ...]]


def graphed(step: TorchStep, state: list[torch.Tensor]) -> Call:
    """Takes `_UNROLLED` steps, each on the last one's results, as one graph."""

    def steps() -> None:
        values = tuple(state)
        for _ in range(_UNROLLED):
            values = step(*values)
        for kept, value in zip(state, values, strict=True):
            kept.copy_(value)

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(side):
        steps()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.graph(graph):
        steps()

    def replay() -> None:
        for _ in range(8):
            graph.replay()
        torch.cuda.synchronize()

    return replay


def _compiled(step: TorchStep) -> TorchStep:
    """Compiles afresh and whole. Past its limit of recompilations, Dynamo would otherwise run eagerly."""
    torch.compiler.reset()
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    return torch.compile(step, dynamic=False, fullgraph=True)


def _race(ours: Warm, theirs: dict[str, Call]) -> dict[str, Any]:
    times: Times = medians(
        {"icosa": ours} | {name: Warm(call, 8 * _UNROLLED) for name, call in theirs.items()}, _ROUNDS
    )
    return {"microseconds": times, "ratios": {name: times[name] / times["icosa"] for name in theirs}}


def language_model(artifact: Path) -> list[dict[str, Any]]:
    session, results = icosa.load(artifact, "cuda"), []
    budget = icosa.inspect(artifact)["weights"]["bytes_by_target"]["cuda"]
    for equal, width in (("quality", models.CONTROL_WIDTH), ("bytes", equal_bytes_width(budget, 16))):
        control = nn.Step(nn.Sequential(*list(models.control(width))[:-1])).to(DEVICE, torch.bfloat16).eval()

        def greedy(*values: torch.Tensor, control: nn.Step = control) -> tuple[torch.Tensor, ...]:
            scores, *states = control(*values)
            return scores.argmax(-1), *states

        for streams in (1, 128):
            zeros = [torch.zeros(streams, dtype=torch.int64), *control.zero_states(streams)]
            state = [x.to(DEVICE, torch.bfloat16 if x.is_floating_point() else x.dtype) for x in zeros]
            steps = {"eager": greedy, "compiled": _compiled(greedy)}
            theirs = {name: graphed(step, state) for name, step in steps.items()}
            result = _race(Warm(partial(session.generate, [[10]] * streams, _TOKENS), _TOKENS), theirs)
            speed = streams * 1e6 / result["microseconds"]["icosa"]
            results.append({"equal": equal, "width": width, "streams": streams, "tokens_per_second": speed, **result})
    return results


class _Chain(torch.nn.Module):
    """A map that feeds itself, so that nothing but a number crosses to the host."""

    def __init__(self) -> None:
        super().__init__()
        self.map = nn.RoutedLinear(MAP_WIDTH, MAP_WIDTH)

    def forward(self, push: torch.Tensor, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"first": x[:, :1], "next_x": self.map(x + push)}


def wide_map(folder: Path) -> dict[str, Any]:
    """A quarter-routed map against dense ones of equal shape."""
    icosa.compile(
        _Chain(),
        folder / "map.icosa",
        (torch.zeros(2, 1), torch.zeros(2, MAP_WIDTH)),
        policy="integer",
        precision="pair",
    )
    session, placed = icosa.load(folder / "map.icosa", "cuda"), {"device": DEVICE, "dtype": torch.bfloat16}
    dense = torch.randn(MAP_WIDTH, MAP_WIDTH, **placed) / MAP_WIDTH**0.5
    nibbles = torch.randint(256, (MAP_WIDTH, MAP_WIDTH // 2), dtype=torch.uint8, device=DEVICE)
    packed = torch.ops.aten._convert_weight_to_int4pack(nibbles, 8)
    scales = torch.full((MAP_WIDTH // _INT4_GROUP, MAP_WIDTH, 2), 1e-3, **placed)
    steps: dict[str, TorchStep] = {
        "cuBLAS bfloat16": lambda x: (torch.nn.functional.linear(x, dense),),
        "int4": lambda x: (torch.ops.aten._weight_int4pack_mm(x, packed, _INT4_GROUP, scales),),
    }
    results = {}
    for batch in BATCHES:
        ours = partial(session.advance, {"push": np.ones((_MAP_STEPS, batch), np.float32)}, _MAP_STEPS, batch)
        theirs = {name: graphed(step, [torch.randn(batch, MAP_WIDTH, **placed)]) for name, step in steps.items()}
        results[batch] = _race(Warm(ours, _MAP_STEPS), theirs)
        print(f"batch {batch}: {results[batch]['ratios']}", file=sys.stderr)
    behind = (batch for batch, result in results.items() if min(result["ratios"].values()) < 1)
    return {"batches": results, "tensor_cores_overtake_at": next(behind, None)}
