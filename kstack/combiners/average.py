"""Means with weights that the user gives."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from kstack.combiners.base import Combiner, Setting, Weights, shares_of
from kstack.combiners.panel import Panel
from kstack.messages import KstackError, some, suggest
from kstack.problem.kinds import AVERAGES_AS, GET_PROBABILITIES
from kstack.problem.metrics import Scoring
from kstack.problem.target import Target
from kstack.problem.types import Array, Kind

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

    def read_target(self, panel: Panel, y: Any, metric: Scoring | None = None) -> Target:
        if y is not None:
            return super().read_target(panel, y)
        classes = len(panel.shape) == 2 and np.allclose(panel.arrays[0].sum(axis=1), 1, atol=1e-3)
        return Target("y", "multiclass" if classes else "regression", np.empty(0), None)

    def prepare(self, setting: Setting, names: Sequence[str], metric: Scoring | None) -> None:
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

    def learn(self, panel: Panel, y: Array, weights: Array | None) -> None:
        if self.how == "rank":
            self.distributions_ = [
                [_distribution(column) for column in _columns(panel.member(number))]
                for number in range(len(panel))
            ]

    def combine(self, panel: Panel) -> Array:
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

    def _mean_rank(self, panel: Panel) -> Array:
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
