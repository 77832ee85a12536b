"""The arithmetic of the built-in metrics.

Each takes the truth (class codes or values), the prediction and optional weights. They equal
scikit-learn's, without its input checks, which would take most of a cached run's time.
A score that the rows leave undefined, such as the AUC of one class, is NaN.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from kstack._typing import Array


class Confusion(NamedTuple):
    """The sums of a confusion table that label metrics need. Its size is linear in the classes.

    The last axis runs over the classes. Any leading axes hold several tables.
    """

    true: Array
    predicted: Array
    correct: Array
    #: The sum of squared distances between true and predicted class codes, with no class axis.
    squared_error: Array


#: A metric of ``(y, y_pred, weights)``, and for some of one more value for each row.
Formula: TypeAlias = Callable[..., float]
#: A metric of labels, which gives a score for each confusion table.
TableFormula: TypeAlias = Callable[[Confusion], Array]


def _one_against_rest(formula: Formula) -> Formula:
    """Extend a binary formula to the mean over the classes that are present."""

    def extended(y: Array, score: Array, weights: Array | None) -> float:
        if score.ndim == 1:
            return formula(y == 1, score, weights)
        present = np.flatnonzero(np.bincount(y))
        return float(np.mean([formula(y == k, score[:, k], weights) for k in present]))

    return extended


@_one_against_rest
def auc(positive: Array, score: Array, weights: Array | None) -> float:
    if weights is None:
        # The Mann-Whitney U statistic, since `sort` is several times faster than `argsort`.
        positives, negatives = np.sort(score.compress(positive)), np.sort(score.compress(~positive))
        below = negatives.searchsorted(positives)
        tied = np.concatenate([negatives, np.full(1, np.nan, np.float32)]).take(below) == positives
        twice_u = (
            2 * below.sum() + (negatives.searchsorted(positives[tied], "right") - below[tied]).sum()
        )
        return float(twice_u / np.float64(2 * len(positives) * len(negatives)))
    true, false = _positives_above(positive, score, weights)
    return float(np.trapezoid(np.append(0, true), np.append(0, false)) / (true[-1] * false[-1]))


@_one_against_rest
def average_precision(positive: Array, score: Array, weights: Array | None) -> float:
    true, false = _positives_above(positive, score, weights)
    precision = np.nan_to_num(true / (true + false))
    return float(np.diff(true, prepend=0) @ precision / true[-1])


def gini(y: Array, score: Array, weights: Array | None) -> float:
    """The normalised Gini coefficient of amounts, which for classes is 2 AUC - 1."""
    if y.dtype.kind != "f":
        return 2 * auc(y, score, weights) - 1
    if np.ptp(y) == 0:
        return np.nan
    weights = np.ones(len(y)) if weights is None else weights
    deviations = weights * (y - _mean(y, weights))
    return float(deviations @ _ranks(score, weights) / (deviations @ _ranks(y, weights)))


def logloss(y: Array, probability: Array, weights: Array | None) -> float:
    if probability.ndim == 1:
        right = np.where(y == 1, probability, 1 - probability)
    else:
        right = probability[np.arange(len(y)), y]
    eps = np.finfo(np.float64).eps
    return -_mean(np.log(np.clip(right, eps, 1 - eps)), weights)


def brier(y: Array, probability: Array, weights: Array | None) -> float:
    if probability.ndim == 1:
        return _mean((y - probability) ** 2, weights)
    return _mean(((np.eye(probability.shape[1])[y] - probability) ** 2).sum(axis=1), weights)


def on_labels(of_table: TableFormula) -> Formula:
    """The formula that builds one confusion table and applies ``of_table``."""
    return lambda y, label, weights: float(of_table(_confusion(y, label, weights)))


def accuracy(table: Confusion) -> Array:
    return np.asarray(table.correct.sum(axis=-1) / table.true.sum())


def balanced_accuracy(table: Confusion) -> Array:
    return _mean_of_defined(table.correct / table.true)


def f1(table: Confusion) -> Array:
    return np.nan_to_num(_f1_by_class(table)[..., 1])


def macro_f1(table: Confusion) -> Array:
    return _mean_of_defined(_f1_by_class(table))


def mcc(table: Confusion) -> Array:
    """The Matthews correlation coefficient."""
    true, predicted, total = table.true, table.predicted, table.true.sum()
    spread = (total**2 - true @ true) * (total**2 - np.vecdot(predicted, predicted))
    agreement = table.correct.sum(axis=-1) * total - predicted @ true
    return np.where(spread > 1e-12 * total**4, agreement / np.sqrt(spread), 0.0)


def qwk(table: Confusion) -> Array:
    """Cohen's kappa with quadratic weights."""
    true, total = table.true, table.true.sum()
    # Centred on the most frequent class, to limit rounding error in the sums below.
    steps = np.arange(len(true)) - true.argmax()
    # For each class, the squared error of predicting it for every row.
    errors = total * steps**2 - 2 * (true @ steps) * steps + true @ steps**2
    return np.asarray(1 - table.squared_error * total / (table.predicted @ errors))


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


def mape(y: Array, value: Array, weights: Array | None) -> float:
    return _mean(np.abs(y - value) / np.maximum(np.abs(y), np.finfo(np.float64).eps), weights)


def smape(y: Array, value: Array, weights: Array | None) -> float:
    """From 0 to 2. Predicting 0 for a 0 is no error."""
    return _mean(np.nan_to_num(2 * np.abs(y - value) / (np.abs(y) + np.abs(value))), weights)


def pinball(quantile: float) -> Formula:
    """The formula for the loss that is least at this quantile."""
    return lambda y, value, weights: _mean(
        np.maximum(quantile * (y - value), (1 - quantile) * (value - y)), weights
    )


def pearson(y: Array, score: Array, weights: Array | None) -> float:
    if np.ptp(y) == 0 or np.ptp(score) == 0:
        return np.nan
    y, score = (values - _mean(values, weights) for values in (y, score.astype(np.float64)))
    spread = np.sqrt(_mean(y**2, weights) * _mean(score**2, weights))
    return float(_mean(y * score, weights) / spread)


def spearman(y: Array, score: Array, weights: Array | None) -> float:
    weights = np.ones(len(y)) if weights is None else weights
    return pearson(_ranks(y, weights), _ranks(score, weights), weights)


def ndcg(k: int, *, exponential: bool) -> Formula:
    """The formula for the mean NDCG of the queries' first ``k`` rows. Ties share their gains."""

    def formula(y: Array, score: Array, weights: Array | None, groups: Array) -> float:
        queries = np.unique(groups, return_inverse=True)[1]
        gains = 2.0**y - 1 if exponential else y
        best = _discounted_gains(gains, gains, queries, k)
        by_query = _discounted_gains(gains, score, queries, k) / np.where(best > 0, best, np.inf)
        if weights is not None:
            weights = np.bincount(queries, weights) / np.bincount(queries)
        return _mean(by_query, weights)

    return formula


def c_index(time: Array, score: Array, weights: Array | None, event: Array) -> float:
    """Harrell's concordance index, where a higher score means a later event."""
    weights = np.ones(len(time)) if weights is None else weights
    # A row that is censored has outlasted an event at the same time.
    places = 2 * np.unique(time, return_inverse=True)[1] + ~event
    ranks = np.unique(score, return_inverse=True)[1]
    concordant = comparable = np.float64(0)
    # Each pair is counted at the highest bit in which its places differ, which takes n log² n.
    for bit in range(int(places.max()).bit_length()):
        is_later = ((places >> bit) & 1).astype(bool)
        is_earlier = event & ~is_later
        starts = (places >> (bit + 1)) * len(time)
        later = (starts + ranks)[is_later]
        order = later.argsort()
        later, cumulative = later[order], np.append(0, weights[is_later][order].cumsum())
        start, rank = starts[is_earlier], ranks[is_earlier]
        first, lower, higher, end = (
            cumulative[later.searchsorted(start + step)] for step in (0, rank, rank + 1, len(time))
        )
        concordant += weights[is_earlier] @ (end - (lower + higher) / 2)
        comparable += weights[is_earlier] @ (end - first)
    return float(concordant / comparable)


def _discounted_gains(gains: Array, score: Array, queries: Array, k: int) -> Array:
    """Each query's discounted cumulative gain, with its rows in the order of ``score``."""
    order = np.lexsort((-score, queries))
    gains, score, queries = gains[order], score[order], queries[order]
    positions = np.arange(len(order)) - queries.searchsorted(queries)
    discounts = np.where(positions < k, 1 / np.log2(positions + 2), 0)
    ties = np.append(0, np.cumsum((np.diff(queries) != 0) | (np.diff(score) != 0)))
    shared_gains = np.bincount(ties, gains) / np.bincount(ties)
    return np.bincount(queries, shared_gains[ties] * discounts)


def _mean(values: Array, weights: Array | None) -> float:
    return float(values.mean() if weights is None else values @ weights / weights.sum())


def _positives_above(positive: Array, score: Array, weights: Array | None) -> tuple[Array, Array]:
    """The weight of true and of false positives at each distinct score, from the highest down."""
    order = np.argsort(score)[::-1]
    ends = np.append(np.flatnonzero(np.diff(score[order])), len(order) - 1)
    if weights is None:
        true = np.cumsum(positive[order])[ends].astype(float)
        return true, ends + 1 - true
    true = np.cumsum((weights * positive)[order])[ends]
    false = np.cumsum((weights * ~positive)[order])[ends]
    return true, false


def _ranks(values: Array, weights: Array) -> Array:
    """The weight of the rows below each value, plus half that of its ties."""
    codes = np.unique(values, return_inverse=True)[1]
    tied = np.bincount(codes, weights)
    return np.asarray((tied.cumsum() - tied / 2)[codes])


def _confusion(y: Array, label: Array, weights: Array | None) -> Confusion:
    size = max(y.max(), label.max(), 1) + 1
    weights = np.ones(len(y)) if weights is None else weights
    return Confusion(
        true=np.bincount(y, weights, size),
        predicted=np.bincount(label, weights, size),
        correct=np.bincount(y, weights * (y == label), size),
        squared_error=weights @ (y - label) ** 2,
    )


def _mean_of_defined(values: Array) -> Array:
    return np.asarray(np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1))


def _f1_by_class(table: Confusion) -> Array:
    return np.asarray(2 * table.correct / (table.predicted + table.true))
