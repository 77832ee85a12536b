import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.base import clone
from sklearn.datasets import make_multilabel_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    RepeatedKFold,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

from kstack import KstackError, StackingClassifier, StackingRegressor
from tests.helpers import booster, fit_one, numeric

METHODS = ("predict", "predict_proba", "decision_function", "transform")


def classifiers():
    return [
        ("tree", DecisionTreeClassifier(max_depth=3, random_state=0)),
        ("gone", "drop"),
        ("linear", LogisticRegression()),
    ]


def regressors():
    return [("tree", DecisionTreeRegressor(max_depth=3, random_state=0)), ("ridge", Ridge())]


def assert_alike(members, X, y, X_test, fit=None, **options):
    regression = np.asarray(y).dtype.kind == "f"
    ours = (StackingRegressor if regression else StackingClassifier)(members, **options)
    options.pop("cache", None)
    theirs = getattr(ensemble, type(ours).__name__)(members, **options)
    for model in (ours, theirs):
        np.random.seed(0)
        model.fit(X, y, **fit or {})
    for method in METHODS:
        assert hasattr(ours, method) == hasattr(theirs, method)
        if hasattr(theirs, method):
            got, expected = (getattr(model, method)(X_test) for model in (ours, theirs))
            if sparse.issparse(expected):
                got, expected = got.toarray(), expected.toarray()
            assert got.dtype == expected.dtype
            (assert_allclose if got.dtype.kind == "f" else assert_array_equal)(got, expected)
    assert ours.stack_method_ == theirs.stack_method_
    assert list(ours.named_estimators_) == list(theirs.named_estimators_)
    assert list(map(repr, ours.estimators_)) == list(map(repr, theirs.estimators_))
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))
    return ours


@pytest.mark.parametrize(
    "model", [StackingClassifier(classifiers()), StackingRegressor(regressors())]
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks_pass(model):
    results = check_estimator(model, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"passthrough": True, "cv": KFold(3, shuffle=True, random_state=1)},
        {"n_jobs": 2, "cv": 3},
        {"cache": "cache"},
        {"fit": {"sample_weight": np.arange(120) % 3 + 0.5}},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_numbers_are_scikit_learns(task, options):
    X, y, X_test = numeric(task)
    members = regressors() if task == "regression" else classifiers()
    y = y if task == "regression" else np.array(["c", "a", "b"])[y]
    for _ in range(1 + ("cache" in options)):
        assert_alike(members, X, y, X_test, **options)


@pytest.mark.parametrize("method", ["auto", "decision_function", "predict"])
@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_each_stack_method_gives_scikit_learns_numbers(task, method):
    svm = make_pipeline(StandardScaler(), LinearSVC(random_state=0))
    members = [("svm", svm), ("kernel", SVC()), ("linear", LogisticRegression())]
    assert_alike(members, *numeric(task), stack_method=method, cache="cache", n_jobs=2)


def test_unseeded_estimators_draw_from_the_global_generator_in_the_same_order():
    forest = ensemble.ExtraTreesClassifier(3)
    assert_alike([("a", forest), ("b", forest)], *numeric())


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_an_unseeded_booster_keeps_its_own_default_seed_and_thread_count(library):
    model = booster(library, colsample_bytree=0.5, n_jobs=None, verbosity=0)
    assert assert_alike([("b", model)], *numeric(), n_jobs=2).estimators_[0].n_jobs is None


def test_sparse_input_a_rare_class_and_several_labels_a_row():
    X, y, X_test = numeric("multiclass")
    as_sparse = sparse.csr_matrix(X), y, sparse.csr_matrix(X_test)
    assert_alike(classifiers(), *as_sparse, passthrough=True)
    with pytest.warns(RuntimeWarning):
        assert_alike(classifiers(), X, np.append(y[:-1], 3), X_test, cv=KFold(3))
    X, y = make_multilabel_classification(random_state=0)
    members = [("near", KNeighborsClassifier()), ("tree", classifiers()[0][1])]
    assert_alike(members, X, y, X[:9], final_estimator=KNeighborsClassifier(), cache="cache")


def test_a_column_of_text():
    text, y = pd.Series(["good film", "bad film", "good", "dull and bad"] * 9), np.arange(36) % 2
    members = [("words", make_pipeline(CountVectorizer(), LogisticRegression()))]
    ours = StackingClassifier(members, cache="cache").fit(text, y)
    theirs = ensemble.StackingClassifier(members).fit(text, y)
    assert_allclose(ours.predict_proba(text), theirs.predict_proba(text))


def test_prefit_estimators_and_a_stack_as_the_final_estimator():
    X, y, X_test = numeric("regression")
    assert_alike([(n, fitted.fit(X, y)) for n, fitted in regressors()], X, y, X_test, cv="prefit")
    ours, theirs = (
        cls(regressors(), cls([("lasso", Lasso(0.1)), ("ridge", Ridge())], Ridge())).fit(X, y)
        for cls in (StackingRegressor, ensemble.StackingRegressor)
    )
    assert_allclose(pickle.loads(pickle.dumps(ours)).predict(X_test), theirs.predict(X_test))


def test_parameters_and_feature_names():
    X, y, X_test = numeric()
    model = clone(StackingClassifier(classifiers(), cache="cache"))
    model.set_params(linear__C=0.5, tree="drop").set_output(transform="pandas").fit(X, y)
    assert model.get_params()["cache"] == "cache"
    assert [fitted.C for fitted in model.estimators_] == [0.5]
    assert list(model.feature_names_in_) == list(X)
    assert list(model.transform(X_test)) == ["stackingclassifier_linear"]
    assert list(model.fit_transform(X, y)) == ["stackingclassifier_linear"]


def final_coefficient(oof, y):
    known = ~np.isnan(oof)
    return LinearRegression().fit(oof[known, None], y[known]).coef_


def test_groups_stay_whole():
    X, y, _ = numeric("regression")
    groups, model = np.arange(120) % 7, StackingRegressor([("r", Ridge())], LinearRegression())
    oof = cross_val_predict(Ridge(), X, y, groups=groups, cv=GroupKFold(5))
    assert_allclose(
        model.fit(X, y, groups=groups).final_estimator_.coef_, final_coefficient(oof, y)
    )
    with pytest.raises(KstackError, match="one group on both sides"), pytest.warns(UserWarning):  # noqa: PT030
        model.set_params(cv=KFold(3)).fit(X, y, groups=groups)


@pytest.mark.parametrize(
    "cv", [TimeSeriesSplit(4), RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)]
)
def test_folds_that_are_no_partition(cv):
    X, y, _ = numeric("regression")
    y_pred = [
        pd.Series(Ridge().fit(X.iloc[train], y[train]).predict(X.iloc[valid]), valid)
        for train, valid in cv.split(X)
    ]
    oof = pd.concat(y_pred).groupby(level=0).mean().reindex(range(120)).to_numpy()
    model = StackingRegressor([("r", Ridge())], LinearRegression(), cv=cv).fit(X, y)
    assert_allclose(model.final_estimator_.coef_, final_coefficient(oof, y))


class Counted(Ridge):
    def fit(self, X, y):
        with open("fits", "a") as log:  # noqa: PTH123
            log.write(".")
        return super().fit(X, y)


def test_a_search_over_the_final_estimator_makes_the_folds_once(tmp_path):
    X, y, _ = numeric("regression")
    model = StackingRegressor([("r", Counted())], Ridge(), cache="cache")
    GridSearchCV(model, {"final_estimator__alpha": [1, 2, 3, 4]}, cv=2, refit=False).fit(X, y)
    assert len((tmp_path / "fits").read_text()) == 2 * (5 + 4)


def test_an_estimators_own_error_and_its_lack_of_convergence_reach_the_caller():
    X, y, _ = numeric()
    with pytest.raises(ValueError, match="NaN"):
        StackingClassifier([("svm", SVC())], n_jobs=2).fit(X.mask(X > 2), y)
    with pytest.warns(ConvergenceWarning, match="'short' did not converge"):
        StackingClassifier([("short", LogisticRegression(max_iter=1))]).fit(X, y)


def test_it_works_as_a_member_of_a_stack():
    X, y, X_test = numeric()
    ours, theirs = (
        fit_one(cls(classifiers()), X, y, X_test, cv=2, n_jobs=2)
        for cls in (StackingClassifier, ensemble.StackingClassifier)
    )
    assert_allclose(ours.test, theirs.test)
