"""Data as people save it gives the clean file's values, or a message that names what is unclear."""

import numpy as np
import onnx
import onnx.parser
import pytest
from support import Graph

import icosa
from icosa.serving.data_files import read_arrays, read_inputs

X, LABELS = [[1.5, -2, 1234.25], [0, 0.125, 1e-5]], [1, 0]
PLAIN = "a,b,c,label\n1.5,-2,1234.25,1\n0,0.125,1e-5,0\n"
SAVED = {
    "plain": PLAIN.encode(),
    "Windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "German": "sep=;\nLänge;Höhe;Maß, gesamt;Class\n1,5;-2;1.234,25;1\n0;0,125;1E-05;0\n".encode("cp1252"),
    "quoted": b'"a, b","c""","d\ne",y\n"1.5","-2","1,234.25",TRUE\n0,.125,1e-5,FALSE\n',
    "quoted decimal commas": b'a,b,c,y\n"1,5",-2,"1234,25",1\n0,"0,125","0,00001",0\n',
    "with a title and gaps": b"Run 4,,,,\n,,,,\ntarget,a,b,c,\n1, 1.5, -2, 1234.25,\n\n0,0,0.125,1e-5,\n,,,,\n",
    "by pandas": b",0,1,2,label\n0,1.5,-2,1234.25,1\n1,0,0.125,1e-5,0\n",
    "with columns by name": b"id,x_2,x_0,x_1,label\nk,1234.25,1.5,-2,1\nm,1e-5,0,0.125,0\n",
}
UNCLEAR = {
    "1,2,3,4\n": "The first or the last may hold labels",
    "a,b,c,kind\n1,2,3,4\n": "name it `label`",
    "a,b,class,y,c\n1,2,3,4,5\n": "column class or y may hold the labels",
    "1;2;1.234\n": r"line 1, column 3: '1.234' may be 1.234 or 1234",
    "1.5;2;3\n1;2,5;3\n": "line 2, column 2: '2,5' has another decimal mark",
    "a,b,c\n1,2,3\n\n1,,3\n": "line 4, column b: '' is a missing value",
    "a,b,c\n1,2,3\n1,2\n": "line 3, column c: '' is a missing value",
    "a,b,c\n1,2,3\n1,2,3,4\n1,2,3\n": "line 3 has 4 cells",
    "1,two,3\n1,2,3\n": "line 1, column 2: 'two' is not a number",
    "a,b,c,label\n1,2,3,setosa\n": "column label: 'setosa' is not a number",
    "0,1,2\n4,5,6\n": "may be data or a header",
    "a,b,c\n": "no row of numbers",
    "": "no row of numbers",
    "1,2\n": r"2 columns for input x, which is \[\?, 3\]",
}


def read_csv(folder, content, inputs=None, **options):
    (folder / "rows.csv").write_bytes(content)
    return {k: x.tolist() for k, x in read_arrays(folder / "rows.csv", inputs or {"x": [None, 3]}, **options).items()}


@pytest.mark.parametrize("way", SAVED)
def test_csv_gives_the_same_values_however_it_is_saved(tmp_path, way):
    assert read_csv(tmp_path, SAVED[way]) == {"x": X, "labels": LABELS}


@pytest.mark.parametrize("content", UNCLEAR)
def test_unclear_csv_is_refused_with_its_cause(tmp_path, content):
    with pytest.raises(icosa.IcosaError, match=UNCLEAR[content]):
        read_csv(tmp_path, content.encode())


def test_columns_go_to_inputs(tmp_path):
    assert read_csv(tmp_path, b"4,3,2,1\n", {"x": [None, 2, None]}) == {"x": [[[4, 3], [2, 1]]]}
    assert read_csv(tmp_path, b"x,y,z\n1,2,3\n") == {"x": [[1, 2, 3]]}
    assert read_csv(tmp_path, b"x,y\n1,2\n", {"x": [None, 1]}) == {"x": [[1]], "labels": [2]}
    assert read_csv(tmp_path, b"x\n1,5\n2\n", {"x": [None, 1]}) == {"x": [[1.5], [2]]}
    assert read_csv(tmp_path, b"1,2,3\n", with_labels=False) == {"x": [[1, 2, 3]]}
    assert read_csv(tmp_path, b"a,b,c,label\n1,2,3,cat\n", with_labels=False) == {"x": [[1, 2, 3]]}
    inputs = {"user": [None], "v": [None, 2]}
    assert read_csv(tmp_path, b"v[0],user,v[1]\n1,2,3\n", inputs) == {"user": [2], "v": [[1, 3]]}
    with pytest.raises(icosa.IcosaError, match="no column for input user"):
        read_csv(tmp_path, b"1,2,3\n", inputs)


def test_a_folder_holds_samples_in_counting_order(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"s{number}.npy", np.full(3, number))
    assert read_arrays(tmp_path, {"x": [None, 3]})["x"].tolist() == [[1] * 3, [2] * 3, [10] * 3]
    np.save(tmp_path / "y_test.npy", np.zeros(5))
    with pytest.raises(icosa.IcosaError, match=r"y_test.npy is \[5\]"):
        read_arrays(tmp_path, {"x": [None, 3]})
    with pytest.raises(icosa.IcosaError, match="is one array, and the model takes a, b"):
        read_arrays(tmp_path / "s1.npy", {"a": [None], "b": [None]})


def test_cells_may_be_the_models_own_strings(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 2]>
        g (string[n,1] deck, float[n,1] fare) => (string[n] y, float[n,2] p) {
        d = ai.onnx.ml.LabelEncoder<keys_strings=["2", "top"], values_floats=[-9.0, 9.0], default_float=0.0>(deck)
        x = Add(d, fare)
        y, p = ai.onnx.ml.LinearClassifier<
            coefficients=[-1.0, 1.0], intercepts=[0.0, 0.0], classlabels_strings=["no", "yes"]>(x)}"""
    model, artifact, rows = (tmp_path / name for name in ("m.onnx", "m.icosa", "rows.csv"))
    onnx.save(onnx.parser.parse_model(text), model)
    rows.write_text("fare;deck;class\n1,5;2;no\n-1;top;yes\n3;other;yes\n-3;other;yes\n")
    icosa.compile(model, artifact, policy="integer", data=rows)
    session = icosa.load(artifact)
    assert session.manifest["export_gap"]["top1"]["before"] == 0.75
    assert session.run(read_inputs(rows, session.interface, session.manifest))["y"].tolist() == [0, 1, 1, 0]


def test_every_form_is_the_same_data_to_every_verb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g, x = Graph(), np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    g.save("m.onnx", g.Relu(g.input("x", 3)))
    (tmp_path / "folder").mkdir()
    np.savez("rows.npz", x=x)
    np.save("rows.npy", x)
    np.save("folder/x.npy", x)
    np.savetxt("rows.csv", x, delimiter=";")
    icosa.draft_sheet("m.onnx", "sheet.toml", data="rows.csv")
    for data in (None, "rows.npz", "rows.npy", "folder"):  # the sheet holds a hash of the values
        assert icosa.compile("m.onnx", "m.icosa", sheet="sheet.toml", data=data).ok
    assert icosa.parity("m.icosa", "m.onnx", data="rows.csv").to_json()["end_to_end"]["rows"] == 40
