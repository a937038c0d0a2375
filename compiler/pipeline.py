"""The passes in order, each verified, and the rule passes that `lint` and `compile` share."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from icosa.frontend.source import Source
from icosa.ir import usage
from icosa.ir.errors import IcosaError
from icosa.ir.graph import CONST, Node, Program
from icosa.ir.types import Shape
from icosa.ir.verify import SERVED, verify, verify_served
from icosa.lowering.lower import Lowered, lower
from icosa.lowering.obstacles import obstacles
from icosa.measure.batches import Batching, batching
from icosa.passes.maps.building import EXACT_TERMS
from icosa.passes.one_hot import lookups
from icosa.passes.recognise import recognise
from icosa.passes.simplify import simplify
from icosa.quantise.prior import snaps_without_data
from icosa.quantise.quantiser import Method
from icosa.quantise.sites import Site, find_sites
from icosa.quantise.weights import Quantised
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


def byte_limit_findings(program: Program, policy: Policy) -> Iterator[Finding]:
    """Checks the policy's limits on bytes. A float program's maps are counted as pairs."""
    yield from policy.over_limit("weight-bytes", usage.stored_bytes(program))
    if "bytes-per-step" in policy.limits:  # it must hold on the target that reads the most
        from icosa.backends.targets.traffic import bytes_read_by_target

        by_target = bytes_read_by_target(program)
        worst = max(by_target, key=by_target.__getitem__)
        yield from policy.over_limit("bytes-per-step", by_target[worst], f" on {worst}")


class Pipeline:
    """Computes each stage on first use. `shapes` fixes dynamic axes; with None, they get default sizes."""

    def __init__(self, source: Source, shapes: Mapping[str, Shape] | None = None) -> None:
        self.source, self.shapes = source, shapes
        read = source.read(shapes)
        self.imported, self.uses, self._names = _verified(read.program), read.uses, read.names
        self._batch_axes = read.batch_axes

    @cached_property
    def batching(self) -> Batching:
        """How the source's arrays hold a batch. Raises if its rows affect each other, since each is served alone."""
        return batching(self.source, self.imported, self._batch_axes, self.shapes)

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

    def sites(self, method: Method) -> list[Site]:
        """The weights that are to be snapped."""
        if self.imported.stage == SERVED:
            raise IcosaError(f"{self.source.name} is already a served program")
        self.require_weights()
        return find_sites(self.recognised, with_tables=not method.is_variant)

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
        inner = [("op", node.op, node.location) for node in self.imported.nodes if node.inputs]
        yield from policy.forbidden_uses([*self.uses, *inner])
        yield from policy.over_limit("reads-per-step", usage.weight_counts(self.judged)["read"])
        yield from byte_limit_findings(self.judged, policy)

    def require_weights(self) -> None:
        if missing := next((x for x in self.imported.nodes if x.op == CONST and x.data is None), None):
            raise IcosaError(f"the weights {missing.name} are missing: {self.source.name} only names them")

    def snaps(self) -> dict[Node, Quantised]:
        """Each map's weights, as they are served with no data."""
        method = Method()
        return snaps_without_data(self.recognised, self.sites(method), method)

    def lowered(self, snaps: Mapping[Node, Quantised], activations: str = "integer") -> Lowered:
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
            return self.lowered(self.snaps()).program
        if name == "recognise":
            return self.recognised
        return self.simplified if name == "simplify" else self.imported
