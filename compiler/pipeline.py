"""The passes in order, each verified, and the rule passes that `lint` and `compile` share."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from icosa.frontend.source import Source
from icosa.geometry.snap import SNAPS
from icosa.ir import usage
from icosa.ir.errors import IcosaError
from icosa.ir.graph import CONST, Node, Program, constant
from icosa.ir.types import Shape
from icosa.ir.verify import SERVED, verify, verify_served
from icosa.lowering.lower import Lowered, lower
from icosa.lowering.obstacles import obstacles
from icosa.passes.recognise import EXACT_TERMS, recognise
from icosa.passes.simplify import simplify
from icosa.rules import density, functions, serving
from icosa.rules.findings import Finding
from icosa.rules.policy import Policy

PASSES = ("import", "simplify", "recognise", "lower")


def _verified(program: Program) -> Program:
    verify(program)
    return program


class Pipeline:
    """Each stage is computed when first asked for. `shapes` fixes dynamic axes; None stands sizes in for them."""

    def __init__(self, source: Source, shapes: Mapping[str, Shape] | None = None) -> None:
        self.source, self.shapes = source, shapes
        read = source.read(shapes)
        self.imported, self.uses = _verified(read.program), read.uses

    @cached_property
    def simplified(self) -> Program:
        return _verified(simplify(self.imported, "simplify"))

    @cached_property
    def recognised(self) -> Program:
        return _verified(simplify(recognise(self.simplified), "recognise"))

    @property
    def judged(self) -> Program:
        """The form in which maps and weights are counted."""
        return self.imported if self.imported.stage == SERVED else self.recognised

    def findings(self, policy: Policy) -> Iterator[Finding]:
        yield from serving.opaque_ops(self.imported)
        yield from functions.findings(self.imported, policy.settings["activation-fit"])
        threshold = density.Threshold.of(policy.settings)
        if self.imported.stage == SERVED:
            yield from density.findings(self.imported, threshold)
            yield from serving.served_primitives(self.imported)
        else:
            narrow = threshold.terms < EXACT_TERMS  # then stages that would stay exact must be seen as maps too
            yield from density.findings(
                recognise(self.simplified, int(threshold.terms)) if narrow else self.recognised, threshold
            )
            for node, reason in obstacles(self.recognised):
                yield Finding("no-integer-form", f"{node.op} has no integer form: {reason}", (node.location,))
        read, stored = usage.byte_counts(self.judged)
        sizes = {
            "bytes-per-step": read,
            "weight-bytes": stored,
            "reads-per-step": usage.weight_counts(self.judged)["read"],
        }
        inner = [("op", node.op, node.location) for node in self.imported.nodes if node.inputs]
        yield from policy.own_findings([*self.uses, *inner], sizes)

    def require_weights(self) -> None:
        if missing := next((x for x in self.imported.nodes if x.op == CONST and x.data is None), None):
            raise IcosaError(f"the weights {missing.name} are missing: {self.source.name} only names them")

    def lowered(self, snap: str) -> Lowered:
        if snap not in SNAPS:
            raise IcosaError(f"there is no snap {snap!r}: choose from {', '.join(SNAPS)}")
        if self.imported.stage == SERVED:
            raise IcosaError(f"{self.source.name} is already a served program")
        self.require_weights()
        stuck = [x.attributes["name"] for x in self.recognised.nodes if x.op == "opaque"]
        if stuck := stuck or [node.op for node, _ in obstacles(self.recognised)]:
            raise IcosaError(f"{stuck[0]} cannot be lowered, whatever the policy: `icosa lint` says why")
        result = lower(self.recognised, snap)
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
