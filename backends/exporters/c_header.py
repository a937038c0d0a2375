"""The C header of an exported object. A user's names reach it only as identifiers, or as escaped JSON in a comment."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from icosa.backends.runtime.engine import Record, Records
from icosa.ir.graph import Program
from icosa.ir.types import Bounds

_HEADER = """\
/* {name}: an integer program for {target}, exported by icosa. Link it with the object file that came with it.
 *
 * It has no float, multiply or divide, calls no library and keeps nothing of its own: the caller owns all memory.
 * A float tensor X is the integers X and X_exponent, with the value X * 2^exponent. Each element has its own
 * exponent, or each row has one: the comment on each field gives its shape.
 */
#ifndef ICOSA_{name}_H
#define ICOSA_{name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{inputs}

{outputs}

/* One stream. It may be copied or saved, but only these functions may change it. */
{state}

/* Working memory. It keeps nothing between calls, so streams on one thread can share it. */
typedef struct {{ int32_t words[{work}]; }} {name}_work;

/* Zeroes the state, and seeds its sampler as `icosa run --seed` does. */
void {name}_init({name}_state *state, size_t seed);

/* Takes one step and gives 0. If an input is out of range, it gives -1 and changes nothing. */
int {name}_step({name}_state *state, {name}_work *work, const {name}_inputs *inputs, {name}_outputs *outputs);
{generate}
#ifdef __cplusplus
}}
#endif

#endif

/* Provenance and export gaps, as `icosa inspect` gives them:
{manifest}
*/
"""
_GENERATE = """
#define {name}_VOCABULARY {vocabulary}

/* Reads tokens[0] to tokens[given - 1], writes the `count` that follow, and gives 0. It is greedy unless `sampled`.
 * The last token is not yet read into the state, so to go on, call it again with that token given.
 * It gives -1 and changes nothing if no token is given, one is out of range, or a count is 2^28 or more.{scores} */
int {name}_generate({name}_state *state, {name}_work *work, int32_t *tokens,
    size_t given, size_t count, size_t sampled);
"""


def identifier(text: str) -> str:
    """Letters, digits and single underscores, starting with a letter."""
    plain = "_".join(re.findall(r"[A-Za-z0-9]+", text))
    return plain if plain[:1].isalpha() else f"model_{plain}".rstrip("_")


def _fields(record: Record, prefix: str, ranges: Mapping[str, Bounds]) -> Iterator[str]:
    """Each has a prefix, so that none is a keyword."""
    taken, end = set(), 0
    for name, span in record.fields.items():
        field = "_".join([prefix, *re.findall(r"[A-Za-z0-9]+", name)])
        while field in taken:
            field += "2"
        taken.add(field)
        bounds = ", from {} to {}".format(*ranges[name]) if name in ranges else ""
        yield f"int32_t {field}[{span.stop - span.start}]; /* {list(record.shapes[name])}{bounds} */"
        end = span.stop
    if end < record.size:
        yield f"int32_t unused[{record.size - end}];"


def to_header(program: Program, manifest: Mapping[str, Any], target: str, name: str, work_words: int) -> str:
    records, ranges = Records.of(program), {x.name: x.bounds for x in program.inputs}

    def struct(kind: str, record: Record, prefix: str, ranges: Mapping[str, Bounds]) -> str:
        return "\n    ".join(["typedef struct {", *_fields(record, prefix, ranges)]) + f"\n}} {name}_{kind};"

    language, sampled = records.interface.language, records.interface.gives_weights
    scores = "" if sampled else "\n * So it does if `sampled`, since this model's outputs can be negative."
    return _HEADER.format(
        name=name,
        target=target,
        inputs=struct("inputs", records.inputs, "in", ranges),
        outputs=struct("outputs", records.outputs, "out", {}),
        state=struct("state", records.states, "kept", {}),
        work=work_words,
        generate=_GENERATE.format(name=name, vocabulary=language[1].node.size, scores=scores) if language else "",
        manifest=json.dumps(manifest, indent=1).replace("/", "\\u002f").replace("?", "\\u003f"),
    )
