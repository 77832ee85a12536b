"""Any estimator, on any table, with any labels."""

import catboost
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    StackingClassifier,
)
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC

from kstack import KstackError, Model
from tests.helpers import BOOSTERS, Echo, booster, fit_one, numeric, plain_loop, quiet_stack, raw

BARE = {
    **{library: booster(library) for library in BOOSTERS},
    "forest": RandomForestClassifier(15),
    "histogram": HistGradientBoostingClassifier(max_iter=15),
    "linear": RidgeClassifier(),
    "wrapped booster": CalibratedClassifierCV(booster("xgboost"), cv=2),
}


@pytest.mark.parametrize("name", BARE)
def test_a_bare_estimator_takes_text_dates_and_missing_values(name):
    X, y, X_test = raw()
    X, X_test = X.drop(columns="a"), X_test.drop(columns="a")  # Its signal is left in "city".
    result = fit_one(BARE[name], X, np.array(["no", "yes"])[y], X_test, cv=3)
    assert result.score > 0.68
    assert np.isfinite(result.test).all()


@pytest.mark.parametrize("library", BOOSTERS)
def test_a_booster_gets_its_own_librarys_categoricals(library):
    X, y, X_test = (t[["b", "city"]] if k != 1 else t for k, t in enumerate(raw()))
    if library == "catboost":
        by_hand = [t.fillna({"city": ""}) for t in (X, X_test)]
        options = {"cat_features": ("city",), "allow_writing_files": False, "verbose": 0}
    else:
        levels = pd.CategoricalDtype(["Lima", "Oslo", "Zürich"])
        by_hand = [
            t.assign(city=t["city"].astype(levels).cat.rename_categories([0, 1, 2]))
            for t in (X, X_test)
        ]
        options = {"enable_categorical": True} if library == "xgboost" else {"verbose": -1}
    result = fit_one(booster(library, random_state=0), X, y, X_test)
    model = booster(library, random_state=0, **options)
    oof, test = plain_loop(model, by_hand[0], y, by_hand[1], result.folds)
    assert_allclose(result.oof, oof)
    assert_allclose(result.test, test)


@pytest.mark.parametrize("name", [*BOOSTERS, "forest", "linear"])
@pytest.mark.parametrize("cast", [False, True])
def test_a_new_category_is_missing_and_not_another_level(name, cast):
    city = pd.Series(["b", "c", "d"] * 40)
    y, dtype = (city == "c").to_numpy(), "category" if cast else object

    def predict(*values):
        test = pd.DataFrame({"city": pd.Series(values, dtype=dtype)})
        return fit_one(BARE[name], city.astype(dtype).to_frame("city"), y, test, cv=2).test

    known, mixed = predict("b", "c", "d"), predict("a", "c", "d", None)
    assert known[1] > max(known[0], known[2])
    assert_allclose(mixed[1:3], known[1:])
    assert mixed[0] == mixed[3]


@pytest.mark.parametrize("name", ["xgboost", "catboost", "linear"])
def test_dates_are_ordered_whether_parsed_or_written_as_iso_text(name):
    days = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=100)})
    later, y = pd.DataFrame({"day": pd.to_datetime(["2030-01-01"])}), np.arange(100) >= 50
    parsed = fit_one(BARE[name], days, y, later)
    written = fit_one(BARE[name], days.astype(str), y, later.astype(str))
    assert_array_equal(written.oof, parsed.oof)
    assert written.score > 0.95
    assert written.test[0] > 0.5


@pytest.mark.parametrize("library", BOOSTERS)
@pytest.mark.parametrize(
    "labels", [["no", "yes"], [-1, 1], [1, 2], [False, True], [1, 2, 3], [0.5, 1.5]]
)
def test_every_booster_fits_any_labels(library, labels):
    X, y, _ = numeric("binary" if len(labels) == 2 else "multiclass")
    model = Model(booster(library), early_stopping=5)
    result = fit_one(model, X, np.array(labels)[y], cv=2)
    assert_array_equal(result.oof, fit_one(model, X, y, cv=2).oof)
    assert [(c, type(c)) for c in result.classes.tolist()] == [(c, type(c)) for c in labels]


@pytest.mark.parametrize("name", [*BOOSTERS, "forest"])
def test_a_class_that_a_fold_lacks_keeps_its_column(name):
    X, y, X_test = numeric()
    labels = np.array(["a", "c"])[y]
    labels[0] = "b"
    model = Model(BARE[name], early_stopping=5 if name in BOOSTERS else None)
    result = fit_one(model, X, labels, X_test)
    assert result.oof[0, 1] == 0
    assert_allclose(np.r_[result.oof.sum(axis=1), result.test.sum(axis=1)], 1)
    assert (result.classes[result.oof.argmax(axis=1)] == labels).mean() > 0.7


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: LogisticRegression(class_weight=weights),
        lambda weights: booster("lightgbm", class_weight=weights),
        lambda weights: booster("catboost", class_weights=weights),
    ],
)
def test_options_that_name_labels_mean_the_users_labels(make):
    X, y, _ = numeric()
    named = fit_one(make({2: 1, 1: 9}), X, y + 1)
    assert_allclose(named.oof, fit_one(make({0: 9, 1: 1}), X, y).oof)
    assert named.oof.mean() < fit_one(make({1: 1, 2: 1}), X, y + 1).oof.mean() - 0.05


@pytest.mark.parametrize(
    "make",
    [
        lambda name: booster("xgboost", monotone_constraints={name: -1}),
        lambda name: Model(booster("lightgbm"), fit_params={"categorical_feature": [name]}),
        lambda name: booster("catboost", cat_features=[name]),
        lambda name: make_pipeline(FunctionTransformer(), booster("catboost", cat_features=[name])),
        lambda name: HistGradientBoostingClassifier(max_iter=5, categorical_features=[name]),
    ],
)
def test_options_that_name_columns_mean_the_users_columns(make):
    X, y, _ = numeric()
    X = X.assign(a=(X["a"].round() + 5).astype(int), b=0)
    odd = fit_one(make("a [x]"), X.rename(columns={"a": "a [x]"}), y, cv=2).oof
    assert_array_equal(odd, fit_one(make("a"), X, y, cv=2).oof)
    assert not np.allclose(odd, fit_one(make("b"), X, y, cv=2).oof)


@pytest.mark.parametrize(
    ("model", "task", "kind"),
    [
        (LinearSVC(), "binary", "margin"),
        (LinearSVC(), "multiclass", "margin"),
        (Ridge(), "binary", "margin"),
    ],
)
def test_estimators_without_probabilities_give_margins(model, task, kind):
    X, y, X_test = numeric(task)
    result = fit_one(model, X, y, X_test, metric="accuracy")
    assert result.kind == kind
    assert_allclose(result.oof, plain_loop(model, X, y, X_test, result.folds)[0], atol=1e-4)
    assert result.score > 0.6


def test_an_estimator_with_only_predict_gives_one_hot_labels():
    X, y, _ = numeric("multiclass")
    model, labels = (
        OutputCodeClassifier(LogisticRegression(), random_state=0),
        np.array(list("pqr"))[y],
    )
    result = fit_one(model, X, labels, metric="accuracy")
    expected = cross_val_predict(model, X, labels, cv=result.folds)
    assert result.kind == "label"
    assert_array_equal(result.oof, expected[:, None] == result.classes)


class Backwards:
    """A plain object that lists its classes in reverse."""

    def fit(self, X, y):
        self.inner = LogisticRegression().fit(X, y)
        self.classes_ = self.inner.classes_[::-1]

    def predict_proba(self, X):
        return self.inner.predict_proba(X)[:, ::-1]


@pytest.mark.parametrize("model", [Backwards(), make_pipeline(FunctionTransformer(), Backwards())])
def test_a_plain_object_works_and_its_classes_are_matched_by_label(model):
    X, y, _ = numeric("multiclass")
    assert_allclose(fit_one(model, X, y).oof, fit_one(LogisticRegression(), X, y).oof)


class Loose(ClassifierMixin, BaseEstimator):
    """scikit-learn's clone would lose these arguments."""

    def __init__(self, **params):
        self.params = params

    def fit(self, X, y):
        self.inner_ = LogisticRegression(**self.params).fit(X, y)
        return self

    def predict_proba(self, X):
        return self.inner_.predict_proba(X)


def test_a_class_that_takes_keyword_arguments_keeps_them():
    X, y, _ = numeric()
    assert_allclose(fit_one(Loose(C=0.01), X, y).oof, fit_one(LogisticRegression(C=0.01), X, y).oof)


def test_a_pipeline_gets_the_frame_as_it_is_and_may_edit_it():
    X, y, X_test = raw()
    dtypes = X.dtypes.astype(str).to_dict()

    def double(frame):
        assert frame.dtypes.astype(str).to_dict() == dtypes
        frame["a"] *= 2
        return frame

    picks = make_column_transformer((StandardScaler(), ["a", "b"]))
    edited = make_pipeline(FunctionTransformer(double), picks, KNeighborsClassifier())
    expected = fit_one(make_pipeline(picks, KNeighborsClassifier()), X, y, X_test)
    assert_allclose(fit_one(edited, X, y, X_test).test, expected.test)


def test_under_qwk_a_classifier_gives_its_expected_level():
    X, y, X_test = numeric("multiclass")
    levels = np.array([3, 5, 9])
    result = fit_one(LogisticRegression(), X, levels[y], metric="qwk", cv=KFold(3))
    oof, _ = plain_loop(LogisticRegression(), X, y, X_test, result.folds)
    assert_allclose(result.oof, oof @ levels)
    assert 3 < result.decision[0] < result.decision[1] < 9


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        (Ridge(), "multiclass", "is a regressor.*task='regression'"),
        (LogisticRegression(), "regression", "is a classifier"),
        (StandardScaler(), "binary", "cannot predict"),
        (make_pipeline(FunctionTransformer(np.log), Echo()), "regression", "NaN or infinite"),
    ],
)
def test_a_member_that_does_not_suit_the_task_is_named(model, task, message):
    X, y, _ = numeric(task)
    with pytest.raises(KstackError, match=f"'m'.*{message}"):
        fit_one(model, X, y)


def test_catboosts_base_class_is_refused_with_the_cure():
    X, y, _ = numeric()
    base = catboost.CatBoost({"iterations": 3})
    for model in (base, make_pipeline(StandardScaler(), base)):
        with pytest.raises(KstackError, match=r"CatBoostClassifier\(\*\*params\)"):
            fit_one(model, X, y)


@pytest.mark.parametrize("cell", [list, np.array])
@pytest.mark.parametrize("name", ["linear", "lightgbm", "catboost"])
def test_a_column_of_arrays_is_refused_before_any_fit(name, cell):
    X, y, _ = numeric()
    X = X.assign(e=[cell(row) for row in X.to_numpy()], y=y)
    stack = quiet_stack(X, target="y")
    with pytest.raises(KstackError, match=r"cannot run\. Column 'e' holds an array"):
        stack.add_level({"m": BARE[name]}).run()
    assert stack.add("m", Model(BARE[name], features=["a"])).run().final.score > 0.7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [pd.DataFrame, np.array, sparse.csr_matrix])
@pytest.mark.parametrize("piped", [False, True])
def test_a_number_beyond_float32_is_to_a_tree_like_any_large_one(piped, form):
    X, y, X_test = numeric()
    model = RandomForestClassifier(5, random_state=0)
    model = make_pipeline(StandardScaler(with_mean=False), model) if piped else model
    huge, large = (form(X_test.assign(a=np.sign(X_test["a"]) * size)) for size in (1e300, 1e6))
    stack = quiet_stack(form(X), huge, target=y, cv=2).add_level({"m": Model(model, refit=True)})
    expected = model.fit(form(X), y).predict_proba(large)[:, 1]
    assert_allclose(stack.run(keep_models=True).final.test, expected)
    assert_allclose(stack.predict_proba(huge)[:, 1], expected)


def test_a_wrapper_that_learns_its_methods_in_fit_works():
    X, y, X_test = numeric()
    model = StackingClassifier([("lr", LogisticRegression())])
    result = fit_one(model, X, y, X_test, cv=2)
    assert_allclose(result.oof, plain_loop(model, X, y, X_test, result.folds)[0])


@pytest.mark.parametrize("library", BOOSTERS)
def test_a_sparse_matrix_of_counts_gives_what_its_floats_do(library):
    X, y, _ = numeric()
    counts = sparse.csr_matrix((X * 3).astype(int))
    got, expected = (fit_one(booster(library), X, y) for X in (counts, counts.astype(float)))
    assert_allclose(got.oof, expected.oof)
