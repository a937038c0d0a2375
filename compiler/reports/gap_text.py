"""The text of a measured export gap, and of the check that stands in for it when there is no data."""

from collections.abc import Iterator, Mapping
from typing import Any

from icosa.reports.formatting import counted


def is_understated(figures: Mapping[str, float]) -> bool:
    """Whether an output's plain RMS error hides a much larger one in its smaller values."""
    return figures.get("balanced_rms", 0) > 2 * figures.get("relative_rms", 0) + 0.001


def comparator_lines(measured: Mapping[str, Any]) -> Iterator[str]:
    """Warns if the float model was run by NumPy, which is a weaker check than ONNX Runtime."""
    if measured.get("comparator") == "NumPy":
        yield "the float model was run from icosa's own import, in NumPy, so an import error would not show"
        yield f"ONNX Runtime was not used: {measured.get('comparator_reason', 'it could not run the model')}"


def unmeasured_lines(check: Mapping[str, Any] | None) -> Iterator[str]:
    yield "not measured: there was no data"
    if check and check["rows"]:
        errors = f"{check['error_with_snapping']:.4f}, and {check['error']:.4f} if the snap's share is left out"
        yield f"on {counted(check['rows'], 'made-up row')}, the error is {errors}"
        yield from comparator_lines(check)
    elif check:
        yield "not checked either: no input could be made up that the model takes"


def divergence_text(figures: Mapping[str, float]) -> str:
    """A mean with its standard error."""
    return f"{figures['mean']:.5f} +- {figures['standard_error']:.5f}"


def agreement_text(gap: Mapping[str, Any]) -> str:
    """Top-1 agreement, with its standard error in points, which older artifacts lack."""
    error = gap.get("top1_agreement_error")
    return f"{gap['top1_agreement']:.2%}" + (f" +- {100 * error:.2f}" if error and "kl" in gap else "")


def gap_lines(gap: Mapping[str, Any]) -> Iterator[str]:
    if loss := gap.get("loss"):
        change = f"{loss['gap']:+.4f} +- {loss['standard_error']:.4f}"
        yield f"{change} {loss['unit']} ({loss['before']:.4f} -> {loss['after']:.4f})"
    if top1 := gap.get("top1"):
        change = f"{100 * top1['gap']:+.2f} +- {100 * top1['standard_error']:.2f}"
        yield f"{change} points of top-1 accuracy ({top1['before']:.2%} -> {top1['after']:.2%})"
    if kl := gap.get("kl"):
        spread = f"median {kl['median']:.5f}, 99th percentile {kl['p99']:.4f}, largest {kl['largest']:.4f}"
        yield f"KL {divergence_text(kl)} nats from the float model ({spread})"
    if cosine := gap.get("cosine"):
        yield f"cosine {divergence_text(cosine)} with the float model (least {cosine['least']:.5f})"
    for name, share in gap.get("agreement", {}).items():
        yield f"{share:.2%} of {name} matches the float model"
    agreement = f", top-1 agreement {agreement_text(gap)}" if "top1_agreement" in gap else ""
    error = "measured" if gap["relative_rms"] is None else f"relative RMS error {gap['relative_rms']:.4f}{agreement},"
    yield f"{error} on {counted(gap['rows'], 'row')}"
    for name, figures in gap.get("outputs", {}).items():
        if is_understated(figures):
            yield f"balanced error {figures['balanced_rms']:.4f} in {name}: its smaller values are less accurate"
    yield from comparator_lines(gap)
