"""Cross-fitted early stopping: no row is predicted at a round that its own label chose.

`stopping_split` chooses the eval sets, and a `Stopper` follows their losses round by round.
`boosters.fitting` runs the fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from kstack._typing import Array, Rows
from kstack.data.folds import first_share
from kstack.exceptions import KstackError

#: The shares of the training part that are set aside where the validation rows cannot be used.
#: Each is tried only if the one before it holds a single class.
HOLDOUT_SHARES = (0.1, 0.3, 0.5)


@dataclass(frozen=True)
class StoppingSplit:
    """The rows that one fit learns from, and those that it is stopped on."""

    train: Rows
    #: The two halves of the validation rows, or one set of rows taken from the training part.
    eval_sets: tuple[Rows, ...]


def stopping_split(
    train: Rows,
    valid: Rows,
    groups: Rows | None,
    *,
    forward: bool,
    cross: bool,
    times: Rows | None = None,
) -> StoppingSplit:
    """Choose the eval sets, by position and group and never by label.

    ``forward`` says that the splits run forward in time, and ``cross`` that the booster can be
    stopped on two eval sets.
    """
    if cross and not forward and (halves := validation_halves(valid, groups)):
        return StoppingSplit(train, halves)
    split = hold_out(train, HOLDOUT_SHARES[0], groups, forward=forward, times=times)
    if not len(split.train):
        raise KstackError(
            "The training part is a single row or group, so nothing can be set aside to stop on. "
            "Leave out early stopping, or use other folds."
        )
    return split


def validation_halves(valid: Rows, groups: Rows | None) -> tuple[Rows, ...]:
    """Two halves that share no group, or nothing for a single row or group."""
    ranks = _random_ranks(valid, groups)
    if ranks.max() == 0:
        return ()
    first = ranks % 2 == 0
    return valid[first], valid[~first]


def hold_out(
    train: Rows, share: float, groups: Rows | None, *, forward: bool, times: Rows | None
) -> StoppingSplit:
    """Set aside a share of the training rows, in whole groups: the latest, or else at random."""
    rows = np.flatnonzero(np.bincount(train))
    if not forward:
        ranked = rows[_random_ranks(rows, groups).argsort(kind="stable")]
    elif times is None:
        ranked = rows[::-1]
    else:
        ranked = rows[times[rows].argsort(kind="stable")][::-1]
    aside = first_share(ranked, max(share, 1 / len(rows)), groups)
    if forward and times is not None:
        # Rows of one time stay together, unless that would leave none to learn from.
        with_ties = rows[np.isin(times[rows], times[aside])]
        if len(with_ties) < len(rows):
            aside = with_ties
    return StoppingSplit(train[~np.isin(train, aside)], (np.sort(aside),))


class StopperOptions(TypedDict, total=False):
    """The arguments of `Stopper` that a booster's parameters or callbacks can set."""

    min_delta: float | Sequence[float]
    min_rounds: float


class Stopper:
    """Follows the losses on each eval set, and picks a best round for each set separately.

    Parameters
    ----------
    patience : int
        A set stops once any of its metrics has not improved for this many rounds.
    sizes : sequence of float
        The total weight of each set.
    min_delta : float or sequence of float, default=0
        The least change that counts as an improvement, for all metrics or for each.
    min_rounds : float, default=0
        No round before this is picked, unless the set has stopped by then.
    fixed : dict, optional
        The sets whose losses are ignored, each with the round to use as its pick.
    """

    def __init__(
        self,
        patience: int,
        sizes: Sequence[float],
        *,
        min_delta: ArrayLike = 0.0,
        min_rounds: float = 0,
        fixed: Mapping[int, int] | None = None,
    ) -> None:
        self.patience = patience
        #: The rounds of the model that the fit started from. All other counts leave these out.
        self.start = 0
        self._sizes = np.asarray(sizes)
        self._min_delta = np.asarray(min_delta)
        self._min_rounds = min_rounds
        self._fixed = dict(fixed or {})
        self._stopped = np.isin(np.arange(len(sizes)), list(self._fixed))
        #: By round, then set, then metric.
        self._losses: list[Array] = []

    @property
    def rounds(self) -> int:
        """How many rounds it has seen."""
        return len(self._losses)

    @property
    def best(self) -> list[int]:
        """Each set's pick so far, counted from 1."""
        losses = np.array(self._losses)[:, :, 0]
        picks = []
        for k, pick in enumerate(self._picks):
            best = self._fixed.get(k) or self._late_enough(int(pick), losses[:, k])
            picks.append(min(best, self.rounds))
        return picks

    def done(self, losses: ArrayLike) -> bool:
        """Take one more round's loss or losses for each set, and say whether to stop."""
        current = np.array(losses, float).reshape(len(self._sizes), -1)
        if not self._losses:
            self._lowest, self._best_rounds = current.copy(), np.ones(current.shape, int)
            self._picks = np.ones(len(current), int)
        self._losses.append(current)
        # An undefined loss gives no reason to stop early.
        undefined = np.isnan(self._lowest) & np.isnan(current)
        improved = (current < self._lowest - self._min_delta) | undefined
        self._lowest[improved], self._best_rounds[improved] = current[improved], self.rounds
        stalled = self.rounds - self._best_rounds >= self.patience
        # A set that has stopped stays stopped. Otherwise its pick would depend on how long the
        # other set kept training going, and so on the other set's labels.
        for k in np.flatnonzero(~self._stopped):
            # The first metric to run out of patience decides. Until one has, the first metric does.
            self._picks[k] = self._best_rounds[k, stalled[k].argmax()]
            self._stopped[k] = stalled[k].any()
        return bool(self._stopped.all()) and self.rounds >= max(self._fixed.values(), default=0)

    def best_overall(self) -> int:
        """The best round by the first metric, on all the sets that are not fixed."""
        scored = [k for k in range(len(self._sizes)) if k not in self._fixed]
        if len(scored) < 2:
            return self.best[scored[0] if scored else 0]
        losses = np.array(self._losses)[:, :, 0]
        known = ~np.isnan(losses).any(axis=0)
        if not known.any():
            return self.rounds
        total = losses[:, known] @ self._sizes[known]
        min_delta = self._min_delta.flat[0] * self._sizes[known].sum()
        best = 0
        for index, loss in enumerate(total):
            if loss < total[best] - min_delta:
                best = index
        return self._late_enough(best + 1, total)

    def _late_enough(self, best: int, losses: Array) -> int:
        """``best``, or else the best round from ``min_rounds`` until the patience ran out."""
        if best >= self._min_rounds:
            return best
        last = min(best + self.patience, self.rounds)
        first = int(min(self._min_rounds, last))
        return first + int(losses[first - 1 : last].argmin())


def _random_ranks(rows: Rows, groups: Rows | None) -> Rows:
    """Each row's place in a fixed random order. The rows of a group share a place."""
    distinct, codes = np.unique(rows if groups is None else groups[rows], return_inverse=True)
    # RandomState's stream is frozen, so the choice is the same in every NumPy release.
    return np.random.RandomState(0).permutation(len(distinct))[codes]
