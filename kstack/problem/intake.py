"""From the arguments of `Stack` to a `Problem`. Input is checked here, once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kstack.messages import KstackError, some
from kstack.problem.columns import column_for, column_named, names_in, without
from kstack.problem.ids import as_text, check_ids
from kstack.problem.metrics import DEFAULT_METRIC, Metric, Scoring, find_metric
from kstack.problem.problem import Problem, side_by_side
from kstack.problem.tables import align, as_table, point_out_odd_text, text_columns
from kstack.problem.target import Target, make_target
from kstack.problem.types import Array, Rows, Table


def read_tables(train: Any, test: Any, id: Any, target: Any) -> tuple[Table, Table | None]:
    """Load both tables, so that a column of text in one is text in the other."""
    ids = names_in(id)
    train = as_table(train, "The training table", verbatim=ids, labels=names_in(target))
    if test is None:
        return train, None
    return train, as_table(test, "The test table", verbatim=ids, text=text_columns(train))


def check_seed(seed: Any) -> int:
    """A seed that every library takes."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise KstackError(f"seed={seed!r} must be a whole number from 0 to 2**31 - 1, such as 42.")
    return int(seed)


def make_problem(
    train: Any,
    test: Any,
    *,
    target: Any,
    id: Any,
    metric: str | Metric | None,
    task: str | None,
    groups: Any,
    sample_weight: Any,
    fold_column: str | None,
) -> Problem:
    """Check what was passed to `Stack`, and put it in one form."""
    scoring = None if metric is None else find_metric(metric, weighted=sample_weight is not None)
    train, test = read_tables(train, test, id, target)
    ids, test_ids = _ids(train, test, id)

    def role(given: Any, option: str) -> pd.Series:
        return column_for(train, given, option).set_axis(ids)

    columns = [role(column, "target") for column in _target_columns(target, train)]
    targets = tuple(
        make_target(column, task, scoring.tasks if scoring else None) for column in columns
    )
    scoring = scoring or find_metric(DEFAULT_METRIC[targets[0].task])
    if task is None and len(targets) > 1 and metric is None and not _all_binary(targets):
        targets = tuple(make_target(column, "regression", None) for column in columns)
        scoring = find_metric(DEFAULT_METRIC["regression"])
    targets = suit_metric(targets, scoring)

    group_codes = group_names = None
    if groups is not None:
        group_codes, group_names = _groups(role(groups, "groups"))
    named = [name for given in (id, groups, sample_weight, fold_column) for name in names_in(given)]
    by_name = bool(names_in(target)) and np.shape(target) != (len(ids),)
    reserved = (*named, *(names_in(target) if by_name else _copies_of(columns, train)))
    X = without(train, reserved)
    problem = Problem(
        X=X,
        X_test=None if test is None else align(without(test, reserved), X, "The test table"),
        targets=targets,
        metric=scoring,
        ids=ids,
        test_ids=test_ids,
        groups=group_codes,
        group_names=group_names,
        weights=None
        if sample_weight is None
        else check_weights(role(sample_weight, "sample_weight")),
        fold_column=None if fold_column is None else role(fold_column, "cv"),
        reserved=reserved,
    )
    _try_metric(problem)
    point_out_odd_text(problem.X, problem.X_test)
    return problem


def _target_columns(target: Any, train: Table) -> Sequence[Any]:
    if isinstance(target, pd.DataFrame):
        return [column for _, column in target.items()]
    if np.ndim(target) == 2:
        return [column for _, column in pd.DataFrame(target).add_prefix("target_").items()]
    names = names_in(target)
    return names if names and np.shape(target) != (train.shape[0],) else [target]


def _copies_of(targets: Sequence[pd.Series], train: Table) -> list[Hashable]:
    """Columns that would give away a target that was passed as values: by name, or by being it."""
    if not isinstance(train, pd.DataFrame):
        return []

    def same(column: pd.Series, target: pd.Series, rows: int | None) -> bool:
        return column.iloc[:rows].tolist() == target.iloc[:rows].tolist()

    return [
        name
        for name, column in train.items()
        for target in targets
        if name == target.name
        or (not column.hasnans and same(column, target, 20) and same(column, target, None))
    ]


def _ids(train: Table, test: Table | None, id: Any) -> tuple[pd.Index, pd.Index | None]:
    own, theirs = id if isinstance(id, tuple) and len(id) == 2 else (id, None)
    if isinstance(id, str | int) and test is not None:
        theirs = id
        # Some competitions number only the rows to be submitted.
        if column_named(train, id) is None and column_named(test, id) is not None:
            own = None
    ids: pd.Index = pd.RangeIndex(train.shape[0])
    if own is not None:
        ids = check_ids(column_for(train, own, "id"), "The training table")
    if theirs is not None and test is not None:
        return ids, check_ids(column_for(test, theirs, "id", "test table"), "The test table")
    if isinstance(test, pd.DataFrame) and test.index.name is not None and test.index.is_unique:
        return ids, check_ids(test.index, "The test table")
    return ids, None


def _all_binary(targets: Sequence[Target]) -> bool:
    return all(target.task == "binary" for target in targets)


def suit_metric(targets: tuple[Target, ...], metric: Scoring) -> tuple[Target, ...]:
    """Check that the metric can score the targets, and give them any classes that it needs."""
    if len(targets) > 1 and targets[0].task != "regression" and not _all_binary(targets):
        raise KstackError(
            "Several targets must be all binary or all numeric, but "
            f"{some([t.name for t in targets if t.task != 'binary'])} has more than two classes. "
            "Make a stack for each target."
        )
    task = targets[0].task
    if task not in metric.tasks:
        raise KstackError(
            f"The metric {metric.name!r} scores {' or '.join(metric.tasks)} tasks, and "
            f"{targets[0].name!r} is {task}. Choose another, such as "
            f"{'macro_f1' if metric.name == 'f1' else DEFAULT_METRIC[task]!r}."
        )
    for target in targets:
        if metric.log and target.y.min() < 0:
            raise KstackError(
                f"{metric.name} needs a target of zero or more, and {target.name!r} goes down to "
                f"{target.y.min():g}. If it is already on a log scale, use 'rmse'."
            )
        if task == "regression" and metric.needs == "label" and (target.y % 1).any():
            raise KstackError(
                f"{metric.name} scores ordered labels, and {target.name!r} is not whole numbers. "
                "Number its levels, or choose a metric such as 'rmse'."
            )
    if task == "regression" and metric.needs == "label":
        return tuple(replace(t, classes=np.unique(t.y).astype(np.int64)) for t in targets)
    return targets


def _try_metric(problem: Problem) -> None:
    """Score a trivial prediction, so that a metric that cannot work fails before any fit."""
    if problem.metric.built_in:
        return
    rows = np.arange(problem.n_rows)
    if problem.metric.needs == "label":
        said = side_by_side([target.codes(target.y) for target in problem.targets])
    else:
        said = problem.truth(rows)
        said = (said + said.mean(axis=0)) / 2
    try:
        problem.score(said, rows)
    except (TypeError, ValueError) as error:
        raise KstackError(
            f"The metric {problem.metric.name!r} cannot score this {problem.task} target: {error}"
        ) from error


def _groups(column: pd.Series) -> tuple[Rows, pd.Index]:
    if column.hasnans:
        raise KstackError(
            f"groups= has gaps (rows {some(column.index[column.isna()])}). Give each row a group."
        )
    codes, names = pd.factorize(column, sort=True)
    return codes, as_text(names)


def check_weights(column: pd.Series) -> Array:
    """Sample weights as floats."""
    weights = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, True, np.nan)
    bad = column.index[~np.isfinite(weights) | (weights < 0)]
    if len(bad) or not weights.any():
        raise KstackError(
            "sample_weight= must be finite numbers, none negative and not all zero"
            + (f" (see rows {some(bad)})." if len(bad) else ".")
        )
    return weights
