"""`Average` and `Vote`: the combiners whose weights are given by the user."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from kstack._typing import Array, Kind
from kstack.combiners.base import Combiner, CombinerContext, MemberArrays
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.messages import count, some, suggest
from kstack.scoring.kinds import AVERAGES_AS, GET_PROBABILITIES
from kstack.scoring.metrics import Scoring
from kstack.scoring.thresholds import decide, default_decision

_HOWS = ("mean", "geometric", "median", "rank")
#: A member's distribution is kept as at most this many quantiles, and interpolated between them.
_MAX_QUANTILES = 4096
_EPS = 1e-15

Weights: TypeAlias = Sequence[float] | Mapping[str, float] | None


class _GivenWeights(Combiner):
    """A combiner with a ``weights`` parameter."""

    weights: Weights

    def for_level(self, context: CombinerContext, names: Sequence[str], metric: Scoring) -> Self:
        combiner = super().for_level(context, names, metric)
        # ``weights_`` now has them in order, and a cache key must not hold the members' names.
        combiner.weights = None
        return combiner

    def _normalised_weights(self, names: Sequence[str]) -> Array:
        """The weights in the order of ``names``, scaled to sum to one."""
        if self.weights is None:
            values = np.ones(len(names))
        elif hasattr(self.weights, "keys"):  # A dict or a Series.
            given = list(self.weights.keys())
            if set(given) != set(names):
                raise KstackError(
                    f"Its weights are for {some(given, 20)}, and the level sees "
                    f"{some(names, 20)}. Give each of those a weight."
                )
            by_name = dict(self.weights)
            values = np.asarray([by_name[name] for name in names], float)
        else:
            values = np.asarray(self.weights, float)
        if values.shape != (len(names),):
            raise KstackError(
                f"There are {count(values.size, 'weight')} for {count(len(names), 'member')}. "
                "Give one for each."
            )
        if not np.isfinite(values).all() or values.sum() <= 0:
            raise KstackError(f"Weights must be finite with a positive sum, not {some(values)}.")
        return np.asarray(values / values.sum())


class Average(_GivenWeights):
    """The mean of the members' predictions; for probabilities, the soft vote.

    Used alone, it needs ``fit`` only for ranks.

    Parameters
    ----------
    weights : list or dict, optional
        One weight for each member, in order or by name. They are scaled to sum to one.
    how : {"mean", "geometric", "median", "rank"}, default="mean"
        Geometric means and medians of probabilities are scaled to sum to one over the classes.
        Ranks come from each member's distribution on the training rows, so a row's result does
        not depend on the rows that it is predicted with.

    Attributes
    ----------
    weights_ : ndarray of shape (n_members,)

    Examples
    --------
    >>> Average(weights=[1, 3]).predict([[0.0, 0.0], [1.0, 2.0]])
    array([0.75, 1.5 ])
    """

    def __init__(
        self, weights: Weights = None, how: Literal["mean", "geometric", "median", "rank"] = "mean"
    ) -> None:
        self.weights = weights
        self.how = how
        self._check_params()

    def predict(self, members: Sequence[ArrayLike]) -> Array:
        """Average a list with one array of predictions for each member."""
        if self.how != "rank" and not self.__sklearn_is_fitted__():
            return copy.copy(self).fit(members).predict(members)
        return super().predict(members)

    def output(self) -> tuple[Kind, float]:
        kind = "rank" if self.how == "rank" else AVERAGES_AS[self.context_.kinds[0]]
        if kind == "margin":
            return kind, float(self.weights_ @ self.context_.thresholds)
        return kind, 0.5

    def learn(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        if self.how == "rank":
            self.distributions_ = [
                [_distribution(column) for column in _columns(members.member(number))]
                for number in range(len(members))
            ]

    def combine(self, members: MemberArrays) -> Array:
        if self.how == "rank":
            return self._mean_rank(members)
        # On the log scale, the plain mean is the geometric one.
        if self.how == "mean" or (self.how == "geometric" and self.context_.log):
            combined = members.weighted_sum(self.weights_)
        else:
            average = self._median if self.how == "median" else self._geometric_mean
            combined = np.empty(members.shape)
            for part, block in members.blocks():
                combined[part] = average(block)
        return as_probabilities(combined) if self.output()[0] == "probability" else combined

    def _check_params(self) -> None:
        if self.how not in _HOWS:
            raise KstackError(f"There is no average {self.how!r}. {suggest(self.how, _HOWS)}")

    def _read_target(
        self, members: MemberArrays, y: ArrayLike | None, metric: Scoring | None = None
    ) -> Target:
        if y is not None:
            return super()._read_target(members, y)
        first = members.arrays[0]
        sums_to_one = first.ndim == 2 and np.allclose(first.sum(axis=1), 1, atol=1e-3)
        return Target("y", "multiclass" if sums_to_one else "regression", np.empty(0), None)

    def _prepare(
        self, context: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        self.context_ = context
        self.weights_ = self._normalised_weights(names)
        kinds = [AVERAGES_AS[kind] for kind in context.kinds]
        if "value" not in kinds and context.log:
            self.context_ = replace(context, log=False)  # Only values have a log scale.
        uncalibrated = next((kind for kind in kinds if kind in ("margin", "rank")), None)
        if self.how == "rank":
            if metric and metric.needs != "order" and context.target.task == "regression":
                raise KstackError(
                    f"A mean of ranks is not on the target's scale, which {metric.name} needs. "
                    "Use how='mean'."
                )
        elif uncalibrated and context.target.task == "regression" and len(set(kinds)) > 1:
            which = [name for name, kind in zip(names, kinds, strict=True) if kind == uncalibrated]
            raise KstackError(
                f"The {uncalibrated}s of {some(which)} are not on the target's scale. Use "
                "BestWeights() or Linear(), or under a metric of order, Average(how='rank')."
            )
        elif uncalibrated and (len(set(kinds)) > 1 or self.how == "geometric"):
            which = [name for name, kind in zip(names, kinds, strict=True) if kind == uncalibrated]
            raise KstackError(
                f"The {uncalibrated}s of {some(which)} cannot be averaged as probabilities. Use "
                "BestWeights(), Linear() or Average(how='rank'), which take any kind. "
                f"Or: {GET_PROBABILITIES}."
            )
        if self.how == "median" and self.weights_.min() < 0:
            raise KstackError("A median takes no negative weights.")

    def _mean_rank(self, members: MemberArrays) -> Array:
        total = np.zeros(members.shape)
        for number, distributions in enumerate(self.distributions_):
            columns = _columns(members.member(number))
            for column_total, column, (quantiles, ranks) in zip(
                _columns(total), columns, distributions, strict=True
            ):
                column_total += self.weights_[number] * np.interp(column, quantiles, ranks)
        return total

    def _median(self, block: Array) -> Array:
        order = block.argsort(axis=0)
        values = np.take_along_axis(block, order, 0)
        cumulative = self.weights_[order].cumsum(axis=0)
        # Where exactly half the weight lies on each side, the median is between two members.
        middles = [(cumulative > 0.5 + slack).argmax(axis=0)[None] for slack in (-1e-12, 1e-12)]
        return np.asarray(np.mean([np.take_along_axis(values, at, 0)[0] for at in middles], axis=0))

    def _geometric_mean(self, block: Array) -> Array:
        if block.min() < 0:
            raise KstackError("A geometric mean takes no negative predictions. Use how='mean'.")

        def mean(values: Array) -> Array:
            logs = np.log(np.maximum(values, _EPS))
            return np.asarray(np.exp(np.tensordot(self.weights_, logs, 1)))

        combined = mean(block)
        if self.context_.target.task == "binary":
            combined /= combined + mean(1 - block)
        return combined


class Vote(_GivenWeights):
    """The hard vote: each member predicts a class, and the class with the most weight wins.

    A tie goes to the first of the tied classes in sorted order, as in scikit-learn, or in the
    stack's order where that differs. So the positive class never wins one.

    Parameters
    ----------
    weights : list or dict, optional
        One weight for each member, in order or by name.

    Attributes
    ----------
    weights_ : ndarray of shape (n_members,)

    Examples
    --------
    Alone, it returns labels. Members give labels too, or, after ``fit``, probabilities.

    >>> Vote().predict([["cat", "dog"], ["cat", "owl"], ["dog", "cat"]]).tolist()
    ['cat', 'cat']
    """

    def __init__(self, weights: Weights = None) -> None:
        self.weights = weights

    def fit(
        self,
        members: Sequence[ArrayLike],
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn the classes from ``y``. Members that give labels need neither this nor ``y``."""
        arrays = MemberArrays.of(members)
        if not _holds_labels(arrays):
            return super().fit(members, y, sample_weight)
        self._reset()
        self.weights_ = self._normalised_weights(arrays.names)
        self.row_shape_ = ()
        return self

    def predict(self, members: Sequence[ArrayLike]) -> Array:
        """The winning labels, from a list with one array of predictions for each member."""
        arrays = MemberArrays.of(members)
        if _holds_labels(arrays) and not hasattr(self, "context_"):
            classes, votes = np.unique(arrays.arrays, return_inverse=True)
            weights = self._normalised_weights(arrays.names)
            codes = _winners(votes.reshape(len(arrays), -1), weights, len(classes))
            return np.asarray(classes[codes])
        won = super().predict(members)
        codes = won.argmax(axis=1) if won.ndim == 2 else won.astype(int)
        return np.asarray(self.context_.target.labels[codes])

    def output(self) -> tuple[Kind, float]:
        return "label", 0.5

    def learn(self, members: MemberArrays, y: Array, sample_weight: Array | None) -> None:
        """The weights are given, so there is nothing to learn."""

    def combine(self, members: MemberArrays) -> Array:
        context, target = self.context_, self.context_.target
        decisions = [default_decision(target, threshold) for threshold in context.thresholds]
        votes = (
            decide(members.member(number), decisions[number], target, kind)
            for number, kind in enumerate(context.kinds)
        )
        won = _winners(votes, self.weights_, len(target.labels))
        return won.astype(float) if target.task == "binary" else np.eye(len(target.labels))[won]

    def _prepare(
        self, context: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        if context.target.task == "regression":
            raise KstackError("Vote is for classes. For values, use Average(how='median').")
        if "rank" in context.kinds:
            raise KstackError(
                f"The ranks of {names[context.kinds.index('rank')]} name no class to vote for. "
                "Leave it out with inputs=, or use Average(how='rank')."
            )
        self.context_ = context
        self.weights_ = self._normalised_weights(names)


def as_probabilities(values: Array) -> Array:
    """Bring a combination back between 0 and 1, with rows that sum to one."""
    if values.ndim == 1:
        return np.clip(values, 0, 1)
    values = np.maximum(values, _EPS)
    return np.asarray(values / values.sum(axis=1, keepdims=True))


def _columns(values: Array) -> list[Array]:
    """A view of each column."""
    return list(values.T) if values.ndim == 2 else [values]


def _distribution(column: Array) -> tuple[Array, Array]:
    """Some quantiles, and the share of rows below each, counting half of its ties."""
    ordered = np.sort(column)
    positions = np.linspace(0, len(column) - 1, min(len(column), _MAX_QUANTILES))
    quantiles = np.unique(ordered[positions.round().astype(int)])
    below = ordered.searchsorted(quantiles, "left") + ordered.searchsorted(quantiles, "right")
    return quantiles, below / (2 * len(column))


def _holds_labels(members: MemberArrays) -> bool:
    if len(members.shape) != 1:
        return False
    return not any(array.dtype.kind == "f" and (array % 1).any() for array in members.arrays)


def _winners(votes: Iterable[Array], weights: Array, n_classes: int) -> Array:
    """The class code with the most weight in each row, given each member's class codes."""
    tally = sum(
        weight * (codes[:, None] == np.arange(n_classes))
        for codes, weight in zip(votes, weights, strict=True)
    )
    # Rounded, so that floating-point error does not break a tie.
    return np.asarray(np.round(tally, 12).argmax(axis=1))
