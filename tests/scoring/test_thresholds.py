import itertools
import textwrap
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.special import expit, softmax
from sklearn import metrics as sk
from sklearn.model_selection import TimeSeriesSplit

from kstack import BestWeights, KstackError, Metric
from kstack.members import base
from kstack.presets import unattended
from tests.helpers import quiet_stack


def stack_of(oof, y, metric, **options):
    """A stack of one member whose test predictions are its out-of-fold ones."""
    table = np.zeros((len(y), 1))
    stack = quiet_stack(table, table, target=y, metric=metric, **options)
    return stack.add_predictions(oof, test=oof, name="m", check=False).run()


def rare(n, seed=0):
    rng = np.random.RandomState(seed)
    p = expit(rng.randn(n) * 1.5 - 2.5)
    return p, np.r_[[1] * 5, rng.rand(n - 5) < p[5:]].astype(int)


BINARY = {
    "f1": sk.f1_score,
    "mcc": sk.matthews_corrcoef,
    "balanced_accuracy": sk.balanced_accuracy_score,
}


@given(seed=st.integers(0, 1000), metric=st.sampled_from(list(BINARY)), weighted=st.booleans())
def test_the_threshold_is_the_best_there_is(seed, metric, weighted):
    p, y = rare(40, seed)
    p, weights = p.round(1), np.arange(40) % 3 + 1 if weighted else None
    threshold = stack_of(p, y, metric, sample_weight=weights)["m"].decision
    scores = [
        BINARY[metric](y, p > cut, sample_weight=weights) for cut in (threshold, *np.unique(p)[:-1])
    ]
    assert scores[0] >= max(scores) - 1e-12


def test_each_fold_is_scored_by_a_threshold_from_the_other_folds():
    p, y = rare(600)
    stack, y_pred = stack_of(p, y, "f1"), np.zeros(600, bool)
    for train, valid in stack.folds:
        y_pred[valid] = p[valid] > stack_of(p[train], y[train], "f1")["m"].decision
    assert stack["m"].score == pytest.approx(sk.f1_score(y, y_pred))
    assert sk.f1_score(y, p > 0.5) < stack["m"].score < sk.f1_score(y, p > stack["m"].decision)


def test_forward_in_time_no_threshold_comes_from_later_rows():
    p, y = rare(600)
    later = np.where(np.arange(600) >= 450, 1 - y, y)
    first, second = (
        stack_of(p, t, "f1", cv=TimeSeriesSplit(3))["m"].fold_scores for t in (y, later)
    )
    assert_array_equal(first[:2], second[:2])


def three_classes(n=1500):
    rng = np.random.RandomState(0)
    scores = rng.randn(n, 3) + np.array([2, 0, -1.5])
    return softmax(scores, axis=1), (scores + rng.gumbel(size=(n, 3))).argmax(axis=1)


@pytest.mark.parametrize(
    ("metric", "func"),
    [
        ("balanced_accuracy", sk.balanced_accuracy_score),
        ("macro_f1", lambda *a: sk.f1_score(*a, average="macro")),
    ],
)
def test_class_multipliers_match_a_grid_search(metric, func):
    p, y = three_classes()
    stack = stack_of(p, y, metric)
    grid = max(
        func(y, (p * [1, *pair]).argmax(axis=1))
        for pair in itertools.product(np.geomspace(1, 40, 10), repeat=2)
    )
    y_pred = stack.write_submission()["target"]
    assert_array_equal(y_pred, (p * stack["m"].decision).argmax(axis=1))
    assert func(y, y_pred) > grid - 0.005
    assert stack["m"].score > func(y, p.argmax(axis=1)) + 0.03


def test_cut_points_match_a_grid_search():
    rng = np.random.RandomState(0)
    value = rng.randn(1000) * 0.4 + 4
    y = (value + rng.randn(1000) * 0.6).round().clip(3, 5).astype(int)

    def kappa(cuts):
        return sk.cohen_kappa_score(y, np.digitize(value, cuts) + 3, weights="quadratic")

    stack = stack_of(value, y, "qwk")
    grid = max(kappa(cuts) for cuts in itertools.combinations(np.linspace(3.4, 4.6, 13), 2))
    assert kappa(stack["m"].decision) > grid - 0.002
    assert stack["m"].score > kappa([3.5, 4.5]) + 0.04
    assert_array_equal(
        stack.write_submission()["target"], np.digitize(value, stack["m"].decision) + 3
    )


def test_accuracy_keeps_the_likeliest_class():
    p, y = rare(200)
    assert stack_of(p, y, "accuracy")["m"].decision == 0.5
    assert stack_of(p, y, "auc")["m"].decision is None


def test_a_decision_can_be_overridden_at_submission():
    p, y = rare(200)
    assert_array_equal(stack_of(p, y, "f1").write_submission(decision=0.03)["target"], p > 0.03)
    both = stack_of(np.c_[p, 1 - p], pd.DataFrame({"u": y, "v": 1 - y}), "f1")
    assert both["m"].decision.shape == (2,)
    assert_array_equal(
        both.write_submission(decision=[0.1, 0.7])[["u", "v"]], np.c_[p > 0.1, 1 - p > 0.7]
    )
    p, y = three_classes()
    y_pred = stack_of(p, y, "macro_f1").write_submission(decision={2: 9})["target"]
    assert_array_equal(y_pred, (p * [1, 1, 9]).argmax(axis=1))


@pytest.mark.parametrize(
    ("metric", "decision", "message"),
    [("f1", [0.1, 0.2], "one threshold"), ("auc", 0.5, "holds none")],
)
def test_a_decision_that_does_not_suit_is_refused(metric, decision, message):
    with pytest.raises(KstackError, match=message):
        stack_of(*rare(200), metric).write_submission(decision=decision)


def many_classes(n_classes, n=2000):
    rng = np.random.RandomState(0)
    scores = 2 * rng.randn(n, n_classes) - np.linspace(0, 3, n_classes)
    y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    return softmax(scores, axis=1), np.r_[np.tile(np.arange(n_classes), 5), y[5 * n_classes :]]


@pytest.mark.parametrize("n_classes", [32, 100])
@pytest.mark.parametrize("metric", ["macro_f1", "balanced_accuracy", "mcc", "qwk"])
def test_a_decision_needs_no_full_confusion_table_for_each_candidate(metric, n_classes):
    p, y = many_classes(n_classes)
    member = stack_of(p @ np.arange(n_classes) if metric == "qwk" else p, y, metric, cv=2)["m"]
    tracemalloc.start()
    try:
        assert replace(member).decision is not None
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * p.nbytes


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_a_users_metric_is_called_a_few_times_among_many_classes(task):
    calls = []

    def recall(y, labels):
        calls.append(1)
        return sk.balanced_accuracy_score(y, labels)

    p, y = many_classes(100)
    metric = Metric(recall, greater_is_better=True, needs="label")
    oof = p if task == "multiclass" else p @ np.arange(100)
    assert stack_of(oof, y, metric, task=task, cv=2)["m"].score > 0
    assert len(calls) < 50


def test_multipliers_still_help_rare_classes_among_many():
    p, y = many_classes(100, 8000)
    member = stack_of(p, y, "balanced_accuracy", cv=2)["m"]
    assert member.score > sk.balanced_accuracy_score(y, p.argmax(axis=1)) + 0.01


DECIDING = """
    import numpy as np
    from scipy.special import softmax
    from kstack import Stack

    cases = {"f1": 2, "macro_f1": 12, "mcc": 4, "qwk": 12, "balanced_accuracy": 5}
    for metric, n_classes in cases.items():
        for weights in (None, np.random.RandomState(1).rand(500)):
            rng = np.random.RandomState(0)
            y = rng.randint(n_classes, size=500)
            p = softmax(rng.randn(500, n_classes) + 2 * np.eye(n_classes)[y], axis=1)
            p = p @ np.arange(n_classes) if metric in ("qwk", "f1") else p
            options = {"metric": metric, "sample_weight": weights, "cv": 2, "verbose": False}
            stack = Stack(p.reshape(500, -1), target=y, **options)
            member = stack.add_predictions(p, name="m")["m"]
            print(np.ravel(member.decision).tolist(), round(member.score, 12))
"""


def test_decisions_among_few_classes_are_those_of_the_release(release, capsys):
    exec(textwrap.dedent(DECIDING))
    assert capsys.readouterr().out == release.run(DECIDING)


@pytest.mark.parametrize(("n_classes", "source"), [(32, "cached"), (33, "fitted")])
def test_best_weights_are_fitted_again_only_among_many_classes(n_classes, source, monkeypatch):
    p, y = many_classes(n_classes, 400)
    stack = stack_of(p, y, "macro_f1", cv=2, cache="cache").add_level([BestWeights()])
    with monkeypatch.context() as release:
        release.setitem(base.VERSIONS, "decisions among many classes", 1)
        stack.run()
    assert stack.run().final.source == source


def test_a_time_limit_keeps_time_for_the_decisions(monkeypatch):
    p, y = many_classes(30)
    limit = unattended.Limit(1000, 0, report=False)
    plain, deciding = (stack_of(p, y, metric) for metric in ("accuracy", "macro_f1"))
    monkeypatch.setattr(unattended, "time", SimpleNamespace(monotonic=lambda: 0))
    assert limit.left(deciding) < limit.left(plain) - 0.1
