"""Served programs of random maps, and the check that a target gives the reference's integers for them."""

from dataclasses import replace
from typing import NamedTuple

import freestanding
import numpy as np
from onnx_exports import draw, integers, served

import icosa
from icosa.backends import targets
from icosa.backends.codegen.code import Value, joined
from icosa.backends.kernels import x86
from icosa.backends.runtime.engine import Records
from icosa.geometry.icosian import icosians
from icosa.geometry.icosian.alphabet import ZERO
from icosa.ir.artifact.container import Artifact
from icosa.ir.encodings import TRIPLE
from icosa.ir.encodings.encoding import Encoding
from icosa.ir.graph import constant, make
from icosa.ir.types import Share

EMULATED_AVX512 = "emulated-avx512"
_STEPS = """
#include "m.h"
static m_state state; static m_inputs inputs; static m_outputs outputs; static m_work memory;
int work(void) {
    m_init(&state, 0);
    while (GET(inputs)) { if (m_step(&state, &memory, &inputs, &outputs)) return 1; PUT(outputs); }
    return 0;
}
"""


class Case(NamedTuple):
    components: int
    outputs: int
    fan_in: int
    groups: int | None  # of a static route
    rows: int = 1
    encoding: Encoding = TRIPLE
    product: str = "rounded"


def random_codes(rng, encoding, shape):
    """Every field takes any value, except in the first four outputs, whose terms are the largest that there are."""
    terms = encoding.alphabet.terms
    fields = np.array([rng.integers(0, top + 1, shape) for top in (*[ZERO] * terms, 3, 7)])
    largest = (icosians.roots() @ [1, -1, -1, -1]).argsort()[[0, -1, 0, -1]]
    fields[:, :4] = np.array([*[largest] * terms, [3] * 4, [0, 0, 7, 7]])[..., None]
    return encoding.alphabet.codes(fields)


def program_of_maps(rng, cases):
    """An artifact with one map for each case, and three samples. Two of those hold only the largest inputs."""
    inputs, outputs = [], {}
    for number, (components, count, fan_in, groups, rows, encoding, key) in enumerate(cases):
        blocks, product = fan_in + 3, encoding.products[key]
        x = integers(
            f"x{number}", (rows, 4 * (blocks if groups else fan_in)), -product.input_limit, product.input_limit
        )
        if groups:
            route = constant([rng.permutation(blocks)[:fan_in] for _ in range(groups)])
        else:
            route = integers(f"r{number}", (rows, fan_in), 0, blocks - 1)
        inputs += [x] if groups else [x, route]
        codes = constant(random_codes(rng, encoding, (count, fan_in if groups else blocks)), dtype=encoding.dtype)
        density = {"fan_in": Share(fan_in, blocks), "terms": 4 * fan_in, "masked": 0}
        kind = {"route": "static" if groups else "dynamic", "components": components}
        outputs[f"y{number}"] = make(product.op, x, codes, route, **kind, **density)
    feeds = {
        x.name: np.stack([draw(rng, x.bounds, x.shape), *(np.full(x.shape, end) for end in x.bounds)]) for x in inputs
    }
    return served(inputs, outputs), feeds


def _emulated_instruction(name, first, *rest, native=x86._instruction):
    """The two AVX-512 instructions that the kernels name, as Intel's manual defines them."""
    builder = first.code.builder
    if name == "avx512.pshuf.b.512":  # each 128-bit lane is shuffled by itself
        halves = [[x.shuffled(range(start, start + 32)) for x in (first, *rest)] for start in (0, 32)]
        return joined([native("avx2.pshuf.b", *half) for half in halves])
    if name == "avx512.vpermi2var.hi.512":  # the low six bits of an index pick a word of the two registers
        table, index = joined([first, rest[1]]), rest[0] & 63
        picked = (builder.extract_element(table.raw, index.lane(lane).raw) for lane in range(32))
        return joined([Value(first.code, word) for word in picked])
    return native(name, first, *rest)


def outputs_on(target, path, feeds, monkeypatch):
    """What an artifact gives on a target: on this CPU, under qemu-user, or with AVX-512's kernels built for AVX2."""
    if target == "cuda":
        return icosa.load(path, "cuda").run(feeds, raw=True)
    if target == EMULATED_AVX512:
        freestanding.need("x86-64-v3")
        monkeypatch.setattr(x86, "_instruction", _emulated_instruction)
        emulated = replace(targets.TARGETS["x86-64-v3"], name=target, kernels="avx512")
        monkeypatch.setitem(targets.TARGETS, target, emulated)
    if target not in freestanding.EMULATORS and targets.TARGETS[target] in targets.host_targets():
        return icosa.load(path, target=target).run(feeds, raw=True)
    freestanding.need(target)
    icosa.export(path, path.with_name("m.o"), to="object", target=target)
    records = Records.of(Artifact.load(path).program)
    rows = records.inputs.zeros(len(next(iter(feeds.values()))))
    records.inputs.pack(rows, feeds)
    words = np.frombuffer(freestanding.run(path.parent, target, _STEPS, rows.tobytes()), np.int32)
    return records.outputs.unpack(words.reshape(len(rows), -1))


def assert_target_agrees(target, artifact, feeds, folder, monkeypatch):
    artifact.save(path := folder / "m.icosa")
    found = outputs_on(target, path, feeds, monkeypatch)
    for name, expected in icosa.load(path, "reference").run(feeds, raw=True).items():
        np.testing.assert_array_equal(found[name].ravel(), expected.ravel(), name)
