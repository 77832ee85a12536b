import sys
import time
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import RepeatedKFold
from sklearn.neighbors import KNeighborsRegressor

from kstack import Average, KstackError, Model
from kstack.cli import main
from tests.helpers import numeric, plain_loop, quiet_stack, sources

NEAR, LINE = KNeighborsRegressor(3), Ridge(0.5)


def test_three_nested_levels_equal_a_recursive_loop():
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y).add_level({"near": NEAR})
    stack.add_level({"mid": LINE}, passthrough=True).add_level(
        {"top": LINE}, passthrough=True
    ).run()
    fold = np.zeros(120, int)
    for k, (_, valid) in enumerate(stack.folds):
        fold[valid] = k

    def fit(level, held_out):
        """The model of a level that has seen no label of some folds, and its table."""
        table, rows = X, ~np.isin(fold, list(held_out))
        if level > 1:
            below = np.zeros(120)
            for k in range(5):
                model, its_table = fit(level - 1, held_out | {k})
                below[fold == k] = model.predict(its_table[fold == k])
            table = np.column_stack([below, X])
        return clone(NEAR if level == 1 else LINE).fit(table[rows], y[rows]), table

    for level, name, below in ((2, "mid", "near"), (3, "top", "mid")):
        tests = []
        for k in range(5):
            model, table = fit(level, {k})
            assert_allclose(stack[name].oof[fold == k], model.predict(table[fold == k]))
            tests.append(model.predict(np.column_stack([stack[below].test, X_test])))
        assert_allclose(stack[name].test, np.mean(tests, axis=0))


@pytest.fixture
def fits():
    """How often a `KNeighborsRegressor` is fitted."""
    counts, original = Counter(), KNeighborsRegressor.fit.__wrapped__

    def profile(frame, event, _):
        if event == "call" and frame.f_code is original.__code__:
            counts["near"] += 1

    sys.setprofile(profile)
    yield counts
    sys.setprofile(None)


@pytest.mark.parametrize(
    ("options", "mode", "n_fits"),
    [
        ({}, "stacking", 15),
        ({"cv": RepeatedKFold(n_splits=5, n_repeats=2, random_state=0)}, "stacking", 30),
        ({"cv": 2}, "stacking", 12),
        ({"time": np.arange(120)}, "stacking", 6),
        ({}, "blending", 1),
    ],
)
def test_the_further_fits_are_few_announced_and_cached(options, mode, n_fits, fits, capsys):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y, cache="c", verbose=True, **options)
    stack.add_level({"near": NEAR}).add_level({"a": LINE, "b": Ridge(9)}, passthrough=True)
    stack.run(mode)
    assert fits["near"] == n_fits
    further = n_fits - len(stack.folds) if stack.folds.is_cross_validation else 0
    line = f"Level 2 is nested, which takes {further} more fits of near."
    assert (line in capsys.readouterr().out) == bool(further)
    main(["cache", "prune", "--outdated", "--cache", "c"], standalone_mode=False)
    assert set(sources(stack.run()).values()) == {"cached"}
    assert fits["near"] == n_fits


@pytest.mark.parametrize(
    ("member", "options", "nested"),
    [
        (LINE, {}, False),
        (LINE, {"nested": True}, True),
        (LINE, {"passthrough": True}, True),
        (Average(), {"passthrough": True}, False),
        (Model(LINE, features=["near"]), {"passthrough": True}, False),
        (Model(LINE, features=["near", "a"]), {"passthrough": True}, True),
        (Model(LINE, data=numeric()[::2]), {}, True),
        (Model(LINE, offset="near"), {}, True),
        (lambda fold: Ridge().fit(fold.X, fold.y), {"passthrough": True}, True),
    ],
)
def test_a_level_is_nested_where_a_member_sees_features_or_an_offset(member, options, nested, fits):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y).add_level({"near": NEAR})
    assert stack.add_level({"top": member}, **options).run().final.caveats == ()
    assert fits["near"] == (15 if nested else 5)


@pytest.mark.parametrize(
    ("function", "n_fits"),
    [
        (lambda fold: lambda X, meta: X["near"] * meta["shop"], 5),
        (lambda fold: Ridge().fit(fold.X, fold.y), 15),
    ],
)
def test_with_meta_a_function_nests_its_level_unless_it_learns_nothing(function, n_fits, fits):
    X, y, _ = numeric("regression")
    stack = quiet_stack(X.assign(shop=1), target=y, meta="shop").add_level({"near": NEAR})
    stack.add_level([function]).run()
    assert fits["near"] == n_fits


def test_a_function_below_a_nested_level_is_shown_the_test_rows_in_every_fit():
    def centred(fold):
        centre = fold.X_test["a"].mean()
        return lambda X: X["a"] - centre

    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y).add_level([centred])
    stack.add_level({"top": LINE}, passthrough=True).run()
    train, test = stack.features(2)
    assert_allclose(stack.final.oof, plain_loop(LINE, train, y, test, stack.folds)[0])


def test_a_teacher_and_a_nested_level_share_their_further_fits(fits):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y)
    stack.add_level({"near": NEAR, "student": Model(LINE, pseudo_labels="near")})
    stack.add_level({"top": LINE}, passthrough=True).run()
    assert fits["near"] == 15


def test_further_fits_are_outdated_once_their_member_changes(capsys):
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y, cache="c").add_level({"near": NEAR})
    stack.add_level({"top": LINE}, passthrough=True).run()
    stack.add("near", KNeighborsRegressor(4)).add_level({"top": LINE}).run()
    main(["cache", "prune", "--outdated", "--cache", "c"], standalone_mode=False)
    assert "20 fits" in capsys.readouterr().out


def test_a_member_that_nests_its_level_outdates_the_others_there():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y).add_level({"near": NEAR}).add_level({"top": LINE}).run()
    stack.add("boost", Model(LINE, offset="near"), level=2)
    assert list(stack.results.predictions) == ["near"]


def test_lightgbm_decodes_random_labels_unless_it_is_nested():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"c": rng.integers(0, 50, 2000).astype(str), "y": rng.integers(0, 2, 2000)}
    )

    def top(**options):
        stack = quiet_stack(table, target="y").add_level({"base": LGBMClassifier()})
        stack.add_level({"top": LGBMClassifier()}, passthrough=True, **options)
        return stack.add_level([Average()]).run().leaderboard().loc[["top", "average"]]

    nested, plain = top(), top(nested=False)
    assert_allclose(nested["score"], 0.5, atol=0.04)
    assert (plain["score"] > 0.6).all()
    assert plain["note"].str.startswith("not nested").all()
    assert not nested["note"].str.contains("nested").any()


def test_a_level_on_imports_says_that_they_are_not_nested():
    X, y, X_test = numeric("regression")
    quiet_stack(X, X_test, target=y).add_level({"near": NEAR}).run().export("team")
    stack = quiet_stack(X, X_test, target=y).add_level([LINE]).add_predictions("team")
    stack.add_level({"mean": Average()}).add_level({"top": LINE}, passthrough=True).run()
    assert (stack["mean"].caveats, stack["top"].caveats) == ((), ("imports not nested",))


def test_tuning_and_refits_on_a_nested_level(fits):
    X, y, X_test = numeric("regression")
    stack = quiet_stack(X, X_test, target=y, cache="c").add_level({"near": NEAR})
    stack.add_level({"top": Model(Ridge(1e4), refit=True)}, passthrough=True)
    study = stack.tune("top", n_trials=5)
    assert stack.run().final.score == pytest.approx(study.best_value)
    assert fits["near"] == 15
    train, test = stack.features(2)
    assert_allclose(stack.final.test, Ridge(**study.best_params).fit(train, y).predict(test))


def slow_when_nested(fold):
    time.sleep(0 if fold.index < 5 else 600)
    return Ridge().fit(fold.X, fold.y)


def test_a_level_whose_further_fits_have_no_time_is_skipped():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y).add_level([slow_when_nested])
    stack.add_level({"top": LINE}, passthrough=True).run(time_limit=8)
    assert (stack.results.skipped, stack.final.name) == (["top"], "slow_when_nested")


def test_a_failure_on_a_further_split_names_it():
    X, y, _ = numeric("regression")
    stack = quiet_stack(X, target=y).add_level({"near": KNeighborsRegressor(80)})
    with pytest.raises(KstackError, match="'near' failed on a further split, for nesting"):
        stack.add_level({"top": LINE}, passthrough=True).run()
    assert list(stack.results.predictions) == ["near"]
