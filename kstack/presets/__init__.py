"""The default recipe: what ``kstack run`` fits. Its members are ordinary `Model`s."""

from collections.abc import Hashable, Sequence
from math import isnan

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
from kstack.stack import Stack

#: The members that `top_level` can hold, from the simplest.
_BY_SIMPLICITY = ("mean", "ranks", "shrunk", "weights", "stacker")
#: `Linear` has a coefficient for each member, class and class.
_MOST_CLASSES_TO_STACK = 10
#: A lead must be this many standard errors, as judged from this many blocks of rows.
_STANDARD_ERRORS, _BLOCKS = 1.5, 20
#: A lead of this share of a loss is clear in any case.
_LARGE_LEAD = 0.1
#: A part of the id is a feature if its values have at least this many rows on average.
_ROWS_PER_ID_PART = 5


def base_level(stack: Stack, time_limit: float | None = None) -> dict[str, Model]:
    """Members that suit the stack's task and table, in order of value for time.

    With the run's ``time_limit`` they ask for more seeds. Nothing else depends on it, so a run
    with more time carries on from the cache.
    """
    dataset = stack.dataset
    portfolio = Portfolio(
        dataset, stack.folds, _useful_columns(dataset), timed=time_limit is not None
    )
    ratios, means, scaled, emphasised = (
        portfolio.ratios,
        portfolio.means,
        portfolio.scaled,
        portfolio.emphasised,
    )
    small = portfolio.small
    members = {
        "forest": portfolio.forest(),
        "lightgbm_quick": portfolio.quick_lightgbm(),
        "lightgbm": portfolio.lightgbm(0.05, 12 if small else 31, ratios(), means()),
        "kernel": portfolio.kernel(ratios(), means(), scaled(0)),
        "network": portfolio.network(ratios(), means(), scaled(6), emphasised(0.25)),
        "xgboost": portfolio.xgboost(0.07, 4, means()),
        "linear": portfolio.linear(means(), scaled(4)),
        "lightgbm_extra": portfolio.lightgbm(
            0.07, 12 if small else 31, ratios(), means(), extra_trees=True
        ),
        "network_focused": portfolio.network(means(), scaled(0), emphasised(0.5), unskew=True),
        "catboost": portfolio.catboost(
            0.08 if small else 0.1, 5 if small else 6, ratios(), means(few_levels=0)
        ),
        "lightgbm_shallow": portfolio.lightgbm(0.08, 5 if small else 8, ratios()),
    }
    wide, huge = portfolio.columns > 2000, portfolio.dense and portfolio.cells > 5e7
    unsuited = {
        "lightgbm_quick": portfolio.cells * portfolio.outputs < 3e6,
        "kernel": not (small and portfolio.dense and portfolio.columns <= 300),
        "network": wide or huge,
        "xgboost": wide,
        "linear": huge,
        "catboost": wide,
        "network_focused": wide or not (small and portfolio.dense),
    }
    return {name: member for name, member in members.items() if not unsuited.get(name)}


def top_level(stack: Stack, imported: Sequence[str] = ()) -> dict[str, Combiner]:
    """Blends of level 1, from the plain mean to a linear model.

    A mean cannot take the margins or ranks that some of the ``imported`` members may hold.
    """
    level: dict[str, Combiner] = {}
    if not any(stack[name].kind in ("margin", "rank") for name in imported):
        level["mean"] = Average()
    elif stack.dataset.metric.needs == "order":
        level["ranks"] = Average(how="rank")
    level |= {"shrunk": Shrunk(), "weights": BestWeights()}
    if stack.task != "multiclass" or len(stack.dataset.columns) <= _MOST_CLASSES_TO_STACK:
        level["stacker"] = Linear()
    return level


def choose(stack: Stack) -> str:
    """The simplest of `top_level`'s blends that the best one does not beat beyond noise.

    In a stack whose best is some other member, that member.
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
    block = (np.arange(len(rows)) if groups is None else groups[rows]) % _BLOCKS
    blocks = [rows[block == number] for number in np.unique(block)]
    scores = (np.array([member.score_on(own) for own in blocks]) for member in (best, other))
    error = paired_standard_error(*scores)
    lead = abs(best.score_on(rows) - other.score_on(rows))
    # One wild row can give a loss any standard error, but that is no reason to risk another.
    large = not best.dataset.metric.greater_is_better and lead > _LARGE_LEAD * other.score
    return large or isnan(error) or lead > _STANDARD_ERRORS * error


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
        notice(f"Leaving out {some([n for n in reasons if reasons[n] == reason], 10)}: {reason}.")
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
