"""Newton's method under constraints, for the weights of `BestWeights` and `Shrunk`.

`newton` is the only loop. `minimise_blend` runs it on weights that sum to one, and
`minimise_bounded` on coefficients with lower bounds.
"""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
from scipy.linalg import LinAlgError, cholesky, eigvalsh, solve_triangular
from scipy.optimize import lsq_linear, nnls

from kstack._typing import Array, Rows

#: Newton's method needs the exact gradient, but converges nearly as fast with the Hessian of this
#: many well-chosen rows.
_HESSIAN_ROWS = 10_000
#: Products in float32 are summed over this many rows at a time, and then in float64.
_CHUNK_ROWS = 16384

#: From coefficients to a loss, its gradient and its Hessian.
Objective: TypeAlias = Callable[[Array], tuple[float, Array, Array]]
#: From the weights, the gradient and the Hessian to the best step that a constraint allows.
QuadraticStep: TypeAlias = Callable[[Array, Array, Array], Array]


class RowLoss(Protocol):
    """A loss for each row, as a function of that row's blended value."""

    def __call__(self, blended: Array) -> Array: ...

    def derivatives(self, blended: Array) -> tuple[Array, Array]:
        """The first and second derivatives."""


class Point(Protocol):
    """A loss at some weights."""

    weights: Array
    loss: float

    def derivatives(self) -> tuple[Array, Array]:
        """The gradient and the Hessian."""

    def along(self, step: Array) -> Callable[[float], "Point"]:
        """A function from a length to the point at ``weights + length * step``."""


def newton(
    point: Point,
    quadratic_step: QuadraticStep,
    *,
    max_iter: int,
    rtol: float = 0.0,
    atol: float = 0.0,
    min_length: float = 0.0,
) -> Array:
    """The weights with the least loss, by Newton steps that are halved until they lower it.

    Parameters
    ----------
    point : Point
        Where to start. It must meet the constraint.
    quadratic_step : callable
        Minimises the loss's quadratic approximation under the constraint.
    max_iter : int
    rtol : float, default=0
        Stop if a whole step is expected to gain no more than this share of the loss.
    atol : float, default=0
        Stop if a step, whole or halved, is expected to gain no more than this.
    min_length : float, default=0
        Stop if a step has been halved to less than this share of its length.
    """
    for _ in range(max_iter):
        gradient, hessian = point.derivatives()
        step = quadratic_step(point.weights, gradient, hessian)
        expected_gain = -(gradient @ step)
        if expected_gain <= rtol * abs(point.loss):
            break
        point_at, length = point.along(step), 1.0
        while length >= min_length and length * expected_gain > atol:
            candidate = point_at(length)
            if candidate.loss < point.loss:
                point = candidate
                break
            length /= 2
        else:
            break
    return point.weights


def minimise_blend(
    values: Array, loss: RowLoss, row_shares: Array, start: Array, *, negative: bool, rtol: float
) -> Array:
    """The weights that sum to one and minimise ``row_shares @ loss(weights @ values)``.

    ``values`` is members by rows. Weights are below zero only with ``negative``.
    """

    def quadratic_step(weights: Array, gradient: Array, hessian: Array) -> Array:
        return minimise_quadratic(hessian, gradient - gradient @ weights, negative) - weights

    point = _BlendPoint(values, loss, row_shares, start, _blend(start, values))
    return newton(point, quadratic_step, max_iter=60, rtol=rtol, min_length=0.5**29)


def minimise_bounded(objective: Objective, start: Array, lower: Array) -> Array:
    """The coefficients that minimise ``objective``, among those of at least ``lower``."""

    def quadratic_step(weights: Array, gradient: Array, hessian: Array) -> Array:
        return bounded_step(gradient, hessian, lower - weights)

    return newton(_ObjectivePoint(objective, start), quadratic_step, max_iter=50, atol=1e-6)


def minimise_quadratic(hessian: Array, gradient: Array, negative: bool) -> Array:
    """The weights that sum to one and minimise ``w @ hessian @ w / 2 + gradient @ w``."""
    size = len(gradient)
    scale = np.median(hessian.diagonal()) or hessian.diagonal().max() or 1.0
    # The small ridge makes the answer unique where members are copies, or outnumber the rows.
    ridge = 1e-11 * np.maximum(hessian.diagonal() / scale, 1)
    hessian, gradient = hessian / scale + np.diag(ridge), gradient / scale
    if negative:
        system = np.block([[hessian, np.ones((size, 1))], [np.ones(size), 0]])
        return np.linalg.solve(system, np.append(-gradient, 1))[:size]
    # Completing the square leaves the point of a convex hull that is nearest to the origin,
    # which is a non-negative least-squares problem.
    try:
        root = cholesky(hessian)
    except LinAlgError:  # Rounding has left it just short of positive definite.
        root = cholesky(hessian - 2 * eigvalsh(hessian)[0] * np.eye(size) + np.diag(ridge))
    points = root + solve_triangular(root, gradient, trans="T")[:, None]
    points /= np.linalg.norm(points, axis=0).min() or 1.0
    system = np.vstack([points, np.ones(size)])
    weights = nnls(system, np.append(np.zeros(size), 1), maxiter=50 * size)[0]
    return np.asarray(weights / weights.sum())


def bounded_step(gradient: Array, hessian: Array, lower: Array) -> Array:
    """The step of at least ``lower`` that minimises ``s @ hessian @ s / 2 + gradient @ s``."""
    root = cholesky(hessian + np.diag(1e-10 * hessian.diagonal() + 1e-9))
    right_side = -solve_triangular(root, gradient, trans="T")
    return np.asarray(np.maximum(lsq_linear(root, right_side, (lower, np.inf), "bvls").x, lower))


def importance_sample(row_weights: Array, size: int) -> tuple[Rows, Array]:
    """At most ``size`` rows, drawn in proportion to their weights, with weights of the same sum."""
    if len(row_weights) <= size or not row_weights.any():
        return np.arange(len(row_weights)), row_weights
    cumulative = row_weights.cumsum()
    per_draw = cumulative[-1] / size
    drawn = cumulative.searchsorted((np.arange(size) + 0.5) * per_draw)
    rows, n_draws = np.unique(drawn, return_counts=True)
    return rows, n_draws * per_draw


class _BlendPoint:
    """It keeps the blend, so that trying another step length takes no pass over the members."""

    def __init__(
        self, values: Array, row_loss: RowLoss, row_shares: Array, weights: Array, blended: Array
    ) -> None:
        self.values = values
        self.row_loss = row_loss
        self.row_shares = row_shares
        self.weights = weights
        self.blended = blended
        self.loss = float(row_shares @ row_loss(blended))

    def derivatives(self) -> tuple[Array, Array]:
        first, second = self.row_loss.derivatives(self.blended)
        gradient = _product(self.values, first * self.row_shares)
        rows, row_weights = importance_sample(second * self.row_shares, _HESSIAN_ROWS)
        centred = (self.values.take(rows, axis=1) - self.blended[rows]) * np.sqrt(row_weights)
        return gradient, centred @ centred.T

    def along(self, step: Array) -> Callable[[float], Point]:
        change = _blend(step, self.values)

        def point_at(length: float) -> Point:
            weights, blended = self.weights + length * step, self.blended + length * change
            return _BlendPoint(self.values, self.row_loss, self.row_shares, weights, blended)

        return point_at


class _ObjectivePoint:
    """An `Objective` at some coefficients."""

    def __init__(self, objective: Objective, weights: Array) -> None:
        self.objective = objective
        self.weights = weights
        self.loss, self.gradient, self.hessian = objective(weights)

    def derivatives(self) -> tuple[Array, Array]:
        return self.gradient, self.hessian

    def along(self, step: Array) -> Callable[[float], Point]:
        return lambda length: _ObjectivePoint(self.objective, self.weights + length * step)


def _blend(weights: Array, values: Array) -> Array:
    """``weights @ values``, without a float64 copy of ``values``."""
    return np.asarray(weights.astype(values.dtype) @ values, np.float64)


def _product(values: Array, by_row: Array) -> Array:
    """``values @ by_row``, accumulated in float64 even if ``values`` is not."""
    by_row = by_row.astype(values.dtype)
    chunks = (slice(start, start + _CHUNK_ROWS) for start in range(0, len(by_row), _CHUNK_ROWS))
    return np.asarray(sum((values[:, rows] @ by_row[rows]).astype(np.float64) for rows in chunks))
