"""Runs scikit-learn on sharded arrays and on NumPy's, and compares.

Its arguments are how to cut the arrays, and the cases. It is a program of its own, since SciPy
reads SCIPY_ARRAY_API when it is first imported.
"""

import sys
import tracemalloc
import warnings

import numpy as np
import sklearn
from sklearn import metrics
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import (
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.metrics import pairwise
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import (
    GridSearchCV,
    RandomizedSearchCV,
    cross_val_predict,
    cross_val_score,
    train_test_split,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union

import rankmesh as rm
import rankmesh.array as ra

COLUMNS = 5
METHODS = ["transform", "predict", "predict_proba", "decision_function", "score", "score_samples"]


def make_data(rows=61):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, COLUMNS)) * np.arange(1, COLUMNS + 1) + 3
    y = x @ rng.normal(size=COLUMNS) + rng.normal(size=rows)
    p = rng.random((rows, 3))
    return {
        "x": x,
        "y": y,
        "z": y + rng.normal(size=rows),
        "ys": np.stack([y, x[:, 0] - y], axis=1),
        "w": rng.random(rows) + 0.5,
        "u": rng.random(rows) * 0.9 + 0.05,
        "positive": abs(x),
        "single": x.astype(np.float32),
        "holes": np.where(rng.random(x.shape) < 0.1, np.nan, x),
        "kernel": x[:61] @ x[:61].T,
        "classes": np.digitize(y, np.quantile(y, [0.3, 0.7])),
        "guesses": rng.integers(3, size=rows),
        "two": (y + rng.normal(size=rows) * 3 > np.median(y)).astype(int),
        "chances": p / p.sum(axis=1, keepdims=True),
    }


def fitting(model, *names, **named):
    """All that the fitted model knows, and all that it says about its own data."""

    def run(data):
        x, *y = arguments = [data[name] for name in names]
        fitted = sklearn.clone(model).fit(*arguments, **{k: data[v] for k, v in named.items()})
        found = {k: v for k, v in vars(fitted).items() if k.endswith("_") and hasattr(v, "dtype")}
        found.pop("n_iter_", None)  # Rounding decides when an optimizer stops.
        for method in filter(lambda name: hasattr(fitted, name), METHODS):
            found[method] = getattr(fitted, method)(x, *y * (method == "score"))
        if hasattr(fitted, "inverse_transform"):
            found["inverse"] = fitted.inverse_transform(found["transform"])
        if hasattr(fitted, "fit_transform"):
            found["at once"] = sklearn.clone(model).fit_transform(*arguments)
        return found

    return run


def calling(function, *names, **keywords):
    def run(data):
        found = function(*(data[name] for name in names), **keywords)
        return dict(enumerate(found if isinstance(found, tuple | list) else [found]))

    return run


def each_of(module, functions, *names):
    return {name: calling(getattr(module, name), *names) for name in functions.split()}


RANDOMIZED = {"svd_solver": "randomized", "power_iteration_normalizer": "QR", "random_state": 0}
CASES = {
    "StandardScaler": fitting(pre.StandardScaler(), "x"),
    "StandardScaler/holes": fitting(pre.StandardScaler(), "holes"),
    "StandardScaler/weights": fitting(pre.StandardScaler(), "x", sample_weight="w"),
    "StandardScaler/single": fitting(pre.StandardScaler(), "single"),
    "PCA": fitting(PCA(3), "x"),
    "PCA/default": fitting(PCA(), "x"),
    "PCA/covariance": fitting(PCA(3, svd_solver="covariance_eigh"), "x"),
    "PCA/full": fitting(PCA(3, svd_solver="full", whiten=True), "x"),
    "PCA/share": fitting(PCA(0.9, svd_solver="full"), "x"),
    "PCA/mle": fitting(PCA("mle", svd_solver="full"), "x"),
    "PCA/single": fitting(PCA(2, svd_solver="full"), "single"),
    "PCA/randomized": fitting(PCA(2, **RANDOMIZED), "x"),
    "Ridge": fitting(Ridge(solver="svd"), "x", "y"),
    "Ridge/auto": fitting(Ridge(), "x", "ys"),
    "Ridge/weights": fitting(Ridge(solver="svd"), "x", "y", sample_weight="w"),
    "Pipeline": fitting(make_pipeline(pre.StandardScaler(), PCA(3), Ridge(solver="svd")), "x", "y"),
    "RidgeCV": fitting(RidgeCV(), "x", "y"),
    "RidgeClassifier": fitting(RidgeClassifier(solver="svd"), "x", "classes"),
    "RidgeClassifierCV": fitting(RidgeClassifierCV(), "x", "classes"),
    "LogisticRegression": fitting(LogisticRegression(tol=1e-9, max_iter=999), "x", "two"),
    "LogisticRegression/three": fitting(LogisticRegression(tol=1e-9, max_iter=999), "x", "guesses"),
    "PoissonRegressor": fitting(PoissonRegressor(tol=1e-9), "x", "w"),
    "LinearDiscriminantAnalysis": fitting(LinearDiscriminantAnalysis(), "x", "classes"),
    "GaussianNB": fitting(GaussianNB(), "x", "classes"),
    "GaussianMixture": fitting(GaussianMixture(2, init_params="random", random_state=0), "x"),
    "GaussianMixture/diag": fitting(
        GaussianMixture(2, covariance_type="diag", init_params="random_from_data", random_state=0),
        "x",
    ),
    "Nystroem": fitting(Nystroem(n_components=7, gamma=0.01, random_state=0), "x"),
    "MinMaxScaler": fitting(pre.MinMaxScaler(clip=True), "holes"),
    "MaxAbsScaler": fitting(pre.MaxAbsScaler(), "x"),
    "Normalizer": fitting(pre.Normalizer(), "x"),
    "Binarizer": fitting(pre.Binarizer(threshold=3), "x"),
    "KernelCenterer": fitting(pre.KernelCenterer(), "kernel"),
    "PolynomialFeatures": fitting(pre.PolynomialFeatures(), "x"),
    "LabelEncoder": fitting(pre.LabelEncoder(), "classes"),
    "LabelBinarizer": fitting(pre.LabelBinarizer(), "classes"),
    "CalibratedClassifierCV": fitting(
        CalibratedClassifierCV(LinearDiscriminantAnalysis(), method="temperature", cv=2),
        "x",
        "classes",
    ),
    "GridSearchCV": fitting(
        GridSearchCV(Ridge(solver="svd"), {"alpha": [1, 9]}, cv=2, error_score="raise"), "x", "y"
    ),
    "RandomizedSearchCV": fitting(
        RandomizedSearchCV(Ridge(), {"alpha": [1, 3, 9]}, n_iter=2, cv=2, random_state=0), "x", "y"
    ),
    "FeatureUnion": fitting(make_union(pre.StandardScaler(), PCA(2)), "x"),
    "train_test_split": calling(train_test_split, "x", "y", random_state=0),
    "cross_val_score": calling(
        lambda *a: cross_val_score(Ridge(solver="svd"), *a, cv=2, error_score="raise"), "x", "y"
    ),
    "cross_val_predict": calling(
        lambda *a: cross_val_predict(Ridge(solver="svd"), *a, cv=2), "x", "y"
    ),
    **each_of(
        metrics,
        """r2_score explained_variance_score max_error mean_absolute_error mean_squared_error
        root_mean_squared_error mean_absolute_percentage_error median_absolute_error
        mean_pinball_loss d2_absolute_error_score d2_pinball_score d2_tweedie_score""",
        *("y", "z"),
    ),
    **each_of(
        metrics,
        """mean_squared_log_error root_mean_squared_log_error mean_poisson_deviance
        mean_gamma_deviance mean_tweedie_deviance""",
        *("w", "u"),
    ),
    **each_of(
        metrics,
        """accuracy_score zero_one_loss hamming_loss balanced_accuracy_score cohen_kappa_score
        confusion_matrix multilabel_confusion_matrix precision_recall_fscore_support""",
        *("classes", "guesses"),
    ),
    **{
        name: calling(getattr(metrics, name), "classes", "guesses", average="macro")
        for name in ("f1_score", "precision_score", "recall_score", "jaccard_score")
    },
    **each_of(metrics, "log_loss d2_log_loss_score", "classes", "chances"),
    **each_of(
        metrics,
        """brier_score_loss d2_brier_score roc_curve det_curve precision_recall_curve
        average_precision_score""",
        *("two", "u"),
    ),
    **each_of(metrics, "calinski_harabasz_score", "x", "classes"),
    **each_of(
        pairwise,
        """cosine_similarity cosine_distances euclidean_distances manhattan_distances linear_kernel
        polynomial_kernel rbf_kernel sigmoid_kernel laplacian_kernel pairwise_distances
        pairwise_kernels paired_cosine_distances paired_euclidean_distances
        paired_manhattan_distances pairwise_distances_argmin""",
        *("x", "positive"),
    ),
    **each_of(pairwise, "chi2_kernel additive_chi2_kernel", "positive"),
}


def place(data, over, split):
    return {k: ra.shard(v, over=over, split=split if v.ndim > 1 else 0) for k, v in data.items()}


def compare(name, over, split):
    expected = CASES[name](make_data())
    with sklearn.config_context(array_api_dispatch=True):
        found = CASES[name](place(make_data(), over, split))
    assert expected
    assert found.keys() >= {key for key, value in expected.items() if np.ndim(value)}, name
    for key in sorted(found.keys() & expected.keys()):
        value = found[key].gather() if isinstance(found[key], ra.ShardedArray) else found[key]
        tolerance = 1e-3 if "single" in name else 1e-5
        np.testing.assert_allclose(
            value, expected[key], tolerance, tolerance, err_msg=f"{name} {key}"
        )


def peak_bytes(name, over):
    data = place(make_data(rows=40_000), over, 0)
    with sklearn.config_context(array_api_dispatch=True):
        tracemalloc.start()
        CASES[name](data)
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main(comm, kind, *names):
    for name in names or CASES:
        if kind == "memory":
            share = peak_bytes(name, comm) / peak_bytes(name, comm.subgroup([comm.rank]))
            assert share < 1.5 / comm.size, (name, share)
        elif kind == "mesh":
            compare(name, comm.mesh(y=2, x=2), {"y": 0, "x": 1})
        elif kind == "part":
            if comm.rank:  # Nothing may wait for the rest of the world.
                compare(name, comm.subgroup(range(1, comm.size)), 0)
        else:
            compare(name, comm, {"rows": 0, "columns": 1}[kind])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Using Array API dispatch")
    main(rm.world(), *sys.argv[1:])
