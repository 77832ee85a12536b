"""Decisions: how predictions become labels.

A decision is a threshold for two classes, a multiplier for each of several classes, or cut points
between ordered labels. Each is fitted by coordinate search: one boundary moves at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from kstack._typing import Array, Kind
from kstack.data.tables import subsample
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.scoring.formulas import Confusion
from kstack.scoring.metrics import Scoring

Decision: TypeAlias = float | Array

_MAX_SWEEPS = 3
#: How many candidates are tried for a binary threshold, for one boundary of several, and under a
#: metric with no `Scoring.of_table`, which must be called once for each.
_CANDIDATES_BINARY, _CANDIDATES_PER_BOUNDARY, _CANDIDATES_SLOW = 4096, 256, 48
#: The most classes whose boundaries are moved one at a time: for a built-in metric, and for one
#: that must be called for each candidate. Beyond that, the search is slow and mostly fits noise.
_MAX_CLASSES, _MAX_CLASSES_SLOW = 32, 10


def default_decision(target: Target, threshold: float) -> Decision:
    """The unfitted decision: ``threshold``, equal multipliers, or cuts halfway between labels."""
    if target.task == "regression":
        return np.asarray((target.values[:-1] + target.values[1:]) / 2)
    return threshold if target.task == "binary" else np.ones(len(target.labels))


def check_decision(given: object, target: Target) -> Decision:
    """Check the ``decision=`` that the user gave."""
    if target.task == "multiclass" and hasattr(given, "items"):  # A dict or a Series.
        by_label = dict(given.items())
        if set(by_label) <= set(target.labels):
            given = [by_label.get(label, 1.0) for label in target.labels]
    expected = np.shape(default_decision(target, 0.5))
    values = np.asarray(given)
    is_valid = values.shape == expected and values.dtype.kind in "iuf" and np.isfinite(values).all()
    if is_valid and target.task == "binary":
        return float(values)
    if is_valid and target.task == "multiclass" and (values > 0).all():
        return values.astype(float)
    if is_valid and target.task == "regression" and (np.diff(values) >= 0).all():
        return values.astype(float)
    form = {
        "binary": "one threshold",
        "multiclass": f"{len(target.labels)} positive multipliers, in class order or by label",
        "regression": f"{len(target.labels) - 1} cut points in rising order",
    }
    raise KstackError(
        f"decision={given!r} does not suit {target.name!r}. Pass {form[target.task]}."
    )


def decide(y_pred: Array, decision: Decision, target: Target, kind: Kind) -> Array:
    """Apply a decision to one target's predictions, and return class codes."""
    if target.task == "regression":
        return np.searchsorted(np.asarray(decision), y_pred)
    if target.task == "binary":
        return (y_pred > np.float64(decision)).astype(np.intp)
    adjusted = y_pred + np.log(decision) if kind == "margin" else y_pred * decision
    return np.asarray(adjusted.argmax(axis=1))


def is_fitted_for(metric: Scoring, kind: Kind) -> bool:
    """Whether a decision is fitted for this metric and kind, or the default is used.

    For accuracy the likeliest class is already best, but a rank or a value does not say which.
    """
    return kind in ("rank", "value") or (metric.decides and kind != "label")


def has_many_classes(target: Target, metric: Scoring) -> bool:
    """Whether the decision follows from the classes' frequencies, with no search for each class."""
    return len(target.labels) > (_MAX_CLASSES if metric.of_table else _MAX_CLASSES_SLOW)


def seconds_to_fit(target: Target, metric: Scoring, n_rows: int) -> float:
    """A rough guess at the time that one decision takes under a built-in metric."""
    if not metric.decides or target.task == "binary":
        return 0.0
    n_classes = len(target.labels)
    moves = 0 if has_many_classes(target, metric) else _MAX_SWEEPS * n_classes
    return moves * (2e-4 + 2e-7 * n_rows) + 3e-8 * n_rows * n_classes


def fit_decision(
    y_pred: Array,
    y: Array,
    weights: Array | None,
    target: Target,
    metric: Scoring,
    kind: Kind,
    threshold: float,
) -> Decision:
    """The decision that scores best on these rows. ``y`` is in the form of `Target.y`."""
    start = default_decision(target, threshold)
    if not is_fitted_for(metric, kind) or not len(y) or np.ptp(y) == 0:
        return start
    search = _BoundarySearch(target.codes(y), weights, target, metric)
    y_pred = y_pred.astype(np.float64)
    if target.task == "binary":
        return search.best_boundary(y_pred, 0, 1, float(start), _CANDIDATES_BINARY)
    if target.task == "regression":
        return _cut_points(search, y_pred, np.array(start))
    return _multipliers(search, y_pred if kind == "margin" else np.log(y_pred + 1e-12))


@dataclass(frozen=True)
class _BoundarySearch:
    """Scores the candidates for a boundary against the true class ``codes`` of some rows."""

    codes: Array
    weights: Array | None
    target: Target
    metric: Scoring

    def gain(self, y_pred: Array) -> float:
        y = self.target.values[self.codes] if self.target.task == "regression" else self.codes
        return self.metric.gain(self.target, y, y_pred, self.weights)

    def best_boundary(
        self,
        score: Array,
        low: Array | int,
        high: Array | int,
        current: float,
        max_candidates: int,
        movable: Array | slice = slice(None),
    ) -> float:
        """The best boundary, where a row is given ``high`` above it and ``low`` otherwise.

        It stays at ``current`` unless another is better. The ``movable`` rows give the candidates.
        """
        of_table = self.metric.of_table
        if not of_table:
            max_candidates = _CANDIDATES_SLOW
        candidates = np.union1d(_candidates(score[movable], max_candidates), [current])
        if of_table:
            with np.errstate(all="ignore"):
                tables = self._tables(candidates, score, low, high)
                gains = np.nan_to_num(of_table(tables), nan=-np.inf)
        else:
            gains = np.array(
                [self.gain(np.where(score > boundary, high, low)) for boundary in candidates]
            )
        best = np.flatnonzero(gains >= gains.max() - 1e-12)
        return current if current in candidates[best] else float(candidates[best[len(best) // 2]])

    def _tables(
        self, candidates: Array, score: Array, low: Array | int, high: Array | int
    ) -> Confusion:
        """The confusion table for each candidate, from one pass over the rows."""
        n_classes, codes = len(self.target.labels), self.codes
        weights = np.ones(len(codes)) if self.weights is None else self.weights
        bins = np.searchsorted(candidates, score)

        def cumulative(columns: Array | int, amounts: Array, width: int) -> Array:
            sums = np.bincount(bins * width + columns, amounts, (len(candidates) + 1) * width)
            return sums.reshape(-1, width).cumsum(axis=0)

        def cumulative_sums(label: Array | int) -> tuple[Array, Array, Array]:
            return (
                cumulative(label, weights, n_classes),
                cumulative(codes, weights * (codes == label), n_classes),
                cumulative(0, weights * (codes - label) ** 2, 1)[:, 0],
            )

        sides = zip(cumulative_sums(low), cumulative_sums(high), strict=True)
        predicted, correct, error = (
            below[:-1] + (above[-1] - above[:-1]) for below, above in sides
        )
        return Confusion(np.bincount(codes, weights, n_classes), predicted, correct, error)


def _candidates(score: Array, max_candidates: int) -> Array:
    """Midpoints between neighbouring scores, thinned out evenly if there are too many."""
    distinct = np.unique(score)
    midpoints = (distinct[:-1] + distinct[1:]) / 2
    return subsample(midpoints, max_candidates)


def _cut_points(search: _BoundarySearch, values: Array, cuts: Array) -> Array:
    """Fit the cut points between ordered labels."""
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
        boundary = search.best_boundary(values, low, high, cuts[k], _CANDIDATES_PER_BOUNDARY, near)
        y_pred[:] = np.where(values > boundary, high, low)
        return boundary

    return _coordinate_search(cuts, move)


def _multipliers(search: _BoundarySearch, scores: Array) -> Array:
    """Fit a multiplier for each class, as a shift of its log-probability or margin."""
    n_classes = scores.shape[1]
    rarity = -np.log(np.bincount(search.codes, search.weights, n_classes) + 0.5)
    starts = [power * rarity for power in (0.0, 0.25, 0.5, 0.75, 1.0)]
    shifts = max(starts, key=lambda start: search.gain((scores + start).argmax(axis=1)))

    def move(k: int) -> float:
        others = scores + np.where(np.arange(n_classes) == k, -np.inf, shifts)
        runner_up = others.argmax(axis=1)
        lead = scores[:, k] - others[np.arange(len(runner_up)), runner_up]
        return -search.best_boundary(lead, runner_up, k, -shifts[k], _CANDIDATES_PER_BOUNDARY)

    if not has_many_classes(search.target, search.metric):
        shifts = _coordinate_search(shifts, move)
    return np.asarray(np.exp(shifts - shifts.mean()))


def _coordinate_search(values: Array, move: Callable[[int], float]) -> Array:
    """Move each of ``values`` in turn, in place, until none moves."""
    for _ in range(_MAX_SWEEPS):
        before = values.copy()
        for k in range(len(values)):
            values[k] = move(k)
        if np.array_equal(before, values):
            break
    return values
