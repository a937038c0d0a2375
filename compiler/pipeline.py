"""The passes in order, each verified, and the rule passes that `lint` and `compile` share."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from icosa.frontend.source import Source
from icosa.geometry.icosian.snap import Snap, SnappedMap
from icosa.ir import encodings, usage
from icosa.ir.errors import IcosaError
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.types import Shape
from icosa.ir.verify import SERVED, verify, verify_served
from icosa.lowering.lower import Lowered, lower
from icosa.lowering.obstacles import obstacles
from icosa.passes.maps.building import EXACT_TERMS
from icosa.passes.one_hot import lookups
from icosa.passes.recognise import recognise
from icosa.passes.simplify import simplify
from icosa.rules import serving
from icosa.rules.findings import Finding
from icosa.rules.nonlinear import functions
from icosa.rules.policy import Policy
from icosa.rules.sums import density
from icosa.rules.sums.threshold import Threshold

PASSES = ("import", "simplify", "recognise", "lower")
SCHEDULE = "schedule"  # the last pass, which each target makes for itself


def _verified(program: Program) -> Program:
    verify(program)
    return program


class Pipeline:
    """Computes each stage on first use. `shapes` fixes dynamic axes; with None, they get default sizes."""

    def __init__(self, source: Source, shapes: Mapping[str, Shape] | None = None) -> None:
        self.source, self.shapes = source, shapes
        read = source.read(shapes)
        self.imported, self.uses, self._names = _verified(read.program), read.uses, read.names
        self.batched: bool | None = None  # whether the source takes any batch, once that is known

    @cached_property
    def simplified(self) -> Program:
        return _verified(simplify(self.imported, "simplify"))

    @cached_property
    def recognised(self) -> Program:
        return _verified(simplify(self._with_maps, "recognise"))

    @cached_property
    def _with_maps(self) -> Program:
        return recognise(self.simplified)

    @cached_property
    def named(self) -> dict[str, Node]:
        """The recognised node for each value of the ONNX graph that still has one."""
        nodes = self._names
        for program in (self.simplified, self._with_maps, self.recognised):
            nodes = {name: program.successors[x] for name, x in nodes.items() if x in program.successors}
        return nodes

    @property
    def map_weights(self) -> list[Node]:
        """The weights of every map. Shared weights are listed once."""
        return list(dict.fromkeys(node.weights for node in self.recognised.nodes if node.op == "quaternion_map"))

    @property
    def judged(self) -> Program:
        """The form in which maps and weights are counted."""
        return self.imported if self.imported.stage == SERVED else self.recognised

    def findings(self, policy: Policy) -> Iterator[Finding]:
        """Runs every rule that needs only the model."""
        yield from serving.opaque_ops(self.imported)
        yield from functions.findings(self.imported, policy.settings["activation-fit"])
        threshold = Threshold.of(policy.settings)
        if self.imported.stage == SERVED:
            yield from density.findings(self.imported, threshold)
            yield from serving.served_primitives(self.imported)
        else:
            yield from self._float_findings(threshold)
        yield from self._policy_findings(policy)

    def _float_findings(self, threshold: Threshold) -> Iterator[Finding]:
        """Finds the dense sums of a float model, and the ops that cannot be lowered."""
        if threshold.terms < EXACT_TERMS:  # so strict a policy must also see the small stages that stay exact
            yield from density.findings(recognise(self.simplified, int(threshold.terms)), threshold)
        else:
            yield from density.findings(self.recognised, threshold)
        for node in lookups(self.simplified):
            if node.inputs[0].shape[-1] > threshold.terms:
                yield Finding("dense-kernel", "a read by index is computed as a one-hot product", (node.location,))
        for node, reason in obstacles(self.recognised):
            yield Finding("no-integer-form", f"{node.op} has no integer form: {reason}", (node.location,))

    def _policy_findings(self, policy: Policy) -> Iterator[Finding]:
        """Checks the policy's own `forbid` and `limit` statements."""
        sizes = {
            "weight-bytes": usage.stored_bytes(self.judged),
            "reads-per-step": usage.weight_counts(self.judged)["read"],
        }
        where = {}
        if "bytes-per-step" in policy.limits:  # it must hold on the target that reads the most
            from icosa.backends.targets.traffic import bytes_read_by_target

            by_target = bytes_read_by_target(self.judged)
            worst = max(by_target, key=by_target.__getitem__)
            sizes["bytes-per-step"], where["bytes-per-step"] = by_target[worst], f" on {worst}"
        inner = [("op", node.op, node.location) for node in self.imported.nodes if node.inputs]
        yield from policy.own_findings([*self.uses, *inner], sizes, where)

    def require_weights(self) -> None:
        if missing := next((x for x in self.imported.nodes if x.op == CONST and x.data is None), None):
            raise IcosaError(f"the weights {missing.name} are missing: {self.source.name} only names them")

    def snaps(self, snap: Snap) -> dict[Node, SnappedMap]:
        """Each map's weights, snapped block by block."""
        if self.imported.stage == SERVED:
            raise IcosaError(f"{self.source.name} is already a served program")
        self.require_weights()
        return {node: encodings.DEFAULT.snap(node.array, snap) for node in self.map_weights}

    def lowered(self, snaps: Mapping[Node, SnappedMap], activations: str = "integer") -> Lowered:
        stuck = [x.attributes["name"] for x in self.recognised.nodes if x.op == "opaque"]
        if stuck := stuck or [node.op for node, _ in obstacles(self.recognised)]:
            raise IcosaError(f"{stuck[0]} cannot be lowered, whatever the policy: `icosa lint` says why")
        result = lower(self.recognised, snaps, activations)
        verify_served(result.program)
        return result

    def after(self, name: str) -> Program:
        if name not in PASSES:
            raise IcosaError(f"there is no pass {name!r}: choose from {', '.join(PASSES)} or {SCHEDULE}")
        if name == "lower":
            return self.lowered(self.snaps(Snap())).program
        if name == "recognise":
            return self.recognised
        return self.simplified if name == "simplify" else self.imported
