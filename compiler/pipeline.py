"""The passes in order, each verified, and the rule passes that `lint` and `compile` share."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from icosa.frontend.source import Source
from icosa.geometry.snap import SNAPS
from icosa.ir.errors import IcosaError
from icosa.ir.graph import CONST, Node, Program, constant
from icosa.ir.types import Shape
from icosa.ir.verify import SERVED, verify, verify_served
from icosa.lowering.lower import Lowered, lower
from icosa.passes.recognise import recognise
from icosa.passes.simplify import simplify
from icosa.rules import density, functions, serving
from icosa.rules.findings import Finding

PASSES = ("import", "simplify", "recognise", "lower")


def _verified(program: Program) -> Program:
    verify(program)
    return program


class Pipeline:
    """Each stage is computed when first asked for. `shapes` fixes dynamic axes; None stands sizes in for them."""

    def __init__(self, source: Source, shapes: Mapping[str, Shape] | None = None) -> None:
        self.source, self.shapes = source, shapes
        self.imported = _verified(source.program(shapes))

    @cached_property
    def simplified(self) -> Program:
        return _verified(simplify(self.imported, "simplify"))

    @cached_property
    def recognised(self) -> Program:
        return _verified(simplify(recognise(self.simplified), "recognise"))

    def findings(self) -> Iterator[Finding]:
        yield from serving.opaque_ops(self.imported)
        yield from functions.softmax(self.imported)
        yield from functions.banned_activations(self.imported)
        if self.imported.stage == SERVED:
            yield from density.dense_contractions(self.imported)
            yield from serving.served_primitives(self.imported)
            return
        yield from density.dense_contractions(self.recognised)
        for node, reason in lower(self.recognised, None).failures:
            yield Finding("no-integer-form", f"{node.op} has no integer form: {reason}", (node.location,))

    def lowered(self, snap: str) -> Lowered:
        if snap not in SNAPS:
            raise IcosaError(f"there is no snap {snap!r}: choose from {', '.join(SNAPS)}")
        if self.imported.stage == SERVED:
            raise IcosaError(f"{self.source.name} is already a served program")
        if missing := next((x for x in self.recognised.nodes if x.op == CONST and x.data is None), None):
            raise IcosaError(f"{self.source.name} only names the weights {missing.name}: give the model itself")
        result = lower(self.recognised, snap)
        if stuck := next((x for x in self.recognised.nodes if x.op == "opaque"), None):
            raise IcosaError(f"{stuck.attributes['name']} cannot be lowered: `icosa lint` says why")
        if result.failures:
            raise IcosaError(f"{result.failures[0][0].op} cannot be lowered: `icosa lint` says why")
        verify_served(result.program)
        return result

    def after(self, name: str, snap: str) -> Program:
        if name not in PASSES:
            raise IcosaError(f"there is no pass {name!r}: choose from {', '.join(PASSES)}")
        if name == "lower":
            return self.lowered(snap).program
        return self.imported if name == "import" else self.simplified if name == "simplify" else self.recognised

    def with_snapped_weights(self, lowered: Lowered) -> Program:
        """The float model, with the weights that the artifact holds."""

        def snapped(node: Node, *_: object) -> Node | None:
            return constant(lowered.snapped[node].values(), node.name) if node in lowered.snapped else None

        return self.recognised.rewrite("snapped", snapped)
