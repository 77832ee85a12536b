"""Fitting a booster on one fold, with or without early stopping, whatever its library."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from kstack._typing import Array, Encoding, FitInfo, Rows, Subset, Table
from kstack.data.tables import take_subset
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.base import FoldContext
from kstack.members.boosters import Booster, Training
from kstack.members.early_stopping import (
    HOLDOUT_SHARES,
    Stopper,
    StopperOptions,
    validation_halves,
)
from kstack.members.estimator import EstimatorWrapper, is_per_row, without_step_prefixes
from kstack.members.introspection import last_step
from kstack.members.offsets import from_margins, link_of
from kstack.members.preprocessing import learn_preparation
from kstack.members.stopped_fits import StopsEarly
from kstack.messages import some


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedBooster(StopsEarly):
    """A `Model` on one target, whose estimator is a booster or a pipeline that ends in one."""

    booster: Booster

    def version_names(self, train: Rows, valid: Rows) -> Iterable[str]:
        yield from super().version_names(train, valid)
        yield from self._option_version_names
        if not self.spec.patience:
            return
        cross = self._supports_two_eval_sets
        halves = validation_halves(valid, self.groups) if cross else ()
        if self.forward or (cross and not halves):
            yield "stopping on training rows"
            return
        eval_sets = halves or self._hold_out(train, HOLDOUT_SHARES[0]).eval_sets
        if not all(map(self._can_score, eval_sets)):
            yield "stopping on a single class"

    def _new_model(
        self, fold: FoldContext, eval_sets: Sequence[Rows] = (), stopper: Stopper | None = None
    ) -> "BoosterWrapper":
        estimator = self._clone(fold)
        if rounds := self._fixed_rounds(fold):
            stopped = [info for info in fold.upstream if "rounds" in info]
            self.booster.fix_rounds(last_step(estimator), rounds, stopped)
        return BoosterWrapper(
            estimator,
            self.target.without_rows(),
            self.spec.encode,
            booster=self.booster,
            threads=fold.n_threads,
            eval_sets=[self._subset(rows) for rows in eval_sets],
            stopper=stopper,
        )

    @property
    def _max_rounds(self) -> int:
        return self.booster.rounds(self._last)

    @property
    def _supports_two_eval_sets(self) -> bool:
        return self.booster.supports_two_eval_sets(self._last)

    @property
    def _stopper_options(self) -> StopperOptions:
        return self.booster.stopper_options(self._last, without_step_prefixes(self.spec.fit_params))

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
        encode: Encoding | None,
        *,
        booster: Booster,
        threads: int,
        eval_sets: Sequence[Subset],
        stopper: Stopper | None,
    ) -> None:
        super().__init__(estimator, target, encode)
        self.booster = booster
        self.threads = threads
        self.eval_sets = eval_sets
        self.stopper = stopper

    def fit(self, train: Subset, fit_params: dict[str, Any]) -> None:
        train, fit_params = self._last_step_inputs(train, fit_params)
        X, y = train.X, train.y
        columns = list(X.columns) if isinstance(X, pd.DataFrame) else range(X.shape[1])
        input_tags = self.booster.input_tags(self.last, columns, fit_params)
        self.preparation = learn_preparation(X, input_tags)
        self._rename_columns_in_options(fit_params, self.preparation.names)
        if self.response.has_classes:
            y = self._number_classes(y, fit_params)
            self._relabel_options()
        eval_sets = [self._for_library(self._encode_eval_set(part)) for part in self.eval_sets]
        self.eval_sets = ()  # The model may be kept, and must not hold rows.
        if self.response.ranks and train.groups is not None:
            order = train.groups.argsort(kind="stable")
            fit_params |= {k: v[order] for k, v in fit_params.items() if is_per_row(v, len(y))}
        train = self._for_library(train._replace(X=self.preparation(X), y=y))
        self.booster.fit(self.last, Training(train, fit_params, eval_sets, self.stopper))
        self._read_classes()

    def info(self) -> FitInfo:
        return self.booster.info(self.last)

    def _call_response(self, X: Table, offset: Array | None, rounds: int | None) -> Any:
        if offset is None:
            return self.booster.predict(self.last, self.response.method, X, rounds, self.threads)
        margins = self.booster.margins(self.last, X, self._of_classes(offset), rounds, self.threads)
        return from_margins(margins, link_of(self.last), self.target)

    def _for_library(self, part: Subset) -> Subset:
        """Some rows with an offset for the fold's classes, and by query for a ranker."""
        if part.offset is not None:
            part = part._replace(offset=self._of_classes(part.offset))
        if not self.response.ranks or part.groups is None:
            return part._replace(groups=None)
        return take_subset(part, part.groups.argsort(kind="stable"))

    def _of_classes(self, offset: Array) -> Array:
        """An offset with the margins that the library has for the fold's classes."""
        if not self.response.has_classes:
            return offset
        if offset.ndim == 1:
            offset = np.column_stack([np.zeros(len(offset)), offset])
        offset = offset[:, self.codes]
        if len(self.codes) == 2 and not self.booster.is_softmax(self.last):
            return offset[:, 1] - offset[:, 0]
        return offset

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
        y, weights = eval_set.y, eval_set.weights
        if self.response.has_classes:
            y = pd.Index(self.codes).get_indexer(pd.Index(self.target.codes(y)))
            unseen = y < 0
            if unseen.any() and not unseen.all():
                # A class that the training part lacks cannot be scored.
                weights = np.where(unseen, 0.0, 1.0 if weights is None else weights)
            y = np.maximum(y, 0)
        return eval_set._replace(X=self._transform(eval_set.X), y=y, weights=weights)


def _renamed(option: object, names: Mapping[Hashable, str]) -> object:
    """An option with each column name in it replaced, however deeply it is nested."""
    if isinstance(option, dict):
        return {_renamed(name, names): value for name, value in option.items()}
    if isinstance(option, pd.Index | np.ndarray):
        option = option.tolist()
    if isinstance(option, list | tuple):
        return type(option)(_renamed(item, names) for item in option)
    return names.get(option, option) if isinstance(option, str) else option
