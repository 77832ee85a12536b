from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import mean_pinball_loss, roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC

from kstack import Average, BestWeights, KstackError, Linear, Metric
from tests.combiners.simulated import simulate
from tests.helpers import numeric, quiet_stack


def loss_of(metric, members, y, weights=None):
    def loss(w):
        blend = np.tensordot(w, members, 1)
        if metric == "logloss":
            right = (
                blend[np.arange(len(y)), y] if blend.ndim == 2 else np.where(y, blend, 1 - blend)
            )
            return -np.average(np.log(np.maximum(right, 1e-15)), weights=weights)
        return np.average(np.abs(blend - y) ** (2 if metric == "rmse" else 1), weights=weights)

    return loss


def general_solver(loss, size, negative=False):
    return minimize(
        loss,
        np.full(size, 1 / size),
        method="SLSQP",
        bounds=None if negative else [(0, 1)] * size,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        options={"ftol": 1e-14, "maxiter": 500},
    ).fun


SMOOTH = [("rmse", "regression"), ("logloss", "binary"), ("logloss", "multiclass")]


@pytest.mark.parametrize(
    "awkward", [None, "duplicate", "constant", "correlated", "wide", "weighted"]
)
@pytest.mark.parametrize(("metric", "task"), SMOOTH)
def test_weights_reach_a_general_solvers_optimum(metric, task, awkward):
    members, y = simulate(task, *((12, 30) if awkward == "wide" else ()), awkward=awkward)
    weights = (
        np.random.RandomState(0).exponential(size=len(y)) ** 2 if awkward == "weighted" else None
    )
    found = BestWeights(metric).fit(members, y, weights).weights_
    loss = loss_of(metric, members, y, weights)
    assert found.min() >= 0
    assert found.sum() == pytest.approx(1)
    assert loss(found) <= general_solver(loss, len(members)) + 1e-8


@pytest.mark.parametrize(("metric", "task"), SMOOTH)
def test_weights_reach_the_optimum_on_many_rows_in_float32(metric, task):
    members, y = simulate(task, n=120_000, m=18)
    members = np.float32(members)
    found = BestWeights(metric).fit(list(members), y).weights_
    # At the optimum, no member with any weight has a steeper slope than another.
    loss = loss_of(metric, members.astype(float), y)
    slopes = np.array([loss(found + 1e-5 * (w - found)) - loss(found) for w in np.eye(18)]) / 1e-5
    assert slopes.min() > -1e-4


@pytest.mark.parametrize("awkward", [None, "duplicate", "constant", "correlated"])
def test_absolute_error_reaches_the_linear_programmes_optimum(awkward):
    members, y = simulate("regression", 200, awkward=awkward)
    size, eye, weights = len(members), np.eye(200), np.arange(200) % 3 + 1.0
    rows = np.block([[np.transpose(members), eye, -eye], [np.ones(size), np.zeros(400)]])
    best = linprog(
        np.r_[np.zeros(size), weights, weights] / weights.sum(), A_eq=rows, b_eq=np.r_[y, 1]
    )
    found = BestWeights("mae").fit(members, y, weights).weights_
    assert loss_of("mae", members, y, weights)(found) == pytest.approx(best.fun, rel=2e-5)


@pytest.mark.parametrize("awkward", [None, "duplicate"])
def test_negative_weights_can_cancel_a_shared_error(awkward):
    members, y = simulate("regression", awkward=awkward)
    error = members[0] - y
    members.append(y + 2 * error)
    found = BestWeights(negative=True).fit(members, y)
    assert_allclose(found.predict(members), y, atol=1e-5)
    assert found.weights_[-1] == pytest.approx(-1, abs=1e-4)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_negative_weights_still_give_probabilities(task):
    members, y = simulate(task, awkward="constant")
    free, bounded = (BestWeights(negative=negative).fit(members, y) for negative in (True, False))
    assert free.weights_.min() < 0
    assert 0 < free.predict(members).min() < free.predict(members).max() < 1
    assert loss_of("logloss", [free.predict(members)], y)([1]) < loss_of("logloss", members, y)(
        bounded.weights_
    )


def test_rmsle_is_solved_on_the_log_scale():
    logs, y = simulate("regression")
    found = BestWeights("rmsle").fit([np.expm1(member) for member in logs], np.expm1(y))
    assert_allclose(found.weights_, BestWeights().fit(logs, y).weights_, atol=1e-6)
    assert_allclose(
        found.predict([np.expm1(member) for member in logs]), np.expm1(found.weights_ @ logs)
    )


def test_the_users_own_metric_is_optimised_even_where_no_surrogate_loss_follows_it():
    members, y = simulate("regression")
    members += [members[0] + 3, members[1] - 3]
    pinball = partial(mean_pinball_loss, alpha=0.9)
    found = BestWeights(Metric(pinball, greater_is_better=False, needs="value")).fit(members, y)
    best = general_solver(lambda w: pinball(y, w @ members), len(members))
    assert (
        pinball(y, found.predict(members))
        < 1.01 * best
        < 0.6 * pinball(y, BestWeights().fit(members, y).predict(members))
    )


def test_for_auc_a_badly_calibrated_member_still_counts():
    members, y = simulate("binary", 3000, 3)
    sharp = 0.9 + (y + np.random.RandomState(1).randn(3000) * 0.4) / 100
    found = BestWeights("auc").fit([*members, sharp], y)
    assert roc_auc_score(y, found.predict([*members, sharp])) > roc_auc_score(y, sharp)


@given(
    seed=st.integers(0, 1000),
    order=st.permutations(range(5)),
    case=st.sampled_from([*SMOOTH, ("auc", "binary"), ("f1", "binary"), ("map@2", "multiclass")]),
)
def test_weights_sum_to_one_and_follow_their_members(seed, order, case):
    members, y = simulate(case[1], 150, 5, seed)
    found = BestWeights(case[0]).fit(members, y).weights_
    assert found.min() >= 0
    assert found.sum() == pytest.approx(1)
    assert_allclose(
        BestWeights(case[0]).fit([members[k] for k in order], y).weights_, found[order], atol=1e-3
    )


def test_in_a_stack_each_fold_is_blended_by_weights_from_the_other_folds():
    X, y, X_test = numeric("regression")
    weights = np.arange(120) % 4 + 1.0
    stack = quiet_stack(X, X_test, target=y, metric="mae", sample_weight=weights)
    result = stack.add_level({"p": Ridge(), "q": Ridge(400)}).add_level([BestWeights()]).run().final
    members, found = np.array([stack["p"].oof, stack["q"].oof]), []
    for train, valid in stack.folds:
        found.append(
            BestWeights("mae").fit(list(members[:, train]), y[train], weights[train]).weights_
        )
        assert_allclose(result.oof[valid], found[-1] @ members[:, valid])
    assert_allclose(result.weights[["p", "q"]], np.mean(found, axis=0))
    assert_allclose(result.test, result.weights @ [stack["p"].test, stack["q"].test])


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("combiner", [BestWeights(), Linear()])
def test_margins_are_turned_into_probabilities_before_they_are_blended(combiner, task):
    X, y, X_test = numeric(task, n=300)
    stack = quiet_stack(X, X_test, target=y, metric="logloss")
    stack.add_level({"svm": LinearSVC(), "poor": GaussianNB(var_smoothing=50)}).add_level(
        [combiner]
    ).run()
    reference = quiet_stack(X, target=y, metric="logloss").add_level([LogisticRegression()]).run()
    assert stack.final.score < reference.final.score + 0.03


def test_the_cache_knows_the_metric_that_weights_were_fitted_for_and_no_names():
    X, y, _ = numeric("regression")

    def run(metric, first="p"):
        stack = quiet_stack(X, target=y, metric=metric, cache="cache")
        stack.add_level({first: Ridge(), "q": Ridge(400)})
        stack.add_level({"best": BestWeights(), "mean": Average({first: 1, "q": 2})}).run()
        return stack["best"].source, stack["mean"].source

    assert run("rmse") == ("fitted", "fitted")
    assert run("mae") == ("fitted", "cached")
    assert run("mae", "renamed") == ("cached", "cached")


@pytest.mark.parametrize(
    ("metric", "chance", "slack"), [("auc", 0.5, 0.04), ("mcc", 0, 0.07), ("accuracy", 0.5, 0.04)]
)
def test_on_200_noise_members_every_top_level_score_stays_at_chance(metric, chance, slack):
    rng = np.random.RandomState(0)
    stack = quiet_stack(np.zeros((2000, 1)), target=rng.rand(2000) > 0.5, metric=metric)
    stack.add_predictions(rng.beta(5, 5, (2000, 200)), name="noise", check=False)
    stack.add_level(
        [BestWeights(), BestWeights(negative=True), Linear(), Linear(1), Average(how="rank")]
    )
    board = stack.run().leaderboard()
    assert len(board) == 205
    assert_allclose(board.loc[board["level"] == 2, "score"], chance, atol=slack)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, y: BestWeights().fit(np.transpose(m), y), r"list\(matrix.T\)"),
        (lambda m, y: BestWeights().fit(m), "needs y"),
        (lambda m, y: BestWeights().fit(m, y[1:]), "y has shape"),
        (lambda m, y: BestWeights().fit([m[0], m[1] * np.nan], y), "Members 1 hold NaN"),
        (lambda m, y: BestWeights().predict(m), "Call fit"),
        (lambda m, y: BestWeights().fit(m, y).predict(m[1:]), "fitted on 6 members"),
        (lambda m, y: BestWeights("map@3").fit(m, y), "scores multiclass"),
        (lambda m, y: BestWeights("acu"), "Did you mean 'auc'"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(KstackError, match=message):
        mistake(*simulate("binary"))
