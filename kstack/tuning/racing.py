"""Racing: trials run fold by fold, and one that trails the best is pruned.

Folds run in whatever order keeps the cores busy. Decisions do not: each trial is decided after the
one before it, against the best so far, on its folds in order. So a study is the same on any number
of cores, and after any kill.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from math import inf, isnan

import numpy as np
from optuna.trial import FrozenTrial, TrialState, create_trial

from kstack._typing import Array, Rows
from kstack.combiners.base import Combiner
from kstack.combiners.weights import BestWeights
from kstack.engine.levels import prepare_member, prepare_splits
from kstack.engine.results import aggregate
from kstack.engine.runner import LongestFirst, Policy, Runner
from kstack.engine.tasks import MemberTasks, Task
from kstack.exceptions import KstackError
from kstack.members.base import LevelData
from kstack.members.combiner import blend
from kstack.members.model import Model
from kstack.members.parameters import with_params
from kstack.scoring.predictions import Predictions, paired_standard_error
from kstack.tuning.sampling import Proposal, Sampler, n_known_trials

#: The number of blocks for the paired standard error, which any metric then has after one fold.
_N_BLOCKS = 16
#: A trial goes on while it trails by less than this many standard errors. The best of many
#: trials is seldom beaten, so one that trails at all is likelier still to lose than this says.
_Z_THRESHOLD = 0.25


@dataclass(frozen=True, eq=False)
class IntermediateValue:
    """How a trial scores on the rows of some of its folds."""

    predictions: Predictions
    #: The share of the folds that is still to come.
    remaining: float

    @property
    def score(self) -> float:
        return self.predictions.score

    def beats(self, other: "IntermediateValue") -> bool:
        sign = self.predictions.dataset.metric.sign
        return bool(sign * self.score > sign * other.score)

    def should_prune(self, best: "IntermediateValue") -> bool:
        """Whether the folds to come are unlikely to make up for its deficit on the same rows."""
        if isnan(best.score) or self.beats(best):
            return False
        error = paired_standard_error(self.block_scores, best.block_scores)
        if isnan(error):
            return isnan(self.score)
        return not abs(self.score - best.score) < _Z_THRESHOLD * error * self.remaining**0.5

    @cached_property
    def block_scores(self) -> Array:
        return np.array([self.predictions.score_on(rows) for rows in _blocks(self.predictions)])


def _blocks(predictions: Predictions) -> list[Rows]:
    """Rows that depend on each other stay together, and otherwise each class is shared out."""
    dataset, rows = predictions.dataset, np.flatnonzero(predictions.covered)
    if predictions.folds.forward:
        return np.array_split(predictions.folds.in_time_order(rows), _N_BLOCKS)
    if dataset.groups is not None:
        block = np.unique(dataset.groups[rows], return_inverse=True)[1] % _N_BLOCKS
        return [rows[block == k] for k in range(_N_BLOCKS)]
    if dataset.strata is not None:
        rows = rows[dataset.strata[rows].argsort(kind="stable")]
    return [rows[k::_N_BLOCKS] for k in range(_N_BLOCKS)]


@dataclass(eq=False)
class Candidate:
    """One setting of the member."""

    member: Model | Combiner
    tasks: MemberTasks
    #: The tasks of each split, in the order in which it runs the splits.
    by_split: Mapping[int, Sequence[Task]]
    values: dict[frozenset[int], IntermediateValue] = field(default_factory=dict)

    def first_splits(self, n_folds: int) -> list[int]:
        return list(self.by_split)[:n_folds]


@dataclass(frozen=True)
class Objective:
    """Makes and scores settings of a member. Each is scored in a blend with any ``partners``."""

    name: str
    member: Model | Combiner
    level: LevelData
    runner: Runner
    partners: Sequence[Predictions] = ()

    @property
    def n_folds(self) -> int:
        return len(self.level.folds)

    def tasks(self, member: Model | Combiner) -> MemberTasks:
        """A setting's tasks. Only its folds are scored, so it has no refit."""
        prepared = prepare_member(self.name, member, self.level)
        prepared = [replace(one, refit=False) for one in prepared]
        by_split = prepare_splits(self.name, member, self.level)
        folds, context = self.level.folds, self.runner.context
        return MemberTasks(self.name, prepared, folds, context, by_split=by_split)

    def candidate(self, params: Mapping[str, object], number: int = 0) -> Candidate:
        """A trial's setting, with what the cache has of it.

        Trials start on different splits. If all had to lead on the same one, each best would be
        luckier there than the last, until nothing could pass it.
        """
        member = with_params(self.member, params)
        tasks = self.tasks(member)
        self.runner.add([tasks])
        order = [(number + k) % self.n_folds for k in range(self.n_folds)]
        by_split = {k: [task for task in tasks.tasks if task.index == k] for k in order}
        return Candidate(member, tasks, by_split)

    def complete(self, candidates: Sequence[Candidate], n_folds: int) -> list[Candidate]:
        """Run some candidates on their first few splits, and return those that did not fail."""
        tasks = [
            t for one in candidates for k in one.first_splits(n_folds) for t in one.by_split[k]
        ]
        self.runner.run(LongestFirst(self.runner, tasks), self.name)
        return [one for one in candidates if one.tasks not in self.runner.failures]

    def predictions(self, candidate: Candidate, splits: Iterable[int]) -> Predictions:
        """A candidate's own predictions for the rows of some splits."""
        tasks = candidate.tasks
        return aggregate(tasks, self.runner.results, self.level, tasks.n_seeds, sorted(splits))

    def value(self, candidate: Candidate, splits: Iterable[int]) -> IntermediateValue:
        splits = frozenset(splits)
        if splits not in candidate.values:
            predictions = self.predictions(candidate, splits)
            if self.partners:
                predictions = replace(
                    blend([*self.partners, predictions], BestWeights()), folds=predictions.folds
                )
            candidate.values[splits] = IntermediateValue(
                predictions, 1 - len(splits) / self.n_folds
            )
        return candidate.values[splits]


@dataclass(frozen=True, eq=False)
class _OpenTrial:
    """A trial that is not decided yet."""

    proposal: Proposal
    started: datetime
    #: None if the setting cannot run, and then ``error`` says why.
    candidate: Candidate | None
    error: str = ""


class Racing(Policy):
    """Proposes trials, runs the folds that their decisions wait for, and prunes those that trail.

    Parameters
    ----------
    objective : Objective
    sampler : Sampler
    history : list of FrozenTrial
        The trials so far.
    best : Candidate or None
        The best of them, with all its folds fitted.
    n_trials : int
        In all.
    on_trial : callable
        Gets each new trial as soon as it is decided.
    deadline : float, optional
        On ``clock``.
    clock : callable, default=time.monotonic
    """

    def __init__(
        self,
        objective: Objective,
        sampler: Sampler,
        history: Sequence[FrozenTrial],
        best: Candidate | None,
        *,
        n_trials: int,
        on_trial: Callable[[FrozenTrial], None],
        deadline: float = inf,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._objective, self._runner, self._sampler = objective, objective.runner, sampler
        self._history, self._best, self._on_trial = list(history), best, on_trial
        self._n_trials, self._deadline, self._clock = n_trials, deadline, clock
        self._n_folds = objective.n_folds
        self._open: list[_OpenTrial] = []
        self._space_is_exhausted = False

    def start(self) -> int:
        self._runner.pool.choose_backend(
            self._objective.tasks(self._objective.member).tasks,
            times=self._n_trials - len(self._history),
            seconds=self._deadline - self._clock(),
        )
        return 0  # The search has its own bar, of trials.

    def next_tasks(self) -> list[Task] | None:
        history = self._history
        # The member as given is always scored, since nothing can replace it otherwise.
        while len(history) < self._n_trials and (self._clock() < self._deadline or not history):
            if self._open and (trial := self._decide_oldest()):
                history.append(trial)
                self._on_trial(trial)
                continue
            needed, speculative = self._pending_tasks()
            if self._can_propose() and len(needed) < self._runner.pool.size:
                self._propose()
            elif self._open:
                self.timeout = max(self._deadline - self._clock(), 0) if history else inf
                return [*needed, *speculative]
            else:
                break
        return None

    def _can_propose(self) -> bool:
        number = len(self._history) + len(self._open)
        has_history = n_known_trials(number) <= len(self._history)
        return number < self._n_trials and has_history and not self._space_is_exhausted

    def _propose(self) -> None:
        """Open the next trial."""
        number = len(self._history) + len(self._open)
        if number:
            tried = [trial.params for trial in self._history]
            tried += [trial.proposal.params for trial in self._open]
            proposal = self._sampler.propose(number, self._history, tried)
        else:
            proposal = self._sampler.as_given(self._objective.member)
        if proposal is None:
            self._space_is_exhausted = True
            return
        try:
            candidate = self._objective.candidate(proposal.settings, number)
        except KstackError as error:
            self._open.append(_OpenTrial(proposal, datetime.now(), None, str(error)))
        else:
            self._open.append(_OpenTrial(proposal, datetime.now(), candidate))

    def _progress(self, candidate: Candidate) -> tuple[int, bool]:
        """How many of a candidate's folds count so far, and whether it is pruned after them."""
        for n_done, tasks in enumerate(candidate.by_split.values(), 1):
            if any(task.key not in self._runner.results for task in tasks):
                return n_done - 1, False
            if self._best and n_done < self._n_folds:
                splits = candidate.first_splits(n_done)
                value = self._objective.value(candidate, splits)
                if value.should_prune(self._objective.value(self._best, splits)):
                    return n_done, True
        return self._n_folds, False

    def _pending_tasks(self) -> tuple[list[Task], list[Task]]:
        """The tasks that a decision waits for, and those that idle cores may run in advance."""
        needed: list[Task] = []
        speculative: list[tuple[int, Task]] = []
        for position, trial in enumerate(self._open):
            if trial.candidate is None or trial.candidate.tasks in self._runner.failures:
                continue
            n_done, pruned = self._progress(trial.candidate)
            if pruned:
                continue
            n_needed = n_done + 1
            if self._best is None:  # The first trial will be the best, and the others wait for it.
                n_needed = 1 if position else self._n_folds
            for number, tasks in enumerate(trial.candidate.by_split.values()):
                for task in filter(self._runner.is_pending, tasks):
                    if number < n_needed:
                        needed.append(task)
                    else:  # The further a trial has come, the likelier its next folds are needed.
                        speculative.append((number - 2 * n_done, task))
        return needed, [task for _, task in sorted(speculative, key=lambda pair: pair[0])]

    def _decide_oldest(self) -> FrozenTrial | None:
        """Close the oldest open trial, if it has been pruned, has failed or is complete."""
        trial, previous_best = self._open[0], self._best
        candidate, error, scores = trial.candidate, trial.error, list[float]()
        n_done, pruned = (0, False) if candidate is None else self._progress(candidate)
        if candidate and (pruned or n_done == self._n_folds):
            scores = [self._estimate(candidate, n) for n in range(1, n_done + 1)]
            if isnan(scores[-1]):
                error, scores = "Its score is undefined.", []
            elif not pruned and self._beats_best(candidate):
                self._best = candidate
        elif candidate and candidate.tasks in self._runner.failures:
            error = self._runner.failures[candidate.tasks][1].cause
        elif candidate:
            return None
        del self._open[0]
        self._forget([candidate, previous_best])

        state = TrialState.PRUNED if pruned else TrialState.COMPLETE
        decided = create_trial(
            state=state if scores else TrialState.FAIL,
            value=scores[-1] if scores else None,
            params=trial.proposal.params,
            distributions=trial.proposal.distributions,
            intermediate_values=dict(enumerate(scores)),
            user_attrs=trial.proposal.user_attrs | ({} if scores else {"error": error}),
        )
        decided.number, decided.datetime_start = len(self._history), trial.started
        return decided

    def _beats_best(self, candidate: Candidate) -> bool:
        return self._best is None or self._final(candidate).beats(self._final(self._best))

    def _final(self, candidate: Candidate) -> IntermediateValue:
        return self._objective.value(candidate, range(self._n_folds))

    def _estimate(self, candidate: Candidate, n_done: int) -> float:
        """Its score on all the folds, if its gap to the best stays as it is after ``n_done``."""
        splits = candidate.first_splits(n_done)
        score = self._objective.value(candidate, splits).score
        if self._best is None or n_done == self._n_folds:
            return score
        gap = score - self._objective.value(self._best, splits).score
        return self._final(self._best).score + gap

    def _forget(self, candidates: Sequence[Candidate | None]) -> None:
        """Free the results of those that are neither the best nor still open."""
        racing = [self._best, *(trial.candidate for trial in self._open)]
        for candidate in filter(None, candidates):
            self._runner.forget(candidate.tasks, [one.tasks for one in filter(None, racing)])
