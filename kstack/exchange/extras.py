"""Telling predictions from what rides along in someone else's table: truth, folds, features."""

from typing import Any

import numpy as np
import pandas as pd

from kstack.exchange.sources import words
from kstack.messages import KstackError
from kstack.problem.ids import text_of
from kstack.problem.problem import Problem
from kstack.problem.tables import recode
from kstack.problem.target import Target
from kstack.problem.types import Array

FOLD_COLUMNS = ("fold", "kfold", "folds", "fold_id", "cv_fold")
_TRUTH_WORDS = {"y", "target", "label", "true", "truth", "actual"}


def as_target(column: pd.Series, target: Target) -> Array | None:
    """A column in the form of `Target.y`, with NaN for its gaps, if it could be the target."""
    if target.task == "regression" and not target.on_positions:
        return as_numbers(column)
    if any(part.nunique() > len(target.labels) for part in (column.iloc[:1000], column)):
        return None
    codes = recode(column, pd.Index([text_of(label) for label in target.labels]))
    if (codes[column.notna()] >= 0).all():
        return np.where(codes < 0, np.nan, codes)
    numbers = as_numbers(column)  # The labels may have been numbered from 0.
    return (
        numbers
        if numbers is not None and column.dropna().isin(range(len(target.labels))).all()
        else None
    )


def as_numbers(column: pd.Series) -> Array | None:
    """A column as floats, if it holds nothing but numbers and gaps."""
    if column.dtype == np.float32:
        return column.to_numpy()
    numbers = pd.to_numeric(column, errors="coerce")
    return numbers.to_numpy(float, na_value=np.nan) if numbers.count() == column.count() else None


def _forms_of(target: Target) -> list[Array]:
    """The target as people save it beside their predictions."""
    y = target.y
    if target.classes is not None and not target.is_sorted:
        # Whoever numbers the labels may do so in sorted order.
        return [y, np.argsort(target.sorted_order)[target.codes(y)]]
    if target.task != "regression" or y.min() < 0:
        return [y]
    return [y, np.log1p(y), *([np.log(y)] if y.min() > 0 else [])]


def without_extras(table: pd.DataFrame, problem: Problem) -> pd.DataFrame:
    """Drop what often rides along with predictions: folds, features and hard labels."""
    features = problem.X.columns if isinstance(problem.X, pd.DataFrame) else ()
    target, needed = problem.targets[0], max(1, len(problem.columns))
    named = [name for name in table if isinstance(name, str)]
    extras: list[Any] = [n for n in named if n.lower() in FOLD_COLUMNS or n in features]
    if table.shape[1] - len(extras) >= needed:
        table = table.drop(columns=extras)
    if problem.task == "regression" or table.shape[1] <= needed:
        return table
    labels = [name for name, column in table.items() if as_target(column, target) is not None]
    return table.drop(columns=labels) if table.shape[1] - len(labels) >= needed else table


def without_truth(table: pd.DataFrame, origin: str, problem: Problem, check: bool) -> pd.DataFrame:
    """Drop copies of the target. A column named like it is the truth only if it equals it."""
    truths, suspects = [], []
    for name, column in table.items():
        known = column.notna().to_numpy()
        for target in problem.targets:
            if not known.any() or (values := as_target(column, target)) is None:
                continue
            agreement = max(
                np.mean(np.abs(values - y)[known] <= 1e-3 * y.std()) for y in _forms_of(target)
            )
            named = (
                str(name).casefold() == target.name.casefold() or set(words(name)) <= _TRUTH_WORDS
            )
            if agreement == 1:
                truths.append(name)
            elif named and (
                target.task != "regression" or np.isin(values[known], target.y).mean() > 0.9
            ):
                suspects.append((name, round((1 - agreement) * known.sum())))
    table = table.drop(columns=truths)
    if truths and table.shape[1] == 0:
        raise KstackError(f"{origin} holds the target itself, and no predictions of it.")
    if suspects and table.shape[1] > len(suspects):
        if check:
            raise KstackError(
                f"The column {suspects[0][0]!r} of {origin} differs from the target in "
                f"{suspects[0][1]:,} rows. Its rows are misaligned, or it was made with other "
                "labels. If that column is a prediction, pick the one to import with column=."
            )
        return table.drop(columns=[name for name, _ in suspects])
    return table
