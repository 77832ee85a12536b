"""From a tidy frame to the well-scaled matrix that a network, a kernel or a linear model needs."""

from typing import Any, Self

import numpy as np
import pandas as pd

from kstack.models.recipe.scouting import gains
from kstack.models.recipe.tidy import FEW_LEVELS, Step, categories_of
from kstack.problem.types import Array

#: Scaled features are cut off here, so that one extreme test row cannot throw a model.
_MOST_DEVIATIONS = 5
#: A level needs this many rows to get an indicator.
_FEWEST_ROWS = 5
_ROWS_TO_LEARN = 50_000
_BLOCK = 50_000


class Scaled(Step):
    """Standardise numbers, with long tails pulled in, and give indicators to gaps and levels.

    Parameters
    ----------
    splines : int, default=0
        Each number also gets this many ramps, between its quantiles: a linear spline basis.
    """

    def __init__(self, splines: int = 0) -> None:
        self.splines = splines

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        X = X.iloc[:: 1 + len(X) // _ROWS_TO_LEARN]
        self.levels_ = {name: _frequent(X[name].cat.codes) for name in categories_of(X)}
        numbers = self._numbers(X)
        self.gappy_ = np.isnan(numbers).any(axis=0)
        self.medians_ = _medians(numbers, 0)
        numbers = np.where(np.isnan(numbers), self.medians_, numbers)
        self.widths_ = _medians(np.where(numbers == 0, np.nan, np.abs(numbers)), 1) / 4
        self.tailed_ = _skew(np.arcsinh(numbers / self.widths_)) < _skew(numbers) - 0.5
        numbers = self._pulled_in(numbers)
        self.means_ = numbers.mean(axis=0)
        self.deviations_ = np.where(np.ptp(numbers, axis=0) > 0, numbers.std(axis=0), np.inf)
        quantiles = np.quantile(numbers, np.linspace(0, 1, self.splines + 1), axis=0).T
        self.knots_ = {k: own for k, own in enumerate(map(np.unique, quantiles)) if len(own) > 2}
        return self

    def transform(self, X: pd.DataFrame) -> Array:
        return np.vstack([self._block(X.iloc[k : k + _BLOCK]) for k in range(0, len(X), _BLOCK)])

    def _block(self, X: pd.DataFrame) -> Array:
        gaps = np.isnan(numbers := self._numbers(X))
        numbers = self._pulled_in(np.where(gaps, self.medians_, numbers))
        standard = (numbers - self.means_) / self.deviations_
        ramps = [
            np.clip((numbers[:, [k]] - knots[:-1]) / np.diff(knots), 0, 1) - 0.5
            for k, knots in self.knots_.items()
        ]
        levels = [
            X[name].cat.codes.to_numpy()[:, None] == own for name, own in self.levels_.items()
        ]
        standard = np.clip(standard, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return np.hstack([standard, gaps[:, self.gappy_], *ramps, *levels], dtype=np.float32)

    def _numbers(self, X: pd.DataFrame) -> Array:
        return X.drop(columns=list(self.levels_)).to_numpy(np.float64)

    def _pulled_in(self, numbers: Array) -> Array:
        return np.where(self.tailed_, np.arcsinh(numbers / self.widths_), numbers)


class Emphasised(Step):
    """Stretch the columns of a matrix that matter, so that a smooth model heeds the rest less.

    Parameters
    ----------
    scout : classifier or regressor
        A small booster. Each column is multiplied by a power of its ``feature_importances_``.
    power : float, default=0.5
    random_state : int, optional
    """

    def __init__(self, scout: Any, power: float = 0.5, random_state: int | None = None) -> None:
        self.scout = scout
        self.power = power
        self.random_state = random_state

    def fit(self, X: Array, y: Array) -> Self:
        used = gains(self.scout, X, np.asarray(y), self.random_state)
        factors = used**self.power if used.any() else used + 1
        self.factors_ = (factors / np.sqrt(np.mean(factors**2))).astype(np.float32)
        return self

    def transform(self, X: Array) -> Array:
        return np.asarray(X * self.factors_)


class LogIfSkewed(Step):
    """For ``TransformedTargetRegressor``: the logarithm of a positive target that it evens out."""

    def fit(self, X: Array, y: Any = None) -> Self:
        self.log_ = bool(X.min() > 0 and _skew(np.log(X)) < 0.5 and _skew(X) > 1)
        # A line that runs on past the training rows would explode on the way back.
        self.most_ = self.transform(X).max() + np.log(1.5)
        return self

    def transform(self, X: Array) -> Array:
        return np.log(X) if self.log_ else X

    def inverse_transform(self, X: Array) -> Array:
        return np.exp(np.minimum(X, self.most_)) if self.log_ else X


def _frequent(codes: pd.Series) -> Array:
    counts = codes.value_counts()
    enough = max(np.count_nonzero(counts >= _FEWEST_ROWS), 1)
    return counts.index[: 1 if len(counts) == 2 else min(enough, FEW_LEVELS)].to_numpy()


def _medians(numbers: Array, default: float) -> Array:
    return np.asarray(np.nanmedian(np.where(np.isnan(numbers).all(axis=0), default, numbers), 0))


def _skew(numbers: Array) -> Array:
    """How lopsided each column is, to either side."""
    centred = numbers - numbers.mean(axis=0)
    cubed_deviations = np.maximum(centred.std(axis=0) ** 3, 1e-300)
    return np.asarray(np.abs((centred * centred * centred).mean(axis=0)) / cubed_deviations)
