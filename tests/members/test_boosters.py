"""Each booster's options through kstack, against the library's own fit on the same rows."""

import copy
from dataclasses import dataclass, field, replace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.metrics import roc_auc_score
from xgboost import XGBRFRegressor
from xgboost.callback import EarlyStopping, LearningRateScheduler

from kstack import KstackError, Model, StackingRegressor
from tests.helpers import BOOSTERS, answer, booster, fit_one, numeric

TRAIN, VALID = np.arange(200, 400), np.arange(200)
FIRST = np.random.RandomState(0).permutation(200) % 2 == 0
HALVES = VALID[FIRST], VALID[~FIRST]
USUAL = {"learning_rate": 0.4, "random_state": 0}
QUIET = {"xgboost": {}, "lightgbm": {"verbose": -1}, "catboost": {"allow_writing_files": False}}


@dataclass
class Case:
    """Parameters and fit parameters. Those that are None are left unset."""

    task: str = "regression"
    params: dict = field(default_factory=dict)
    fit: dict = field(default_factory=dict)
    #: Whether the options ask for early stopping.
    stops: bool = False
    weighted: bool = False
    labels: list | None = None
    #: Whether the table has a column of text.
    text: bool = False
    #: Whether to carry on from a model of other rows.
    warm: bool = False
    #: What the library is given in addition to, or in place of, the same options.
    direct: dict = field(default_factory=dict)
    direct_fit: dict = field(default_factory=dict)


def unstopped(task="regression", **params):
    return Case(task, params)


def stopped(task="regression", **params):
    return Case(task, {"early_stopping_rounds": 4, **params}, stops=True)


def table(case):
    X, y, _ = numeric(case.task, 400)
    X = X.assign(n=(X["a"] * 2).round().clip(-3, 3).astype(int) + 3)
    if case.text:
        X["t"] = np.where(X["b"] > 0, "good fine day", "bad awful day")
    weights = np.random.RandomState(0).exponential(size=400) if case.weighted else None
    return X, y if case.labels is None else np.array(case.labels)[y], weights


def build(library, task, params):
    params = {k: v for k, v in (USUAL | copy.deepcopy(params)).items() if v is not None}
    return booster(library, task, params.pop("n_estimators", 40), **params)


def warm_start(library, case):
    X, y, _ = table(case)
    old = build(library, case.task, QUIET[library] | {"n_estimators": 6, "learning_rate": 0.1})
    return {"xgb_model" if library == "xgboost" else "init_model": old.fit(X[300:], y[300:])}


def librarys_own(library, case, stop_on=None):
    """The library's predictions for all rows, stopped on some of them."""
    X, y, weights = table(case)
    if case.text and library != "catboost":
        X["t"] = X["t"].astype("category")
    options = copy.deepcopy(case.fit | case.direct_fit)
    options |= warm_start(library, case) if case.warm else {}
    if case.weighted:
        options["sample_weight"] = weights[TRAIN]
    if stop_on is not None:
        options["eval_set"] = [(X.iloc[stop_on], y[stop_on])]
    if stop_on is not None and case.weighted:
        name = "eval_sample_weight" if library == "lightgbm" else "sample_weight_eval_set"
        if library == "catboost":
            options["eval_set"] = catboost.Pool(*options["eval_set"][0], weight=weights[stop_on])
        else:
            options[name] = [weights[stop_on]]
    model = build(library, case.task, QUIET[library] | case.params | case.direct)
    predicted = answer(model.fit(X.iloc[TRAIN], y[TRAIN], **options), X)
    if case.task == "multiclass":  # One-against-all probabilities do not sum to 1.
        predicted = predicted / predicted.sum(axis=1, keepdims=True)
    if case.task != "regression" and list(model.classes_) != sorted(model.classes_):
        binary = case.task == "binary"
        return 1 - predicted if binary else predicted[:, np.argsort(model.classes_)]
    return predicted


def through_kstack(library, case, **options):
    X, y, weights = table(case)
    fit_params = case.fit | (warm_start(library, case) if case.warm else {})
    member = Model(build(library, case.task, case.params), fit_params=fit_params, **options)
    return fit_one(member, X, y, X, cv=[(TRAIN, VALID)], sample_weight=weights)


def assert_as_in_the_library(library, case):
    result = through_kstack(library, case)
    if not case.stops:
        assert_allclose(result.test, librarys_own(library, case), rtol=1e-5, atol=1e-6)
        return
    for half, other in (HALVES, HALVES[::-1]):
        expected = librarys_own(library, case, stop_on=other)
        assert_allclose(result.oof[half], expected[half], rtol=1e-5, atol=1e-6)


def squared_error(y, raw):
    return raw - y, np.ones(len(y))


def own_mae(y, predicted):
    return "own", np.abs(y - predicted).mean(), False


def own_auc(y, predicted):
    return "own", roc_auc_score(y, predicted), True


def with_callback(*args, params=None, **options):
    callbacks = [lightgbm.early_stopping(*args, **options)]
    case = Case("binary", params or {}, {"callbacks": callbacks}, stops=True)
    # Even switched off, the callback needs an eval set.
    return case if args[0] > 0 else replace(case, stops=False, direct_fit={"callbacks": []})


def with_eval_metric(given, **params):
    # kstack leaves out the objective's metric, which LightGBM would add unasked.
    direct = {} if params else {"metric": "None"}
    return replace(stopped("binary", **params), fit={"eval_metric": given}, direct=direct)


LIGHTGBM = {
    "l1": stopped(objective="l1"),
    "quantile": stopped(objective="quantile", alpha=0.9),
    "tweedie by an alias": stopped(application="tweedie"),
    "own objective": stopped(objective=squared_error),
    "multiclass": stopped("multiclass", objective="multiclass", num_class=3),
    "one against all": stopped("multiclass", objective="multiclassova"),
    "auc": stopped("binary", metric="auc"),
    "average precision": stopped("binary", metrics="average_precision"),
    "auc_mu": stopped("multiclass", metric="auc_mu"),
    "two metrics": stopped("binary", metric=["binary_logloss", "binary_error"]),
    "two metrics in one text": stopped("binary", metric="binary_logloss,auc"),
    "first metric only": stopped("binary", metric=["auc", "binary_error"], first_metric_only=True),
    "eval_metric": with_eval_metric("auc"),
    "function": with_eval_metric(own_auc),
    "function in a list": with_eval_metric([own_mae]),
    "function and name": with_eval_metric(["binary_error", own_mae]),
    "function and metric": with_eval_metric(own_mae, metric="auc"),
    "function after the first": with_eval_metric(own_mae, first_metric_only=True),
    "callback": with_callback(3),
    "callback's min_delta": with_callback(3, min_delta=0.03),
    "callback's min_deltas": with_callback(
        3, min_delta=[0.0, 0.05], params={"metric": ["binary_logloss", "auc"]}
    ),
    "callback's first metric": with_callback(3, True, params={"metric": ["auc", "binary_error"]}),
    "callback at -1": with_callback(-1),
    "callback at 0": with_callback(0),
    "patience of -1": unstopped(early_stopping_round=-1),
    "patience by an alias": Case(params={"n_iter_no_change": 3}, stops=True),
    "min_delta": stopped(early_stopping_min_delta=2.0),
    "schedule": replace(
        stopped(), fit={"callbacks": [lightgbm.reset_parameter(learning_rate=[0.5, 0.1] * 20)]}
    ),
    "weights": replace(stopped(), weighted=True),
    "class_weight": replace(
        stopped("binary", class_weight={"no": 1, "yes": 4}), labels=["no", "yes"]
    ),
    "balanced": stopped("multiclass", class_weight="balanced"),
    "scale_pos_weight": stopped("binary", scale_pos_weight=3),
    "is_unbalance": unstopped("binary", is_unbalance=True),
    "constraints": stopped(
        monotone_constraints=[1, 1, 0, 0, 0], interaction_constraints=[[0, 1], [2, 3, 4]]
    ),
    "bagging": stopped(bagging_fraction=0.6, bagging_freq=1, feature_fraction=0.6, bagging_seed=5),
    "goss": stopped(data_sample_strategy="goss"),
    "dart": unstopped(boosting_type="DART"),
    "random forest": stopped(boosting_type="rf", subsample=0.6, subsample_freq=1),
    "linear trees": stopped(linear_tree=True, num_leaves=4),
    "aliases": unstopped(eta=0.01, max_leaves=3, min_data=30, num_round=7, num_threads=1),
    "unset options": unstopped(gpu_device_id=None),
    "text": replace(stopped(), text=True),
    "categorical_feature": replace(stopped(), fit={"categorical_feature": ["n"]}),
    "warm start": Case(warm=True),
    "warm start, stopped": replace(stopped("binary"), warm=True),
    "talking": replace(stopped(verbose=1), fit={"callbacks": [lightgbm.log_evaluation(5)]}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LIGHTGBM)
def test_lightgbms_options_act_as_in_lightgbm(name):
    assert_as_in_the_library("lightgbm", LIGHTGBM[name])


def auc_metric(y, predicted):
    return roc_auc_score(y, predicted)


def brier_score(y, predicted):
    return np.mean((y - predicted) ** 2)


def mape_loss(y, predicted):
    return np.mean(np.abs(y - predicted) / (1 + y))


def with_xgboost_callback(task="binary", eval_metric=None, **options):
    callbacks = [EarlyStopping(rounds=3, **options)]
    return Case(task, {"callbacks": callbacks, "eval_metric": eval_metric}, stops=True)


def with_direction(task, function, maximize):
    """XGBoost goes by a function's name, and has to be told where that misleads."""
    direct = {"callbacks": [EarlyStopping(rounds=4, maximize=maximize)]}
    direct["early_stopping_rounds"] = None
    return replace(stopped(task, eval_metric=function), direct=direct)


XGBOOST = {
    "absolute error": stopped(objective="reg:absoluteerror"),
    "quantile": stopped(objective="reg:quantileerror", quantile_alpha=0.9),
    "poisson": stopped(objective="count:poisson"),
    "own objective": stopped(objective=squared_error),
    "raw margins": stopped("binary", objective="binary:logitraw"),
    "softmax": stopped("multiclass", objective="multi:softmax", num_class=3),
    "mape": stopped(eval_metric="mape"),
    **{
        metric: stopped("binary", eval_metric=metric)
        for metric in ("auc", "aucpr", "map-", "ndcg-", "map@20", "pre@20", "error@0.6")
    },
    "last of two metrics": stopped("binary", eval_metric=["logloss", "auc"]),
    "auc_metric": stopped("binary", eval_metric=auc_metric),
    "brier_score": stopped("binary", eval_metric=brier_score),
    "function in a list": stopped("binary", eval_metric=[brier_score, "auc"]),
    "roc_auc_score": with_direction("binary", roc_auc_score, True),
    "mape_loss": with_direction("regression", mape_loss, False),
    "callback": with_xgboost_callback(save_best=True),
    "callback's min_delta": with_xgboost_callback(min_delta=0.03),
    "callback's metric": with_xgboost_callback(eval_metric=["auc", "logloss"], metric_name="auc"),
    "callback's direction": with_xgboost_callback(eval_metric="auc", maximize=False),
    "patience of 0": unstopped(early_stopping_rounds=0),
    "patience of -1": Case(
        params={"early_stopping_rounds": -1}, direct={"early_stopping_rounds": None}
    ),
    "schedule": stopped(callbacks=[LearningRateScheduler([0.5, 0.1] * 20)]),
    "weights": replace(stopped(), weighted=True),
    "scale_pos_weight": stopped("binary", scale_pos_weight=3),
    "constraints": stopped(
        monotone_constraints={"a": 1}, interaction_constraints=[["a", "b"], ["c", "d", "n"]]
    ),
    "sampling": stopped(subsample=0.6, colsample_bynode=0.6, random_state=None, seed=7),
    "parallel trees": stopped("multiclass", num_parallel_tree=2, subsample=0.7),
    "exact": stopped(tree_method="exact"),
    "dart": unstopped(booster="dart", rate_drop=0.2, n_estimators=8),
    "linear": unstopped(booster="gblinear"),
    "aliases": unstopped(learning_rate=None, eta=0.05, min_split_loss=2, nthread=1),
    "text": replace(stopped(), text=True, direct={"enable_categorical": True}),
    "warm start": Case(warm=True),
    "warm start, stopped": replace(stopped("binary"), warm=True),
    "talking": replace(stopped(verbosity=2), fit={"verbose": 5}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", XGBOOST)
def test_xgboosts_options_act_as_in_xgboost(name):
    assert_as_in_the_library("xgboost", XGBOOST[name])


class NegativeError:
    def is_max_optimal(self):
        return True

    def evaluate(self, approxes, target, weight):
        return -np.abs(np.subtract(approxes[0], target)).sum(), len(target)

    def get_final_error(self, error, weight):
        return error / weight


class StopAtRound:
    def after_iteration(self, info):
        return info.iteration < 7


AUTOMATIC_RATE = {"learning_rate": None, "n_estimators": 300}
CATBOOST = {
    "mae": stopped(loss_function="MAE"),
    "poisson": stopped(objective="Poisson", learning_rate=0.03),
    "cross-entropy": stopped("binary", loss_function="CrossEntropy"),
    "one against all": stopped("multiclass", loss_function="MultiClassOneVsAll"),
    "auc": stopped("binary", eval_metric="AUC"),
    "auc of three classes": stopped("multiclass", eval_metric="AUC:type=Mu"),
    "r2": stopped(eval_metric=catboost.metrics.R2()),
    "own metric": stopped(eval_metric=NegativeError()),
    "upper quantile": stopped(eval_metric="Quantile:alpha=0.90", objective="Quantile:alpha=0.1"),
    "lower quantile": stopped(eval_metric="Quantile:alpha=0.1", objective="Quantile:alpha=0.9"),
    "macro f1": stopped("multiclass", eval_metric="TotalF1:average=Macro", custom_metric="TotalF1"),
    "weighted variants": replace(stopped(custom_metric=["RMSE", "MAE"]), weighted=True),
    "metric_period": stopped(metric_period=10),
    "metric_period in fit": replace(stopped(), fit={"metric_period": 10}),
    "od_wait": Case(
        "binary",
        {"od_type": "Iter", "od_wait": 90, "n_estimators": 200, "eval_metric": "Accuracy"}
        | {"learning_rate": 0.02},
        stops=True,
    ),
    "od_type alone": Case(params={"od_type": "Iter"}, stops=True),
    "use_best_model": stopped(use_best_model=True),
    "use_best_model off": stopped(use_best_model=False),
    "best_model_min_trees": stopped(best_model_min_trees=9, learning_rate=0.9),
    "eval_fraction": unstopped(eval_fraction=0.3, od_type="Iter", od_wait=2, learning_rate=0.9),
    "patience of -1": Case(
        params={"early_stopping_rounds": -1}, direct={"early_stopping_rounds": None}
    ),
    "automatic rate": stopped(**AUTOMATIC_RATE),
    "automatic rate of classes": stopped("binary", **AUTOMATIC_RATE),
    "automatic rate, unstopped": unstopped(**AUTOMATIC_RATE),
    "callback": Case(fit={"callbacks": [StopAtRound()]}),
    "weights": replace(stopped(), weighted=True),
    "class_names": unstopped("binary", class_names=[1, 0], scale_pos_weight=3),
    "three class_names": stopped("multiclass", class_names=[2, 0, 1], class_weights=[1, 2, 4]),
    "class_names of text": replace(
        stopped("binary", class_names=["yes", "no"], eval_metric="F1"), labels=["no", "yes"]
    ),
    "class_weights by label": replace(
        stopped("binary", class_weights={"no": 1, "yes": 4}), labels=["no", "yes"]
    ),
    "classes_count": stopped("multiclass", classes_count=3),
    "balanced": stopped("binary", auto_class_weights="Balanced", eval_metric="F1"),
    "constraints": unstopped(monotone_constraints={"a": 1}, ignored_features=["c"]),
    "sampling": stopped(bootstrap_type="Bernoulli", subsample=0.6, rsm=0.6),
    "ordered": stopped(boosting_type="Ordered"),
    "aliases": unstopped(learning_rate=None, eta=0.05, reg_lambda=9, max_bin=16),
    "cat_features": stopped(cat_features=["n"]),
    "cat_features beside text": replace(
        stopped(cat_features=["n"]), text=True, direct={"cat_features": ["n", "t"]}
    ),
    "cat_features in fit": replace(stopped(), fit={"cat_features": [4]}),
    "text_features": replace(stopped("binary", text_features=["t"], n_estimators=9), text=True),
    "warm start": Case(warm=True),
    "warm start, stopped": replace(stopped("binary"), warm=True),
    "warm start with text labels": Case("binary", warm=True, labels=["no", "yes"]),
    "snapshots": Case(params={"save_snapshot": True}, direct={"save_snapshot": None}),
    "talking": stopped(verbose=10, metric_period=10),
    "talking in fit": replace(stopped(), fit={"verbose": 10}),
    "silent in fit": replace(stopped(), fit={"silent": True}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CATBOOST)
def test_catboosts_options_act_as_in_catboost(name):
    assert_as_in_the_library("catboost", CATBOOST[name])


@pytest.mark.parametrize(
    "params",
    [
        {"model_shrink_rate": 0.05},
        {"model_shrink_rate": 0.3, "model_shrink_mode": "Decreasing"},
        {"posterior_sampling": True},
        {"langevin": True},
        {"monotone_constraints": {"a": 1}},
    ],
    ids=lambda params: "-".join(params),
)
def test_a_shrinking_catboost_predicts_as_one_that_ended_at_the_best_round(params):
    case = stopped(**params, n_estimators=60)
    (X, y, _), result = table(case), through_kstack("catboost", case)
    for half, other in (HALVES, HALVES[::-1]):
        model = build("catboost", case.task, QUIET["catboost"] | case.params)
        model.fit(X.iloc[TRAIN], y[TRAIN], eval_set=(X.iloc[other], y[other]))
        short = unstopped(**params, n_estimators=model.tree_count_)
        assert_allclose(result.oof[half], librarys_own("catboost", short)[half], rtol=1e-5)


def test_catboost_with_uncertainty_predicts_its_mean():
    case = unstopped(loss_function="RMSEWithUncertainty")
    assert_allclose(through_kstack("catboost", case).test, librarys_own("catboost", case)[:, 0])


@pytest.mark.parametrize("library", BOOSTERS)
def test_the_refit_of_a_warm_start_adds_the_rounds_that_the_folds_added(library):
    case = replace(stopped(), warm=True)
    (X, y, _), start = table(case), warm_start(library, case)
    in_folds = through_kstack(library, case).test

    def continued(rounds, rows):
        model = build(library, case.task, QUIET[library] | {"n_estimators": rounds})
        return model.fit(X.iloc[rows], y[rows], **start).predict(X)

    rounds = next(n for n in range(1, 41) if np.allclose(continued(n, TRAIN), in_folds))
    refitted = through_kstack(library, case, refit=True).test
    assert_allclose(refitted, continued(rounds, np.arange(400)), rtol=1e-5)


@pytest.mark.parametrize(
    "estimator",
    [
        booster("lightgbm", "regression", boosting_type="DART"),
        booster("lightgbm", "regression", boost="Dart"),
        booster("xgboost", "regression", booster="gblinear"),
        booster("catboost", "regression", eval_fraction=0.2),
        XGBRFRegressor(),
    ],
)
def test_a_booster_that_cannot_be_rewound_is_refused_before_any_fit(estimator):
    X, y, _ = numeric("regression")
    with pytest.raises(KstackError, match=r"cannot run\. It cannot be stopped early"):
        fit_one(Model(estimator, early_stopping=5), X, y)


def test_each_seed_also_counts_up_lightgbms_seeds_for_single_purposes():
    def case(k):
        seeds = {"random_state": k, "bagging_fraction_seed": 1 + k, "feature_fraction_seed": 5 + k}
        return unstopped(subsample=0.7, subsample_freq=1, colsample_bytree=0.7, **seeds)

    each = [librarys_own("lightgbm", case(k)) for k in range(3)]
    assert not np.allclose(each[0], each[1])
    assert_allclose(through_kstack("lightgbm", case(0), seeds=3).test, np.mean(each, axis=0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"data_sample_strategy": "goss"}),
        ("lightgbm", {"boosting_type": "GOSS"}),
        ("lightgbm", {"use_quantized_grad": True}),
        ("xgboost", {"booster": "gblinear"}),
    ],
)
def test_a_booster_that_depends_on_its_threads_gives_the_numbers_of_one(library, params):
    X, y, _ = numeric("regression", 4000)
    model = booster(library, "regression", 8, **USUAL, **QUIET[library], **params)
    result = fit_one(model, X, y, X[:50], cv=[(np.arange(50, 4000), np.arange(50))], n_jobs=2)
    assert_array_equal(result.test, model.fit(X[50:], y[50:]).predict(X[:50]))


def test_scikit_learns_interface_keys_goss_by_the_thread_count_that_it_was_given():
    X, y, _ = numeric("regression", 5000)
    for n_jobs in (1, 2):
        model = booster("lightgbm", "regression", 8, boosting_type="goss", n_jobs=n_jobs, **USUAL)
        ours = StackingRegressor([("m", model)], cv=2, cache="cache").fit(X, y)
        theirs = ensemble.StackingRegressor([("m", model)], cv=2).fit(X, y)
        assert_allclose(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"objective": "multiclass", "num_class": 3}),
        ("xgboost", {"objective": "multi:softprob", "num_class": 3}),
        ("catboost", {"loss_function": "MultiClass", "classes_count": 3}),
    ],
)
def test_a_multiclass_objective_fits_a_fold_with_two_of_three_classes(library, params):
    X, y, _ = numeric("binary", 400)
    y = np.r_[1, 2 * y[1:]]
    result = fit_one(build(library, "multiclass", params), X, y, cv=[(TRAIN, VALID)])
    two = {name: 2 if value == 3 else value for name, value in params.items()}
    model = build(library, "multiclass", QUIET[library] | two).fit(X[200:], y[200:] // 2)
    assert_allclose(result.oof[VALID][:, [0, 2]], model.predict_proba(X[:200]), rtol=1e-5)


def test_catboost_reads_a_column_of_embeddings():
    X, y, _ = numeric("binary", 400)
    X = pd.DataFrame({"e": X.to_numpy().tolist()})
    params = QUIET["catboost"] | {"embedding_features": ["e"], "n_estimators": 3}
    result = fit_one(build("catboost", "binary", params), X, y, cv=[(TRAIN, VALID)])
    expected = build("catboost", "binary", params).fit(X[200:], y[200:]).predict_proba(X[:200])
    assert_allclose(result.oof[VALID], expected[:, 1])
