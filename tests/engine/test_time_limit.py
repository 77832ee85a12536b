"""Each limit here is far from what its members need, so no result hangs on the machine's speed."""

import time
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Lasso, Ridge

from kstack import Average, BestWeights, KstackError, Model
from tests.helpers import Broken, booster, numeric, quiet_stack, sources


class Stuck(Ridge):
    """Does not end while the file exists."""

    def fit(self, X, y):
        while Path("stuck").exists():
            time.sleep(0.05)
        return super().fit(X, y)


def make(members, **options):
    X, y, X_test = numeric("regression")
    return quiet_stack(X, X_test, target=y, cache="cache", cv=3, **options).add_level(members)


def test_an_ample_limit_changes_nothing():
    members = {
        "forest": Model(ExtraTreesRegressor(3), seeds=3, refit=True),
        "boost": Model(booster("lightgbm", "regression"), early_stopping=2, refit=True),
        "same": Model(ExtraTreesRegressor(3), seeds=2),
    }
    timed = make(members, n_jobs=2).add_level([BestWeights()]).run(time_limit=600)
    plain = make(members).add_level([BestWeights()]).run(refresh=list(timed))
    for name in plain:
        assert_allclose(timed[name].oof, plain[name].oof)
        assert_allclose(timed[name].test, plain[name].test)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_member_that_would_overrun_is_stopped_and_a_rerun_carries_on(n_jobs, capsys):
    stack = make({"first": Ridge()}, n_jobs=n_jobs).run().add("stuck", Stuck(2))
    stack.add_level({"mean": Average(), "named": Average({"first": 1, "stuck": 1})})
    Path("stuck").touch()
    stack.run(time_limit=6)
    assert sources(stack) == {"first": "cached", "mean": "fitted"}
    output = capsys.readouterr().err
    assert "no time for stuck" in output
    assert "leaving out named" in output
    with pytest.raises(KstackError, match="no time for 'stuck'"):
        stack["stuck"]
    Path("stuck").unlink()
    assert sources(stack.run())["stuck"] == "fitted"
    assert list(stack) == ["first", "stuck", "mean", "named"]


def test_the_first_member_always_finishes_with_one_seed_and_can_be_submitted():
    stack = make({"a": Model(ExtraTreesRegressor(3), seeds=4), "b": Lasso()})
    stack.add_level([Average()]).add_level([Ridge()]).run(time_limit=1e-6)
    assert stack.leaderboard()["note"].to_dict() == {"a": "1 of 4 seeds"}
    one_seed = make({"a": ExtraTreesRegressor(3)}).run()["a"]
    assert one_seed.source == "cached"
    assert_allclose(stack.write_submission()["target"], one_seed.test)


def test_an_edit_outdates_what_was_built_without_a_skipped_member():
    stack = make({"a": Ridge()}).add_level({"m": Average(), "n": Average()}).run()
    stack.add("b", Lasso()).run(time_limit=1e-6)
    assert list(stack) == ["a", "m", "n"]
    with pytest.raises(KstackError, match="Call run"):
        stack.remove("n").write_submission()


def test_what_is_cached_needs_no_time():
    stack = make({"a": Ridge(), "b": Lasso()}).add_level([Average()]).run()
    assert sources(stack.run(time_limit=1e-6)) == dict.fromkeys(["a", "b", "average"], "cached")


def test_a_failure_is_still_an_error():
    with pytest.raises(KstackError, match="'broken' failed"):
        make([Broken(), Ridge()]).run(time_limit=600)
