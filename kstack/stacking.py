"""scikit-learn's stacking estimators, with their base estimators fitted by kstack's engine."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.ensemble._base import _fit_single_estimator
from sklearn.ensemble._stacking import _BaseStacking
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.model_selection._validation import _fit_and_predict
from sklearn.utils import Bunch, _safe_indexing, indexable

from kstack._typing import Kind, Rows
from kstack.data.folds import Folds
from kstack.data.target import Target
from kstack.engine.cache import cache_folders
from kstack.engine.pool import count_workers
from kstack.engine.runner import LongestFirst, Progress, Resources
from kstack.engine.tasks import Digests, MemberTasks, RunContext, thread_pools
from kstack.exceptions import KstackError
from kstack.members import introspection
from kstack.members.base import Fold, FoldResult, Prepared
from kstack.members.introspection import booster_for, clone, iter_estimators, package_of


@dataclass(frozen=True)
class StackedEstimator:
    """An estimator, and the method whose answers are stacked."""

    #: It keeps the fits of two equal, unseeded estimators apart.
    name: str
    estimator: Any
    method: str


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedStackedEstimator(Prepared):
    """``X`` and the target's ``y`` are whatever the estimator takes."""

    spec: StackedEstimator

    refit_needs_folds = False

    def key_data(self) -> Sequence[object]:
        dtypes = [str(dtype) for dtype in np.atleast_1d(getattr(self.X, "dtypes", ()))]
        # Thread counts are otherwise left out of the key.
        counts = [
            _own_threads(part)
            for part in iter_estimators(self.spec.estimator)
            if booster_for(part) and introspection.depends_on_threads(part)
        ]
        return self.X, dtypes, *counts

    def numerics(self, train: Rows, valid: Rows) -> Iterable[str]:
        return ["scikit-learn's stacking"]

    def expected_kind(self) -> Kind:
        return "value"

    def is_valid_result(self, result: FoldResult, n_valid: int) -> bool:
        return len(result.valid) == n_valid

    def cost(self, n_rows: int) -> float:
        n_columns = (*getattr(self.X, "shape", (0,)), 1)[1]
        return introspection.guess_seconds(self.spec.estimator, max(n_rows, 1), n_columns, 1)

    @cached_property
    def suits_threads(self) -> bool:
        # Left to talk, CatBoost does so through one logger for the whole process.
        talks = any(package_of(part) == "catboost" for part in iter_estimators(self.spec.estimator))
        # One estimator with several counts would change the process's under the fits beside it.
        mixed = len(introspection.global_threads(self.spec.estimator)) > 1
        return introspection.suits_threads(self.spec.estimator) and not talks and not mixed

    @cached_property
    def sets_global_threads(self) -> bool:
        return bool(introspection.global_threads(self.spec.estimator))

    def fit(self, fold: Fold) -> FoldResult:
        estimator, y, none = clone(self.spec.estimator), self.target.y, np.empty(0)
        params = {} if self.weights is None else {"sample_weight": self.weights}
        with (
            _boosters_within(estimator, fold.n_threads),
            introspection.holding_global_threads(estimator),
        ):
            if fold.index is None:
                model = _fit_single_estimator(estimator, self.X, y, params)
                return FoldResult(none, none, "value", model=model)
            X = indexable(self.X, y)[0]
            answer = _fit_and_predict(
                estimator, X, y, fold.train, fold.valid, params, self.spec.method
            )
        # With several labels to a row, probabilities come as a list with an array for each label.
        widths = [part.shape[1] for part in answer] if isinstance(answer, list) else []
        values = np.hstack(answer) if widths else np.asarray(answer)
        info = {f"width {k}": width for k, width in enumerate(widths)}
        info["whole"] = values.dtype.kind in "iu"
        floats = values if values.dtype == np.float32 else values.astype(np.float64)
        return FoldResult(floats, none, "value", info=info)


def out_of_fold(fits: Sequence[FoldResult], folds: Folds, *, labels: bool) -> Any:
    """The answers for the rows that are validated, in the form that the estimator gave them.

    Several answers for one row are averaged, but of several labels the first counts.
    """
    times, info = folds.times_validated, fits[0].info
    values = folds.out_of_fold([fit.valid for fit in fits])
    if labels:
        for (_, valid), fit in zip(folds.splits[::-1], fits[::-1], strict=True):
            values[valid] = fit.valid
    values = values[times > 0]
    values = values.astype(int if info.get("whole") and times.max() == 1 else fits[0].valid.dtype)
    widths = [width for name, width in info.items() if name.startswith("width")]
    return np.hsplit(values, np.cumsum(widths)[:-1]) if widths else values


def _usable_threads() -> int:
    """How many threads BLAS and OpenMP may use now, which is fewer inside another's worker."""
    return max((int(pool["num_threads"]) for pool in thread_pools().info()), default=1)


def _own_threads(estimator: Any) -> int:
    """The thread count that the user gave a booster, and else 1."""
    booster = booster_for(estimator)
    assert booster is not None
    return max(booster.value(estimator, "n_jobs") or 1, 1)


@contextmanager
def _boosters_within(estimator: Any, threads: int) -> Iterator[None]:
    """Hold boosters that would take every core to their share, for the length of one fit."""
    boosters = [part for part in iter_estimators(estimator) if booster_for(part)]
    greedy = [(one, one.n_jobs) for one in boosters if getattr(one, "n_jobs", 1) in (None, -1)]
    if introspection.depends_on_threads(estimator):
        threads = 1
    for one, _ in greedy:
        one.set_params(n_jobs=threads)
    yield
    for one, own in greedy:
        one.set_params(n_jobs=own)


#: A final estimator with fewer numbers than this to learn from gains nothing from BLAS threads.
_SMALL = 100_000


class _OnEngine(_BaseStacking):  # type: ignore[misc]
    """Comes between scikit-learn's two classes and their shared base, whose ``fit`` it replaces.

    So labels are checked and encoded, and new rows are predicted, by scikit-learn itself.
    """

    _groups = None

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        if isinstance(self.cv, str) and self.cv == "prefit":
            super().fit(X, y, **fit_params)
            return self
        self._validate_params()
        names, estimators = self._validate_estimators()
        self._validate_final_estimator()
        if unknown := fit_params.keys() - {"sample_weight"}:
            raise TypeError(f"fit takes sample_weight and groups, and not {sorted(unknown)}.")
        calls = [
            StackedEstimator(name, one, self._method_name(name, one, self.stack_method))
            for name, one in zip(names, estimators, strict=True)
            if one != "drop"
        ]
        folds, weights = self._folds(X, y), fit_params.get("sample_weight")
        fits = self._fit_calls(calls, X, Target("", "regression", y, None), weights, folds)

        self.estimators_ = [own[-1].model for own in fits]
        self.stack_method_ = [call.method for call in calls]
        self.named_estimators_ = Bunch(**dict.fromkeys(names, "drop"))
        for call, fitted in zip(calls, self.estimators_, strict=True):
            self.named_estimators_[call.name] = fitted
            if hasattr(fitted, "feature_names_in_"):
                self.feature_names_in_ = fitted.feature_names_in_

        answers = [
            out_of_fold(
                own[:-1], folds, labels=is_classifier(c.estimator) and c.method == "predict"
            )
            for c, own in zip(calls, fits, strict=True)
        ]
        if not folds.times_validated.all():
            rows = np.flatnonzero(folds.times_validated)
            X, y = (_safe_indexing(one, rows) for one in indexable(X, y))
            fit_params = {} if weights is None else {"sample_weight": np.asarray(weights)[rows]}
        features = self._concatenate_predictions(X, answers)
        # Once woken, BLAS threads spin for a while, and would slow the next fit of a search.
        few = features.shape[0] * features.shape[1] < _SMALL
        with thread_pools().limit(limits=1 if few else None, user_api="blas"):
            _fit_single_estimator(self.final_estimator_, features, y, fit_params)
        return self

    def _folds(self, X: Any, y: Any) -> Folds:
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

    def _fit_calls(
        self, calls: Sequence[StackedEstimator], X: Any, target: Target, weights: Any, folds: Folds
    ) -> list[list[FoldResult]]:
        """For each estimator, the fits of the folds and then the one on all rows."""
        caches = cache_folders(self.cache)
        progress, max_tasks = Progress(bool(self.verbose)), count_workers(self.n_jobs)
        context = RunContext(seed=None, keep_models=True, digests=Digests(by_identity=not caches))
        members = []
        for call in calls:
            prepared = PreparedStackedEstimator(
                spec=call, X=X, target=target, weights=weights, refit=True
            )
            members.append(MemberTasks(call.name, [prepared], folds, context))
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
                task.member.fit(
                    Fold(source=task.member, train=task.train, valid=task.valid, index=task.index)
                )
            raise KstackError(f"Estimator {task.name!r} failed: {failure.cause}")
        fits = [[runner.results[task.key] for task in member.tasks] for member in members]
        for call, own in zip(calls, fits, strict=True):
            if any(fit.info.get("converged") is False for fit in own):
                warnings.warn(f"{call.name!r} did not converge.", ConvergenceWarning, stacklevel=5)
        return fits


class _Front:
    """What the two classes add to scikit-learn's signatures."""

    def fit(self, X: Any, y: Any, *, groups: Any = None, **fit_params: Any) -> Self:
        """Fit as scikit-learn does. No fold splits the rows that share a value of ``groups``."""
        self._groups = groups
        try:
            super().fit(X, y, **fit_params)  # type: ignore[misc]
        finally:
            del self._groups
        return self

    def fit_transform(self, X: Any, y: Any, **fit_params: Any) -> Any:
        """Fit, and return the base estimators' predictions for ``X``."""
        return self.fit(X, y, **fit_params).transform(X)  # type: ignore[attr-defined]


class StackingClassifier(_Front, ensemble.StackingClassifier, _OnEngine):  # type: ignore[misc]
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
        estimators: Any,
        final_estimator: Any = None,
        *,
        cv: Any = None,
        stack_method: str = "auto",
        n_jobs: int | None = None,
        passthrough: bool = False,
        verbose: int = 0,
        cache: Any = None,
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


class StackingRegressor(_Front, ensemble.StackingRegressor, _OnEngine):  # type: ignore[misc]
    """`sklearn.ensemble.StackingRegressor`, with the additions of `StackingClassifier`."""

    def __init__(
        self,
        estimators: Any,
        final_estimator: Any = None,
        *,
        cv: Any = None,
        n_jobs: int | None = None,
        passthrough: bool = False,
        verbose: int = 0,
        cache: Any = None,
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
