"""D23 and D25 on functions: normalised exponentials and banned activations. They run before constants are folded."""

from collections.abc import Iterator

import numpy as np

from icosa.ir.chains import Chain, chain_sources
from icosa.ir.graph import Node, Program
from icosa.ir.ops import OPS
from icosa.ir.types import F32, Array
from icosa.rules.findings import Finding

FIT = 0.003  # RMS error, relative to the banned function's spread
_BANNED_OPS = {"sigmoid": "a sigmoid", "tanh": "a tanh", "softplus": "a softplus", "erf": "an erf, as in GELU"}
GATED_RECURRENCES = ("LSTM", "GRU", "RNN")


def _is_exponential(node: Node) -> bool:
    if node.op == "pow":
        return node.inputs[0].data is not None
    exponent = node.inputs[0] if node.op == "exp" else None
    while exponent and exponent.op in ("mul", "div", "neg") and sum(x.data is None for x in exponent.inputs) == 1:
        exponent = next(x for x in exponent.inputs if x.data is None)
    return exponent is not None and exponent.op != "log"  # exp(c log x) is a power


def softmax(program: Program) -> Iterator[Finding]:
    """Follows exponentials into sums, and those sums into a quotient or a logarithm."""
    sources = chain_sources(program)
    exponentials: set[Node] = set()
    sums: set[Node] = set()
    for node in program.nodes:
        operands = node.inputs[:1] if node.op == "div" or node.rearranges else node.inputs
        scales = node.rearranges or node.op in ("mul", "div", "select", "concat")
        if _is_exponential(node) or (scales and not exponentials.isdisjoint(operands)):
            exponentials.add(node)
        adds = node.op in ("reduce_sum", "matmul") and not exponentials.isdisjoint(operands)
        adds |= node.op == "add" and exponentials.issuperset(operands) and node not in sources
        if adds or ((scales or node.op in ("add", "max", "reduce_sum")) and sums.issuperset(_variables(operands))):
            sums.add(node)
        inverts = node.op == "pow" and node.inputs[1].data is not None and (node.inputs[1].array == -1).all()
        if (node.op == "div" and node.inputs[1] in sums) or (inverts and node.inputs[0] in sums):
            yield Finding("softmax", "exponentials are divided by their sum", (node.location,))
        elif node.op == "log" and node.inputs[0] in sums:
            yield Finding("softmax", "it takes the logarithm of a sum of exponentials", (node.location,))


def _variables(operands: tuple[Node, ...]) -> list[Node]:
    return [x for x in operands if x.data is None] or list(operands)


def _fitted(x: Array, y: Array) -> str | None:
    """The banned function that `y(x)` is, after a scale and shift on both sides. `x` is an exponential's argument."""
    t = np.linspace(-6, 6, 49)
    sigmoid = OPS["sigmoid"].meaning(t)
    gelu = t * OPS["sigmoid"].meaning(1.5958 * t + 0.07135 * t**3)
    shapes = {"a sigmoid or tanh": sigmoid, "a softplus": np.logaddexp(0, t), "a SiLU": t * sigmoid, "a GELU": gelu}
    shapes["a Mish"] = t * np.tanh(shapes["a softplus"])
    scales, shifts = 2.0 ** np.linspace(-2, 2, 129), np.linspace(-4, 4, 129)
    with np.errstate(all="ignore"):
        tried = np.interp(np.concatenate([scales, -scales])[:, None, None] * t + shifts[:, None], x, y)
        tried = tried - tried.mean(-1, keepdims=True)
        for name, shape in shapes.items():
            shape = shape - shape.mean()
            explained = (tried @ shape) ** 2 / (tried**2).sum(-1) / (shape @ shape)
            if (explained >= 1 - FIT**2).any():
                return name
    return None


def _spelled_out(chain: Chain) -> str | None:
    exponential = next((node for node in chain.nodes if _is_exponential(node)), None)
    if exponential is None or chain.end is exponential or chain.end.dtype != F32:
        return None
    argument = Chain(chain.source, exponential)
    with np.errstate(all="ignore"):
        at_zero, near_zero = np.log(argument(np.array([0.0, 2.0**-10])))
        slope = (near_zero - at_zero) * 2**10
    if not np.isfinite(slope) or not slope:
        return None
    x = np.linspace(-30, 30, 6001)
    return _fitted(x, chain((x - at_zero) / slope))


def banned_activations(program: Program) -> Iterator[Finding]:
    sources = chain_sources(program)
    reported: set[Node] = set()
    for node in program.nodes:
        name = _BANNED_OPS.get(node.op)
        if node.op == "opaque" and (op := node.attributes["name"].split(" ")[0]) in GATED_RECURRENCES:
            name = f"the sigmoid and tanh gates of {op}"
        follows = node in sources and any(x in reported and x is not sources[node] for x in node.inputs)
        if not name and not follows and node in sources and node.op in ("div", "log", "pow", "mul"):
            name = _spelled_out(Chain(sources[node], node))
        if name and not follows:
            yield Finding("banned-activation", f"it computes {name}", (node.location,))
        if name or follows:
            reported.add(node)
