"""The leaderboard."""

from collections.abc import Mapping

import pandas as pd

from kstack.problem.predictions import Predictions
from kstack.report.notes import level_notes


def leaderboard(results: Mapping[str, Predictions], levels: Mapping[str, int]) -> pd.DataFrame:
    """One row for each member, level by level and the best first."""
    members = list(results.values())
    notes: dict[str, str] = {}
    for number in set(levels.values()):
        own = [member for member in members if levels[member.name] == number]
        notes |= level_notes(own, [member for member in members if levels[member.name] < number])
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
    lowest_first = not members[0].problem.metric.greater_is_better
    return board.sort_values(["level", "score"], ascending=[True, lowest_first])
