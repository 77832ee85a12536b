"""Fitting a booster on one fold, with or without early stopping, whatever its library."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from kstack._typing import Array, FitInfo, Rows, Subset, Table
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.base import Fold, FoldResult
from kstack.members.boosters import Booster, Training
from kstack.members.early_stopping import (
    HOLDOUT_SHARES,
    Stopper,
    StoppingSplit,
    hold_out,
    stopping_split,
    validation_halves,
)
from kstack.members.estimator import EstimatorWrapper, PreparedEstimator, without_step_prefixes
from kstack.members.introspection import last_step
from kstack.members.preprocessing import learn_preparation
from kstack.messages import some


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedBooster(PreparedEstimator):
    """A `Model` on one target, whose estimator is a booster or a pipeline that ends in one."""

    booster: Booster

    def version_names(self, train: Rows, valid: Rows) -> Iterable[str]:
        yield from super().version_names(train, valid)
        yield from self._option_version_names
        if not self.spec.patience:
            return
        cross = self.booster.supports_two_eval_sets(self._last)
        halves = validation_halves(valid, self.groups) if cross else ()
        if self.forward or (cross and not halves):
            yield "stopping on training rows"
            return
        eval_sets = halves or self._hold_out(train, HOLDOUT_SHARES[0]).eval_sets
        if not all(map(self._can_score, eval_sets)):
            yield "stopping on a single class"

    def _new_model(
        self, fold: Fold, eval_sets: Sequence[Rows] = (), stopper: Stopper | None = None
    ) -> "BoosterWrapper":
        """An unfitted copy. It trains for as long as any early-stopped ``upstream`` fits did."""
        estimator = self._clone(fold)
        if stopped := [info for info in fold.upstream if "rounds" in info]:
            self.booster.fix_rounds(last_step(estimator), stopped)
        return BoosterWrapper(
            estimator,
            self._target_without_y(),
            booster=self.booster,
            threads=fold.n_threads,
            eval_sets=[self._subset(rows) for rows in eval_sets],
            stopper=stopper,
        )

    def _fit_with_early_stopping(self, fold: Fold) -> FoldResult | None:
        if not self.spec.patience or fold.index is None:
            return None  # A refit takes its number of rounds from the folds.
        cross = self.booster.supports_two_eval_sets(self._last)
        split = stopping_split(
            fold.train, fold.valid, self.groups, forward=self.forward, cross=cross, times=self.times
        )
        if len(split.eval_sets) == 2:
            return self._fit_on_halves(fold, split)
        info: FitInfo = {}
        if holdout := self._usable_holdout(fold.train, HOLDOUT_SHARES):
            model, stopper, info = self._fit_until_stopped(fold, holdout)
            if not (cross or self.forward):
                return self._predict(model, fold, info=info, rounds=stopper.start + info["rounds"])
        # The holdout has only set the number of rounds, and the fold learns from all its rows.
        model = self._new_model(replace(fold, upstream=[info]))
        model.fit(replace(fold), self._fit_params(fold))
        return self._predict(model, fold, info=info)

    def _fit_on_halves(self, fold: Fold, split: StoppingSplit) -> FoldResult:
        """Stop on both halves of the validation rows, and predict each at the other's round."""
        # A half with a single class cannot pick a round. Training rows pick one in its place,
        # since the other half must not be predicted at the round that it picked itself.
        fixed = {}
        if unusable := [k for k, rows in enumerate(split.eval_sets) if not self._can_score(rows)]:
            fixed = dict.fromkeys(unusable, self._rounds_from_holdout(fold))
        model, stopper, info = self._fit_until_stopped(fold, split, fixed)

        first_rows, second_rows = split.eval_sets
        first_best, second_best = stopper.best
        first = model.predict(self.take(first_rows), stopper.start + second_best)
        second = model.predict(self.take(second_rows), stopper.start + first_best)
        values = np.empty((len(fold.valid), *first.values.shape[1:]), first.values.dtype)
        values[np.isin(fold.valid, first_rows)] = first.values
        values[np.isin(fold.valid, second_rows)] = second.values
        valid, rounds = first._replace(values=values), stopper.start + info["rounds"]
        return self._predict(model, fold, info=info, rounds=rounds, valid=valid)

    def _rounds_from_holdout(self, fold: Fold) -> int:
        """The best round on training rows that are set aside, or the last if none can be."""
        holdout = self._usable_holdout(fold.train, HOLDOUT_SHARES[1:])
        if holdout is None:
            return self.booster.rounds(self._last)
        _, stopper, _ = self._fit_until_stopped(fold, holdout)
        return stopper.best_overall()

    def _fit_until_stopped(
        self, fold: Fold, split: StoppingSplit, fixed: Mapping[int, int] | None = None
    ) -> tuple["BoosterWrapper", Stopper, FitInfo]:
        """Return the fitted model, its stopper, and what a refit needs to know."""
        assert self.spec.patience is not None
        sizes = [
            len(rows) if self.weights is None else self.weights[rows].sum()
            for rows in split.eval_sets
        ]
        fit_params = without_step_prefixes(self.spec.fit_params)
        options = self.booster.stopper_options(self._last, fit_params)
        stopper = Stopper(self.spec.patience, sizes, fixed=fixed, **options)
        fold = replace(fold, train=split.train)
        model = self._new_model(fold, split.eval_sets, stopper).fit(fold, self._fit_params(fold))
        return model, stopper, {"rounds": stopper.best_overall(), **self.booster.info(model.last)}

    def _usable_holdout(self, train: Rows, shares: Sequence[float]) -> StoppingSplit | None:
        """The first holdout that can score a fit, and that leaves something to learn."""
        for share in shares:
            split = self._hold_out(train, share)
            learnable = len(split.train) > 0 and not self._is_constant(split.train)
            if learnable and self._can_score(split.eval_sets[0]):
                return split
        return None

    def _hold_out(self, train: Rows, share: float) -> StoppingSplit:
        return hold_out(train, share, self.groups, forward=self.forward, times=self.times)

    def _can_score(self, rows: Rows) -> bool:
        """Whether a loss on some rows is informative, which it is not on a single class."""
        if self.target.task == "regression" and not self._response.classifies:
            return True
        if self.weights is not None:
            rows = rows[self.weights[rows] > 0]
        y = self.target.y[rows]
        return bool((y != y[:1]).any())

    @property
    def _last(self) -> BaseEstimator:
        """The user's unfitted booster."""
        return last_step(self.spec.estimator)

    @cached_property
    def _option_version_names(self) -> set[str]:
        fit_params = without_step_prefixes(self.spec.fit_params)
        return set(
            self.booster.version_names(self._last, fit_params, stops=bool(self.spec.patience))
        )


class BoosterWrapper(EstimatorWrapper):
    """Fits a booster through its library's adapter. A ``stopper`` stops it on ``eval_sets``."""

    def __init__(
        self,
        estimator: BaseEstimator,
        target: Target,
        *,
        booster: Booster,
        threads: int,
        eval_sets: Sequence[Subset],
        stopper: Stopper | None,
    ) -> None:
        super().__init__(estimator, target)
        self.booster = booster
        self.threads = threads
        self.eval_sets = eval_sets
        self.stopper = stopper

    def fit(self, fold: Fold, fit_params: dict[str, Any]) -> Self:
        (X, y, weights), fit_params = self._last_step_inputs(fold, fit_params)
        columns = list(X.columns) if isinstance(X, pd.DataFrame) else range(X.shape[1])
        input_tags = self.booster.input_tags(self.last, columns, fit_params)
        self.preparation = learn_preparation(X, input_tags)
        self._rename_columns_in_options(fit_params, self.preparation.names)
        if self.response.classifies:
            y = self._number_classes(y, fit_params)
            self._relabel_options()
        eval_sets = [self._encode_eval_set(eval_set) for eval_set in self.eval_sets]
        self.eval_sets = ()  # The model may be kept, and must not hold rows.
        train = Subset(self.preparation(X), y, weights)
        self.booster.fit(self.last, Training(train, fit_params, eval_sets, self.stopper))
        self._read_classes()
        return self

    def _call_response(self, X: Table, rounds: int | None) -> Any:
        return self.booster.predict(self.last, self.response.method, X, rounds, self.threads)

    def _rename_columns_in_options(
        self, fit_params: dict[str, Any], names: Mapping[Hashable, str]
    ) -> None:
        """Replace the user's column names by those that the booster sees."""
        params = self.booster.params(self.last)
        for option in self.booster.column_options:
            if option in fit_params:
                fit_params[option] = _renamed(fit_params[option], names)
            elif params.get(option) is not None:
                self.last.set_params(**{option: _renamed(params[option], names)})

    def _number_classes(self, y: Array, fit_params: Mapping[str, object]) -> Array:
        """Number the fold's classes from 0, and return ``y`` in those numbers."""
        # In the target's order, so that options and metrics mean its positive class. A warm start
        # has its classes in the order of their labels.
        if fit_params.get(self.booster.warm_start_name) is None:
            order = self.codes.argsort()
            self.classes, self.codes = self.classes[order], self.codes[order]
        numbers = pd.Index(self.classes).get_indexer(pd.Index(y))
        self.classes = np.arange(len(self.codes))
        return numbers

    def _relabel_options(self) -> None:
        """Replace the user's labels by those numbers, in options such as ``class_weight``."""
        labels = self.target.labels.tolist()
        codes = dict.fromkeys(labels) | {labels[code]: k for k, code in enumerate(self.codes)}
        try:
            self.booster.relabel(self.last, codes)
        except KeyError as error:
            raise KstackError(
                f"Its class weights name {error}, and the target's labels are {some(labels)}."
            ) from error

    def _encode_eval_set(self, eval_set: Subset) -> Subset:
        X, y, weights = eval_set
        if self.response.classifies:
            y = pd.Index(self.codes).get_indexer(pd.Index(self.target.codes(y)))
            unseen = y < 0
            if unseen.any() and not unseen.all():
                # A class that the training part lacks cannot be scored.
                weights = np.where(unseen, 0.0, 1.0 if weights is None else weights)
            y = np.maximum(y, 0)
        return Subset(self._transform(X), y, weights)


def _renamed(option: object, names: Mapping[Hashable, str]) -> object:
    """An option with each column name in it replaced, however deeply it is nested."""
    if isinstance(option, dict):
        return {_renamed(name, names): value for name, value in option.items()}
    if isinstance(option, pd.Index | np.ndarray):
        option = option.tolist()
    if isinstance(option, list | tuple):
        return type(option)(_renamed(item, names) for item in option)
    return names.get(option, option) if isinstance(option, str) else option
