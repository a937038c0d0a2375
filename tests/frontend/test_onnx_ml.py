"""Models from scikit-learn, compiled as skl2onnx exports them, and tree ensembles of every form."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from op_cases import Case, run_onnx_runtime
from own_op_cases import one_node, text_case
from skl2onnx import to_onnx
from sklearn import ensemble, neighbors, neural_network, svm, tree

import icosa
from icosa.frontend.onnx_plain import labels_of, plain_model
from icosa.frontend.source import open_source
from icosa.ir.artifact.container import Artifact
from icosa.ir.graph import evaluate
from icosa.pipeline import Pipeline

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
NAMES = np.array(["oak", "ash", "yew"])


def fitted(tmp_path, rng, model, classes):
    """The path of the exported model, and held-out rows."""
    x = rng.standard_normal((160, 3), np.float32)
    y = x[:, 0] * x[:, 1] if classes is None else classes[(x[:, : len(classes)] + x[:, :1] ** 2).argmax(1)]
    with warnings.catch_warnings(action="ignore"):
        onnx.save(to_onnx(model.fit(x[:120], y[:120]), x[:1]), tmp_path / "m.onnx")
    return tmp_path / "m.onnx", x[120:]


def served(path, x):
    """The reference's outputs, in order."""
    program = Pipeline(open_source(path)).after("lower")
    return icosa.Session(Artifact(program, {}), "reference").run({"X": x}).values()


def test_a_forest_with_named_classes_compiles_and_agrees(tmp_path, rng):
    model = ensemble.RandomForestClassifier(9, random_state=0)
    path, x = fitted(tmp_path, rng, model, NAMES)
    icosa.compile(path, tmp_path / "m.icosa", policy="integer", data={"X": x})
    session = icosa.load(tmp_path / "m.icosa")
    found, labels = session.run({"X": x}), session.manifest["labels"]
    assert np.array_equal(np.array(labels["strings"])[found["output_label"]], model.predict(x))
    assert labels["columns"] == {"output_probability": ["ash", "oak", "yew"]}
    assert np.allclose(found["output_probability"], model.predict_proba(x), atol=1e-6)
    assert session.manifest["export_gap"]["comparator"] == "ONNX Runtime"
    assert (tmp_path / "m.icosa").stat().st_size < path.stat().st_size


CLASSIFIERS = {
    "binary boosting": (ensemble.GradientBoostingClassifier(n_estimators=4), np.array([7, 3]), 1e-5),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=4), np.array([7, 3, 5]), 1e-5),
    "stumps": (ensemble.AdaBoostClassifier(n_estimators=3), np.array([0, 1]), 1e-5),
    "neighbours": (neighbors.KNeighborsClassifier(3), NAMES, 1e-6),
    "perceptron": (neural_network.MLPClassifier((3,), max_iter=5, random_state=0), NAMES, 1e-5),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(tmp_path, rng, name):
    model, classes, tolerance = CLASSIFIERS[name]
    path, x = fitted(tmp_path, rng, model, classes)
    label, probabilities = served(path, x)
    strings = labels_of(open_source(path).model)["strings"]
    assert np.array_equal(np.array(strings)[label] if strings else label, model.predict(x))
    assert np.allclose(probabilities, model.predict_proba(x), atol=tolerance)


def test_the_distances_to_all_rows_are_one_op(tmp_path, rng):
    path, _ = fitted(tmp_path, rng, neighbors.KNeighborsRegressor(), None)
    assert len(open_source(path).read().program.nodes) < 60


@pytest.mark.parametrize("classes", [np.array([4, 2]), np.array([4, 2, 9])], ids=["two", "three"])
@pytest.mark.parametrize("probability", [False, True])
def test_support_vector_classifiers(tmp_path, rng, classes, probability):
    """The float program is checked, since the served one rounds so long a sum's weights."""
    path, x = fitted(tmp_path, rng, svm.SVC(probability=probability, random_state=0), classes)
    model = open_source(path).model
    program = open_source(path).read().program
    values = evaluate(program.nodes, {program.inputs[0]: x[:, None]})
    label, scores = (values[y][:, 0] for y in program.outputs.values())
    expected_label, expected_scores = run_onnx_runtime(model, {"X": x})
    assert np.array_equal(label, expected_label)
    assert np.allclose(scores, expected_scores, atol=5e-3 if probability else 1e-4)


def test_a_feature_one_step_from_a_threshold_takes_the_right_branch(tmp_path, rng):
    path, _ = fitted(tmp_path, rng, tree.DecisionTreeRegressor(random_state=0), None)
    (thresholds,) = (np.float32(x.floats) for x in onnx.load(path).graph.node[0].attribute if x.name == "nodes_values")
    near = np.concatenate([thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)])
    x = rng.choice(near, (3000, 3))
    assert np.array_equal(*served(path, x), *run_onnx_runtime(onnx.load(path), {"X": x}))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_every_mode_of_split_and_of_aggregate(rng, aggregate):
    """Six full trees of three levels, whose nodes are in no order after the root. Each leaf scores one target."""
    trees, nodes = np.divmod(np.arange(6 * 15), 15)
    nodes = np.concatenate([[0, *rng.permutation(14) + 1] for _ in range(6)])
    is_leaf = nodes >= 7
    attributes = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_featureids": rng.integers(0, 3, nodes.size),
        "nodes_values": rng.integers(-1, 2, nodes.size).astype(float),
        "nodes_modes": np.where(is_leaf, "LEAF", rng.choice(MODES, nodes.size)),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * nodes + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * nodes + 2),
        "target_treeids": trees[is_leaf],
        "target_nodeids": nodes[is_leaf],
        "target_ids": rng.integers(0, 3, is_leaf.sum()),
        "target_weights": rng.standard_normal(is_leaf.sum()),
    }
    lists = {name: values.tolist() for name, values in attributes.items()}
    values = {"x": rng.integers(-2, 3, (50, 3)).astype(np.float32)}
    case = text_case(
        "y = ai.onnx.ml.TreeEnsembleRegressor(x)", values, n_targets=3, aggregate_function=aggregate, **lists
    )
    assert case.is_matched_by(case.served())


def newer_ensemble(**changes):
    attributes = {
        "n_targets": 1,
        "tree_roots": [0],
        "nodes_modes": numpy_helper.from_array(np.uint8([6, 1])),
        "nodes_featureids": [0, 0],
        "nodes_splits": numpy_helper.from_array(np.float32([0, 2])),
        "nodes_truenodeids": [0, 1],
        "nodes_trueleafs": [1, 1],
        "nodes_falsenodeids": [1, 2],
        "nodes_falseleafs": [0, 1],
        "membership_values": numpy_helper.from_array(np.float32([1, 4, 5, np.nan])),
        "leaf_targetids": [0, 0, 0],
        "leaf_weights": numpy_helper.from_array(np.float32([10, 20, 30])),
    }
    values = {"x": np.arange(7, dtype=np.float32)[:, None]}
    return Case("", *one_node("y = ai.onnx.ml.TreeEnsemble(x)", values, **attributes | changes), [])


def test_a_split_on_a_set():
    assert newer_ensemble().served()[0].ravel().tolist() == [20, 10, 30, 30, 10, 10, 30]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"nodes_falsenodeids": [1, 0], "nodes_falseleafs": [0, 0]}, "has a cycle"),
        ({"nodes_featureids": [0, 1]}, "not among the 1 of its input"),
        ({"leaf_targetids": [0, 0, 1]}, "target that is not among"),
    ],
)
def test_a_malformed_tree_is_named(changes, fault):
    with pytest.raises(icosa.IcosaError, match=f"TreeEnsemble node y: .*{fault}"):
        newer_ensemble(**changes).served()


def test_an_input_of_strings_takes_their_positions():
    text = 'y = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "blue"]>(x)'
    original, inputs = one_node(text, {"x": np.array(["blue", "green", "red"], object)})
    expected = run_onnx_runtime(original, inputs)
    model = plain_model(original)
    assert labels_of(model)["strings"] == ["red", "blue"]
    case = Case("", model, {"x": np.array([1, -1, 0])}, expected)
    assert case.is_matched_by(case.served())


def test_strings_whose_characters_matter_are_left_to_be_refused():
    model, _ = one_node("y = Cast<to=1>(x)", {"x": np.array(["2.5"], object)})
    assert Case("", plain_model(model), {}, []).refusals
