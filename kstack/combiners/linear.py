"""A penalised linear model on the members' predictions."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import lsq_linear
from scipy.special import expit, logsumexp

from kstack._typing import Array, Rows
from kstack.combiners.base import Combiner, CombinerContext, MemberArrays, covariance
from kstack.combiners.solvers import Design, Logistic, probabilities
from kstack.exceptions import KstackError
from kstack.scoring.metrics import Scoring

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

    def prepare(
        self, setting: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        self.setting = setting
        classes = len(setting.target.labels) if setting.target.task == "multiclass" else 1
        if classes * (classes * len(names)) ** 2 > _MOST_CURVATURE:
            raise KstackError(
                f"{len(names):,} members of {classes:,} classes are too many for Linear, which has "
                "a coefficient for each member, class and class. Use Shrunk() or BestWeights()."
            )

    def learn(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
        if weights is not None and self.penalty is None:
            weights = weights / weights.mean()  # The choice counts a weight as so many rows.
        if self.setting.target.task == "regression":
            self._ridge(panel, y, weights)
        else:
            self._logistic(panel, y, np.ones(len(y)) if weights is None else weights)

    def combine(self, panel: MemberArrays) -> Array:
        if self.setting.target.task == "regression":
            return np.asarray(panel.weighted_sum(self.coef_) + self.intercept_)
        coefficients = np.column_stack([self.coef_, self.intercept_])
        combined = np.empty(panel.shape)
        for part, block in self._features(panel, np.float64):
            combined[part] = probabilities(coefficients @ block).T.reshape(combined[part].shape)
        return combined

    def _ridge(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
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

    def _logistic(self, panel: MemberArrays, y: Array, weights: Array) -> None:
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

    def _design(self, panel: MemberArrays) -> Design:
        def sample(rows: Rows) -> Array:
            return np.hstack([block for _, block in self._features(panel.only(rows), panel.dtype)])

        if 4 * len(panel) * np.prod(panel.shape) > _MOST_BYTES:
            return Design(lambda: self._features(panel, panel.dtype), sample)
        kept = list(self._features(panel, panel.dtype))
        return Design(lambda: iter(kept), sample)

    def _features(self, panel: MemberArrays, dtype: type) -> Iterator[tuple[slice, Array]]:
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


#: So few coefficients are settled by this many of the members' numbers.
_MOST_NUMBERS = 4_000_000

#: A loss at some coefficients, with its gradient and its curvature.
Loss = Callable[[Array], tuple[float, Array, Array]]


class Shrunk(Linear):
    """A sum of the members' values or logits, with coefficients that are shrunk towards equal.

    They are never negative, and need not sum to one, so the blend also finds its own temperature.
    It has far fewer coefficients than a multiclass `Linear`.

    Parameters
    ----------
    spread : float, default=0.12
        How far coefficients are expected to lie from their mean: the standard deviation of a
        normal prior. The more rows there are, the less it matters.

    Attributes
    ----------
    weights_ : ndarray
    intercept_ : float or ndarray
        Zero with more than two classes.
    """

    def __init__(self, spread: float = 0.12) -> None:
        if not 0 < spread < np.inf:
            raise KstackError(f"spread={spread!r} must be above zero, such as 0.1.")
        self.spread = spread

    def prepare(
        self, setting: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        self.setting = setting  # It takes any number of classes.

    def learn(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
        weights = np.ones(len(y)) if weights is None else weights / weights.mean()
        if self.setting.target.task == "regression":
            self._for_values(panel, y, weights)
        else:
            self._for_classes(panel, y, weights)

    def _for_values(self, panel: MemberArrays, y: Array, weights: Array) -> None:
        blocks = ((part, np.vstack([block, y[part]])) for part, block in panel.blocks())
        means, products = covariance(blocks, weights)
        # The rows on which members differ set the coefficients, so theirs is the noise that counts.
        noise = disagreement = 0.0
        for part, block in panel.blocks():
            say = weights[part] * block.var(axis=0)
            noise += say @ (block.mean(axis=0) - y[part]) ** 2
            disagreement += say.sum()
        products /= noise / disagreement if noise else products[-1, -1] / len(y) or 1
        equal = np.full(len(panel), 1 / len(panel))
        curvature = products[:-1, :-1] + self._prior(len(panel))
        slope = curvature @ equal - products[:-1, -1]
        self.coef_ = self.weights_ = equal + _step(slope, curvature, -equal)
        self.intercept_ = means[-1] - self.coef_ @ means[:-1]

    def _for_classes(self, panel: MemberArrays, y: Array, weights: Array) -> None:
        size, columns = len(panel), int(np.prod(panel.shape[1:]))
        most = max(_MOST_NUMBERS // (size * columns), 10_000)
        if len(y) > most:
            rows = np.random.RandomState(0).permutation(len(y))[:most]
            panel, y, weights = panel.only(rows), y[rows], weights[rows]
        logits = np.hstack([block for _, block in self._features(panel, np.float64)])
        binary = columns == 1
        if binary:
            loss = _binary_loss(logits, y, weights)
        else:
            loss = _multiclass_loss(logits[:-1].reshape(size, columns, -1), y, weights)
        # With two classes, a last coefficient is the intercept.
        start = np.append(np.full(size, 1 / size), np.zeros(int(binary)))
        lowest = np.where(start > 0, 0, -np.inf)
        # A faint pull to the start keeps the answer finite where the members make no mistake.
        prior = np.pad(self._prior(size), (0, int(binary))) + 0.01 * np.eye(len(start))
        found = _newton(loss, prior, start, lowest)
        self.weights_ = found[:size]
        self.coef_ = np.kron(self.weights_, np.eye(columns))
        self.intercept_ = found[size:] if binary else np.zeros(columns)

    def _prior(self, size: int) -> Array:
        return np.asarray((np.eye(size) - 1 / size) / self.spread**2)


def _binary_loss(logits: Array, y: Array, weights: Array) -> Loss:
    def loss(coefficients: Array) -> tuple[float, Array, Array]:
        scores = coefficients @ logits
        y_pred = expit(scores)
        value = weights @ (np.logaddexp(0, scores) - y * scores)
        curvature = (logits * (weights * y_pred * (1 - y_pred))) @ logits.T
        return value, logits @ (weights * (y_pred - y)), curvature

    return loss


def _multiclass_loss(logits: Array, y: Array, weights: Array) -> Loss:
    """``logits`` is members by classes by rows."""
    right = logits[:, y, np.arange(len(y))]

    def loss(coefficients: Array) -> tuple[float, Array, Array]:
        scores = np.tensordot(coefficients, logits, 1)
        totals = logsumexp(scores, axis=0)
        y_pred = np.exp(scores - totals)
        expected = np.einsum("mcr,cr->mr", logits, y_pred)
        spread = ((logits - expected[:, None]) * np.sqrt(y_pred * weights)).reshape(len(logits), -1)
        value = weights @ (totals - coefficients @ right)
        return value, (expected - right) @ weights, spread @ spread.T

    return loss


def _newton(loss: Loss, prior: Array, start: Array, lowest: Array) -> Array:
    """Minimise a loss plus a quadratic about ``start``, with coefficients at least ``lowest``."""

    def objective(at: Array) -> tuple[float, Array, Array]:
        value, slope, curvature = loss(at)
        pull = prior @ (at - start)
        return value + pull @ (at - start) / 2, slope + pull, curvature + prior

    at, (value, slope, curvature) = start, objective(start)
    for _ in range(50):
        step = _step(slope, curvature, lowest - at)
        while -slope @ step > 1e-6 and (reached := objective(at + step))[0] >= value:
            step /= 2
        if -slope @ step <= 1e-6:
            break
        at, (value, slope, curvature) = at + step, reached
    return at


def _step(slope: Array, curvature: Array, least: Array) -> Array:
    """The move to a quadratic's lowest point, among moves of at least ``least``."""
    root = cholesky(curvature + np.diag(1e-10 * curvature.diagonal() + 1e-9))
    aim = -solve_triangular(root, slope, trans="T")
    return np.asarray(np.maximum(lsq_linear(root, aim, (least, np.inf), "bvls").x, least))
