"""Finding the members in someone else's table: which columns, of what kind, on which folds."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kstack.exchange.extras import (
    FOLD_COLUMNS,
    as_numbers,
    as_target,
    without_extras,
    without_truth,
)
from kstack.exchange.sample import class_columns
from kstack.exchange.scales import read_scale
from kstack.exchange.sheets import Sheet
from kstack.exchange.sources import is_oof, model_name
from kstack.messages import KstackError, notice, some, suggest
from kstack.problem.files import find_column
from kstack.problem.folds import TRAINING, VALIDATION, PackedFolds
from kstack.problem.imported import Imported
from kstack.problem.kinds import narrow
from kstack.problem.problem import Problem
from kstack.problem.target import Target
from kstack.problem.types import Array


def read_foreign(
    oof: Sheet,
    test: Sheet | None,
    problem: Problem,
    name: str,
    column: Any,
    kind: str | None,
    check: bool,
) -> list[Imported]:
    """One member, or one for each model of a wide table."""
    table = oof.table
    fold_column = next((c for c in table if str(c).lower() in FOLD_COLUMNS), None)
    folds = None if fold_column is None else _folds(table[fold_column])
    if column is None:
        table = without_extras(
            without_truth(
                table.drop(columns=[] if fold_column is None else fold_column),
                oof.origin,
                problem,
                check,
            ),
            problem,
        )
    else:
        names = column if isinstance(column, list | tuple) else [column]
        table = table[[_named(table, one, oof.origin) for one in names]]
    models = _models(table, oof.origin, problem)
    halves = (
        dict.fromkeys(models) if test is None else _test_halves(models, list(table), test, problem)
    )
    if unmatched := [key for key in models if key not in halves]:
        notice(f"Skipping {some(unmatched)} of {oof.origin}, which its test half does not have.")

    members = []
    for key, test_values in halves.items():
        origin = oof.origin if len(halves) == 1 else f"{oof.origin} ({key})"
        own, own_test, found, threshold, notes = read_scale(
            models[key], test_values, origin, problem, kind
        )
        members.append(
            Imported(
                name=name if len(halves) == 1 else f"{name}/{key}".removeprefix("/"),
                origin=origin,
                oof=narrow(own),
                test=None if own_test is None else narrow(own_test),
                kind=found,
                threshold=threshold,
                folds=folds,
                notes=notes,
            )
        )
    return members


def _named(table: pd.DataFrame, name: Hashable, origin: str) -> Hashable:
    if (found := find_column(table.columns, name)) is None:
        raise KstackError(f"{origin} has no column {name!r}. {suggest(name, table.columns)}")
    return found


def _folds(column: pd.Series) -> PackedFolds | None:
    codes, names = pd.factorize(column.mask(column.isin([-1])))
    if not 1 < len(names) <= 100:
        return None
    return PackedFolds.of([np.where(codes == k, VALIDATION, TRAINING) for k in range(len(names))])


def _models(table: pd.DataFrame, origin: str, problem: Problem) -> dict[str, Array]:
    """Each model's predictions, by its name within the table."""
    target, wanted = problem.targets[0], problem.columns
    numeric = {
        name: values for name, one in table.items() if (values := as_numbers(one)) is not None
    }
    if target.on_positions and not numeric and len(problem.targets) == 1:
        levels = {str(name): as_target(one, target) for name, one in table.items()}
        numeric = {name: values for name, values in levels.items() if values is not None}
    if (
        problem.task != "regression"
        and len(problem.targets) == 1
        and len(numeric) < max(2, len(wanted))
    ):
        # Perhaps labels, and not probabilities.
        for name, one in table.items():
            if len(numeric.keys() - {name}) == 0 and (codes := as_target(one, target)) is not None:
                picks = np.where(
                    np.isnan(codes)[:, None],
                    np.nan,
                    codes[:, None] == np.arange(len(target.labels)),
                )
                return {str(name): picks if wanted else picks[:, 1]}
    for name, one in table.drop(columns=list(numeric)).items():
        stray = one[pd.to_numeric(one, errors="coerce").isna()].dropna()
        if len(stray) < one.count() / 10:
            raise KstackError(
                f"The column {name!r} of {origin} holds numbers, but also text "
                f"({some(stray.unique(), 3)}). Mend those cells, or pick others with column=."
            )
    names = list(numeric)
    if problem.task == "binary" and not wanted and len(names) == 2:
        total = numeric[names[0]] + numeric[names[1]]
        if np.nanmax(np.abs(total - 1), initial=0) < 1e-3:
            names = _by_class(names, target)[1:]
    if (
        problem.task == "regression"
        and target.classes is not None
        and len(names) == len(target.labels)
    ):
        shares = np.column_stack([numeric[name] for name in _by_class(names, target)])
        if np.nanmax(np.abs(shares.sum(axis=1) - 1), initial=0) < 1e-3:
            return {"": shares @ target.values}  # Probabilities of ordered labels.
    if problem.task == "multiclass" and len(names) == len(wanted):
        return {"": np.column_stack([numeric[name] for name in _by_class(names, target)])}
    groups = _groups(names, wanted) if wanted else {str(name): [name] for name in names}
    if not groups:
        need = f"a column for each of {some(wanted)}" if wanted else "a column of numbers"
        raise KstackError(
            f"{origin} has the columns {some(list(table.columns), 10) or 'of ids only'}, and "
            f"predictions need {need}. Name them with column=."
        )
    return {
        key: np.column_stack([numeric[name] for name in own]) if wanted else numeric[own[0]]
        for key, own in groups.items()
    }


def _by_class(names: Sequence[Any], target: Target) -> list[Any]:
    """The column of each class. Unless they are named, they are in scikit-learn's sorted order."""
    by_name = class_columns(names, list(target.labels))
    return by_name or [names[position] for position in np.argsort(target.sorted_order)]


def _groups(names: Sequence[Any], wanted: Sequence[str]) -> dict[str, list[Any]]:
    """Sets of one column for each class or target: by name where possible, else by position."""
    if len(names) == len(wanted):
        return {"": class_columns(names, wanted) or list(names)}
    texts = {str(name): name for name in names}
    prefixes = [text.removesuffix(wanted[0]) for text in texts if text.endswith(wanted[0])]
    return {
        prefix.strip("_ ") or "prediction": [texts[prefix + label] for label in wanted]
        for prefix in prefixes
        if all(prefix + label in texts for label in wanted)
    }


def _test_halves(
    models: dict[str, Array], columns: list[Any], test: Sheet, problem: Problem
) -> dict[str, Array | None]:
    table = test.table.dropna(axis=1, how="all")
    table = table[columns] if set(columns) <= set(table) else without_extras(table, problem)
    if (
        len(models) == 1
        and (answer := find_column(table.columns, problem.targets[0].name)) is not None
        and not problem.columns
    ):
        table = table[[answer]]  # It was written as a submission.
    halves = _models(table, test.origin, problem)
    if len(models) == len(halves) == 1:
        return {next(iter(models)): next(iter(halves.values()))}
    # "oof_lgbm" goes with "test_lgbm", where that leaves no doubt.
    bare, own = ([model_name(key) for key in keys] for keys in (halves, models))
    by_name = {
        name: halves[key]
        for key, name in zip(halves, bare, strict=True)
        if bare.count(name) == own.count(name) == 1
    }
    found = {key: halves.get(key, by_name.get(model_name(key))) for key in models}
    lost = [key for key, values in found.items() if values is None]
    if len(lost) == len(found) or any(map(is_oof, lost)) > any(map(is_oof, found.keys() - lost)):
        raise KstackError(
            f"{test.origin} has the columns {some(halves)}, and its out-of-fold half "
            f"{some(models)}. Name them alike, or pick one with column=."
        )
    return {key: values for key, values in found.items() if values is not None}
