"""The default recipe, which ``kstack run`` fits: `base_level`, `top_level` and `choose`.

Its members are ordinary `Model`s, built from `kstack.presets.transformers`.
"""

from collections.abc import Hashable, Sequence
from math import isnan
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kstack.combiners.average import Average
from kstack.combiners.base import Combiner
from kstack.combiners.linear import Linear, Shrunk
from kstack.combiners.weights import BestWeights
from kstack.data.dataset import Dataset
from kstack.data.dates import holds_dates
from kstack.members.model import Model
from kstack.members.preprocessing import is_text, refuse_collections
from kstack.messages import notice, some
from kstack.presets.portfolio import Portfolio
from kstack.presets.transformers import is_id
from kstack.scoring.predictions import Predictions, best_of, common_rows, paired_standard_error

if TYPE_CHECKING:
    # Workers import this package for its transformers, and have no use for the engine.
    from kstack.stack import Stack

#: The members that `top_level` can hold, from the simplest.
_BY_SIMPLICITY = ("mean", "ranks", "shrunk", "weights", "stacker")
#: `Linear` has a coefficient for each member, class and class.
_MAX_CLASSES_TO_STACK = 10
#: A clear lead is this many standard errors.
_Z_THRESHOLD = 1.5
#: The number of blocks of rows for the paired standard error.
_N_BLOCKS = 20
#: A lead of this share of a loss is clear in any case.
_LARGE_LEAD = 0.1
#: A part of the id is a feature if its values have at least this many rows on average.
_ROWS_PER_ID_PART = 5


def base_level(stack: "Stack", time_limit: float | None = None) -> dict[str, Model]:
    """Members that suit the stack's task and table, in order of value for time.

    Parameters
    ----------
    stack : Stack
    time_limit : float, optional
        The run's limit in seconds. With one, the members ask for more seeds. Nothing else depends
        on it, so a run with more time carries on from the cache.

    Returns
    -------
    dict of str to Model
        For `Stack.add_level`.
    """
    dataset = stack.dataset
    portfolio = Portfolio(
        dataset, stack.folds, _useful_columns(dataset), timed=time_limit is not None
    )
    ratios, encoder = portfolio.ratios, portfolio.encoder
    scaler, importance_scaler = portfolio.scaler, portfolio.importance_scaler
    small, dense = portfolio.small, portfolio.dense
    members = {
        "forest": portfolio.forest(),
        "lightgbm_quick": portfolio.quick_lightgbm(),
        "lightgbm": portfolio.lightgbm(0.05, 12 if small else 31, ratios(), encoder()),
        "kernel": portfolio.kernel(ratios(), encoder(), scaler(0)),
        "network": portfolio.network(ratios(), encoder(), scaler(6), importance_scaler(0.25)),
        "xgboost": portfolio.xgboost(0.07, 4, encoder()),
        "linear": portfolio.linear(encoder(), scaler(4)),
        "lightgbm_extra": portfolio.lightgbm(
            0.07, 12 if small else 31, ratios(), encoder(), extra_trees=True
        ),
        "network_focused": portfolio.network(
            encoder(), scaler(0), importance_scaler(0.5), log_if_skewed=True
        ),
        "catboost": portfolio.catboost(
            0.08 if small else 0.1, 5 if small else 6, ratios(), encoder(few_levels=0)
        ),
        "lightgbm_shallow": portfolio.lightgbm(0.08, 5 if small else 8, ratios()),
    }
    wide = portfolio.n_columns > 2000
    huge = dense and portfolio.n_cells > 5e7
    unsuited = {
        "lightgbm_quick": portfolio.n_cells * portfolio.n_outputs < 3e6,
        "kernel": not (small and dense and portfolio.n_columns <= 300),
        "network": wide or huge,
        "xgboost": wide,
        "linear": huge,
        "catboost": wide,
        "network_focused": wide or not (small and dense),
    }
    return {name: member for name, member in members.items() if not unsuited.get(name)}


def top_level(stack: "Stack", imported: Sequence[str] = ()) -> dict[str, Combiner]:
    """Blends of level 1, from the plain mean to a linear model.

    Parameters
    ----------
    stack : Stack
    imported : list of str, optional
        The names of imported members. If any holds margins or ranks, there is no plain mean.

    Returns
    -------
    dict of str to combiner
        For `Stack.add_level`.
    """
    level: dict[str, Combiner] = {}
    if not any(stack[name].kind in ("margin", "rank") for name in imported):
        level["mean"] = Average()
    elif stack.dataset.metric.needs == "order":
        level["ranks"] = Average(how="rank")
    level |= {"shrunk": Shrunk(), "weights": BestWeights()}
    if stack.task != "multiclass" or len(stack.dataset.columns) <= _MAX_CLASSES_TO_STACK:
        level["stacker"] = Linear()
    return level


def choose(stack: "Stack") -> str:
    """The simplest of `top_level`'s blends that the best one does not beat beyond noise.

    Parameters
    ----------
    stack : Stack
        It must have been run.

    Returns
    -------
    str
        The blend's name. If ``stack.final`` is none of those blends, then its name.
    """
    final, names = stack.final, set(stack)
    if final.name not in _BY_SIMPLICITY:
        return final.name
    blends = [stack[name] for name in _BY_SIMPLICITY if name in names]
    return next(blend.name for blend in blends if not _beats(final, blend))


def _beats(best: Predictions, other: Predictions) -> bool:
    """Whether a lead is clear. Where the noise cannot be measured, any lead is."""
    if best_of([other, best]) is other:
        return False
    rows, groups = np.flatnonzero(common_rows([best, other])), best.dataset.groups
    block_of_row = (np.arange(len(rows)) if groups is None else groups[rows]) % _N_BLOCKS
    blocks = [rows[block_of_row == number] for number in np.unique(block_of_row)]
    error = paired_standard_error(
        np.array([best.score_on(block) for block in blocks]),
        np.array([other.score_on(block) for block in blocks]),
    )
    lead = abs(best.score_on(rows) - other.score_on(rows))
    # One outlier can inflate a loss's standard error without bound, and so hide a large lead.
    large = not best.dataset.metric.greater_is_better and lead > _LARGE_LEAD * other.score
    return large or isnan(error) or lead > _Z_THRESHOLD * error


def _useful_columns(dataset: Dataset) -> list[Hashable] | None:
    """The features that a model can learn from, and the id's parts that repeat. None for all."""
    X, unusable = dataset.X, dataset.shift.unusable
    reasons = {name: f"it {reason}" for name, reason in unusable.items()}
    names: list[Hashable] = list(range(X.shape[1]))
    parts = _useful_id_parts(dataset)
    if isinstance(X, pd.DataFrame):
        refuse_collections(X, ())
        names = list(X.columns)
        entity = dataset.shift.entity
        if entity in X and is_text(X[entity]):
            reasons[entity] = "the test rows have only new values of it"
        for name, column in X.items():
            if is_id(column):
                reasons[name] = "different in most rows, like an id"
            elif _is_constant(column):
                reasons[name] = "constant"
    if len(reasons) == len(names) and not parts:
        return None
    for reason in dict.fromkeys(reasons.values()):
        left_out = [name for name in reasons if reasons[name] == reason]
        notice(f"Leaving out {some(left_out, 10)}: {reason}.")
    if not reasons and not parts:
        return None
    return [name for name in names if name not in reasons] + parts


def _useful_id_parts(dataset: Dataset) -> list[Hashable]:
    """Dates, and parts that many rows share and that the test rows have too."""
    if dataset.id_parts is None or (dataset.X_test is not None and dataset.test_ids is None):
        return []
    train, test = dataset.X_with_id_parts, dataset.X_test_with_id_parts
    useful = []
    for name in dataset.id_parts.names:
        column = train[name]
        shared = test is None or test[name].isin(column).mean() > 0.5
        repeats = column.nunique() <= len(column) / _ROWS_PER_ID_PART
        if not _is_constant(column) and (holds_dates(column) or (repeats and shared)):
            useful.append(name)
    return useful


def _is_constant(column: pd.Series) -> bool:
    # The first rows settle it for most columns of a long table.
    return all(part.nunique(dropna=False) == 1 for part in (column.head(1000), column))
