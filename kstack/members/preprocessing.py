"""The least encoding and imputation with which a bare estimator accepts a raw table.

`InputTags` says what the estimator accepts, and `learn_preparation` picks an encoder for each
column. Everything is learned from a fold's training rows, and never from labels.
"""

import re
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from kstack._typing import Array, Encoding, Table
from kstack.data.dates import as_times, is_iso
from kstack.data.ids import texts_of
from kstack.data.tables import recode
from kstack.exceptions import KstackError

#: One-hot columns are made for this many of a column's most frequent levels.
_MAX_ONE_HOT_LEVELS = 32
_ROWS_FOR_MEDIAN = 100_000
#: Beyond any real value, and far enough from the limit of float32 to be scaled.
_HUGE = 1e30
_DAY = pd.Timedelta(days=1)

#: What `pandas.api.types.infer_dtype` calls a column of Python objects that are numbers.
_NUMERIC = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")

#: One column, or for a one-hot encoding a matrix.
Encoded: TypeAlias = "Array | pd.Series | pd.Categorical[Any]"
Encoder: TypeAlias = Callable[[pd.Series], Encoded]


@dataclass(frozen=True)
class InputTags:
    """The input types that an estimator supports."""

    #: How text is encoded: as a categorical with numbered levels, as one whose levels are the
    #: texts themselves, as integer codes, or as one-hot columns.
    text: Literal["category", "string", "ordinal", "onehot"]
    allow_nan: bool
    allow_inf: bool = False
    #: Whether a column that the user made categorical may stay so, whatever ``text`` says.
    categories: bool = False
    #: Columns that the estimator's options declare to be categorical.
    categorical: Collection[Hashable] = ()
    #: Columns that the estimator's options declare to be free text or embeddings.
    raw_columns: Collection[Hashable] = ()
    #: Whether column names must be free of punctuation.
    plain_names: bool = False
    #: Whether a sparse matrix must hold floats.
    floats: bool = False


@dataclass(frozen=True)
class Preparation:
    """The encodings learned from one training part."""

    encoders: Mapping[Hashable, Encoder] = field(default_factory=dict)
    #: The name that the estimator sees for each of the user's columns.
    names: Mapping[Hashable, str] = field(default_factory=dict)
    #: What replaces missing values in each column of a matrix.
    fill: Array | None = None
    #: Whether a sparse matrix of counts must become one of floats.
    floats: bool = False

    def __call__(self, X: Table) -> Table:
        if not isinstance(X, pd.DataFrame):
            if self.floats:
                X = X.astype(np.float64)
            return X if self.fill is None else _fill_matrix(X, self.fill)
        columns: dict[str, Encoded] = {}
        changed = False
        for name, column in X.items():
            encoded = self.encoders[name](column)
            changed = changed or not _is_view(encoded, column)
            if encoded.ndim == 1:
                columns[self.names[name]] = encoded
            else:
                columns |= {f"{self.names[name]}={k}": part for k, part in enumerate(encoded.T)}
        if changed:
            return pd.DataFrame(columns, X.index, copy=False)
        # A frame that stays in one block becomes the estimator's matrix without another copy.
        return X.set_axis(list(columns), axis=1)


def learn_preparation(X: Table, input_tags: InputTags) -> Preparation:
    """Learn how to encode tables like ``X``."""
    if isinstance(X, pd.DataFrame):
        refuse_collections(X, input_tags.raw_columns)
        encoders = {name: _encoder(column, input_tags) for name, column in X.items()}
        return Preparation(encoders, _names(list(X.columns), input_tags.plain_names))
    if input_tags.allow_nan or X.dtype.kind != "f":
        return Preparation(floats=input_tags.floats and sparse.issparse(X) and X.dtype.kind != "f")
    if sparse.issparse(X):
        return Preparation(fill=np.zeros(X.shape[1]))
    return Preparation(fill=np.array([_median(column) for column in X.T]))


def learn_encoding(X: Table, encode: Encoding, *, allow_nan: bool) -> Preparation | None:
    """Learn what ``encode=`` asks for."""
    if encode == "none":
        return None
    return learn_preparation(X, InputTags(encode, allow_nan=allow_nan))


def is_text(column: pd.Series) -> bool:
    """Whether a column is encoded by its levels, and not read as numbers or dates."""
    return number_reader(column) is None


def number_reader(column: pd.Series) -> Callable[[pd.Series], Array] | None:
    """How to read a column of numbers, durations or dates. None for any other column."""
    if column.dtype == "category":
        return None
    inferred = pd.api.types.infer_dtype(column)
    if column.dtype.kind in "biuf" or inferred in _NUMERIC:
        return _plain_numbers
    if inferred.startswith("timedelta"):
        return _days
    if inferred.startswith(("date", "period")) or (inferred == "string" and is_iso(column)):
        # Days since the first date: boosters work in float32, which would round a timestamp.
        return partial(_days_since, as_times(column).min())
    return None


def holds_collections(column: pd.Series) -> bool:
    """Whether a column has arrays, lists or the like in its cells."""
    if column.dtype.kind != "O" or not (known := column.notna().to_numpy()).any():
        return False
    return isinstance(column.iloc[known.argmax()], np.ndarray | list | dict | set)


def refuse_collections(X: Table, raw_columns: Collection[Hashable]) -> None:
    """Refuse a column of arrays, unless it is among those that the estimator reads itself."""
    if not isinstance(X, pd.DataFrame):
        return
    for name in X.columns[[dtype.kind == "O" for dtype in X.dtypes]]:
        if name not in raw_columns and holds_collections(X[name]):
            raise KstackError(
                f"Column {name!r} holds an array or a list in each cell. Give each element a "
                f"column of its own, as with pd.DataFrame(table[{name!r}].tolist()), or drop it."
            )


def clip_huge_values(X: Table) -> Table:
    """A copy with huge finite numbers clipped, or the table itself if it has none."""
    if sparse.issparse(X):
        data = clip_huge_values(X.data)
        return X if data is X.data else sparse.csr_matrix((data, X.indices, X.indptr), X.shape)
    if isinstance(X, pd.DataFrame):
        clipped = X
        for name, column in X.items():
            if column.dtype.kind != "f":
                continue
            values = _plain_numbers(column)
            if (limited := clip_huge_values(values)) is not values:
                clipped = clipped.copy()
                clipped[name] = limited
        return clipped
    if X.dtype != np.float64 or not (huge := np.isfinite(X) & (np.abs(X) > _HUGE)).any():
        return X
    return np.where(huge, np.copysign(_HUGE, X), X)


def _encoder(column: pd.Series, input_tags: InputTags) -> Encoder:
    if column.name in input_tags.raw_columns:
        return _raw
    to_numbers = None if column.name in input_tags.categorical else number_reader(column)
    if to_numbers is not None:
        # A column with no values at all breaks some estimators that otherwise accept NaN.
        keeps_nan = input_tags.allow_nan and column.notna().any()
        fill = np.nan if keeps_nan else _median(to_numbers(column))
        return partial(_numbers, to_numbers, fill, input_tags.allow_inf)
    if input_tags.text == "string":
        return _strings
    levels = _levels(column)
    if input_tags.text == "category" or (input_tags.categories and column.dtype == "category"):
        return partial(_categories, levels)
    if input_tags.text == "ordinal":
        return partial(_codes, levels, np.nan if input_tags.allow_nan else -1)
    counts = np.bincount(recode(column, levels) + 1, minlength=len(levels) + 1)[1:]
    most_frequent = np.argsort(-counts, kind="stable")[:_MAX_ONE_HOT_LEVELS]
    return partial(_one_hot, levels[np.sort(most_frequent)])


def _names(columns: list[Hashable], plain: bool) -> dict[Hashable, str]:
    """A distinct string for each column. ``plain`` ones lack the characters boosters refuse."""
    names = {name: str(name) for name in columns}
    if plain:
        names = {name: re.sub(r'[][<{}:,"\s]', "_", text) for name, text in names.items()}
    if len(set(names.values())) == len(names):
        return names
    return {name: f"{text}_{position}" for position, (name, text) in enumerate(names.items())}


def _levels(column: pd.Series) -> pd.Index:
    """The texts of the values that occur, in the order of the user's categories or else sorted."""
    if column.dtype == "category":
        return texts_of(column.cat.remove_unused_categories().cat.categories).unique()
    texts: list[str] = texts_of(column.dropna().unique()).tolist()
    return pd.Index(sorted(texts), dtype=object).unique()


def _median(values: Array) -> float:
    known = values[np.isfinite(values)]
    known = known[:: 1 + len(known) // _ROWS_FOR_MEDIAN]
    return float(np.median(known)) if len(known) else 0.0


def _fill_matrix(X: Table, fill: Array) -> Table:
    if not sparse.issparse(X):
        return np.where(np.isfinite(X), X, fill.astype(X.dtype))
    X = X.copy()
    X.data[~np.isfinite(X.data)] = 0
    return X


def _is_view(encoded: Encoded, column: pd.Series) -> bool:
    if not (isinstance(encoded, np.ndarray) and isinstance(column.dtype, np.dtype)):
        return False
    return bool(np.may_share_memory(encoded, column.to_numpy()))


# The encoders. Saved stacks hold them, with their first arguments bound by position.


def _numbers(
    read: Callable[[pd.Series], Array], fill: float, allow_inf: bool, column: pd.Series
) -> Array:
    values = read(column)
    if allow_inf or (known := np.isfinite(values)).all():
        return values
    return np.where(known, values, fill)


def _plain_numbers(column: pd.Series) -> Array:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return column.to_numpy()
    return column.to_numpy(np.float64, na_value=np.nan)


def _days(durations: pd.Series) -> Array:
    return (pd.to_timedelta(durations) / _DAY).to_numpy(np.float64)


def _days_since(start: pd.Timestamp, dates: pd.Series) -> Array:
    return _days(as_times(dates) - start)


def _raw(column: pd.Series) -> pd.Series:
    return column.astype(object).fillna("")


def _strings(column: pd.Series) -> Encoded:
    levels = _levels(column).insert(0, "").unique()  # A missing value is the empty string.
    return pd.Categorical.from_codes(np.maximum(recode(column, levels), 0), levels)


def _categories(levels: pd.Index, column: pd.Series) -> Encoded:
    # Every table gets the same numbered levels, so no library has to match them up by name.
    return pd.Categorical.from_codes(recode(column, levels), pd.Index(np.arange(len(levels) or 1)))


def _codes(levels: pd.Index, missing: float, column: pd.Series) -> Array:
    codes = recode(column, levels)
    return np.where(codes < 0, missing, codes)


def _one_hot(levels: pd.Index, column: pd.Series) -> Array:
    return np.asarray(recode(column, levels)[:, None] == np.arange(len(levels)), np.float32)
