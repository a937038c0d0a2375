"""Weights, models and tokenizers in the files that people really have."""

import json

import onnx
import pytest
import safetensors.torch
import tokenizers
import torch
from support import Graph, Module

import icosa
from icosa import nn
from icosa.nn.weights import INDEX, matched, read_weights

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
        self.head = torch.nn.Linear(8, 8, bias=False)
        self.head.weight = self.body[0].weight

    def forward(self, x):
        return self.head(self.body(x))


def make():
    return Tied(), torch.ones(1, 8)


@pytest.fixture
def clean():
    """Values that every float type holds exactly."""
    return {key: (x * 64).round() / 64 for key, x in Tied().state_dict().items()}


def without(weights, *keys):
    return {key: x for key, x in weights.items() if key not in keys}


def prefixed(weights, prefix):
    return {prefix + key: x for key, x in weights.items()}


def pickled(saved):
    return lambda weights, folder: torch.save(saved(weights), folder / "w.ckpt") or folder / "w.ckpt"


def sharded(weights, folder, stray=False, missing=False):
    homes = {key: f"model-{number % 2}.safetensors" for number, key in enumerate(weights)}
    for name in set(homes.values()):
        safetensors.torch.save_file({key: x for key, x in weights.items() if homes[key] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    if stray:
        safetensors.torch.save_file({key: x + 1 for key, x in weights.items()}, folder / "model-9.safetensors")
    if missing:
        (folder / "model-1.safetensors").unlink()
    return folder


SAVED = {
    "lightning": pickled(lambda w: {"epoch": 3, "state_dict": prefixed(w, "model.")}),
    "nested prefixes": pickled(lambda w: prefixed(w, "module._orig_mod.")),
    "mid-key": pickled(lambda w: {key.replace("body.", "body._orig_mod."): x for key, x in w.items()}),
    "tied, first missing": pickled(lambda w: without(w, "body.0.weight")),
    "tied, second missing": pickled(lambda w: without(w, "head.weight")),
    **{
        str(t): pickled(lambda w, t=t: {k: x.to(t) for k, x in w.items()})
        for t in (torch.bfloat16, torch.half, torch.double)
    },
    "sharded": sharded,
    "stray shard": lambda weights, folder: sharded(weights, folder, stray=True),
}
REFUSED = {
    "body.0.bias are missing": pickled(lambda w: without(w, "body.0.bias")),
    "no place for the weights extra": pickled(lambda w: w | {"extra": torch.ones(1)}),
    "differ in the file": pickled(lambda w: w | {"head.weight": torch.ones(8, 8)}),
    "holds test_files.Tied, .* could run code": pickled(lambda w: Tied()),
    "shard model-1.safetensors is missing": lambda weights, folder: sharded(weights, folder, missing=True),
    "Git LFS pointer": lambda weights, folder: (folder / "model.safetensors").write_text(POINTER) and folder,
}


@pytest.mark.parametrize("form", SAVED)
def test_each_form_gives_the_clean_weights(clean, tmp_path, form):
    model = Tied()
    model.load_state_dict(matched(model, read_weights(SAVED[form](clean, tmp_path))))
    torch.testing.assert_close(model.state_dict(), clean, rtol=0, atol=0)


@pytest.mark.parametrize("message", REFUSED)
def test_weights_that_do_not_fit_are_refused_by_name(clean, tmp_path, message):
    with pytest.raises(icosa.IcosaError, match=message):
        icosa.lint(REFUSED[message](clean, tmp_path), factory="test_files:make")


def test_two_forms_in_an_awkward_folder_give_one_artifact(clean, tmp_path):
    contents = []
    for form in ("lightning", "stray shard"):
        (folder := tmp_path / f"modèle {form}").mkdir()
        icosa.compile(SAVED[form](clean, folder), folder / "é a.icosa", factory="test_files:make", policy="integer")
        contents.append((folder / "é a.icosa").read_bytes())
    assert contents[0] == contents[1]


def test_onnx_weights_wherever_they_are(tmp_path, rng):
    g = Graph()
    model = onnx.load(g.save(tmp_path / "m.onnx", g.Mul(g.input("x", 300), rng.normal(size=300))))

    def compiled(name, **options):
        (tmp_path / name).mkdir()
        onnx.save(model.__deepcopy__(), tmp_path / name / "m.onnx", **options)
        icosa.compile(tmp_path / name / "m.onnx", tmp_path / "m.icosa", policy="integer")
        return (tmp_path / "m.icosa").read_bytes()

    inside = compiled("inside")
    assert compiled("external", save_as_external_data=True, location="w.data") == inside
    model.graph.input.append(onnx.helper.make_tensor_value_info("w0", 1, [300]))
    assert compiled("listed as inputs") == inside

    escaping = onnx.load(tmp_path / "external" / "m.onnx", load_external_data=False)
    escaping.graph.initializer[0].external_data[0].value = "../external/w.data"
    (tmp_path / "inside" / "m.onnx").write_bytes(escaping.SerializeToString())
    with pytest.raises(icosa.IcosaError, match="outside"):
        icosa.lint(tmp_path / "inside" / "m.onnx")
    (tmp_path / "m.onnx").write_text(POINTER)
    with pytest.raises(icosa.IcosaError, match="Git LFS pointer"):
        icosa.lint(tmp_path / "m.onnx")


def test_an_export_that_is_not_the_module_is_refused(tmp_path):
    module = Module(lambda m, x: x + 1 if torch.compiler.is_exporting() else x * 2)
    with pytest.raises(icosa.IcosaError, match="is not the module's"):
        icosa.compile(module, tmp_path / "m.icosa", torch.ones(2, 5), policy="integer")


def test_a_tokenizer_travels_in_the_artifact(tmp_path):
    words = [f"w{number}" for number in range(304)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model = nn.Sequential(nn.Embedding(304, 304), nn.ReLU())
    model[0].weight.data = torch.eye(304).roll(1, 1) + 1e-3  # each word is followed by the next
    nn.save(model, tmp_path / "m")
    tokenizer.save(str(tmp_path / "m" / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(" ".join(words))
    report = icosa.compile(tmp_path / "m", tmp_path / "m.icosa", policy="integer", data=tmp_path / "text.txt")
    assert (report.manifest["export_gap"]["rows"], report.manifest["export_gap"]["top1"]["after"]) == (303, 1)
    (tmp_path / "m" / "tokenizer.json").write_text("{}")
    assert icosa.load(tmp_path / "m.icosa").generate("w7 w299", 3) == " w300 w301 w302"
    with pytest.raises(icosa.IcosaError, match="not a valid tokenizer"):
        icosa.compile(tmp_path / "m", tmp_path / "m.icosa", policy="integer")


@pytest.mark.parametrize(("old", "new", "message"), [('"type"', '"kind"', "type None"), ("16", "16.0", "16.0")])
def test_a_mistyped_config_names_its_fault(tmp_path, old, new, message):
    nn.save(nn.RoutedLinear(16, 32), tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"config.json .*{message}"):
        nn.load(tmp_path)
