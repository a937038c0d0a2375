"""One small model with a loop, a cache and a contraction."""

import numpy as np
from support import Graph, expanded

STEPS, WIDTH, PLACES = 3, 16, 8


def decoder(path, rng, op="GRU", scale=1):
    """A recurrent layer, whose last state is mapped and written to a cache, which it then attends to."""
    g = Graph()

    def matrix():
        return expanded(rng.normal(size=(WIDTH // 4, WIDTH // 4, 4)) * scale / 4)

    x, cache = g.input("x", STEPS, WIDTH, batch=1), g.input("cache", PLACES, WIDTH, batch=1)
    lengths, at = g.input("lengths", dtype=np.int32, batch=1), g.input("at", dtype=np.int64, batch=1)
    weights = [np.vstack([matrix().T for _ in range({"GRU": 3, "LSTM": 4}[op])])[None] for _ in range(2)]
    last = getattr(g, op)(g.Transpose(x, perm=[1, 0, 2]), *weights, "", lengths, hidden_size=WIDTH, results=2)[1]
    written = g.ScatterElements(cache, g.Expand(at, [1, 1, WIDTH]), g.MatMul(last, matrix()), axis=1)
    scores = g.Softmax(g.MatMul(last, g.Transpose(written, perm=[0, 2, 1])))
    return g.save(path, g.Flatten(g.MatMul(g.MatMul(scores, written), matrix())), next_cache=written)


def decoder_inputs(rng, count):
    return {
        "x": rng.normal(size=(count, STEPS, WIDTH)).astype(np.float32),
        "lengths": rng.integers(1, STEPS, count, endpoint=True),
        "at": rng.integers(PLACES, size=count),
    }
