"""Blend weights for three smooth losses, which are metrics and also stand in for the others."""

from functools import partial

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

from kstack.combiners.panel import Panel, covariance
from kstack.combiners.simplex import minimise, minimise_quadratic
from kstack.problem.types import Array

_FLOOR = 1e-15


def _shares(n_rows: int, weights: Array | None) -> Array:
    return np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()


def _aim(panel: Panel, y: Array) -> Array:
    """The target in the members' own precision, so that subtracting it converts nothing."""
    return y.astype(np.result_type(np.float32, *{array.dtype for array in panel.arrays}))


def least_squares(panel: Panel, y: Array, weights: Array | None, negative: bool) -> Array:
    """The weights with the least squared error. Only the residuals' Gram matrix is needed."""
    gram = np.zeros((len(panel), len(panel)))
    # Negative weights can lean on tiny differences between members, which float32 would blur.
    for part, block in panel.blocks(np.float64 if negative else panel.dtype, less=_aim(panel, y)):
        if weights is not None:
            block *= np.sqrt(weights[part])
        gram += block @ block.T
    return minimise_quadratic(gram, np.zeros(len(panel)), negative)


def least_log_loss(
    panel: Panel, y: Array, weights: Array | None, negative: bool, tolerance: float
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


def least_absolute(panel: Panel, y: Array, weights: Array | None, negative: bool) -> Array:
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


def best_correlated(panel: Panel, y: Array, weights: Array | None, negative: bool) -> Array | None:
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
