"""What the members of one level are given."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from kstack.messages import KstackError
from kstack.problem.folds import Folds
from kstack.problem.kinds import to_log
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem
from kstack.problem.tables import append_columns, select
from kstack.problem.types import Array, Table


@dataclass(frozen=True, eq=False)
class Inputs:
    """A level's folds, and the predictions or features that it learns from."""

    problem: Problem
    folds: Folds
    #: The members that the level sees. Level 1 sees none.
    below: Sequence[Predictions] = ()
    passthrough: bool = False
    #: Whether more rows will be predicted after the run.
    rows_later: bool = False

    @property
    def predicts(self) -> bool:
        """Whether there are, or will be, any rows beyond the training rows."""
        return self.rows_later or self.problem.X_test is not None

    def arrays(self, part: str, target: int) -> list[Array]:
        """Each member's "oof" or "test" predictions for one target, if it has them."""
        given = (getattr(member, part) for member in self.below)
        return [self.problem.by_target(own)[target] for own in given if own is not None]

    def select(self, table: Table, names: Sequence[Hashable]) -> Table:
        """Some columns of a table. Members that ask for the same ones get the very same table."""
        key = id(table), tuple(names)
        if key not in self._selected:
            self._selected[key] = table, select(table, names)
        return self._selected[key][1]

    def tables(
        self,
        target: int | None,
        *,
        log: bool = False,
        features: tuple[Table, Table | None] | None = None,
    ) -> tuple[Table, Table | None]:
        """The training and test tables for one target, or for all.

        ``features`` takes the place of the stack's own, and is passed through at any level.
        """
        X, X_test = features or (self.problem.X, self.problem.X_test)
        if not self.below:
            return X, X_test
        if features is None and (target, log) in self._made:
            return self._made[target, log]
        passed = self.passthrough or features is not None

        def table(part: str, own: Table) -> Table:
            frame = pd.DataFrame(
                {
                    name: to_log(values) if log else values
                    for member in self.below
                    for name, values in self._columns(member, getattr(member, part), target).items()
                }
            )
            return append_columns(frame, own) if passed else frame

        made = table("oof", X), None if X_test is None else table("test", X_test)
        return made if features else self._made.setdefault((target, log), made)

    def refuse_unusable(self, features: Sequence[Hashable] | None) -> None:
        """Refuse a member that would learn from a column that tells nothing about the test rows."""
        if self.below and not self.passthrough:
            return
        for name, reason in self.problem.shift.unusable.items():
            if features is None or name in features:
                raise KstackError(
                    f"Column {name!r} {reason}, so the score would not hold for the test rows. "
                    "Put the column right, drop it from both tables, or leave it out with "
                    "Model(..., features=[...])."
                )

    def expand(self, features: Sequence[Hashable], target: int) -> list[Hashable]:
        """Column names, with each member's name replaced by the names of its columns."""
        columns: dict[Hashable, list[str]] = {
            member.name: list(self._columns(member, member.oof, target)) for member in self.below
        }
        return [column for name in features for column in columns.get(name, [name])]

    @cached_property
    def _made(self) -> dict[tuple[int | None, bool], tuple[Table, Table | None]]:
        # Members that get the very same table have it hashed, and sent to workers, only once.
        return {}

    @cached_property
    def _selected(self) -> dict[Hashable, tuple[Table, Table]]:
        return {}

    def _columns(self, member: Predictions, values: Array, target: int | None) -> dict[str, Array]:
        if target is not None:
            values = self.problem.by_target(values)[target]
        if values.ndim == 1:
            return {member.name: values}
        return {
            f"{member.name}_{name}": values[:, k] for k, name in enumerate(self.problem.columns)
        }
