"""Fitting an estimator on one fold: the data that it gets, and how its output is read."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from kstack._typing import Array, FitInfo, Kind, Rows, Subset, Table
from kstack.data.tables import append_rows, take
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members import introspection
from kstack.members.base import Fold, FoldResult, LevelData, Prepared
from kstack.members.boosters import Booster, Training
from kstack.members.early_stopping import (
    HOLDOUT_SHARES,
    Stopper,
    StoppingSplit,
    hold_out,
    stopping_split,
    validation_halves,
)
from kstack.members.extra_rows import Ties, usable_with
from kstack.members.introspection import (
    allows_nan,
    booster_for,
    clone,
    estimator_type,
    is_pipeline,
    iter_estimators,
    last_step,
    package_of,
)
from kstack.members.preprocessing import (
    InputTags,
    Preparation,
    learn_preparation,
    without_huge_values,
)
from kstack.messages import some
from kstack.scoring.predictions import PERFECT

METHODS = ("predict_proba", "decision_function", "predict")


@dataclass(frozen=True)
class ResponseMethod:
    """How an estimator is shown the target, and so how its answers are read."""

    target: Target
    #: The estimator's method that predicts.
    method: str
    #: Whether it learns classes rather than values.
    classifies: bool

    @classmethod
    def of(cls, estimator: Any, target: Target) -> "ResponseMethod":
        role = estimator_type(estimator)
        classifies = role == "classifier" or (role != "regressor" and target.task != "regression")
        # A wrapper may not know which of its class's methods it has until it is fitted.
        owners, names = (estimator, type(estimator)), METHODS[0 if classifies else 2 :]
        methods = [name for owner in owners for name in names if hasattr(owner, name)]
        if not methods:
            raise KstackError(
                f"{type(estimator).__name__} cannot predict. End the member with an estimator "
                f"that has one of {some(METHODS)}."
            )
        return cls(target, methods[0], classifies)

    def expected_kind(self) -> Kind:
        """The kind of its predictions, unless its answers show otherwise."""
        if self.target.task == "regression":
            return "value"
        if self.method == "decision_function" or not self.classifies:
            return "margin"
        return "probability" if self.method == "predict_proba" else "label"

    def constant(self, y: float) -> tuple[Array, Kind, float]:
        """A row of predictions, their kind and their threshold, where the target is all ``y``."""
        kind = self.expected_kind()
        if self.target.task == "regression" or not self.classifies:
            return np.array([y], np.float64), kind, 0.5
        row = np.eye(len(self.target.labels))[[int(y)]]
        row = 2 * row - 1 if kind == "margin" else row
        row = row[:, 1] if self.target.task == "binary" else row
        return row, kind, 0.0 if kind == "margin" else 0.5

    def read(self, answer: Any, classes: Array, codes: Rows) -> tuple[Array, Kind, float]:
        """Predictions, their kind and their threshold.

        ``classes`` is the estimator's classes in its own order, and ``codes`` their positions
        among the target's classes.
        """
        raw = np.asarray(answer)
        raw = raw[:, 0] if raw.ndim == 2 and raw.shape[1] == 1 else raw
        if not self.classifies:
            if raw.ndim != 1:
                raise KstackError(f"It predicts shape {raw.shape}, not one number for each row.")
            return _floats(raw), "value" if self.target.task == "regression" else "margin", 0.5
        binary = self.target.task == "binary"
        if self.method == "predict" and binary and raw.dtype.kind == "f":
            # An untagged object that answers in floats: a score on the scale of the labels.
            middle = float(np.mean(classes)) if classes.dtype.kind in "iu" else 0.5
            descending = codes[classes.argmax()] < codes[classes.argmin()]
            return 2 * middle - _floats(raw) if descending else _floats(raw), "margin", middle
        table, kind = self._by_class(raw, classes, codes)
        if self.target.task == "regression":
            chosen = np.eye(table.shape[1])[table.argmax(axis=1)] if kind == "margin" else table
            return chosen @ self.target.values, "value", 0.5
        return table[:, 1] if binary else table, kind, 0.0 if kind == "margin" else 0.5

    def _by_class(self, raw: Array, classes: Array, codes: Rows) -> tuple[Array, Kind]:
        kind: Kind
        if self.method == "predict":
            positions = pd.Index(classes).get_indexer(pd.Index(raw))
            if (positions < 0).any():
                raise KstackError(
                    f"It predicts {some(raw[positions < 0], 3)}, which are not among the labels."
                )
            raw, kind = np.eye(len(classes))[positions], "label"
        else:
            raw = _floats(raw)
            # With a custom objective, a booster's predict_proba returns raw scores.
            bounded = self.method == "predict_proba" and ((raw > -1e-6) & (raw < 1 + 1e-6)).all()
            kind = "probability" if bounded else "margin"
            if raw.ndim == 1 and len(classes) > 1:
                raw = np.column_stack([1 - raw if bounded else -raw, raw])
        raw = raw.reshape(len(raw), -1)
        if raw.shape[1] != len(classes):
            raise KstackError(
                f"Its {self.method} gives {raw.shape[1]} columns for {len(classes)} classes. "
                "It must give one for each class."
            )
        # A class that the fold lacks has no probability, and a margin below all the others.
        table = np.zeros((len(raw), len(self.target.labels)), raw.dtype)
        if kind == "margin":
            table += raw.min(axis=1, keepdims=True) - 1
        table[:, codes] = raw
        return table, kind


def _floats(raw: Array) -> Array:
    values = raw if raw.dtype == np.float32 else raw.astype(np.float64)
    if not np.isfinite(values).all():
        raise KstackError(
            f"{np.mean(~np.isfinite(values)):.0%} of its predictions are NaN or infinite. "
            "Check its features and parameters."
        )
    return values


_TREES = (
    "sklearn.tree",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "sklearn.ensemble._hist",
)


def takes_raw_table(estimator: Any) -> bool:
    """Whether a pipeline, perhaps inside a wrapper, does the estimator's preparation."""
    return any(isinstance(part, Pipeline) for part in iter_estimators(estimator))


class _LastStepStub(BaseEstimator):  # type: ignore[misc]
    """Stands in for a pipeline's last step, and hands back whatever reaches it.

    That way the pipeline itself runs its other steps, resamplers included, and the last step
    can be fitted apart, on stopping rows that went through them.
    """

    def fit(self, X: Table, y: Array) -> Self:
        self.reached_ = X, y
        return self

    def predict(self, X: Table) -> Table:
        return X


class EstimatorWrapper:
    """Fits a fresh estimator, and reads its predictions."""

    def __init__(self, estimator: Any, target: Target) -> None:
        self.estimator = estimator
        self.last = last_step(estimator)
        self.target = target
        self.response = ResponseMethod.of(self.last, target)
        self.head: Any = None
        self.prepare: Preparation | None = None
        #: The classes that the last step knows, as it names them and as the target numbers them.
        self.classes: Array = np.arange(0)
        self.codes: Array = np.arange(0)

    def fit(self, fold: Fold, fit_params: dict[str, Any]) -> Self:
        """Fit on a fold's training rows."""
        (X, y, weights), fit_params = self._fit_transformers(fold, fit_params)
        if not takes_raw_table(self.estimator):
            self.prepare = learn_preparation(X, self._input_tags())
            X = self.prepare(X)
        if weights is not None:
            fit_params["sample_weight"] = weights
        self.last.fit(X, y, **fit_params)
        self._read_classes()
        return self

    def _fit_transformers(
        self, fold: Fold, fit_params: dict[str, Any]
    ) -> tuple[Subset, dict[str, Any]]:
        """Fit all but the last step, and return the data and the fit parameters for that one."""
        X, y = fold.X, fold.y
        if self.response.classifies:
            y = self._encode_labels(y)
        if is_pipeline(self.estimator):
            X, y, fit_params = self._fit_head(X, y, fit_params)
        weights = fit_params.pop("sample_weight", fold.sample_weight)
        return Subset(X, y, weights), fit_params

    def _encode_labels(self, y: Array) -> Array:
        """The labels that the last step gets, for a target in the form of `Target.y`."""
        # In the order of their labels, which is that of an estimator without classes_.
        present = np.unique(self.target.codes(y))
        self.codes = present[self.target.labels[present].argsort()]
        self.classes = self.target.labels[self.codes]
        # XGBoost inside a wrapper needs 0..K-1, and scikit-learn takes 0.5 for a quantity.
        wrapped = not booster_for(self.last) and any(map(booster_for, iter_estimators(self.last)))
        if wrapped or self.classes.dtype.kind == "f":
            self.classes = np.arange(len(self.codes))
        positions = pd.Index(self.codes).get_indexer(pd.Index(self.target.codes(y)))
        return np.asarray(self.classes[positions])

    def _input_tags(self) -> InputTags:
        boosted = any(map(booster_for, iter_estimators(self.last)))
        trees = any(type(part).__module__.startswith(_TREES) for part in iter_estimators(self.last))
        return InputTags(
            "code" if trees or boosted else "indicators",
            plain_names=boosted,
            gaps=allows_nan(self.last),
            categories=getattr(self.last, "categorical_features", None) == "from_dtype",
        )

    def _read_classes(self) -> None:
        """Take the fitted estimator's response method, and its own order of the classes."""
        self.response = ResponseMethod.of(self.last, self.target)
        if self.response.classifies and hasattr(self.last, "classes_"):
            order = pd.Index(self.classes).get_indexer(pd.Index(self.last.classes_))
            if len(order) and (order >= 0).all():
                self.classes, self.codes = self.classes[order], self.codes[order]

    def feed(self, X: Table) -> Table:
        """A raw table as the last step gets it."""
        X = X if self.head is None else self.head.predict(X)
        return X if self.prepare is None else self.prepare(X)

    def answer(self, X: Table, rounds: int | None) -> Any:
        return getattr(self.last, self.response.method)(X)

    def predict(self, X: Table, rounds: int | None) -> tuple[Array, Kind, float]:
        """Predictions for a raw table, their kind and their threshold."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                # A copy, since an estimator may edit the table that it is given.
                answer = self.answer(self.feed(X.copy()), rounds)
        except ValueError:
            # Trees work in single precision, and refuse a number that overflows it.
            if (clipped := without_huge_values(X)) is X:
                raise
            answer = self.answer(self.feed(clipped), rounds)
        if len(answer) != X.shape[0]:
            raise KstackError(f"It gave {len(answer):,} predictions for {X.shape[0]:,} rows.")
        return self.response.read(answer, self.classes, self.codes)

    def _fit_head(
        self, X: Table, y: Array, fit_params: dict[str, Any]
    ) -> tuple[Table, Array, dict[str, Any]]:
        tap = _LastStepStub()
        self.head, prefix = _with_last_step(self.estimator, tap)
        early = {k: v for k, v in fit_params.items() if "__" in k and not k.startswith(prefix)}
        self.head.fit(X, y, **early)
        rest = {k.removeprefix(prefix): v for k, v in fit_params.items() if k not in early}
        (X, y), tap.reached_ = tap.reached_, (None, np.arange(0))
        return X, np.asarray(y), rest


class BoosterWrapper(EstimatorWrapper):
    """A learner whose last step is a booster, which may be stopped on ``watched`` rows."""

    def __init__(
        self,
        estimator: Any,
        target: Target,
        booster: Booster,
        threads: int,
        watched: Sequence[Subset],
        stopper: Stopper | None,
    ) -> None:
        super().__init__(estimator, target)
        self.booster, self.threads, self.watched, self.stopper = booster, threads, watched, stopper

    def fit(self, fold: Fold, fit_params: dict[str, Any]) -> Self:
        (X, y, weights), fit_params = self._fit_transformers(fold, fit_params)
        columns = list(X.columns) if isinstance(X, pd.DataFrame) else range(X.shape[1])
        self.prepare = learn_preparation(X, self.booster.input_tags(self.last, columns, fit_params))
        params = self.booster.params(self.last)
        for option in self.booster.column_options:
            if option in fit_params:
                fit_params[option] = _renamed(fit_params[option], self.prepare.names)
            elif params.get(option) is not None:
                self.last.set_params(**{option: _renamed(params[option], self.prepare.names)})
        if self.response.classifies:
            # In the target's order, so that options and metrics mean its positive class. A warm
            # start has its classes in the order of their labels.
            if fit_params.get(self.booster.warm_start_name) is None:
                order = self.codes.argsort()
                self.classes, self.codes = self.classes[order], self.codes[order]
            y = pd.Index(self.classes).get_indexer(pd.Index(y))
            self.classes = np.arange(len(self.codes))
            self._relabel()
        # The rows are let go of, since the learner may be kept.
        watched, self.watched = [self._watchable(part) for part in self.watched], ()
        training = Training(Subset(self.prepare(X), y, weights), fit_params, watched, self.stopper)
        self.booster.fit(self.last, training)
        self._read_classes()
        return self

    def answer(self, X: Table, rounds: int | None) -> Any:
        return self.booster.predict(self.last, self.response.method, X, rounds, self.threads)

    def _relabel(self) -> None:
        labels = self.target.labels.tolist()
        codes = dict.fromkeys(labels) | {labels[code]: k for k, code in enumerate(self.codes)}
        try:
            self.booster.relabel(self.last, codes)
        except KeyError as error:
            raise KstackError(
                f"Its class weights name {error}, and the target's labels are {some(labels)}."
            ) from error

    def _watchable(self, part: Subset) -> Subset:
        X, y, weights = part
        if self.response.classifies:
            y = pd.Index(self.codes).get_indexer(pd.Index(self.target.codes(y)))
            if (unseen := y < 0).any() and not unseen.all():
                # A class that the training part lacks cannot be scored.
                weights = np.where(unseen, 0.0, 1.0 if weights is None else weights)
            y = np.maximum(y, 0)
        return Subset(self.feed(X), y, weights)


def _with_last_step(pipeline: Any, step: Any) -> tuple[Any, str]:
    """A shallow copy that ends in ``step``, and the prefix of that step's fit parameters."""
    name, last = pipeline.steps[-1]
    step, prefix = _with_last_step(last, step) if is_pipeline(last) else (step, "")
    made = copy.copy(pipeline)
    made.steps = [*pipeline.steps[:-1], (name, step)]
    return made, f"{name}__{prefix}"


def _renamed(option: Any, names: Mapping[Hashable, str]) -> Any:
    if isinstance(option, dict):
        return {_renamed(name, names): value for name, value in option.items()}
    if isinstance(option, pd.Index | np.ndarray):
        option = option.tolist()
    if isinstance(option, list | tuple):
        return type(option)(_renamed(item, names) for item in option)
    return names.get(option, option) if isinstance(option, str) else option


@dataclass(frozen=True)
class EstimatorSpec:
    """An unfitted estimator, and the options of its `Model` that act inside a fit."""

    estimator: Any
    fit_params: Mapping[str, Any]
    patience: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedEstimator(Prepared):
    """A `Model` on one target."""

    spec: EstimatorSpec
    extra: tuple[Table, Array] | None
    #: The training rows that extra rows repeat, or share a group with.
    extra_ties: Sequence[Ties] = ()
    #: None unless early stopping uses them.
    groups: Rows | None
    forward: bool
    times: Rows | None

    def fit(self, fold: Fold) -> FoldResult:
        if introspection.depends_on_threads(self.spec.estimator):
            fold = replace(fold, n_threads=1)
        constant = self._is_constant(fold.train)
        if constant and self._response.method == "decision_function":
            return self._constant_result(fold)  # The margins of a single class mean nothing.
        try:
            with introspection.holding_global_threads(self.spec.estimator, fold.n_threads):
                if self._stopped_booster and fold.index is not None:
                    return self._fit_with_early_stopping(fold)
                model = self._new_model(fold).fit(fold, self._fit_params(fold))
                return self._predict(model, fold)
        except Exception:
            # Each library refuses a constant target in its own way, some only when they predict.
            if constant:
                return self._constant_result(fold)
            raise

    def training_data(self, rows: Rows) -> Subset:
        """Some rows and the extra rows that go with them, on the scale that the member learns."""
        X, y, weights = self._subset(rows)
        if "sample_weight" in self.spec.fit_params:
            weights = self._fit_param("sample_weight", rows)
        if self.extra is not None:
            more, more_y = self._extra_for(rows)
            X, y = append_rows(X, more), np.concatenate([y, self._scaled(more_y)])
            weights = None if weights is None else np.concatenate([weights, np.ones(len(more_y))])
        return Subset(X, y, weights)

    def caveats(self, level: LevelData) -> Iterable[str]:
        return [
            f"feature {name!r} {PERFECT}" for name in level.leaking_features(self.X, self.target)
        ]

    def key_data(self) -> Sequence[object]:
        forward = self.forward and self.spec.patience is not None
        # The exact dtypes matter only to an estimator that is handed the frame as it is.
        raw = isinstance(self.X, pd.DataFrame) and takes_raw_table(self.spec.estimator)
        dtypes = [str(dtype) for dtype in self.X.dtypes] if raw else None
        tables = self.X, self.X_test, self.extra
        return *tables, self.groups, forward, self.times, dtypes, *self.extra_ties

    def numerics(self, train: Rows, valid: Rows) -> Iterable[str]:
        yield from self._numerics
        if self._response.method == "decision_function" and self._is_constant(train):
            yield "margins of a single class"
        if not (booster := self._stopped_booster):
            return
        on_cpu = booster.can_watch_two(last_step(self.spec.estimator))
        halves = validation_halves(valid, self.groups) if on_cpu else ()
        if self.forward or (on_cpu and not halves):
            yield "stopping on training rows"
        elif not all(map(self._can_judge, halves or self._hold_out(train, HOLDOUT_SHARES[0]).sets)):
            yield "stopping on a single class"

    @cached_property
    def _numerics(self) -> set[str]:
        kinds, last = {"estimators"}, last_step(self.spec.estimator)
        for part in iter_estimators(self.spec.estimator):
            if booster := booster_for(part):
                kinds.add(booster.library)
            elif package_of(part) == "kstack":
                kinds.add("the recipe's steps")
        if booster := booster_for(last):
            fit_params = by_own_names(self.spec.fit_params)
            kinds.update(booster.kinds(last, fit_params, stops=bool(self.spec.patience)))
        if introspection.depends_on_threads(self.spec.estimator):
            kinds.add("boosters that depend on their threads")
        return kinds

    @cached_property
    def _response(self) -> ResponseMethod:
        return ResponseMethod.of(last_step(self.spec.estimator), self.target)

    @property
    def _stopped_booster(self) -> Booster | None:
        return booster_for(last_step(self.spec.estimator)) if self.spec.patience else None

    def expected_kind(self) -> Kind:
        return self._response.expected_kind()

    def seeds(self, seed: int, repeat: int) -> Sequence[int]:
        return [value for *_, value in introspection.plan_seeds(self.spec.estimator, seed, repeat)]

    def cost(self, n_rows: int) -> float:
        shape = n_rows, self.X.shape[1], self.target.n_outputs
        return introspection.guess_seconds(self.spec.estimator, *shape)

    def table_bytes(self) -> int:
        dense = isinstance(self.X, pd.DataFrame) and not takes_raw_table(self.spec.estimator)
        return int(4 * self.X.size) if dense else 0

    @cached_property
    def gains_from_threads(self) -> bool:
        return introspection.gains_from_threads(self.spec.estimator)

    @cached_property
    def suits_threads(self) -> bool:
        return introspection.suits_threads(self.spec.estimator)

    @cached_property
    def sets_global_threads(self) -> bool:
        return bool(introspection.global_threads(self.spec.estimator))

    @cached_property
    def gpus(self) -> Sequence[int] | None:
        return introspection.gpus_of(self.spec.estimator)

    @cached_property
    def asks_for_gpu(self) -> bool:
        return introspection.gpus_of(self.spec.estimator, automatic=False) is not None

    def _new_model(
        self, fold: Fold, eval_sets: Sequence[Rows] = (), stopper: Stopper | None = None
    ) -> EstimatorWrapper:
        """An unfitted, seeded copy. A booster trains for as long as any ``upstream`` fits did."""
        estimator = clone(self.spec.estimator)
        introspection.configure(estimator, fold.seed, fold.repeat, fold.n_threads)
        target = replace(self.target, y=self.target.y[:0].copy())  # A kept model holds no labels.
        booster = booster_for(last_step(estimator))
        if booster is None:
            return EstimatorWrapper(estimator, target)
        if stopped := [info for info in fold.upstream if "rounds" in info]:
            booster.fix_rounds(last_step(estimator), stopped)
        subsets = [self._subset(rows) for rows in eval_sets]
        return BoosterWrapper(estimator, target, booster, fold.n_threads, subsets, stopper)

    def _fit_with_early_stopping(self, fold: Fold) -> FoldResult:
        booster, last = self._stopped_booster, last_step(self.spec.estimator)
        assert booster is not None
        on_cpu = booster.can_watch_two(last)
        split = stopping_split(
            fold.train,
            fold.valid,
            self.groups,
            forward=self.forward,
            cross=on_cpu,
            times=self.times,
        )
        if len(split.sets) == 2:
            return self._fit_on_halves(fold, split, booster.rounds(last))
        info: FitInfo = {}
        if holdout := self._usable_holdout(fold.train, HOLDOUT_SHARES):
            model, stopper, info = self._stop(fold, holdout)
            if not (on_cpu or self.forward):
                return self._predict(model, fold, info, stopper.start + info["rounds"])
        # The holdout has only set the number of rounds, and the fold learns from all its rows.
        model = self._new_model(replace(fold, upstream=[info])).fit(fold, self._fit_params(fold))
        return self._predict(model, fold, info)

    def _fit_on_halves(self, fold: Fold, split: StoppingSplit, most_rounds: int) -> FoldResult:
        """Stop on both halves of the validation rows. Each is predicted at the other's round."""
        # A half with one class cannot pick a round. Training rows pick one in its place, since the
        # other half must not be predicted at its own pick.
        fixed = {}
        if unusable := [k for k, rows in enumerate(split.sets) if not self._can_judge(rows)]:
            holdout = self._usable_holdout(fold.train, HOLDOUT_SHARES[1:])
            rounds = self._stop(fold, holdout)[2]["rounds"] if holdout else most_rounds
            fixed = dict.fromkeys(unusable, rounds)
        model, stopper, info = self._stop(fold, split, fixed)
        picks = [stopper.start + rounds for rounds in stopper.best[::-1]]
        halves = list(zip(split.sets, picks, strict=True))
        return self._predict(model, fold, info, stopper.start + info["rounds"], halves)

    def _stop(
        self, fold: Fold, split: StoppingSplit, fixed: Mapping[int, int] | None = None
    ) -> tuple[EstimatorWrapper, Stopper, FitInfo]:
        """Fit with early stopping. Also return what a refit needs to know."""
        booster, last = self._stopped_booster, last_step(self.spec.estimator)
        assert booster is not None
        assert self.spec.patience is not None
        sizes = [len(r) if self.weights is None else self.weights[r].sum() for r in split.sets]
        options = booster.stopper_options(last, by_own_names(self.spec.fit_params))
        stopper = Stopper(self.spec.patience, sizes, fixed=fixed, **options)
        fold = replace(fold, train=split.train)
        model = self._new_model(fold, split.sets, stopper).fit(fold, self._fit_params(fold))
        return model, stopper, {"rounds": stopper.best_overall(), **booster.info(model.last)}

    def _hold_out(self, train: Rows, share: float) -> StoppingSplit:
        return hold_out(train, share, self.groups, forward=self.forward, times=self.times)

    def _usable_holdout(self, train: Rows, shares: Sequence[float]) -> StoppingSplit | None:
        """The first holdout that can judge a fit, and that leaves something to learn."""
        for share in shares:
            watch = self._hold_out(train, share)
            learnable = len(watch.train) > 0 and not self._is_constant(watch.train)
            if learnable and self._can_judge(watch.sets[0]):
                return watch
        return None

    def _can_judge(self, rows: Rows) -> bool:
        """Whether a loss on some rows says anything, which it does not on a single class."""
        if self.target.task == "regression" and not self._response.classifies:
            return True
        y = self.target.y[rows if self.weights is None else rows[self.weights[rows] > 0]]
        return bool((y != y[:1]).any())

    def _is_constant(self, train: Rows) -> bool:
        """Whether a fit on ``train`` sees a single value of the target."""
        y = self.target.y[train]
        if np.ptp(y) == 0 and self.extra is not None:
            y = np.concatenate([y, self._extra_for(train)[1]])
        return bool(np.ptp(y) == 0)

    def _constant_result(self, fold: Fold) -> FoldResult:
        value = self._scaled(self.target.y[fold.train[:1]])[0]
        row, kind, threshold = self._response.constant(value)
        model = ConstantModel(row)
        test = row[:0] if fold.X_test is None else model(fold.X_test)
        return FoldResult(
            np.repeat(row, len(fold.valid), axis=0), test, kind, threshold, model=model
        )

    def _predict(
        self,
        model: EstimatorWrapper,
        fold: Fold,
        info: FitInfo | None = None,
        rounds: int | None = None,
        halves: Sequence[tuple[Rows, int]] = (),
    ) -> FoldResult:
        """Predict at ``rounds``, but any ``halves`` of the validation rows at their own."""
        outputs = [model.predict(self.take(rows), at) for rows, at in halves]
        if len(fold.valid) and not halves:
            outputs.append(model.predict(fold.X_valid, rounds))
        if fold.X_test is not None:
            outputs.append(model.predict(fold.X_test, rounds))
        if not outputs:
            # A refit that is only kept for later rows predicts one, to show its kind of output.
            outputs.append(model.predict(self.take(fold.train[:1]), None))

        first, kind, threshold = outputs[0]
        valid = np.empty((len(fold.valid), *first.shape[1:]), first.dtype)
        for (rows, _), (values, _, _) in zip(halves, outputs, strict=False):
            valid[np.isin(fold.valid, rows)] = values
        if not halves:
            valid[:] = first[: len(valid)]
        test = first[:0] if fold.X_test is None else outputs[-1][0]
        return FoldResult(
            valid, test, kind, threshold, info or {}, model=FittedEstimator(model, rounds)
        )

    def _subset(self, rows: Rows) -> Subset:
        X, y, weights = super().training_data(rows)
        return Subset(X, self._scaled(y), weights)

    def _scaled(self, y: Array) -> Array:
        return np.log1p(y) if self.log else y

    def _extra_for(self, train: Rows) -> tuple[Table, Array]:
        assert self.extra is not None
        X, y = self.extra
        usable = usable_with(train, self.extra_ties, len(y))
        return (X, y) if usable.all() else (take(X, np.flatnonzero(usable)), y[usable])

    def _fit_params(self, fold: Fold) -> dict[str, Any]:
        names = (name for name in self.spec.fit_params if name != "sample_weight")
        return {name: self._fit_param(name, fold.train) for name in names}

    def _fit_param(self, name: str, rows: Rows) -> Any:
        value = self.spec.fit_params[name]
        if is_per_row(value, len(self.target.y)):
            return np.asarray(value)[rows]
        # A booster is a warm start, which must stay fitted.
        return copy.deepcopy(value) if booster_for(value) else clone(value)


@dataclass(frozen=True)
class FittedEstimator:
    """A kept model, which predicts as it did after ``rounds``, or else at its end."""

    wrapper: EstimatorWrapper
    rounds: int | None

    def __call__(self, X: Table) -> Array:
        with introspection.holding_global_threads(self.wrapper.estimator):
            return self.wrapper.predict(X, self.rounds)[0]


@dataclass(frozen=True)
class ConstantModel:
    """A kept model for a fold whose target has a single value."""

    row: Array

    def __call__(self, X: Table) -> Array:
        return np.repeat(self.row, X.shape[0], axis=0)


def by_own_names(fit_params: Mapping[str, Any] | None) -> dict[str, Any]:
    """Fit parameters, by their names within a pipeline's steps."""
    return {name.rpartition("__")[2]: value for name, value in (fit_params or {}).items()}


def is_per_row(value: Any, n_rows: int) -> bool:
    """Whether a fit parameter holds one entry for each training row."""
    return isinstance(value, list | np.ndarray | pd.Series | pd.DataFrame) and len(value) == n_rows
