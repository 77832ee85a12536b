"""Cross-fitted early stopping: no row is predicted at a round that its own label chose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
    sets: tuple[Rows, ...]


def stopping_split(
    train: Rows,
    valid: Rows,
    groups: Rows | None,
    *,
    forward: bool,
    cross: bool,
    times: Rows | None = None,
) -> StoppingSplit:
    """Choose the stopping rows, by position and group and never by label."""
    if cross and not forward and (halves := validation_halves(valid, groups)):
        return StoppingSplit(train, halves)
    watch = hold_out(train, HOLDOUT_SHARES[0], groups, forward=forward, times=times)
    if not len(watch.train):
        raise KstackError(
            "The training part is a single row or group, so nothing can be set aside to stop on. "
            "Leave out early stopping, or use other folds."
        )
    return watch


def validation_halves(valid: Rows, groups: Rows | None) -> tuple[Rows, ...]:
    """Two halves that share no group, or nothing for a single row or group."""
    units = np.unique(valid if groups is None else groups[valid], return_inverse=True)[1]
    if units.max() == 0:
        return ()
    first = _scatter(units.max() + 1)[units] % 2 == 0
    return valid[first], valid[~first]


def hold_out(
    train: Rows, share: float, groups: Rows | None, *, forward: bool, times: Rows | None
) -> StoppingSplit:
    """Set aside a share of the training rows, in whole groups: the latest, or else at random."""
    rows = np.flatnonzero(np.bincount(train))
    if forward:
        ranked = (rows if times is None else rows[times[rows].argsort(kind="stable")])[::-1]
    else:
        units = np.unique(rows if groups is None else groups[rows], return_inverse=True)[1]
        ranked = rows[_scatter(units.max() + 1)[units].argsort(kind="stable")]
    aside = first_share(ranked, max(share, 1 / len(rows)), groups)
    if forward and times is not None:
        # Rows of one time stay together, unless that would leave none to learn from.
        with_ties = rows[np.isin(times[rows], times[aside])]
        aside = with_ties if len(with_ties) < len(rows) else aside
    return StoppingSplit(train[~np.isin(train, aside)], (np.sort(aside),))


def _scatter(size: int) -> Rows:
    # RandomState's stream is frozen, so the choice is the same in every NumPy release.
    return np.random.RandomState(0).permutation(size)


class Stopper:
    """Follows the losses on each watched set, and gives each set a patience of its own.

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
        The sets whose losses have no say, each with the round that stands in for its pick.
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
        return [
            min(self._fixed.get(k) or self._late_enough(int(best), losses[:, k]), self.rounds)
            for k, best in enumerate(self._picks)
        ]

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
            # The first metric to run out of patience picks, and until then the first of all.
            self._picks[k] = self._best_rounds[k, stalled[k].argmax()]
            self._stopped[k] = stalled[k].any()
        return bool(self._stopped.all()) and self.rounds >= max(self._fixed.values(), default=0)

    def best_overall(self) -> int:
        """The best round by the first metric, on all the sets that have a say."""
        judges = [k for k in range(len(self._sizes)) if k not in self._fixed]
        if len(judges) < 2:
            return self.best[judges[0] if judges else 0]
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
