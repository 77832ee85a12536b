"""The hard vote."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from kstack.combiners.base import Combiner, Setting, Weights, shares_of
from kstack.combiners.panel import Panel
from kstack.messages import KstackError
from kstack.problem.decisions import decide, default_decision
from kstack.problem.metrics import Scoring
from kstack.problem.types import Array, Kind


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
        return self if _holds_labels(Panel.of(members)) else super().fit(members, y, sample_weight)

    def predict(self, members: Sequence[Any]) -> Array:
        panel = Panel.of(members)
        if hasattr(self, "setting") or not _holds_labels(panel):
            won = super().predict(members)
            return np.asarray(
                self.setting.target.labels[won.argmax(axis=1) if won.ndim == 2 else won.astype(int)]
            )
        classes, picks = np.unique(panel.arrays, return_inverse=True)
        shares = shares_of(self.weights, [f"member {k}" for k in range(len(panel))])
        return np.asarray(classes[_winners(picks.reshape(len(panel), -1), shares, len(classes))])

    def prepare(self, setting: Setting, names: Sequence[str], metric: Scoring | None) -> None:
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

    def learn(self, panel: Panel, y: Array, weights: Array | None) -> None:
        """The weights are given, so there is nothing to learn."""

    def combine(self, panel: Panel) -> Array:
        target = self.setting.target
        each = enumerate(zip(self.setting.kinds, self.setting.thresholds, strict=True))
        picks = (
            decide(panel.member(number), default_decision(target, threshold), target, kind)
            for number, (kind, threshold) in each
        )
        won = _winners(picks, self.weights_, len(target.labels))
        return won.astype(float) if target.task == "binary" else np.eye(len(target.labels))[won]


def _holds_labels(panel: Panel) -> bool:
    whole = all(one.dtype.kind != "f" or not (one % 1).any() for one in panel.arrays)
    return len(panel.shape) == 1 and whole


def _winners(picks: Any, shares: Array, n_classes: int) -> Array:
    tally = sum(
        share * (own[:, None] == np.arange(n_classes))
        for own, share in zip(picks, shares, strict=True)
    )
    # Rounded, so that sums of shares that ought to tie do.
    return np.asarray(np.round(tally, 12).argmax(axis=1))
