"""One coefficient for each member, kept from going negative and pulled towards the others."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import lsq_linear
from scipy.special import expit, logsumexp

from kstack.combiners.base import Setting
from kstack.combiners.linear import Linear
from kstack.combiners.panel import Panel, covariance
from kstack.messages import KstackError
from kstack.problem.metrics import Scoring
from kstack.problem.types import Array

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

    def prepare(self, setting: Setting, names: Sequence[str], metric: Scoring | None) -> None:
        self.setting = setting  # It takes any number of classes.

    def learn(self, panel: Panel, y: Array, weights: Array | None) -> None:
        weights = np.ones(len(y)) if weights is None else weights / weights.mean()
        if self.setting.target.task == "regression":
            self._for_values(panel, y, weights)
        else:
            self._for_classes(panel, y, weights)

    def _for_values(self, panel: Panel, y: Array, weights: Array) -> None:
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

    def _for_classes(self, panel: Panel, y: Array, weights: Array) -> None:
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
        said = expit(scores)
        value = weights @ (np.logaddexp(0, scores) - y * scores)
        curvature = (logits * (weights * said * (1 - said))) @ logits.T
        return value, logits @ (weights * (said - y)), curvature

    return loss


def _multiclass_loss(logits: Array, y: Array, weights: Array) -> Loss:
    """``logits`` is members by classes by rows."""
    right = logits[:, y, np.arange(len(y))]

    def loss(coefficients: Array) -> tuple[float, Array, Array]:
        scores = np.tensordot(coefficients, logits, 1)
        totals = logsumexp(scores, axis=0)
        said = np.exp(scores - totals)
        expected = np.einsum("mcr,cr->mr", logits, said)
        spread = ((logits - expected[:, None]) * np.sqrt(said * weights)).reshape(len(logits), -1)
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
