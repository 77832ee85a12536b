"""scikit-learn's stacking estimators, with their base estimators fitted by kstack's engine.

The two public classes inherit from `_GroupsMixin`, scikit-learn's class and `_EngineStacking`, in
that order, and a call of ``fit`` passes through all three.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn import ensemble
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import BaseCrossValidator, GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.utils import Bunch, indexable

from kstack._compat import (
    concatenate_predictions,
    find_stack_method,
    fit_and_predict,
    fit_single_estimator,
    stacking_base,
    take_rows,
    validate_stacking,
)
from kstack._typing import Array, FilePath, Kind, Rows, Split, Table
from kstack.data.folds import Folds
from kstack.data.target import Target
from kstack.engine.cache import cache_folders
from kstack.engine.fingerprint import Digests
from kstack.engine.pool import count_workers
from kstack.engine.runner import LongestFirst, Progress, Resources
from kstack.engine.tasks import MemberTasks, RunContext, thread_pools
from kstack.exceptions import KstackError
from kstack.members import introspection
from kstack.members.base import FoldContext, FoldResult, Prepared
from kstack.members.boosters import Booster
from kstack.members.introspection import clone, iter_boosters, iter_estimators, package_of

#: A final estimator with a smaller table than this gains nothing from BLAS threads.
_MIN_CELLS_FOR_BLAS_THREADS = 100_000

NamedEstimators: TypeAlias = Sequence[tuple[str, BaseEstimator]]
CV: TypeAlias = int | str | BaseCrossValidator | Iterable[Split] | None


class _EngineStacking(stacking_base()):  # type: ignore[misc]
    """Comes between scikit-learn's two classes and their shared base, whose ``fit`` it replaces.

    So labels are checked and encoded, and new rows are predicted, by scikit-learn itself.
    """

    _groups: ArrayLike | None = None

    def fit(self, X: Table, y: Array, **fit_params: Any) -> Self:
        if isinstance(self.cv, str) and self.cv == "prefit":
            super().fit(X, y, **fit_params)
            return self
        names, estimators = validate_stacking(self)
        if unknown := fit_params.keys() - {"sample_weight"}:
            raise TypeError(f"fit takes sample_weight and groups, and not {sorted(unknown)}.")
        specs = [
            StackedEstimator(name, estimator, find_stack_method(self, name, estimator))
            for name, estimator in zip(names, estimators, strict=True)
            if estimator != "drop"
        ]
        folds, weights = self._folds(X, y), fit_params.get("sample_weight")
        fits = self._fit_base_estimators(
            specs, X, Target("", "regression", y, None), weights, folds
        )

        self.estimators_ = [results[-1].model for results in fits]
        self.stack_method_ = [spec.method for spec in specs]
        self.named_estimators_ = Bunch(**dict.fromkeys(names, "drop"))
        for spec, fitted in zip(specs, self.estimators_, strict=True):
            self.named_estimators_[spec.name] = fitted
            if hasattr(fitted, "feature_names_in_"):
                self.feature_names_in_ = fitted.feature_names_in_

        predictions = [
            _out_of_fold(spec, results[:-1], folds)
            for spec, results in zip(specs, fits, strict=True)
        ]
        if not folds.times_validated.all():
            rows = np.flatnonzero(folds.times_validated)
            X, y = (take_rows(data, rows) for data in indexable(X, y))
            fit_params = {} if weights is None else {"sample_weight": np.asarray(weights)[rows]}
        features = concatenate_predictions(self, X, predictions)
        # Once woken, BLAS threads spin for a while, and would slow the next fit of a search.
        small = features.shape[0] * features.shape[1] < _MIN_CELLS_FOR_BLAS_THREADS
        with thread_pools().limit(limits=1 if small else None, user_api="blas"):
            fit_single_estimator(self.final_estimator_, features, y, fit_params)
        return self

    def _folds(self, X: Table, y: Array) -> Folds:
        cv = check_cv(self.cv, y, classifier=is_classifier(self))
        if self._groups is not None and isinstance(self.cv, Integral | None):
            stratified = is_classifier(self) and y.ndim == 1
            cv = (StratifiedGroupKFold if stratified else GroupKFold)(cv.n_splits)
        rows = np.arange(len(y))
        splits = tuple((rows[train], rows[valid]) for train, valid in cv.split(X, y, self._groups))
        if not splits or not all(len(valid) for _, valid in splits):
            raise KstackError(
                "cv= gave no splits, or one with no rows to validate. Use fewer folds."
            )
        if self._groups is not None:
            groups = np.asarray(self._groups)
            if any(np.isin(groups[valid], groups[train]).any() for train, valid in splits):
                raise KstackError(
                    "cv= puts rows of one group on both sides of a split. Pass a number of folds "
                    "or a group splitter, or leave out groups."
                )
        return Folds(splits, len(y))

    def _fit_base_estimators(
        self,
        specs: Sequence["StackedEstimator"],
        X: Table,
        target: Target,
        weights: Array | None,
        folds: Folds,
    ) -> list[list[FoldResult]]:
        """For each estimator, the fits of the folds and then the one on all rows."""
        caches = cache_folders(self.cache)
        progress, max_tasks = Progress(bool(self.verbose)), count_workers(self.n_jobs)
        context = RunContext(seed=None, keep_models=True, digests=Digests(by_identity=not caches))
        members = []
        for spec in specs:
            prepared = PreparedStackedEstimator(
                spec=spec, X=X, target=target, weights=weights, refit=True
            )
            members.append(MemberTasks(spec.name, [prepared], folds, context))
        # Refits go first, as in scikit-learn, so that draws from NumPy's generator are the same.
        tasks = [task for member in members for task in member.tasks]
        tasks.sort(key=lambda task: task.index is not None)
        with Resources(caches, _usable_threads(), progress, max_tasks).runner(context) as runner:
            runner.add(members)
            runner.run(LongestFirst(runner, tasks), type(self).__name__)
            for member in members:
                runner.store.record_run(member, None, context.digests)
        for task, failure in runner.failures.values():
            if failure.traceback:  # Callers catch the estimator's own exception, so raise it here.
                task.prepared.fit(FoldContext(train=task.train, valid=task.valid, index=task.index))
            raise KstackError(f"Estimator {task.name!r} failed: {failure.cause}")
        fits = [[runner.results[task.key] for task in member.tasks] for member in members]
        for spec, results in zip(specs, fits, strict=True):
            if any(fit.info.get("converged") is False for fit in results):
                warnings.warn(f"{spec.name!r} did not converge.", ConvergenceWarning, stacklevel=5)
        return fits


class _GroupsMixin:
    """Adds ``groups`` to ``fit``. scikit-learn's own would refuse it without metadata routing."""

    def fit(
        self, X: Table, y: ArrayLike, *, groups: ArrayLike | None = None, **fit_params: object
    ) -> Self:
        """Fit the base estimators and the final estimator, as scikit-learn does.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)
        groups : array-like of shape (n_samples,), optional
            No fold splits the rows that share a value.
        **fit_params
            Only ``sample_weight``, which goes to every estimator.
        """
        self._groups = groups
        try:
            super().fit(X, y, **fit_params)  # type: ignore[misc]
        finally:
            del self._groups
        return self

    def fit_transform(self, X: Table, y: ArrayLike, **fit_params: Any) -> Table:
        """Fit, and return the base estimators' predictions for ``X``."""
        return self.fit(X, y, **fit_params).transform(X)  # type: ignore[attr-defined]


class StackingClassifier(_GroupsMixin, ensemble.StackingClassifier, _EngineStacking):  # type: ignore[misc]
    """`sklearn.ensemble.StackingClassifier`, with the same parameters, attributes and numbers.

    ``cv`` may also be a time-series or repeated splitter, and ``fit`` takes ``groups``.

    Parameters
    ----------
    cache : path or list of paths, optional
        A folder for the base estimators' out-of-fold predictions, so that a search over the
        final estimator makes them once.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> members = [("bayes", GaussianNB()), ("tree", DecisionTreeClassifier(random_state=0))]
    >>> StackingClassifier(members).fit(X, y).predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        estimators: NamedEstimators,
        final_estimator: BaseEstimator | None = None,
        *,
        cv: CV = None,
        stack_method: str = "auto",
        n_jobs: int | None = None,
        passthrough: bool = False,
        verbose: int = 0,
        cache: FilePath | Sequence[FilePath] | None = None,
    ) -> None:
        super().__init__(
            estimators,
            final_estimator,
            cv=cv,
            stack_method=stack_method,
            n_jobs=n_jobs,
            passthrough=passthrough,
            verbose=verbose,
        )
        self.cache = cache


class StackingRegressor(_GroupsMixin, ensemble.StackingRegressor, _EngineStacking):  # type: ignore[misc]
    """`sklearn.ensemble.StackingRegressor`, with the additions of `StackingClassifier`."""

    def __init__(
        self,
        estimators: NamedEstimators,
        final_estimator: BaseEstimator | None = None,
        *,
        cv: CV = None,
        n_jobs: int | None = None,
        passthrough: bool = False,
        verbose: int = 0,
        cache: FilePath | Sequence[FilePath] | None = None,
    ) -> None:
        super().__init__(
            estimators,
            final_estimator,
            cv=cv,
            n_jobs=n_jobs,
            passthrough=passthrough,
            verbose=verbose,
        )
        self.cache = cache


@dataclass(frozen=True)
class StackedEstimator:
    """A base estimator, and the method whose output is stacked."""

    #: It keeps the fits of two equal, unseeded estimators apart.
    name: str
    estimator: BaseEstimator
    method: str


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedStackedEstimator(Prepared):
    """A base estimator as the engine fits it. ``X`` and ``y`` are as the user gave them."""

    spec: StackedEstimator

    refit_needs_folds = False

    def key_data(self) -> Sequence[object]:
        dtypes = [str(dtype) for dtype in np.atleast_1d(getattr(self.X, "dtypes", ()))]
        # Thread counts are otherwise left out of the key.
        counts = [
            _given_threads(booster, part)
            for booster, part in iter_boosters(self.spec.estimator)
            if introspection.depends_on_threads(part)
        ]
        return self.X, dtypes, *counts

    def version_names(self, train: Rows, valid: Rows) -> Iterable[str]:
        return ["scikit-learn's stacking"]

    def expected_kind(self) -> Kind:
        return "value"

    def is_valid_result(self, result: FoldResult, n_valid: int) -> bool:
        return len(result.valid) == n_valid

    def cost(self, n_rows: int) -> float:
        shape: Sequence[int] = getattr(self.X, "shape", ())
        n_columns = shape[1] if len(shape) > 1 else 1
        return introspection.guess_seconds(self.spec.estimator, max(n_rows, 1), n_columns, 1)

    @cached_property
    def suits_threads(self) -> bool:
        estimator = self.spec.estimator
        # CatBoost is not silenced here, and has one logger for the whole process.
        if any(package_of(part) == "catboost" for part in iter_estimators(estimator)):
            return False
        # With several thread counts, it would change the process's count during other fits.
        if len(introspection.global_threads(estimator)) > 1:
            return False
        return introspection.suits_threads(estimator)

    @cached_property
    def sets_global_threads(self) -> bool:
        return bool(introspection.global_threads(self.spec.estimator))

    def fit(self, fold: FoldContext) -> FoldResult:
        estimator, y, empty = clone(self.spec.estimator), self.target.y, np.empty(0)
        fit_params = {} if self.weights is None else {"sample_weight": self.weights}
        with (
            _limiting_booster_threads(estimator, fold.n_threads),
            introspection.holding_global_threads(estimator),
        ):
            if fold.index is None:
                model = fit_single_estimator(estimator, self.X, y, fit_params)
                return FoldResult(valid=empty, test=empty, kind="value", model=model)
            X, _ = indexable(self.X, y)
            y_pred = fit_and_predict(
                estimator,
                X,
                y,
                train=fold.train,
                valid=fold.valid,
                fit_params=fit_params,
                method=self.spec.method,
            )
        # The cache holds one array of floats, so ``info`` says how to restore the original form.
        # For a multilabel target, probabilities come as a list with an array for each label.
        if isinstance(y_pred, list):
            info = {f"width {k}": part.shape[1] for k, part in enumerate(y_pred)}
            values = np.hstack(y_pred)
        else:
            info, values = {}, np.asarray(y_pred)
        info["whole"] = values.dtype.kind in "iu"
        floats = values if values.dtype == np.float32 else values.astype(np.float64)
        return FoldResult(valid=floats, test=empty, kind="value", info=info)


def _out_of_fold(
    spec: StackedEstimator, fits: Sequence[FoldResult], folds: Folds
) -> Array | list[Array]:
    """The predictions for the validated rows, in the form that the estimator gave them.

    Several predictions for one row are averaged, but of several labels the first counts.
    """
    times, info = folds.times_validated, fits[0].info
    values = folds.out_of_fold([fit.valid for fit in fits])
    if is_classifier(spec.estimator) and spec.method == "predict":
        for (_, valid), fit in zip(folds.splits[::-1], fits[::-1], strict=True):
            values[valid] = fit.valid
    integers = info.get("whole") and times.max() == 1
    values = values[times > 0].astype(int if integers else fits[0].valid.dtype)
    widths = [width for name, width in info.items() if name.startswith("width")]
    return np.hsplit(values, np.cumsum(widths)[:-1]) if widths else values


def _usable_threads() -> int:
    """How many threads BLAS and OpenMP may use now, which is fewer inside a joblib worker."""
    return max((int(pool["num_threads"]) for pool in thread_pools().info()), default=1)


def _given_threads(booster: Booster, estimator: BaseEstimator) -> int:
    """The thread count that the user gave a booster, and else 1."""
    return max(booster.value(estimator, "n_jobs") or 1, 1)


@contextmanager
def _limiting_booster_threads(estimator: BaseEstimator, threads: int) -> Iterator[None]:
    """For the length of one fit, limit the boosters that would take every core to ``threads``."""
    unlimited = [
        (part, part.n_jobs)
        for _, part in iter_boosters(estimator)
        if getattr(part, "n_jobs", 1) in (None, -1)
    ]
    if introspection.depends_on_threads(estimator):
        threads = 1
    for part, _ in unlimited:
        part.set_params(n_jobs=threads)
    yield
    for part, n_jobs in unlimited:
        part.set_params(n_jobs=n_jobs)
