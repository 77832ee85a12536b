"""The options that change a member's rows or its target, each against a plain loop."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit, softmax
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import kstack
from kstack import Average, BestWeights, KstackError, Linear, Model
from tests.helpers import (
    BOOSTERS,
    Echo,
    booster,
    fit_one,
    numeric,
    plain_loop,
    quiet_stack,
    raw,
    sources,
)

ROWS = np.arange(120)


# train_on=


def test_a_mask_limits_the_training_rows_and_every_row_is_scored():
    X, y, X_test = numeric("regression")
    mask, weights = X["c"].to_numpy() > 0, ROWS + 1.0
    got = fit_one(Model(Ridge(), train_on=mask), X, y, X_test, sample_weight=weights)
    splits = [(train[mask[train]], valid) for train, valid in got.folds]
    oof, test = plain_loop(Ridge(), X, y, X_test, splits, weights)
    assert_allclose(got.oof, oof)
    assert_allclose(got.test, test)


def test_a_function_picks_among_each_folds_own_rows_by_target_id_and_meta():
    def typical(table):
        return (table["y"] < table["y"].quantile(0.9)) & (table["id"] > 5) & (table["year"] > 0)

    X, y, X_test = numeric("regression")
    table = X.assign(y=y, id=ROWS, year=ROWS % 4)
    stack = quiet_stack(table, X_test.assign(id=np.arange(30)), target="y", id="id", meta="year")
    got = stack.add_level({"m": Model(Ridge(), train_on=typical)}).run()["m"]
    splits = [(train[typical(table.iloc[train])], valid) for train, valid in got.folds]
    assert_allclose(got.oof, plain_loop(Ridge(), X, y, X_test, splits)[0])


# target=


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("estimator", [Ridge(), LogisticRegression()], ids=["value", "class"])
def test_a_member_may_learn_a_meta_column_for_the_level_above(task, estimator):
    X, y, X_test = numeric(task)
    other = X["b"].to_numpy() - 2 if isinstance(estimator, Ridge) else (X["b"] > 0).to_numpy()
    known = ROWS % 5 > 0
    metric = "rmsle" if task == "regression" else "logloss"
    table = X.assign(other=pd.Series(other).where(known))
    stack = quiet_stack(table, X_test, target=y, meta="other", metric=metric)
    plain = Ridge() if task == "regression" else LogisticRegression()
    stack.add_level({"aux": Model(estimator, target="other"), "a": Model(plain, features=["a"])})
    stack.add_level({"top": plain, "linear": Linear(), "weights": BestWeights()})
    stack.run(keep_models=True)
    splits = [(train[known[train]], valid) for train, valid in stack.folds]
    oof, test = plain_loop(estimator, X, other, X_test, splits)
    assert stack["aux"].kind == "margin"
    assert np.isnan(stack["aux"].score)
    assert_allclose(stack["aux"].oof.reshape(120, -1)[:, -1], oof, atol=1e-6)
    assert_allclose(stack["aux"].test.reshape(30, -1)[:, 0], test, atol=1e-6)
    assert max(stack["top"].score, stack["linear"].score) < stack["a"].score
    predict = stack.predict if task == "regression" else stack.predict_proba
    for name in ("top", "linear", "weights"):
        assert_allclose(
            predict(X_test, model=name).T[-1],
            stack[name].test.T[-1] if task != "binary" else stack[name].test,
            atol=1e-6,
        )


# offset=


def with_offset(model, task, base=None, **options):
    """A stack that is not nested, so that its second level learns from the usual predictions."""
    X, y, X_test = numeric(task)
    base = base or (Ridge() if task == "regression" else LogisticRegression())
    stack = quiet_stack(X, X_test, target=y, **options).add_level({"base": base})
    stack.add_level({"m": model}, passthrough=True, nested=False).run(keep_models=True)
    return stack, y


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("as_function", [False, True])
def test_a_regressor_or_a_function_learns_the_residuals(as_function, log):
    tree = DecisionTreeRegressor(max_depth=2, random_state=0)
    member = (lambda fold: clone(tree).fit(fold.X, fold.y)) if as_function else tree
    model = Model(member, offset="base", features=list("abcd"), log_target=log)
    stack, y = with_offset(model, "regression", metric="rmsle" if log else "rmse")
    (X, X_test), base = stack.features(1), stack["base"]
    scale, back = (np.log1p, np.expm1) if log else (np.array, np.array)
    oof, test = plain_loop(tree, X, scale(y) - scale(base.oof), X_test, stack.folds)
    assert_allclose(stack["m"].oof, back(oof + scale(base.oof)))
    assert_allclose(stack["m"].test, back(test + scale(base.test)))
    assert_allclose(stack.predict(X_test), stack["m"].test)


def raw_scores(library, model, X, y, margin, X_new, new_margin):
    """The library's own fit from a margin, and its raw scores for new rows."""
    if library == "xgboost":
        model.fit(X, y, base_margin=margin)
        return model.predict(X_new, base_margin=new_margin, output_margin=True)
    if library == "lightgbm":
        model.set_params(verbose=-1).fit(X, y, init_score=margin)
        return model.predict(X_new, raw_score=True) + new_margin
    model.fit(X, y, baseline=margin, verbose=False)
    return model.predict(X_new, prediction_type="RawFormulaVal") + new_margin


LINKS = {
    "binary": (logit, expit),
    "multiclass": (np.log, lambda margins: softmax(margins, axis=1)),
    "regression": (np.array, np.array),
    "counts": (np.log, np.exp),
}
POISSON = {"xgboost": "count:poisson", "lightgbm": "poisson", "catboost": "Poisson"}


@pytest.mark.parametrize("case", LINKS)
@pytest.mark.parametrize("library", BOOSTERS)
def test_a_booster_starts_from_the_offsets_margins(library, case):
    task = "regression" if case == "counts" else case
    objective = {"objective": POISSON[library]} if case == "counts" else {}
    estimator = booster(library, task, random_state=0, learning_rate=0.1, **objective)
    base = KNeighborsRegressor() if case == "counts" else None
    stack, y = with_offset(Model(estimator, offset="base", features=list("abcd")), task, base)
    (X, X_test), (link, inverse) = stack.features(1), LINKS[case]
    margin = link(stack["base"].oof)
    for train, valid in stack.folds:
        scores = raw_scores(
            library,
            clone(estimator),
            X.iloc[train],
            y[train],
            margin[train],
            X.iloc[valid],
            margin[valid],
        )
        assert_allclose(stack["m"].oof[valid], inverse(scores), rtol=1e-4, atol=1e-5)
    stack.save("stack.kstack")
    assert_allclose(kstack.load("stack.kstack", test=X_test).final.test, stack["m"].test, rtol=1e-5)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("library", BOOSTERS)
def test_a_booster_with_an_offset_is_stopped_on_the_sum(library, task):
    def error(**options):
        estimator = booster(library, task, 300, learning_rate=0.2)
        model = Model(estimator, offset="base", features=["c", "d"], **options)
        stack, _ = with_offset(model, task, metric="rmse" if task == "regression" else "logloss")
        return stack["m"].score / stack["base"].score

    # Its features are noise, so it should stop at once.
    assert error(early_stopping=5) < min(1.15, error())


@pytest.mark.parametrize(
    ("task", "estimator"),
    [
        ("regression", booster("xgboost", "regression", booster="dart", learning_rate=1e-6)),
        ("binary", booster("xgboost", objective="multi:softprob", learning_rate=1e-6)),
        ("binary", booster("lightgbm", objective="multiclass", learning_rate=1e-6)),
        ("binary", booster("catboost", objective="MultiClass", learning_rate=1e-6)),
    ],
)
def test_a_booster_that_learns_next_to_nothing_predicts_its_offset(task, estimator):
    stack, _ = with_offset(Model(estimator, offset="base"), task)
    assert_allclose(stack["m"].oof, stack["base"].oof, atol=1e-3)


def test_a_mean_of_margins_is_not_taken_for_logs():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X.assign(other=X["a"]), target=y, meta="other", metric="rmsle")
    stack.add_level({"aux": Model(Ridge(), target="other")}).add_level([Average()]).run()
    assert_allclose(stack["average"].oof, stack["aux"].oof)


# extra_rows= and refit=


@pytest.mark.parametrize("weight", [0.25, np.linspace(0, 2, 120)])
def test_extra_rows_may_have_a_weight(weight):
    X, y, X_test = numeric("regression")
    X_extra, y_extra, _ = numeric("regression", seed=1)
    got = fit_one(Model(Ridge(), extra_rows=(X_extra, y_extra, weight)), X, y, X_test)
    splits = [(np.r_[train, 120:240], valid) for train, valid in got.folds]
    weights = np.r_[np.ones(120), np.broadcast_to(weight, 120)]
    oof, test = plain_loop(
        Ridge(), pd.concat([X, X_extra]), np.r_[y, y_extra], X_test, splits, weights
    )
    assert_allclose(got.oof, oof[:120])
    assert_allclose(got.test, test)


@pytest.mark.parametrize("library", BOOSTERS)
def test_a_refit_may_train_for_longer_and_leaves_the_folds_cached(library):
    X, y, X_test = numeric("regression")
    estimator = booster(library, "regression", 20, random_state=0, learning_rate=0.1)
    plain = fit_one(estimator, X, y, X_test, cache="c")
    for factor in (1.25, 1.5):
        got = fit_one(Model(estimator, refit=factor), X, y, X_test, cache="c")
        longer = clone(estimator).set_params(n_estimators=round(20 * factor)).fit(X, y)
        assert_allclose(got.test, longer.predict(X_test), rtol=1e-5)
        assert got.seconds > plain.seconds
        assert_allclose(got.oof, plain.oof)


# encode=


class Shows(Echo):
    """Predicts a number that tells what form its table has."""

    def fit(self, X, y):
        self.form = X.shape[1] * 100 + (X.dtypes == "category").sum() * 10 + X.isna().any().sum()

    def predict(self, X):
        return np.full(len(X), float(self.form))


def shown(fold):
    model = Shows()
    model.fit(fold.X, fold.y)
    assert list(fold.X_valid) == list(fold.X_test) == list(fold.X)
    return model.predict


@pytest.mark.parametrize(
    ("member", "encode", "form"),
    [
        (Shows(), None, 400),
        (Shows(), "onehot", 400),
        (Shows(), "ordinal", 200),
        (Shows(), "category", 211),
        (Shows(), "none", 202),
        (make_pipeline(Shows()), "ordinal", 200),
        (shown, None, 202),
        (shown, "onehot", 400),
        (shown, "category", 212),
    ],
)
def test_encode_decides_the_form_of_the_table(member, encode, form):
    X, y, X_test = raw("regression")
    model = Model(member, encode=encode, features=["city", "size [m²]: <x>"])
    assert set(fit_one(model, X, y, X_test).test) == {form}


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(StandardScaler(), Ridge()),
        *(booster(one, "regression", random_state=0) for one in BOOSTERS),
    ],
)
def test_ordinal_codes_equal_those_made_by_hand(estimator):
    X, y, X_test = numeric("regression")
    codes = [np.digitize(table["a"], [-0.5, 0.5]) for table in (X, X_test)]
    text = [
        table.assign(a=np.array(list("yzx"))[k])
        for table, k in zip((X, X_test), codes, strict=True)
    ]
    by_hand = [table.assign(a=(k + 1.0) % 3) for table, k in zip((X, X_test), codes, strict=True)]
    got = fit_one(Model(estimator, encode="ordinal"), text[0], y, text[1])
    assert_allclose(
        got.test, plain_loop(estimator, by_hand[0], y, by_hand[1], got.folds)[1], rtol=1e-5
    )


def test_each_option_is_part_of_the_cache_key():
    X, y, X_test = numeric("regression")
    extra = numeric("regression", seed=1)[:2]
    variants = [
        {},
        {"encode": "ordinal"},
        {"train_on": ROWS > 10},
        {"train_on": ROWS > 20},
        {"train_on": lambda table: table["a"] > 0},
        {"train_on": lambda table: table["a"] > -1},
        {"target": "copy"},
        {"extra_rows": extra},
        {"extra_rows": (*extra, 0.5)},
        {"pseudo_labels": "teacher"},
        {"pseudo_labels": "teacher", "pseudo_weight": 0.5},
    ]
    for expected in ("fitted", "cached"):
        for options in variants:
            stack = quiet_stack(
                X.assign(copy=y), X_test, target=y.copy() + 0, meta="copy", cache="c"
            )
            stack.add_level({"teacher": LinearRegression(), "m": Model(Ridge(), **options)})
            assert sources(stack.run())["m"] == expected, options


@pytest.mark.parametrize(
    ("level", "estimator", "options", "message"),
    [
        (1, Ridge(), {"train_on": ROWS}, "must give True or False"),
        (1, Ridge(), {"train_on": ROWS[:5] > 1}, "for each of 120 rows"),
        (1, Ridge(), {"train_on": ROWS < 0}, "keeps none"),
        (1, Ridge(), {"train_on": ROWS == 0}, "no training row"),
        (1, Ridge(), {"train_on": lambda table: table["e"] > 0}, "KeyError: 'e'"),
        (1, Ridge(), {"target": "othr"}, "Did you mean 'other'"),
        (1, LogisticRegression(), {"target": "other"}, "has 3 classes"),
        (1, Ridge(), {"target": "other", "multi_output": True}, "Choose one"),
        (1, Ridge(), {"target": "other", "pseudo_labels": "base"}, "suits neither"),
        (1, Ridge(), {"offset": "base"}, "does not see"),
        (2, Ridge(), {"offset": "bsae"}, "Did you mean 'base'"),
        (2, LogisticRegression(), {"offset": "base"}, "cannot start from an offset"),
        (2, lambda fold: None, {"offset": "base"}, "residuals of values"),
        (2, PoissonRegressor(), {"offset": "base"}, "may be negative"),
        (2, booster("lightgbm", sigmoid=0.3), {"offset": "base"}, "not go with sigmoid"),
        (2, booster("lightgbm", objective="ova"), {"offset": "base"}, "the objective ova"),
        (2, booster("catboost", class_names=[1, 0]), {"offset": "base"}, "with class_names"),
        (
            2,
            booster("lightgbm"),
            {"offset": "base", "fit_params": {"init_model": "a"}},
            "warm start",
        ),
        (1, Ridge(), {"encode": "dummies"}, "no encode='dummies'"),
        (1, Ridge(), {"refit": -1}, "a multiplier such as 1.25"),
        (1, Ridge(), {"refit": 1.25}, "multiplies the rounds"),
        (1, Ridge(), {"extra_rows": (*numeric(seed=1)[:2], [1, 2])}, "Give one number"),
        (1, Ridge(), {"extra_rows": (*numeric(seed=1)[:2], -1)}, "none negative"),
        (1, KNeighborsRegressor(), {"extra_rows": (*numeric(seed=1)[:2], 2)}, "takes no sample"),
        (1, Ridge(), {"pseudo_weight": 0.5}, "need pseudo_labels="),
    ],
)
def test_what_makes_no_sense_is_refused_before_any_fit(level, estimator, options, message):
    X, y, X_test = numeric()
    stack = quiet_stack(X.assign(other=ROWS % 3), X_test, target=y, meta="other")
    stack.add_level({"base": LogisticRegression()}).add_level([Average()])
    with pytest.raises(KstackError, match=message):
        stack.add("m", Model(estimator, **options), level=level).run()
    assert not stack.results.predictions
