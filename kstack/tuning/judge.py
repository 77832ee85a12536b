"""How a trial stands after some of its folds, alone or in a blend, and whether it is beaten."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kstack.combiners.job import plan_jobs
from kstack.combiners.weights import BestWeights
from kstack.engine.assemble import Harvest, assemble
from kstack.engine.member import MemberPlan
from kstack.problem.folds import Folds
from kstack.problem.inputs import Inputs
from kstack.problem.job import Fit
from kstack.problem.predictions import Predictions, common_rows
from kstack.problem.types import Array, Rows

#: The rows seen so far are dealt into this many hands. Two trials' scores on each hand make
#: pairs, which gives any metric a standard error after one fold.
_HANDS = 16
#: A trial goes on while it trails by less than this many standard errors. The best of many
#: trials is seldom beaten, so one that trails at all is likelier still to lose than this says.
_DOUBT = 0.25


@dataclass(frozen=True, eq=False)
class Standing:
    """Predictions for the rows of some folds."""

    predictions: Predictions
    #: The share of the folds that is still to come.
    to_come: float

    @property
    def score(self) -> float:
        return self.predictions.score

    @property
    def sign(self) -> int:
        return 1 if self.predictions.problem.metric.greater_is_better else -1

    def beats(self, other: "Standing") -> bool:
        return bool(self.sign * self.score > self.sign * other.score)

    def is_behind(self, best: "Standing") -> bool:
        """Whether the folds to come are unlikely to make up for its deficit on the same rows."""
        if np.isnan(best.score) or self.beats(best):
            return False
        gaps = self._by_hand - best._by_hand
        if len(gaps := gaps[np.isfinite(gaps)]) < 3:
            return bool(np.isnan(self.score))
        error = gaps.std(ddof=1) * np.sqrt(self.to_come / len(gaps))
        return not abs(self.score - best.score) < _DOUBT * error

    @cached_property
    def _by_hand(self) -> Array:
        return np.array([self.predictions.score_on(rows) for rows in _hands(self.predictions)])


def _hands(predictions: Predictions) -> list[Rows]:
    """Rows that depend on each other stay together, and otherwise each class is shared out."""
    problem, rows = predictions.problem, np.flatnonzero(predictions.covered)
    if predictions.folds.forward:
        return np.array_split(predictions.folds.in_time_order(rows), _HANDS)
    if problem.groups is not None:
        hand = np.unique(problem.groups[rows], return_inverse=True)[1] % _HANDS
        return [rows[hand == k] for k in range(_HANDS)]
    if problem.strata is not None:
        rows = rows[problem.strata[rows].argsort(kind="stable")]
    return [rows[k::_HANDS] for k in range(_HANDS)]


@dataclass(frozen=True)
class Judge:
    """Scores trials on a level. With ``partners``, a trial counts for its blend with them."""

    inputs: Inputs
    partners: Sequence[Predictions] = ()

    def alone(
        self, plan: MemberPlan, fits: Mapping[str, Fit], splits: Sequence[int]
    ) -> Predictions:
        whole, splits = self.inputs.folds, sorted(splits)
        inputs = replace(self.inputs, folds=replace(whole, splits=tuple(whole[k] for k in splits)))
        return assemble(plan.name, plan.harvests(fits, splits), inputs, fitted=True, notes=())

    def standing(
        self, plan: MemberPlan, fits: Mapping[str, Fit], splits: Sequence[int]
    ) -> Standing:
        own = self.alone(plan, fits, splits)
        if self.partners:
            own = replace(blend([*self.partners, own], BestWeights()), folds=own.folds)
        return Standing(own, 1 - len(splits) / len(self.inputs.folds))


def blend(members: Sequence[Predictions], combiner: BestWeights) -> Predictions:
    """The members' blend on the rows that all cover. So few weights need no folds of their own."""
    rows, problem = np.flatnonzero(common_rows(members)), replace(members[0].problem, X_test=None)
    below = [replace(member, test=None) for member in members]
    inputs = Inputs(problem, Folds(((rows, rows),), problem.n_rows), below)
    harvests = [
        Harvest(job, [[job.fit(rows, rows, 0, 0, 1, ())]], ())
        for job in plan_jobs(combiner, inputs)
    ]
    return assemble("blend", harvests, inputs, fitted=True, notes=())
