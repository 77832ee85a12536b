"""The options of `Model`, and sample weights."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import root_mean_squared_error, root_mean_squared_log_error
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from kstack import KstackError, Model
from tests.helpers import BOOSTERS, Echo, booster, fit_one, numeric, plain_loop

X, y, X_test = numeric("regression")


def assert_like_loop(result, model, train=X, test=X_test, **options):
    oof, expected = plain_loop(model, train, y, test, result.folds, **options)
    assert_allclose(result.oof, oof, rtol=1e-6)
    assert_allclose(result.test, expected, rtol=1e-6)


def test_features_by_name_and_by_position():
    by_name = fit_one(Model(Ridge(), features=["c", "a"]), X, y, X_test)
    by_position = fit_one(Model(Ridge(), features=[2, 0]), X.to_numpy(), y, X_test.to_numpy())
    for result in (by_name, by_position):
        assert_like_loop(result, Ridge(), X[["c", "a"]], X_test[["c", "a"]])


def test_data_replaces_the_stacks_tables():
    result = fit_one(Model(Ridge(), data=((X**2).to_numpy(), (X_test**2).to_numpy())), X, y, X_test)
    assert_like_loop(result, Ridge(), X**2, X_test**2)


def test_extra_rows_join_each_training_part_and_are_never_scored():
    more, more_y, _ = numeric("regression", n=40, seed=9)
    result = fit_one(Model(Ridge(), extra_rows=(more[list("dcba")], more_y)), X, y, X_test)
    splits = [(np.r_[train, 120:160], valid) for train, valid in result.folds]
    oof, test = plain_loop(Ridge(), pd.concat([X, more]), np.r_[y, more_y], X_test, splits)
    assert_allclose(result.oof, oof[:120])
    assert_allclose(result.test, test)


@pytest.mark.parametrize(("given", "seeds"), [(None, [42, 43, 44]), (7, [7, 8, 9])])
@pytest.mark.parametrize("library", ["forest", *BOOSTERS])
def test_seeds_count_up_from_the_estimators_own_or_the_stacks(library, given, seeds):
    def make(seed):
        if library == "forest":
            return make_pipeline(FunctionTransformer(), ExtraTreesRegressor(3, random_state=seed))
        return (
            booster(library, "regression", 5, random_state=seed, colsample_bylevel=0.5)
            if library != "lightgbm"
            else booster(library, "regression", 5, seed=seed, colsample_bytree=0.5)
        )

    result = fit_one(Model(make(given), seeds=3), X, y, X_test, cv=2)
    loops = [plain_loop(make(seed), X, y, X_test, result.folds)[0] for seed in seeds]
    assert not np.allclose(loops[0], loops[1])
    assert_allclose(result.oof, np.mean(loops, axis=0), rtol=1e-6)


class Noise(Echo):
    def predict(self, X):
        return np.random.rand(len(X))


def test_the_global_generator_is_seeded_for_the_users_code_and_put_back():
    np.random.seed(5)
    first, second, other = (
        fit_one(Noise(), X, y, cv=[([0], [1])], seed=s).oof[1] for s in (1, 1, 2)
    )
    assert first == second != other
    assert np.random.rand() == np.random.RandomState(5).rand()


def test_refit_predicts_test_rows_from_all_rows():
    result = fit_one(Model(Ridge(), refit=True), X, y, X_test)
    assert_allclose(result.test, Ridge().fit(X, y).predict(X_test))
    assert_array_equal(result.oof, fit_one(Ridge(), X, y).oof)


@pytest.mark.parametrize(
    ("model", "metric"), [(Ridge(), "rmsle"), (Model(Ridge(), log_target=True), "mae")]
)
def test_a_log_target_is_learned_on_log1p_and_shown_in_its_own_units(model, metric):
    result = fit_one(model, X, y, X_test, metric=metric)
    oof, test = plain_loop(Ridge(), X, np.log1p(y), X_test, result.folds)
    assert_allclose(result.oof, np.expm1(oof))
    assert_allclose(result.test, np.expm1(test))


def test_under_rmsle_a_member_may_keep_its_own_scale():
    plain = fit_one(Model(Ridge(), log_target=False), X, y, X_test, metric="rmsle")
    assert_like_loop(plain, Ridge())
    negative = fit_one(Model(Echo(), log_target=False), X, y, metric="rmsle")
    assert negative.score == pytest.approx(root_mean_squared_log_error(y, X["a"].clip(0)))
    model = TransformedTargetRegressor(Ridge(), func=np.sqrt, inverse_func=np.square)
    assert_like_loop(fit_one(model, X, y, X_test, metric="rmsle"), model)


WEIGHTS = np.random.RandomState(0).exponential(size=len(y))


@pytest.mark.parametrize("library", ["linear", *BOOSTERS])
def test_sample_weights_reach_a_pipelines_last_step_and_the_score(library):
    last = Ridge() if library == "linear" else booster(library, "regression", random_state=0)
    result = fit_one(
        make_pipeline(FunctionTransformer(), last), X, y, X_test, sample_weight=WEIGHTS
    )
    assert_like_loop(result, last, weights=WEIGHTS)
    assert result.score == pytest.approx(
        root_mean_squared_error(y, result.oof, sample_weight=WEIGHTS)
    )


def test_a_member_that_cannot_take_weights_is_named_with_the_cure():
    with pytest.raises(KstackError, match=r"'m'.*KNeighborsRegressor.fit does not take them"):
        fit_one(KNeighborsRegressor(), X, y, sample_weight=WEIGHTS)
    cured = Model(KNeighborsRegressor(), fit_params={"sample_weight": None})
    assert_like_loop(fit_one(cured, X, y, X_test, sample_weight=WEIGHTS), KNeighborsRegressor())


@pytest.mark.parametrize("name", ["sample_weight", "ridge__sample_weight"])
def test_fit_params_for_each_row_are_cut_to_the_fold(name):
    model = Model(make_pipeline(FunctionTransformer(), Ridge()), fit_params={name: WEIGHTS})
    assert_like_loop(fit_one(model, X, y, X_test), Ridge(), weights=WEIGHTS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [1, 2]}, "how many seeds"),
        ({"early_stopping": True}, "patience in rounds"),
        ({"refit": 1.25}, "refit=1.25 multiplies the rounds"),
        ({"log_target": "no"}, "log_target='no' must be True, False or None"),
        ({"features": lambda X: X}, "takes a list of columns.*FunctionTransformer"),
        ({"features": 2}, "takes a list of columns"),
        ({"features": ["e"]}, "'e', which is not a feature"),
        ({"data": X}, r"a pair: \(X, X_test\)"),
        ({"data": (X[:5], X_test)}, "has 5 rows"),
        ({"data": (X, None)}, "has test rows"),
        ({"extra_rows": (X, np.full(120, 7))}, "labels that 'target' does not: 7"),
        ({"extra_rows": (X[["a"]], y > 10)}, "lacks 3 columns"),
        ({"fit_params": {"init_score": y}}, "missing from its predictions"),
        ({"log_target": True}, "needs a regression target"),
        ({"fit_params": {"eval_set": []}}, "early_stopping=100"),
    ],
)
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(KstackError, match=message):
        fit_one(Model(LogisticRegression(), **options), X, y > 10, X_test)


class Seeded(Echo):
    def __init__(self, seed):
        self.seed = seed

    def predict(self, X):
        return np.full(len(X), float(self.seed))


def test_the_users_class_may_call_its_seed_seed():
    assert_allclose(fit_one(Model(Seeded(10), seeds=3), X, y).oof, 11)


def test_weights_for_an_earlier_step_do_not_excuse_a_last_step_that_takes_none():
    pipeline, weights = make_pipeline(StandardScaler(), KNeighborsRegressor()), np.arange(len(y))
    model = Model(pipeline, fit_params={"standardscaler__sample_weight": weights})
    with pytest.raises(KstackError, match=r"cannot run.*does not take them"):
        fit_one(model, X, y, sample_weight=weights)
