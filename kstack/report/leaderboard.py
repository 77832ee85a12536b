"""The leaderboard."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from kstack.problem.predictions import Predictions


def leaderboard(results: Mapping[str, Predictions], levels: Mapping[str, int]) -> pd.DataFrame:
    """One row for each member, level by level and the best first."""
    members = list(results.values())
    board = pd.DataFrame(
        {
            "level": [levels[member.name] for member in members],
            "score": [member.score for member in members],
            "std": [_spread(member) for member in members],
            "rows": [int(member.covered.sum()) for member in members],
            "source": [member.source for member in members],
            "seconds": [round(member.seconds, 2) for member in members],
            "note": ["; ".join(member.notes) for member in members],
        },
        index=pd.Index(list(results), name="name"),
    )
    lowest_first = not members[0].problem.metric.greater_is_better
    return board.sort_values(["level", "score"], ascending=[True, lowest_first])


def _spread(member: Predictions) -> float:
    scores = member.fold_scores[~np.isnan(member.fold_scores)]
    return float(scores.std()) if len(scores) > 1 else np.nan
