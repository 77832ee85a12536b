"""`Linear` and `Shrunk`: penalised linear models on the members' values or logits."""

from collections.abc import Callable, Iterator, Sequence
from numbers import Real

import numpy as np
from scipy.special import expit, logsumexp

from kstack._typing import Array, Rows
from kstack.combiners.base import (
    Block,
    Combiner,
    CombinerContext,
    MemberArrays,
    covariance_with_target,
)
from kstack.combiners.logistic import DesignMatrix, LogisticSolver, probabilities
from kstack.combiners.solvers import Objective, bounded_step, minimise_bounded
from kstack.exceptions import KstackError
from kstack.scoring.metrics import Scoring

#: Probabilities are kept this far from 0 and 1 before their logarithm is taken.
_EPS = 1e-6
#: Logits that would take more bytes than this are worked out again in each pass, and not kept.
_MAX_BYTES = 2**30
#: `Linear`'s solver holds a Hessian for each class, with at most this many numbers in all.
_MAX_HESSIAN_SIZE = 10**8
#: `Shrunk` has so few coefficients that a sample with this many logits is enough to fit them.
_MAX_SHRUNK_SIZE = 4_000_000


class Linear(Combiner):
    """Ridge regression for values, and L2 logistic regression on logits for classes.

    With more than two classes it is multinomial, on every member's log-probabilities. Margins
    are taken as they are.

    Parameters
    ----------
    penalty : float, optional
        scikit-learn's ``alpha`` for ridge, and ``1 / C`` for logistic regression. By default it is
        chosen on the training rows: as ``BayesianRidge`` does for ridge, and else by AIC.

    Attributes
    ----------
    coef_, intercept_ : ndarray
        As in scikit-learn. Multinomial features go member by member, and class by class within.
    weights_ : ndarray of shape (n_members,)
        Each member's coefficient; if multinomial, how much more a class's logit counts for that
        class than for the others, on average.
    penalty_ : float
    """

    def __init__(self, penalty: float | None = None) -> None:
        self.penalty = penalty
        self._check_params()

    def learn(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        if sample_weight is not None and self.penalty is None:
            # Choosing a penalty counts a weight as that many rows.
            sample_weight = sample_weight / sample_weight.mean()
        if self.context_.target.task == "regression":
            self._fit_ridge(members, y, sample_weight)
        else:
            sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight
            self._fit_logistic(members, y, sample_weight)

    def combine(self, members: MemberArrays) -> Array:
        if self.context_.target.task == "regression":
            return np.asarray(members.weighted_sum(self.coef_) + self.intercept_)
        coefficients = np.column_stack([self.coef_, self.intercept_])
        combined = np.empty(members.shape)
        for part, block in self._logit_blocks(members, np.float64):
            combined[part] = probabilities(coefficients @ block).T.reshape(combined[part].shape)
        return combined

    def _check_params(self) -> None:
        penalty = self.penalty
        if penalty is not None and not (_is_finite(penalty) and penalty >= 0):
            raise KstackError(f"penalty={penalty!r} must be zero or more, or None to choose one.")

    def _prepare(
        self, context: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        self.context_ = context
        n_outputs = context.target.n_outputs
        if n_outputs * (n_outputs * len(names)) ** 2 > _MAX_HESSIAN_SIZE:
            raise KstackError(
                f"{len(names):,} members of {n_outputs:,} classes are too many for Linear, which "
                "has a coefficient for each member, class and class. Use Shrunk() or BestWeights()."
            )

    def _fit_ridge(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        means, products = covariance_with_target(members, y, sample_weight)
        eigenvalues, eigenvectors = np.linalg.eigh(products[:-1, :-1])
        kept = eigenvalues > 1e-13 * max(eigenvalues.max(), 1e-300)
        eigenvalues, eigenvectors = eigenvalues[kept], eigenvectors[:, kept]
        xy, yy = products[:-1, -1] @ eigenvectors, products[-1, -1]

        def update(penalty: float) -> float:
            """MacKay's update, which raises the marginal likelihood."""
            coef = xy / (eigenvalues + penalty)
            dof = np.sum(eigenvalues / (eigenvalues + penalty))
            squared_error = max(yy - 2 * coef @ xy + coef**2 @ eigenvalues, 0)
            return float(dof * squared_error / max(len(y) - 1 - dof, 1) / (coef @ coef + 1e-300))

        self.penalty_ = self._choose_penalty(update, yy / len(y), max_iter=100, factor=1.01)
        self.coef_ = self.weights_ = eigenvectors @ (xy / (eigenvalues + self.penalty_))
        self.intercept_ = means[-1] - self.coef_ @ means[:-1]

    def _fit_logistic(self, members: MemberArrays, y: Array, sample_weight: Array) -> None:
        n_members, n_outputs = len(members), self.context_.target.n_outputs
        # The search starts from the mean of the logits, which is seldom far off.
        identity = np.eye(n_outputs)
        if n_outputs > 1:
            identity -= 1 / n_outputs
        start = np.column_stack([np.tile(identity, n_members) / n_members, np.zeros(n_outputs)])
        solver = LogisticSolver(self._design_matrix(members), y, sample_weight, start)

        def update(penalty: float) -> float:
            solver.solve(penalty, 1e-5)
            return solver.best_penalty(penalty)

        n_features = float(n_members * n_outputs)
        self.penalty_ = self._choose_penalty(update, n_features, max_iter=8, factor=1.25)
        solver.solve(self.penalty_, 1e-7 if members.dtype is np.float32 else 1e-12)
        self.coef_, self.intercept_ = solver.coefficients[:, :-1], solver.coefficients[:, -1]
        by_member = self.coef_.reshape(n_outputs, n_members, n_outputs)
        self.weights_ = by_member.trace(axis1=0, axis2=2) / max(n_outputs - 1, 1)

    def _choose_penalty(
        self, update: Callable[[float], float], start: float, *, max_iter: int, factor: float
    ) -> float:
        """The user's penalty, or else one that ``update`` changes by less than ``factor``."""
        if self.penalty is not None:
            return self.penalty
        penalty = start = start or 1.0
        for _ in range(max_iter):
            before = penalty
            penalty = float(np.clip(update(penalty), start * 1e-6, start * 1e12))
            if 1 / factor < penalty / before < factor:
                break
        return penalty

    def _design_matrix(self, members: MemberArrays) -> DesignMatrix:
        def take(rows: Rows) -> Array:
            return self._logits(members.take(rows), members.dtype)

        if 4 * len(members) * np.prod(members.shape) > _MAX_BYTES:
            return DesignMatrix(lambda: self._logit_blocks(members, members.dtype), take)
        blocks = list(self._logit_blocks(members, members.dtype))
        return DesignMatrix(lambda: blocks, take)

    def _logits(self, members: MemberArrays, dtype: type[np.floating]) -> Array:
        return np.hstack([block for _, block in self._logit_blocks(members, dtype)])

    def _logit_blocks(self, members: MemberArrays, dtype: type[np.floating]) -> Iterator[Block]:
        """Blocks of logits, features by rows, with a last feature of ones."""
        kinds = self.context_.kinds
        unchanged = [number for number, kind in enumerate(kinds) if kind in ("margin", "label")]
        for part, block in members.blocks(dtype):
            features: Array = np.empty((block[:, 0].size + 1, block.shape[1]), dtype)
            features[-1] = 1
            rows_last = block if block.ndim == 2 else block.transpose(0, 2, 1)
            # A copy, since the block is about to be used as scratch space.
            unchanged_values = rows_last[unchanged]
            logits = features[:-1].reshape(rows_last.shape)
            np.clip(rows_last, _EPS, 1 - _EPS, out=logits)
            if block.ndim == 2:
                logits /= np.subtract(1, logits, out=block)
            np.log(logits, out=logits)
            logits[unchanged] = unchanged_values
            yield part, features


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
    weights_ : ndarray of shape (n_members,)
    intercept_ : float or ndarray
        Zero with more than two classes.
    """

    def __init__(self, spread: float = 0.12) -> None:
        self.spread = spread
        self._check_params()

    def learn(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        if sample_weight is None:
            sample_weight = np.ones(len(y))
        else:
            sample_weight = sample_weight / sample_weight.mean()
        if self.context_.target.task == "regression":
            self._fit_values(members, y, sample_weight)
        else:
            self._fit_classes(members, y, sample_weight)

    def _check_params(self) -> None:
        if not (_is_finite(self.spread) and self.spread > 0):
            raise KstackError(f"spread={self.spread!r} must be above zero, such as 0.1.")

    def _prepare(
        self, context: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        self.context_ = context  # Unlike Linear, it takes any number of classes.

    def _fit_values(self, members: MemberArrays, y: Array, sample_weight: Array) -> None:
        means, products = covariance_with_target(members, y, sample_weight)
        # The rows on which members differ set the coefficients, so theirs is the noise that counts.
        squared_error = total_disagreement = 0.0
        for part, block in members.blocks():
            disagreement = sample_weight[part] * block.var(axis=0)
            squared_error += disagreement @ (block.mean(axis=0) - y[part]) ** 2
            total_disagreement += disagreement.sum()
        if squared_error:
            noise_variance = squared_error / total_disagreement
        else:
            noise_variance = products[-1, -1] / len(y) or 1
        products /= noise_variance
        equal = np.full(len(members), 1 / len(members))
        hessian = products[:-1, :-1] + self._prior_precision(len(members))
        gradient = hessian @ equal - products[:-1, -1]
        self.coef_ = self.weights_ = equal + bounded_step(gradient, hessian, -equal)
        self.intercept_ = means[-1] - self.coef_ @ means[:-1]

    def _fit_classes(self, members: MemberArrays, y: Array, sample_weight: Array) -> None:
        n_members, n_outputs = len(members), self.context_.target.n_outputs
        max_rows = max(_MAX_SHRUNK_SIZE // (n_members * n_outputs), 10_000)
        if len(y) > max_rows:
            rows = np.random.RandomState(0).permutation(len(y))[:max_rows]
            members, y, sample_weight = members.take(rows), y[rows], sample_weight[rows]
        logits = self._logits(members, np.float64)
        start, lower = np.full(n_members, 1 / n_members), np.zeros(n_members)
        precision = self._prior_precision(n_members)
        if n_outputs == 1:
            log_loss = _binary_log_loss(logits, y, sample_weight)
            # A last coefficient is the intercept, which has neither a bound nor a prior.
            start, lower = np.append(start, 0), np.append(lower, -np.inf)
            precision = np.pad(precision, (0, 1))
        else:
            by_class = logits[:-1].reshape(n_members, n_outputs, -1)
            log_loss = _multiclass_log_loss(by_class, y, sample_weight)
        # A slight ridge about the start keeps the answer finite where the members make no mistake.
        precision = precision + 0.01 * np.eye(len(start))

        def objective(coefficients: Array) -> tuple[float, Array, Array]:
            loss, gradient, hessian = log_loss(coefficients)
            offset = coefficients - start
            from_prior = precision @ offset
            return loss + from_prior @ offset / 2, gradient + from_prior, hessian + precision

        coefficients = minimise_bounded(objective, start, lower)
        self.weights_ = coefficients[:n_members]
        self.coef_ = np.kron(self.weights_, np.eye(n_outputs))
        self.intercept_ = coefficients[n_members:] if n_outputs == 1 else np.zeros(n_outputs)

    def _prior_precision(self, n_members: int) -> Array:
        """The inverse covariance of a normal prior on the coefficients, less their mean."""
        return np.asarray((np.eye(n_members) - 1 / n_members) / self.spread**2)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and bool(np.isfinite(float(value)))


def _binary_log_loss(logits: Array, y: Array, sample_weight: Array) -> Objective:
    """``logits`` is features by rows."""

    def log_loss(coefficients: Array) -> tuple[float, Array, Array]:
        scores = coefficients @ logits
        y_pred = expit(scores)
        loss = sample_weight @ (np.logaddexp(0, scores) - y * scores)
        hessian = (logits * (sample_weight * y_pred * (1 - y_pred))) @ logits.T
        return loss, logits @ (sample_weight * (y_pred - y)), hessian

    return log_loss


def _multiclass_log_loss(logits: Array, y: Array, sample_weight: Array) -> Objective:
    """``logits`` is members by classes by rows."""
    true_logits = logits[:, y, np.arange(len(y))]

    def log_loss(coefficients: Array) -> tuple[float, Array, Array]:
        scores = np.tensordot(coefficients, logits, 1)
        log_totals = logsumexp(scores, axis=0)
        y_pred = np.exp(scores - log_totals)
        expected = np.einsum("mcr,cr->mr", logits, y_pred)
        centred = (logits - expected[:, None]) * np.sqrt(y_pred * sample_weight)
        centred = centred.reshape(len(logits), -1)
        loss = sample_weight @ (log_totals - coefficients @ true_logits)
        return loss, (expected - true_logits) @ sample_weight, centred @ centred.T

    return log_loss
