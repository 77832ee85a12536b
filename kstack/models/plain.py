"""An estimator fitted as scikit-learn's stacking fits it: nothing prepared, seeded or reread."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.ensemble._base import _fit_single_estimator
from sklearn.model_selection._validation import _fit_and_predict
from sklearn.utils import indexable

from kstack.models import settings
from kstack.models.anatomy import fresh, package_of, parts
from kstack.models.boosters import booster_for
from kstack.problem.folds import Folds
from kstack.problem.job import Fit, Job
from kstack.problem.types import Kind, Rows


@dataclass(frozen=True)
class Call:
    """An estimator, and the method whose answers are stacked."""

    #: It keeps the fits of two equal, unseeded estimators apart.
    name: str
    estimator: Any
    method: str


@dataclass(frozen=True, eq=False, kw_only=True)
class PlainJob(Job):
    """``X`` and the target's ``y`` are whatever the estimator takes."""

    recipe: Call
    X: Any

    def data(self) -> Sequence[Any]:
        dtypes = [str(dtype) for dtype in np.atleast_1d(getattr(self.X, "dtypes", ()))]
        # Thread counts are otherwise left out of the key.
        counts = [
            _own_threads(part)
            for part in parts(self.recipe.estimator)
            if booster_for(part) and settings.depends_on_threads(part)
        ]
        return self.X, dtypes, *counts

    def kinds(self, train: Rows, valid: Rows) -> Iterable[str]:
        return ["scikit-learn's stacking"]

    def expected_kind(self) -> Kind:
        return "value"

    def could_give(self, fit: Fit, n_valid: int) -> bool:
        return len(fit.valid) == n_valid

    def cost(self, n_rows: int) -> float:
        n_columns = (*getattr(self.X, "shape", (0,)), 1)[1]
        return settings.guess_seconds(self.recipe.estimator, max(n_rows, 1), n_columns, 1)

    @cached_property
    def suits_threads(self) -> bool:
        # Left to talk, CatBoost does so through one logger for the whole process.
        talks = any(package_of(part) == "catboost" for part in parts(self.recipe.estimator))
        # One estimator with several counts would change the process's under the fits beside it.
        mixed = len(settings.global_threads(self.recipe.estimator)) > 1
        return settings.suits_threads(self.recipe.estimator) and not talks and not mixed

    @cached_property
    def sets_global_threads(self) -> bool:
        return bool(settings.global_threads(self.recipe.estimator))

    def fit(
        self,
        train: Rows,
        valid: Rows,
        seed: int,
        repeat: int,
        threads: int,
        folds: Sequence[dict[str, Any]],
    ) -> Fit:
        estimator, y, none = fresh(self.recipe.estimator), self.target.y, np.empty(0)
        params = {} if self.weights is None else {"sample_weight": self.weights}
        with _boosters_within(estimator, threads), settings.holding_global_threads(estimator):
            if not len(valid):
                model = _fit_single_estimator(estimator, self.X, y, params)
                return Fit(none, none, "value", model=model)
            X = indexable(self.X, y)[0]
            answer = _fit_and_predict(estimator, X, y, train, valid, params, self.recipe.method)
        # With several labels to a row, probabilities come as a list with an array for each label.
        widths = [part.shape[1] for part in answer] if isinstance(answer, list) else []
        values = np.hstack(answer) if widths else np.asarray(answer)
        details = {f"width {k}": width for k, width in enumerate(widths)}
        details["whole"] = values.dtype.kind in "iu"
        floats = values if values.dtype == np.float32 else values.astype(np.float64)
        return Fit(floats, none, "value", details=details)


def out_of_fold(fits: Sequence[Fit], folds: Folds, *, labels: bool) -> Any:
    """The answers for the rows that are validated, in the form that the estimator gave them.

    Several answers for one row are averaged, but of several labels the first counts.
    """
    total = np.zeros((folds.n_rows, *fits[0].valid.shape[1:]))
    for (_, valid), fit in zip(folds.splits[::-1], fits[::-1], strict=True):
        total[valid] = fit.valid if labels else total[valid] + fit.valid
    times, details = folds.times_validated, fits[0].details
    values = total[times > 0] if labels else (total[times > 0].T / times[times > 0]).T
    values = values.astype(
        int if details.get("whole") and times.max() == 1 else fits[0].valid.dtype
    )
    widths = [width for name, width in details.items() if name.startswith("width")]
    return np.hsplit(values, np.cumsum(widths)[:-1]) if widths else values


def _own_threads(estimator: Any) -> int:
    """The thread count that the user gave a booster, and else 1."""
    booster = booster_for(estimator)
    assert booster is not None
    return max(booster.value(estimator, "n_jobs") or 1, 1)


@contextmanager
def _boosters_within(estimator: Any, threads: int) -> Iterator[None]:
    """Hold boosters that would take every core to their share, for the length of one fit."""
    boosters = [part for part in parts(estimator) if booster_for(part)]
    greedy = [(one, one.n_jobs) for one in boosters if getattr(one, "n_jobs", 1) in (None, -1)]
    if settings.depends_on_threads(estimator):
        threads = 1
    for one, _ in greedy:
        one.set_params(n_jobs=threads)
    yield
    for one, own in greedy:
        one.set_params(n_jobs=own)
