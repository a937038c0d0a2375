"""Times the integer sampler on one row of Gaussian logits, in microseconds of CPU time a token."""

import time
import timeit
from functools import partial

import numpy as np

from icosa.backends.runtime.sampling import Scores
from icosa.serving.machine_code import cpu_target
from icosa.serving.sampler import CpuSampler, Sampling

SIZES = (49_152, 256_000)
CHOICES = {
    "temperature": Sampling(temperature=0.7),
    "top-k 40": Sampling(temperature=0.7, top_k=40),
    "top-p 0.9": Sampling(temperature=0.7, top_p=0.9),
    "all three": Sampling(temperature=0.7, top_k=40, top_p=0.9),
}
CALLS = 20


def microseconds(size: int, sampling: Sampling) -> float:
    scores = Scores(size, are_logits=True, share_exponent=False)
    fractions, exponents = np.frexp(np.random.default_rng(0).normal(size=size) * 2.5)
    values, random = np.ldexp(fractions, 30).astype(np.int32), np.ones(4, np.int32)
    choose = partial(
        CpuSampler(scores, cpu_target(None)).choose, values, exponents - 30, sampling.settings(scores), random
    )
    return 1e6 * min(timeit.repeat(choose, timer=time.process_time, number=CALLS)) / CALLS


if __name__ == "__main__":
    print(f"| Scores | {' | '.join(CHOICES)} |\n|---|{'---|' * len(CHOICES)}")
    for size in SIZES:
        print(f"| {size:,} | {' | '.join(f'{microseconds(size, x):,.0f}' for x in CHOICES.values())} |")
