import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.preprocessing import TargetEncoder

from kstack.presets.transformers import (
    FeatureScaler,
    ImportanceScaler,
    LogIfSkewed,
    RatioFeatures,
    TableCleaner,
    TargetMeanEncoder,
)


def probe(cls=LGBMRegressor):
    return cls(n_estimators=20, num_leaves=4, importance_type="gain", verbosity=-1, n_jobs=1)


def test_dates_are_taken_apart_into_the_units_that_vary():
    X = pd.DataFrame({"on": ["2024-02-29", "2024-03-02", None], "on day": [7, 8, 9]})
    expected = {
        "on": [0, 2, np.nan],
        "on day": [7, 8, 9],
        "on month": [2, 3, np.nan],
        "on day_": [29, 2, np.nan],
        "on day_of_week": [3, 5, np.nan],
    }
    pd.testing.assert_frame_equal(
        TableCleaner().fit_transform(X),
        pd.DataFrame(expected, dtype=float),
        check_column_type=False,
    )


def test_regular_text_is_replaced_by_the_pieces_that_repeat():
    X = pd.DataFrame({"seat": [f"{'AB'[k % 2]}/{k % 7}/x{k}" for k in range(60)]})
    new = TableCleaner().fit(X).transform(pd.DataFrame({"seat": ["B/30/y", "C/?/z", "A", None]}))
    np.testing.assert_array_equal(
        new.to_numpy(float), [[1, 30], [np.nan] * 2, [0, np.nan], [np.nan] * 2]
    )


@given(st.integers(0, 1000))
def test_new_rows_get_scikit_learns_means_and_the_training_counts(seed):
    rng = np.random.RandomState(seed)
    X = pd.DataFrame({"shop": rng.randint(0, 60, 260).astype(str)})
    X.loc[259, "shop"], y, cleaner = "new", rng.randn(200), TableCleaner().fit(X[:200])
    means = TargetMeanEncoder(probe(), search=0, smooth=4).fit(cleaner.transform(X[:200]), y)
    made = means.transform(cleaner.transform(X[200:]))
    expected = TargetEncoder(smooth=4, target_type="continuous").fit(X[:200], y).transform(X[200:])
    np.testing.assert_allclose(
        made["mean 0 by shop"] * y.std() + y.mean(), expected[:, 0], atol=1e-5
    )
    counts = X["shop"][200:].map(X["shop"][:200].value_counts()).fillna(0)
    assert made["count by shop"].tolist() == counts.tolist()


@pytest.mark.parametrize("n_classes", [2, 30])
def test_training_rows_do_not_see_their_own_random_labels(n_classes):
    rng = np.random.RandomState(0)
    X = pd.DataFrame({"shop": pd.Categorical(rng.randint(0, 1500, 3000))})
    y = rng.randint(0, n_classes, 3000)
    means = TargetMeanEncoder(probe(LGBMClassifier), random_state=0)
    crossed, plain = means.fit_transform(X, y), means.transform(X)
    commonest = pd.Series(y == np.bincount(y).argmax())
    assert (
        crossed.corrwith(commonest).abs().max() < 0.06 < 0.5 < plain.corrwith(commonest).abs().max()
    )
    assert crossed.shape[1] <= 9


def test_only_the_numbers_and_pairs_that_act_as_categories_are_encoded():
    rng = np.random.RandomState(0)
    X = pd.DataFrame({name: rng.randint(0, 12, 4000) for name in "abcd"})
    X["code"] = rng.randint(0, 400, 4000)
    y = rng.randn(12, 12)[X["a"], X["b"]] + rng.randn(400)[X["code"]] + rng.randn(4000)
    means = TargetMeanEncoder(probe(), search=2, random_state=0).fit(X, y)
    assert {frozenset(key) for key in means.tables_} == {frozenset("ab"), frozenset(["code"])}
    assert not TargetMeanEncoder(probe(), random_state=0).fit(X, rng.randn(4000)).tables_


def test_the_ratio_that_drives_the_target_is_found():
    rng = np.random.RandomState(0)
    X = pd.DataFrame(rng.rand(1000, 10) + 0.1, columns=list("abcdefghij"))
    y = np.log(X["c"] / X["j"])
    made = RatioFeatures(probe(), most=1, random_state=0).fit_transform(X, y)
    assert made.shape[1] == 11
    assert abs(made.iloc[:, -1].corr(y, method="spearman")) == pytest.approx(1)


def test_scaled_columns_are_standard_bounded_and_never_missing():
    rng = np.random.RandomState(0)
    X = pd.DataFrame({"plain": rng.randn(500), "tailed": np.exp(2 * rng.randn(500)), "flat": 0.1})
    X["kind"] = pd.Categorical(rng.choice(3, 500))
    scaled = FeatureScaler().fit(X)
    made = scaled.transform(X)
    np.testing.assert_allclose(
        made[:, 0], (X["plain"] - X["plain"].mean()) / X["plain"].std(ddof=0), atol=1e-5
    )
    assert abs(pd.Series(made[:, 1]).skew()) < 2 < X["tailed"].skew()
    assert (made[:, 3:].sum(axis=1) == 1).all()
    odd = scaled.transform(X[:1].assign(plain=1e20, tailed=np.nan, flat=9))[0]
    np.testing.assert_allclose(odd[:3], [5, np.median(made[:, 1]), 0], atol=1e-3)


def test_the_column_that_matters_is_scaled_up():
    X = np.random.RandomState(0).randn(300, 3)
    spreads = ImportanceScaler(probe()).fit_transform(X, X[:, 1]).std(axis=0)
    assert spreads[1] > 10 * max(spreads[0], spreads[2])


def test_only_a_skewed_positive_target_is_logged():
    even = np.random.RandomState(0).randn(500, 1)
    np.testing.assert_allclose(LogIfSkewed().fit_transform(np.exp(even)), even)
    for y in (even + 10, np.exp(even) - 1):
        np.testing.assert_array_equal(LogIfSkewed().fit_transform(y), y)
    assert (
        LogIfSkewed().fit(np.exp(even)).inverse_transform(even + 50).max() < 2 * np.exp(even).max()
    )
