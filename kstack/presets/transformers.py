"""The default recipe's transformers, which any pipeline may use."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin, is_classifier

from kstack._typing import Array, Rows, Table
from kstack.data.dates import as_times
from kstack.data.ids import text_of
from kstack.members.introspection import clone
from kstack.members.preprocessing import InputTags, is_text, learn_preparation

#: Rarer classes are taken as one, since each class costs a tree or a column.
_MOST_CLASSES = 8
_ROWS_FOR_GAINS = 5000


def some_rows(n_rows: int, most: int, seed: int | None) -> Rows:
    """Up to ``most`` rows, in random order."""
    return np.random.default_rng(seed).choice(n_rows, min(most, n_rows), replace=False)


def simplified(probe: Any, y: Array) -> Array:
    """Values as they are, and classes numbered from the most frequent."""
    if not is_classifier(probe):
        return np.asarray(y, np.float64)
    codes = pd.factorize(np.asarray(y))[0]
    ranks = np.argsort(-np.bincount(codes), kind="stable").argsort()
    return np.asarray(np.minimum(ranks, _MOST_CLASSES - 1)[codes])


def as_columns(y: Array, classes: bool) -> Array:
    """Values in a column, or an indicator for each class. Two classes need only one."""
    if not classes:
        return np.asarray(y, np.float64)[:, None]
    labels = np.unique(y)
    return np.asarray(y[:, None] == labels[int(len(labels) == 2) :], np.float64)


def gains(probe: Any, X: Array, y: Array, seed: int | None) -> Array:
    """How much the scout relies on each column."""
    rows = some_rows(len(X), _ROWS_FOR_GAINS, seed)
    fitted = clone(probe).fit(X[rows], simplified(probe, y[rows]))
    return np.asarray(fitted.feature_importances_, np.float64)


def residuals(probe: Any, X: Array, y: Array) -> Array:
    """What the scout leaves unexplained in the rows that it is fitted on, as columns."""
    y, classes = simplified(probe, y), is_classifier(probe)
    fitted, wanted = clone(probe).fit(X, y), as_columns(y, classes)
    y_pred = fitted.predict_proba(X) if classes else fitted.predict(X)[:, None]
    return np.asarray(wanted - y_pred[:, -wanted.shape[1] :])


#: Text with no more levels than this is a plain category.
FEW_LEVELS = 32
_SEPARATORS = "/_-. "
_MOST_PIECES = 5
#: Trees and networks work in float32.
_LARGEST = 1e30

Reader = Callable[[pd.Series], dict[str, Any]]


class Step(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer."""


class TableCleaner(Step):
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
        self.preparation_ = learn_preparation(rest, InputTags("category", allow_nan=True))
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


_ROWS = 5000
_MOST_FOR_RATIOS = 8
#: A column with no more values than this is hardly a quantity.
_FEW_VALUES = 10


class RatioFeatures(Step):
    """Add the most useful ratios, sums and differences of a tidy frame's numeric columns.

    Parameters
    ----------
    scout : classifier or regressor
        A small booster, whose ``feature_importances_`` choose among the candidates.
    most : int, default=12
        The most columns to add.
    random_state : int, optional
    """

    def __init__(self, probe: Any, most: int = 12, random_state: int | None = None) -> None:
        self.probe = probe
        self.most = most
        self.random_state = random_state

    def fit(self, X: pd.DataFrame, y: Array) -> Self:
        rows = some_rows(len(X), _ROWS, self.random_state)
        X, y = X.iloc[rows], np.asarray(y)[rows]
        table, numbers = X.to_numpy(np.float64), X.drop(columns=categories_of(X))
        names = [str(name) for name, column in numbers.items() if column.nunique() > _FEW_VALUES]
        if len(names) > _MOST_FOR_RATIOS:
            used = pd.Series(gains(self.probe, table, y, self.random_state), X.columns)
            names = list(used[names].nlargest(_MOST_FOR_RATIOS).index)
        self.scales_ = {name: float(X[name].astype(np.float64).std()) for name in names}
        self.formulas_ = [
            (a, sign, b)
            for a, b in combinations(names, 2)
            for sign in ("+-/" if min(X[a].min(), X[b].min()) >= 0 else "+-")
        ]
        if len(self.formulas_) > self.most:
            table = np.column_stack([table, *self._columns(X).values()])
            used = pd.Series(gains(self.probe, table, y, self.random_state)[X.shape[1] :])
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


_PARTS = 5
#: A level with more rows than this gets its plain mean. One row's label hardly shows in it,
#: whereas trees would pick up the differences between its cross-fitted means.
_COMMON = 100
_ROWS_TO_SEARCH = 100_000
_MOST_TO_PAIR = 16
#: How many standard errors of agreement a column or a pair must show.
_EVIDENCE = 3

Key = tuple[str, ...]


class TargetMeanEncoder(Step):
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
        probe: Any,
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

    def fit(self, X: pd.DataFrame, y: Array) -> Self:
        self.fit_transform(X, y)
        return self

    def fit_transform(self, X: pd.DataFrame, y: Array) -> pd.DataFrame:
        y = np.asarray(y)
        aims = as_columns(simplified(self.probe, y), is_classifier(self.probe))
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
        errors = residuals(self.probe, numbers, y)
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


#: Scaled features are cut off here, so that one extreme test row cannot throw a model.
_MOST_DEVIATIONS = 5
#: A level needs this many rows to get an indicator.
_FEWEST_ROWS = 5
_ROWS_TO_LEARN = 50_000
_BLOCK = 50_000


class FeatureScaler(Step):
    """Standardise numbers, with long tails pulled in, and give indicators to gaps and levels.

    Parameters
    ----------
    splines : int, default=0
        Each number also gets this many ramps, between its quantiles: a linear spline basis.
    """

    def __init__(self, splines: int = 0) -> None:
        self.splines = splines

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        X = X.iloc[:: 1 + len(X) // _ROWS_TO_LEARN]
        self.levels_ = {name: _frequent(X[name].cat.codes) for name in categories_of(X)}
        numbers = self._numbers(X)
        self.gappy_ = np.isnan(numbers).any(axis=0)
        self.medians_ = _medians(numbers, 0)
        numbers = np.where(np.isnan(numbers), self.medians_, numbers)
        self.widths_ = _medians(np.where(numbers == 0, np.nan, np.abs(numbers)), 1) / 4
        self.tailed_ = _skew(np.arcsinh(numbers / self.widths_)) < _skew(numbers) - 0.5
        numbers = self._pulled_in(numbers)
        self.means_ = numbers.mean(axis=0)
        self.deviations_ = np.where(np.ptp(numbers, axis=0) > 0, numbers.std(axis=0), np.inf)
        quantiles = np.quantile(numbers, np.linspace(0, 1, self.splines + 1), axis=0).T
        self.knots_ = {k: own for k, own in enumerate(map(np.unique, quantiles)) if len(own) > 2}
        return self

    def transform(self, X: pd.DataFrame) -> Array:
        return np.vstack([self._block(X.iloc[k : k + _BLOCK]) for k in range(0, len(X), _BLOCK)])

    def _block(self, X: pd.DataFrame) -> Array:
        gaps = np.isnan(numbers := self._numbers(X))
        numbers = self._pulled_in(np.where(gaps, self.medians_, numbers))
        standard = (numbers - self.means_) / self.deviations_
        ramps = [
            np.clip((numbers[:, [k]] - knots[:-1]) / np.diff(knots), 0, 1) - 0.5
            for k, knots in self.knots_.items()
        ]
        levels = [
            X[name].cat.codes.to_numpy()[:, None] == own for name, own in self.levels_.items()
        ]
        standard = np.clip(standard, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return np.hstack([standard, gaps[:, self.gappy_], *ramps, *levels], dtype=np.float32)

    def _numbers(self, X: pd.DataFrame) -> Array:
        return X.drop(columns=list(self.levels_)).to_numpy(np.float64)

    def _pulled_in(self, numbers: Array) -> Array:
        return np.where(self.tailed_, np.arcsinh(numbers / self.widths_), numbers)


class ImportanceScaler(Step):
    """Stretch the columns of a matrix that matter, so that a smooth model heeds the rest less.

    Parameters
    ----------
    scout : classifier or regressor
        A small booster. Each column is multiplied by a power of its ``feature_importances_``.
    power : float, default=0.5
    random_state : int, optional
    """

    def __init__(self, probe: Any, power: float = 0.5, random_state: int | None = None) -> None:
        self.probe = probe
        self.power = power
        self.random_state = random_state

    def fit(self, X: Array, y: Array) -> Self:
        used = gains(self.probe, X, np.asarray(y), self.random_state)
        factors = used**self.power if used.any() else used + 1
        self.factors_ = (factors / np.sqrt(np.mean(factors**2))).astype(np.float32)
        return self

    def transform(self, X: Array) -> Array:
        return np.asarray(X * self.factors_)


class LogIfSkewed(Step):
    """For ``TransformedTargetRegressor``: the logarithm of a positive target that it evens out."""

    def fit(self, X: Array, y: Any = None) -> Self:
        self.log_ = bool(X.min() > 0 and _skew(np.log(X)) < 0.5 and _skew(X) > 1)
        # A line that runs on past the training rows would explode on the way back.
        self.most_ = self.transform(X).max() + np.log(1.5)
        return self

    def transform(self, X: Array) -> Array:
        return np.log(X) if self.log_ else X

    def inverse_transform(self, X: Array) -> Array:
        return np.exp(np.minimum(X, self.most_)) if self.log_ else X


def _frequent(codes: pd.Series) -> Array:
    counts = codes.value_counts()
    enough = max(np.count_nonzero(counts >= _FEWEST_ROWS), 1)
    return counts.index[: 1 if len(counts) == 2 else min(enough, FEW_LEVELS)].to_numpy()


def _medians(numbers: Array, default: float) -> Array:
    return np.asarray(np.nanmedian(np.where(np.isnan(numbers).all(axis=0), default, numbers), 0))


def _skew(numbers: Array) -> Array:
    """How lopsided each column is, to either side."""
    centred = numbers - numbers.mean(axis=0)
    cubed_deviations = np.maximum(centred.std(axis=0) ** 3, 1e-300)
    return np.asarray(np.abs((centred * centred * centred).mean(axis=0)) / cubed_deviations)


class OneHotImputer(Step):
    """One-hot encode text, and fill in missing values, as a bare linear model gets them."""

    def fit(self, X: Table, y: Any = None) -> Self:
        self.preparation_ = learn_preparation(X, InputTags("onehot", allow_nan=False))
        return self

    def transform(self, X: Table) -> Table:
        return self.preparation_(X)
