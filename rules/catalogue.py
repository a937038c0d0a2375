"""Every rule: its decision, meaning and remedy, with a bad and a good example. The examples run as tests."""

from dataclasses import dataclass

from icosa.ir.errors import IcosaError

ERROR, WARNING = "error", "warning"
POLICY = "policy"  # the decision of a rule that a policy file makes


@dataclass(frozen=True)
class Rule:
    name: str
    decision: str
    explanation: str
    help: str
    language: str
    bad: str
    good: str

    def describe(self) -> str:
        """The rule's explanation and examples, as Markdown."""
        examples = (
            f"{title}:\n\n```{self.language}\n{text}\n```" for title, text in (("Bad", self.bad), ("Good", self.good))
        )
        return "\n\n".join([f"## {self.name} ({self.decision})", self.explanation, f"Help: {self.help}.", *examples])


def _served(line: str) -> str:
    return f"program served {{\n  %x = input {{range = [0,9]}} : i32[4]\n  %y = {line}\n  output y = %y\n}}"


_COMPILE = "icosa compile model.onnx -o model.icosa"

RULES = {
    rule.name: rule
    for rule in (
        Rule(
            "no-integer-form",
            "D11",
            "Every op must lower to the integer primitives: add, subtract, shift, compare, select and table reads. "
            "A float checkpoint is no violation; an op with no such lowering is.",
            "replace the op, or compute it outside the model",
            "python",
            "torch.linalg.det(x[:, :4].reshape(-1, 2, 2))",
            "x[:, 0] * x[:, 3] - x[:, 1] * x[:, 2]",
        ),
        Rule(
            "float-at-serving",
            "D11",
            "The served program and its machine code hold no float type, float arithmetic or library call. "
            "Moves, shuffles and bitwise ops on float registers are allowed, and counted.",
            "compile the float model again",
            "ir",
            _served("to_float %x : f32[4]"),
            _served("shl %x, 12 : i32[4]"),
        ),
        Rule(
            "multiplier-at-serving",
            "D11",
            "The served program and its machine code hold no multiply, divide, dot-product or matrix instruction. "
            "Two run-time values are multiplied by shifts and adds.",
            "compile the float model again",
            "ir",
            _served("mul %x, %x : i32[4]"),
            _served("product %x, %x {shift = 4} : i32[4]"),
        ),
        Rule(
            "softmax",
            "D23",
            "No normalised exponential, in serving or training: softmax, log-softmax, log-sum-exp, fused attention, "
            "or anything else that computes exp / sum(exp): in any base, by a series, a table or an L1 norm, with "
            "epsilons, or of a parameter. A lone exponential is allowed, and so are weights normalised from an "
            "algebraic function, and their log score.",
            "give algebraic weights with icosa.nn.Head, and train them with icosa.nn.log_score",
            "python",
            "x.exp() / x.exp().sum(1, keepdim=True)",
            "(1 + x * x) / (1 + x * x).sum(1, keepdim=True)",
        ),
        Rule(
            "banned-activation",
            "D25",
            "No sigmoid, tanh, softplus, GELU, SiLU or anything built on them, in any spelling: an op, the gates of "
            "an LSTM or GRU, a table, or any function of one input that follows one to within `activation-fit`. "
            "Clamp, ReLU, its square, a lone exponential and algebraic gates are allowed.",
            "use ReLU or icosa.nn.gate, as icosa.nn.route(model, swap_activations=True) does, then fine-tune",
            "python",
            "1 / (1 + (-x).exp())",
            "(1 + x / (1 + x.abs())) / 2",
        ),
        Rule(
            "dense-contraction",
            "D25",
            "No all-input sum of products (D25 and D30), whatever its opcode. A stage of weights is dense when an "
            "output has more than `dense-terms` real terms and reads more than `dense-share` of its source's "
            "channels; a quaternion map is no exception. Maps of one source that are added count as one. Batch, "
            "time and spatial axes, padding and copies are ignored. A longer sum of products of two different "
            "activations is dense too. Sums of squares and equal-weight sums are not.",
            "route it, with icosa.nn.route(model, keep=1/2) or icosa.nn's routed layers, then fine-tune",
            "python",
            "x[:, :8] @ w[:8] + x[:, 8:] @ w[8:]",
            "torch.cat([x[:, :16] @ w[:16], x[:, 16:] @ w[16:]], 1)",
        ),
        Rule(
            "dense-kernel",
            "D25",
            "The map is routed, and is served so, but the float source computes it as a full product with zeros, "
            "a mask or a one-hot row. The rule against dense products binds training too.",
            "gather the routed inputs first, as icosa.nn.RoutedLinear and icosa.nn.TopKLinear do",
            "python",
            "x @ (w * (torch.arange(32) % 2)[:, None])",
            "x[:, 1::2] @ w[1::2]",
        ),
        Rule(
            "unverified",
            "D30",
            "What cannot be judged is never passed: a custom or fused op that icosa cannot see into, a product whose "
            "weights are missing, integer arithmetic that may be a softmax or a dense sum, or a machine instruction "
            "that is not on the audit's allow-list.",
            "write it with standard ops, or lint the float model that it was compiled from",
            "python",
            "torch.onnx.ops.symbolic('vendor::Mix', (x,), dtype=x.dtype, shape=x.shape, version=1)",
            "x + x.flip(1)",
        ),
        Rule(
            "no-sheet",
            "D37",
            "Float work is legal offline only under a sheet, which registers the experiment.",
            "draft one with `icosa sheet init MODEL --data F -o SHEET.toml`, and pass it with --sheet",
            "sh",
            _COMPILE,
            f"{_COMPILE} --sheet draft.toml",
        ),
        Rule(
            "sheet-mismatch",
            "D37",
            "The sheet registers other weights, or other evaluation data, than those given.",
            "register this experiment with `icosa sheet init`",
            "sh",
            "icosa lint other.onnx --sheet full.toml",
            "icosa lint model.onnx --sheet full.toml",
        ),
        Rule(
            "export-gap",
            "D37",
            "The served score may trail the float score only by the bar: the sheet's, or else the policy's. It binds "
            "whenever there is data, under every policy. With none, the machine code must still follow the float "
            "model, with the same snapped weights, on inputs that icosa makes up.",
            "leave --precision at auto, or waive it and let `icosa parity` show where the gap comes from",
            POLICY,
            "set bar-relative-rms = 0.001",
            "set bar-relative-rms = 0.25",
        ),
        Rule(
            "few-rows",
            "D37",
            "The export gap was measured on too few rows to judge it: under 16, or under 100 if there are labels. "
            "With `--strict`, it also refuses an artifact whose gap was not measured at all.",
            "give more held-out rows",
            "sh",
            f"{_COMPILE} --policy integer --data three-rows.npz",
            f"{_COMPILE} --policy integer --data rows.npz",
        ),
        Rule(
            "sheet-incomplete",
            "D37",
            "A field of the sheet is empty, or no data was given to measure the export gap.",
            "fill in the sheet, and give held-out rows with --data",
            "sh",
            f"{_COMPILE} --sheet draft.toml",
            f"{_COMPILE} --sheet full.toml",
        ),
        Rule(
            "unreviewed",
            "D37",
            "The sheet lacks a review by someone other than its author, or the owner's release. A review of other "
            "weights is void. "
            "icosa never fills these in.",
            "have a second person review the sheet, and its owner release it",
            "sh",
            "icosa lint model.onnx --sheet draft.toml",
            "icosa lint model.onnx --sheet full.toml",
        ),
        Rule(
            "forbidden",
            POLICY,
            "The model uses an op or a dtype that the policy forbids.",
            "take it out of the model, or waive it in the policy",
            POLICY,
            "forbid dtype float32",
            'forbid op Sin, Cos because "the target has no room for their tables"',
        ),
        Rule(
            "over-limit",
            POLICY,
            "The model stores or reads more than the policy allows.",
            "make the model smaller, or route it more sparsely",
            POLICY,
            "limit reads-per-step <= 10",
            "limit weight-bytes <= 2_000_000",
        ),
        Rule(
            "unused-waiver",
            POLICY,
            "A waiver matches no finding, so it is mistyped or no longer needed.",
            "correct its path, or remove it",
            POLICY,
            'waive softmax at "head" because "it is being replaced"',
            'limit reads-per-step <= 10\nwaive over-limit because "it is being pruned"',
        ),
    )
}


def find_rule(name: str) -> Rule:
    if name.lower() not in RULES:
        raise IcosaError(f"there is no rule {name!r}: choose from {', '.join(RULES)}")
    return RULES[name.lower()]


def select_rules(names: list[str]) -> list[Rule]:
    """Looks up rules by name or by decision. D30 includes the ban on dense products."""
    chosen = []
    for name in map(str.strip, names):
        decided = [rule for rule in RULES.values() if rule.decision.lower() == name.lower()]
        chosen += (decided or [find_rule(name)]) + [RULES["dense-contraction"]] * (name.upper() == "D30")
    return chosen
