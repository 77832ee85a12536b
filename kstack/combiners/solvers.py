"""The convex problems behind blend weights: minimising a loss over weights that sum to one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError, cholesky, eigvalsh, solve_triangular
from scipy.optimize import minimize, nnls
from scipy.special import expit

from kstack._typing import Array, Rows

#: A loss of each row's blended value: its value, or its first and second derivatives.
Loss = Callable[[Array], Array]
Slopes = Callable[[Array], tuple[Array, Array]]

#: Newton's method needs the gradient exactly, but converges nearly as fast with the curvature
#: of this many well-chosen rows.
_CURVATURE_ROWS = 10_000


def minimise_quadratic(curvature: Array, slope: Array, negative: bool) -> Array:
    """The weights that sum to one and minimise ``w @ curvature @ w / 2 + slope @ w``."""
    size = len(slope)
    scale = np.median(curvature.diagonal()) or curvature.diagonal().max() or 1.0
    # The small ridge makes the answer unique where members are copies, or outnumber the rows.
    ridge = 1e-11 * np.maximum(curvature.diagonal() / scale, 1)
    curvature, slope = curvature / scale + np.diag(ridge), slope / scale
    if negative:
        system = np.block([[curvature, np.ones((size, 1))], [np.ones(size), 0]])
        return np.linalg.solve(system, np.append(-slope, 1))[:size]
    # Completing the square leaves the point of a convex hull that is nearest to the origin,
    # which is a non-negative least-squares problem.
    try:
        root = cholesky(curvature)
    except LinAlgError:  # Rounding has left it just short of positive definite.
        root = cholesky(curvature - 2 * eigvalsh(curvature)[0] * np.eye(size) + np.diag(ridge))
    points = root + solve_triangular(root, slope, trans="T")[:, None]
    points /= np.linalg.norm(points, axis=0).min() or 1.0
    weights = nnls(
        np.vstack([points, np.ones(size)]), np.append(np.zeros(size), 1), maxiter=50 * size
    )[0]
    return np.asarray(weights / weights.sum())


def minimise(
    values: Array,
    loss: Loss,
    slopes: Slopes,
    shares: Array,
    start: Array,
    negative: bool,
    tolerance: float = 1e-9,
) -> Array:
    """Newton's method on ``shares @ loss(w @ values)``, where ``values`` is members by rows."""

    def blend(weights: Array) -> Array:
        return np.asarray(weights.astype(values.dtype) @ values, np.float64)

    weights, blended = start, blend(start)
    best = shares @ loss(blended)
    for _ in range(60):
        first, second = slopes(blended)
        slope = product(values, first * shares)
        rows, scale = heaviest_rows(second * shares)
        near = (values.take(rows, axis=1) - blended[rows]) * np.sqrt(scale)
        step = minimise_quadratic(near @ near.T, slope - slope @ weights, negative) - weights
        if -(slope @ step) <= tolerance * abs(best):
            break
        change = blend(step)
        for length in 0.5 ** np.arange(30):
            if (reached := shares @ loss(blended + length * change)) < best:
                break
        else:
            break
        weights, blended, best = weights + length * step, blended + length * change, reached
    return weights


def product(values: Array, by_row: Array) -> Array:
    """``values @ by_row``, accumulated in float64 even if ``values`` is not."""
    by_row, step = by_row.astype(values.dtype), 16384
    parts = (values[:, k : k + step] @ by_row[k : k + step] for k in range(0, len(by_row), step))
    return np.asarray(sum(part.astype(np.float64) for part in parts))


def heaviest_rows(mass: Array, most: int = _CURVATURE_ROWS) -> tuple[Rows, Array]:
    """Rows and new masses that stand for all, each drawn in proportion to its own mass."""
    if len(mass) <= most or not mass.any():
        return np.arange(len(mass)), mass
    running = mass.cumsum()
    each = running[-1] / most
    rows, draws = np.unique(
        running.searchsorted((np.arange(most) + 0.5) * each), return_counts=True
    )
    return rows, draws * each


@dataclass(frozen=True)
class Design:
    """Features by rows, the last feature being 1 for the intercept."""

    blocks: Callable[[], Iterator[tuple[slice, Array]]]
    sample: Callable[[Rows], Array]


def probabilities(scores: Array) -> Array:
    """From scores to probabilities, both classes by rows. Two classes have a single score."""
    if len(scores) == 1:
        return np.asarray(expit(scores))
    raised = np.exp(scores - scores.max(axis=0))
    return np.asarray(raised / raised.sum(axis=0))


class Logistic:
    """The objective ``sum(weights * log loss) + penalty * |coefficients|² / 2``, and its solver."""

    def __init__(self, design: Design, y: Array, weights: Array, start: Array) -> None:
        self.design, self.y, self.weights = design, y, weights
        #: Classes by features, with the intercepts last.
        self.coefficients = start
        self._predicted = np.empty((len(start), len(y)))
        self._penalised = np.append(np.ones(start.shape[1] - 1), 0)
        self._last = (start, *self._log_loss(start))
        self._curvatures = self._sample_curvatures()

    def better_penalty(self, penalty: float) -> float:
        """The penalty with the least AIC, as judged from the optimum at ``penalty``."""
        # Classes pull against each other, which leaves fewer directions, each more curved.
        share = max(len(self.coefficients) - 1, 1) / len(self.coefficients)
        pairs = list(zip(self.coefficients, self._curvatures, strict=True))
        values = np.concatenate([curvature[0] for _, curvature in pairs]) / share
        pull = np.concatenate([own[:-1] @ curvature[1] for own, curvature in pairs]) * (
            values + penalty
        )
        others = penalty * np.geomspace(1e-2, 1e2, 81)
        along = pull / (values + others[:, None])
        freedom = share * np.sum(values / (values + others[:, None]), axis=1)
        return float(others[np.argmin(along**2 @ values - 2 * along @ pull + 2 * freedom)])

    def solve(self, penalty: float, tolerance: float) -> None:
        """Move to the optimum, to within ``tolerance`` of the objective."""
        for _ in range(6):
            before = self._objective(self.coefficients, penalty)[0]
            reached, converged = self._descend(
                penalty, tolerance, 12 if len(self.coefficients) == 1 else 40
            )
            if converged or before - reached <= tolerance * before:
                return
            # The curvature has changed on the way.
            self._curvatures = self._sample_curvatures()

    def _descend(self, penalty: float, tolerance: float, steps: int) -> tuple[float, bool]:
        start, axes = self.coefficients, [self._axes(*own, penalty) for own in self._curvatures]

        def centred(values: Array) -> Array:
            # Adding the same to every class changes nothing, so no step should.
            return values - values.mean(axis=0) if len(values) > 1 else values

        def place(flat: Array) -> Array:
            moves = zip(axes, flat.reshape(start.shape), strict=True)
            return start + centred(np.array([own @ move for own, move in moves]))

        def objective(flat: Array) -> tuple[float, Array]:
            value, slope = self._objective(place(flat * unit), penalty)
            slopes = zip(axes, centred(slope), strict=True)
            return value / unit**2, np.concatenate([row @ own for own, row in slopes]) / unit

        # L-BFGS first tries a step of length one. In these units, that is Newton's step.
        unit = 1.0
        unit = float(np.linalg.norm(objective(np.zeros(start.size))[1])) or 1.0
        options = {"maxiter": steps, "ftol": tolerance, "gtol": 0, "maxcor": 30, "maxls": 10}
        found = minimize(
            objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
        )
        self.coefficients = place(found.x * unit)
        return found.fun * unit**2, found.status == 0

    @staticmethod
    def _axes(values: Array, vectors: Array, means: Array, mass: float, penalty: float) -> Array:
        """Directions in one class's coefficients, along each of which the curvature is one."""
        axes = np.zeros((len(values) + 1, len(values) + 1))
        axes[:-1, :-1] = vectors / np.sqrt(values + penalty + 1e-9 * values.max() + 1e-12)
        axes[-1] = np.append(-means @ axes[:-1, :-1], mass**-0.5)
        return axes

    def _sample_curvatures(self) -> list[tuple[Array, Array, Array, float]]:
        curvatures = []
        for predicted in self._predicted:
            mass = (predicted * (1 - predicted) + 1e-4) * self.weights
            rows, mass = heaviest_rows(mass, max(5000, 12 * self.coefficients.shape[1]))
            sample = self.design.sample(rows)[:-1].astype(np.float64)
            means = sample @ mass / mass.sum()
            sample = (sample - means[:, None]) * np.sqrt(mass)
            values, vectors = np.linalg.eigh(sample @ sample.T)
            curvatures.append((np.maximum(values, 0), vectors, means, float(mass.sum())))
        return curvatures

    def _objective(self, coefficients: Array, penalty: float) -> tuple[float, Array]:
        if not np.array_equal(self._last[0], coefficients):
            self._last = (coefficients, *self._log_loss(coefficients))
        shrunk = coefficients * self._penalised
        return self._last[1] + penalty * np.sum(shrunk**2) / 2, self._last[2] + penalty * shrunk

    def _log_loss(self, coefficients: Array) -> tuple[float, Array]:
        loss, slope = 0.0, np.zeros(coefficients.shape)
        for part, block in self.design.blocks():
            y, weights = self.y[part], self.weights[part]
            scores = (coefficients.astype(block.dtype) @ block).astype(np.float64)
            errors = self._predicted[:, part] = probabilities(scores)
            if len(scores) == 1:
                right = expit(scores[0] * (2 * y - 1))
                errors = errors - y
            else:
                cells = y, np.arange(len(y))
                right = errors[cells]
                errors[cells] -= 1
            loss -= weights @ np.log(np.maximum(right, 1e-300))
            slope += (errors * weights).astype(block.dtype) @ block.T
        return loss, slope
