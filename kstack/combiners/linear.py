"""A penalised linear model on the members' predictions."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kstack.combiners.base import Combiner, Setting
from kstack.combiners.logistic import Design, Logistic, probabilities
from kstack.combiners.panel import Panel, covariance
from kstack.messages import KstackError
from kstack.problem.metrics import Scoring
from kstack.problem.types import Array, Rows

#: Probabilities are kept this far from 0 and 1 before their logarithm is taken.
_EDGE = 1e-6
#: Logits that would take more bytes than this are worked out again in each pass, and not kept.
_MOST_BYTES = 2**30
#: The solver holds a square matrix of the features for each class, with this many numbers in all.
_MOST_CURVATURE = 10**8


class Linear(Combiner):
    """Ridge regression for values, and L2 logistic regression on logits for classes.

    With more than two classes it is multinomial, on every member's log-probabilities. Margins
    are taken as they are.

    Parameters
    ----------
    penalty : float, optional
        scikit-learn's ``alpha`` for ridge, and ``1 / C`` for logistic regression. By default it is
        chosen on the training rows: by the evidence rule for ridge, and else by AIC.

    Attributes
    ----------
    coef_, intercept_ : ndarray
        As in scikit-learn. Multinomial features go member by member, and class by class within.
    weights_ : ndarray
        Each member's coefficient; if multinomial, how much more a class's logit counts for that
        class than for the others, on average.
    penalty_ : float
    """

    def __init__(self, penalty: float | None = None) -> None:
        if penalty is not None and not 0 <= penalty < np.inf:
            raise KstackError(f"penalty={penalty!r} must be zero or more, or None to choose one.")
        self.penalty = penalty

    def prepare(self, setting: Setting, names: Sequence[str], metric: Scoring | None) -> None:
        self.setting = setting
        classes = len(setting.target.labels) if setting.target.task == "multiclass" else 1
        if classes * (classes * len(names)) ** 2 > _MOST_CURVATURE:
            raise KstackError(
                f"{len(names):,} members of {classes:,} classes are too many for Linear, which has "
                "a coefficient for each member, class and class. Use Shrunk() or BestWeights()."
            )

    def learn(self, panel: Panel, y: Array, weights: Array | None) -> None:
        if weights is not None and self.penalty is None:
            weights = weights / weights.mean()  # The choice counts a weight as so many rows.
        if self.setting.target.task == "regression":
            self._ridge(panel, y, weights)
        else:
            self._logistic(panel, y, np.ones(len(y)) if weights is None else weights)

    def combine(self, panel: Panel) -> Array:
        if self.setting.target.task == "regression":
            return np.asarray(panel.weighted_sum(self.coef_) + self.intercept_)
        coefficients = np.column_stack([self.coef_, self.intercept_])
        combined = np.empty(panel.shape)
        for part, block in self._features(panel, np.float64):
            combined[part] = probabilities(coefficients @ block).T.reshape(combined[part].shape)
        return combined

    def _ridge(self, panel: Panel, y: Array, weights: Array | None) -> None:
        blocks = ((part, np.vstack([block, y[part]])) for part, block in panel.blocks())
        means, products = covariance(blocks, weights)
        values, vectors = np.linalg.eigh(products[:-1, :-1])
        kept = values > 1e-13 * max(values.max(), 1e-300)
        values, vectors = values[kept], vectors[:, kept]
        aligned = products[:-1, -1] @ vectors

        def better(penalty: float) -> float:
            along, freedom = aligned / (values + penalty), np.sum(values / (values + penalty))
            error = max(products[-1, -1] - 2 * along @ aligned + along**2 @ values, 0)
            return float(freedom * error / max(len(y) - 1 - freedom, 1) / (along @ along + 1e-300))

        start = products[-1, -1] / len(y)
        self.penalty_ = _settle(better, start, 100, 1.01) if self.penalty is None else self.penalty
        self.coef_ = self.weights_ = vectors @ (aligned / (values + self.penalty_))
        self.intercept_ = means[-1] - self.coef_ @ means[:-1]

    def _logistic(self, panel: Panel, y: Array, weights: Array) -> None:
        n_classes = panel.shape[1] if len(panel.shape) == 2 else 1
        # The search starts from the mean of the logits, which is seldom far off.
        mean = np.tile(np.eye(n_classes) - (n_classes > 1) / n_classes, len(panel)) / len(panel)
        model = Logistic(
            self._design(panel), y, weights, np.column_stack([mean, np.zeros(n_classes)])
        )

        def better(penalty: float) -> float:
            model.solve(penalty, 1e-5)
            return model.better_penalty(penalty)

        start = float(len(panel) * n_classes)
        self.penalty_ = _settle(better, start, 8, 1.25) if self.penalty is None else self.penalty
        model.solve(self.penalty_, 1e-7 if panel.dtype is np.float32 else 1e-12)
        self.coef_, self.intercept_ = model.coefficients[:, :-1], model.coefficients[:, -1]
        by_member = self.coef_.reshape(n_classes, len(panel), n_classes)
        self.weights_ = by_member.trace(axis1=0, axis2=2) / max(n_classes - 1, 1)

    def _design(self, panel: Panel) -> Design:
        def sample(rows: Rows) -> Array:
            return np.hstack([block for _, block in self._features(panel.only(rows), panel.dtype)])

        if 4 * len(panel) * np.prod(panel.shape) > _MOST_BYTES:
            return Design(lambda: self._features(panel, panel.dtype), sample)
        kept = list(self._features(panel, panel.dtype))
        return Design(lambda: iter(kept), sample)

    def _features(self, panel: Panel, dtype: type) -> Iterator[tuple[slice, Array]]:
        """Blocks of logits, features by rows, with a last feature of ones."""
        as_they_are = [
            k for k, kind in enumerate(self.setting.kinds) if kind in ("margin", "label")
        ]
        for part, block in panel.blocks(dtype):
            features: Array = np.empty((block[:, 0].size + 1, block.shape[1]), dtype)
            features[-1] = 1
            by_rows = block if block.ndim == 2 else block.transpose(0, 2, 1)
            logits, kept = features[:-1].reshape(by_rows.shape), by_rows[as_they_are]
            np.clip(by_rows, _EDGE, 1 - _EDGE, out=logits)
            if block.ndim == 2:
                logits /= np.subtract(1, logits, out=block)
            np.log(logits, out=logits)
            logits[as_they_are] = kept
            yield part, features


def _settle(better: Callable[[float], float], penalty: float, rounds: int, close: float) -> float:
    """Repeat an update of the penalty until it changes by less than the factor ``close``."""
    start = penalty = penalty or 1.0
    for _ in range(rounds):
        before, penalty = penalty, float(np.clip(better(penalty), start * 1e-6, start * 1e12))
        if 1 / close < penalty / before < close:
            break
    return penalty
