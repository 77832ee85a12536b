"""One fit of a `Model`: which rows it learns from, and at which round each row is predicted."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kstack.models import settings
from kstack.models.anatomy import fresh, last_step, package_of, parts
from kstack.models.boosters import booster_for
from kstack.models.learner import BoosterLearner, Learner, takes_raw_table
from kstack.models.outputs import Lesson
from kstack.models.stopping import Stopper, Watch, plan_watch
from kstack.problem.job import Fit, Job
from kstack.problem.tables import append_rows, take
from kstack.problem.types import Array, Kind, Part, Rows, Table


@dataclass(frozen=True)
class Recipe:
    """An unfitted estimator, and the options of its `Model` that act inside a fit."""

    estimator: Any
    fit_params: Mapping[str, Any]
    patience: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatorJob(Job):
    """A `Model` on one target."""

    recipe: Recipe
    X: Table
    X_test: Table | None
    extra: tuple[Table, Array] | None
    #: None unless early stopping uses them.
    groups: Rows | None
    forward: bool
    times: Rows | None

    def data(self) -> Sequence[Any]:
        forward = self.forward and self.recipe.patience is not None
        # The exact dtypes matter only to an estimator that is handed the frame as it is.
        raw = isinstance(self.X, pd.DataFrame) and takes_raw_table(self.recipe.estimator)
        dtypes = [str(dtype) for dtype in self.X.dtypes] if raw else None
        return self.X, self.X_test, self.extra, self.groups, forward, self.times, dtypes

    def kinds(self, train: Rows, valid: Rows) -> Iterable[str]:
        return self._kinds

    @cached_property
    def _kinds(self) -> set[str]:
        kinds = {"estimators"}
        for part in parts(self.recipe.estimator):
            if booster := booster_for(part):
                kinds.add(booster.library)
            elif package_of(part) == "kstack":
                kinds.add("the recipe's steps")
        return kinds

    def expected_kind(self) -> Kind:
        return Lesson.of(last_step(self.recipe.estimator), self.target).expected_kind()

    def seeds(self, seed: int, repeat: int) -> Sequence[Any]:
        return [value for *_, value in settings.plan_seeds(self.recipe.estimator, seed, repeat)]

    def cost(self, n_rows: int) -> float:
        outputs = len(self.target.labels) if self.target.task == "multiclass" else 1
        return settings.guess_seconds(self.recipe.estimator, n_rows, self.X.shape[1], outputs)

    def table_bytes(self) -> int:
        dense = isinstance(self.X, pd.DataFrame) and not takes_raw_table(self.recipe.estimator)
        return int(4 * self.X.size) if dense else 0

    @cached_property
    def gains_from_threads(self) -> bool:
        return settings.gains_from_threads(self.recipe.estimator)

    @cached_property
    def suits_threads(self) -> bool:
        return settings.suits_threads(self.recipe.estimator)

    @cached_property
    def gpus(self) -> Sequence[int] | None:
        return settings.gpus_of(self.recipe.estimator)

    def fit(
        self,
        train: Rows,
        valid: Rows,
        seed: int,
        repeat: int,
        threads: int,
        folds: Sequence[dict[str, Any]],
    ) -> Fit:
        estimator = fresh(self.recipe.estimator)
        settings.configure(estimator, seed, repeat, threads)
        last = last_step(estimator)
        booster, watch, stopper = booster_for(last), Watch(train, ()), None
        if booster and self.recipe.patience:
            booster.clear(last, booster.patience_names)
            if folds:
                booster.pin(last, folds)
            else:
                cross = booster.can_watch_two(last)
                watch = plan_watch(
                    train, valid, self.groups, forward=self.forward, cross=cross, times=self.times
                )
                sizes = [
                    len(r) if self.weights is None else self.weights[r].sum() for r in watch.sets
                ]
                stopper = Stopper(self.recipe.patience, sizes)

        bare = replace(self.target, y=self.target.y[:0].copy())  # A kept model holds no labels.
        learner = Learner(estimator, bare)
        if booster:
            watched = [self._part(rows) for rows in watch.sets]
            learner = BoosterLearner(estimator, bare, booster, threads, watched, stopper)
        learner.fit(*self._training_part(watch.train))

        details: dict[str, Any] = {}
        if booster and stopper:
            details = {"rounds": stopper.best_overall(), **booster.details(last)}
        pieces = [(valid, details.get("rounds"))] if len(valid) else []
        if stopper and len(watch.sets) == 2:
            # Each half is predicted at the round that the other half picked.
            pieces = list(zip(watch.sets, stopper.best[::-1], strict=True))
        answers = [learner.predict(take(self.X, rows), rounds) for rows, rounds in pieces]
        if self.X_test is not None:
            # A copy, since an estimator may edit the table that it is given.
            answers.append(learner.predict(self.X_test.copy(), details.get("rounds")))

        # A refit that is only kept for later rows has predicted none, so it is shown one.
        first, kind, threshold = (
            answers[0] if answers else learner.predict(take(self.X, train[:1]), None)
        )
        oof = np.empty((len(valid), *first.shape[1:]), first.dtype)
        for (rows, _), (values, _, _) in zip(pieces, answers, strict=False):
            oof[np.isin(valid, rows)] = values
        test = first[:0] if self.X_test is None else answers[-1][0]
        model = _Fitted(learner, details.get("rounds"))
        return Fit(oof, test, kind, threshold, details, model=model)

    def _part(self, rows: Rows) -> Part:
        weights = None if self.weights is None else self.weights[rows]
        return Part(take(self.X, rows), self._scaled(self.target.y[rows]), weights)

    def _scaled(self, y: Array) -> Array:
        return np.log1p(y) if self.log else y

    def _training_part(self, rows: Rows) -> tuple[Part, dict[str, Any]]:
        X, y, weights = self._part(rows)
        fit_params = {
            name: np.asarray(value)[rows] if is_per_row(value, len(self.target.y)) else fresh(value)
            for name, value in self.recipe.fit_params.items()
        }
        weights = fit_params.pop("sample_weight", weights)
        if self.extra is not None:
            more, more_y = self.extra
            X, y = append_rows(X, more), np.concatenate([y, self._scaled(more_y)])
            weights = None if weights is None else np.concatenate([weights, np.ones(len(more_y))])
        return Part(X, y, weights), fit_params


@dataclass(frozen=True)
class _Fitted:
    learner: Learner
    rounds: int | None

    def __call__(self, X: Table) -> Array:
        return self.learner.predict(X.copy(), self.rounds)[0]


def is_per_row(value: Any, n_rows: int) -> bool:
    """Whether a fit parameter holds one entry for each training row."""
    return isinstance(value, list | np.ndarray | pd.Series | pd.DataFrame) and len(value) == n_rows
