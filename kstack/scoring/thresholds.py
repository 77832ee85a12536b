"""Decisions: how predictions become labels.

A decision is a threshold for two classes, a multiplier for each of several classes, or cut points
between ordered labels. Each is fitted by moving one boundary at a time to its best place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kstack._typing import Array, Kind
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.scoring.formulas import Confusion
from kstack.scoring.metrics import Scoring

Decision: TypeAlias = float | Array

_SWEEPS = 3
#: How many places are tried for a lone threshold, for one boundary of several, and for a metric
#: that must be called once for each.
_PLACES, _PLACES_EACH, _PLACES_SLOW = 4096, 256, 48
#: The most classes whose boundaries are moved one at a time: for a built-in metric, and for one
#: that must be called for each place. Beyond that, the search is slow and mostly fits noise.
_MOST_CLASSES, _MOST_CLASSES_SLOW = 32, 10


def default_decision(target: Target, threshold: float) -> Decision:
    """The threshold of the kind, equal multipliers, or cut points halfway between the labels."""
    if target.task == "regression":
        return np.asarray((target.values[:-1] + target.values[1:]) / 2)
    return threshold if target.task == "binary" else np.ones(len(target.labels))


def check_decision(given: Any, target: Target) -> Decision:
    """A decision that the user gave."""
    if (
        target.task == "multiclass"
        and hasattr(given, "keys")
        and set(given.keys()) <= set(target.labels)
    ):
        given = [given.get(label, 1.0) for label in target.labels]
    expected = np.shape(default_decision(target, 0.5))
    values = np.asarray(given)
    sound = values.shape == expected and values.dtype.kind in "iuf" and np.isfinite(values).all()
    if sound and target.task == "binary":
        return float(values)
    if sound and ((np.diff(values) >= 0) if target.task == "regression" else values > 0).all():
        return values.astype(float)
    form = {
        "binary": "one threshold",
        "multiclass": f"{len(target.labels)} positive multipliers, in class order or by label",
        "regression": f"{len(target.labels) - 1} cut points in rising order",
    }
    raise KstackError(
        f"decision={given!r} does not suit {target.name!r}. Pass {form[target.task]}."
    )


def decide(predicted: Array, decision: Decision, target: Target, kind: Kind) -> Array:
    """Class codes."""
    if target.task == "regression":
        return np.searchsorted(np.asarray(decision), predicted)
    if target.task == "binary":
        return (predicted > np.float64(decision)).astype(np.intp)
    moved = predicted + np.log(decision) if kind == "margin" else predicted * decision
    return np.asarray(moved.argmax(axis=1))


def is_fitted_for(metric: Scoring, kind: Kind) -> bool:
    """Whether there is anything to fit.

    For accuracy the likeliest class is already best, but a rank or a value does not say which.
    """
    return kind in ("rank", "value") or (metric.decides and kind != "label")


def has_many_classes(target: Target, metric: Scoring) -> bool:
    """Whether the decision follows from the classes' frequencies, with no search for each class."""
    return len(target.labels) > (_MOST_CLASSES if metric.of_table else _MOST_CLASSES_SLOW)


def seconds_to_fit(target: Target, metric: Scoring, n_rows: int) -> float:
    """A rough guess at the time that one decision takes under a built-in metric."""
    if not metric.decides or target.task == "binary":
        return 0.0
    size = len(target.labels)
    moves = 0 if has_many_classes(target, metric) else _SWEEPS * size
    return moves * (2e-4 + 2e-7 * n_rows) + 3e-8 * n_rows * size


def fit_decision(
    predicted: Array,
    y: Array,
    weights: Array | None,
    target: Target,
    metric: Scoring,
    kind: Kind,
    threshold: float,
) -> Decision:
    """The decision that scores best on these rows. ``y`` is in the form of `Target.y`."""
    start = default_decision(target, threshold)
    if not is_fitted_for(metric, kind) or np.ptp(y) == 0:
        return start
    search = _Search(target.codes(y), weights, target, metric)
    predicted = predicted.astype(np.float64)
    if target.task == "binary":
        return search.best_place(predicted, 0, 1, float(start), _PLACES)
    if target.task == "regression":
        return _cut_points(search, predicted, np.array(start))
    return _multipliers(search, predicted if kind == "margin" else np.log(predicted + 1e-12))


@dataclass(frozen=True)
class _Search:
    codes: Array
    weights: Array | None
    target: Target
    metric: Scoring

    def gain(self, y_pred: Array) -> float:
        y = self.target.values[self.codes] if self.target.task == "regression" else self.codes
        return self.metric.gain(self.target, y, y_pred, self.weights)

    def best_place(
        self, score: Array, low: Any, high: Any, now: float, most: int, movable: Any = slice(None)
    ) -> float:
        """The best boundary, where a row is given ``high`` above it and ``low`` otherwise.

        It stays at ``now`` unless another place is better.
        """
        fast = self.metric.of_table
        places = np.union1d(_places(score[movable], most if fast else _PLACES_SLOW), [now])
        if fast:
            with np.errstate(all="ignore"):
                gains = np.nan_to_num(fast(self._tables(places, score, low, high)), nan=-np.inf)
        else:
            gains = np.array([self.gain(np.where(score > at, high, low)) for at in places])
        best = np.flatnonzero(gains >= gains.max() - 1e-12)
        return now if now in places[best] else float(places[best[len(best) // 2]])

    def _tables(self, places: Array, score: Array, low: Any, high: Any) -> Confusion:
        """The confusion table for each place, from one pass over the rows."""
        size, codes = len(self.target.labels), self.codes
        weights = np.ones(len(codes)) if self.weights is None else self.weights
        bins = np.searchsorted(places, score)

        def running(columns: Any, amounts: Array, width: int) -> Array:
            sums = np.bincount(bins * width + columns, amounts, (len(places) + 1) * width)
            return sums.reshape(-1, width).cumsum(axis=0)

        def sums_up_to_each_place(label: Any) -> tuple[Array, Array, Array]:
            return (
                running(label, weights, size),
                running(codes, weights * (codes == label), size),
                running(0, weights * (codes - label) ** 2, 1)[:, 0],
            )

        sides = zip(sums_up_to_each_place(low), sums_up_to_each_place(high), strict=True)
        predicted, correct, error = (
            below[:-1] + (above[-1] - above[:-1]) for below, above in sides
        )
        return Confusion(np.bincount(codes, weights, size), predicted, correct, error)


def _places(score: Array, most: int) -> Array:
    """Midpoints between neighbouring scores, thinned out evenly if there are too many."""
    distinct = np.unique(score)
    middles = (distinct[:-1] + distinct[1:]) / 2
    return np.asarray(middles[:: max(1, -(-len(middles) // most))])


def _cut_points(search: _Search, values: Array, cuts: Array) -> Array:
    # Predictions are shrunk towards the mean, so cuts that give each label its true share of
    # the rows are usually the better start.
    shares = np.bincount(search.codes, minlength=len(cuts) + 1).cumsum()[:-1] / len(values)
    starts = [cuts, np.quantile(values, shares)]
    cuts = max(starts, key=lambda start: search.gain(np.searchsorted(start, values)))
    if has_many_classes(search.target, search.metric):
        return cuts
    y_pred = np.searchsorted(cuts, values)

    def move(k: int) -> float:
        near = (y_pred == k) | (y_pred == k + 1)
        low, high = np.where(near, k, y_pred), np.where(near, k + 1, y_pred)
        place = search.best_place(values, low, high, cuts[k], _PLACES_EACH, near)
        y_pred[:] = np.where(values > place, high, low)
        return place

    return _sweep(cuts, move)


def _multipliers(search: _Search, scores: Array) -> Array:
    size = scores.shape[1]
    rarity = -np.log(np.bincount(search.codes, search.weights, size) + 0.5)
    starts = [power * rarity for power in (0.0, 0.25, 0.5, 0.75, 1.0)]
    shifts = max(starts, key=lambda start: search.gain((scores + start).argmax(axis=1)))

    def move(k: int) -> float:
        others = scores + np.where(np.arange(size) == k, -np.inf, shifts)
        rival = others.argmax(axis=1)
        lead = scores[:, k] - others[np.arange(len(rival)), rival]
        return -search.best_place(lead, rival, k, -shifts[k], _PLACES_EACH)

    if not has_many_classes(search.target, search.metric):
        shifts = _sweep(shifts, move)
    return np.asarray(np.exp(shifts - shifts.mean()))


def _sweep(values: Array, move: Callable[[int], float]) -> Array:
    """Move each of ``values`` in turn, in place, until none moves."""
    for _ in range(_SWEEPS):
        before = values.copy()
        for k in range(len(values)):
            values[k] = move(k)
        if np.array_equal(before, values):
            break
    return values
