"""The default recipe's transformers, for use in any scikit-learn pipeline.

They are made to be chained in this order, and any of them may be skipped but the first:

1. `TableCleaner` turns a raw table into a *clean frame*, of numbers and numbered categories.
2. `RatioFeatures` and `TargetMeanEncoder` add columns to a clean frame. Boosters can take it then.
3. `FeatureScaler` turns a clean frame into a matrix for linear models, kernels and networks.
4. `ImportanceScaler` rescales that matrix.

`OneHotImputer` and `LogIfSkewed` stand alone. A ``probe`` is a small tree model that a
transformer fits to choose among columns. It must be a classifier if the target is classes, and
take missing values if the table has any.

Examples
--------
>>> from sklearn.linear_model import Ridge
>>> from sklearn.pipeline import make_pipeline
>>> from sklearn.tree import DecisionTreeRegressor
>>> X = pd.DataFrame({"shop": [f"s{k % 20}" for k in range(200)], "area": np.arange(200.0)})
>>> y = np.arange(200) % 20 + X["area"] / 10
>>> probe = DecisionTreeRegressor(max_depth=3, random_state=0)
>>> encoder = TargetMeanEncoder(probe, smooth=1, random_state=0)
>>> model = make_pipeline(TableCleaner(), encoder, FeatureScaler(), Ridge())
>>> model.fit(X, y).score(X, y) > 0.95
True
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin, is_classifier

from kstack._typing import Array, Rows, Table
from kstack.data.dates import as_times
from kstack.data.ids import factorize_texts
from kstack.members.introspection import clone
from kstack.members.preprocessing import InputTags, is_text, learn_preparation

__all__ = [
    "FeatureScaler",
    "ImportanceScaler",
    "LogIfSkewed",
    "OneHotImputer",
    "RatioFeatures",
    "TableCleaner",
    "TargetMeanEncoder",
]

#: Text with no more levels than this is a plain category.
_FEW_LEVELS = 32
#: Values are clipped to this size, since trees and networks work in float32.
_MAX_VALUE = 1e30
#: Rarer classes are taken as one, since each class costs a tree or a column.
_MAX_CLASSES = 8
#: The rows that a probe's feature importances are found on.
_IMPORTANCE_ROWS = 5000

# TableCleaner
_SEPARATORS = "/_-. "
_MAX_PIECES = 5

# RatioFeatures
_MAX_RATIO_COLUMNS = 8
#: A column with no more values than this is hardly a quantity.
_FEW_VALUES = 10

# TargetMeanEncoder
_N_FOLDS = 5
#: A level with more rows than this gets its plain mean. One row's label hardly shows in it,
#: whereas trees would pick up the differences between its cross-fitted means.
_MAX_ROWS_TO_CROSS_FIT = 100
_SEARCH_ROWS = 100_000
_MAX_COLUMNS_TO_PAIR = 16
#: The z-score that a column or a pair needs to be encoded.
_Z_THRESHOLD = 3

# FeatureScaler
#: Scaled features are clipped here, so that one extreme test row cannot throw a model.
_MAX_DEVIATIONS = 5
#: A level needs this many rows to get a one-hot column.
_MIN_ROWS_PER_LEVEL = 5
_SCALER_ROWS = 50_000
_BLOCK_ROWS = 50_000

#: From a column to its parts, by name.
_Splitter: TypeAlias = Callable[[pd.Series], dict[str, Array]]
#: The names of the one or two columns whose values are encoded together.
_Key: TypeAlias = tuple[str, ...]


class _Transformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer."""


class TableCleaner(_Transformer):
    """Turn a frame or an array into a frame of numbers and numbered categories.

    A date becomes a number of days, and adds its month, day, day of the week and hour where those
    vary. Text of a regular shape, such as ``B/12/P``, adds those of its pieces that repeat, and is
    itself dropped if it seldom repeats. Infinite values become missing.

    Examples
    --------
    >>> X = pd.DataFrame({"sold": ["2024-02-29", "2024-03-02"], "colour": ["red", "blue"]})
    >>> TableCleaner().fit_transform(X)
       sold colour  sold month  sold day  sold day_of_week
    0   0.0      1         2.0      29.0               3.0
    1   2.0      0         3.0       2.0               5.0
    """

    def fit(self, X: Table, y: object = None) -> Self:
        """Learn each column's type, its parts and its categories."""
        X = _with_text_names(X)
        # Numeric columns go as one block, since a wide table has too many to take one by one.
        self.numeric_ = X.columns[[dtype.kind in "biuf" for dtype in X.dtypes]]
        others = X.columns.drop(self.numeric_)
        self.splitters_ = {name: split for name in others if (split := _find_splitter(X[name]))}
        self.dropped_ = [name for name in self.splitters_ if _seldom_repeats(X[name])]
        rest = self._with_parts(X).drop(columns=self.numeric_)
        self.preparation_ = learn_preparation(rest, InputTags("category", allow_nan=True))
        return self

    def transform(self, X: Table) -> pd.DataFrame:
        """The clean frame. A category that `fit` did not see is missing."""
        X = self._with_parts(_with_text_names(X))
        rest = self.preparation_(X.drop(columns=self.numeric_))
        values = X[self.numeric_].to_numpy(np.float64, na_value=np.nan, copy=True)
        values[np.isinf(values)] = np.nan
        numeric = pd.DataFrame(_clipped(values), X.index, self.numeric_, copy=False)
        return pd.DataFrame(pd.concat([numeric, rest], axis=1), columns=X.columns)

    def _with_parts(self, X: pd.DataFrame) -> pd.DataFrame:
        parts = {
            f"{name} {part}": values
            for name, split in self.splitters_.items()
            for part, values in split(X[name]).items()
        }
        return _with_columns(X.drop(columns=self.dropped_), parts)


class RatioFeatures(_Transformer):
    """Add the most useful ratios, sums and differences of a clean frame's numeric columns.

    Each column is first divided by its standard deviation. Ratios are only of columns that are
    never negative, and are given as angles, which keeps them finite.

    Parameters
    ----------
    probe : classifier or regressor
        A small tree model, whose ``feature_importances_`` choose among the candidates.
    most : int, default=12
        The most columns to add.
    random_state : int, optional
        Picks the rows that the probe is fitted on.

    Attributes
    ----------
    formulas_ : list of (str, str, str)
        Each new column, as a column, one of ``+``, ``-`` and ``/``, and another column.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> X = pd.DataFrame(np.random.RandomState(0).rand(200, 2) + 1, columns=["price", "area"])
    >>> ratios = RatioFeatures(DecisionTreeRegressor(max_depth=3), most=1, random_state=0)
    >>> ratios.fit(X, X["price"] / X["area"]).formulas_
    [('price', '/', 'area')]
    """

    def __init__(
        self, probe: BaseEstimator, most: int = 12, random_state: int | None = None
    ) -> None:
        self.probe = probe
        self.most = most
        self.random_state = random_state

    def fit(self, X: pd.DataFrame, y: ArrayLike) -> Self:
        """Choose the columns to add."""
        seed = self.random_state
        rows = sample_rows(len(X), _IMPORTANCE_ROWS, seed)
        X, y = X.iloc[rows], np.asarray(y)[rows]
        table, numeric = X.to_numpy(np.float64), X.drop(columns=_categorical_names(X))
        names = [str(name) for name, column in numeric.items() if column.nunique() > _FEW_VALUES]
        if len(names) > _MAX_RATIO_COLUMNS:
            importances = pd.Series(_importances(self.probe, table, y, seed), X.columns)
            names = list(importances[names].nlargest(_MAX_RATIO_COLUMNS).index)
        self.scales_ = {name: float(X[name].astype(np.float64).std()) for name in names}
        self.formulas_: list[tuple[str, str, str]] = []
        for a, b in combinations(names, 2):
            self.formulas_ += [(a, "+", b), (a, "-", b)]
            if min(X[a].min(), X[b].min()) >= 0:
                self.formulas_.append((a, "/", b))
        if len(self.formulas_) > self.most:
            table = np.column_stack([table, *self._new_columns(X).values()])
            importances = pd.Series(_importances(self.probe, table, y, seed)[X.shape[1] :])
            self.formulas_ = [self.formulas_[k] for k in importances.nlargest(self.most).index]
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """The frame, with the new columns at its end."""
        return _with_columns(X, self._new_columns(X))

    def _new_columns(self, X: pd.DataFrame) -> dict[str, Array]:
        # The angle is in the same order as the ratio, and is defined where the divisor is zero.
        operations: dict[str, np.ufunc] = {"+": np.add, "-": np.subtract, "/": np.arctan2}
        scaled = {name: X[name].to_numpy(np.float64) / std for name, std in self.scales_.items()}
        return {
            repr((a, symbol, b)): _clipped(operations[symbol](scaled[a], scaled[b]))
            for a, symbol, b in self.formulas_
        }


class TargetMeanEncoder(_Transformer):
    """Add the mean target of each level, and how often the level occurs, to a clean frame.

    It encodes categories with many levels, and searches for whole-number columns and pairs of
    columns that act as categories. The means are of the standardised target; with more than two
    classes there is one for each class, and at most eight. A column with at least 32 levels also
    gets their counts.

    Parameters
    ----------
    probe : classifier or regressor
        A small tree model. A whole-number column or a pair of columns is encoded if rows that
        share its value also share the probe's residuals.
    search : int, default=36
        The most columns of means to add for whole numbers and pairs. 0 encodes only categories.
    smooth : float, default=10
        Each level is given this many more rows, at the overall mean.
    few_levels : int, default=10
        A category with no more levels than this stays as it is. Any other is replaced.
    random_state : int, optional
        Splits the rows for cross-fitting, and picks those to search on.

    Notes
    -----
    As in scikit-learn's ``TargetEncoder``, ``fit_transform`` cross-fits the training rows, so it
    differs from ``fit`` followed by ``transform``.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> X = pd.DataFrame({"shop": pd.Categorical([0, 0, 1, 1])})
    >>> encoder = TargetMeanEncoder(DecisionTreeRegressor(), smooth=2, few_levels=1)
    >>> encoder.fit(X, [10, 10, 30, 30]).transform(X)["mean 0 by shop"].tolist()
    [-0.5, -0.5, 0.5, 0.5]
    """

    def __init__(
        self,
        probe: BaseEstimator,
        search: int = 36,
        smooth: float = 10,
        few_levels: int = 10,
        random_state: int | None = None,
    ) -> None:
        self.probe = probe
        self.search = search
        self.smooth = smooth
        self.few_levels = few_levels
        self.random_state = random_state

    def fit(self, X: pd.DataFrame, y: ArrayLike) -> Self:
        """Choose the columns to encode, and learn their means."""
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: pd.DataFrame, y: ArrayLike) -> pd.DataFrame:
        """Fit, and encode each row by the means of other rows."""
        target = np.asarray(y)
        Y = target_matrix(_probe_target(self.probe, target), is_classifier(self.probe))
        Y = Y - Y.mean(axis=0)
        Y /= Y.std() or 1
        folds = sample_rows(len(X), len(X), self.random_state) % _N_FOLDS
        self.tables_: dict[_Key, tuple[_Levels, Array]] = {}
        encoded: dict[_Key, Array] = {}

        def encode(key: _Key) -> None:
            levels, codes = _Levels.of(X, key)
            table, encoded[key] = _target_means(codes, Y, folds, self.smooth)
            self.tables_[key] = levels, table

        categorical = _categorical_names(X)
        self.replaced_ = [name for name in categorical if X[name].nunique() > self.few_levels]
        for name in self.replaced_:
            encode((name,))
        if max_keys := self.search // Y.shape[1]:
            rows = sample_rows(len(X), _SEARCH_ROWS, self.random_state)
            means = {key[0]: values[rows, 0] for key, values in encoded.items()}
            for key in self._search_keys(X.iloc[rows], means, target[rows], Y[rows])[:max_keys]:
                encode(key)
        return self._with_encodings(X, encoded)

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        """Encode new rows. A level that `fit` did not see gets the overall mean, which is 0."""
        encoded = {key: table[levels.codes(X)] for key, (levels, table) in self.tables_.items()}
        return self._with_encodings(X, encoded)

    def _search_keys(
        self, X: pd.DataFrame, means: Mapping[str, Array], y: Array, Y: Array
    ) -> list[_Key]:
        """The whole-number columns and the pairs that explain the probe's residuals, best first."""
        categorical = _categorical_names(X)
        codes = {
            str(name): pd.factorize(column, use_na_sentinel=False)[0]
            for name, column in X.items()
            if name in categorical or _repeats_whole_numbers(column)
        }
        strongest = sorted(codes, key=lambda name: -_z_score(codes[name], Y, self.smooth))
        keys: list[_Key] = [(name,) for name in codes if name not in categorical]
        keys += combinations(strongest[:_MAX_COLUMNS_TO_PAIR], 2)
        if not keys:
            return []
        table = np.column_stack([means.get(str(name), column) for name, column in X.items()])
        residuals = _residuals(self.probe, table, y)
        z_scores = {}
        for key in keys:
            key_codes = pd.factorize(_joint_codes([codes[name] for name in key]))[0]
            z_scores[key] = _z_score(key_codes, residuals, self.smooth)
        significant = [key for key in keys if z_scores[key] > _Z_THRESHOLD]
        return sorted(significant, key=lambda key: -z_scores[key])

    def _with_encodings(self, X: pd.DataFrame, encoded: Mapping[_Key, Array]) -> pd.DataFrame:
        columns: dict[str, Array] = {}
        for key, values in encoded.items():
            name = " and ".join(key)
            columns |= {f"mean {k} by {name}": mean for k, mean in enumerate(values.T[:-1])}
            _, table = self.tables_[key]
            if len(key) == 1 and len(table) > _FEW_LEVELS:
                columns[f"count by {name}"] = values[:, -1]
        return _with_columns(X.drop(columns=self.replaced_), columns)


class FeatureScaler(_Transformer):
    """Turn a clean frame into a float32 matrix of standardised numbers and one-hot categories.

    A long-tailed column first goes through ``arcsinh``, and all are clipped at five standard
    deviations. Missing values get the median, and a column that marks them. Each category gets
    one-hot columns for up to 32 of its commonest levels.

    Parameters
    ----------
    splines : int, default=0
        Each number also gets this many ramps between its quantiles: a linear spline basis.

    Examples
    --------
    >>> X = pd.DataFrame({"age": [20, np.nan, 40], "member": pd.Categorical([0, 1, 1])})
    >>> FeatureScaler().fit_transform(X).round(1)  # The age, whether it is missing, and member.
    array([[-1.2,  0. ,  0. ],
           [ 0. ,  1. ,  1. ],
           [ 1.2,  0. ,  1. ]], dtype=float32)
    """

    def __init__(self, splines: int = 0) -> None:
        self.splines = splines

    def fit(self, X: pd.DataFrame, y: object = None) -> Self:
        """Learn the scales, the knots and the common levels, on up to 50,000 rows."""
        X = X.iloc[:: 1 + len(X) // _SCALER_ROWS]
        self.levels_ = {name: _common_levels(X[name].cat.codes) for name in _categorical_names(X)}
        numbers = self._numeric_values(X)
        self.has_missing_ = np.isnan(numbers).any(axis=0)
        self.medians_ = _medians(numbers, default=0)
        numbers = np.where(np.isnan(numbers), self.medians_, numbers)
        # arcsinh is about linear within this distance of zero, and logarithmic beyond it.
        self.widths_ = _medians(np.where(numbers == 0, np.nan, np.abs(numbers)), default=1) / 4
        self.long_tailed_ = _skew(np.arcsinh(numbers / self.widths_)) < _skew(numbers) - 0.5
        numbers = self._compress_tails(numbers)
        self.means_ = numbers.mean(axis=0)
        self.deviations_ = np.where(np.ptp(numbers, axis=0) > 0, numbers.std(axis=0), np.inf)
        quantiles = np.quantile(numbers, np.linspace(0, 1, self.splines + 1), axis=0).T
        knots_by_column = enumerate(map(np.unique, quantiles))
        self.knots_ = {column: knots for column, knots in knots_by_column if len(knots) > 2}
        return self

    def transform(self, X: pd.DataFrame) -> Array:
        """The numbers, the marks for missing values, the splines and the one-hot columns."""
        blocks = (X.iloc[start : start + _BLOCK_ROWS] for start in range(0, len(X), _BLOCK_ROWS))
        return np.vstack([self._transform_block(block) for block in blocks])

    def _transform_block(self, X: pd.DataFrame) -> Array:
        numbers = self._numeric_values(X)
        missing = np.isnan(numbers)
        numbers = self._compress_tails(np.where(missing, self.medians_, numbers))
        scaled = (numbers - self.means_) / self.deviations_
        scaled = np.clip(scaled, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        ramps = [
            np.clip((numbers[:, [column]] - knots[:-1]) / np.diff(knots), 0, 1) - 0.5
            for column, knots in self.knots_.items()
        ]
        one_hot = [
            X[name].cat.codes.to_numpy()[:, None] == levels for name, levels in self.levels_.items()
        ]
        columns = [scaled, missing[:, self.has_missing_], *ramps, *one_hot]
        return np.hstack(columns, dtype=np.float32)

    def _numeric_values(self, X: pd.DataFrame) -> Array:
        return X.drop(columns=list(self.levels_)).to_numpy(np.float64)

    def _compress_tails(self, numbers: Array) -> Array:
        return np.where(self.long_tailed_, np.arcsinh(numbers / self.widths_), numbers)


class ImportanceScaler(_Transformer):
    """Scale a matrix's columns by their importance, so that a smooth model heeds the rest less.

    Parameters
    ----------
    probe : classifier or regressor
        A small tree model. Each column is multiplied by a power of its ``feature_importances_``.
    power : float, default=0.5
        0 changes nothing, and larger values favour the important columns more.
    random_state : int, optional
        Picks the rows that the probe is fitted on.

    Attributes
    ----------
    factors_ : ndarray of shape (n_features,)
        What each column is multiplied by. Their mean square is one.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> X = np.random.RandomState(0).randn(100, 4)
    >>> ImportanceScaler(DecisionTreeRegressor(max_depth=2)).fit(X, X[:, 1]).factors_
    array([0., 2., 0., 0.], dtype=float32)
    """

    def __init__(
        self, probe: BaseEstimator, power: float = 0.5, random_state: int | None = None
    ) -> None:
        self.probe = probe
        self.power = power
        self.random_state = random_state

    def fit(self, X: Array, y: ArrayLike) -> Self:
        """Learn a factor for each column."""
        importances = _importances(self.probe, X, np.asarray(y), self.random_state)
        factors = importances**self.power if importances.any() else np.ones_like(importances)
        self.factors_ = (factors / np.sqrt(np.mean(factors**2))).astype(np.float32)
        return self

    def transform(self, X: Array) -> Array:
        """Multiply each column by its factor."""
        return np.asarray(X * self.factors_)


class LogIfSkewed(_Transformer):
    """Take the logarithm of a target if it is positive and skewed, and its logarithm is not.

    Pass it to ``TransformedTargetRegressor`` as ``transformer``, with ``check_inverse=False``.
    After a logarithm, predictions are capped at 1.5 times the largest training target.

    Attributes
    ----------
    log_ : bool
        Whether it takes the logarithm. Otherwise it changes nothing.

    Examples
    --------
    >>> prices = 10.0 ** np.array([[1], [2], [3], [4], [5]])
    >>> LogIfSkewed().fit(prices).log_, LogIfSkewed().fit(np.log(prices)).log_
    (True, False)
    """

    def fit(self, X: Array, y: object = None) -> Self:
        """Decide from ``X``, which is the target as one column."""
        self.log_ = bool(X.min() > 0 and _skew(np.log(X)) < 0.5 and _skew(X) > 1)
        # A linear model that extrapolates would explode when its logarithm is undone.
        self.cap_ = self.transform(X).max() + np.log(1.5)
        return self

    def transform(self, X: Array) -> Array:
        """The target on the scale to learn on."""
        return np.log(X) if self.log_ else X

    def inverse_transform(self, X: Array) -> Array:
        """Predictions on the target's scale."""
        return np.exp(np.minimum(X, self.cap_)) if self.log_ else X


class OneHotImputer(_Transformer):
    """One-hot encode text and fill in missing values, as kstack does for a bare linear model.

    It takes a frame, an array or a sparse matrix, which stays sparse.

    Examples
    --------
    >>> X = pd.DataFrame({"age": [20, np.nan, 40], "city": ["Oslo", "Rome", "Lima"]})
    >>> OneHotImputer().fit_transform(X)
        age  city=0  city=1  city=2
    0  20.0     0.0     1.0     0.0
    1  30.0     0.0     0.0     1.0
    2  40.0     1.0     0.0     0.0
    """

    def fit(self, X: Table, y: object = None) -> Self:
        """Learn the categories, and the values to fill in."""
        self.preparation_ = learn_preparation(X, InputTags("onehot", allow_nan=False))
        return self

    def transform(self, X: Table) -> Table:
        """A table of numbers with none missing."""
        return self.preparation_(X)


# Shared with the rest of the recipe.


def is_id(column: pd.Series) -> bool:
    """Whether a column counts or names the rows, with no piece that a model could learn from."""
    if column.dtype.kind in "iu":
        span = float(column.max()) - float(column.min()) if column.count() else np.inf
        return len(column) / 2 < span < 2 * len(column) and column.is_unique
    return _seldom_repeats(column) and _find_splitter(column) is None


def sample_rows(n_rows: int, size: int, seed: int | None) -> Rows:
    """Up to ``size`` rows, in random order."""
    return np.random.default_rng(seed).choice(n_rows, min(size, n_rows), replace=False)


def target_matrix(y: Array, classes: bool) -> Array:
    """Values as one column, or classes as one-hot columns. Two classes need only one."""
    if not classes:
        return np.asarray(y, np.float64)[:, None]
    labels = np.unique(y)
    if len(labels) == 2:
        labels = labels[1:]
    return np.asarray(y[:, None] == labels, np.float64)


# Clean frames.


def _with_text_names(X: Table) -> pd.DataFrame:
    """A frame whose column names are distinct strings."""
    frame = pd.DataFrame(X)
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        names = [f"{name} {position}" for position, name in enumerate(names)]
    return frame.set_axis(pd.Index(names, dtype=object), axis=1)


def _with_columns(frame: pd.DataFrame, columns: Mapping[str, Array]) -> pd.DataFrame:
    """``frame`` and more columns, renamed where they would clash."""
    named: dict[Hashable, Array] = {}
    for name, values in columns.items():
        while name in frame.columns or name in named:
            name += "_"
        named[name] = values
    return pd.concat([frame, pd.DataFrame(named, index=frame.index)], axis=1) if named else frame


def _categorical_names(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name, dtype in frame.dtypes.items() if dtype == "category"]


def _clipped(values: Array) -> Array:
    return np.asarray(np.clip(values, -_MAX_VALUE, _MAX_VALUE))


# Splitting dates and text.


def _seldom_repeats(column: pd.Series) -> bool:
    return is_text(column) and column.nunique() > max(len(column) / 2, _FEW_LEVELS / 2)


def _find_splitter(column: pd.Series) -> _Splitter | None:
    """How to split a column into useful parts, if it has any."""
    if is_text(column):
        return _find_text_splitter(column)
    if not pd.api.types.infer_dtype(column).startswith(("date", "period", "string")):
        return None
    parts = _calendar(("month", "day", "day_of_week", "hour"), column)
    return partial(_calendar, [unit for unit in parts if pd.Series(parts[unit]).nunique() > 1])


def _find_text_splitter(column: pd.Series) -> _Splitter | None:
    """Split at the first separator that nearly all values hold equally often."""
    if column.nunique() <= _FEW_LEVELS:
        return None
    texts = factorize_texts(column)[1]
    for separator in _SEPARATORS:
        counts = texts.str.count(re.escape(separator))
        usual = int(counts.median())
        if 0 < usual < _MAX_PIECES and (counts == usual).mean() > 0.9:
            pieces = _pieces(separator, dict.fromkeys(range(usual + 1), False), column)
            is_numeric = {}
            for position, values in enumerate(pieces.values()):
                piece: pd.Series = pd.Series(values).dropna()
                if 1 < piece.nunique() <= len(column) / 2:
                    is_numeric[position] = bool(piece.str.isdecimal().mean() > 0.99)
            return partial(_pieces, separator, is_numeric) if is_numeric else None
    return None


def _calendar(units: Sequence[str], column: pd.Series) -> dict[str, Array]:
    """Some parts of each date, such as its month."""
    dates = as_times(column).dt
    return {unit: getattr(dates, unit).to_numpy(np.float64) for unit in units}


def _pieces(separator: str, is_numeric: Mapping[int, bool], column: pd.Series) -> dict[str, Array]:
    """The pieces of each text at the positions in ``is_numeric``, as numbers where it says so."""
    codes, texts = factorize_texts(column)
    # The last entry is for missing values, whose code is -1.
    split: list[list[str]] = [*(text.split(separator) for text in texts), []]
    pieces = {}
    for position, numeric in is_numeric.items():
        piece = pd.Series([parts[position] if position < len(parts) else None for parts in split])
        if numeric:
            values = pd.to_numeric(piece, errors="coerce").to_numpy(np.float64)
        else:
            values = piece.to_numpy(object)
        pieces[f"piece {position}"] = values[codes]
    return pieces


# Fitting the probe.


def _probe_target(probe: BaseEstimator, y: Array) -> Array:
    """Values as they are, or classes numbered from the commonest, with the rarest merged."""
    if not is_classifier(probe):
        return np.asarray(y, np.float64)
    codes = pd.factorize(np.asarray(y))[0]
    ranks = np.argsort(-np.bincount(codes), kind="stable").argsort()
    return np.asarray(np.minimum(ranks, _MAX_CLASSES - 1)[codes])


def _importances(probe: BaseEstimator, X: Array, y: Array, seed: int | None) -> Array:
    """The probe's feature importances, on a sample of the rows."""
    rows = sample_rows(len(X), _IMPORTANCE_ROWS, seed)
    fitted = clone(probe).fit(X[rows], _probe_target(probe, y[rows]))
    return np.asarray(fitted.feature_importances_, np.float64)


def _residuals(probe: BaseEstimator, X: Array, y: Array) -> Array:
    """The probe's in-sample residuals, in the columns of `target_matrix`."""
    y, classes = _probe_target(probe, y), is_classifier(probe)
    fitted, Y = clone(probe).fit(X, y), target_matrix(y, classes)
    y_pred = fitted.predict_proba(X) if classes else fitted.predict(X)[:, None]
    return np.asarray(Y - y_pred[:, -Y.shape[1] :])


# Target encoding.


@dataclass(frozen=True)
class _Levels:
    """The values of one or two columns, and the combinations of them, in the training rows."""

    values: dict[str, pd.Index]
    combinations: pd.Index

    @classmethod
    def of(cls, X: pd.DataFrame, key: _Key) -> tuple["_Levels", Rows]:
        """The levels of some columns, and each row's code among them."""
        column_codes, values = [], {}
        for name in key:
            codes, seen = pd.factorize(np.asarray(X[name], np.float64), use_na_sentinel=False)
            column_codes.append(codes)
            values[name] = pd.Index(seen)
        codes, seen = pd.factorize(_joint_codes(column_codes))
        return cls(values, pd.Index(seen)), codes

    def codes(self, X: pd.DataFrame) -> Rows:
        """Each row's code, or -1 for a new combination."""
        column_codes = [
            seen.get_indexer(pd.Index(np.asarray(X[name], np.float64)))
            for name, seen in self.values.items()
        ]
        return self.combinations.get_indexer(pd.Index(_joint_codes(column_codes)))


def _joint_codes(codes: Sequence[Rows]) -> Array:
    """One integer for each row, from its codes in one or two columns."""
    return codes[0] if len(codes) == 1 else codes[0].astype(np.int64) * 2**32 + codes[1]


def _repeats_whole_numbers(column: pd.Series) -> bool:
    values = column.to_numpy()
    return not (values % 1 > 0).any() and 2 < column.nunique() < len(column) / 3


def _target_means(codes: Rows, Y: Array, folds: Rows, smooth: float) -> tuple[Array, Array]:
    """The means and the count of each level, and those of each row from the other folds.

    ``Y`` is centred, so the first ends in a row of zeros for the levels that are new.
    """
    cells, size = codes * _N_FOLDS + folds, (codes.max() + 1) * _N_FOLDS
    # Both are levels by folds by columns.
    fold_counts = np.bincount(cells, minlength=size).reshape(-1, _N_FOLDS, 1)
    fold_sums = np.stack([np.bincount(cells, y, size).reshape(-1, _N_FOLDS) for y in Y.T], axis=2)
    counts, sums = fold_counts.sum(axis=1), fold_sums.sum(axis=1)
    means = sums / (counts + smooth)
    out_of_fold = (sums[:, None] - fold_sums) / (counts[:, None] - fold_counts + smooth)
    is_common = counts[:, None] > _MAX_ROWS_TO_CROSS_FIT
    row_means = np.where(is_common, means[:, None], out_of_fold)[codes, folds]
    table = np.pad(np.hstack([means, counts], dtype=np.float32), ((0, 1), (0, 0)))
    # A training row does not count itself, since a test row cannot.
    return table, np.hstack([row_means, counts[codes] - 1], dtype=np.float32)


def _z_score(codes: Rows, residuals: Array, smooth: float) -> float:
    """How alike the residuals of rows with the same code are, in standard errors above chance."""
    level_weights = 1 / (np.bincount(codes) + smooth)
    products = variance = 0.0
    for residual in residuals.T / (residuals.std() or 1):
        square = residual * residual
        sums, squares, fourths = (np.bincount(codes, x) for x in (residual, square, square**2))
        # The sum over all pairs of rows in a level of their product, and its variance by chance.
        products += level_weights @ (sums**2 - squares)
        variance += 2 * level_weights**2 @ (squares**2 - fourths)
    return products / variance**0.5 if variance > 0 else 0.0


# Scaling.


def _common_levels(codes: pd.Series) -> Array:
    """The codes that get a one-hot column. Two levels need only one."""
    counts = codes.value_counts()
    if len(counts) == 2:
        return counts.index[:1].to_numpy()
    n_common = max(np.count_nonzero(counts >= _MIN_ROWS_PER_LEVEL), 1)
    return counts.index[: min(n_common, _FEW_LEVELS)].to_numpy()


def _medians(numbers: Array, default: float) -> Array:
    """Each column's median, or ``default`` where all of it is missing."""
    return np.asarray(np.nanmedian(np.where(np.isnan(numbers).all(axis=0), default, numbers), 0))


def _skew(numbers: Array) -> Array:
    """Each column's absolute skewness."""
    centred = numbers - numbers.mean(axis=0)
    cubed_deviations = np.maximum(centred.std(axis=0) ** 3, 1e-300)
    return np.asarray(np.abs((centred * centred * centred).mean(axis=0)) / cubed_deviations)
