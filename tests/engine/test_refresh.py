"""What `refresh`, `keep_models` and `prune` do to the fits that the cache already has."""

import random
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from kstack import Average, KstackError, Model
from kstack.engine.cache import Cache
from tests.helpers import fit_one, numeric, quiet_stack, sources

X, y, X_test = numeric("regression")


class Unseen(BaseEstimator):
    """Doubles its first column while a file exists, which the cache cannot tell."""

    def __init__(self, shift=0.0):
        self.shift = shift

    def fit(self, X, y):
        self.scale_ = 2 if Path("double").exists() else 1
        return self

    def predict(self, X):
        return np.asarray(X)[:, 0] * self.scale_ + self.shift


def stack_for(name="m", **options):
    options = {"target": 2 * X["a"].to_numpy(), "cache": "cache", "cv": 3, **options}
    return quiet_stack(X, X_test, **options).add_level({name: Unseen()})


def tune(stack):
    return stack.tune("m", n_trials=4, space=lambda t: {"shift": t.suggest_float("shift", 1, 2)})


def fill(**options):
    stack_for(**options).run(mode="blending")
    stack_for(cv=2, **options).run()
    tune(stack_for(**options))
    Path("double").touch()


def assert_all_new(**options):
    assert_allclose(stack_for(**options).run(mode="blending")["m"].test, 2 * X_test["a"])
    assert_allclose(stack_for("renamed", cv=2, **options).run()["renamed"].oof, 2 * X["a"])
    study = tune(stack_for(**options))
    assert study.trials[0].value == pytest.approx(0)
    for trial in study.trials[1:]:
        assert trial.value == pytest.approx(trial.params["shift"])


def test_refresh_outdates_the_members_other_modes_folds_and_studies():
    fill()
    stack = stack_for().add("other", Ridge()).run().run(refresh=["m"])
    assert sources(stack) == {"m": "fitted", "other": "cached"}
    assert_all_new()
    assert stack_for().run()["m"].source == "cached"
    assert tune(stack_for()).trials == tune(stack_for()).trials


def test_refresh_outdates_what_a_second_cache_lends_without_writing_to_it():
    fill(cache="old")
    before = {file: file.read_bytes() for file in Path("old").rglob("*") if file.is_file()}
    stack_for(cache=["new", "old"]).run(refresh=["m"])
    assert_all_new(cache=["newer", "old", "new"])
    assert_all_new(cache="newer")
    assert_all_new(cache=["new", "old"])
    assert {file: file.read_bytes() for file in before} == before


def test_refresh_reaches_fits_that_were_made_under_another_name():
    stack_for("first", cv=2).run()
    Path("double").touch()
    stack_for().run(refresh=["m"])
    assert_allclose(stack_for(cv=2).run()["m"].oof, 2 * X["a"])


def test_a_teammates_refresh_leaves_my_own_fits_alone():
    stack_for().run()
    stack_for(cache="theirs", cv=2).run(refresh=["m"])
    assert stack_for(cache=["cache", "theirs"]).run()["m"].source == "cached"


def test_refresh_reaches_the_models_that_another_stack_has_kept():
    stack = stack_for().run(keep_models=True)
    Path("double").touch()
    stack_for().run(refresh=["m"])
    assert_allclose(stack.run(keep_models=True).predict(X_test), 2 * X_test["a"])
    assert stack.run(keep_models=True)["m"].source == "cached"


class Unseeded(Unseen):
    def fit(self, X, y):
        self.scale_ = random.SystemRandom().uniform(1, 100)
        return self


def test_a_refit_that_disagrees_is_reported_and_the_old_fit_is_kept(capsys):
    def make():
        return stack_for().add("m", Unseeded()).add("steady", Ridge()).add_level([Average()])

    first, kept = make().run(), make().run(keep_models=True)
    output = capsys.readouterr().err
    assert (output.count("they disagree"), "'m'" in output, "steady" in output) == (1, True, False)
    assert "disagree" in kept.leaderboard().loc["m", "note"]
    for stack in (kept, make().run()):
        for name in first:
            assert_array_equal(stack[name].oof, first[name].oof)
            assert_array_equal(stack[name].test, first[name].test)
    kept.run(keep_models=True, refresh=["m"])
    assert_allclose(kept.predict(X_test), make().run().final.test)
    assert not capsys.readouterr().err


class Drawn(Unseen):
    def fit(self, X, y):
        import torch

        self.scale_ = torch.rand(1).item()
        return self


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_torch_is_seeded_for_each_seed_and_then_put_back(n_jobs):
    torch = pytest.importorskip("torch")
    state = torch.get_rng_state()
    member = fit_one(Model(Drawn(), seeds=2), X, y, seed=7, n_jobs=n_jobs)
    draws = [torch.rand(1, generator=torch.Generator().manual_seed(k)).item() for k in (7, 8)]
    assert_allclose(member.oof, X["a"] * np.mean(draws))
    assert torch.equal(torch.get_rng_state(), state)


def prune_outdated():
    with Cache(Path("cache")) as cache:
        return len(cache.prune((), outdated=True, dry_run=False))


def tree_stack(table=X, target=y, **parameters):
    stack = quiet_stack(table, target=target, cache="cache", cv=3)
    return stack.add_level({"m": DecisionTreeRegressor(**parameters)})


def test_pruning_keeps_the_winner_and_the_kept_trials_and_removes_the_losers():
    stack = tree_stack().run()
    stack.tune("m", n_trials=10, keep=2)
    tree_stack().run()  # As when an earlier cell is run again.
    assert prune_outdated() > 0
    assert len(list(stack)) > 1
    assert set(sources(stack.run()).values()) == {"cached"}


def test_pruning_keeps_each_tables_last_run():
    tables = [(X, y), (X[:90], y[:90]), (abs(X), y), (X, -y)]
    for depth in (2, 3):
        for table, target in tables:
            tree_stack(table, target, max_depth=depth).add_level([Ridge()]).run()
    assert prune_outdated() == len(tables) * 2 * 3  # Two members with three folds, at depth 2.
    for table, target in tables:
        stack = tree_stack(table, target, max_depth=3).add_level([Ridge()]).run()
        assert set(sources(stack).values()) == {"cached"}


def test_pruning_removes_what_a_refresh_has_outdated():
    tree_stack(X * 2).run()
    tree_stack().run(refresh=["m"])
    assert prune_outdated() == 3


@pytest.mark.parametrize("path", ["$SCRATCH/cache", "${SCRATCH}/cache", Path("$SCRATCH/cache")])
def test_a_variable_in_the_caches_path_is_expanded_or_refused(path, monkeypatch):
    monkeypatch.delenv("SCRATCH", raising=False)
    with pytest.raises(KstackError, match="variable SCRATCH, which is not set"):
        stack_for(cache=path)
    monkeypatch.setenv("SCRATCH", "scratch")
    stack_for(cache=path).run()
    assert list(Path().iterdir()) == [Path("scratch")]
    assert stack_for(cache="scratch/cache").run()["m"].source == "cached"


def test_a_cache_that_has_a_dollar_in_its_name_still_opens():
    stack_for().run()
    Path("cache").rename("$UNSET")
    assert stack_for(cache="$UNSET").run()["m"].source == "cached"
