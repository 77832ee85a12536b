"""How alike the members' errors are."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kstack.combiners.base import Setting
from kstack.combiners.panel import Panel, covariance
from kstack.combiners.weights import calibration
from kstack.problem.kinds import to_log
from kstack.problem.likeness import thin
from kstack.problem.predictions import Predictions
from kstack.problem.problem import side_by_side
from kstack.problem.types import Array, Rows
from kstack.report.choosing import shared_rows

#: Enough rows to pin a correlation to three decimals, and few enough to hold for every member.
_MOST_NUMBERS = 200_000


def correlations(members: Sequence[Predictions]) -> pd.DataFrame:
    """The weighted correlation of each pair's residuals, on the rows that all of them cover."""
    rows = thin(shared_rows(members), _MOST_NUMBERS // members[0].oof[0].size)
    weights = members[0].problem.weights
    weights = None if weights is None else weights[rows]
    residuals = Panel([_residuals(member, rows, weights) for member in members])
    products = covariance(residuals.blocks(), weights)[1]
    spread, names = np.sqrt(products.diagonal()), [member.name for member in members]
    with np.errstate(invalid="ignore", divide="ignore"):
        return pd.DataFrame((products / np.outer(spread, spread)).clip(-1, 1), names, names)


def _residuals(member: Predictions, rows: Rows, weights: Array | None) -> Array:
    problem, said, truth = member.problem, member.oof[rows], member.problem.truth(rows)
    if member.kind in ("margin", "rank"):
        # Only as probabilities are they on the scale of the truth.
        parts = []
        for target, own in zip(problem.targets, problem.by_target(said), strict=True):
            panel, setting = Panel([own]), Setting(target, [member.kind], [member.threshold])
            parts.append(calibration(panel, 0, target.y[rows], weights, setting).combine(panel))
        said = side_by_side(parts)
    return np.asarray(to_log(said) - np.log1p(truth) if problem.metric.log else said - truth)
