import shutil
import warnings
from pathlib import Path

import numpy as np
import optuna
import pytest
from numpy.testing import assert_allclose
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from sklearn.base import BaseEstimator
from sklearn.ensemble import (
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import TimeSeriesSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from threadpoolctl import threadpool_info

from kstack import Average, BestWeights, KstackError, Linear, Metric, Shrunk
from tests.helpers import numeric, quiet_stack, sources


def ridge_stack(alpha=500.0, **options):
    X, y, X_test = numeric("regression", 200)
    stack = quiet_stack(X, X_test, target=y, **{"cache": "cache", **options})
    return stack.add_level({"ridge": Ridge(alpha)})


def outline(study):
    return [(t.params, t.state, t.value, t.intermediate_values) for t in study.trials]


def fits_made():
    return len(Path("fits").read_text()) if Path("fits").exists() else 0


class Shifted(BaseEstimator):
    """Predicts the first column plus a shift, and counts its fits."""

    def __init__(self, shift=3.0):
        self.shift = shift

    def fit(self, X, y):
        if self.shift < -8:
            raise ValueError("too low")
        with Path("fits").open("a") as log:
            log.write(".")
        return self

    def predict(self, X):
        return np.asarray(X)[:, 0] + self.shift


def shifted_stack(shift=3.0, **options):
    X, _, _ = numeric("regression", 400)
    y = X["a"] + X["b"] / 10
    return quiet_stack(X, target=y, cache="cache", **options).add_level({"m": Shifted(shift)})


def shifts(trial):
    return {"shift": trial.suggest_float("shift", -5, 5)}


def test_the_winner_replaces_the_member_and_is_not_fitted_again():
    stack = ridge_stack()
    study = stack.tune("ridge", n_trials=15)
    X, y, _ = numeric("regression", 200)
    for trial in study.get_trials(states=[TrialState.COMPLETE]):
        oof = cross_val_predict(Ridge(**trial.params), X, y, cv=stack.folds)
        assert trial.value == pytest.approx(root_mean_squared_error(y, oof))
    assert study.trials[0].params == {"alpha": 500.0}
    with pytest.raises(KstackError, match="Call run"):
        stack["ridge"]
    board = stack.run().leaderboard().loc["ridge"]
    assert stack.members["ridge"].estimator.alpha == study.best_params["alpha"]
    assert stack.add_level([Average()]).run().final.notes == ("built on tuned members",)
    assert board["score"] == pytest.approx(study.best_value)
    assert study.best_value < study.trials[0].value
    assert (board["source"], board["note"]) == ("cached", "tuned: selected on these folds")


def test_an_unbeaten_member_stays_and_bad_trials_cost_one_fold():
    stack = shifted_stack(0.0).run()
    study = stack.tune("m", n_trials=10, space=lambda t: {"shift": t.suggest_float("shift", 1, 5)})
    assert [t.state for t in study.trials] == [TrialState.COMPLETE] + [TrialState.PRUNED] * 9
    assert fits_made() == 5 + 9
    assert stack.leaderboard().loc["m", "note"] == ""


def test_the_same_call_costs_nothing_and_a_larger_total_carries_on():
    stack = shifted_stack()
    first = outline(stack.tune("m", n_trials=5, space=shifts))
    fits = fits_made()
    assert outline(stack.tune("m", n_trials=5, space=shifts)) == first
    assert outline(shifted_stack().tune("m", n_trials=5, space=shifts)) == first
    assert fits_made() == fits
    carried_on = outline(shifted_stack().tune("m", n_trials=20, space=shifts))
    assert len({params["shift"] for params, *_ in carried_on}) == 20
    shutil.rmtree("cache")
    assert outline(shifted_stack().tune("m", n_trials=20, space=shifts)) == carried_on


def test_the_study_does_not_depend_on_the_cores():
    serial, parallel = (
        ridge_stack(cache=None, n_jobs=n).tune("ridge", n_trials=25) for n in (1, 4)
    )
    assert outline(serial) == outline(parallel)


def test_the_file_is_a_normal_study_and_survives_a_half_written_line():
    stack = ridge_stack()
    whole = outline(stack.tune("ridge", n_trials=8))
    (file,) = Path("cache/studies").glob("ridge-*.log")
    file.write_bytes(file.read_bytes()[:-40])
    Path(f"{file}.lock").touch()
    assert outline(stack.tune("ridge", n_trials=8)) == whole
    study = optuna.load_study(
        study_name="ridge", storage=JournalStorage(JournalFileBackend(str(file)))
    )
    assert outline(study) == whole
    assert optuna.importance.get_param_importances(study).keys() == {"alpha"}
    file.write_bytes(b"{oops\n" + file.read_bytes())
    with pytest.raises(KstackError, match="is damaged"):
        stack.tune("ridge", n_trials=8)


def test_another_cache_lends_its_study():
    whole = outline(shifted_stack().tune("m", n_trials=6, space=shifts))
    Path("cache").rename("theirs")
    X, fits = numeric("regression", 400)[0], fits_made()
    stack = quiet_stack(X, target=X["a"] + X["b"] / 10, cache=["mine", "theirs"])
    assert (
        outline(stack.add_level({"new": Shifted()}).tune("new", n_trials=6, space=shifts)) == whole
    )
    assert (sources(stack.run()), fits_made()) == ({"new": "cached"}, fits)


def test_another_space_builds_on_the_winner_in_a_fresh_study_and_cells_can_be_rerun():
    def second(trial):
        return {"fit_intercept": trial.suggest_categorical("fit_intercept", [True, False])}

    stack = ridge_stack()
    for _ in range(2):
        coarse, fine = (
            stack.tune("ridge", n_trials=6),
            stack.tune("ridge", n_trials=9, space=second),
        )
        assert fine.trials[0].value == coarse.best_value
        assert len(fine.trials) == 2  # There are no more settings.
        assert len(list(Path("cache/studies").glob("*.log"))) == 2
    assert "tuned" in stack.run().leaderboard().loc["ridge", "note"]
    assert stack.add("ridge", Ridge()).run().leaderboard().loc["ridge", "note"] == ""


def test_other_folds_or_another_metric_mean_another_study():
    for options in ({}, {"seed": 1}, {"metric": "mae"}):
        ridge_stack(**options).tune("ridge", n_trials=2)
    assert len(list(Path("cache/studies").glob("*.log"))) == 3


def test_a_failing_trial_is_passed_over_and_if_all_fail_the_cause_is_raised():
    stack = shifted_stack()
    study = stack.tune("m", n_trials=12, space=lambda t: {"shift": t.suggest_float("s", -20, 5)})
    failed = study.get_trials(states=[TrialState.FAIL])
    assert failed == [t for t in study.trials if t.params.get("s", 0) < -8] != []
    assert failed[0].user_attrs["error"] == "ValueError: too low"
    with pytest.raises(KstackError, match=r"Every trial of 'm' failed.*too low"):
        stack.tune("m", n_trials=3, space=lambda t: {"shift": t.suggest_float("s", -20, -10)})
    with pytest.raises(KstackError, match=r"Every trial.*Invalid parameter 'shfit'"):
        stack.tune("m", n_trials=3, space=lambda t: {"shfit": t.suggest_float("s", 0, 1)})
    assert len(list(Path("cache/studies").glob("*.log"))) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "f1"},
        {
            "metric": Metric(
                lambda y, p: np.abs(y - p).mean(), greater_is_better=False, needs="probability"
            )
        },
        {"groups": np.arange(200) // 10},
        {"cv": TimeSeriesSplit(3)},
        {"sample_weight": np.arange(200) % 4},
        {"mode": "blending"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_trials_are_scored_as_the_stack_scores(options):
    X, y, _ = numeric("binary", 200)
    mode = options.pop("mode", None)
    stack = quiet_stack(X, target=y, **options).add_level({"m": LogisticRegression(C=1e-3)})
    before = stack.run(mode).final.score
    study = stack.tune("m", n_trials=6)
    assert_allclose([study.trials[0].value, study.best_value], [before, stack.run().final.score])


def test_grouped_noise_is_not_tuned_into_a_signal():
    rng, groups = np.random.RandomState(0), np.arange(600) // 4
    X, y = rng.randn(150, 5)[groups] + rng.randn(600, 5) / 100, rng.randint(0, 2, 150)[groups]
    stack = quiet_stack(X, target=y, groups=groups).add_level({"m": KNeighborsClassifier()})
    assert stack.tune("m", n_trials=12).best_value < 0.65


@pytest.mark.parametrize("top", [Ridge(1e4), Linear(1e7), Shrunk(1e-3)], ids=repr)
def test_an_upper_level_is_tuned_on_the_levels_below(top):
    stack = ridge_stack(1).add("near", KNeighborsRegressor()).add_level({"top": top})
    study = stack.tune("top", n_trials=8)
    assert stack.run().final.score == pytest.approx(study.best_value)
    assert len({trial.value for trial in study.trials} - {None}) == 8
    assert set(sources(stack).values()) == {"cached"}


class Column(BaseEstimator):
    """Predicts a mix of its first two columns."""

    def __init__(self, mix=0.0):
        self.mix = mix

    def fit(self, X, y):
        return self

    def predict(self, X):
        return np.asarray(X)[:, :2] @ [1 - self.mix, self.mix]


def mixes(trial):
    return {"mix": trial.suggest_float("mix", 0, 1, step=0.25)}


def test_the_stack_goal_prefers_what_the_rest_of_the_level_lacks():
    X, _, _ = numeric("regression", 400)
    y = 0.75 * X["a"] + 0.25 * X["b"] + X["c"] / 10
    stack = quiet_stack(X, target=y).add_level({"a": Column(), "m": Column()})
    assert stack.tune("m", n_trials=5, space=mixes).best_params == {"mix": 0.25}
    stack.add("a", Column(-1))
    study = stack.tune("m", n_trials=5, space=mixes, goal="stack")
    blend = BestWeights().fit(members := [stack.run()[name].oof for name in stack], y)
    assert study.best_value == pytest.approx(root_mean_squared_error(y, blend.predict(members)))
    assert study.best_value < study.trials[0].value


def test_kept_trials_are_those_that_add_to_the_blend_and_cells_can_be_rerun():
    X, _, _ = numeric("regression", 400)
    stack = quiet_stack(X, target=0.9 * X["a"] + 0.1 * X["b"], cache="cache")
    for _ in range(2):
        stack.add_level({"m": Column(-3)}).add_level({"top": BestWeights()})
        for _ in range(2):
            stack.tune("m", n_trials=6, space=mixes, keep=2)
        board = stack.run().leaderboard().query("level == 1")
        assert 2 <= len(board) <= 3
        assert set(board["source"]) == {"cached"}
        assert stack.final.score < board["score"].min() / 100


def test_rerun_cells_leave_other_searches_trials_and_upper_inputs_alone():
    def wider(trial):
        return {"mix": trial.suggest_float("mix", 2, 3)}

    X, _, _ = numeric("regression", 400)
    stack = quiet_stack(X, target=0.9 * X["a"] + 0.1 * X["b"], cache="cache")
    stack.add_level({"m": Column(-3)}).tune("m", n_trials=6, space=mixes, keep=2)
    names = list(stack)
    score = stack.add_level({"mean": Average()}, inputs=names).run().final.score
    stack.add("m", Column(-3)).tune("m", n_trials=6, space=mixes, keep=2)
    for space, keep in ((mixes, 2), (wider, 0), (wider, 0)):
        stack.tune("m", n_trials=6, space=space, keep=keep)
        assert (list(stack.run()), stack.final.score) == ([*names, "mean"], score)
    assert len(names) > 1


def test_tuning_in_threads_leaves_the_process_as_it_was():
    before = list(warnings.filters), warnings.showwarning, threadpool_info()
    ridge_stack(n_jobs=2).add("m", RandomForestRegressor(25)).tune("m", n_trials=4)
    assert (warnings.filters, warnings.showwarning, threadpool_info()) == before


def test_a_timeout_keeps_the_trials_so_far():
    study = ridge_stack().tune("ridge", n_trials=10**6, timeout=1e-6)
    assert [trial.state for trial in study.trials] == [TrialState.COMPLETE]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rigde", {}, "Did you mean 'ridge'"),
        ("picks", {}, "no built-in space for 'picks', a RidgeCV"),
        ("mean", {"goal": "stack", "space": shifts}, "alone there"),
        ("theirs", {}, "is imported"),
        ("ridge", {"goal": "stacks"}, "Did you mean 'stack'"),
        ("ridge", {"n_trials": 0}, "from 1 up"),
        ("ridge", {"timeout": -1}, "seconds above zero"),
        ("ridge", {"space": {"alpha": [1, 2]}}, "takes a function"),
        ("ridge", {"space": lambda trial: {"alpha": 2}}, "trial.suggest_float"),
    ],
)
def test_mistakes_are_explained(name, options, message):
    stack = ridge_stack().add("picks", RidgeCV())
    stack.add_predictions(np.arange(200.0), test=np.arange(30.0), name="theirs", check=False)
    with pytest.raises(KstackError, match=message):
        stack.add_level({"mean": Average()}).tune(name, **options)
