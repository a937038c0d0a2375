"""Trains H2a, the sphere-solver of AbstractPhil's geolip-svae work, and judges its codebooks beside controls.

H2a is dense and uses GELU. It is a float experiment outside the rules, and `icosa lint` refuses it.
"""

import argparse
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from icosa import geometry
from icosa.geometry.codebooks.extraction import aggregate
from icosa.geometry.codebooks.uniformity import means

PATCH, SIDE, HIDDEN = 4, 32, 64
BATCH, LBFGS_BATCH, LBFGS_ITERATIONS, HELD_OUT = 8, 32, 20, 64
PUBLISHED_PAIRS = {3: 10, 4: 6, 5: 3}


class H2a(nn.Module):
    """An autoencoder of patches, whose code is V unit rows of D channels."""

    def __init__(self, rows: int = 32, dimension: int = 4) -> None:
        super().__init__()
        self.shape, width, patch = (rows, dimension), rows * dimension, 3 * PATCH**2
        self.encoder = nn.Sequential(nn.Linear(patch, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, width))
        self.readout = nn.Linear(width, width)
        self.decoder = nn.Sequential(nn.Linear(width, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, patch))
        self.smooth = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 3, 3, padding=1))
        nn.init.orthogonal_(self.encoder[-1].weight)
        for weights in self.smooth[-1].parameters():
            nn.init.zeros_(weights)

    def rows(self, images: Tensor) -> Tensor:
        """M, `[images, patches, V, D]`."""
        grid = images.unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
        patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        return functional.normalize(self.encoder(patches).unflatten(-1, self.shape), dim=-1)

    def forward(self, images: Tensor) -> Tensor:
        code = self.readout(self.rows(images).flatten(-2)).unflatten(-1, self.shape)
        patches = self.decoder((code * code.square().sum(-2, keepdim=True).sqrt()).flatten(-2))
        grid = patches.view(len(images), images.shape[2] // PATCH, -1, 3, PATCH, PATCH)
        stitched = grid.permute(0, 3, 1, 4, 2, 5).reshape(images.shape)
        return stitched + self.smooth(stitched)


def _coloured(white: Tensor, exponent: float) -> Tensor:
    """Its power falls as frequency to the `exponent`."""
    frequency = torch.hypot(torch.fft.fftfreq(SIDE)[:, None], torch.fft.rfftfreq(SIDE)).clamp(min=1 / SIDE)
    images = torch.fft.irfft2(torch.fft.rfft2(white) * frequency ** (-exponent / 2))
    return images / images.std()


# Each makes noise of unit variance from Gaussian noise.
NOISES: dict[str, Callable[[Tensor], Tensor]] = {
    "gaussian": lambda x: x,
    "uniform": lambda x: torch.erf(x / 2**0.5) * 3**0.5,
    "pink": lambda x: _coloured(x, 1),
    "brown": lambda x: _coloured(x, 2),
    "salt-and-pepper": lambda x: x.sign() * (torch.rand_like(x) < 0.1) * 10**0.5,
    "exponential": lambda x: torch.empty_like(x).exponential_() - 1,
}


def draw(noise: str, count: int) -> Tensor:
    return NOISES[noise](torch.randn(count, 3, SIDE, SIDE))


def adam(model: H2a, noise: str, steps: int) -> None:
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        images = draw(noise, BATCH)
        optimiser.zero_grad()
        functional.mse_loss(model(images), images).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()


def lbfgs(model: H2a, noise: str, steps: int) -> None:
    """A step is one iteration. Nothing is clipped: the line search and the curvature need the loss's true gradient."""
    optimiser = torch.optim.LBFGS(
        model.parameters(), max_iter=LBFGS_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )
    for _ in range(-(-steps // LBFGS_ITERATIONS)):

        def closure(images: Tensor = draw(noise, LBFGS_BATCH)) -> Tensor:  # noqa: B008
            optimiser.zero_grad()
            loss = functional.mse_loss(model(images), images)
            loss.backward()
            return loss

        optimiser.step(closure)


OPTIMISERS = {"adam": adam, "lbfgs": lbfgs}


def table_row(label: str, shape: tuple[int, int], tables: list[np.ndarray], errors: list[float]) -> str:
    """Means over tables of rows, with standard errors."""
    found = [geometry.collapse(rows) for rows in tables]
    trials = [geometry.statistics(x) for x in found]
    snaps = [geometry.snap_error(x.axes, np.random.default_rng(0).normal(size=(4096, shape[1]))) for x in found]

    def spread(values: list[float]) -> str:
        error = f" ± {np.std(values, ddof=1) / len(values) ** 0.5:.1f}" if len(values) > 1 else ""
        return f"{np.mean(values):.1f}{error}"

    mean = means(trials)
    cells = [*shape[::-1], label, f"{np.mean(errors):.4f}" if errors else "", spread([x.pairs for x in trials])]
    cells += [f"{mean['axes']:.1f}", f"{mean['deviation']:+.3f}", f"{sum(x.clean for x in trials)}/{len(trials)}"]
    return f"| {' | '.join(map(str, [*cells, spread(snaps)]))} |"


def experiment(label: str, shape: tuple[int, int], runs: list[str], optimiser: str, steps: int) -> Iterator[str]:
    """A row each for models trained on the noises in `runs`, for the same models before training, and for chance."""
    results: dict[str, tuple[list[np.ndarray], list[float]]] = {"untrained": ([], []), label: ([], [])}
    for seed, noise in enumerate(runs):
        torch.manual_seed(seed)
        model, images = H2a(*shape), draw(noise, HELD_OUT)
        for stage, (tables, errors) in results.items():
            if stage == label:
                OPTIMISERS[optimiser](model, noise, steps)
            tables.append(aggregate(model.rows, images))
            errors.append(functional.mse_loss(model(images), images).item())
    for stage, result in reversed(results.items()):
        yield table_row(stage, shape, *result)
    yield table_row("random", shape, list(np.random.default_rng(1).normal(size=(300, *shape))), [])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["table", "sweep", "both"], default="both")
    parser.add_argument("--optimiser", choices=list(OPTIMISERS), default="adam")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=6, help="runs for each D of the table")
    parser.add_argument("--repeats", type=int, default=2, help="runs for each V and noise of the sweep")
    parser.add_argument("--noises", nargs="+", choices=list(NOISES), default=list(NOISES))
    options = parser.parse_args(arguments)
    if min(options.steps, options.seeds, options.repeats) < 1:
        parser.error("--steps, --seeds and --repeats must be at least 1")

    plan = []
    if options.part != "sweep":
        for dimension, pairs in PUBLISHED_PAIRS.items():
            plan.append((f"trained (published: {pairs} pairs)", (32, dimension), ["gaussian"] * options.seeds))
    if options.part != "table":
        label = f"trained, {len(options.noises)} noises"
        plan += [(label, (rows, 5), options.noises * options.repeats) for rows in (8, 16, 32)]
    print("| D | V | Rows | MSE | Pairs | Axes | Deviation | Clean | Snap error, degrees |\n" + "|---" * 9 + "|")
    for label, shape, runs in plan:
        for line in experiment(label, shape, runs, options.optimiser, options.steps):
            print(line, flush=True)


if __name__ == "__main__":
    main()
