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
from kstack.data.ids import TEXT_KINDS, as_text, check_ids, locate, text_of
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
    with_types,
    without,
)
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.messages import count, notice, some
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
    #: The target, id, group, weight and fold columns, which are never features.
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

    def truth(self, rows: Rows) -> Array:
        """What perfect predictions for some rows would be."""
        columns = [target.y[rows] for target in self.targets]
        if self.task == "multiclass":
            return np.asarray(np.eye(len(self.targets[0].labels))[columns[0]])
        return join_targets(columns).astype(float)

    def score(self, y_pred: Array, rows: Rows) -> float:
        """The metric on ``rows``, averaged over the targets. See `Scoring.measure`."""
        weights = None if self.weights is None else self.weights[rows]
        pairs = zip(self.targets, self.by_target(y_pred), strict=True)
        scores = [
            self.metric.measure(target, target.y[rows], values, weights) for target, values in pairs
        ]
        return float(np.mean(scores))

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
        table = as_table(source, where, parsing_like(self.X, self.types, names_in(name)))
        column = None if name is None else column_named(table, name)
        ids = None
        if column is not None:
            ids = check_ids(column, where) if for_submission else pd.Index(column)
        elif for_submission and name in self.reserved:
            raise KstackError(f"{where} lacks the id column {name!r}, which the submission needs.")
        features = align(without(table, self.reserved, self.X), self.X, self.types, where)
        keys = columns_as_written(table, features, self.targets) if for_submission else None
        self._report_unusable(features)
        return replace(self, X_test=features, test_ids=ids, test_keys=keys)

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
