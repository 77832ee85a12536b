"""One estimator on one training part: the table and labels that it gets, and what it answers."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from kstack.messages import KstackError, some
from kstack.models.anatomy import is_pipeline, last_step, parts, takes_gaps
from kstack.models.boosters import booster_for
from kstack.models.boosters.base import Booster, Training
from kstack.models.outputs import Lesson
from kstack.models.prepare import Diet, Preparation, learn_preparation, without_huge_values
from kstack.models.stopping import Stopper
from kstack.problem.target import Target
from kstack.problem.types import Array, Kind, Part, Table

_TREES = (
    "sklearn.tree",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "sklearn.ensemble._hist",
)


def takes_raw_table(estimator: Any) -> bool:
    """Whether a pipeline, perhaps inside a wrapper, does the estimator's preparation."""
    return any(isinstance(part, Pipeline) for part in parts(estimator))


class _Tap(BaseEstimator):  # type: ignore[misc]
    """Stands in for a pipeline's last step, and hands back whatever reaches it.

    That way the pipeline itself runs its other steps, resamplers included, and the last step
    can be fitted apart, on stopping rows that went through them.
    """

    def fit(self, X: Table, y: Array) -> "_Tap":
        self.reached_ = X, y
        return self

    def predict(self, X: Table) -> Table:
        return X


class Learner:
    """Fits a fresh estimator, and reads its predictions."""

    def __init__(self, estimator: Any, target: Target) -> None:
        self.estimator = estimator
        self.last = last_step(estimator)
        self.target = target
        self.lesson = Lesson.of(self.last, target)
        self.head: Any = None
        self.prepare: Preparation | None = None
        #: The classes that the last step knows, as it names them and as the target numbers them.
        self.taught: Array = np.arange(0)
        self.codes: Array = np.arange(0)

    def fit(self, train: Part, fit_params: dict[str, Any]) -> None:
        """Fit on a raw table and a target in the form of `Target.y`."""
        X, y = train.X, train.y
        if self.lesson.classifies:
            # In the order of their labels, which is that of an estimator without classes_.
            present = np.unique(self.target.codes(y))
            self.codes = present[self.target.labels[present].argsort()]
            y = pd.Index(self.codes).get_indexer(pd.Index(self.target.codes(y)))
            self.taught = self.target.labels[self.codes]
            # XGBoost inside a wrapper needs 0..K-1, and scikit-learn takes 0.5 for a quantity.
            wrapped = not booster_for(self.last) and any(map(booster_for, parts(self.last)))
            if wrapped or self.taught.dtype.kind == "f":
                self.taught = np.arange(len(self.codes))
            y = self.taught[y]
        if is_pipeline(self.estimator):
            X, y, fit_params = self._fit_head(X, y, fit_params)
        self.fit_last(Part(X, y, fit_params.pop("sample_weight", train.weights)), fit_params)
        self.lesson = Lesson.of(self.last, self.target)
        if self.lesson.classifies and hasattr(self.last, "classes_"):
            order = pd.Index(self.taught).get_indexer(pd.Index(self.last.classes_))
            if len(order) and (order >= 0).all():
                self.taught, self.codes = self.taught[order], self.codes[order]

    def fit_last(self, train: Part, fit_params: dict[str, Any]) -> None:
        X, y, weights = train
        if not takes_raw_table(self.estimator):
            boosted = any(map(booster_for, parts(self.last)))
            trees = any(type(part).__module__.startswith(_TREES) for part in parts(self.last))
            diet = Diet(
                "code" if trees or boosted else "indicators",
                plain_names=boosted,
                gaps=takes_gaps(self.last),
                categories=getattr(self.last, "categorical_features", None) == "from_dtype",
            )
            self.prepare = learn_preparation(X, diet)
            X = self.prepare(X)
        self.last.fit(X, y, **fit_params, **({} if weights is None else {"sample_weight": weights}))

    def feed(self, X: Table) -> Table:
        """A raw table as the last step gets it."""
        X = X if self.head is None else self.head.predict(X)
        return X if self.prepare is None else self.prepare(X)

    def answer(self, X: Table, rounds: int | None) -> Any:
        return getattr(self.last, self.lesson.method)(X)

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
        return self.lesson.read(answer, self.taught, self.codes)

    def _fit_head(
        self, X: Table, y: Array, fit_params: dict[str, Any]
    ) -> tuple[Table, Array, dict[str, Any]]:
        tap = _Tap()
        self.head, prefix = _with_last_step(self.estimator, tap)
        early = {k: v for k, v in fit_params.items() if "__" in k and not k.startswith(prefix)}
        self.head.fit(X, y, **early)
        rest = {k.removeprefix(prefix): v for k, v in fit_params.items() if k not in early}
        (X, y), tap.reached_ = tap.reached_, (None, np.arange(0))
        return X, np.asarray(y), rest


class BoosterLearner(Learner):
    """A learner whose last step is a booster, which may be stopped on ``watched`` rows."""

    def __init__(
        self,
        estimator: Any,
        target: Target,
        booster: Booster,
        threads: int,
        watched: Sequence[Part],
        stopper: Stopper | None,
    ) -> None:
        super().__init__(estimator, target)
        self.booster, self.threads, self.watched, self.stopper = booster, threads, watched, stopper

    def fit_last(self, train: Part, fit_params: dict[str, Any]) -> None:
        X, y, weights = train
        columns = list(X.columns) if isinstance(X, pd.DataFrame) else range(X.shape[1])
        self.prepare = learn_preparation(X, self.booster.diet(self.last, columns, fit_params))
        params = self.booster.params(self.last)
        for option in self.booster.column_options:
            if option in fit_params:
                fit_params[option] = _renamed(fit_params[option], self.prepare.names)
            elif params.get(option) is not None:
                self.last.set_params(**{option: _renamed(params[option], self.prepare.names)})
        if self.lesson.classifies:
            # In the target's order, so that options and metrics mean its positive class. A warm
            # start has its classes in the order of their labels.
            if fit_params.get(self.booster.warm_start_name) is None:
                order = self.codes.argsort()
                self.taught, self.codes = self.taught[order], self.codes[order]
            y = pd.Index(self.taught).get_indexer(pd.Index(y))
            self.taught = np.arange(len(self.codes))
            self._relabel()
        # The rows are let go of, since the learner may be kept.
        watched, self.watched = [self._watchable(part) for part in self.watched], ()
        training = Training(Part(self.prepare(X), y, weights), fit_params, watched, self.stopper)
        self.booster.fit(self.last, training)

    def answer(self, X: Table, rounds: int | None) -> Any:
        return self.booster.predict(self.last, self.lesson.method, X, rounds, self.threads)

    def _relabel(self) -> None:
        labels = self.target.labels.tolist()
        codes = dict.fromkeys(labels) | {labels[code]: k for k, code in enumerate(self.codes)}
        try:
            self.booster.relabel(self.last, codes)
        except KeyError as error:
            raise KstackError(
                f"Its class weights name {error}, and the target's labels are {some(labels)}."
            ) from error

    def _watchable(self, part: Part) -> Part:
        X, y, weights = part
        if self.lesson.classifies:
            y = pd.Index(self.codes).get_indexer(pd.Index(self.target.codes(y)))
            if (unseen := y < 0).any() and not unseen.all():
                # A class that the training part lacks cannot be scored.
                weights = np.where(unseen, 0.0, 1.0 if weights is None else weights)
            y = np.maximum(y, 0)
        return Part(self.feed(X), y, weights)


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
