"""The leaderboard, and the notes that it gives each member."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from kstack.data.tables import subsample
from kstack.scoring.predictions import Predictions, common_rows

#: Predictions that correlate above this add nothing to each other.
_NEAR_COPY = 0.9995
#: A member is far weaker than the rest when its loss is this many times their median.
_FAR_WEAKER = 1.3


def leaderboard(results: Mapping[str, Predictions], levels: Mapping[str, int]) -> pd.DataFrame:
    """One row for each member, level by level and the best first."""
    members = list(results.values())
    notes: dict[str, str] = {}
    for number in set(levels.values()):
        level = [member for member in members if levels[member.name] == number]
        notes |= _level_notes(level, [member for member in members if levels[member.name] < number])
    board = pd.DataFrame(
        {
            "level": [levels[member.name] for member in members],
            "score": [member.score for member in members],
            "std": [member.spread for member in members],
            "rows": [int(member.covered.sum()) for member in members],
            "source": [member.source for member in members],
            "seconds": [round(member.seconds, 2) for member in members],
            "note": [notes[member.name] for member in members],
        },
        index=pd.Index(list(results), name="name"),
    )
    lowest_first = not members[0].dataset.metric.greater_is_better
    return board.sort_values(["level", "score"], ascending=[True, lowest_first])


def _level_notes(level: Sequence[Predictions], lower: Sequence[Predictions]) -> dict[str, str]:
    """The note for each member of a level, given all the members of the levels below."""
    copies = _near_copies([member for member in level if member.weights is None])
    by_member = {}
    for member in level:
        notes = [
            *member.caveats,
            *_kind_notes(member),
            *member.notes,
            *_worse_than_lower(member, lower),
            *_weaker_than_rest(member, level),
        ]
        if member.name in copies:
            notes.append(f"nearly a copy of {copies[member.name]}")
        by_member[member.name] = "; ".join(notes)
    return by_member


def _kind_notes(member: Predictions) -> Iterator[str]:
    metric = member.dataset.metric
    if not member.scorable:
        yield f"{member.kind}s have no {metric.name}"
    elif member.source == "imported" and member.kind not in ("probability", "value"):
        yield f"{member.kind}s"


def _worse_than_lower(member: Predictions, lower: Sequence[Predictions]) -> Iterator[str]:
    sign = member.dataset.metric.sign
    rows = np.flatnonzero(member.covered)
    leads = {
        other.name: sign * (other.score_on(rows) - member.score)
        for other in lower
        if other.scorable and other.covered[rows].all()
    }
    if leads and max(leads.values()) > 1e-7 * abs(member.score):
        yield f"worse than {max(leads, key=leads.__getitem__)} below"


def _weaker_than_rest(member: Predictions, level: Sequence[Predictions]) -> Iterator[str]:
    rest = [other.score for other in level if other is not member and other.scorable]
    if len(rest) < 2 or not member.scorable:
        return
    metric, typical = member.dataset.metric, np.median(rest)
    if metric.greater_is_better:
        # Such scores top out at 1, or at 0 for scikit-learn's negated losses.
        best = 0 if metric.name.startswith("neg_") else 1
        loss, typical = best - member.score, best - typical
    else:
        loss = member.score
    if (
        typical > 0
        and loss > _FAR_WEAKER * typical
        and loss - typical > 2 * np.nan_to_num(member.spread)
    ):
        yield "far weaker than the rest"


def _near_copies(members: Sequence[Predictions]) -> dict[str, str]:
    """For each member that is nearly a copy of an earlier one, that one's name."""
    if len(members) < 2:
        return {}
    rows = subsample(np.flatnonzero(common_rows(members)), 5000)
    if len(rows) < 3:
        return {}
    samples = (member.oof[rows].astype(float) for member in members)
    values = np.array([(sample - sample.mean(axis=0)).ravel() for sample in samples])
    values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-300
    correlations = np.tril(values @ values.T, -1)
    return {
        member.name: members[row.argmax()].name
        for member, row in zip(members, correlations, strict=True)
        if row.max() > _NEAR_COPY
    }
