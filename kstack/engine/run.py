"""Running a whole layout: rehearse it, then fit it from the bottom up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kstack.combiners import job as combiners
from kstack.combiners.base import Combiner
from kstack.engine.layout import Layout
from kstack.engine.level import Session, run_level
from kstack.messages import KstackError, notice, suggest
from kstack.models import planning
from kstack.models.model import Model
from kstack.problem.folds import Folds
from kstack.problem.imported import flag_in_sample
from kstack.problem.inputs import Inputs
from kstack.problem.job import Job
from kstack.problem.likeness import find_copy
from kstack.problem.predictions import Predictions, common_rows
from kstack.problem.problem import Problem
from kstack.problem.splitting import folds_above, holdout_folds, make_folds

_MODES = ("stacking", "blending")


@dataclass(frozen=True)
class Plan:
    """A layout on a problem, with the folds that it starts from."""

    problem: Problem
    layout: Layout
    cv: Folds
    seed: int
    mode: str = "stacking"
    holdout: float = 0.1

    def with_mode(self, mode: str | None, holdout: float | None) -> "Plan":
        """The plan with whichever of the two are given."""
        if mode not in (None, *_MODES):
            raise KstackError(f"There is no mode {mode!r}. {suggest(mode, _MODES)}")
        mode = mode or self.mode
        if holdout is not None and mode != "blending":
            raise KstackError("A holdout is for blending. Set mode='blending' (--mode blending).")
        return replace(self, mode=mode, holdout=self.holdout if holdout is None else holdout)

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
        level = self.layout[number]
        if number == 1:
            return Inputs(self.problem, self.first_folds)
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
        return Inputs(self.problem, folds, below, level.passthrough)

    def rehearse(self) -> dict[str, Sequence[Job]]:
        """Plan every level on made-up predictions, so that a mistake shows before any fit.

        Returns the jobs of level 1, which depend on no prediction.
        """
        if not self.layout:
            raise KstackError("The stack has no members. Call add_level() before run().")
        results: dict[str, Predictions] = {}
        planned = []
        for number, level in self.layout:
            inputs = self.inputs(number, results)
            planned.append(_plan_level(level.own, inputs))
            for name, member in level.imports.items():
                member.require_rows(inputs.folds, self.problem)
                results[name] = member.on(inputs.folds, self.problem)
            if number < len(self.layout):
                results |= _stand_ins(planned[-1], inputs)
        return planned[0]

    def run(
        self, first: Mapping[str, Sequence[Job]], session: Session
    ) -> Iterator[tuple["Plan", dict[str, Predictions]]]:
        """Fit level by level from the rehearsed jobs, and after each yield the plan and results.

        The plan changes where an imported file turns out to be a copy of a fitted member.
        """
        plan, results = self, dict[str, Predictions]()
        for number in range(1, len(self.layout) + 1):
            inputs, level = plan.inputs(number, results), plan.layout[number]
            jobs = first if number == 1 else _plan_level(level.own, inputs)
            finished, error = run_level(number, jobs, inputs, session)
            fitted = {name: (member.oof, member.test) for name, member in finished.items()}
            for name, member in level.imports.items():
                own = member.on(inputs.folds, self.problem)
                if member.swept_up and (copy := find_copy(own.oof, own.test, fitted)):
                    notice(f"Leaving out {member.origin}: it is a duplicate of {copy!r}.")
                    plan = replace(plan, layout=plan.layout.without(name))
                else:
                    finished[name] = own
            results |= flag_in_sample(finished)
            yield plan, results
            if error:
                raise error


def _plan_level(
    members: Mapping[str, Model | Combiner], inputs: Inputs
) -> dict[str, Sequence[Job]]:
    jobs: dict[str, Sequence[Job]] = {}
    for name, member in members.items():
        try:
            if isinstance(member, Model):
                jobs[name] = planning.plan_jobs(member, inputs)
            else:
                jobs[name] = combiners.plan_jobs(member, inputs)
        except KstackError as error:
            raise KstackError(f"Member {name!r} cannot run. {error}") from error
    return jobs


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
