"""The runner and each policy, on a pool that only pretends that time passes."""

from collections import Counter
from dataclasses import dataclass
from math import inf

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.trial import TrialState
from sklearn.dummy import DummyRegressor

from kstack import Model
from kstack.engine.runner import LongestFirst, Progress, ResultStore, Runner
from kstack.engine.tasks import Failure, MemberTasks, RunContext
from kstack.engine.time_limit import TimeLimit
from kstack.members.base import FoldResult, LevelData, Prepared
from kstack.tuning.racing import Objective, Racing
from kstack.tuning.sampling import Sampler
from tests.helpers import quiet_stack

X = np.random.RandomState(0).randn(400, 1)
STACK = quiet_stack(X, target=X[:, 0], cv=4)


@dataclass(frozen=True, eq=False, kw_only=True)
class Timed(Prepared):
    """Its ``spec`` is a name and the seconds of one fit."""

    def cost(self, n_rows):
        return self.spec[1]

    def seeds(self, seed, repeat):
        return [repeat]

    def key_data(self):
        return []

    def version_names(self, train, valid):
        return []

    def expected_kind(self):
        return "value"

    def fit(self, fold):
        raise NotImplementedError


class SimulatedPool:
    """Runs ``size`` tasks at once. ``simulate`` gives each one's seconds and its outcome."""

    def __init__(self, size, simulate):
        self.size, self.simulate = size, simulate
        self.now, self.running, self.log = 0.0, {}, []

    def clock(self):
        return self.now

    def choose_backend(self, tasks, **_):
        pass

    def step(self, tasks, timeout):
        for task in tasks:
            if task.key not in self.running and len(self.running) < self.size:
                seconds, outcome = self.simulate(task)
                self.running[task.key] = task, self.now, self.now + seconds, outcome
                self.log.append((task, self.now, self.now + seconds))
        assert self.running, "the policy waits for nothing"
        self.now = min(self.now + timeout, *(end for _, _, end, _ in self.running.values()))
        ended = [
            (task, result) for task, _, end, result in self.running.values() if end <= self.now
        ]
        self.cancel(task for task, _ in ended)
        return ended

    def elapsed(self, task):
        return self.now - self.running[task.key][1] if task.key in self.running else None

    def cancel(self, tasks):
        for task in tasks:
            self.running.pop(task.key, None)

    def cancel_all(self):
        self.running.clear()


def as_long_as_guessed(task):
    name, seconds = task.prepared.spec
    if name == "broken":
        return seconds, Failure("no good")
    info = {"rounds": task.index}
    return seconds, FoldResult(np.zeros(len(task.valid)), np.zeros(0), "value", 0, info, seconds)


def make_runner(size, simulate=as_long_as_guessed):
    pool = SimulatedPool(size, simulate)
    return Runner(pool, ResultStore(None, {}), RunContext(0), Progress(False))


def add(runner, seconds, **options):
    members = []
    for name, own in seconds.items():
        spec, target = (name.partition(" ")[0], own), STACK.dataset.targets[0]
        prepared = Timed(spec=spec, X=X, target=target, weights=None, **options)
        members.append(MemberTasks(name, [prepared], STACK.folds, runner.context))
    runner.add(members)
    return members


def run_all(runner, members):
    runner.run(LongestFirst(runner, [task for member in members for task in member.tasks]))
    return [task.name for task, _, _ in runner.pool.log]


def run_until(deadline, runner, members, **options):
    runner.run(TimeLimit(runner, members, deadline, clock=runner.pool.clock, **options))
    return {member.name: runner.finished_seeds(member) for member in members}


def test_side_by_side_the_longest_go_first_and_alone_the_order_is_as_given():
    for size, expected in ((2, ["long", "short"]), (1, ["short", "long"])):
        runner = make_runner(size)
        started = run_all(runner, add(runner, {"short": 1, "long": 5}))
        assert started == [name for name in expected for _ in range(4)]
        assert runner.pool.now == 24 / size


@given(seconds=st.lists(st.integers(1, 9), min_size=1, max_size=4), size=st.integers(1, 5))
@pytest.mark.parametrize("limited", [False, True])
def test_each_task_runs_once_and_a_refit_only_after_its_folds(seconds, size, limited):
    runner = make_runner(size)
    members = add(runner, {f"m{k}": own for k, own in enumerate(seconds)}, refit=True, n_seeds=2)
    if limited:
        run_until(1e9, runner, members)
    else:
        run_all(runner, members)
    ends = {task.key: end for task, _, end in runner.pool.log}
    assert len(runner.pool.log) == len(ends) == len(seconds) * 2 * 5
    for task, start, _ in runner.pool.log:
        assert all(ends[fold.key] <= start for fold in task.deps)
        assert task.upstream == (
            () if task.index is not None else [{"rounds": k} for k in range(4)]
        )


def test_members_that_are_alike_share_their_fits():
    runner = make_runner(2)
    members = add(runner, {"m one": 1, "m two": 1}, refit=True)
    assert len(run_all(runner, members)) == 5
    assert [runner.finished_seeds(member) for member in members] == [1, 1]


def test_a_failure_ends_its_member_and_no_other():
    runner = make_runner(1)
    broken, sound = add(runner, {"broken": 1, "sound": 1}, refit=True)
    assert Counter(run_all(runner, [broken, sound])) == {"broken": 1, "sound": 5}
    assert list(runner.failures) == [broken]


def cached_and_refreshed(runner):
    """Two members that are alike: the first has its folds stored, and the second must fit them."""
    [first] = add(runner, {"broken one": 1})
    stored = {task.key: FoldResult(X[task.valid], X[:0], "value") for task in first.tasks}
    runner.clear()
    runner.store = ResultStore(None, stored, refresh=["broken two"])


def test_a_refit_on_stored_folds_goes_on_when_a_member_that_is_alike_fails():
    runner = make_runner(1)
    cached_and_refreshed(runner)
    run_all(runner, add(runner, {"broken one": 1, "broken two": 1}, refit=True))
    assert [task.index for task, _, _ in runner.pool.log] == [0, None]


def test_a_stored_member_needs_no_time_though_one_that_is_alike_has_none():
    runner = make_runner(1)
    cached_and_refreshed(runner)
    members = add(runner, {"broken one": 1, "broken two": 1})
    assert run_until(0.1, runner, members) == {"broken one": 1, "broken two": 0}


def test_under_a_limit_every_first_seed_comes_before_any_second():
    runner = make_runner(2)
    members = add(runner, {"a": 1, "b": 1}, n_seeds=3)
    # Each seed is four fits of a second, on two cores.
    assert run_until(7, runner, members) == {"a": 2, "b": 1}
    assert runner.pool.now == 6


def test_a_member_that_would_overrun_leaves_its_time_to_those_after_it():
    runner = make_runner(1)
    members = add(runner, {"a": 1, "slow": 100, "b": 2})
    assert run_until(20, runner, members) == {"a": 1, "slow": 0, "b": 1}
    assert runner.pool.now <= 20


def test_giving_up_on_a_later_seed_spares_the_earlier_one():
    runner = make_runner(3)
    # The last fold of the first seed runs from 10 to 20, and the idle cores try the second seed.
    assert run_until(25, runner, add(runner, {"a": 10}, n_seeds=2)) == {"a": 1}


def test_one_member_finishes_however_short_the_limit_if_one_must():
    for at_least_one in (False, True):
        runner = make_runner(2)
        finished = run_until(1, runner, add(runner, {"a": 5, "b": 5}), at_least_one=at_least_one)
        assert finished == {"a": int(at_least_one), "b": 0}


@given(
    seconds=st.lists(st.floats(0.1, 20), min_size=1, max_size=5),
    size=st.integers(1, 4),
    deadline=st.floats(0.5, 100),
)
def test_a_limit_is_kept_to_within_one_look_at_the_clock(seconds, size, deadline):
    runner = make_runner(size)
    members = add(runner, {f"m{k}": own for k, own in enumerate(seconds)}, refit=True, n_seeds=2)
    run_until(deadline, runner, members)
    assert runner.pool.now <= deadline + TimeLimit.timeout


def race(size, seconds_of, n_trials=14, deadline=inf):
    """A trial's error is its constant. Returns the trials, and the folds that each was given."""

    def simulate(task):
        constant = task.prepared.spec.estimator.constant
        valid = X[task.valid, 0] + constant
        return seconds_of(task), FoldResult(valid, valid[:0], "value")

    def space(trial):
        return {"constant": trial.suggest_float("constant", 0, 1)}

    runner, trials = make_runner(size, simulate), []
    member = Model(DummyRegressor(strategy="constant", constant=0.5))
    objective = Objective("m", member, LevelData(STACK.dataset, STACK.folds), runner)
    sampler = Sampler(space, 0, optuna.study.StudyDirection.MINIMIZE)
    options = {"on_trial": trials.append, "deadline": deadline, "clock": runner.pool.clock}
    runner.run(Racing(objective, sampler, [], None, n_trials=n_trials, **options))
    return trials, Counter(task.prepared.spec.estimator.constant for task, _, _ in runner.pool.log)


def test_a_trial_that_trails_is_pruned_after_one_fold_and_one_that_leads_runs_them_all():
    trials, folds = race(1, lambda task: 1)
    best = inf
    for trial in trials:
        constant = trial.params["constant"]
        assert trial.value == pytest.approx(constant)
        expected = (TrialState.COMPLETE, 4) if constant < best else (TrialState.PRUNED, 1)
        assert (trial.state, folds[constant]) == expected
        best = min(best, constant)
    assert {trial.state for trial in trials[1:]} == {TrialState.COMPLETE, TrialState.PRUNED}


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_study_is_the_same_on_any_cores_whichever_fit_ends_first(size):
    rng = np.random.RandomState(size)
    found, expected = race(size, lambda task: rng.exponential())[0], race(1, lambda task: 1)[0]
    assert [(t.state, t.params, t.value) for t in found] == [
        (t.state, t.params, t.value) for t in expected
    ]


def test_a_race_ends_at_its_deadline_but_scores_the_member_as_given():
    assert [trial.number for trial in race(1, lambda task: 1, deadline=0.5)[0]] == [0]
    assert sum(race(1, lambda task: 1, deadline=10)[1].values()) == 10
