"""Racing trials fold by fold.

Folds run in whatever order keeps the cores busy. Verdicts do not: each trial is settled after the
one before it, against the best so far, on its folds in order. So a study is the same on any number
of cores, and after any kill.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from math import isnan
from typing import Any

from optuna.trial import FrozenTrial, TrialState, create_trial

from kstack.combiners.base import Combiner
from kstack.engine.ledger import Ledger
from kstack.engine.level import fit_all
from kstack.engine.member import MemberPlan
from kstack.engine.run import plan_jobs
from kstack.engine.unit import Unit
from kstack.messages import KstackError
from kstack.models.editing import edited
from kstack.models.model import Model
from kstack.tuning.judge import Judge, Standing
from kstack.tuning.proposals import Proposal, Proposer, known_to


@dataclass(eq=False)
class Runner:
    """One setting of the member."""

    member: Model | Combiner
    plan: MemberPlan
    #: The splits in the order that it runs them, each with the units that the cache lacked.
    laps: Mapping[int, Sequence[Unit]]
    standings: dict[frozenset[int], Standing] = field(default_factory=dict)

    def first(self, laps: int) -> list[int]:
        """The splits of its first few laps."""
        return list(self.laps)[:laps]


@dataclass(frozen=True, eq=False)
class _Entry:
    proposal: Proposal
    #: Or why the setting cannot run.
    runner: Runner | str
    began: datetime


class Race:
    def __init__(
        self, name: str, member: Model | Combiner, proposer: Proposer, judge: Judge, ledger: Ledger
    ) -> None:
        self.name, self.member, self.proposer = name, member, proposer
        self.judge, self.ledger, self.pool = judge, ledger, ledger.session.pool
        self.n_laps = len(judge.inputs.folds)
        self._best: Runner | None = None
        self._field: list[_Entry] = []

    def plan(self, member: Model | Combiner) -> MemberPlan:
        inputs = self.judge.inputs
        jobs = plan_jobs(self.name, member, inputs)
        return MemberPlan(self.name, jobs, inputs.folds, self.ledger.session)

    def runner(self, settings: Mapping[str, Any], number: int = 0) -> Runner:
        """A trial's setting, with what the cache has of it.

        Trials start on different splits. If all had to lead on the same one, each best would be
        luckier there than the last, until nothing could pass it.
        """
        member = edited(self.member, settings)
        plan = self.plan(member)
        lacking = self.ledger.lacking(plan, plan.units)
        splits = [(number + lap) % self.n_laps for lap in range(self.n_laps)]
        return Runner(member, plan, {k: [u for u in lacking if u.fold == k] for k in splits})

    def runner_of(self, trial: FrozenTrial) -> Runner:
        return self.runner(self.proposer.replay(trial), trial.number)

    def finish(self, runners: Sequence[Runner], laps: int) -> list[Runner]:
        """Run some settings for their first few laps, and return those that did not fail."""
        units = [unit for one in runners for k in one.first(laps) for unit in one.laps[k]]
        fit_all([unit for unit in units if self.ledger.wants(unit)], self.ledger, self.name)
        return [one for one in runners if one.plan not in self.ledger.failed]

    def run(
        self, stored: Sequence[FrozenTrial], best: FrozenTrial | None, total: int, deadline: float
    ) -> Iterator[FrozenTrial]:
        """Yield the trials after those ``stored``, each as it is settled."""
        history, more = list(stored), True
        if best is not None:
            self._best = next(iter(self.finish([self.runner_of(best)], self.n_laps)), None)
        units = self.runner({}).plan.units
        self.pool.expect(units, times=total - len(history), seconds=deadline - time.monotonic())
        # The member as given is always scored, since nothing can replace it otherwise.
        while len(history) < total and (time.monotonic() < deadline or not history):
            number = len(history) + len(self._field)
            if self._field and (trial := self._settle(len(history))):
                history.append(trial)
                yield trial
                continue
            due, spare = self._wanted()
            if more and number < total and known_to(number) <= len(history):
                if len(due) < self.pool.size:
                    more = self._enter(number, history)
                    continue
            elif not self._field:
                break
            left = max(deadline - time.monotonic(), 0) if history else 1
            for unit, outcome in self.pool.step(chain(due, spare), left):
                self.ledger.enter(unit, outcome)
        self.pool.stop_all()

    def _enter(self, number: int, history: Sequence[FrozenTrial]) -> bool:
        """Add the next trial to the field, and say whether there was one."""
        tried = [trial.params for trial in history] + [one.proposal.params for one in self._field]
        proposal = (
            self.proposer.propose(number, history, tried)
            if number
            else self.proposer.as_given(self.member)
        )
        if proposal is not None:
            try:
                runner: Runner | str = self.runner(proposal.settings, number)
            except KstackError as error:
                runner = str(error)
            self._field.append(_Entry(proposal, runner, datetime.now()))
        return proposal is not None

    def _standing(self, runner: Runner, splits: Sequence[int]) -> Standing:
        if (key := frozenset(splits)) not in runner.standings:
            runner.standings[key] = self.judge.standing(runner.plan, self.ledger.fits, splits)
        return runner.standings[key]

    def _progress(self, runner: Runner) -> tuple[int, bool]:
        """How many laps of a runner count so far, and whether it is out after them."""
        for done, lap in enumerate(runner.laps.values()):
            if any(unit.key not in self.ledger.fits for unit in lap):
                return done, False
            if self._best and done + 1 < self.n_laps:
                own, best = (
                    self._standing(r, runner.first(done + 1)) for r in (runner, self._best)
                )
                if own.is_behind(best):
                    return done + 1, True
        return self.n_laps, False

    def _wanted(self) -> tuple[list[Unit], list[Unit]]:
        """The units that a verdict waits for, and those that may be run in case they are needed."""
        due: list[Unit] = []
        spare: list[tuple[int, Unit]] = []
        for place, entry in enumerate(self._field):
            if isinstance(entry.runner, str):
                continue
            done, out = self._progress(entry.runner)
            # Until there is a best, the first runner is it, and the others wait for it.
            needed = done + 1 if self._best else 1 if place else self.n_laps
            for number, lap in enumerate(() if out else entry.runner.laps.values()):
                for unit in filter(self.ledger.wants, lap):
                    if number < needed:
                        due.append(unit)
                    else:
                        spare.append((number - 2 * done, unit))
        return due, [unit for _, unit in sorted(spare, key=lambda pair: pair[0])]

    def _settle(self, number: int) -> FrozenTrial | None:
        """The oldest trial in the field, if its verdict is in."""
        entry, before = self._field[0], self._best
        runner, attrs, scores = entry.runner, dict(entry.proposal.user_attrs), {}
        laps, out = (0, False) if isinstance(runner, str) else self._progress(runner)
        state = TrialState.PRUNED if out else TrialState.COMPLETE
        if isinstance(runner, str):
            state, attrs["error"] = TrialState.FAIL, runner
        elif not out and runner.plan in self.ledger.failed:
            state, attrs["error"] = TrialState.FAIL, self.ledger.failed[runner.plan][1].cause
        elif not out and laps < self.n_laps:
            return None
        else:
            scores = {k - 1: self._estimate(runner, k) for k in range(1, laps + 1)}
            if isnan(scores[laps - 1]):
                state, attrs["error"], scores = TrialState.FAIL, "Its score is undefined.", {}
            elif not out and (not self._best or self._whole(runner).beats(self._whole(self._best))):
                self._best = runner
        del self._field[0]
        self._forget([runner, before])
        trial = create_trial(
            state=state,
            value=scores.get(laps - 1),
            params=entry.proposal.params,
            distributions=entry.proposal.distributions,
            intermediate_values=scores,
            user_attrs=attrs,
        )
        trial.number, trial.datetime_start = number, entry.began
        return trial

    def _forget(self, runners: Sequence[Runner | str | None]) -> None:
        """Free the fits of those that are neither the best nor still in the field."""
        racing = [self._best, *(entry.runner for entry in self._field)]
        for runner in runners:
            if isinstance(runner, Runner):
                self.ledger.forget(runner.plan, [r.plan for r in racing if isinstance(r, Runner)])

    def _whole(self, runner: Runner) -> Standing:
        return self._standing(runner, range(self.n_laps))

    def _estimate(self, runner: Runner, laps: int) -> float:
        """Its score on all the folds, if its gap to the best stays as it is after ``laps``."""
        own = self._standing(runner, runner.first(laps)).score
        if self._best is None or laps == self.n_laps:
            return own
        gap = own - self._standing(self._best, runner.first(laps)).score
        return self._whole(self._best).score + gap
