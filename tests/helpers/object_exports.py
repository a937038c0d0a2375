"""A C program that steps an exported object, and the check that it gives the reference's integers."""

import numpy as np

import icosa
from icosa.backends.runtime.engine import Records
from icosa.ir.artifact.container import Artifact

STEPS = """
#include "m.h"
static m_state state; static m_inputs inputs; static m_outputs outputs;
static struct { int32_t before[9]; m_work work; int32_t after[64]; } memory;
int work(void) {
    m_init(&state, 0);
    volatile char *below = (char *)__builtin_frame_address(0) - 20000;
    for (int i = 0; i < 19800; i++) below[i] = 0x5A;
    while (GET(inputs)) { if (m_step(&state, &memory.work, &inputs, &outputs)) return 1; PUT(outputs); }
    int32_t stack = 20000;
    while (below[20000 - stack] == 0x5A) stack--;
    PUT(stack);
    for (int i = 0; i < 64; i++) if (memory.after[i] || memory.before[i >> 3]) return 2;
    return 0;
}
"""


def input_records(path, feeds):
    records = Records.of(Artifact.load(path).program)
    rows = records.inputs.zeros(len(next(iter(feeds.values()))))
    for name, values in feeds.items():
        records.interface.inputs[name].encode(values, records.inputs.unpack(rows))
    return records, rows


def assert_references(path, feeds, found):
    for name, expected in icosa.load(path, "reference").run(feeds, raw=True).items():
        np.testing.assert_array_equal(found[name].ravel(), expected.ravel())
