"""What the leaderboard points out about each member."""

from collections.abc import Iterator, Sequence

import numpy as np

from kstack.problem.kinds import TAKES
from kstack.problem.likeness import thin
from kstack.problem.predictions import Predictions, common_rows

#: Predictions that correlate above this add nothing to each other.
_NEAR_COPY = 0.9995
#: A member is far weaker than the rest when its loss is this many times their median.
_FAR_WEAKER = 1.3


def level_notes(level: Sequence[Predictions], lower: Sequence[Predictions]) -> dict[str, str]:
    """The note for each member of a level, given all the members of the levels below."""
    copies = _near_copies([member for member in level if member.weights is None])
    return {
        member.name: "; ".join(
            [
                *member.caveats,
                *_of_kind(member),
                *member.notes,
                *_against_lower(member, lower),
                *_against_rest(member, level),
                *([f"nearly a copy of {copies[member.name]}"] if member.name in copies else []),
            ]
        )
        for member in level
    }


def _of_kind(member: Predictions) -> Iterator[str]:
    metric = member.problem.metric
    if member.kind not in TAKES[metric.needs]:
        yield f"{member.kind}s have no {metric.name}"
    elif member.source == "imported" and member.kind not in ("probability", "value"):
        yield f"{member.kind}s"


def _against_lower(member: Predictions, lower: Sequence[Predictions]) -> Iterator[str]:
    sign = 1 if member.problem.metric.greater_is_better else -1
    rows = np.flatnonzero(member.covered)
    leads = {
        other.name: sign * (other.score_on(rows) - member.score)
        for other in lower
        if other.scorable and other.covered[rows].all()
    }
    if leads and max(leads.values()) > 1e-7 * abs(member.score):
        yield f"worse than {max(leads, key=leads.__getitem__)} below"


def _against_rest(member: Predictions, level: Sequence[Predictions]) -> Iterator[str]:
    rest = [other.score for other in level if other is not member and other.scorable]
    if len(rest) < 2 or not member.scorable:
        return
    metric, typical = member.problem.metric, np.median(rest)
    if metric.greater_is_better:
        # Such scores top out at 1, or at 0 for scikit-learn's negated losses.
        best = 0 if metric.name.startswith("neg_") else 1
        own, typical = best - member.score, best - typical
    else:
        own = member.score
    if (
        typical > 0
        and own > _FAR_WEAKER * typical
        and own - typical > 2 * np.nan_to_num(member.spread)
    ):
        yield "far weaker than the rest"


def _near_copies(members: Sequence[Predictions]) -> dict[str, str]:
    """For each member that is nearly a copy of an earlier one, that one's name."""
    if len(members) < 2 or len(rows := thin(np.flatnonzero(common_rows(members)), 5000)) < 3:
        return {}
    values = np.array(
        [(own - own.mean(axis=0)).ravel() for own in (m.oof[rows].astype(float) for m in members)]
    )
    values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-300
    alike = np.tril(values @ values.T, -1)
    return {
        member.name: members[own.argmax()].name
        for member, own in zip(members, alike, strict=True)
        if own.max() > _NEAR_COPY
    }
