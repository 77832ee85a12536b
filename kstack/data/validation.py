"""From the arguments of `Stack` to a `Dataset`. Input is checked here, once, by `make_dataset`."""

import os
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from kstack._typing import Array, ColumnOption, Rows, Table
from kstack.data.column_types import ColumnTypes
from kstack.data.dataset import Dataset, IdParts, columns_as_written, join_targets, meta_of
from kstack.data.dates import holds_dates
from kstack.data.folds import names_a_file
from kstack.data.ids import TEXT_KINDS, as_text, check_ids, holds_strings
from kstack.data.readers import match_columns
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
from kstack.data.target import Target, holds_amounts, make_partial_target, with_positive_class
from kstack.exceptions import KstackError
from kstack.messages import count, notice, some, suggest
from kstack.scoring.metrics import DEFAULT_METRIC, Metric, Scoring, find_metric, suit_metric

_TRAIN, _TEST = "The training table", "The test table"
#: What a spreadsheet calls a row of totals.
_TOTAL_LABEL = re.compile(
    r"((grand|sub)\W?)?(totals?|sum|summe|gesamt|totale|average|mean)\W*", re.I
)


def make_dataset(
    train: object,
    test: object,
    options: ColumnTypes,
    *,
    target: ColumnOption,
    id: ColumnOption | None,
    metric: str | Metric | None,
    task: str | None,
    pos_label: Hashable | None,
    cv: object,
    groups: ColumnOption | None,
    time: ColumnOption | None,
    sample_weight: ColumnOption | None,
    meta: Collection[Hashable] = (),
    target_weights: Mapping[str, float] | None = None,
) -> Dataset:
    """Check what was passed to `Stack`, and put it in one form."""
    scoring = None if metric is None else find_metric(metric, weighted=sample_weight is not None)

    # Read the tables, and convert their numbers and dates.
    raw_train, test = read_tables(train, test, id, target_names(target), options)
    options = _check_keep_raw(options, raw_train)
    names = target_names(target, raw_train.shape[0])
    labels = [name for name in names if _holds_labels(raw_train, name, task, scoring)]
    as_written = [*labels, *names_in(id), *names_in(groups), *_fold_name(cv)]
    train, types = _convert_train(raw_train, test, options, skip=as_written)

    # Read the columns that are not features. They are indexed by id, so that errors name ids.
    ids, test_ids = _read_ids(train, test, id, groups)
    columns = _target_columns(train, ids, target)
    targets, scoring = _make_targets(columns, task, scoring, pos_label)
    group_codes, group_names, weights = None, None, None
    if groups is not None:
        group_codes, group_names = _encode_groups(_column_by_id(train, ids, groups, "groups"))
    if sample_weight is not None:
        given = _column_by_id(train, ids, sample_weight, "sample_weight")
        unlabelled = np.all([column.isna() for column in columns], axis=0)
        weights = check_weights(given.mask(unlabelled, 0) if unlabelled.any() else given)
    fold_columns = _fold_columns(train, cv)
    meta_columns = _meta_columns(train, meta_names(meta, metric), columns)

    # All other columns are features.
    reserved = _reserved_columns(
        train,
        test,
        targets=names or _copies_of(columns, train),
        id=id,
        groups=groups,
        sample_weight=sample_weight,
        cv=cv,
        time=time,
        meta=() if meta_columns is None else meta_columns.columns,
    )
    X = without(train, reserved)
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
        reserved=reserved,
        types=types,
        time=None
        if time is None
        else _time_column(_column_by_id(train, ids, time, "time"), options),
        fold_columns=fold_columns,
        id_parts=IdParts.find(ids, test_ids, options, X) if isinstance(X, pd.DataFrame) else None,
        test_keys=columns_as_written(test, X_test, targets),
        has_pos_label=pos_label is not None,
        meta=meta_columns,
        meta_test=None if test is None else meta_of(test, meta_columns, types, _TEST),
        target_weights=None if target_weights is None else _target_weights(target_weights, targets),
    )
    _report_unlabelled(dataset)
    choose_folds = cv is None and groups is None and time is None
    dataset = _with_shift(dataset, test, choose_folds=choose_folds)
    _try_metric(dataset)
    return dataset


def reading_options(
    decimal: str | None = None, date_order: str | None = None, keep_raw: Collection[Hashable] = ()
) -> ColumnTypes:
    """The arguments of `Stack` that say how tables are read. ``keep_raw`` may be a single name."""
    return ColumnTypes(decimal, date_order, tuple(names_in(keep_raw) or keep_raw or ()))


def meta_names(meta: Collection[Hashable], metric: object) -> list[Hashable]:
    """The columns that ``meta=`` names, and any that the metric does, as in ``c_index@event``."""
    if isinstance(meta, pd.DataFrame | pd.Series):
        raise KstackError("meta= takes column names. Put these columns in the tables themselves.")
    names = names_in(meta) or list(meta)
    if isinstance(metric, str) and metric.lower().startswith("c_index@"):
        names.append(metric.partition("@")[2])
    return names


def read_tables(
    train: object, test: object, id: object, labels: Sequence[Hashable], options: ColumnTypes
) -> tuple[Table, Table | None]:
    """Load both tables, so that a column of text in one is text in the other."""
    parsing = parsing_like(None, options, names_in(id))
    table = as_table(train, _TRAIN, replace(parsing, labels=labels))
    if test is None:
        return table, None
    if isinstance(test, str | os.PathLike):
        parsing = parsing_like(table, options, names_in(id))
    return table, as_table(test, _TEST, parsing)


def check_seed(seed: object) -> int:
    """Check that the seed is in the range that every library accepts."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise KstackError(f"seed={seed!r} must be a whole number from 0 to 2**31 - 1, such as 42.")
    return int(seed)


def check_weights(column: pd.Series, option: str = "sample_weight=") -> Array:
    """Check weights, and return them as floats."""
    weights = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, True, np.nan)
    bad = column.index[~np.isfinite(weights) | (weights < 0)]
    if len(bad) or not weights.any():
        rows = f" (see rows {some(bad)})" if len(bad) else ""
        raise KstackError(f"{option} must be finite numbers, none negative and not all zero{rows}.")
    return weights


def _check_keep_raw(options: ColumnTypes, train: Table) -> ColumnTypes:
    """Check that ``keep_raw`` names columns, and spell them as the table does."""
    for name in options.keep_raw:
        column_for(train, name, "keep_raw")
    return replace(options, keep_raw=_columns_called(train, options.keep_raw))


def _columns_called(table: Table, names: Collection[Hashable]) -> list[Hashable]:
    """The columns that `match_columns` finds for some names. A matrix has none."""
    if not isinstance(table, pd.DataFrame):
        return []
    return list(match_columns(names, table.columns).values())


def _holds_labels(train: Table, name: Hashable, task: str | None, scoring: Scoring | None) -> bool:
    """Whether a target is text labels. They are not converted, since a submission copies them."""
    column = column_for(train, name, "target")
    tasks: Sequence[str] = scoring.tasks if scoring else ()
    if task is not None:
        tasks = (task,)
    if column.dtype.kind not in TEXT_KINDS or tasks[:1] == ("regression",):
        return False
    return not holds_amounts(column, classification=bool(tasks) and "regression" not in tasks)


def _convert_train(
    train: Table, test: Table | None, options: ColumnTypes, skip: Collection[Hashable]
) -> tuple[Table, ColumnTypes]:
    """Infer the column types and convert the training table. Refuse a row of totals in either."""
    converted, types = with_types(train, test, options, _TRAIN, _columns_called(train, skip))
    if isinstance(train, pd.DataFrame):
        _refuse_total_row(train, converted, _TRAIN)
    if isinstance(test, pd.DataFrame):
        _refuse_total_row(test, test, _TEST)
    return converted, types


def _read_ids(
    train: Table, test: Table | None, id: ColumnOption | None, groups: ColumnOption | None
) -> tuple[pd.Index, pd.Index | None]:
    """Both tables' ids. An id column that is also the group may repeat, and is then not used."""
    may_repeat = bool(names_in(id)) and names_in(id) == names_in(groups)
    train_id, test_id = id if isinstance(id, tuple) and len(id) == 2 else (id, None)
    if isinstance(id, str | int) and test is not None:
        test_id = id
        # Some competitions number only the rows to be submitted.
        if column_named(train, id) is None and column_named(test, id) is not None:
            train_id = None
    ids: pd.Index = pd.RangeIndex(train.shape[0])
    if train_id is not None:
        column = column_for(train, train_id, "id")
        if not may_repeat or column.is_unique:
            ids = check_ids(column, _TRAIN)
    if test_id is not None and test is not None:
        column = column_for(test, test_id, "id", "test table")
        return ids, None if may_repeat and not column.is_unique else check_ids(column, _TEST)
    if isinstance(test, pd.DataFrame) and test.index.name is not None and test.index.is_unique:
        return ids, check_ids(test.index, _TEST)
    return ids, None


def _column_by_id(train: Table, ids: pd.Index, given: ColumnOption, option: str) -> pd.Series:
    return column_for(train, given, option).set_axis(ids)


def _target_columns(train: Table, ids: pd.Index, target: Any) -> list[pd.Series]:
    """A column for each target, from names or from values."""
    given: Sequence[ColumnOption]
    if names := target_names(target, train.shape[0]):
        given = names
    elif isinstance(target, pd.DataFrame):
        given = [column for _, column in target.items()]
    elif np.ndim(target) == 2:
        given = [column for _, column in pd.DataFrame(target).add_prefix("target_").items()]
    else:
        given = [target]
    return [_column_by_id(train, ids, column, "target") for column in given]


def _make_targets(
    columns: Sequence[pd.Series],
    task: str | None,
    scoring: Scoring | None,
    pos_label: Hashable | None,
) -> tuple[tuple[Target, ...], Scoring]:
    """The targets, and the metric: the one that was given, or else the default for their task."""
    targets = tuple(
        make_partial_target(column, task, scoring.tasks if scoring else None) for column in columns
    )
    all_binary = all(target.task == "binary" for target in targets)
    if task is None and scoring is None and len(targets) > 1 and not all_binary:
        targets = tuple(make_partial_target(column, "regression", None) for column in columns)
    scoring = scoring or find_metric(DEFAULT_METRIC[targets[0].task])
    if len({target.task == "regression" for target in targets}) > 1:  # As under gini.
        targets = tuple(
            make_partial_target(column, "regression", scoring.tasks) for column in columns
        )
    targets = suit_metric(targets, scoring)
    return tuple(with_positive_class(target, pos_label) for target in targets), scoring


def _target_weights(given: Mapping[str, float], targets: Sequence[Target]) -> Array:
    names = [target.name for target in targets]
    by_name = (
        {str(name): weight for name, weight in given.items()} if hasattr(given, "items") else {}
    )
    if by_name.keys() != set(names):
        raise KstackError(
            f"target_weights= takes a dict with a weight for each of: {some(names, 20)}."
        )
    return check_weights(pd.Series(by_name).loc[names], "target_weights=")


def _report_unlabelled(dataset: Dataset) -> None:
    if len(dataset.labelled_rows) < dataset.n_rows:
        ids = dataset.ids.delete(dataset.labelled_rows)
        label = "any label" if len(dataset.targets) > 1 else repr(dataset.targets[0].name)
        text = (
            f"Leaving out {count(len(ids), 'row')} without {label} "
            f"({ids.name or 'counted from 0'}: {some(ids)}). Their out-of-fold values are NaN."
        )
        classes = dataset.targets[0].classes
        if len(dataset.targets) == 1 and classes is not None and classes.dtype.kind in TEXT_KINDS:
            text += f" If a text such as NA is a class, pass keep_raw=[{label}] (--keep-raw)."
        notice(text)


def _meta_columns(
    train: Table, names: Sequence[Hashable], targets: Sequence[pd.Series]
) -> pd.DataFrame | None:
    """The columns that ``meta=`` names."""
    if not names:
        return None
    if not isinstance(train, pd.DataFrame):
        raise KstackError(
            "meta= takes the names of columns of the training table. Put them in a frame as that "
            "table, and give members any matrix as Model(..., data=(X, X_test))."
        )
    columns = {}
    for name in names:
        if (column := column_named(train, name)) is None:
            raise KstackError(
                f"meta= names {name!r}, which is not a column of the training table. "
                f"{suggest(name, train.columns)}"
            )
        if any(column.name == target.name for target in targets):
            raise KstackError(f"meta= names the target {name!r}, which would leak. Leave it out.")
        columns[column.name] = column.reset_index(drop=True)
    return pd.DataFrame(columns)


def _encode_groups(column: pd.Series) -> tuple[Rows, pd.Index]:
    if column.hasnans:
        raise KstackError(
            f"groups= has missing values (rows {some(column.index[column.isna()])}). "
            "Give each row a group."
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


def _fold_name(cv: object) -> list[Hashable]:
    return [cv] if isinstance(cv, str) and not names_a_file(cv) else []


def _fold_columns(train: Table, cv: object) -> pd.DataFrame | None:
    """The column that ``cv=`` names, if it names one."""
    if not (names := _fold_name(cv)):
        return None
    return column_for(train, names[0], "cv").reset_index(drop=True).to_frame()


def _fold_values(cv: object, train: Table) -> list[pd.Series]:
    """A fold for each row, if that is what ``cv=`` holds."""
    if not isinstance(cv, pd.Series | np.ndarray | list) or len(cv) != train.shape[0]:
        return []
    return [pd.Series(np.asarray(cv))] if np.isscalar(next(iter(cv))) else []


def _reserved_columns(
    train: Table,
    test: Table | None,
    *,
    targets: Sequence[Hashable],
    id: object,
    groups: object,
    sample_weight: object,
    cv: object,
    time: object,
    meta: Collection[Hashable],
) -> tuple[Hashable, ...]:
    """The names of the columns that are not features. The time is a feature if test has it."""
    names = [*targets, *names_in(id), *names_in(groups), *names_in(sample_weight), *meta]
    names += _fold_name(cv) or _copies_of(_fold_values(cv, train), train)
    if test is not None:
        names += [name for name in names_in(time) if column_named(test, name) is None]
    # The id may be a column of the test table only.
    return tuple(dict.fromkeys([*_columns_called(train, names), *names_in(id)]))


def _copies_of(given: Sequence[pd.Series], train: Table) -> list[Hashable]:
    """The columns that repeat an option that was given as values: by name, or in every value."""
    if not isinstance(train, pd.DataFrame):
        return []
    return [
        name
        for name, column in train.items()
        for values in given
        if name == values.name or _same_values(column, values)
    ]


def _same_values(column: pd.Series, other: pd.Series) -> bool:
    if column.hasnans or not pd.api.types.is_scalar(column.iloc[0]):
        return False
    # The first rows rule out most columns cheaply.
    same_start = column.iloc[:20].tolist() == other.iloc[:20].tolist()
    return same_start and column.tolist() == other.tolist()


def _try_metric(dataset: Dataset) -> None:
    """Score a trivial prediction, so that a metric that cannot work fails before any fit."""
    dataset.data_for(dataset.metric)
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
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise KstackError(
            f"The metric {dataset.metric.name!r} cannot score this {dataset.task} target: "
            f"{type(error).__name__}: {error}"
        ) from error


def _with_shift(dataset: Dataset, test: Table | None, *, choose_folds: bool) -> Dataset:
    """Add the train-test `Shift` and, if ``choose_folds``, times or groups to imitate it."""
    if test is None or sparse.issparse(dataset.X):
        return dataset
    X, X_test = pd.DataFrame(dataset.X, copy=False), pd.DataFrame(dataset.X_test, copy=False)
    X_test = _with_new_levels(X_test, test)
    shift = Shift(unusable_columns(X, X_test))
    if not choose_folds:
        return replace(dataset, shift=shift)
    if dataset.id_parts and dataset.test_ids is not None:
        X, X_test = dataset.X_with_id_parts, _with_new_levels(dataset.X_test_with_id_parts, test)
    if dataset.meta is not None and dataset.meta_test is not None:
        names = dataset.meta_test.columns.difference([*X, dataset.ids.name], sort=False)
        X = pd.concat([X, dataset.meta[names]], axis=1)
        X_test = pd.concat([X_test, _with_new_levels(dataset.meta_test[names], test)], axis=1)
    later = later_column(X, X_test)
    if entities := entity_column(X, X_test, later):
        column = X[entities.name]
        by_value = not (column.hasnans or holds_dates(column))
        groups, names = _encode_groups(column if by_value else pd.Series(entities.codes))
        shift = replace(shift, entity=entities.name)
        return replace(dataset, shift=shift, groups=groups, group_names=names)
    if later:
        time = without_categories(X[later.name])
        return replace(dataset, shift=replace(shift, time=later.name), time=time)
    return replace(dataset, shift=shift)


def _with_new_levels(X_test: Table, test: Table) -> pd.DataFrame:
    """The test features, with the unseen categories restored that `align` made missing."""
    restored: pd.DataFrame = X_test.copy(deep=False)
    for name in X_test.columns[X_test.dtypes == "category"]:
        if (given := column_named(test, name)) is not None:
            known = X_test[name].astype(object)
            restored[name] = known.where(known.notna(), given.to_numpy(object))
    return restored


def _refuse_total_row(table: pd.DataFrame, converted: pd.DataFrame, where: str) -> None:
    """Raise an error if a last row totals the others. ``converted`` has the parsed numbers."""
    # A row of totals may be followed by one of averages.
    for end in range(len(table), 2, -1):
        labelled = _ends_in_total_label(table.iloc[:end])
        if _ends_in_total(converted.iloc[:end], labelled):
            cells = some(table.iloc[end - 1].dropna().tolist())
            rows = "that row" if end == len(table) else "that row and those below it"
            raise KstackError(
                f"{where} ends in a row of totals (row {end:,}: {cells}). Remove {rows}."
            )
        if not labelled:
            return


def _ends_in_total_label(table: pd.DataFrame) -> bool:
    texts = table.iloc[-1][table.dtypes.map(lambda dtype: dtype.kind in TEXT_KINDS)]
    return any(
        isinstance(cell, str) and _TOTAL_LABEL.fullmatch(cell) and (table[name] == cell).sum() == 1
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
