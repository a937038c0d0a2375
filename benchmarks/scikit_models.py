"""Writes scikit-learn's usual models to a folder, as skl2onnx exports them by default, with held-out rows beside each.

    python benchmarks/scikit_models.py FOLDER [--check]

With --check it also compiles each, and compares the served predictions with scikit-learn's own.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn import (
    cluster,
    datasets,
    decomposition,
    discriminant_analysis,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import is_regressor
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import icosa

OPTIONS = {svm.LinearSVC: {}}  # otherwise skl2onnx asks it for a ZipMap in a pipeline, and fails


def scaled(*steps):
    return make_pipeline(preprocessing.StandardScaler(), *steps)


def named_wines():
    x, y = datasets.load_wine(return_X_y=True)
    return x, np.array(["barolo", "grignolino", "barbera"])[y]


def models():
    """Yields each data set's name and rows, and the models that are fitted to it."""
    classifiers = {
        "logistic": scaled(linear_model.LogisticRegression()),
        "linear_svc": scaled(svm.LinearSVC()),
        "svc": scaled(svm.SVC()),
        "mlp": scaled(neural_network.MLPClassifier()),
        "tree": tree.DecisionTreeClassifier(),
        "forest": ensemble.RandomForestClassifier(),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=40),
    }
    yield "digits", datasets.load_digits(return_X_y=True), classifiers
    others = {
        "ridge": scaled(linear_model.RidgeClassifier()),
        "sgd": scaled(linear_model.SGDClassifier()),
        "lda": discriminant_analysis.LinearDiscriminantAnalysis(),
        "bayes": naive_bayes.GaussianNB(),
        "extra_trees": ensemble.ExtraTreesClassifier(),
        "histogram_boosting": ensemble.HistGradientBoostingClassifier(),
        "adaboost": ensemble.AdaBoostClassifier(),
        "neighbours": scaled(neighbors.KNeighborsClassifier()),
        "pca": make_pipeline(impute.SimpleImputer(), scaled(decomposition.PCA(8)), linear_model.LogisticRegression()),
        "k_means": scaled(cluster.KMeans(4)),
    }
    yield "cancer", datasets.load_breast_cancer(return_X_y=True), classifiers | others
    yield "wine", named_wines(), {name: classifiers[name] for name in ("logistic", "svc", "forest")}
    regressors = {
        "linear": linear_model.LinearRegression(),
        "lasso": scaled(linear_model.Lasso()),
        "svr": scaled(svm.SVR(C=100)),
        "mlp": scaled(neural_network.MLPRegressor(max_iter=500)),
        "tree": tree.DecisionTreeRegressor(),
        "forest": ensemble.RandomForestRegressor(),
        "boosting": ensemble.GradientBoostingRegressor(),
        "neighbours": neighbors.KNeighborsRegressor(),
    }
    yield "diabetes", datasets.load_diabetes(return_X_y=True), regressors


def check(model, path, rows):
    """One line: the compile time, both sizes, and how far the served predictions are from scikit-learn's."""
    start, artifact = time.process_time(), path.with_suffix(".icosa")
    try:
        icosa.compile(path, artifact, policy="integer", data=path.with_suffix(".npz"))
    except icosa.IcosaError as error:
        return f"refused: {str(error).splitlines()[0]}"
    seconds, served, source = time.process_time() - start, artifact.stat().st_size, path.stat().st_size
    sizes = f"{seconds:5.1f} s {served / 1e3:6.0f} / {source / 1e3:4.0f} KB"
    found, expected = next(iter(icosa.load(artifact).run({"X": rows}).values())).ravel(), model.predict(rows)
    if is_regressor(model):
        return f"{sizes}  relative RMS error {np.linalg.norm(found - expected) / np.linalg.norm(expected):.1e}"
    labels = model.classes_[found] if expected.dtype.kind == "U" else found
    return f"{sizes}  {(labels == expected).sum()} of {len(rows)} labels agree"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--only", default="", help="only the models whose names have this in them")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for data_name, (x, y), fitted in models():
        seen, held_out, targets, _ = train_test_split(x.astype(np.float32), y, test_size=0.4, random_state=0)
        for name, model in fitted.items():
            path = options.folder / f"{data_name}_{name}.onnx"
            if options.only not in path.stem:
                continue
            np.random.seed(0)  # scikit-learn draws from NumPy's global generator
            with warnings.catch_warnings(action="ignore"):
                path.write_bytes(to_onnx(model.fit(seen, targets), seen[:1], options=OPTIONS).SerializeToString())
            np.savez(path.with_suffix(".npz"), X=held_out)
            print(f"{path.stem:28}", check(model, path, held_out) if options.check else "", flush=True)


if __name__ == "__main__":
    main()
