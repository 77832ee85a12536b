"""`BestWeights`: a weighted mean whose weights are fitted to a metric."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from kstack._typing import Array
from kstack.combiners.average import as_probabilities
from kstack.combiners.base import Combiner, CombinerContext, MemberArrays, covariance_with_target
from kstack.combiners.linear import Linear
from kstack.combiners.solvers import minimise_blend, minimise_quadratic
from kstack.data.tables import take_optional
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.scoring.metrics import Metric, Scoring, find_metric, suit_metric
from kstack.scoring.thresholds import decide, fit_decision, has_many_classes, is_fitted_for

#: The metrics that each solver optimises exactly.
ABSOLUTE_ERRORS = ("mae", "neg_mean_absolute_error")
_SQUARED_ERRORS = (
    "rmse",
    "rmsle",
    "r2",
    "neg_mean_squared_error",
    "neg_root_mean_squared_error",
    "brier",
    "neg_brier_score",
)
_LOG_LOSSES = ("logloss", "neg_log_loss")
#: This many rows are enough to choose among a few sets of weights.
_MAX_ROWS_TO_CHOOSE = 100_000
_MIN_PROBABILITY = 1e-15


class BestWeights(Combiner):
    """The weighted mean whose weights optimise a metric.

    Squared error, absolute error and log loss are solved exactly. The built-in metrics of order and
    of labels move in steps, so their best weights on the training rows are mostly noise; for them
    it takes the best of a few solutions to smooth surrogate losses. Any other metric is then
    hill-climbed.

    Parameters
    ----------
    metric : str or Metric, optional
        By default the stack's. Used alone, log loss for classes and RMSE for values.
    negative : bool, default=False
        Whether weights may be negative. They always sum to one.

    Attributes
    ----------
    weights_ : ndarray of shape (n_members,)

    Examples
    --------
    >>> BestWeights().fit([[0.0, 2.0, 4.0], [4.0, 6.0, 8.0]], [1.0, 3.0, 5.0]).weights_.round(6)
    array([0.75, 0.25])
    """

    def __init__(self, metric: str | Metric | None = None, negative: bool = False) -> None:
        self.metric = metric
        self.negative = negative
        self._check_params()

    def version_names(self) -> list[str]:
        metric, entries = self.scoring_, super().version_names()
        decides = metric.needs == "label" and is_fitted_for(metric, self.output()[0])
        if decides and has_many_classes(self.context_.target, metric):
            entries.append("decisions among many classes")
        return entries

    def metric_to_fit(self) -> Scoring:
        return self.scoring_

    def learn(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        if sample_weight is not None and self.metric is not None:
            self.scoring_ = find_metric(self.metric, weighted=True)
        self.calibrations_ = {
            number: calibration(members, number, y, sample_weight, self.context_)
            for number, kind in enumerate(self.context_.kinds)
            if kind in ("margin", "rank")
        }
        members, metric, negative = self._calibrated(members), self.scoring_, self.negative
        # The user's function may have the name of a built-in metric, and be something else.
        name = None if metric.labelled else metric.name
        if (name in _SQUARED_ERRORS and len(members.shape) == 1) or (name and metric.log):
            self.weights_ = _least_squares(members, y, sample_weight, negative)
        elif name in ABSOLUTE_ERRORS:
            self.weights_ = _least_absolute_error(members, y, sample_weight, negative)
        elif name in _LOG_LOSSES:
            self.weights_ = _least_log_loss(members, y, sample_weight, negative, rtol=1e-9)
        else:
            self.weights_ = self._search(members, y, sample_weight)

    def combine(self, members: MemberArrays) -> Array:
        return self._clipped(self._calibrated(members).weighted_sum(self.weights_))

    def _check_params(self) -> None:
        self._given_metric()

    def _given_metric(self) -> Scoring | None:
        return None if self.metric is None else find_metric(self.metric)

    def _read_target(
        self, members: MemberArrays, y: ArrayLike | None, metric: Scoring | None = None
    ) -> Target:
        metric = self._given_metric()
        target = super()._read_target(members, y, metric)
        return target if metric is None else suit_metric((target,), metric)[0]

    def _prepare(
        self, context: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        task, in_stack = context.target.task, metric is not None
        default = "rmse" if task == "regression" else "logloss"
        metric = self._given_metric() or metric or find_metric(default)
        lacks_labels = metric.needs == "label" and context.target.classes is None
        if task not in metric.tasks or lacks_labels:
            raise KstackError(f"The metric {metric.name!r} cannot score this {task} target.")
        if metric.reads and not in_stack:
            raise KstackError(
                f"{metric.name} reads a stack's {metric.reads}, so use it in a stack."
            )
        self.scoring_ = metric
        self.context_ = replace(context, log=metric.log)

    def _clipped(self, blended: Array) -> Array:
        """A blend of probabilities, made valid again where negative weights have left it not."""
        if self.context_.target.task == "regression" or not self.negative:
            return blended
        # Not quite to 0 and 1, where one wrong row would cost an unbounded log loss.
        return as_probabilities(np.clip(blended, 1e-6, 1 - 1e-6))

    def _calibrated(self, members: MemberArrays) -> MemberArrays:
        """The members, with probabilities or values in place of any margins and ranks."""
        if not self.calibrations_:
            return members
        arrays = list(members.arrays)
        rows = slice(None) if members.rows is None else members.rows
        for number, model in self.calibrations_.items():
            probabilities = model.combine(MemberArrays([arrays[number]], members.rows))
            arrays[number] = np.zeros(arrays[number].shape, members.dtype)
            arrays[number][rows] = probabilities
        return replace(members, arrays=arrays)

    def _search(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> Array:
        """The weights for a metric that has no exact solver."""
        metric, target = self.scoring_, self.context_.target
        kind, threshold = self.output()
        candidates = self._candidates(members, y, sample_weight)
        if not self._climbs and metric.reads != "groups" and len(y) > _MAX_ROWS_TO_CHOOSE:
            rows = np.linspace(0, len(y) - 1, _MAX_ROWS_TO_CHOOSE).astype(np.intp)
            members, y = members.take(rows), y[rows]
            sample_weight = None if sample_weight is None else sample_weight[rows]
        if members.rows is not None:
            metric = metric.on(take_optional(members.metric_data, members.rows))
        if metric.needs == "label":
            first = self._clipped(members.weighted_sum(candidates[0]))
            decision = fit_decision(first, y, sample_weight, target, metric, kind, threshold)

        def gain(blended: Array) -> float:
            y_pred = self._clipped(blended)
            if metric.needs == "label":
                y_pred = decide(y_pred, decision, target, kind)
            return metric.gain(target, y, y_pred, sample_weight)

        best = max(candidates, key=lambda weights: gain(members.weighted_sum(weights)))
        return _hill_climb(members, best, gain, self.negative) if self._climbs else best

    @property
    def _climbs(self) -> bool:
        """Whether the weights are hill-climbed. Under a stepwise metric, that would fit noise."""
        return not self.scoring_.built_in or self.scoring_.needs in ("value", "probability")

    def _candidates(
        self, members: MemberArrays, y: Array, sample_weight: Array | None
    ) -> list[Array]:
        """The weights that are best for the surrogate losses, and then single members."""
        if self.context_.target.task == "regression":
            first = _least_squares(members, y, sample_weight, self.negative)
        else:
            first = _least_log_loss(members, y, sample_weight, self.negative, rtol=1e-5)
        candidates = [first]
        if len(members.shape) == 1:
            correlated = _best_correlated(members, y, sample_weight, self.negative)
            if correlated is not None:
                candidates.append(correlated)
        singles = np.eye(len(members))
        if not self._climbs:
            return [*candidates, singles[first.argmax()]]
        # The surrogates may not follow this metric at all, so any member may be the best.
        return [*candidates, *singles]


def calibration(
    members: MemberArrays,
    number: int,
    y: Array,
    sample_weight: Array | None,
    context: CombinerContext,
) -> Linear:
    """A linear model that turns one member's margins or ranks into probabilities or values."""
    model = Linear(penalty=1.0)
    model.context_ = replace(context, kinds=[context.kinds[number]], thresholds=[0.5])
    model.learn(MemberArrays([members.arrays[number]], members.rows), y, sample_weight)
    return model


def _least_squares(
    members: MemberArrays, y: Array, sample_weight: Array | None, negative: bool
) -> Array:
    """The weights with the least squared error. Only the residuals' Gram matrix is needed."""
    gram = np.zeros((len(members), len(members)))
    # Negative weights can lean on tiny differences between members, which float32 would blur.
    dtype = np.float64 if negative else members.dtype
    for part, residuals in members.blocks(dtype, minus=_in_precision_of(members, y)):
        if sample_weight is not None:
            residuals *= np.sqrt(sample_weight[part])
        gram += residuals @ residuals.T
    return minimise_quadratic(gram, np.zeros(len(members)), negative)


def _least_log_loss(
    members: MemberArrays, y: Array, sample_weight: Array | None, negative: bool, rtol: float
) -> Array:
    """The weights with the least log loss. Only the true class's probabilities are needed."""
    likelihoods: Array = np.empty((len(members), len(y)), members.dtype)
    if len(members.shape) == 2:
        rows = np.arange(len(y)) if members.rows is None else members.rows
        cells = rows * members.shape[1] + y
        for number, array in enumerate(members.arrays):
            likelihoods[number] = np.ravel(array).take(cells)
    else:
        is_class_0 = (1 - y).astype(members.dtype)
        for number in range(len(members)):
            signed = members.member(number) - is_class_0
            np.abs(signed, out=likelihoods[number], casting="same_kind")
    loss, shares = _LogLoss(), _row_shares(len(y), sample_weight)
    weights = np.full(len(members), 1 / len(members))
    weights = minimise_blend(likelihoods, loss, shares, weights, negative=False, rtol=rtol)
    if negative:
        weights = minimise_blend(likelihoods, loss, shares, weights, negative=True, rtol=rtol)
    return weights


def _least_absolute_error(
    members: MemberArrays, y: Array, sample_weight: Array | None, negative: bool
) -> Array:
    """The weights with the least absolute error, by smoothing its corner less and less."""
    errors: Array = np.empty((len(members), len(y)), members.dtype)
    y = _in_precision_of(members, y)
    for number in range(len(members)):
        np.subtract(members.member(number), y, out=errors[number], casting="same_kind")
    typical_error = float(np.median(np.abs(errors[:, :: max(1, len(y) // 2000)]))) or 1.0
    # With many rows, the mean error is smooth long before each row's is.
    if len(y) > 50_000:
        n_widths = 2
    elif len(y) > 2000:
        n_widths = 3
    else:
        n_widths = 6
    shares, weights = _row_shares(len(y), sample_weight), np.full(len(members), 1 / len(members))
    for width in typical_error * 0.2 ** np.arange(1, n_widths + 1):
        loss = _SmoothAbsoluteError(width)
        weights = minimise_blend(errors, loss, shares, weights, negative=negative, rtol=1e-7)
    return weights


def _best_correlated(
    members: MemberArrays, y: Array, sample_weight: Array | None, negative: bool
) -> Array | None:
    """The weights whose blend correlates best with a 1-D target, if they sum to more than zero.

    Unlike the losses above, this ignores each member's offset and scale, as AUC and fitted
    decisions do.
    """
    products = covariance_with_target(members, y, sample_weight)[1]
    xx, xy = products[:-1, :-1], products[:-1, -1]
    root = cholesky(xx + np.diag(1e-10 * xx.diagonal() + 1e-12 * (xx.diagonal().max() or 1)))
    right_side = solve_triangular(root, xy, trans="T")
    if negative:
        weights = solve_triangular(root, right_side)
    else:
        weights = nnls(root, right_side, maxiter=50 * len(members))[0]
    return weights / weights.sum() if weights.sum() > 1e-9 else None


def _hill_climb(
    members: MemberArrays, weights: Array, gain: Callable[[Array], float], negative: bool
) -> Array:
    """Move weight to or from one member at a time, in ever smaller steps, while that helps."""
    singles = np.eye(len(members))
    blended = members.weighted_sum(weights)
    best = gain(blended)
    for step in 0.4 ** np.arange(1, 7):
        for _ in range(8):
            before = best
            for number in range(len(members)):
                direction = members.member(number) - blended
                for move in _moves(step, weights[number], negative):
                    moved = blended + move * direction
                    if (moved_gain := gain(moved)) > best:
                        weights = (1 - move) * weights + move * singles[number]
                        blended, best = moved, moved_gain
                        break
            if best == before:
                break
    return weights if negative else np.maximum(weights, 0)


def _moves(step: float, weight: float, negative: bool) -> list[float]:
    """How far to try moving a blend towards a member that has ``weight``, and away from it."""
    if negative:
        return [step, -step]
    if weight == 0 or weight >= 1:
        return [step]
    return [step, -min(step, weight / (1 - weight))]  # It can lose no more than it has.


class _LogLoss:
    """The log loss of each row, from its probability of the true class."""

    def __call__(self, blended: Array) -> Array:
        return np.asarray(-np.log(np.clip(blended, _MIN_PROBABILITY, 1)))

    def derivatives(self, blended: Array) -> tuple[Array, Array]:
        # The loss is flat past either end, which negative weights can reach.
        inside = (blended > _MIN_PROBABILITY) & (blended <= 1 + 1e-6)
        inverse = np.where(inside, 1 / np.maximum(blended, _MIN_PROBABILITY), 0)
        return -inverse, inverse**2


@dataclass(frozen=True)
class _SmoothAbsoluteError:
    """The absolute value of each row's error, with a corner that is rounded over ``width``."""

    width: float

    def __call__(self, blended: Array) -> Array:
        return np.asarray(np.sqrt(blended * blended + self.width * self.width))

    def derivatives(self, blended: Array) -> tuple[Array, Array]:
        loss = self(blended)
        return blended / loss, self.width * self.width / (loss * loss * loss)


def _row_shares(n_rows: int, sample_weight: Array | None) -> Array:
    """Row weights that sum to one."""
    if sample_weight is None:
        return np.full(n_rows, 1 / n_rows)
    return np.asarray(sample_weight / sample_weight.sum())


def _in_precision_of(members: MemberArrays, y: Array) -> Array:
    """The target in the members' precision, so that subtracting it converts nothing."""
    return y.astype(np.result_type(np.float32, *{array.dtype for array in members.arrays}))
