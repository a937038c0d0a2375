"""Times AVX2's map kernel with each size of tile. It needs a CPU with AVX2."""

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from timing import race

import icosa
from icosa import nn
from icosa.backends.kernels.x86 import Avx2Kernel

TILES = 1, 2, 4
MAPS = {
    "Real, 256 x 256, on 64 rows": (torch.nn.Linear(256, 256), (64, 256)),
    "Convolution, 32 channels to 64, on 14 x 14 pixels": (torch.nn.Conv2d(32, 64, 3, padding=1), (32, 14, 14)),
    "Quaternion, 256 x 256, half routed, on 64 rows": (nn.RoutedLinear(256, 256, 0.5), (64, 256)),
}


def with_tile(artifact: Path, rows: int) -> icosa.Session:
    """Each size has its own cache, since a cache's keys know nothing of the patch."""
    with (
        mock.patch.object(Avx2Kernel, "rows_worth_sharing", return_value=rows),
        mock.patch.dict(os.environ, ICOSA_CACHE_DIR=str(artifact.with_name(f"cache-{rows}"))),
    ):
        return icosa.load(artifact, target="x86-64-v3")


def main() -> None:
    for name, (module, shape) in MAPS.items():
        with tempfile.TemporaryDirectory() as folder:
            artifact, x = Path(folder, "map.icosa"), torch.randn(2, *shape)
            icosa.compile(module, artifact, (x,), policy="integer")
            sessions = [with_tile(artifact, rows) for rows in TILES]
            feeds = dict.fromkeys(sessions[0].interface.inputs, x[:1].numpy())
            times = race({str(rows): partial(x.run, feeds) for rows, x in zip(TILES, sessions, strict=True)}, 1)
        print(f"{name}: " + ", ".join(f"{times[str(rows)]:.0f} us with {rows}" for rows in TILES))


if __name__ == "__main__":
    main()
