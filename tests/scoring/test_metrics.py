from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.svm import LinearSVC

from kstack import KstackError, Metric
from tests.helpers import fit_one, numeric, quiet_stack


def on_labels(func):
    def scored(y, p, **weights):
        return func(y, p > 0.5 if p.ndim == 1 else p.argmax(axis=1), **weights)

    return scored


def one_hot(func):
    return lambda y, p, **weights: func(y if p.ndim == 1 else np.eye(3)[y], p, **weights)


def map_at_2(y, p, sample_weight):
    ranked = [sorted(range(3), key=lambda k: -row[k]) for row in p]
    gains = [{0: 1, 1: 0.5, 2: 0}[order.index(k)] for order, k in zip(ranked, y, strict=True)]
    return np.average(gains, weights=sample_weight)


def rounded_kappa(y, value, **weights):
    return sk.cohen_kappa_score(y, np.clip(np.round(value), 0, 2), weights="quadratic", **weights)


CLASSES = {
    "auc": one_hot(sk.roc_auc_score),
    "gini": lambda *a, **k: 2 * one_hot(sk.roc_auc_score)(*a, **k) - 1,
    "average_precision": one_hot(sk.average_precision_score),
    "logloss": sk.log_loss,
    "accuracy": on_labels(sk.accuracy_score),
    "balanced_accuracy": on_labels(sk.balanced_accuracy_score),
    "macro_f1": on_labels(partial(sk.f1_score, average="macro")),
    "mcc": on_labels(sk.matthews_corrcoef),
}
REFERENCES = [
    *((name, task, func) for name, func in CLASSES.items() for task in ("binary", "multiclass")),
    ("f1", "binary", on_labels(sk.f1_score)),
    ("map@2", "multiclass", map_at_2),
    ("qwk", "regression", rounded_kappa),
    ("rmse", "regression", sk.root_mean_squared_error),
    ("rmsle", "regression", sk.root_mean_squared_log_error),
    ("mae", "regression", sk.mean_absolute_error),
    ("r2", "regression", sk.r2_score),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "task", "reference"), REFERENCES)
@given(seed=st.integers(0, 10**6), weighted=st.booleans(), ties=st.booleans())
def test_metrics_equal_scikit_learns(name, task, reference, seed, weighted, ties):
    rng = np.random.RandomState(seed)
    n, k = 24, 2 if task == "binary" else 3
    y = np.r_[np.arange(k), rng.randint(k, size=n - k)]
    scores = rng.randint(1, 4, (n, k)) if ties else rng.rand(n, k)
    p = scores / scores.sum(axis=1, keepdims=True)
    p = {"binary": p[:, 1], "multiclass": p, "regression": rng.rand(n) * 3}[task]
    weights = np.r_[np.ones(k), rng.randint(0, 4, n - k)] if weighted else None
    dataset = quiet_stack(
        np.zeros((n, 1)), target=y, metric=name, sample_weight=weights, cv=2
    ).dataset
    assert dataset.task == task
    expected = reference(y, p, sample_weight=weights)
    if dataset.metric.needs == "label":
        p = {
            "binary": p > 0.5,
            "multiclass": p.argmax(axis=-1),
            "regression": p.round().clip(0, 2),
        }[task].astype(int)
    assert dataset.score(p, np.arange(n)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("roc_auc", "binary"),
        ("precision", "binary"),
        ("neg_brier_score", "binary"),
        ("neg_log_loss", "multiclass"),
        ("roc_auc_ovo", "multiclass"),
        ("f1_weighted", "multiclass"),
        ("neg_median_absolute_error", "regression"),
    ],
)
def test_scorer_names_give_cross_val_scores_numbers(name, task):
    X, y, _ = numeric(task)
    model = Ridge() if task == "regression" else LogisticRegression()
    result = fit_one(model, X, y, metric=name)
    assert_allclose(result.fold_scores, cross_val_score(model, X, y, cv=result.folds, scoring=name))


def test_the_users_metric_gets_the_users_labels():
    X, y, _ = numeric()
    labels = np.array(["no", "yes"])[y]

    def missed(truth, y_pred):
        return np.sum((truth == "yes") & (y_pred == "no"))

    metric = Metric(missed, greater_is_better=False, needs="label")
    result = fit_one(RidgeClassifier(), X, labels, metric=metric)
    assert result.score < np.sum((y == 1) & (result.oof <= 0)) / 3
    assert result.decision < result.oof[y == 1].min() + 0.1


def test_margins_are_cut_at_zero_and_have_no_log_loss():
    X, y, _ = numeric()
    result = fit_one(LinearSVC(), X, y, metric="accuracy")
    assert_allclose(result.fold_scores, cross_val_score(LinearSVC(), X, y, cv=result.folds))
    assert (result.kind, result.decision) == ("margin", 0)
    stack = quiet_stack(X, target=y, metric="logloss")
    board = stack.add_level({"svm": LinearSVC(), "lr": LogisticRegression()}).run().leaderboard()
    assert np.isnan(board.loc["svm", "score"])
    assert board.loc["svm", "note"] == "margins have no logloss"
    assert stack.final.name == "lr"


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("binary", {"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ("binary", {"metric": sk.accuracy_score}, "Wrap a function as Metric"),
        ("multiclass", {"metric": "f1"}, "such as 'macro_f1'"),
        ("multiclass", {"metric": "precision"}, "cannot score this multiclass target"),
        ("regression", {"metric": "auc"}, "too many to be classes"),
        ("regression", {"metric": "qwk"}, "not whole numbers"),
        (
            "regression",
            {
                "metric": Metric(lambda y, p: 0, greater_is_better=True, needs="value"),
                "sample_weight": np.ones(120),
            },
            "does not take sample_weight",
        ),
    ],
)
def test_a_metric_that_cannot_work_is_refused_at_once(task, options, message):
    X, y, _ = numeric(task)
    with pytest.raises(KstackError, match=message):
        quiet_stack(X, target=y, **options)
