"""The weighted mean."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from kstack.combiners.base import Combiner, Source, as_members
from kstack.messages import KstackError, count, some
from kstack.problem.kinds import AVERAGES_AS, GET_PROBABILITIES
from kstack.problem.types import Array, Kind


class Average(Combiner):
    """The mean of the members' predictions; for probabilities, the soft vote.

    Parameters
    ----------
    weights : list or dict, optional
        One weight for each member, in order or by name. They are scaled to sum to one.

    Examples
    --------
    >>> Average(weights=[1, 3]).predict([[0.0, 0.0], [1.0, 2.0]])
    array([0.75, 1.5 ])
    """

    def __init__(self, weights: Sequence[float] | Mapping[str, float] | None = None) -> None:
        self.weights = weights

    def __repr__(self) -> str:
        return "Average()" if self.weights is None else f"Average(weights={self.weights!r})"

    def fit(self, members: Sequence[Any], y: Any = None, sample_weight: Any = None) -> Self:
        self.weights_ = self._shares(len(as_members(members)))
        return self

    def predict(self, members: Sequence[Any]) -> Array:
        arrays = as_members(members)
        total = np.zeros(arrays[0].shape)
        for share, array in zip(self._shares(len(arrays)), arrays, strict=True):
            total += share * array
        return total

    def bind(self, sources: Sequence[Source]) -> tuple[Self, Kind, float]:
        margins = [source.name for source in sources if source.kind == "margin"]
        if 0 < len(margins) < len(sources):
            raise KstackError(
                f"The margins of {some(margins)} cannot be averaged with probabilities. "
                f"{GET_PROBABILITIES}, leave it out with inputs=, or combine with an estimator."
            )
        weights: Any = self.weights
        if hasattr(weights, "keys"):
            names = [source.name for source in sources]
            if set(weights.keys()) != set(names):
                raise KstackError(
                    f"Its weights are for {some(list(weights.keys()), 20)}, and the level sees "
                    f"{some(names, 20)}. Give each of those a weight."
                )
            weights = [weights[name] for name in names]
        shares = type(self)(weights)._shares(len(sources))
        threshold = float(shares @ [source.threshold for source in sources]) if margins else 0.5
        return type(self)(shares.tolist()), AVERAGES_AS[sources[0].kind], threshold

    def _shares(self, n_members: int) -> Array:
        if isinstance(self.weights, Mapping):
            raise KstackError("Outside a stack, members have no names. Pass weights as a list.")
        weights = np.ones(n_members) if self.weights is None else np.asarray(self.weights, float)
        if weights.shape != (n_members,):
            raise KstackError(
                f"There are {count(weights.size, 'weight')} for {count(n_members, 'member')}. "
                "Give one for each."
            )
        if not np.isfinite(weights).all() or weights.sum() <= 0:
            raise KstackError(f"Weights must be finite with a positive sum, not {some(weights)}.")
        return np.asarray(weights / weights.sum())
