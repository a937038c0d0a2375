"""How often two models choose the same codeword, whether or not the choice is an output."""

from collections.abc import Mapping
from typing import Any

from icosa.ir.graph import Node, Program
from icosa.ir.types import Array
from icosa.passes.searches import searches


def choices(program: Program) -> dict[str, Node]:
    """The result of each search of a codebook, under the name of its probe."""
    return {f".choice.{number}": search.choice for number, search in enumerate(searches(program))}


def agreements(program: Program, pairs: Mapping[str, tuple[Mapping[str, Array], ...]]) -> list[dict[str, Any]]:
    """One entry a search, with the share of equal choices in each pair of probed runs."""
    return [
        {
            "place": node.location.scope or str(node.location),
            "codewords": node.inputs[0].shape[-1],
            "choices": next(iter(pairs.values()))[0][name].size,
            **{part: round(float((a[name] == b[name]).mean()), 6) for part, (a, b) in pairs.items()},
        }
        for name, node in choices(program).items()
    ]
