"""One fit of a `Model`: which rows it learns from, and at which round each row is predicted."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from kstack.models import settings
from kstack.models.anatomy import fresh, last_step, package_of, parts
from kstack.models.boosters import booster_for
from kstack.models.boosters.base import Booster
from kstack.models.extra_rows import Ties, usable_with
from kstack.models.learner import BoosterLearner, Learner, takes_raw_table
from kstack.models.outputs import Lesson
from kstack.models.stopping import (
    HOLDOUT_SHARES,
    Stopper,
    Watch,
    hold_out,
    plan_watch,
    validation_halves,
)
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
    #: The training rows that extra rows repeat, or share a group with.
    extra_ties: Sequence[Ties] = ()
    #: None unless early stopping uses them.
    groups: Rows | None
    forward: bool
    times: Rows | None

    def data(self) -> Sequence[Any]:
        forward = self.forward and self.recipe.patience is not None
        # The exact dtypes matter only to an estimator that is handed the frame as it is.
        raw = isinstance(self.X, pd.DataFrame) and takes_raw_table(self.recipe.estimator)
        dtypes = [str(dtype) for dtype in self.X.dtypes] if raw else None
        tables = self.X, self.X_test, self.extra
        return *tables, self.groups, forward, self.times, dtypes, *self.extra_ties

    def kinds(self, train: Rows, valid: Rows) -> Iterable[str]:
        yield from self._kinds
        if self._lesson.method == "decision_function" and self._is_constant(train):
            yield "margins of a single class"
        if not (booster := self._stopped_booster):
            return
        on_cpu = booster.can_watch_two(last_step(self.recipe.estimator))
        halves = validation_halves(valid, self.groups) if on_cpu else ()
        if self.forward or (on_cpu and not halves):
            yield "stopping on training rows"
        elif not all(map(self._can_judge, halves or self._hold_out(train, HOLDOUT_SHARES[0]).sets)):
            yield "stopping on a single class"

    @cached_property
    def _kinds(self) -> set[str]:
        kinds, last = {"estimators"}, last_step(self.recipe.estimator)
        for part in parts(self.recipe.estimator):
            if booster := booster_for(part):
                kinds.add(booster.library)
            elif package_of(part) == "kstack":
                kinds.add("the recipe's steps")
        if booster := booster_for(last):
            fit_params = by_own_names(self.recipe.fit_params)
            kinds.update(booster.kinds(last, fit_params, stops=bool(self.recipe.patience)))
        if settings.depends_on_threads(self.recipe.estimator):
            kinds.add("boosters that depend on their threads")
        return kinds

    @cached_property
    def _lesson(self) -> Lesson:
        return Lesson.of(last_step(self.recipe.estimator), self.target)

    @property
    def _stopped_booster(self) -> Booster | None:
        return booster_for(last_step(self.recipe.estimator)) if self.recipe.patience else None

    def expected_kind(self) -> Kind:
        return self._lesson.expected_kind()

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
    def sets_global_threads(self) -> bool:
        return bool(settings.global_threads(self.recipe.estimator))

    @cached_property
    def gpus(self) -> Sequence[int] | None:
        return settings.gpus_of(self.recipe.estimator)

    @cached_property
    def asks_for_gpu(self) -> bool:
        return settings.gpus_of(self.recipe.estimator, automatic=False) is not None

    def fit(
        self,
        train: Rows,
        valid: Rows,
        seed: int,
        repeat: int,
        threads: int,
        folds: Sequence[dict[str, Any]],
    ) -> Fit:
        if settings.depends_on_threads(self.recipe.estimator):
            threads = 1
        learn = partial(self._learn, seed, repeat, threads)
        constant = self._is_constant(train)
        if constant and self._lesson.method == "decision_function":
            return self._constant_fit(train, valid)  # The margins of a single class mean nothing.
        try:
            with settings.holding_global_threads(self.recipe.estimator, threads):
                if self._stopped_booster and len(valid):
                    return self._stopped_fit(learn, train, valid)
                return self._predict(learn(train, pin=folds), train, valid, {})
        except Exception:
            # Each library refuses a constant target in its own way, some only when they predict.
            if constant:
                return self._constant_fit(train, valid)
            raise

    def _learn(
        self,
        seed: int,
        repeat: int,
        threads: int,
        train: Rows,
        *,
        watched: Sequence[Rows] = (),
        stopper: Stopper | None = None,
        pin: Sequence[Mapping[str, Any]] = (),
    ) -> Learner:
        """Fit a copy: stopped on the ``watched`` rows, or for as long as the fits in ``pin``."""
        estimator = fresh(self.recipe.estimator)
        settings.configure(estimator, seed, repeat, threads)
        last = last_step(estimator)
        bare = replace(self.target, y=self.target.y[:0].copy())  # A kept model holds no labels.
        learner = Learner(estimator, bare)
        if booster := booster_for(last):
            if stopped := [details for details in pin if "rounds" in details]:
                booster.pin(last, stopped)
            sets = [self._part(rows) for rows in watched]
            learner = BoosterLearner(estimator, bare, booster, threads, sets, stopper)
        learner.fit(*self._training_part(train))
        return learner

    def _stopped_fit(self, learn: Callable[..., Learner], train: Rows, valid: Rows) -> Fit:
        booster, last = self._stopped_booster, last_step(self.recipe.estimator)
        assert booster is not None
        on_cpu = booster.can_watch_two(last)
        watch = plan_watch(
            train, valid, self.groups, forward=self.forward, cross=on_cpu, times=self.times
        )
        if len(watch.sets) == 2:
            # A half with one class has no say. Training rows pick a round in its place, since the
            # other half must not be predicted at its own pick.
            fixed = {}
            if mute := [k for k, rows in enumerate(watch.sets) if not self._can_judge(rows)]:
                rounds = booster.rounds(last)
                if holdout := self._usable_holdout(train, HOLDOUT_SHARES[1:]):
                    rounds = self._stop(learn, holdout, {})[2]["rounds"]
                fixed = dict.fromkeys(mute, rounds)
            learner, stopper, details = self._stop(learn, watch, fixed)
            # Each half is predicted at the round that the other half picked.
            picks = [stopper.start + rounds for rounds in stopper.best[::-1]]
            halves = list(zip(watch.sets, picks, strict=True))
            return self._predict(
                learner, train, valid, details, stopper.start + details["rounds"], halves
            )

        if not (holdout := self._usable_holdout(train, HOLDOUT_SHARES)):
            return self._predict(learn(train), train, valid, {})
        learner, stopper, details = self._stop(learn, holdout, {})
        if on_cpu or self.forward:
            return self._predict(learn(train, pin=[details]), train, valid, details)
        return self._predict(learner, train, valid, details, stopper.start + details["rounds"])

    def _stop(
        self, learn: Callable[..., Learner], watch: Watch, fixed: Mapping[int, int]
    ) -> tuple[Learner, Stopper, dict[str, Any]]:
        """Fit with early stopping. Also return the details that a refit needs."""
        booster, last = self._stopped_booster, last_step(self.recipe.estimator)
        assert booster is not None
        assert self.recipe.patience is not None
        sizes = [len(r) if self.weights is None else self.weights[r].sum() for r in watch.sets]
        options = booster.stopper_options(last, by_own_names(self.recipe.fit_params))
        stopper = Stopper(self.recipe.patience, sizes, fixed=fixed, **options)
        learner = learn(watch.train, watched=watch.sets, stopper=stopper)
        return learner, stopper, {"rounds": stopper.best_overall(), **booster.details(learner.last)}

    def _hold_out(self, train: Rows, share: float) -> Watch:
        return hold_out(train, share, self.groups, forward=self.forward, times=self.times)

    def _usable_holdout(self, train: Rows, shares: Sequence[float]) -> Watch | None:
        """The first holdout that can judge a fit, and that leaves something to learn."""
        for share in shares:
            watch = self._hold_out(train, share)
            learnable = len(watch.train) > 0 and not self._is_constant(watch.train)
            if learnable and self._can_judge(watch.sets[0]):
                return watch
        return None

    def _can_judge(self, rows: Rows) -> bool:
        """Whether a loss on some rows says anything, which it does not on a single class."""
        if self.target.task == "regression" and not self._lesson.classifies:
            return True
        y = self.target.y[rows if self.weights is None else rows[self.weights[rows] > 0]]
        return bool((y != y[:1]).any())

    def _is_constant(self, train: Rows) -> bool:
        """Whether a fit on ``train`` sees a single value of the target."""
        y = self.target.y[train]
        if np.ptp(y) == 0 and self.extra is not None:
            y = np.concatenate([y, self._extra_for(train)[1]])
        return bool(np.ptp(y) == 0)

    def _constant_fit(self, train: Rows, valid: Rows) -> Fit:
        row, kind, threshold = self._lesson.constant(self._scaled(self.target.y[train[:1]])[0])
        oof, test = (np.repeat(row, n_rows, axis=0) for n_rows in (len(valid), self.n_test))
        return Fit(oof, test, kind, threshold, model=_Constant(row))

    def _predict(
        self,
        learner: Learner,
        train: Rows,
        valid: Rows,
        details: dict[str, Any],
        rounds: int | None = None,
        halves: Sequence[tuple[Rows, int | None]] = (),
    ) -> Fit:
        """Predict at ``rounds``, but any ``halves`` of the validation rows at their own."""
        pieces = halves or ([(valid, rounds)] if len(valid) else [])
        answers = [learner.predict(take(self.X, rows), at) for rows, at in pieces]
        if self.X_test is not None:
            answers.append(learner.predict(self.X_test, rounds))

        # A refit that is only kept for later rows has predicted none, so it is shown one.
        first, kind, threshold = (
            answers[0] if answers else learner.predict(take(self.X, train[:1]), None)
        )
        oof = np.empty((len(valid), *first.shape[1:]), first.dtype)
        for (rows, _), (values, _, _) in zip(pieces, answers, strict=False):
            oof[np.isin(valid, rows)] = values
        test = first[:0] if self.X_test is None else answers[-1][0]
        return Fit(oof, test, kind, threshold, details, model=_Fitted(learner, rounds))

    def _part(self, rows: Rows) -> Part:
        weights = None if self.weights is None else self.weights[rows]
        return Part(take(self.X, rows), self._scaled(self.target.y[rows]), weights)

    def _scaled(self, y: Array) -> Array:
        return np.log1p(y) if self.log else y

    def _extra_for(self, train: Rows) -> tuple[Table, Array]:
        assert self.extra is not None
        X, y = self.extra
        usable = usable_with(train, self.extra_ties, len(y))
        return (X, y) if usable.all() else (take(X, np.flatnonzero(usable)), y[usable])

    def _training_part(self, rows: Rows) -> tuple[Part, dict[str, Any]]:
        X, y, weights = self._part(rows)
        fit_params = {}
        for name, value in self.recipe.fit_params.items():
            if is_per_row(value, len(self.target.y)):
                fit_params[name] = np.asarray(value)[rows]
            else:
                # A booster among them is a warm start, which must stay fitted.
                fit_params[name] = copy.deepcopy(value) if booster_for(value) else fresh(value)
        weights = fit_params.pop("sample_weight", weights)
        if self.extra is not None:
            more, more_y = self._extra_for(rows)
            X, y = append_rows(X, more), np.concatenate([y, self._scaled(more_y)])
            weights = None if weights is None else np.concatenate([weights, np.ones(len(more_y))])
        return Part(X, y, weights), fit_params


@dataclass(frozen=True)
class _Fitted:
    learner: Learner
    rounds: int | None

    def __call__(self, X: Table) -> Array:
        with settings.holding_global_threads(self.learner.estimator):
            return self.learner.predict(X, self.rounds)[0]


@dataclass(frozen=True)
class _Constant:
    row: Array

    def __call__(self, X: Table) -> Array:
        return np.repeat(self.row, X.shape[0], axis=0)


def by_own_names(fit_params: Mapping[str, Any] | None) -> dict[str, Any]:
    """Fit parameters, by their names within a pipeline's steps."""
    return {name.rpartition("__")[2]: value for name, value in (fit_params or {}).items()}


def is_per_row(value: Any, n_rows: int) -> bool:
    """Whether a fit parameter holds one entry for each training row."""
    return isinstance(value, list | np.ndarray | pd.Series | pd.DataFrame) and len(value) == n_rows
