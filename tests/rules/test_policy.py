"""The policy language, the rules' own examples, and SARIF."""

import json
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, Graph, Module, broken_rules, completed, expanded

import icosa
from icosa import cli
from icosa.rules.catalogue import RULES


class Blocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(
            *(torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh()) for _ in range(2))
        )
        self.head = torch.nn.Tanh()

    def forward(self, x):
        return self.head(self.blocks(x).sin())


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    path = tmp_path_factory.mktemp("blocks") / "m.onnx"
    torch.onnx.export(Blocks().eval(), (torch.zeros(1, 6),), path, optimize=False, verbose=False)
    return path


@pytest.fixture
def lint(blocks, tmp_path):
    def under(text, **options):
        (tmp_path / "my.policy").write_text("\ufeff" + text, encoding="utf-8", newline="\r\n")
        return icosa.lint(blocks, policy=tmp_path / "my.policy", **options)

    return under


def test_a_policy_extends_another_and_sets_severities(lint, tmp_path):
    assert not lint("").ok
    assert lint("extends integer").findings == []
    (tmp_path / "base.policy").write_text("rule D25 = warning  # for now")
    report = lint('extends "base.policy"\nrule softmax = off')
    assert (report.ok, broken_rules(report)) == (True, ["banned-activation"])
    assert not lint('extends "base.policy"', strict=True).ok


def test_thresholds(lint):
    assert "dense-contraction" not in broken_rules(lint(""))
    assert "dense-contraction" in broken_rules(lint("set dense-terms = 5"))
    assert "dense-contraction" not in broken_rules(lint("set dense-terms = 5 set dense-share = 6/6"))


def test_a_waiver_covers_its_module_path_only_and_must_be_used(lint):
    report = lint('waive banned-activation at "blocks.*" because "being retrained"')
    assert {x.waiver: [place.scope for place in x.places] for x in report.findings} == {
        "being retrained": ["blocks.0.1", "blocks.1.1"],
        "": ["head"],
    }
    report = lint('waive banned-activation because "a"\nwaive banned-activation at "block" because "b"')
    assert report.ok
    assert [str(x.places[0]) for x in report.findings if x.rule == "unused-waiver"] == ["my.policy:2"]


def test_users_own_rules(lint):
    report = lint(
        'extends integer forbid op SIN, Cos because "no room" forbid dtype float64 limit reads-per-step <= 80'
    )
    assert [(x.message, x.note) for x in report.findings] == [
        ("the policy forbids the op sin", "no room"),
        ("reads-per-step is 84, over the policy's limit of 80", ""),
    ]
    assert lint("extends integer limit weight-bytes <= 1_000").ok
    assert not lint("extends integer limit weight-bytes <= 100").ok


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("set dense-terms 4", "my.policy:1:17: expected ="),
        ("\n  rule softmx = off", "my.policy:2:8: there is no rule 'softmx'"),
        ("rule softmax = loud", "my.policy:1:16: there is no severity"),
        ('waive softmax at "x"', "expected because"),
        ("forbid dtype float", "there is no dtype"),
        ("limit speed <= 3", "there is no limit"),
        ("rule export-gap = off", "binds under every policy"),
        ('extends "my.policy"', "extended twice"),
        ('extends "absent.policy"', "my.policy:1:9: cannot read"),
    ],
)
def test_a_fault_is_named_at_its_line_and_column(lint, text, message):
    with pytest.raises(icosa.IcosaError, match=re.escape(message)):
        lint(text)


def test_sarif_follows_the_schema(lint, monkeypatch):
    monkeypatch.chdir(ROOT)
    log = json.loads(
        json.dumps(lint('waive banned-activation at "head" because "x" limit reads-per-step <= 1').to_sarif())
    )
    results = log["runs"][0]["results"]
    assert [(x["ruleId"], "suppressions" in x) for x in results] == [
        ("banned-activation", False),
        ("banned-activation", True),
        ("over-limit", False),
    ]
    assert results[0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "tests/rules/test_policy.py"
    schema = next(Path("build/sarif").rglob("sarif-2.1.0-rtm.5.json"), None) or pytest.skip(
        ".ci/run fetches the schema"
    )
    pytest.importorskip("jsonschema").validate(log, json.loads(schema.read_bytes()))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("samples"), np.random.default_rng(0)
    for name in ("model", "other"):
        g = Graph()
        g.save(folder / f"{name}.onnx", g.MatMul(g.input("x", 8), expanded(rng.normal(size=(4, 2, 4)))))
    np.savez(folder / "rows.npz", x=rng.normal(size=(50, 8)))
    icosa.draft_sheet(folder / "model.onnx", folder / "draft.toml", data=folder / "rows.npz")
    draft = (folder / "draft.toml").read_text()
    (folder / "full.toml").write_text(completed(draft, "B", tomllib.loads(draft)["model"]["sha256"]))
    np.savez(folder / "three-rows.npz", x=rng.normal(size=(3, 8)))
    return folder


def rules_broken_by(language, example, capsys):
    if language == "python":
        module = Module(lambda m, x: function(x, m.w), w=torch.randn(32, 32))
        function = eval(f"lambda x, w: {example}")
        return broken_rules(icosa.lint(module, torch.ones(1, 32)))
    Path(f"example.{language}").write_text(example)
    commands = {
        "ir": "icosa lint example.ir",
        "policy": "icosa compile model.onnx -o m.icosa --data rows.npz --policy example.policy --waive no-sheet:x",
    }
    sys.argv[:] = f"{commands.get(language, example)} --format json".split()
    with pytest.raises(SystemExit):
        cli.main()
    return [finding["rule"] for finding in json.loads(capsys.readouterr().out)["findings"]]


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_each_rules_examples(rule, samples, monkeypatch, capsys):
    monkeypatch.chdir(samples)
    monkeypatch.setattr(sys, "argv", [])
    assert rule.name in rules_broken_by(rule.language, rule.bad, capsys)
    assert rule.name not in rules_broken_by(rule.language, rule.good, capsys)
