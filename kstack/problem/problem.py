"""The `Problem`: what the user's tables say, and how predictions for them are scored."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kstack.messages import KstackError, count, some
from kstack.problem.columns import column_named, names_in, without
from kstack.problem.ids import check_ids, locate
from kstack.problem.kinds import convert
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
    def strata(self) -> Array | None:
        """The class of each row, where there is a single target with classes."""
        return self.targets[0].y if len(self.targets) == 1 and self.task != "regression" else None

    def by_target(self, predicted: Array) -> list[Array]:
        """Predictions cut into one array for each target."""
        return [predicted] if len(self.targets) == 1 else list(predicted.T)

    def score(self, predicted: Array, rows: Rows, threshold: float) -> float:
        """The metric of the predictions for ``rows``, averaged over the targets."""
        metric, scores = self.metric, []
        weights = None if self.weights is None else self.weights[rows]
        for target, part in zip(self.targets, self.by_target(predicted), strict=True):
            y, said = target.y[rows], convert(part, threshold, target, metric)
            if target.task == "regression" and metric.needs == "label":
                y = np.searchsorted(target.labels, y)
            if metric.labelled and metric.needs != "value":
                y = target.labels[y]
                said = target.labels[said] if metric.needs == "label" else said
            # One fold may leave a score undefined. It is then NaN, which needs no warning.
            with warnings.catch_warnings(action="ignore"):
                scores.append(metric.formula(y, said, weights))
        return float(np.mean(scores))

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
