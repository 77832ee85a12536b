"""Ratios, sums and differences of numeric columns, which trees can only approach in steps."""

from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd

from kstack.models.recipe.scouting import gains, some_rows
from kstack.models.recipe.tidy import Step, appended, bounded, categories_of
from kstack.problem.types import Array

_ROWS = 5000
_MOST_TO_PAIR = 8
#: A column with no more values than this is hardly a quantity.
_FEW_VALUES = 10


class Ratios(Step):
    """Add the most useful ratios, sums and differences of a tidy frame's numeric columns.

    Parameters
    ----------
    scout : classifier or regressor
        A small booster, whose ``feature_importances_`` choose among the candidates.
    most : int, default=12
        The most columns to add.
    random_state : int, optional
    """

    def __init__(self, scout: Any, most: int = 12, random_state: int | None = None) -> None:
        self.scout = scout
        self.most = most
        self.random_state = random_state

    def fit(self, X: pd.DataFrame, y: Array) -> Self:
        rows = some_rows(len(X), _ROWS, self.random_state)
        X, y = X.iloc[rows], np.asarray(y)[rows]
        table, numbers = X.to_numpy(np.float64), X.drop(columns=categories_of(X))
        names = [str(name) for name, column in numbers.items() if column.nunique() > _FEW_VALUES]
        if len(names) > _MOST_TO_PAIR:
            used = pd.Series(gains(self.scout, table, y, self.random_state), X.columns)
            names = list(used[names].nlargest(_MOST_TO_PAIR).index)
        self.scales_ = {name: float(X[name].astype(np.float64).std()) for name in names}
        self.formulas_ = [
            (a, sign, b)
            for a, b in combinations(names, 2)
            for sign in ("+-/" if min(X[a].min(), X[b].min()) >= 0 else "+-")
        ]
        if len(self.formulas_) > self.most:
            table = np.column_stack([table, *self._columns(X).values()])
            used = pd.Series(gains(self.scout, table, y, self.random_state)[X.shape[1] :])
            self.formulas_ = [self.formulas_[k] for k in used.nlargest(self.most).index]
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        return appended(X, self._columns(X))

    def _columns(self, X: pd.DataFrame) -> dict[str, Array]:
        scaled = {name: X[name].to_numpy(np.float64) / by for name, by in self.scales_.items()}
        return {
            repr((a, sign, b)): bounded(_combined(scaled[a], sign, scaled[b]))
            for a, sign, b in self.formulas_
        }


def _combined(a: Array, sign: str, b: Array) -> Array:
    if sign == "/":
        # The angle is in the same order as the ratio, and is defined where b is zero.
        return np.asarray(np.arctan2(a, b))
    return np.asarray(a + b if sign == "+" else a - b)
