"""The `Problem`: what the user's tables say, and how predictions for them are scored."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kstack.messages import KstackError, count, some
from kstack.problem.columns import column_named, names_in, without
from kstack.problem.ids import check_ids, locate, text_of
from kstack.problem.metrics import Scoring
from kstack.problem.tables import align, as_table, take
from kstack.problem.target import Target
from kstack.problem.types import Array, Rows, Table, Task


@dataclass(frozen=True, eq=False)
class Problem:
    """Features, targets and the metric that judges them."""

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
    #: The fold column, where ``cv=`` names one.
    fold_column: pd.Series | None
    #: The columns that were named for a role, and so are never features.
    reserved: tuple[Hashable, ...]
    #: False in a loaded stack, whose ``X`` is only a specimen of the training table.
    has_features: bool = True

    def __str__(self) -> str:
        task = f"{len(self.targets[0].labels)} classes" if self.task == "multiclass" else self.task
        test = "" if self.X_test is None else f" and {self.X_test.shape[0]:,} test"
        return (
            f"{some([target.name for target in self.targets], 3)} "
            f"({'multiclass, ' * (self.task == 'multiclass')}{task}) by {self.metric.name}; "
            f"{self.n_rows:,} training{test} rows, {count(self.X.shape[1], 'feature')}"
        )

    @property
    def task(self) -> Task:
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
    def strata(self) -> Array | None:
        """The class of each row, where there is a single target with classes."""
        return self.targets[0].y if len(self.targets) == 1 and self.task != "regression" else None

    def require_features(self) -> None:
        if not self.has_features:
            raise KstackError(
                "A loaded stack predicts and submits, but has no training features to fit or show. "
                "Build the Stack again from its tables; the cache still has its fits."
            )

    def by_target(self, predicted: Array) -> list[Array]:
        """Predictions cut into one array for each target."""
        return [predicted] if len(self.targets) == 1 else list(predicted.T)

    def truth(self, rows: Rows) -> Array:
        """What perfect predictions for some rows would be."""
        columns = [target.y[rows] for target in self.targets]
        if self.task == "multiclass":
            return np.asarray(np.eye(len(self.targets[0].labels))[columns[0]])
        return side_by_side(columns).astype(float)

    def score(self, said: Array, rows: Rows) -> float:
        """The metric on ``rows``, averaged over the targets. See `Scoring.measure`."""
        weights = None if self.weights is None else self.weights[rows]
        pairs = zip(self.targets, self.by_target(said), strict=True)
        return float(np.mean([self.metric.measure(t, t.y[rows], own, weights) for t, own in pairs]))

    def own_tables(self, train: Any, test: Any) -> tuple[Table, Table | None]:
        """Check a member's own tables, and line up their rows with the stack's."""
        X = self._own_table(train, self.ids, self.n_rows, "Its training table")
        if self.X_test is None:
            return X, None
        if test is None:
            raise KstackError("The stack has test rows, so pass data=(X, X_test).")
        where = "Its test table"
        X_test = self._own_table(test, self.test_ids, self.X_test.shape[0], where)
        return X, align(X_test, X, where)

    def _own_table(self, source: Any, ids: pd.Index | None, n_rows: int, where: str) -> Table:
        id_name = names_in(None if ids is None else ids.name)
        table = as_table(source, where, verbatim=id_name)
        own_ids = column_named(table, id_name[0]) if id_name else None
        if ids is not None and own_ids is not None:
            rows = locate(ids, check_ids(own_ids, where))
            if (rows < 0).any():
                raise KstackError(f"{where} lacks the ids {some(ids[rows < 0])}. Add those rows.")
            table = take(table, rows)
        elif table.shape[0] != n_rows:
            raise KstackError(
                f"{where} has {count(table.shape[0], 'row')} and the stack's has {n_rows:,}. "
                "data= takes the same rows, in the same order or with the id column."
            )
        return without(table, self.reserved)


def side_by_side(by_target: Sequence[Array]) -> Array:
    """The reverse of `Problem.by_target`."""
    return by_target[0] if len(by_target) == 1 else np.column_stack(by_target)
