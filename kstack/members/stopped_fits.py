"""The fits that early stopping makes on one fold, for boosters and generators alike."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kstack._typing import FitInfo, Rows
from kstack.members.base import FoldContext, FoldResult
from kstack.members.early_stopping import (
    HOLDOUT_SHARES,
    Stopper,
    StopperOptions,
    StoppingSplit,
    hold_out,
    stopping_split,
)
from kstack.members.estimator import PreparedEstimator, Wrapper


@dataclass(frozen=True, eq=False, kw_only=True)
class StopsEarly(PreparedEstimator):
    """A `Model` that trains in rounds, and is stopped early if its ``spec`` has a patience."""

    @abstractmethod
    def _new_model(
        self, fold: FoldContext, eval_sets: Sequence[Rows] = (), stopper: Stopper | None = None
    ) -> Wrapper:
        """An unfitted model, which trains until ``stopper`` stops it, or for `_fixed_rounds`."""

    @property
    @abstractmethod
    def _max_rounds(self) -> int:
        """How long it trains if nothing stops it."""

    @property
    def _supports_two_eval_sets(self) -> bool:
        return True

    @property
    def _stopper_options(self) -> StopperOptions:
        return {}

    def _fixed_rounds(self, fold: FoldContext) -> int | None:
        """The rounds that follow from any stopped fits ``upstream``, and from ``refit=``."""
        factor = self.refit_factor if fold.index is None else 1
        stopped = [info["rounds"] for info in fold.upstream if "rounds" in info]
        if not stopped and factor == 1:
            return None
        rounds = sum(stopped) / len(stopped) if stopped else self._max_rounds
        return int(max(round(rounds * factor), 1))

    def _fit_with_early_stopping(self, fold: FoldContext) -> FoldResult | None:
        if not self.spec.patience or fold.index is None:
            return None  # A refit takes its number of rounds from the folds.
        cross = self._supports_two_eval_sets and self.stopping == "validation"
        split = stopping_split(
            fold.train, fold.valid, self.groups, forward=self.forward, cross=cross, times=self.times
        )
        if len(split.eval_sets) == 2:
            return self._fit_on_halves(fold, split)
        info: FitInfo = {}
        if holdout := self._usable_holdout(fold.train, HOLDOUT_SHARES):
            model, stopper, info = self._fit_until_stopped(fold, holdout)
            if self.stopping == "holdout" or not (self._supports_two_eval_sets or self.forward):
                return self._predict(model, fold, info=info, rounds=stopper.start + info["rounds"])
        # The holdout has only set the number of rounds, and the fold learns from all its rows.
        model = self._new_model(replace(fold, upstream=[info]))
        model.fit(self.training_data(fold.train), self._fit_params(fold))
        return self._predict(model, fold, info=info)

    def _fit_on_halves(self, fold: FoldContext, split: StoppingSplit) -> FoldResult:
        """Stop on both halves of the validation rows, and predict each at the other's round."""
        # A half with a single class cannot pick a round. Training rows pick one in its place,
        # since the other half must not be predicted at the round that it picked itself.
        fixed = {}
        if unusable := [k for k, rows in enumerate(split.eval_sets) if not self._can_score(rows)]:
            fixed = dict.fromkeys(unusable, self._rounds_from_holdout(fold))
        model, stopper, info = self._fit_until_stopped(fold, split, fixed)

        first_rows, second_rows = split.eval_sets
        first_best, second_best = stopper.best
        first = model.predict(self._batch(first_rows), stopper.start + second_best)
        second = model.predict(self._batch(second_rows), stopper.start + first_best)
        values = np.empty((len(fold.valid), *first.values.shape[1:]), first.values.dtype)
        values[np.isin(fold.valid, first_rows)] = first.values
        values[np.isin(fold.valid, second_rows)] = second.values
        valid, rounds = first._replace(values=values), stopper.start + info["rounds"]
        return self._predict(model, fold, info=info, rounds=rounds, valid=valid)

    def _rounds_from_holdout(self, fold: FoldContext) -> int:
        """The best round on training rows that are set aside, or the last if none can be."""
        holdout = self._usable_holdout(fold.train, HOLDOUT_SHARES[1:])
        if holdout is None:
            return self._max_rounds
        _, stopper, _ = self._fit_until_stopped(fold, holdout)
        return stopper.best_overall()

    def _fit_until_stopped(
        self, fold: FoldContext, split: StoppingSplit, fixed: Mapping[int, int] | None = None
    ) -> tuple[Wrapper, Stopper, FitInfo]:
        """Return the fitted model, its stopper, and what a refit needs to know."""
        assert self.spec.patience is not None
        eval_sets = [self.target.labelled_rows(rows) for rows in split.eval_sets]
        # The losses of a set without labels are ignored, and no library takes an empty one.
        eval_sets = [rows if len(rows) else self._learned(split.train) for rows in eval_sets]
        sizes = [
            len(rows) if self.weights is None else self.weights[rows].sum() for rows in eval_sets
        ]
        stopper = Stopper(self.spec.patience, sizes, fixed=fixed, **self._stopper_options)
        fold = replace(fold, train=split.train)
        model = self._new_model(fold, eval_sets, stopper)
        model.fit(self.training_data(fold.train), self._fit_params(fold))
        return model, stopper, {"rounds": stopper.best_overall(), **model.info()}

    def _usable_holdout(self, train: Rows, shares: Sequence[float]) -> StoppingSplit | None:
        """The first holdout that can score a fit, and that leaves something to learn."""
        for share in shares:
            split = self._hold_out(train, share)
            if not self._is_constant(split.train) and self._can_score(split.eval_sets[0]):
                return split
        return None

    def _hold_out(self, train: Rows, share: float) -> StoppingSplit:
        return hold_out(train, share, self.groups, forward=self.forward, times=self.times)

    def _can_score(self, rows: Rows) -> bool:
        """Whether a loss on some rows is informative, which it is not on a single class."""
        rows = self.target.labelled_rows(rows)
        if self.target.task == "regression" and not self.response.classifies:
            return len(rows) > 0
        if self.weights is not None:
            rows = rows[self.weights[rows] > 0]
        y = self.target.y[rows]
        return bool((y != y[:1]).any())
