"""Every rule: its decision, severity, meaning and remedy."""

from dataclasses import dataclass

from icosa.ir.errors import IcosaError

ERROR, WARNING = "error", "warning"


@dataclass(frozen=True)
class Rule:
    name: str
    decision: str
    severity: str
    explanation: str
    help: str
    waivable: bool = True


RULES = {
    rule.name: rule
    for rule in (
        Rule(
            "no-integer-form",
            "D11",
            ERROR,
            "Every op must lower to the integer primitives: add, subtract, shift, compare, select and table reads. "
            "A float checkpoint is no violation; an op with no such lowering is.",
            "replace the op, or compute it outside the model",
            waivable=False,
        ),
        Rule(
            "float-at-serving",
            "D11",
            ERROR,
            "The served program and its machine code hold no float type, float arithmetic or library call. "
            "Moves, shuffles and bitwise ops on float registers are allowed, and counted.",
            "compile the float model again",
            waivable=False,
        ),
        Rule(
            "multiplier-at-serving",
            "D11",
            ERROR,
            "The served program and its machine code hold no multiply, divide, dot-product or matrix instruction. "
            "Two run-time values are multiplied by shifts and adds.",
            "compile the float model again",
            waivable=False,
        ),
        Rule(
            "softmax",
            "D23",
            ERROR,
            "No normalised exponential: softmax, log-softmax, log-sum-exp, or exp / sum(exp) written out, even of "
            "a parameter. A lone exponential is allowed, and so are weights normalised from an algebraic function.",
            "give algebraic weights with icosa.nn.Head, and train them with icosa.nn.log_score",
        ),
        Rule(
            "banned-activation",
            "D25",
            ERROR,
            "No sigmoid, tanh, softplus, GELU, SiLU or anything built on them, whether as an op, written with "
            "exponentials, or inside an LSTM or GRU. Clamp, ReLU, its square and algebraic gates are allowed.",
            "use ReLU or icosa.nn.gate, then fine-tune",
        ),
        Rule(
            "dense-contraction",
            "D25",
            ERROR,
            "No all-input sum of products (D25 and D30). A stage of weights is dense when an output has more than 8 "
            "real terms and reads more than half of its source's channels; a quaternion map is no exception. A sum "
            "of more than 8 products of two different activations is dense too.",
            "read at most half of the inputs, as icosa.nn.RoutedLinear and icosa.nn.TopKLinear do, then fine-tune",
        ),
        Rule(
            "dense-kernel",
            "D25",
            WARNING,
            "The map is routed, and is served so, but the float source computes it as a full product with zeros "
            "or a mask. The rule against dense products binds training too.",
            "gather the routed inputs first, as icosa.nn.RoutedLinear and icosa.nn.TopKLinear do",
        ),
        Rule(
            "unverified",
            "D30",
            ERROR,
            "What cannot be judged is never passed: a custom op, control flow that depends on the data, a product "
            "whose weights are missing, or a machine instruction that is not on the audit's allow-list.",
            "write it with standard ops, and unroll any loop",
            waivable=False,
        ),
        Rule(
            "no-sheet",
            "D37",
            ERROR,
            "Float work is legal offline only under a sheet, which registers the experiment.",
            "draft one with `icosa sheet init MODEL --data F -o SHEET.toml`, and pass it with --sheet",
        ),
        Rule(
            "sheet-mismatch",
            "D37",
            ERROR,
            "The sheet registers other weights, or other evaluation data, than those given.",
            "register this experiment with `icosa sheet init`",
        ),
        Rule(
            "export-gap",
            "D37",
            ERROR,
            "The served score may trail the float score only by the sheet's bar. By default: loss at most 2% higher "
            "and top-1 accuracy at most 1 point lower, or with no labels a relative RMS error of at most 0.25. "
            "It binds whenever there is data, under every policy.",
            "compile with --waive export-gap:REASON, then `icosa parity` shows what the gap comes from",
        ),
        Rule(
            "sheet-incomplete",
            "D37",
            WARNING,
            "A field of the sheet is empty, or no data was given to measure the export gap.",
            "fill in the sheet, and give held-out rows with --data",
        ),
        Rule(
            "unreviewed",
            "D37",
            WARNING,
            "The sheet lacks a review by someone other than its author, or the owner's release. "
            "icosa never fills these in.",
            "have a second person review the sheet, and its owner release it",
        ),
    )
}


def find_rule(name: str) -> Rule:
    if name.lower() not in RULES:
        raise IcosaError(f"there is no rule {name!r}: choose from {', '.join(RULES)}")
    return RULES[name.lower()]


def select_rules(names: list[str]) -> list[Rule]:
    """Rules by name or by decision. D30 also bans dense products."""
    chosen = []
    for name in map(str.strip, names):
        decided = [rule for rule in RULES.values() if rule.decision == name.upper()]
        chosen += (decided or [find_rule(name)]) + [RULES["dense-contraction"]] * (name.upper() == "D30")
    return chosen
