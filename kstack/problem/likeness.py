"""Comparing members with the target and with each other, whatever their kind or the metric."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kstack.messages import notice
from kstack.problem.imported import IN_SAMPLE
from kstack.problem.kinds import gaps_in
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem
from kstack.problem.types import Array

#: These comparisons are coarse, so this many rows, evenly spread, tell as much as all of them.
_ENOUGH = 50_000


def thin(values: Array, most: int = _ENOUGH) -> Array:
    """At most ``most`` evenly spread rows."""
    return values[:: max(1, -(-len(values) // most))]


def correlation(oof: Array, problem: Problem) -> tuple[float, int]:
    """How closely predictions follow the target, over all their columns, and on how many rows."""
    rows = thin(np.flatnonzero(~gaps_in(oof)))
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


def flag_in_sample(level: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """Mark the imported members that seem to have been fitted on the rows that they predict.

    They are far better than the rest, and distributed unlike their own test half.
    """
    flagged = dict(level)
    imported = [name for name, member in level.items() if member.source == "imported"]
    error = {
        name: 1 - correlation(m.oof, m.problem)[0] ** 2 for name, m in level.items() if imported
    }
    unlike = {name for name in imported if _wider_than_its_test_half(level[name])}
    for name in imported:
        member = level[name]
        rest = [own for other, own in error.items() if other != name and other not in unlike]
        far_better = error[name] < (0.6 * np.median(rest) if rest else 0.2)
        beyond_belief = bool(rest) and error[name] < (0.25 if member.test is None else 0.002) * min(
            rest
        )
        if (beyond_belief or (far_better and name in unlike)) and IN_SAMPLE not in member.caveats:
            notice(
                f"{name!r} looks in-sample: it is too good, or far surer than its test half. If it "
                "was fitted on the rows that it predicts, it will ruin the blend, so remove it."
            )
            flagged[name] = replace(member, caveats=(IN_SAMPLE, *member.caveats))
    return flagged


def _wider_than_its_test_half(member: Predictions) -> bool:
    """Whether it claims to know more about the training rows than it does about the test rows."""
    if member.test is None:
        return False
    squares = []
    for half in (member.oof[thin(np.flatnonzero(member.covered))], thin(member.test)):
        values = half.reshape(len(half), -1).astype(float)
        squares.append(((values - values.mean(axis=0)) ** 2).sum(axis=1))
    oof, test = squares
    noise = np.sqrt(oof.var() / len(oof) + test.var() / len(test))
    return bool(oof.mean() - test.mean() > max(0.08 * oof.mean(), 3 * noise))
