"""The arithmetic of the built-in metrics.

Each takes the truth (class codes or values), the prediction and optional weights. They equal
scikit-learn's, without its input checks, which would take most of a cached run's time.
A score that the rows leave undefined, such as the AUC of one class, is NaN.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kstack.problem.types import Array

Formula = Callable[[Array, Array, Array | None], float]
#: A metric of labels, from confusion tables (true by predicted) along any leading axes.
TableFormula = Callable[[Array], Any]


def _mean(values: Array, weights: Array | None) -> float:
    return float(values.mean() if weights is None else values @ weights / weights.sum())


def _positives_above(positive: Array, score: Array, weights: Array | None) -> tuple[Array, Array]:
    """The weight of true and of false positives at each distinct score, from the highest down."""
    order = np.argsort(score)[::-1]
    ends = np.append(np.flatnonzero(np.diff(score[order])), len(order) - 1)
    if weights is None:
        true = np.cumsum(positive[order])[ends].astype(float)
        return true, ends + 1 - true
    return np.cumsum((weights * positive)[order])[ends], np.cumsum((weights * ~positive)[order])[
        ends
    ]


def _one_against_rest(formula: Formula) -> Formula:
    """Extend a binary formula to the mean over the classes that are present."""

    def extended(y: Array, score: Array, weights: Array | None) -> float:
        if score.ndim == 1:
            return formula(y == 1, score, weights)
        return float(
            np.mean([formula(y == k, score[:, k], weights) for k in np.flatnonzero(np.bincount(y))])
        )

    return extended


@_one_against_rest
def auc(positive: Array, score: Array, weights: Array | None) -> float:
    if weights is None:
        # Sorting values is several times faster than sorting their positions.
        high, low = np.sort(score.compress(positive)), np.sort(score.compress(~positive))
        below = low.searchsorted(high)
        tied = np.concatenate([low, np.full(1, np.nan, np.float32)]).take(below) == high
        beaten = 2 * below.sum() + (low.searchsorted(high[tied], "right") - below[tied]).sum()
        return float(beaten / np.float64(2 * len(high) * len(low)))
    true, false = _positives_above(positive, score, weights)
    return float(np.trapezoid(np.append(0, true), np.append(0, false)) / (true[-1] * false[-1]))


@_one_against_rest
def average_precision(positive: Array, score: Array, weights: Array | None) -> float:
    true, false = _positives_above(positive, score, weights)
    precision = np.nan_to_num(true / (true + false))
    return float(np.diff(true, prepend=0) @ precision / true[-1])


def gini(y: Array, score: Array, weights: Array | None) -> float:
    return 2 * auc(y, score, weights) - 1


def logloss(y: Array, probability: Array, weights: Array | None) -> float:
    if probability.ndim == 1:
        right = np.where(y == 1, probability, 1 - probability)
    else:
        right = probability[np.arange(len(y)), y]
    eps = np.finfo(np.float64).eps
    return -_mean(np.log(np.clip(right, eps, 1 - eps)), weights)


def _confusion(y: Array, label: Array, weights: Array | None) -> Array:
    size = max(y.max(), label.max(), 1) + 1
    return np.bincount(y * size + label, weights, size * size).reshape(size, size).astype(float)


def on_labels(of_table: TableFormula) -> Formula:
    """The formula that builds one confusion table and applies ``of_table``."""
    return lambda y, label, weights: float(of_table(_confusion(y, label, weights)))


def _right(tables: Array) -> Array:
    return tables.diagonal(axis1=-2, axis2=-1)


def _mean_of_defined(values: Array) -> Any:
    return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)


def accuracy(tables: Array) -> Any:
    return _right(tables).sum(axis=-1) / tables.sum(axis=(-2, -1))


def balanced_accuracy(tables: Array) -> Any:
    return _mean_of_defined(_right(tables) / tables.sum(axis=-1))


def _f1_by_class(tables: Array) -> Any:
    return 2 * _right(tables) / (tables.sum(axis=-2) + tables.sum(axis=-1))


def f1(tables: Array) -> Any:
    return np.nan_to_num(_f1_by_class(tables)[..., 1])


def macro_f1(tables: Array) -> Any:
    return _mean_of_defined(_f1_by_class(tables))


def mcc(tables: Array) -> Any:
    true, said, total = tables.sum(axis=-1), tables.sum(axis=-2), tables.sum(axis=(-2, -1))
    spread = (total**2 - np.vecdot(true, true)) * (total**2 - np.vecdot(said, said))
    agreement = _right(tables).sum(axis=-1) * total - np.vecdot(true, said)
    return np.where(spread > 1e-12 * total**4, agreement / np.sqrt(spread), 0.0)


def qwk(tables: Array) -> Any:
    steps = np.arange(tables.shape[-1])
    cost = np.subtract.outer(steps, steps) ** 2
    by_chance = np.vecdot(tables.sum(axis=-1) @ cost, tables.sum(axis=-2))
    return 1 - (cost * tables).sum(axis=(-2, -1)) * tables.sum(axis=(-2, -1)) / by_chance


def mean_average_precision(y: Array, top: Array, weights: Array | None) -> float:
    return _mean((top == y[:, None]) @ (1 / np.arange(1, top.shape[1] + 1)), weights)


def rmse(y: Array, value: Array, weights: Array | None) -> float:
    return float(np.sqrt(_mean((y - value) ** 2, weights)))


def rmsle(y: Array, value: Array, weights: Array | None) -> float:
    return rmse(np.log1p(y), np.log1p(value), weights)


def mae(y: Array, value: Array, weights: Array | None) -> float:
    return _mean(np.abs(y - value), weights)


def r2(y: Array, value: Array, weights: Array | None) -> float:
    spread = _mean((y - _mean(y, weights)) ** 2, weights)
    return 1 - _mean((y - value) ** 2, weights) / spread if spread else np.nan
