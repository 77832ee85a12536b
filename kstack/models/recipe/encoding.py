"""Target and count encoding, of text and of the whole numbers and pairs that act as categories."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from kstack.models.recipe.scouting import as_columns, residuals, simplified, some_rows
from kstack.models.recipe.tidy import FEW_LEVELS, Step, appended, categories_of
from kstack.problem.types import Array, Rows

_PARTS = 5
#: A level with more rows than this gets its plain mean. One row's label hardly shows in it,
#: whereas trees would pick up the differences between its cross-fitted means.
_COMMON = 100
_ROWS_TO_SEARCH = 100_000
_MOST_TO_PAIR = 16
#: How many standard errors of agreement a column or a pair must show.
_EVIDENCE = 3

Key = tuple[str, ...]


class TargetMeans(Step):
    """Add the mean target of each level, and how often the level occurs, to a tidy frame.

    Parameters
    ----------
    scout : classifier or regressor
        A small booster. A whole-number column or a pair of columns is encoded if rows that
        share its value also share the scout's errors.
    search : int, default=36
        The most columns of means to add for whole numbers and pairs. 0 encodes only text.
    smooth : float, default=10
        Each level is given this many more rows, at the overall mean.
    few_levels : int, default=10
        Text with no more levels than this stays as it is. Other text is replaced.
    random_state : int, optional

    Notes
    -----
    As in scikit-learn's ``TargetEncoder``, ``fit_transform`` cross-fits the training rows.
    """

    def __init__(
        self,
        scout: Any,
        search: int = 36,
        smooth: float = 10,
        few_levels: int = 10,
        random_state: int | None = None,
    ) -> None:
        self.scout = scout
        self.search = search
        self.smooth = smooth
        self.few_levels = few_levels
        self.random_state = random_state

    def fit(self, X: pd.DataFrame, y: Array) -> Self:
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: pd.DataFrame, y: Array) -> pd.DataFrame:
        y = np.asarray(y)
        aims = as_columns(simplified(self.scout, y), is_classifier(self.scout))
        aims = aims - aims.mean(axis=0)
        aims /= aims.std() or 1
        parts = some_rows(len(X), len(X), self.random_state) % _PARTS
        self.tables_: dict[Key, tuple[_Levels, Array]] = {}
        encoded: dict[Key, Array] = {}

        def learn(key: Key) -> None:
            levels, codes = _Levels.of(X, key)
            table, encoded[key] = _means(codes, aims, parts, self.smooth)
            self.tables_[key] = levels, table

        self.replaced_ = [name for name in categories_of(X) if X[name].nunique() > self.few_levels]
        for name in self.replaced_:
            learn((name,))
        if most := self.search // aims.shape[1]:
            rows = some_rows(len(X), _ROWS_TO_SEARCH, self.random_state)
            means = {key[0]: values[rows, 0] for key, values in encoded.items()}
            for key in self._telling(X.iloc[rows], means, y[rows], aims[rows])[:most]:
                learn(key)
        return self._joined(X, encoded)

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        tables = self.tables_.items()
        return self._joined(X, {key: table[levels.codes(X)] for key, (levels, table) in tables})

    def _telling(
        self, X: pd.DataFrame, means: dict[str, Array], y: Array, aims: Array
    ) -> list[Key]:
        """The whole-number columns and the pairs that know what the scout does not, best first."""
        text = categories_of(X)
        codes = {
            str(name): pd.factorize(column, use_na_sentinel=False)[0]
            for name, column in X.items()
            if name in text or _repeats_whole_numbers(column)
        }
        strongest = sorted(codes, key=lambda name: -_agreement(codes[name], aims, self.smooth))
        keys: list[Key] = [(name,) for name in codes if name not in text]
        keys += combinations(strongest[:_MOST_TO_PAIR], 2)
        if not keys:
            return []
        numbers = np.column_stack([means.get(str(name), column) for name, column in X.items()])
        errors = residuals(self.scout, numbers, y)
        evidence = {
            key: _agreement(pd.factorize(_paired([codes[n] for n in key]))[0], errors, self.smooth)
            for key in keys
        }
        return sorted(
            (key for key in keys if evidence[key] > _EVIDENCE), key=lambda k: -evidence[k]
        )

    def _joined(self, X: pd.DataFrame, encoded: dict[Key, Array]) -> pd.DataFrame:
        columns: dict[str, Array] = {}
        for key, values in encoded.items():
            name = " and ".join(key)
            columns |= {f"mean {k} by {name}": mean for k, mean in enumerate(values.T[:-1])}
            if len(key) == 1 and len(self.tables_[key][1]) > FEW_LEVELS:
                columns[f"count by {name}"] = values[:, -1]
        return appended(X.drop(columns=self.replaced_), columns)


@dataclass(frozen=True)
class _Levels:
    """The values of one or two columns, and the combinations of them, in the training rows."""

    values: dict[str, pd.Index]
    combinations: pd.Index

    @classmethod
    def of(cls, X: pd.DataFrame, key: Key) -> tuple["_Levels", Rows]:
        found = [pd.factorize(_numbers(X[name]), use_na_sentinel=False) for name in key]
        codes, seen = pd.factorize(_paired([own for own, _ in found]))
        values = {name: pd.Index(own) for name, (_, own) in zip(key, found, strict=True)}
        return cls(values, pd.Index(seen)), codes

    def codes(self, X: pd.DataFrame) -> Rows:
        """Each row's combination, or -1 for a new one."""
        own = [seen.get_indexer(pd.Index(_numbers(X[name]))) for name, seen in self.values.items()]
        return self.combinations.get_indexer(pd.Index(_paired(own)))


def _numbers(column: pd.Series) -> Array:
    return np.asarray(column, np.float64)


def _paired(codes: list[Rows]) -> Array:
    return codes[0] if len(codes) == 1 else codes[0].astype(np.int64) * 2**32 + codes[1]


def _repeats_whole_numbers(column: pd.Series) -> bool:
    values = column.to_numpy()
    return not (values % 1 > 0).any() and 2 < column.nunique() < len(column) / 3


def _means(codes: Rows, aims: Array, parts: Rows, smooth: float) -> tuple[Array, Array]:
    """The means and the count of each level, and of each row from the rows of other parts.

    ``aims`` are centred, so the table ends in a row of zeros for the levels that are new.
    """
    cells, size = codes * _PARTS + parts, (codes.max() + 1) * _PARTS
    counts = np.bincount(cells, minlength=size).reshape(-1, _PARTS, 1)
    sums = np.stack([np.bincount(cells, aim, size).reshape(-1, _PARTS) for aim in aims.T], axis=2)
    count, total = counts.sum(axis=1), sums.sum(axis=1)
    plain = total / (count + smooth)
    crossed = (total[:, None] - sums) / (count[:, None] - counts + smooth)
    by_row = np.where(count[:, None] > _COMMON, plain[:, None], crossed)[codes, parts]
    table = np.pad(np.hstack([plain, count], dtype=np.float32), ((0, 1), (0, 0)))
    # A training row does not count itself, since a test row cannot.
    return table, np.hstack([by_row, count[codes] - 1], dtype=np.float32)


def _agreement(codes: Rows, errors: Array, smooth: float) -> float:
    """How alike the errors of rows with one code are, in standard errors above chance."""
    shares, products, variance = 1 / (np.bincount(codes) + smooth), 0.0, 0.0
    for error in errors.T / (errors.std() or 1):
        square = error * error
        sums, squares, fourths = (np.bincount(codes, one) for one in (error, square, square**2))
        products += shares @ (sums**2 - squares)
        variance += 2 * shares**2 @ (squares**2 - fourths)
    return products / variance**0.5 if variance > 0 else 0.0
