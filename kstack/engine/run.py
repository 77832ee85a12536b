"""Running a whole layout: rehearse it, then fit it from the bottom up."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from math import inf
from typing import TypeAlias

import numpy as np

from kstack.combiners import job as combiners
from kstack.combiners.base import Combiner
from kstack.engine.layout import Layout
from kstack.engine.level import run_level
from kstack.engine.limits import check_memory
from kstack.engine.session import Session
from kstack.messages import KstackError, notice, some, suggest
from kstack.models import planning
from kstack.models.fitting import EstimatorJob
from kstack.models.model import Model
from kstack.problem.folds import Folds
from kstack.problem.imported import flag_in_sample
from kstack.problem.inputs import Inputs
from kstack.problem.job import Job
from kstack.problem.leaks import perfect_predictors
from kstack.problem.likeness import find_copy
from kstack.problem.predictions import (
    BUILT_ON_TUNED,
    PERFECT,
    TUNED,
    TUNING_NOTES,
    Predictions,
    common_rows,
)
from kstack.problem.problem import Problem
from kstack.problem.splitting import folds_above, holdout_folds, make_folds

Jobs: TypeAlias = dict[str, Sequence[Job]]

_MODES = ("stacking", "blending")
#: Under a time limit, the least and the most of what is left that is kept for the levels above.
_RESERVE = (0.03, 0.4)
#: The seconds that it takes to stop one level and plan the next.
_HANDOVER = 0.5


@dataclass(frozen=True)
class Plan:
    """A layout on a problem, with the folds that it starts from."""

    problem: Problem
    layout: Layout
    cv: Folds
    seed: int
    mode: str = "stacking"
    holdout: float = 0.1
    #: Whether fitted models are kept, for rows that come later.
    rows_later: bool = False
    #: All that the user asked for, where a time limit has left ``layout`` with only a part.
    asked: Layout | None = None

    @property
    def whole(self) -> Layout:
        """The layout with any members that there was no time for."""
        return self.asked or self.layout

    def with_layout(self, layout: Layout) -> "Plan":
        return replace(self, layout=layout, asked=None)

    def with_mode(self, mode: str | None, holdout: float | None) -> "Plan":
        """The whole plan, with whichever of the two are given."""
        if mode not in (None, *_MODES):
            raise KstackError(f"There is no mode {mode!r}. {suggest(mode, _MODES)}")
        mode = mode or self.mode
        if holdout is not None and mode != "blending":
            raise KstackError("A holdout is for blending. Set mode='blending' (--mode blending).")
        holdout = self.holdout if holdout is None else holdout
        return replace(self.with_layout(self.whole), mode=mode, holdout=holdout)

    @cached_property
    def first_folds(self) -> Folds:
        """The splits of level 1."""
        own = self.layout[1].cv if self.layout else None
        folds = make_folds(own, self.problem, self.seed) if isinstance(own, int) else own or self.cv
        return (
            folds if self.mode == "stacking" else holdout_folds(folds, self.problem, self.holdout)
        )

    def inputs(self, number: int, results: Mapping[str, Predictions]) -> Inputs:
        """What a level is given, once the members that it sees have their ``results``."""
        level, later = self.layout[number], self.rows_later
        if number == 1:
            return Inputs(self.problem, self.first_folds, rows_later=later)
        below = [results[name] for name in self.layout.seen_by(number)]
        if not below:
            raise KstackError(
                f"Level {number} has no members to learn from. Add one below it, or replace the "
                f"level with add_level(..., level={number})."
            )
        highest = max(below, key=lambda member: self.layout.number_of(member.name))
        base = level.cv if isinstance(level.cv, Folds) else highest.folds
        n_splits = level.cv if isinstance(level.cv, int) else None
        folds = folds_above(base, common_rows(below), self.problem, self.seed, n_splits)
        return Inputs(self.problem, folds, below, level.passthrough, later)

    def rehearse(self) -> list[Jobs]:
        """Plan every level on made-up predictions, so that a mistake shows before any fit.

        Only the jobs of level 1, which depend on no prediction, can be run.
        """
        self.problem.require_features()
        if not self.layout:
            raise KstackError("The stack has no members. Call add_level() before run().")
        results: dict[str, Predictions] = {}
        planned = []
        for number, level in self.layout:
            inputs = self.inputs(number, results)
            planned.append({name: plan_jobs(name, one, inputs) for name, one in level.own.items()})
            for name, member in level.imports.items():
                member.require_rows(inputs.folds, self.problem)
                results[name] = member.on(inputs.folds, self.problem)
            if number < len(self.layout):
                results |= _stand_ins(planned[-1], inputs)
        check_memory(planned, self.problem, self.first_folds)
        return planned

    def run(
        self, rehearsed: Sequence[Jobs], session: Session, deadline: float = inf
    ) -> Iterator[tuple["Plan", dict[str, Predictions]]]:
        """Fit level by level, and after each yield the plan and the results so far.

        The plan changes where an imported file turns out to be a copy of a fitted member, and
        where there is no time for a member before ``deadline``, on the monotonic clock.
        """
        plan, results, number = self, dict[str, Predictions](), 0
        while (number := number + 1) <= len(plan.layout):
            plan, inputs, jobs = plan._prepare(number, results, rehearsed[0])
            if inputs is None:
                yield plan, results
                continue
            imports = plan.layout[number].imports
            until = _level_deadline(deadline, rehearsed[number:], inputs.folds)
            level = run_level(
                number, jobs, inputs, session, until, at_least_one=not (results or imports)
            )
            finished = _noting_tuning(level.finished, plan.layout[number].tuned, inputs)
            finished = _noting_leaks(finished, jobs, inputs)
            fitted = {name: (member.oof, member.test) for name, member in finished.items()}
            for name, member in imports.items():
                own = member.on(inputs.folds, self.problem)
                if member.swept_up and (copy := find_copy(own.oof, own.test, fitted)):
                    notice(f"Leaving out {member.origin}: it is a duplicate of {copy!r}.")
                    asked = plan.asked and plan.asked.without(name)
                    plan = replace(plan, layout=plan.layout.without(name), asked=asked)
                else:
                    finished[name] = own
            plan = plan._skipping(level.skipped, "There was no time for")
            results |= flag_in_sample(finished)
            yield plan, results
            if level.error:
                raise level.error

    def _prepare(
        self, number: int, results: Mapping[str, Predictions], first: Jobs
    ) -> tuple["Plan", Inputs | None, Jobs]:
        """A level's inputs and jobs, and the plan less any members that need a skipped one."""
        members, why = self.layout[number].members, "For lack of skipped members, leaving out"
        if number > 1 and self.asked and not self.layout.seen_by(number):
            return self._skipping(members, why), None, {}
        inputs, jobs = self.inputs(number, results), dict(first if number == 1 else {})
        for name, member in self.layout[number].own.items() if number > 1 else ():
            try:
                jobs[name] = plan_jobs(name, member, inputs)
            except KstackError:
                if not self.asked:
                    raise
        if not jobs and not self.layout[number].imports:
            return self._skipping(members, why), None, {}
        return self._skipping(self.layout[number].own.keys() - jobs.keys(), why), inputs, jobs

    def _skipping(self, names: Collection[str], why: str) -> "Plan":
        if not names:
            return self
        notice(f"{why} {some(names, 10)}. Run again to carry on from the cache.")
        return replace(self, layout=self.layout.without(*names), asked=self.whole)


def plan_jobs(name: str, member: Model | Combiner, inputs: Inputs) -> Sequence[Job]:
    """A member's job for each target."""
    try:
        if isinstance(member, Model):
            return planning.plan_jobs(member, inputs)
        return combiners.plan_jobs(member, inputs)
    except KstackError as error:
        raise KstackError(f"Member {name!r} cannot run. {error}") from error


def _noting_tuning(
    level: Mapping[str, Predictions], tuned: Collection[str], inputs: Inputs
) -> dict[str, Predictions]:
    """Mark the scores that selection has flattered, and those that are built on them."""
    built_on = any(note in TUNING_NOTES for member in inputs.below for note in member.notes)
    return {
        name: replace(own, notes=(TUNED if name in tuned else BUILT_ON_TUNED, *own.notes))
        if name in tuned or built_on
        else own
        for name, own in level.items()
    }


def _noting_leaks(
    level: Mapping[str, Predictions], jobs: Jobs, inputs: Inputs
) -> dict[str, Predictions]:
    """Name any features of a member that give the target away."""
    below = [member.name for member in inputs.below]
    # Members often share one table, which is then searched once.
    found: dict[tuple[int, int], list[str]] = {}
    marked = {}
    for name, predictions in level.items():
        caveats = []
        for number, job in enumerate(jobs[name]):
            if not isinstance(job, EstimatorJob):
                continue
            key = id(job.X), number
            if key not in found:
                stacked = inputs.expand(below, number)
                columns = perfect_predictors(job.X, job.target, inputs.problem)
                features = (column for column in columns if column not in stacked)
                found[key] = [f"feature {column!r} {PERFECT}" for column in islice(features, 3)]
            caveats += found[key]
        caveats += predictions.caveats
        marked[name] = replace(predictions, caveats=tuple(dict.fromkeys(caveats)))
    return marked


def _level_deadline(deadline: float, above: Sequence[Jobs], folds: Folds) -> float:
    """When a level must end, to leave time for those ``above``."""
    if deadline == inf or not above:
        return deadline
    jobs = [job for level in above for own in level.values() for job in own]
    rows = int(np.count_nonzero(folds.times_validated))
    needed = _HANDOVER + len(folds) * sum(job.cost(rows) for job in jobs) / 2
    least, most = (share * max(deadline - time.monotonic(), 0) for share in _RESERVE)
    return deadline - min(least + needed, most)


def _stand_ins(jobs: Mapping[str, Sequence[Job]], inputs: Inputs) -> dict[str, Predictions]:
    """Predictions of the right shape, kind and coverage, all zero."""
    problem, folds = inputs.problem, inputs.folds
    width = len(problem.targets[0].labels) if problem.task == "multiclass" else len(problem.targets)
    columns = (width,) if width > 1 else ()
    oof = np.zeros((problem.n_rows, *columns), np.float32)
    oof[folds.times_validated == 0] = np.nan
    test = (
        None
        if problem.X_test is None
        else np.zeros((problem.X_test.shape[0], *columns), np.float32)
    )
    return {
        name: Predictions(
            name=name,
            oof=oof,
            test=test,
            kind=jobs[name][0].expected_kind(),
            problem=problem,
            folds=folds,
            source="fitted",
        )
        for name in jobs
    }
