"""Means and votes, with weights that the user gives."""

import copy
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np

from kstack._typing import Array, Kind
from kstack.combiners.base import Combiner, CombinerContext, MemberArrays, Weights, shares_of
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.messages import some, suggest
from kstack.scoring.kinds import AVERAGES_AS, GET_PROBABILITIES
from kstack.scoring.metrics import Scoring
from kstack.scoring.thresholds import decide, default_decision

_HOWS = ("mean", "geometric", "median", "rank")
#: A member's distribution is kept as at most this many points, with straight lines between.
_KNOTS = 4096
_TINY = 1e-15


class Average(Combiner):
    """The mean of the members' predictions; for probabilities, the soft vote.

    Parameters
    ----------
    weights : list or dict, optional
        One weight for each member, in order or by name. They are scaled to sum to one.
    how : {"mean", "geometric", "median", "rank"}, default="mean"
        Geometric means and medians of probabilities are scaled to sum to one over the classes.
        Ranks come from each member's distribution on the training rows, so a row's result does
        not depend on the rows that it is predicted with.

    Examples
    --------
    >>> Average(weights=[1, 3]).predict([[0.0, 0.0], [1.0, 2.0]])
    array([0.75, 1.5 ])
    """

    def __init__(
        self, weights: Weights = None, how: Literal["mean", "geometric", "median", "rank"] = "mean"
    ) -> None:
        if how not in _HOWS:
            raise KstackError(f"There is no average {how!r}. {suggest(how, _HOWS)}")
        self.weights = weights
        self.how = how

    def predict(self, members: Sequence[Any]) -> Array:
        if self.how != "rank" and not hasattr(self, "weights_"):
            return copy.copy(self).fit(members).predict(members)
        return super().predict(members)

    def read_target(self, panel: MemberArrays, y: Any, metric: Scoring | None = None) -> Target:
        if y is not None:
            return super().read_target(panel, y)
        classes = len(panel.shape) == 2 and np.allclose(panel.arrays[0].sum(axis=1), 1, atol=1e-3)
        return Target("y", "multiclass" if classes else "regression", np.empty(0), None)

    def prepare(
        self, setting: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        self.setting, self.weights_ = setting, shares_of(self.weights, names)
        if metric is not None:
            self.weights = None  # They are now in order, and a cache key holds no names.
        kinds = [AVERAGES_AS[kind] for kind in setting.kinds]
        odd = [kind for kind in kinds if kind in ("margin", "rank")]
        if self.how == "rank":
            if metric is not None and setting.target.task == "regression":
                raise KstackError("A mean of ranks is not on the target's scale. Use how='mean'.")
        elif odd and (len(set(kinds)) > 1 or self.how == "geometric"):
            which = some([name for name, kind in zip(names, kinds, strict=True) if kind == odd[0]])
            raise KstackError(
                f"The {odd[0]}s of {which} cannot be averaged as probabilities. Use BestWeights(), "
                f"Linear() or Average(how='rank'), which take any kind. Or: {GET_PROBABILITIES}."
            )
        if self.how == "median" and self.weights_.min() < 0:
            raise KstackError("A median takes no negative weights.")

    def output(self) -> tuple[Kind, float]:
        kind = "rank" if self.how == "rank" else AVERAGES_AS[self.setting.kinds[0]]
        return kind, float(self.weights_ @ self.setting.thresholds) if kind == "margin" else 0.5

    def learn(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
        if self.how == "rank":
            self.distributions_ = [
                [_distribution(column) for column in _columns(panel.member(number))]
                for number in range(len(panel))
            ]

    def combine(self, panel: MemberArrays) -> Array:
        if self.how == "rank":
            return self._mean_rank(panel)
        # On the log scale, the plain mean is the geometric one.
        if self.how == "mean" or (self.how == "geometric" and self.setting.log):
            combined = panel.weighted_sum(self.weights_)
        else:
            combined = np.empty(panel.shape)
            for part, block in panel.blocks():
                combined[part] = (
                    self._median(block) if self.how == "median" else self._geometric(block)
                )
        in_shares = self.output()[0] == "probability"
        return as_probabilities(combined) if in_shares else combined

    def _mean_rank(self, panel: MemberArrays) -> Array:
        total = np.zeros(panel.shape)
        for number, distributions in enumerate(self.distributions_):
            each = zip(_columns(total), _columns(panel.member(number)), distributions, strict=True)
            for own_total, column, (values, ranks) in each:
                own_total += self.weights_[number] * np.interp(column, values, ranks)
        return total

    def _median(self, block: Array) -> Array:
        order = block.argsort(axis=0)
        reached, values = self.weights_[order].cumsum(axis=0), np.take_along_axis(block, order, 0)
        # Where exactly half the weight lies on each side, the median is between two members.
        middles = [(reached > 0.5 + slack).argmax(axis=0)[None] for slack in (-1e-12, 1e-12)]
        return np.asarray(np.mean([np.take_along_axis(values, at, 0)[0] for at in middles], axis=0))

    def _geometric(self, block: Array) -> Array:
        if block.min() < 0:
            raise KstackError("A geometric mean takes no negative predictions. Use how='mean'.")

        def mean(values: Array) -> Array:
            return np.asarray(
                np.exp(np.tensordot(self.weights_, np.log(np.maximum(values, _TINY)), 1))
            )

        positive = mean(block)
        binary = self.setting.target.task == "binary"
        return positive / (positive + mean(1 - block)) if binary else positive


def as_probabilities(values: Array) -> Array:
    """Bring a combination back between 0 and 1, with rows that sum to one."""
    if values.ndim == 1:
        return np.clip(values, 0, 1)
    values = np.maximum(values, _TINY)
    return np.asarray(values / values.sum(axis=1, keepdims=True))


def _columns(values: Array) -> Any:
    return values.T if values.ndim == 2 else [values]


def _distribution(column: Array) -> tuple[Array, Array]:
    """Some of the values, and the share of rows below each, counting half of its ties."""
    ordered = np.sort(column)
    values = np.unique(
        ordered[np.linspace(0, len(column) - 1, min(len(column), _KNOTS)).round().astype(int)]
    )
    below = ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
    return values, below / (2 * len(column))


class Vote(Combiner):
    """The class with the most weight among the members' own picks.

    A tie goes to the first of the tied classes in sorted order, as in scikit-learn, or in the
    stack's order where that differs. So the positive class never wins one.

    Parameters
    ----------
    weights : list or dict, optional
        One weight for each member, in order or by name.

    Examples
    --------
    Alone, it returns labels. Members give labels too, or, after ``fit``, probabilities.

    >>> Vote().predict([["cat", "dog"], ["cat", "owl"], ["dog", "cat"]]).tolist()
    ['cat', 'cat']
    """

    def __init__(self, weights: Weights = None) -> None:
        self.weights = weights

    def fit(self, members: Sequence[Any], y: Any = None, sample_weight: Any = None) -> Self:
        return (
            self
            if _holds_labels(MemberArrays.of(members))
            else super().fit(members, y, sample_weight)
        )

    def predict(self, members: Sequence[Any]) -> Array:
        panel = MemberArrays.of(members)
        if hasattr(self, "setting") or not _holds_labels(panel):
            won = super().predict(members)
            return np.asarray(
                self.setting.target.labels[won.argmax(axis=1) if won.ndim == 2 else won.astype(int)]
            )
        classes, picks = np.unique(panel.arrays, return_inverse=True)
        shares = shares_of(self.weights, [f"member {k}" for k in range(len(panel))])
        return np.asarray(classes[_winners(picks.reshape(len(panel), -1), shares, len(classes))])

    def prepare(
        self, setting: CombinerContext, names: Sequence[str], metric: Scoring | None
    ) -> None:
        if setting.target.task == "regression":
            raise KstackError("Vote is for classes. For values, use Average(how='median').")
        if "rank" in setting.kinds:
            raise KstackError(
                f"The ranks of {names[setting.kinds.index('rank')]} name no class to vote for. "
                "Leave it out with inputs=, or use Average(how='rank')."
            )
        self.setting, self.weights_ = setting, shares_of(self.weights, names)
        if metric is not None:
            self.weights = None  # They are now in order, and a cache key holds no names.

    def output(self) -> tuple[Kind, float]:
        return "label", 0.5

    def learn(self, panel: MemberArrays, y: Array, weights: Array | None) -> None:
        """The weights are given, so there is nothing to learn."""

    def combine(self, panel: MemberArrays) -> Array:
        target = self.setting.target
        each = enumerate(zip(self.setting.kinds, self.setting.thresholds, strict=True))
        picks = (
            decide(panel.member(number), default_decision(target, threshold), target, kind)
            for number, (kind, threshold) in each
        )
        won = _winners(picks, self.weights_, len(target.labels))
        return won.astype(float) if target.task == "binary" else np.eye(len(target.labels))[won]


def _holds_labels(panel: MemberArrays) -> bool:
    whole = all(one.dtype.kind != "f" or not (one % 1).any() for one in panel.arrays)
    return len(panel.shape) == 1 and whole


def _winners(picks: Any, shares: Array, n_classes: int) -> Array:
    tally = sum(
        share * (own[:, None] == np.arange(n_classes))
        for own, share in zip(picks, shares, strict=True)
    )
    # Rounded, so that sums of shares that ought to tie do.
    return np.asarray(np.round(tally, 12).argmax(axis=1))
