"""Comparing members with the target and with each other, whatever their kind or the metric."""

from collections.abc import Mapping

import numpy as np

from kstack.problem.kinds import gaps_in
from kstack.problem.problem import Problem
from kstack.problem.types import Array, Rows

#: These comparisons are coarse, so this many rows, evenly spread, tell as much as all of them.
_ENOUGH = 50_000


def thin(values: Array, most: int = _ENOUGH) -> Array:
    """At most ``most`` evenly spread rows."""
    return values[:: max(1, -(-len(values) // most))]


def some_covered(oof: Array) -> Rows:
    """Enough of the rows that have a prediction."""
    return thin(np.flatnonzero(~gaps_in(oof)))


def correlation(oof: Array, problem: Problem) -> tuple[float, int]:
    """How closely predictions follow the target, over all their columns, and on how many rows."""
    rows = some_covered(oof)
    said, truth = oof[rows].astype(float), problem.truth(rows)
    if said.ndim == 2:
        # Each column on its own scale, since several targets need not share one.
        said, truth = (values / (values.std(axis=0) + 1e-12) for values in (said, truth))
    said, truth = (values - values.mean(axis=0) for values in (said, truth))
    spread = np.sqrt(np.sum(said**2) * np.sum(truth**2))
    return float(np.sum(said * truth) / spread) if spread else 0.0, len(rows)


def find_copy(
    oof: Array, test: Array | None, others: Mapping[str, tuple[Array, Array | None]]
) -> str | None:
    """The name of a member with the same predictions, up to rounding."""

    def alike(one: Array | None, other: Array | None, most: int) -> bool:
        if one is None or other is None:
            return one is other
        return np.allclose(thin(one, most), thin(other, most), 1e-6, 1e-9, equal_nan=True)

    for name, other in others.items():
        if all(alike(oof, other[0], most) and alike(test, other[1], most) for most in (200, 2**62)):
            return name
    return None


def wider_than_test(oof: Array, test: Array) -> bool:
    """Whether a member claims to know more about the training rows than about the test rows."""
    squares = []
    for half in (oof[some_covered(oof)], thin(test)):
        values = half.reshape(len(half), -1).astype(float)
        squares.append(((values - values.mean(axis=0)) ** 2).sum(axis=1))
    oof, test = squares
    noise = np.sqrt(oof.var() / len(oof) + test.var() / len(test))
    return bool(oof.mean() - test.mean() > max(0.08 * oof.mean(), 3 * noise))
