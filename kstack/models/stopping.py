"""Cross-fitted early stopping: no row is predicted at a round that its own label chose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kstack.messages import KstackError
from kstack.problem.splitting import first_share
from kstack.problem.types import Array, Rows

#: The share of the training part that is set aside where the validation rows cannot be used.
_ASIDE = 0.1


@dataclass(frozen=True)
class Watch:
    """The rows that one fit learns from, and those that it is stopped on."""

    train: Rows
    #: The two halves of the validation rows, or one set of rows taken from the training part.
    sets: tuple[Rows, ...]


def plan_watch(
    train: Rows,
    valid: Rows,
    groups: Rows | None,
    *,
    forward: bool,
    cross: bool,
    times: Rows | None = None,
) -> Watch:
    """Choose the stopping rows, by position and group and never by label."""
    if cross and not forward:
        units = np.unique(valid if groups is None else groups[valid], return_inverse=True)[1]
        if units.max() > 0:
            first = _scatter(units.max() + 1)[units] % 2 == 0
            return Watch(train, (valid[first], valid[~first]))
    rows = np.flatnonzero(np.bincount(train))
    if forward:
        ranked = (rows if times is None else rows[times[rows].argsort()])[::-1]
    else:
        units = np.unique(rows if groups is None else groups[rows], return_inverse=True)[1]
        ranked = rows[_scatter(units.max() + 1)[units].argsort(kind="stable")]
    aside = first_share(ranked, max(_ASIDE, 1 / len(rows)), groups)
    if len(aside) == len(rows):
        raise KstackError(
            "The training part is a single row or group, so nothing can be set aside to stop on. "
            "Leave out early stopping, or use other folds."
        )
    return Watch(train[~np.isin(train, aside)], (np.sort(aside),))


def _scatter(size: int) -> Rows:
    # RandomState's stream is frozen, so the choice is the same in every NumPy release.
    return np.random.RandomState(0).permutation(size)


class Stopper:
    """Follows the loss on each watched set, and gives each a patience of its own."""

    def __init__(self, patience: int, sizes: Sequence[float]) -> None:
        self.patience = patience
        self._sizes = np.asarray(sizes)
        self._losses: list[list[float]] = []
        #: Each set's best round so far, counted from 1.
        self.best = [1] * len(sizes)

    def done(self, losses: Sequence[float]) -> bool:
        """Take one more round's losses, and say whether every set has run out of patience."""
        self._losses.append(list(losses))
        now = len(self._losses)
        for k, loss in enumerate(losses):
            # A set that has stopped stays stopped. Otherwise its pick would depend on how long
            # the other set kept training going, and so on the other set's labels.
            if now - self.best[k] <= self.patience:
                record = self._losses[self.best[k] - 1][k]
                # An undefined loss, like the AUC of one class, gives no reason to stop early.
                if loss < record or (np.isnan(record) and np.isnan(loss)):
                    self.best[k] = now
        return all(now - best >= self.patience for best in self.best)

    def best_overall(self) -> int:
        """The best round on all the watched rows together."""
        losses: Array = np.array(self._losses)
        known = ~np.isnan(losses).any(axis=0)
        return (
            int((losses[:, known] @ self._sizes[known]).argmin()) + 1
            if known.any()
            else len(losses)
        )
