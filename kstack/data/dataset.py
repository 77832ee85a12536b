"""The `Dataset`: the checked tables, the targets, and the metric that scores predictions."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kstack._typing import Array, Rows, Table, TaskType
from kstack.data.column_types import ColumnTypes, Dates, Numbers
from kstack.data.ids import TEXT_KINDS, as_text, check_ids, holds_strings, locate, text_of
from kstack.data.readers import match_columns
from kstack.data.shift import Shift, time_ranks, unusable_columns
from kstack.data.tables import (
    align,
    as_table,
    column_for,
    column_named,
    names_in,
    parsing_like,
    take,
    take_optional,
    with_types,
    without,
)
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.messages import count, notice, some, suggest
from kstack.scoring.metrics import Scoring

_ID_SEPARATORS = "_|/:- ."
_MAX_ID_PARTS = 7


@dataclass(frozen=True, eq=False)
class IdParts:
    """How to split ids such as ``S12_2024-01-05`` into columns.

    A member sees those columns only if its ``features`` name them.
    """

    names: Sequence[Hashable]
    #: None where the whole id is a date.
    separator: str | None
    types: ColumnTypes

    @classmethod
    def find(
        cls,
        ids: pd.Index,
        test_ids: pd.Index | None,
        options: ColumnTypes,
        taken: Collection[Hashable],
    ) -> "IdParts | None":
        """The parts that all ids have, if any. Their names avoid those that are ``taken``."""
        if ids.name is None or ids.name in options.keep_raw or ids.dtype.kind in "iu":
            return None
        train = _sample_ids(ids)
        test = train[:0] if test_ids is None else _sample_ids(test_ids)
        whole = cls([ids.name], None, options)._with_types(train, test)
        if isinstance(whole.types.columns.get(ids.name), Dates):
            return whole
        both = train.append(test)
        for separator in _ID_SEPARATORS:
            counts = both.str.count(f"[{separator}]")
            if counts.min() == counts.max() and 0 < counts.max() < _MAX_ID_PARTS:
                names = [f"{ids.name}_{k}" for k in range(counts.max() + 1)]
                while not set(names).isdisjoint(taken):
                    names = [f"{name}_" for name in names]
                return cls(names, separator, options)._with_types(train, test)
        return None

    def table(self, ids: pd.Index) -> pd.DataFrame:
        """A column for each part."""
        return self.types.convert(self._split(ids), "The id column")

    def _split(self, ids: pd.Index) -> pd.DataFrame:
        texts = as_text(ids)
        if self.separator is None:
            return pd.DataFrame({self.names[0]: texts.to_numpy(object)})
        # Padded, so that an id with too few parts has empty ones.
        padded = pa.array(texts + self.separator * len(self.names), pa.string())
        parts = pc.split_pattern(padded, self.separator, max_splits=len(self.names))
        return pd.DataFrame(
            {name: pc.list_element(parts, k).to_pandas() for k, name in enumerate(self.names)}
        )

    def _with_types(self, ids: pd.Index, test_ids: pd.Index) -> "IdParts":
        train, test = self._split(ids), self._split(test_ids)
        found = self.types.inferred(train, dict(test.items())).columns
        columns: dict[Hashable, Dates | Numbers] = {}
        for name in self.names:
            if isinstance(dates := found.get(name), Dates):
                columns[name] = dates
            elif all(
                part[name].astype(str).str.fullmatch(r"\d{1,15}").all() for part in (train, test)
            ):
                columns[name] = Numbers()
        return replace(self, types=replace(self.types, columns=columns))


@dataclass(frozen=True, eq=False)
class Dataset:
    """The features, the targets and the metric. `make_dataset` builds and checks it."""

    X: Table
    X_test: Table | None
    targets: tuple[Target, ...]
    metric: Scoring
    #: Row numbers, where the user gave no ids.
    ids: pd.Index
    #: None where the user gave none. A named index of the test frame counts.
    test_ids: pd.Index | None
    #: Each row's group, as a position in ``group_names``.
    groups: Rows | None
    group_names: pd.Index | None
    weights: Array | None
    #: The target, id, group, weight, meta and fold columns, which are never features.
    reserved: tuple[Hashable, ...]
    #: False in a loaded stack, whose ``X`` holds only a few example rows.
    has_features: bool = True
    types: ColumnTypes = field(default_factory=ColumnTypes)
    shift: Shift = field(default_factory=Shift)
    #: The time column, if the folds run forward in time.
    time: pd.Series | None = None
    #: The columns that a ``cv=`` has named.
    fold_columns: pd.DataFrame | None = None
    id_parts: IdParts | None = None
    #: The test columns that ``X_test`` lacks or has converted, which a submission may copy.
    test_keys: pd.DataFrame | None = None
    #: Whether the user has named the positive class, so that no column's name overrides it.
    has_pos_label: bool = False
    #: The columns that are kept beside the features, and those of them that the test rows have.
    meta: pd.DataFrame | None = None
    meta_test: pd.DataFrame | None = None
    #: What each target counts for in the score, if they are not equal.
    target_weights: Array | None = None

    def __str__(self) -> str:
        return self.describe()

    def describe(self, metric_source: str = "") -> str:
        """The target, the task, the metric with a remark on where it is from, and the sizes."""
        task: str = self.task
        if self.task == "multiclass":
            task += f", {len(self.targets[0].labels)} classes"
        elif self.task == "binary":
            positive = dict.fromkeys(text_of(target.labels[1]) for target in self.targets)
            task += f", positive class {some(positive, 3)}"
        metric = f"{self.metric.name} ({metric_source})" if metric_source else self.metric.name
        test = "" if self.X_test is None else f" and {self.X_test.shape[0]:,} test"
        return (
            f"{some([target.name for target in self.targets], 3)} ({task}) by {metric}; "
            f"{self.n_rows:,} training{test} rows, {count(self.X.shape[1], 'feature')}"
        )

    @property
    def task(self) -> TaskType:
        return self.targets[0].task

    @property
    def n_rows(self) -> int:
        return len(self.ids)

    @property
    def n_test(self) -> int:
        return 0 if self.X_test is None else int(self.X_test.shape[0])

    @property
    def has_ids(self) -> bool:
        """Whether the user named the training rows."""
        return self.ids.name is not None

    @property
    def columns(self) -> list[str]:
        """The class or target of each column of predictions; none where they are 1-D."""
        if self.task == "multiclass":
            return [text_of(label) for label in self.targets[0].labels]
        return [target.name for target in self.targets] if len(self.targets) > 1 else []

    @property
    def n_outputs(self) -> int:
        """How many numbers a row's prediction has, for all the targets together."""
        return sum(target.n_outputs for target in self.targets)

    @cached_property
    def labelled_rows(self) -> Rows:
        """The rows that have a label for any target."""
        masks = [target.labelled for target in self.targets if target.labelled is not None]
        if len(masks) < len(self.targets):
            return np.arange(self.n_rows)
        return np.flatnonzero(np.any(masks, axis=0))

    def has_labels(self, rows: Rows) -> Array:
        """Whether each of some rows has a label, with a column for each target."""
        known = np.zeros((len(rows), len(self.targets)), bool)
        for number, target in enumerate(self.targets):
            known[target.has_label(rows), number] = True
        return known

    @cached_property
    def predictor_meta(self) -> pd.DataFrame | None:
        """The training rows' ``meta``, less the columns that the test rows lack."""
        if self.meta is None or self.meta_test is None:
            return self.meta
        return self.meta[self.meta_test.columns]

    @cached_property
    def training_table(self) -> Table:
        """The features, followed by the ids, the ``meta`` columns and the targets."""
        if not isinstance(self.X, pd.DataFrame):
            return self.X
        columns = {self.ids.name: pd.Series(self.ids)} if self.has_ids else {}
        columns |= {} if self.meta is None else dict(self.meta.items())
        for target in self.targets:
            labels = target.y if target.classes is None else target.labels[target.codes(target.y)]
            column = pd.Series(labels)
            columns[target.name] = (
                column if target.labelled is None else column.where(target.labelled)
            )
        others = {name: column for name, column in columns.items() if name not in self.X}
        return pd.concat([self.X, pd.DataFrame(others)], axis=1)

    @cached_property
    def times(self) -> Rows | None:
        """Each row's rank in time, from 0."""
        return None if self.time is None else time_ranks(self.time)

    @property
    def strata(self) -> Array | None:
        """The class of each row, where there is a single target with classes."""
        return self.targets[0].y if len(self.targets) == 1 and self.task != "regression" else None

    def require_features(self) -> None:
        """Raise an error in a loaded stack, which has no training features."""
        if not self.has_features:
            raise KstackError(
                "A loaded stack predicts and submits, but has no training features to fit or show. "
                "Build the Stack again from its tables; the cache still has its fits."
            )

    def by_target(self, y_pred: Array) -> list[Array]:
        """Split predictions into one array for each target."""
        return [y_pred] if len(self.targets) == 1 else list(y_pred.T)

    def from_targets(self, by_target: Sequence[Array]) -> Array:
        """Join each target's predictions. A single number for each row goes in every column."""
        joined = join_targets(by_target)
        if joined.ndim == 1 and self.n_outputs > 1:
            return np.repeat(joined[:, None], self.n_outputs, axis=1)
        return joined

    def truth(self, rows: Rows) -> Array:
        """What perfect predictions for some rows would be. A missing label gets their mean."""
        columns = []
        for target in self.targets:
            y = target.y[rows]
            values = np.eye(len(target.labels))[y] if self.task == "multiclass" else y.astype(float)
            if target.labelled is not None and (known := target.labelled[rows]).any():
                values[~known] = values[known].mean(axis=0)
            columns.append(values)
        return join_targets(columns)

    def score(self, y_pred: Array, rows: Rows) -> float:
        """The mean of `target_scores`, over the targets that have a label in ``rows``."""
        weights = np.ones(len(self.targets)) if self.target_weights is None else self.target_weights
        has_labels = [len(target.labelled_rows(rows)) > 0 for target in self.targets]
        counted = (weights > 0) & has_labels
        if not counted.any():
            return np.nan
        return float(
            np.average(self.target_scores(y_pred, rows)[counted], weights=weights[counted])
        )

    def target_scores(self, y_pred: Array, rows: Rows) -> Array:
        """The metric for each target, on its labelled ``rows``. See `Scoring.measure`."""
        scores = np.full(len(self.targets), np.nan)
        for number, values in enumerate(self.by_target(y_pred)):
            target = self.targets[number]
            if len(known := target.labelled_rows(rows)):
                scores[number] = self.metric_on(known).measure(
                    target,
                    target.y[known],
                    values[target.has_label(rows)],
                    take_optional(self.weights, known),
                )
        return scores

    @cached_property
    def metric_data(self) -> Table | None:
        """What the stack's metric reads of every training row, beside the target."""
        return self.data_for(self.metric)

    @property
    def metric_inputs(self) -> list[object]:
        """What a score depends on, beyond the targets, the sample weights and the predictions."""
        return [one for one in (self.metric_data, self.target_weights) if one is not None]

    def metric_on(self, rows: Rows) -> Scoring:
        """The metric, with whatever else it reads of some rows."""
        return self.metric.on(take_optional(self.metric_data, rows))

    def data_for(self, metric: Scoring) -> Table | None:
        """What a metric ``reads`` of every training row."""
        if metric.reads is None:
            return None
        if metric.reads == "groups":
            if self.groups is None:
                raise KstackError(
                    f"{metric.name} is a mean over queries. Name them in groups= (--groups)."
                )
            return self.groups
        if self.meta is None:
            what = "an event column" if metric.reads == "events" else "meta columns"
            raise KstackError(
                f"The metric {metric.name!r} reads {what}. Pass meta=[...] (--meta) to the stack."
            )
        return self.meta if metric.reads == "meta" else self._events(metric.name.partition("@")[2])

    def meta_column(self, name: Hashable, option: str) -> pd.Series:
        """The ``meta`` column that an option names."""
        if (column := column_named(self.meta, name)) is None:
            hint = "" if self.meta is None else f" {suggest(name, self.meta.columns)}"
            raise KstackError(
                f"{option} names {name!r}, which is not in meta=[...]. Add it there.{hint}"
            )
        return column

    def uses_id_parts(self, features: Sequence[Hashable] | None) -> bool:
        """Whether a member's ``features`` name any part of the id."""
        return bool(
            self.id_parts and features and not set(features).isdisjoint(self.id_parts.names)
        )

    @cached_property
    def X_with_id_parts(self) -> Table:
        """The training table, followed by the parts of its ids."""
        return self._append_id_parts(self.X, self.ids)

    @cached_property
    def X_test_with_id_parts(self) -> Table | None:
        """The test table, followed by the parts of its ids."""
        return None if self.X_test is None else self._append_id_parts(self.X_test, self.test_ids)

    def with_fold_column(self, name: str) -> "Dataset":
        """A copy in which the fold column ``name`` is no longer a feature."""
        if (
            not isinstance(self.X, pd.DataFrame)
            or column_named(self.fold_columns, name) is not None
        ):
            return self
        column = column_for(self.X, name, "cv")
        reserved = [column.name]
        return replace(
            self,
            X=without(self.X, reserved),
            X_test=without(self.X_test, reserved),
            reserved=(*self.reserved, *reserved),
            fold_columns=pd.concat([self.fold_columns, column], axis=1),
        )

    def with_test(self, source: object, where: str, *, for_submission: bool = False) -> "Dataset":
        """A copy with other test rows."""
        name = (self.ids if self.test_ids is None else self.test_ids).name
        as_written = [*names_in(name), *(() if self.meta is None else self._text_meta)]
        table = as_table(source, where, parsing_like(self.X, self.types, as_written))
        column = None if name is None else column_named(table, name)
        ids = None
        if column is not None:
            ids = check_ids(column, where) if for_submission else pd.Index(column)
        elif for_submission and name in self.reserved:
            raise KstackError(f"{where} lacks the id column {name!r}, which the submission needs.")
        features = align(without(table, self.reserved, self.X), self.X, self.types, where)
        keys = columns_as_written(table, features, self.targets) if for_submission else None
        self._report_unusable(features)
        meta = meta_of(table, self.predictor_meta, self.types, where)
        return replace(self, X_test=features, test_ids=ids, test_keys=keys, meta_test=meta)

    def member_tables(self, train: object, test: object) -> tuple[Table, Table | None]:
        """Check the tables of ``Model(data=...)``, and align their rows with the stack's."""
        types, where = replace(self.types, columns={}), "Its test table"
        X = self._member_table(train, None, self.ids, self.n_rows, "Its training table")
        X_test = None
        if self.X_test is not None:
            if test is None:
                raise KstackError("The stack has test rows, so pass data=(X, X_test).")
            X_test = self._member_table(test, X, self.test_ids, self.n_test, where)
        X, types = with_types(X, X_test, types, "Its training table")
        return X, None if X_test is None else align(X_test, X, types, where)

    @property
    def _text_meta(self) -> list[Hashable]:
        assert self.meta is not None
        return [name for name, column in self.meta.items() if holds_strings(column)]

    def _events(self, name: str) -> Array:
        """Whether each row's event was observed: by the column ``name``, or the only such one."""
        assert self.meta is not None
        columns = [self.meta_column(one, "The metric") for one in ([name] if name else self.meta)]
        flags = [one for one in columns if one.iloc[self.labelled_rows].isin([0, 1]).all()]
        if len(flags) != 1:
            raise KstackError(
                "c_index needs one meta column that is 1 where the event was observed and 0 where "
                f"the row is censored, with no gaps, and found {len(flags)}. Name it, as in "
                "metric='c_index@COLUMN'."
            )
        return flags[0].isin([1]).to_numpy()

    def _append_id_parts(self, X: Table, ids: pd.Index | None) -> Table:
        assert self.id_parts is not None
        if ids is None:
            raise KstackError(
                f"The rows to predict lack the id column {self.ids.name!r}, which some members "
                "learn from. Add it."
            )
        return pd.concat([X, self.id_parts.table(ids)], axis=1)

    def _report_unusable(self, features: Table) -> None:
        """Warn of columns that are unusable in new rows. It is too late to drop them."""
        known = self.X if self.has_features else self.X_test
        if not isinstance(known, pd.DataFrame):
            return
        for name, reason in unusable_columns(known, features).items():
            if name not in self.shift.unusable:
                notice(
                    f"Column {name!r} {reason}. Members that learned from it will predict badly."
                )

    def _member_table(
        self, source: object, like: Table, ids: pd.Index | None, n_rows: int, where: str
    ) -> Table:
        id_name = names_in(None if ids is None else ids.name)
        table = as_table(source, where, parsing_like(like, self.types, id_name))
        table_ids = column_named(table, id_name[0]) if id_name else None
        if ids is not None and table_ids is not None:
            rows = locate(ids, check_ids(table_ids, where))
            if (rows < 0).any():
                raise KstackError(f"{where} lacks the ids {some(ids[rows < 0])}. Add those rows.")
            table = take(table, rows)
        elif table.shape[0] != n_rows:
            raise KstackError(
                f"{where} has {count(table.shape[0], 'row')} and the stack's has {n_rows:,}. "
                "data= takes the same rows, in the same order or with the id column."
            )
        return without(table, self.reserved, self.X)


def join_targets(by_target: Sequence[Array]) -> Array:
    """The reverse of `Dataset.by_target`."""
    return by_target[0] if len(by_target) == 1 else np.column_stack(by_target)


def meta_of(
    table: Table, like: pd.DataFrame | None, types: ColumnTypes, where: str
) -> pd.DataFrame | None:
    """Those of the ``meta`` columns ``like`` that a table has values for."""
    if like is None:
        return None
    columns = {name: column_named(table, name) for name in like}
    found = {
        name: column.reset_index(drop=True)
        for name, column in columns.items()
        if column is not None and column.count()
    }
    frame = pd.DataFrame(found, pd.RangeIndex(table.shape[0]))
    return pd.DataFrame(align(frame, like[list(found)], types, where))


def columns_as_written(
    test: Table, X_test: Table, targets: Sequence[Target]
) -> pd.DataFrame | None:
    """A test table's columns that are not targets, and that ``X_test`` lacks or has converted."""
    if not isinstance(test, pd.DataFrame) or not isinstance(X_test, pd.DataFrame):
        return None
    test = without(test, [target.name for target in targets], X_test)
    unchanged = [
        spelling
        for name, spelling in match_columns(X_test.columns, test.columns).items()
        if test[spelling].dtype.kind not in TEXT_KINDS or test[spelling].equals(X_test[name])
    ]
    return pd.DataFrame(test.drop(columns=unchanged))


def _sample_ids(ids: pd.Index) -> pd.Index:
    return as_text(ids[:: 1 + len(ids) // 2000])
