"""From the arguments of `Stack` to a `Dataset`. Input is checked here, once."""

import os
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kstack._typing import Array, Rows, Table
from kstack.data.column_types import ColumnTypes
from kstack.data.dataset import Dataset, IdParts, columns_as_written, join_targets
from kstack.data.dates import holds_dates
from kstack.data.folds import names_a_file
from kstack.data.ids import TEXT_KINDS, as_text, check_ids, holds_strings
from kstack.data.readers import find_column
from kstack.data.shift import (
    Shift,
    entity_column,
    later_column,
    unusable_columns,
    without_categories,
)
from kstack.data.tables import (
    align,
    as_table,
    column_for,
    column_named,
    names_in,
    parsing_like,
    target_names,
    with_types,
    without,
)
from kstack.data.target import Target, holds_amounts, make_target, with_positive_class
from kstack.exceptions import KstackError
from kstack.messages import some
from kstack.scoring.metrics import DEFAULT_METRIC, Metric, Scoring, find_metric

_TRAIN, _TEST = "The training table", "The test table"


def reading_options(decimal: Any = None, date_order: Any = None, keep_raw: Any = ()) -> ColumnTypes:
    """The arguments of `Stack` that say how tables are read."""
    return ColumnTypes(decimal, date_order, tuple(names_in(keep_raw) or keep_raw or ()))


def read_tables(
    train: Any, test: Any, id: Any, labels: Sequence[Hashable], options: ColumnTypes
) -> tuple[Table, Table | None]:
    """Load both tables, so that a column of text in one is text in the other."""
    parsing = parsing_like(None, options, names_in(id))
    train = as_table(train, _TRAIN, replace(parsing, labels=labels))
    if test is None:
        return train, None
    if isinstance(test, str | os.PathLike):
        parsing = parsing_like(train, options, names_in(id))
    return train, as_table(test, _TEST, parsing)


def check_seed(seed: Any) -> int:
    """A seed that every library takes."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise KstackError(f"seed={seed!r} must be a whole number from 0 to 2**31 - 1, such as 42.")
    return int(seed)


def make_dataset(
    train: Any,
    test: Any,
    options: ColumnTypes,
    *,
    target: Any,
    id: Any,
    metric: str | Metric | None,
    task: str | None,
    pos_label: Any,
    cv: Any,
    groups: Any,
    time: Any,
    sample_weight: Any,
) -> Dataset:
    """Check what was passed to `Stack`, and put it in one form."""
    scoring = None if metric is None else find_metric(metric, weighted=sample_weight is not None)
    as_given, test = read_tables(train, test, id, target_names(target), options)
    for name in options.keep_raw:
        column_for(as_given, name, "keep_raw")
    names = target_names(target, as_given.shape[0])
    labels = [name for name in names if _holds_labels(as_given, name, task, scoring)]
    untyped = _exact(as_given, [*labels, *names_in(id), *names_in(groups), *_fold_name(cv)])
    options = replace(options, keep_raw=_exact(as_given, options.keep_raw))
    train, types = with_types(as_given, test, options, _TRAIN, skip=untyped)
    for table, converted, where in ((as_given, train, _TRAIN), (test, test, _TEST)):
        if isinstance(table, pd.DataFrame):
            refuse_total_row(table, converted, where)
    id_is_group = bool(names_in(id)) and names_in(id) == names_in(groups)
    ids, test_ids = _ids(train, test, id, may_repeat=id_is_group)

    def role(given: Any, option: str) -> pd.Series:
        return column_for(train, given, option).set_axis(ids)

    columns = [role(column, "target") for column in names or _target_values(target)]
    targets, scoring = _targets(columns, task, scoring)
    targets = tuple(with_positive_class(one, pos_label) for one in targets)

    reserved = list(names or _copies_of(columns, train))
    reserved += [*names_in(id), *names_in(groups), *names_in(sample_weight)]
    reserved += _fold_name(cv) or _copies_of(_fold_values(cv, train), train)
    if test is not None:
        reserved += [name for name in names_in(time) if column_named(test, name) is None]
    reserved = [*_exact(train, reserved), *names_in(id)]
    X = without(train, reserved)
    group_codes, group_names = (None, None) if groups is None else _groups(role(groups, "groups"))
    weights = None if sample_weight is None else check_weights(role(sample_weight, "sample_weight"))
    fold_columns = [role(name, "cv").reset_index(drop=True) for name in _fold_name(cv)]
    X_test = None if test is None else align(without(test, reserved, X), X, types, _TEST)
    dataset = Dataset(
        X=X,
        X_test=X_test,
        targets=targets,
        metric=scoring,
        ids=ids,
        test_ids=test_ids,
        groups=group_codes,
        group_names=group_names,
        weights=weights,
        reserved=tuple(dict.fromkeys(reserved)),
        types=types,
        time=None if time is None else _time_column(role(time, "time"), options),
        fold_columns=pd.concat(fold_columns, axis=1) if fold_columns else None,
        id_parts=IdParts.find(ids, test_ids, options, X) if isinstance(X, pd.DataFrame) else None,
        test_keys=columns_as_written(test, X_test, targets),
        has_pos_label=pos_label is not None,
    )
    _try_metric(dataset)
    choose_folds = cv is None and groups is None and time is None
    return _compared_with_test(dataset, test, choose_folds=choose_folds)


def _exact(table: Table, names: Collection[Hashable]) -> list[Hashable]:
    """Those of some names that a table has as columns, as it spells them."""
    columns = table.columns if isinstance(table, pd.DataFrame) else ()
    return [found for name in names if (found := find_column(columns, name)) is not None]


def _holds_labels(train: Table, name: Hashable, task: str | None, scoring: Scoring | None) -> bool:
    """Whether a target is taken as it is written, since that is how it must be submitted."""
    column = column_for(train, name, "target")
    tasks: Sequence[str] = scoring.tasks if scoring else ()
    if task is not None:
        tasks = (task,)
    if column.dtype.kind not in TEXT_KINDS or tasks[:1] == ("regression",):
        return False
    return not holds_amounts(column, classification=bool(tasks) and "regression" not in tasks)


def _target_values(target: Any) -> Sequence[Any]:
    if isinstance(target, pd.DataFrame):
        return [column for _, column in target.items()]
    if np.ndim(target) == 2:
        return [column for _, column in pd.DataFrame(target).add_prefix("target_").items()]
    return [target]


def _targets(
    columns: Sequence[pd.Series], task: str | None, scoring: Scoring | None
) -> tuple[tuple[Target, ...], Scoring]:
    """The targets, and the metric that was given or else their task's."""
    targets = tuple(
        make_target(column, task, scoring.tasks if scoring else None) for column in columns
    )
    if task is None and scoring is None and len(targets) > 1 and not _all_binary(targets):
        targets = tuple(make_target(column, "regression", None) for column in columns)
    scoring = scoring or find_metric(DEFAULT_METRIC[targets[0].task])
    if len({target.task == "regression" for target in targets}) > 1:  # As under gini.
        targets = tuple(make_target(column, "regression", scoring.tasks) for column in columns)
    return suit_metric(targets, scoring), scoring


def _fold_name(cv: Any) -> list[Hashable]:
    return [cv] if isinstance(cv, str) and not names_a_file(cv) else []


def _fold_values(cv: Any, train: Table) -> list[pd.Series]:
    """A fold for each row, if that is what ``cv=`` holds."""
    by_row = isinstance(cv, pd.Series | np.ndarray | list) and len(cv) == train.shape[0]
    return [pd.Series(np.asarray(cv))] if by_row and np.isscalar(next(iter(cv))) else []


def _copies_of(targets: Sequence[pd.Series], train: Table) -> list[Hashable]:
    """The columns that an option was given as values: by their name, or by those values."""
    if not isinstance(train, pd.DataFrame):
        return []

    def same(column: pd.Series, target: pd.Series, rows: int | None) -> bool:
        scalars = pd.api.types.is_scalar(column.iloc[0])
        return scalars and column.iloc[:rows].tolist() == target.iloc[:rows].tolist()

    return [
        name
        for name, column in train.items()
        for target in targets
        if name == target.name
        or (not column.hasnans and same(column, target, 20) and same(column, target, None))
    ]


def _ids(
    train: Table, test: Table | None, id: Any, *, may_repeat: bool
) -> tuple[pd.Index, pd.Index | None]:
    """Both tables' ids. An id that is also the group may repeat, and then names no rows."""
    own, theirs = id if isinstance(id, tuple) and len(id) == 2 else (id, None)
    if isinstance(id, str | int) and test is not None:
        theirs = id
        # Some competitions number only the rows to be submitted.
        if column_named(train, id) is None and column_named(test, id) is not None:
            own = None
    ids: pd.Index = pd.RangeIndex(train.shape[0])
    if own is not None:
        column = column_for(train, own, "id")
        ids = ids if may_repeat and not column.is_unique else check_ids(column, _TRAIN)
    if theirs is not None and test is not None:
        column = column_for(test, theirs, "id", "test table")
        return ids, None if may_repeat and not column.is_unique else check_ids(column, _TEST)
    if isinstance(test, pd.DataFrame) and test.index.name is not None and test.index.is_unique:
        return ids, check_ids(test.index, _TEST)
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
        return tuple(
            replace(t, classes=np.unique(t.y).astype(np.int64)) if t.classes is None else t
            for t in targets
        )
    return targets


def _try_metric(dataset: Dataset) -> None:
    """Score a trivial prediction, so that a metric that cannot work fails before any fit."""
    if dataset.metric.built_in:
        return
    rows = np.arange(dataset.n_rows)
    if dataset.metric.needs == "label":
        y_pred = join_targets([target.codes(target.y) for target in dataset.targets])
    else:
        y_pred = dataset.truth(rows)
        y_pred = (y_pred + y_pred.mean(axis=0)) / 2
    try:
        dataset.score(y_pred, rows)
    except (TypeError, ValueError) as error:
        raise KstackError(
            f"The metric {dataset.metric.name!r} cannot score this {dataset.task} target: {error}"
        ) from error


def _groups(column: pd.Series) -> tuple[Rows, pd.Index]:
    if column.hasnans:
        raise KstackError(
            f"groups= has gaps (rows {some(column.index[column.isna()])}). Give each row a group."
        )
    codes, names = pd.factorize(column, sort=True)
    return codes, as_text(names).rename(column.name)


def _time_column(column: pd.Series, options: ColumnTypes) -> pd.Series:
    """What ``time=`` gives, as dates, numbers or ordered categories."""
    column = without_categories(column)
    if holds_strings(column):
        table, _ = with_types(column.to_frame(), None, replace(options, keep_raw=()), _TRAIN)
        column = table.iloc[:, 0]
    if not (column.dtype == "category" or holds_dates(column) or column.dtype.kind == "m"):
        numbers = pd.to_numeric(column.astype(object), errors="coerce")
        if numbers.count() < column.count():
            raise KstackError(
                f"time= (--time) takes dates or numbers, and {column.name!r} holds "
                f"{some(column[numbers.isna()].dropna().unique(), 3)}. Convert it, or name another."
            )
        column = numbers
    if column.hasnans:
        raise KstackError(
            f"time= (--time) is missing in rows {some(column.index[column.isna()])}. Fill it in, "
            "or drop those rows."
        )
    if column.nunique() < 2:
        raise KstackError(f"time= (--time) is {column.iloc[0]} in every row. Name another column.")
    return column.reset_index(drop=True)


def _compared_with_test(dataset: Dataset, test: Table | None, *, choose_folds: bool) -> Dataset:
    """The problem with its `Shift`, and with times or groups that imitate it, if that is wanted."""
    if test is None or sparse.issparse(dataset.X):
        return dataset
    X, X_test = pd.DataFrame(dataset.X, copy=False), pd.DataFrame(dataset.X_test, copy=False)
    X_test = _with_new_levels(X_test, test)
    shift = Shift(unusable_columns(X, X_test))
    if not choose_folds:
        return replace(dataset, shift=shift)
    if dataset.id_parts and dataset.test_ids is not None:
        X, X_test = dataset.X_with_id_parts, _with_new_levels(dataset.X_test_with_id_parts, test)
    later = later_column(X, X_test)
    if entities := entity_column(X, X_test, later):
        column = X[entities.name]
        by_value = not (column.hasnans or holds_dates(column))
        groups, names = _groups(column if by_value else pd.Series(entities.codes))
        shift = replace(shift, entity=entities.name)
        return replace(dataset, shift=shift, groups=groups, group_names=names)
    if later:
        time = without_categories(X[later.name])
        return replace(dataset, shift=replace(shift, time=later.name), time=time)
    return replace(dataset, shift=shift)


def _with_new_levels(X_test: Table, test: Table) -> pd.DataFrame:
    """The test features, with the levels that became missing in the training categories."""
    restored: pd.DataFrame = X_test.copy(deep=False)
    for name in X_test.columns[X_test.dtypes == "category"]:
        if (given := column_named(test, name)) is not None:
            known = X_test[name].astype(object)
            restored[name] = known.where(known.notna(), given.to_numpy(object))
    return restored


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


_LABEL = re.compile(r"((grand|sub)\W?)?(totals?|sum|summe|gesamt|totale|average|mean)\W*", re.I)


def refuse_total_row(table: pd.DataFrame, converted: pd.DataFrame, where: str) -> None:
    """Raise an error if a closing row sums up the others. ``converted`` has the table's numbers."""
    # A row of totals may be followed by one of averages.
    for end in range(len(table), 2, -1):
        labelled = _ends_in_label(table.iloc[:end])
        if _ends_in_total(converted.iloc[:end], labelled):
            cells = some(table.iloc[end - 1].dropna().tolist())
            rows = "that row" if end == len(table) else "that row and those below it"
            raise KstackError(
                f"{where} ends in a row of totals (row {end:,}: {cells}). Remove {rows}."
            )
        if not labelled:
            return


def _ends_in_label(table: pd.DataFrame) -> bool:
    texts = table.iloc[-1][table.dtypes.map(lambda dtype: dtype.kind in TEXT_KINDS)]
    return any(
        isinstance(cell, str) and _LABEL.fullmatch(cell) and (table[name] == cell).sum() == 1
        for name, cell in texts.items()
    )


def _ends_in_total(table: pd.DataFrame, labelled: bool) -> bool:
    numbers = table.select_dtypes("number")
    if labelled:
        emptied = table.iloc[-1].isna() & table.iloc[:-1].notna().all()
        return any(emptied) or any(_ends_in_summary(column) for _, column in numbers.items())
    largest = numbers.iloc[-1].abs() > numbers.iloc[:-1][:1000].abs().max()
    candidates = numbers.loc[:, largest.fillna(False).astype(bool)]
    return any(_ends_in_large_sum(column) for _, column in candidates.items())


def _ends_in_summary(column: pd.Series) -> bool:
    *values, last = column.to_numpy(np.float64, na_value=np.nan)
    summaries = [np.nansum(values), np.nansum(values) / max(column.count() - 1, 1)]
    return column.nunique() > 2 and bool(np.isclose(summaries, last, 1e-4, 0.005).any())


def _ends_in_large_sum(column: pd.Series) -> bool:
    """Without a label, the sum must be too large and too exact to be an ordinary value."""
    values = column.dropna().to_numpy(np.float64)
    values, last = values[:-1], values[-1]
    large = np.count_nonzero(values) >= 10 and abs(last) > 3 * np.abs(values).max()
    return bool(large and np.isfinite(last) and np.isclose(values.sum(), last, 1e-6, 0))
