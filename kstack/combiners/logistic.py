"""The solver behind `Linear` for classes: L2 logistic regression by preconditioned L-BFGS.

Members' logits are nearly collinear, which makes plain L-BFGS slow. So it searches in coordinates
in which each class's Hessian, estimated on a sample of the rows, is the identity.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from kstack._typing import Array, Rows
from kstack.combiners.base import Block
from kstack.combiners.solvers import importance_sample


@dataclass(frozen=True)
class DesignMatrix:
    """Features by rows, the last feature being 1 for the intercept. It need not fit in memory."""

    blocks: Callable[[], Iterable[Block]]
    take: Callable[[Rows], Array]


def probabilities(scores: Array) -> Array:
    """From scores to probabilities, both classes by rows. Two classes have a single score."""
    if len(scores) == 1:
        return np.asarray(expit(scores))
    exponentials = np.exp(scores - scores.max(axis=0))
    return np.asarray(exponentials / exponentials.sum(axis=0))


class LogisticSolver:
    """Minimises ``sum(sample_weight * log loss) + penalty * |coefficients|² / 2``."""

    def __init__(self, design: DesignMatrix, y: Array, sample_weight: Array, start: Array) -> None:
        self.design = design
        self.y = y
        self.sample_weight = sample_weight
        #: Classes by features, with the intercepts last.
        self.coefficients = start
        self._is_penalised = np.append(np.ones(start.shape[1] - 1), 0)
        # The last coefficients that were evaluated, and what they gave.
        self._y_pred = np.empty((len(start), len(y)))
        self._evaluated_at = start
        self._loss, self._gradient = self._log_loss(start)
        self._hessians = self._sample_hessians()

    def solve(self, penalty: float, tolerance: float) -> None:
        """Move to the optimum, to within a relative ``tolerance`` of the objective."""
        max_iter = 12 if len(self.coefficients) == 1 else 40
        for _ in range(6):
            before = self._objective(self.coefficients, penalty)[0]
            after, converged = self._run_lbfgs(penalty, tolerance, max_iter)
            if converged or before - after <= tolerance * before:
                return
            # The Hessians have changed on the way.
            self._hessians = self._sample_hessians()

    def best_penalty(self, penalty: float) -> float:
        """The penalty with the least AIC, as estimated from the optimum at ``penalty``."""
        # K classes have only K - 1 free directions, each with that much more curvature.
        free_share = max(len(self.coefficients) - 1, 1) / len(self.coefficients)
        eigenvalues = np.concatenate([h.eigenvalues for h in self._hessians]) / free_share
        pairs = zip(self.coefficients, self._hessians, strict=True)
        rotated = np.concatenate([row[:-1] @ hessian.eigenvectors for row, hessian in pairs])
        # Near the optimum, the problem is a ridge regression with this for ``X.T @ y``.
        right_side = rotated * (eigenvalues + penalty)
        candidates = penalty * np.geomspace(1e-2, 1e2, 81)
        solutions = right_side / (eigenvalues + candidates[:, None])
        dof = free_share * np.sum(eigenvalues / (eigenvalues + candidates[:, None]), axis=1)
        aic = solutions**2 @ eigenvalues - 2 * solutions @ right_side + 2 * dof
        return float(candidates[np.argmin(aic)])

    def _run_lbfgs(self, penalty: float, tolerance: float, max_iter: int) -> tuple[float, bool]:
        """Update the coefficients, and return the objective and whether it has converged."""
        start = self.coefficients
        bases = [hessian.preconditioner(penalty) for hessian in self._hessians]

        def centred(values: Array) -> Array:
            # Adding the same to every class changes nothing, so no step should.
            return values - values.mean(axis=0) if len(values) > 1 else values

        def coefficients_at(x: Array) -> Array:
            moves = zip(bases, x.reshape(start.shape), strict=True)
            return start + centred(np.array([basis @ move for basis, move in moves]))

        def objective(x: Array, unit: float) -> tuple[float, Array]:
            value, gradient = self._objective(coefficients_at(x * unit), penalty)
            by_class = zip(bases, centred(gradient), strict=True)
            return value / unit**2, np.concatenate([row @ basis for basis, row in by_class]) / unit

        # L-BFGS first tries a step of length one. In this unit, that is Newton's step.
        unit = float(np.linalg.norm(objective(np.zeros(start.size), 1.0)[1])) or 1.0
        result = minimize(
            objective,
            np.zeros(start.size),
            args=(unit,),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": max_iter, "ftol": tolerance, "gtol": 0, "maxcor": 30, "maxls": 10},
        )
        self.coefficients = coefficients_at(result.x * unit)
        return result.fun * unit**2, result.status == 0

    def _sample_hessians(self) -> list["_Hessian"]:
        hessians = []
        n_sampled = max(5000, 12 * self.coefficients.shape[1])
        for y_pred in self._y_pred:
            curvature = (y_pred * (1 - y_pred) + 1e-4) * self.sample_weight
            rows, row_weights = importance_sample(curvature, n_sampled)
            sample = self.design.take(rows)[:-1].astype(np.float64)
            total = float(row_weights.sum())
            means = sample @ row_weights / total
            sample = (sample - means[:, None]) * np.sqrt(row_weights)
            eigenvalues, eigenvectors = np.linalg.eigh(sample @ sample.T)
            hessians.append(_Hessian(np.maximum(eigenvalues, 0), eigenvectors, means, total))
        return hessians

    def _objective(self, coefficients: Array, penalty: float) -> tuple[float, Array]:
        """The penalised loss and its gradient."""
        if not np.array_equal(self._evaluated_at, coefficients):
            self._evaluated_at = coefficients
            self._loss, self._gradient = self._log_loss(coefficients)
        penalised = coefficients * self._is_penalised
        return self._loss + penalty * np.sum(penalised**2) / 2, self._gradient + penalty * penalised

    def _log_loss(self, coefficients: Array) -> tuple[float, Array]:
        """The summed log loss and its gradient. It also fills ``_y_pred``."""
        loss, gradient = 0.0, np.zeros(coefficients.shape)
        for part, block in self.design.blocks():
            y, sample_weight = self.y[part], self.sample_weight[part]
            scores = (coefficients.astype(block.dtype) @ block).astype(np.float64)
            y_pred = probabilities(scores)
            self._y_pred[:, part] = y_pred
            if len(scores) == 1:
                likelihood = expit(scores[0] * (2 * y - 1))
                errors = y_pred - y
            else:
                true_class = y, np.arange(len(y))
                likelihood = y_pred[true_class]
                errors = y_pred
                errors[true_class] -= 1
            loss -= sample_weight @ np.log(np.maximum(likelihood, 1e-300))
            gradient += (errors * sample_weight).astype(block.dtype) @ block.T
        return loss, gradient


@dataclass(frozen=True)
class _Hessian:
    """The log loss's Hessian in one class's coefficients, for features centred on ``means``."""

    eigenvalues: Array
    eigenvectors: Array
    means: Array
    intercept_curvature: float

    def preconditioner(self, penalty: float) -> Array:
        """Directions in the coefficients, as columns, along each of which the curvature is one."""
        size = len(self.eigenvalues) + 1
        curvatures = self.eigenvalues + penalty + 1e-9 * self.eigenvalues.max() + 1e-12
        basis = np.zeros((size, size))
        basis[:-1, :-1] = self.eigenvectors / np.sqrt(curvatures)
        basis[-1] = np.append(-self.means @ basis[:-1, :-1], self.intercept_curvature**-0.5)
        return basis
