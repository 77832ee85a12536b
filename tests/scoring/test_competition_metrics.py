"""Metrics of order, of percentages and of quantiles, and those that read more than the target."""

from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize_scalar
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor

import kstack
from kstack import Average, BestWeights, KstackError, Metric, Model, presets
from kstack.cli import main
from kstack.scoring import formulas
from tests.helpers import fit_one, numeric, quiet_stack, sources


def smape(y, p, sample_weight):
    return np.average(2 * abs(y - p) / (abs(y) + abs(p)), weights=sample_weight)


def on_repeated_rows(func):
    def weighted(y, p, sample_weight):
        times = 1 if sample_weight is None else sample_weight
        return func(np.repeat(y, times), np.repeat(p, times))[0]

    return weighted


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("mape", sk.mean_absolute_percentage_error),
        ("smape", smape),
        ("pinball@0.9", partial(sk.mean_pinball_loss, alpha=0.9)),
        ("pearson", on_repeated_rows(stats.pearsonr)),
        ("spearman", on_repeated_rows(stats.spearmanr)),
    ],
)
def test_a_regression_metric_equals_its_reference(name, reference, weighted):
    X, y, _ = numeric("regression")
    weights = np.arange(120) % 3 + 1 if weighted else None
    got = fit_one(DecisionTreeRegressor(max_depth=3), X, y, metric=name, sample_weight=weights)
    assert got.score == pytest.approx(reference(y, got.oof, sample_weight=weights))


def test_brier_is_the_squared_error_of_the_probabilities():
    X, y, _ = numeric()
    got = fit_one(LogisticRegression(), X, y, metric="brier")
    assert got.score == pytest.approx(sk.brier_score_loss(y, got.oof))
    X, y, _ = numeric("multiclass")
    got = fit_one(LogisticRegression(), X, y, metric="brier")
    assert got.score == pytest.approx(3 * sk.mean_squared_error(np.eye(3)[y], got.oof))


@given(st.integers(0, 10**6), st.integers(1, 7), st.booleans())
def test_ndcg_is_the_mean_of_scikit_learns_over_the_queries(seed, k, exponential):
    rng = np.random.RandomState(seed)
    groups = rng.permutation(np.repeat([3, 5, 8, 9], rng.randint(2, 7, 4)))
    y, score = rng.randint(0, 3, len(groups)), rng.randint(0, 4, len(groups)).astype(float)
    gains, weights = 2**y - 1 if exponential else y, groups / 2
    by_query = [
        sk.ndcg_score([gains[groups == g]], [score[groups == g]], k=k) for g in (3, 5, 8, 9)
    ]
    formula = formulas.ndcg(k, exponential=exponential)
    assert formula(y, score, None, groups) == pytest.approx(np.mean(by_query))
    expected = np.average(by_query, weights=[3, 5, 8, 9])
    assert formula(y, score, weights, groups) == pytest.approx(expected)


def concordance(time, score, event, weights):
    right = total = 0.0
    for i, j in permutations(range(len(time)), 2):
        if event[i] and (time[i] < time[j] or (time[i] == time[j] and not event[j])):
            total += weights[i] * weights[j]
            right += weights[i] * weights[j] * (np.sign(score[j] - score[i]) + 1) / 2
    return right / total


@given(st.integers(0, 10**6))
def test_the_c_index_equals_a_count_of_all_pairs(seed):
    rng = np.random.RandomState(seed)
    time, score = rng.randint(1, 12, 25).astype(float), rng.randint(0, 8, 25)
    event, weights = rng.rand(25) < 0.6, rng.rand(25)
    time[0], event[0] = 0, True
    expected = concordance(time, score, event, weights)
    assert formulas.c_index(time, score, weights, event) == pytest.approx(expected)


def survival():
    X, y, X_test = numeric("regression")
    return X.assign(time=y, died=np.arange(120) % 3 > 0, sex=np.arange(120) % 2), X_test.assign(
        sex=0
    )


@pytest.mark.parametrize(("metric", "meta"), [("c_index", "died"), ("c_index@died", ["sex"])])
def test_the_c_index_finds_its_event_column(metric, meta):
    train, test = survival()
    stack = quiet_stack(train, test, target="time", metric=metric, meta=meta)
    stack.add_level([Ridge(), DecisionTreeRegressor()]).add_level([Average(how="rank")])
    stack.run(keep_models=True).save("stack.kstack")
    expected = concordance(train["time"], stack.final.oof, train["died"], np.ones(120))
    assert stack.final.score == kstack.load("stack.kstack").final.score == pytest.approx(expected)
    assert_allclose(stack.write_submission().iloc[:, -1], stack.final.test)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "c_index"}, "reads an event column. Pass meta="),
        ({"metric": "c_index", "meta": ["died", "sex"]}, "found 2. Name it"),
        ({"metric": "c_index@dead", "meta": "died"}, "Did you mean 'died'"),
        ({"metric": "ndcg@5"}, "Name them in groups="),
        ({"metric": "ndcg@0"}, "Write it like"),
        ({"metric": "pinball@90"}, "pinball@0.9"),
        ({"meta": "time"}, "names the target"),
        ({"meta": ["deid"]}, "Did you mean 'died'"),
    ],
)
def test_what_a_metric_lacks_is_named(options, message):
    with pytest.raises(KstackError, match=message):
        quiet_stack(survival()[0], target="time", **options)


def by_week(y, predicted, meta):
    errors = pd.Series((y - predicted) ** 2)
    return errors.groupby(meta["week"]).mean().max()


WORST_WEEK = Metric(by_week, greater_is_better=False, needs="value")


def weekly(week):
    X, y, X_test = numeric("regression")
    return X.assign(week=week, y=y).set_axis(np.arange(120)[::-1]), X_test.assign(week=0), y


def test_a_metric_gets_the_meta_of_the_rows_that_it_scores_and_members_do_not():
    week = np.arange(120) % 4
    train, test, y = weekly(week)
    stack = quiet_stack(train, test, target="y", meta=["week"], metric=WORST_WEEK)
    got = stack.add_level({"m": Ridge()}).run()["m"]
    assert list(stack.features(1)[0]) == list("abcd")

    def expected(rows):
        return max(np.mean((y - got.oof)[rows[week[rows] == k]] ** 2) for k in range(4))

    assert got.score == pytest.approx(expected(np.arange(120)))
    assert_allclose(got.fold_scores, [expected(valid) for _, valid in stack.folds])


def test_best_weights_fit_a_metric_with_meta_and_are_cached_by_it():
    def blend(week):
        train, test, _ = weekly(week)
        stack = quiet_stack(train, test, target="y", meta="week", metric=WORST_WEEK, cache="c")
        members = {name: Model(Ridge(), features=[name]) for name in "ab"}
        return stack.add_level(members).add_level({"w": BestWeights()}).run()

    week = np.arange(120) % 4
    stack, y = blend(week), weekly(week)[2]
    rows, valid = stack.folds[0]
    a, b, meta = stack["a"].oof, stack["b"].oof, pd.DataFrame({"week": week[rows]})
    loss = lambda w: by_week(y[rows], (w * a + (1 - w) * b)[rows], meta)  # noqa: E731
    best = minimize_scalar(loss, bounds=(0, 1)).x
    assert_allclose(stack["w"].oof[valid], (best * a + (1 - best) * b)[valid], rtol=0.02)
    assert sources(blend(week // 2)) == {"a": "cached", "b": "cached", "w": "fitted"}


def test_a_threshold_is_fitted_to_a_metric_with_meta():
    def profit(y, label, meta):
        return (label * np.where(y == 1, meta["gain"], -1)).sum()

    X, y, _ = numeric()
    metric = Metric(profit, greater_is_better=True, needs="label")
    low, high = (
        fit_one(LogisticRegression(), X.assign(gain=gain), y, meta="gain", metric=metric).decision
        for gain in (10, 0.1)
    )
    assert low < 0.3 < 0.7 < high


def test_a_metric_of_order_takes_margins_and_ranks_of_a_regression():
    metric = Metric(lambda y, p: stats.kendalltau(y, p)[0], greater_is_better=True, needs="order")
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y, metric=metric)
    stack.add_level([Ridge(), Ridge(500)]).add_level([Average(how="rank")]).run()
    assert stack.final.kind == "rank"
    assert stack.final.score == pytest.approx(stats.kendalltau(y, stack.final.oof)[0])
    files = stack.export("team", models=["average"])
    other = quiet_stack(X, X_test, target=y, metric=metric).add_predictions(files)
    assert other.run().final.score == pytest.approx(stack.final.score)
    other.add_predictions(1000 + stack["ridge"].oof, test=1000 + stack["ridge"].test, name="far")
    assert other.run()["far"].kind == "margin"


def test_best_weights_reach_the_least_pinball_loss():
    rng = np.random.RandomState(0)
    y = rng.randn(2000)
    low, high = np.full(2000, -2.0), np.full(2000, 2.0)
    blend = BestWeights("pinball@0.8").fit([low, high], y).predict([low, high])
    assert blend[0] == pytest.approx(np.quantile(y, 0.8), abs=0.05)


def test_a_date_in_meta_still_makes_the_folds_run_forward():
    X, y, X_test = numeric()
    days = pd.date_range("2024-01-01", periods=150)
    stack = quiet_stack(
        X.assign(day=days[:120]), X_test.assign(day=days[120:]), target=y, meta="day"
    )
    assert stack.folds.forward


def test_mape_refuses_a_target_of_zero():
    X, y, _ = numeric("regression")
    with pytest.raises(KstackError, match="is 0 in some rows"):
        quiet_stack(X, target=np.append(y[1:], 0), metric="mape")


def test_the_recipes_boosters_learn_the_quantile():
    X, y, _ = numeric("regression", 300)
    stack = quiet_stack(X, target=y, metric="pinball@0.8", cv=2)
    members = presets.base_level(stack)
    stack.add_level({name: members[name] for name in ("lightgbm", "xgboost", "catboost")}).run()
    for name in stack:
        assert 0.68 < np.mean(y < stack[name].oof) < 0.88


@pytest.mark.parametrize(
    "options", [["--metric", "c_index@died"], ["--metric", "ndcg@3", "--groups", "q"]]
)
def test_the_commands_take_the_columns_that_a_metric_reads(options):
    train, test = survival()
    Path("folder").mkdir()
    train.assign(id=range(120), q=np.arange(120) // 6).to_csv("folder/train.csv", index=False)
    test.assign(id=range(30)).to_csv("folder/test.csv", index=False)
    options = [*options, "--target", "time", "--id", "id"]
    run = ["run", "folder", "--team", "team", "--time-limit", "1", "--jobs", "1"]
    for command in (run, ["blend", "team", "--train", "folder/train.csv"]):
        result = CliRunner().invoke(main, [*command, *options], catch_exceptions=False)
        assert f"by {options[1]}" in result.output
        assert len(pd.read_csv("submission.csv")) == 30
        Path("submission.csv").unlink()
