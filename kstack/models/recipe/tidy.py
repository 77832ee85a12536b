"""The first step of the recipe's pipelines: any dense table becomes numbers and categories."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin

from kstack.models.prepare import Diet, is_text, learn_preparation
from kstack.problem.dates import as_times
from kstack.problem.ids import text_of
from kstack.problem.types import Array, Table

#: Text with no more levels than this is a plain category.
FEW_LEVELS = 32
_SEPARATORS = "/_-. "
_MOST_PIECES = 5
#: Trees and networks work in float32.
_LARGEST = 1e30

Reader = Callable[[pd.Series], dict[str, Any]]


class Step(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer."""


class Tidy(Step):
    """Turn a frame or an array into a frame of numbers and numbered categories.

    A date also gives its month, day, day of the week and hour. Text with a regular shape, such as
    ``B/12/P``, also gives its pieces, and stands only for those if it seldom repeats.
    """

    def fit(self, X: Table, y: Any = None) -> Self:
        X = _named(X)
        # Plain numbers go as one block, since a wide table has too many to take one by one.
        self.plain_ = X.columns[[kind.kind in "biuf" for kind in X.dtypes]]
        others = X.columns.drop(self.plain_)
        self.readers_ = {name: read for name in others if (read := _reader(X[name]))}
        self.dropped_ = [name for name in self.readers_ if _seldom_repeats(X[name])]
        rest = self._taken_apart(X).drop(columns=self.plain_)
        self.preparation_ = learn_preparation(rest, Diet("category", gaps=True))
        return self

    def transform(self, X: Table) -> pd.DataFrame:
        X = self._taken_apart(_named(X))
        rest = self.preparation_(X.drop(columns=self.plain_))
        numbers = X[self.plain_].to_numpy(np.float64, na_value=np.nan, copy=True)
        numbers[np.isinf(numbers)] = np.nan
        plain = pd.DataFrame(bounded(numbers), X.index, self.plain_, copy=False)
        return pd.DataFrame(pd.concat([plain, rest], axis=1), columns=X.columns)

    def _taken_apart(self, X: pd.DataFrame) -> pd.DataFrame:
        parts = {
            f"{name} {part}": values
            for name, read in self.readers_.items()
            for part, values in read(X[name]).items()
        }
        return appended(X.drop(columns=self.dropped_), parts)


def is_id(column: pd.Series) -> bool:
    """Whether a column counts or names the rows, with no piece that a model could learn from."""
    if column.dtype.kind in "iu":
        span = float(column.max()) - float(column.min()) if column.count() else np.inf
        return len(column) / 2 < span < 2 * len(column) and column.is_unique
    return _seldom_repeats(column) and _reader(column) is None


def appended(frame: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """``frame`` and more columns, renamed where they would clash."""
    named: dict[Hashable, Any] = {}
    for name, values in columns.items():
        while name in frame.columns or name in named:
            name += "_"
        named[name] = values
    return pd.concat([frame, pd.DataFrame(named, index=frame.index)], axis=1) if named else frame


def bounded(values: Array) -> Array:
    """Values that float32 can hold."""
    return np.asarray(np.clip(values, -_LARGEST, _LARGEST))


def categories_of(frame: pd.DataFrame) -> list[str]:
    """The names of a tidy frame's categorical columns."""
    return [str(name) for name, kind in frame.dtypes.items() if kind == "category"]


def _named(X: Table) -> pd.DataFrame:
    """A frame whose names are distinct texts."""
    frame = pd.DataFrame(X)
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        names = [f"{name} {position}" for position, name in enumerate(names)]
    return frame.set_axis(pd.Index(names, dtype=object), axis=1)


def _seldom_repeats(column: pd.Series) -> bool:
    return is_text(column) and column.nunique() > max(len(column) / 2, FEW_LEVELS / 2)


def _reader(column: pd.Series) -> Reader | None:
    """How to take a column apart, if it has parts."""
    if not is_text(column):
        if not pd.api.types.infer_dtype(column).startswith(("date", "period", "string")):
            return None
        parts = _calendar(("month", "day", "day_of_week", "hour"), column)
        return partial(_calendar, [unit for unit in parts if pd.Series(parts[unit]).nunique() > 1])
    if column.nunique() <= FEW_LEVELS:
        return None
    texts = _texts(column)[1]
    for separator in _SEPARATORS:
        counts = texts.str.count(re.escape(separator))
        usual = int(counts.median())
        if 0 < usual < _MOST_PIECES and (counts == usual).mean() > 0.9:
            pieces = _pieces(separator, dict.fromkeys(range(usual + 1), False), column)
            kept = {
                position: bool(piece.dropna().str.isdecimal().mean() > 0.99)
                for position, piece in enumerate(map(pd.Series, pieces.values()))
                if 1 < piece.nunique() <= len(column) / 2
            }
            return partial(_pieces, separator, kept) if kept else None
    return None


def _calendar(units: Sequence[str], column: pd.Series) -> dict[str, Any]:
    dates = as_times(column).dt
    return {unit: getattr(dates, unit).to_numpy(np.float64) for unit in units}


def _texts(column: pd.Series) -> tuple[Array, pd.Series]:
    codes, values = pd.factorize(column)
    return codes, pd.Series([text_of(value) for value in values], dtype=object)


def _pieces(separator: str, numeric: Mapping[int, bool], column: pd.Series) -> dict[str, Any]:
    """Some pieces of each text, by position, as numbers where ``numeric`` says so."""
    codes, texts = _texts(column)
    # The last entry is for the gaps, whose code is -1.
    split: list[list[str]] = [*(text.split(separator) for text in texts), []]
    pieces = {}
    for position, as_number in numeric.items():
        own = pd.Series([one[position] if position < len(one) else None for one in split])
        read = pd.to_numeric(own, errors="coerce") if as_number else own
        pieces[f"piece {position}"] = read.to_numpy(np.float64 if as_number else object)[codes]
    return pieces
