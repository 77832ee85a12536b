"""The convex problems behind blend weights: minimising a loss over weights that sum to one."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import LinAlgError, cholesky, eigvalsh, solve_triangular
from scipy.optimize import nnls

from kstack.problem.types import Array, Rows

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
