"""Weights that are fitted to a metric."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from kstack._typing import Array
from kstack.combiners.average import as_probabilities
from kstack.combiners.base import Combiner, CombinerContext, MemberArrays, covariance
from kstack.combiners.linear import Linear
from kstack.combiners.solvers import minimise, minimise_quadratic
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.scoring.metrics import Metric, Scoring, find_metric, suit_metric
from kstack.scoring.thresholds import decide, fit_decision, has_many_classes, is_fitted_for

_SQUARED = (
    "rmse",
    "rmsle",
    "r2",
    "neg_mean_squared_error",
    "neg_root_mean_squared_error",
    "neg_brier_score",
)
_ABSOLUTE = ("mae", "neg_mean_absolute_error")
_LOG_LOSS = ("logloss", "neg_log_loss")
#: Rows enough to choose among a few sets of weights.
_ROWS_TO_CHOOSE = 100_000


class BestWeights(Combiner):
    """The weighted mean whose weights optimise a metric.

    Squared error, absolute error and log loss are solved exactly. The other built-in metrics move
    in steps, so their best weights on the training rows are mostly noise; for them it takes the
    best of a few smooth stand-ins. Any other metric is then searched directly.

    Parameters
    ----------
    metric : str or Metric, optional
        By default the stack's. Used alone, log loss for classes and RMSE for values.
    negative : bool, default=False
        Whether weights may be negative. They always sum to one.

    Attributes
    ----------
    weights_ : ndarray

    Examples
    --------
    >>> BestWeights().fit([[0.0, 2.0, 4.0], [4.0, 6.0, 8.0]], [1.0, 3.0, 5.0]).weights_.round(6)
    array([0.75, 0.25])
    """

    def __init__(self, metric: str | Metric | None = None, negative: bool = False) -> None:
        self.metric = metric
        self.negative = negative
        self._own_metric()

    def _own_metric(self) -> Scoring | None:
        return None if self.metric is None else find_metric(self.metric)

    def read_target(self, panel: MemberArrays, y: Any, metric: Scoring | None = None) -> Target:
        own = self._own_metric()
        target = super().read_target(panel, y, own)
        return target if own is None else suit_metric((target,), own)[0]

    def prepare(
        self, setting: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        task = setting.target.task
        self.scoring = (
            self._own_metric()
            or metric
            or find_metric("rmse" if task == "regression" else "logloss")
        )
        if task not in self.scoring.tasks or (
            self.scoring.needs == "label" and setting.target.classes is None
        ):
            raise KstackError(f"The metric {self.scoring.name!r} cannot score this {task} target.")
        self.setting = replace(setting, log=self.scoring.log)

    def numerics(self) -> list[str]:
        metric, kinds = self.scoring, super().numerics()
        decides = metric.needs == "label" and is_fitted_for(metric, self.output()[0])
        if decides and has_many_classes(self.setting.target, metric):
            kinds.append("decisions among many classes")
        return kinds

    def learn(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
        if weights is not None and self.metric is not None:
            self.scoring = find_metric(self.metric, weighted=True)
        self.calibrations_ = {
            number: calibration(panel, number, y, weights, self.setting)
            for number, kind in enumerate(self.setting.kinds)
            if kind in ("margin", "rank")
        }
        panel, metric = self._calibrated(panel), self.scoring
        given = panel, y, weights, self.negative
        name = None if metric.labelled else metric.name
        if name in _SQUARED or (name and metric.log):
            self.weights_ = least_squares(*given)
        elif name in _ABSOLUTE:
            self.weights_ = least_absolute(*given)
        elif name in _LOG_LOSS:
            self.weights_ = least_log_loss(*given, 1e-9)
        else:
            self.weights_ = self._search(panel, y, weights)

    def combine(self, panel: MemberArrays) -> Array:
        return self._finish(self._calibrated(panel).weighted_sum(self.weights_))

    def _finish(self, blended: Array) -> Array:
        if self.setting.target.task == "regression" or not self.negative:
            return blended
        # Not quite to 0 and 1, where one wrong row would cost an unbounded log loss.
        return as_probabilities(np.clip(blended, 1e-6, 1 - 1e-6))

    def _calibrated(self, panel: MemberArrays) -> MemberArrays:
        if not self.calibrations_:
            return panel
        arrays = list(panel.arrays)
        for number, model in self.calibrations_.items():
            probabilities = model.combine(MemberArrays([arrays[number]], panel.rows))
            arrays[number] = np.zeros(arrays[number].shape, panel.dtype)
            arrays[number][slice(None) if panel.rows is None else panel.rows] = probabilities
        return MemberArrays(arrays, panel.rows)

    def _search(self, panel: MemberArrays, y: Array, weights: Array | None) -> Array:
        metric, target = self.scoring, self.setting.target
        given = panel, y, weights, self.negative
        regression = target.task == "regression"
        starts = [least_squares(*given) if regression else least_log_loss(*given, 1e-5)]
        if len(panel.shape) == 1 and (found := best_correlated(*given)) is not None:
            starts.append(found)
        # The heaviest member alone, or for a metric that the stand-ins may not follow, each one.
        singles = np.eye(len(panel))
        starts += [singles[starts[0].argmax()]] if metric.built_in else list(singles)
        if metric.built_in and len(y) > _ROWS_TO_CHOOSE:
            rows = np.linspace(0, len(y) - 1, _ROWS_TO_CHOOSE).astype(np.intp)
            panel, y, weights = (
                panel.only(rows),
                y[rows],
                None if weights is None else weights[rows],
            )

        def gain(blended: Array) -> float:
            y_pred, kind = self._finish(blended), self.output()[0]
            if metric.needs == "label":
                y_pred = decide(y_pred, decision, target, kind)
            return metric.gain(target, y, y_pred, weights)

        if metric.needs == "label":
            first = self._finish(panel.weighted_sum(starts[0]))
            decision = fit_decision(first, y, weights, target, metric, *self.output())
        best = max(starts, key=lambda start: gain(panel.weighted_sum(start)))
        return best if metric.built_in else _climb(panel, best, gain, self.negative)


def calibration(
    panel: MemberArrays, number: int, y: Array, weights: Array | None, setting: CombinerContext
) -> Linear:
    """A logistic regression that turns one member's margins or ranks into probabilities."""
    model = Linear(penalty=1.0)
    model.setting = replace(setting, kinds=[setting.kinds[number]], thresholds=[0.5])
    model.learn(MemberArrays([panel.arrays[number]], panel.rows), y, weights)
    return model


def _climb(
    panel: MemberArrays, weights: Array, gain: Callable[[Array], float], negative: bool
) -> Array:
    """Move weight to or from one member at a time, in ever smaller steps, while that helps."""
    blended = panel.weighted_sum(weights)
    best = gain(blended)
    for step in 0.4 ** np.arange(1, 7):
        for _ in range(8):
            before = best
            for number in range(len(panel)):
                toward, own = panel.member(number) - blended, weights[number]
                # Without negative weights, a member can lose no more than it has.
                away = step if negative else min(step, own / (1 - own)) if own < 1 else 0
                for move in (step, -away):
                    if move and (reached := gain(blended + move * toward)) > best:
                        weights = (1 - move) * weights + move * (np.arange(len(panel)) == number)
                        blended, best = blended + move * toward, reached
                        break
            if best == before:
                break
    return weights if negative else np.maximum(weights, 0)


_FLOOR = 1e-15


def _shares(n_rows: int, weights: Array | None) -> Array:
    return np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()


def _aim(panel: MemberArrays, y: Array) -> Array:
    """The target in the members' own precision, so that subtracting it converts nothing."""
    return y.astype(np.result_type(np.float32, *{array.dtype for array in panel.arrays}))


def least_squares(panel: MemberArrays, y: Array, weights: Array | None, negative: bool) -> Array:
    """The weights with the least squared error. Only the residuals' Gram matrix is needed."""
    gram = np.zeros((len(panel), len(panel)))
    # Negative weights can lean on tiny differences between members, which float32 would blur.
    for part, block in panel.blocks(np.float64 if negative else panel.dtype, less=_aim(panel, y)):
        if weights is not None:
            block *= np.sqrt(weights[part])
        gram += block @ block.T
    return minimise_quadratic(gram, np.zeros(len(panel)), negative)


def least_log_loss(
    panel: MemberArrays, y: Array, weights: Array | None, negative: bool, tolerance: float
) -> Array:
    """The weights with the least log loss. Only the true class's probabilities are needed."""
    right = np.empty((len(panel), len(y)), panel.dtype)
    if len(panel.shape) == 2:
        rows = np.arange(len(y)) if panel.rows is None else panel.rows
        cells = rows * panel.shape[1] + y
        for number, array in enumerate(panel.arrays):
            right[number] = np.ravel(array).take(cells)
    else:
        wrong = (1 - y).astype(panel.dtype)
        for number in range(len(panel)):
            np.abs(panel.member(number) - wrong, out=right[number], casting="same_kind")

    def loss(blended: Array) -> Array:
        return np.asarray(-np.log(np.clip(blended, _FLOOR, 1)))

    def slopes(blended: Array) -> tuple[Array, Array]:
        # A row that is past either end, as negative weights allow, pulls no further.
        inverse = np.where(
            (blended > _FLOOR) & (blended <= 1 + 1e-6), 1 / np.maximum(blended, _FLOOR), 0
        )
        return -inverse, inverse**2

    solve = partial(minimise, right, loss, slopes, _shares(len(y), weights), tolerance=tolerance)
    found = solve(np.full(len(panel), 1 / len(panel)), False)
    return solve(found, True) if negative else found


def least_absolute(panel: MemberArrays, y: Array, weights: Array | None, negative: bool) -> Array:
    """The weights with the least absolute error, by rounding its corner less and less."""
    errors = np.empty((len(panel), len(y)), panel.dtype)
    aim = _aim(panel, y)
    for number in range(len(panel)):
        np.subtract(panel.member(number), aim, out=errors[number], casting="same_kind")
    found = np.full(len(panel), 1 / len(panel))
    typical = float(np.median(np.abs(errors[:, :: max(1, len(y) // 2000)]))) or 1.0
    # With many rows, the mean error is smooth long before each row's is.
    for width in typical * 0.2 ** np.arange(1, 3 if len(y) > 50_000 else 4 if len(y) > 2000 else 7):

        def loss(error: Array, width: float = width) -> Array:
            return np.asarray(np.sqrt(error * error + width * width))

        def slopes(error: Array, width: float = width) -> tuple[Array, Array]:
            length = loss(error, width)
            return error / length, width * width / (length * length * length)

        found = minimise(errors, loss, slopes, _shares(len(y), weights), found, negative, 1e-7)
    return found


def best_correlated(
    panel: MemberArrays, y: Array, weights: Array | None, negative: bool
) -> Array | None:
    """The weights whose blend correlates best with a 1-D target, if they sum to more than zero.

    Unlike the losses above, this ignores each member's offset and scale, as AUC and fitted
    decisions do.
    """
    blocks = ((part, np.vstack([block, y[part]])) for part, block in panel.blocks())
    products = covariance(blocks, weights)[1]
    among, with_y = products[:-1, :-1], products[:-1, -1]
    root = cholesky(
        among + np.diag(1e-10 * among.diagonal() + 1e-12 * (among.diagonal().max() or 1))
    )
    aim = solve_triangular(root, with_y, trans="T")
    found = solve_triangular(root, aim) if negative else nnls(root, aim, maxiter=50 * len(aim))[0]
    return found / found.sum() if found.sum() > 1e-9 else None
