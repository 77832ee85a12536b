"""scikit-learn's stacking estimators, with their base estimators fitted by kstack's engine."""

import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.ensemble._base import _fit_single_estimator
from sklearn.ensemble._stacking import _BaseStacking
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, check_cv
from sklearn.utils import Bunch, _safe_indexing, indexable

from kstack.engine.devices import count_threads, count_workers, thread_pools
from kstack.engine.keys import Digests, Places
from kstack.engine.ledger import Ledger
from kstack.engine.level import fit_all
from kstack.engine.member import MemberPlan
from kstack.engine.progress import Progress
from kstack.engine.session import Resources, cache_folders
from kstack.messages import KstackError
from kstack.models.plain import Call, PlainJob, out_of_fold
from kstack.problem.folds import Folds
from kstack.problem.job import Fit
from kstack.problem.target import Target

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
            Call(name, one, self._method_name(name, one, self.stack_method))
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
        self, calls: Sequence[Call], X: Any, target: Target, weights: Any, folds: Folds
    ) -> list[list[Fit]]:
        """For each estimator, the fits of the folds and then the one on all rows."""
        width, caches = count_workers(self.n_jobs), cache_folders(self.cache)
        resources = Resources(caches, count_threads(), Progress(bool(self.verbose)), width)
        given = {"X": X, "target": target, "weights": weights, "log": False, "refit": True}
        digests = Digests() if caches else Places()
        with resources.session(None, keep_models=True, digests=digests) as session:
            ledger = Ledger(session)
            plans = [
                MemberPlan(c.name, [PlainJob(recipe=c, **given)], folds, session) for c in calls
            ]
            # In scikit-learn's order, so that draws from NumPy's global generator are the same.
            units = [u for plan in plans for u in ledger.lacking(plan, plan.plan_refits(0, None))]
            units += [u for plan in plans for u in ledger.lacking(plan, plan.fold_units(0))]
            fit_all(units, ledger, type(self).__name__)
            for plan in plans:
                ledger.record(plan)
        for unit, failure in ledger.failed.values():
            if failure.traceback:  # Callers catch the estimator's own exception, so raise it here.
                unit.job.fit(unit.train, unit.valid, 0, 0, 1, ())
            raise KstackError(f"Estimator {unit.member!r} failed: {failure.cause}")
        fits = [[ledger.fits[unit.key] for unit in plan.units] for plan in plans]
        for call, own in zip(calls, fits, strict=True):
            if any(fit.details.get("converged") is False for fit in own):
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
