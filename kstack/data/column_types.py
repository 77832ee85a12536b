"""What each column holds: numbers, dates or categories.

`ColumnTypes.inferred` decides that once, from the training and test tables together.
`ColumnTypes.convert` then applies those types to any table, however it formats numbers and dates.
"""

import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import cached_property
from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd

from kstack._typing import Array
from kstack.data.amounts import DECIMAL_MARKS, Amounts, decimal_mark_of, is_amount, is_word_unit
from kstack.data.dates import (
    DATE_ORDERS,
    DateTexts,
    are_seasons,
    as_iso,
    holds_dates,
    is_iso,
    may_be_date,
)
from kstack.data.ids import TEXT_KINDS, factorize_texts, holds_strings, texts_of
from kstack.data.readers import MISSING
from kstack.exceptions import KstackError
from kstack.messages import count, notice, some, suggest

#: What people and spreadsheets put in place of a number or a date, in lower case.
_MISSING_MARKERS = frozenset(
    {text.lower() for text in MISSING}
    | {"?", "??", "-", "--", "---", "\u2013", "\u2014", ".", "..", "...", "\\n", "nat", "nil"}
    | {"n.a.", "n.a", "n/d", "missing", "unknown", "not available", "0000-00-00"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "0000-00-00 00:00:00"}
)
#: A type is decided from this many distinct values, evenly spread.
_SAMPLE_SIZE = 5000
#: A column with more distinct numbers or dates than this is a quantity, and not a set of codes.
_MANY_VALUES = 20
#: A column with more distinct values than this is of little use as categories.
_MAX_LEVELS = 100
_KEEP_RAW = "keep_raw=[{!r}] (--keep-raw)"


@dataclass(frozen=True)
class Numbers:
    """A column of numbers, and how the training table writes them."""

    decimal: str | None = None
    unit: str = ""
    #: Text that stands for a missing value in this column, beyond the usual markers.
    markers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Dates:
    """A column of dates, and how the training table writes them."""

    order: str | None = None
    mean_year: int = 2000
    #: Whether its offsets from UTC vary. Times are then kept as local times, without the offset.
    local: bool = False
    #: The time zone of those local times, if the column's dtype names one.
    zone: tzinfo | None = None
    #: Whether all its offsets are non-zero, so that UTC in another table cannot be local time.
    never_utc: bool = False
    markers: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Categories:
    """A column of text or categories."""

    #: The training table's levels. For mostly unique text, only those in `MISSING`, like "None".
    levels: pd.Index
    has_missing: bool

    def respellings(self, texts: pd.Index) -> dict[str, str | float]:
        """The training table's spelling for each of ``texts`` that it spells differently."""
        unseen = texts[~texts.isin(self.levels)]
        matches = {text: self._by_normalised.get(_normalised(text)) for text in unseen.tolist()}
        missing = dict.fromkeys(unseen[unseen.isin(MISSING)], np.nan) if self.has_missing else {}
        return missing | {text: level for text, level in matches.items() if level is not None}

    @cached_property
    def _by_normalised(self) -> dict[str, str]:
        levels = self.levels.tolist()
        normalised = [_normalised(level) for level in levels]
        counts = Counter(normalised)
        return {
            key: level for key, level in zip(normalised, levels, strict=True) if counts[key] == 1
        }


ColumnType: TypeAlias = Numbers | Dates | Categories


@dataclass(frozen=True, eq=False)
class ColumnTypes:
    """The user's options for reading tables, and the types that were found with them."""

    decimal: str | None = None
    date_order: str | None = None
    keep_raw: Collection[Hashable] = ()
    #: Columns that hold numbers in the training table as it was given have no entry.
    columns: Mapping[Hashable, ColumnType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for option, choices in (("decimal", DECIMAL_MARKS), ("date_order", DATE_ORDERS)):
            if (value := getattr(self, option)) not in (None, *choices):
                raise KstackError(f"There is no {option}={value!r}. {suggest(value, choices)}")

    def levels_like_missing(self, column: pd.Series) -> Collection[str]:
        """A training column's levels that pandas would read as missing, such as "None"."""
        column_type = self.columns.get(column.name)
        levels = (
            column_type.levels if isinstance(column_type, Categories) else column.dropna().unique()
        )
        return {level for level in MISSING[1:] if level in levels}

    def inferred(self, train: pd.DataFrame, test: Mapping[Hashable, pd.Series]) -> "ColumnTypes":
        """A copy with a type for each column. ``test`` holds the matching test columns by name."""
        columns: dict[Hashable, ColumnType] = {}
        for name, column in train.items():
            found = None if name in self.keep_raw else _number_or_date_type(column, test.get(name))
            if found:
                columns[name] = found
            elif holds_strings(column) or column.dtype == "category":
                columns[name] = _category_type(column)
        return replace(self, columns=columns)

    def convert(
        self, table: pd.DataFrame, where: str, like: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """A table with its numbers as floats, its dates in ISO form and its levels as in training.

        ``like`` is the converted training table, unless ``table`` is the training table itself.
        """
        types = {name: column_type for name, column_type in self.columns.items() if name in table}
        if like is not None:
            types |= self._types_of_new_text(table, like)
        converter = _Converter(table, where, self, types)
        converted = table.copy(deep=False)
        for name, column_type in types.items():
            column = table[name]
            if isinstance(column_type, Numbers):
                new = converter.numbers(column, column_type, None if like is None else like[name])
            elif isinstance(column_type, Dates):
                new = converter.dates(column, column_type)
            elif name in self.keep_raw:
                continue
            elif like is None:
                new = _merge_unicode_forms(column)
            else:
                new = _respell_levels(column, column_type, where)
            if new is not column:
                converted[name] = new
        return converted

    def _types_of_new_text(
        self, table: pd.DataFrame, like: pd.DataFrame
    ) -> dict[Hashable, Numbers | Dates]:
        """Types for text in ``table`` where the training table needed no conversion."""
        types: dict[Hashable, Numbers | Dates] = {}
        for name, dtype in table.dtypes.items():
            if dtype.kind not in TEXT_KINDS or name in self.columns or name in self.keep_raw:
                continue
            if _holds_text(table[name]) and _holds_numbers(like[name]):
                types[name] = Numbers()
            elif holds_strings(table[name]) and holds_dates(like[name]):
                types[name] = Dates()
        return types


def is_missing_marker(texts: pd.Series) -> pd.Series:
    """Whether each text is one that commonly stands for a missing number or date."""
    return texts.str.strip().str.lower().isin(_MISSING_MARKERS)


def _number_or_date_type(column: pd.Series, test: pd.Series | None) -> Numbers | Dates | None:
    if column.dtype == "category":
        return None
    if column.dtype.kind == "M" or pd.api.types.infer_dtype(column) in ("date", "datetime"):
        return _date_type(_sample_texts(column), column, test)
    if not _holds_text(column):
        return None
    texts = _sample_texts(column)
    # A few values show that most text is neither, which saves reading the rest of it.
    examples = texts[:: 1 + len(texts) // 20].tolist()
    if any(map(may_be_date, examples)) and (dates := _date_type(texts, column, test)):
        return dates
    return _number_type(texts, column) if any(map(is_amount, examples)) else None


def _date_type(texts: pd.Series, column: pd.Series, test: pd.Series | None) -> Dates | None:
    """The type of a column of dates, or None. ``texts`` is a sample of its distinct values."""
    texts = texts[~is_missing_marker(texts)].reset_index(drop=True)
    if texts.empty or (dates := DateTexts(texts)).share_like_dates < 0.9 or are_seasons(texts):
        return None
    orders = dates.orders()
    offsets = set(dates.offsets().fillna(np.inf))  # Infinity stands for no stated offset.
    unparsed = texts[dates.local_times(next(iter(orders), None)).isna()]
    if len(unparsed) > len(texts) / 2 and not unparsed.str.contains(r"[^\W\d]").all():
        return None  # Codes such as 12-34-56.
    zone = column.dt.tz if column.dtype.kind == "M" and offsets != {np.inf} else None
    in_utc, never_utc = offsets == {0}, offsets.isdisjoint({0, np.inf})
    if test is not None and len(test_texts := _sample_texts(test)):
        test_dates = DateTexts(test_texts[~is_missing_marker(test_texts)])
        orders = [order for order in orders if order in test_dates.orders()] or orders
        test_offsets = set(test_dates.offsets().fillna(np.inf))
        # Where the test table's local times are lost, both tables are read in UTC.
        in_utc = in_utc or (never_utc and zone is None and test_offsets == {0})
        offsets |= test_offsets
    are_markers = _are_rare_exceptions(unparsed, texts, column)
    return Dates(
        order=orders[0] if len(orders) == 1 else None,
        mean_year=dates.mean_year(next(iter(orders), None)),
        local=len(offsets) > 1 and not in_utc,
        zone=zone,
        never_utc=never_utc,
        markers=frozenset(unparsed) if are_markers else frozenset(),
    )


def _number_type(texts: pd.Series, column: pd.Series) -> Numbers | None:
    """The type of a column of numbers, or None. ``texts`` is a sample of its distinct values."""
    texts = texts[~is_missing_marker(texts)]
    amounts = Amounts(texts)
    marks = amounts.decimal_marks()
    values = amounts.values(next(iter(marks), "."))
    # Leading zeros mark a code.
    unparsed = texts[np.isnan(values) | texts.str.match(r"0\d")]
    if len(unparsed) and not _are_rare_exceptions(unparsed, texts, column):
        if amounts.has_digits.all() and len(texts) > _MANY_VALUES and 1 < len(amounts.units) <= 5:
            notice(
                f"Column {column.name!r} has several units ({some(amounts.units)}), so it is read "
                "as text. If it is a quantity, convert it to one unit."
            )
        return None
    if is_word_unit(amounts.unit) and len(texts) <= _MANY_VALUES:
        return None
    distinct = pd.Series(column.dropna().unique(), dtype=object)
    plain = pd.to_numeric(distinct[~distinct.isin(MISSING)], errors="coerce").notna().all()
    if plain and len(marks) < 2 and not ((values % 1).any() and _seldom_repeats(column)):
        return None  # pandas would have read these as numbers, so the user made them text.
    return Numbers(marks[0] if len(marks) == 1 else None, amounts.unit, frozenset(unparsed))


def _category_type(column: pd.Series) -> Categories:
    levels = texts_of(column.dropna().unique())
    if holds_strings(column) and (changes := _unicode_duplicates(levels)):
        levels = levels.drop(list(changes))
    if len(levels) > max(len(column) / 2, 1000):
        return Categories(levels[levels.isin(MISSING)], column.hasnans)
    if 1 < len(levels) <= _MAX_LEVELS and holds_strings(column):
        similar = levels[levels.map(_normalised).duplicated(keep=False)]
        if 0 < len(similar) <= 10 and similar.str.len().min() > 2:
            notice(
                f"Column {column.name!r} has levels that differ only in letter case or punctuation "
                f"({some(sorted(similar, key=_normalised))}). They count as different levels."
            )
    return Categories(levels.unique(), column.hasnans)


class _Converter:
    """Converts one table's columns. Where one is ambiguous, the table's other columns decide."""

    def __init__(
        self,
        table: pd.DataFrame,
        where: str,
        options: ColumnTypes,
        types: Mapping[Hashable, ColumnType],
    ) -> None:
        self.table = table
        self.where = where
        self.options = options
        self.types = types

    def numbers(self, column: pd.Series, column_type: Numbers, like: pd.Series | None) -> pd.Series:
        if column.dtype.kind in "biuf":
            self._check_unit(column, "", column_type, like)
            return column
        codes, texts = factorize_texts(column)
        booleans = texts.str.lower().map({"true": 1.0, "false": 0.0}).to_numpy(np.float64)
        plain = pd.to_numeric(texts, errors="coerce").to_numpy(np.float64)
        # Fast path: plain numbers and missing markers need none of the slow parsing in `Amounts`.
        rest = texts[np.isnan(plain)]
        decimal_comma = self.options.decimal == "," or self._table_decimal_mark == ","
        if not decimal_comma and is_missing_marker(rest).all():
            values, unit = plain, ""
        else:
            amounts = Amounts(texts)
            values = amounts.values(self._decimal_for(amounts, column, column_type))
            unit = amounts.unit
        values = np.where(np.isnan(booleans), values, booleans)
        self._report_unparsed(column, texts, np.isnan(values), column_type.markers, "numbers")
        converted = pd.Series(np.append(values, np.nan)[codes], column.index, name=column.name)
        self._check_unit(converted, unit, column_type, like)
        whole = not converted.hasnans and (np.abs(values) < 2**53).all() and not (values % 1).any()
        return converted.astype(np.int64) if whole else converted

    def dates(self, column: pd.Series, column_type: Dates) -> pd.Series:
        if column.dtype.kind == "M":
            if column_type.local:
                return self._local_times(column, column.name, column_type)
            return column
        inferred = pd.api.types.infer_dtype(column)
        if not column_type.local and (
            inferred in ("date", "datetime") or (inferred == "string" and is_iso(column))
        ):
            return column
        codes, texts = factorize_texts(column)
        if texts.empty:
            return column
        dates = DateTexts(texts)
        order = self._order_for(dates, column, column_type)
        times = dates.local_times(order, column_type.mean_year)
        offsets = dates.offsets()
        in_utc = times - pd.to_timedelta(offsets.fillna(0), "min").astype("m8[us]")
        if not column_type.local:
            times = in_utc
        elif column_type.zone is not None or offsets.eq(0).all():
            local = self._local_times(in_utc.dt.tz_localize("UTC"), column.name, column_type)
            times = times.where(offsets.isna(), local)
        self._report_unparsed(column, texts, times.isna().to_numpy(), column_type.markers, "dates")
        iso = np.append(as_iso(times).to_numpy(object), np.nan)[codes]
        return pd.Series(iso, column.index, column.dtype if holds_strings(column) else object)

    def _local_times(self, times: pd.Series, name: Hashable, column_type: Dates) -> pd.Series:
        """Times without a zone, in the training table's local time."""
        if times.dt.tz is None:
            return times
        if column_type.zone is not None:
            times = times.dt.tz_convert(column_type.zone)
        elif column_type.never_utc and str(times.dt.tz) == "UTC":
            raise KstackError(
                f"{self.where} has {name!r} in UTC, and the training table in local time. "
                "Write each time with its local offset from UTC."
            )
        return pd.Series(times.dt.tz_localize(None))

    def _decimal_for(self, amounts: Amounts, column: pd.Series, column_type: Numbers) -> str:
        marks = amounts.decimal_marks()
        if len(marks) < 2:
            return next(iter(marks), ".")
        hints = (self.options.decimal, self._table_decimal_mark, column_type.decimal)
        for hint in (*hints, amounts.usual_decimal_mark()):
            if hint:
                return hint
        example = next(text for text in _sample_texts(column) if "," in text or "." in text)
        raise KstackError(
            f"{self.where} has numbers such as {example!r} in column {column.name!r}, where the "
            "mark may stand for decimals or thousands. Pass decimal='.' or decimal=',' (--decimal)."
        )

    def _order_for(self, dates: DateTexts, column: pd.Series, column_type: Dates) -> str | None:
        orders = dates.orders()
        if self.options.date_order and dates.can_be(self.options.date_order):
            return self.options.date_order
        if len(orders) < 2:
            return next(iter(orders), None)
        for hint in (self._table_date_order, column_type.order):
            if hint in orders:
                return hint
        choices = " or ".join(f"date_order={order!r}" for order in orders)
        raise KstackError(
            f"{self.where} has dates such as {column.dropna().iloc[0]!r} in column "
            f"{column.name!r}, whose day, month and year cannot be told apart. Pass {choices} "
            f"(--date-order), or write them as 2024-12-31. If they are not dates, pass "
            f"{_KEEP_RAW.format(column.name)}."
        )

    @cached_property
    def _table_decimal_mark(self) -> str | None:
        """The mark that the table's other columns show, if they agree."""
        names = [
            name for name, column_type in self.types.items() if isinstance(column_type, Numbers)
        ]
        return decimal_mark_of(self.table, names)

    @cached_property
    def _table_date_order(self) -> str | None:
        """The order that the table's other columns show, if they agree."""
        names = [name for name, column_type in self.types.items() if isinstance(column_type, Dates)]
        by_column = [DateTexts(_sample_texts(self.table[name])).orders() for name in names]
        unambiguous = {orders[0] for orders in by_column if len(orders) == 1}
        return unambiguous.pop() if len(unambiguous) == 1 else None

    def _report_unparsed(
        self,
        column: pd.Series,
        texts: pd.Series,
        unparsed: Array,
        markers: Collection[str],
        what: str,
    ) -> None:
        """Report texts that could not be parsed. A few become missing values; more are an error."""
        failed = texts[unparsed]
        advice = ""
        if column.name in self.options.columns:  # It is text in the training table too.
            advice = f" To take it as text, pass {_KEEP_RAW.format(column.name)}."
        unknown = failed[~is_missing_marker(failed) & ~failed.isin(markers)]
        if len(unknown) and not _are_rare_exceptions(unknown, texts, column):
            raise KstackError(
                f"Column {column.name!r} holds {what}, but {self.where[0].lower()}{self.where[1:]} "
                f"has {some([repr(text) for text in unknown], 3)} in it. Write all its {what} in "
                f"one way.{advice}"
            )
        failed = failed[~failed.isin(MISSING)]
        if len(failed):
            notice(
                f"{self.where} has {some([repr(text) for text in failed], 3)} among the {what} of "
                f"{column.name!r}, in {count(column.isin(failed).sum(), 'row')}. They count as "
                f"missing.{advice}"
            )

    def _check_unit(
        self, values: pd.Series, unit: str, column_type: Numbers, like: pd.Series | None
    ) -> None:
        """A unit that only one table states is harmless, unless it changes the scale."""
        train_unit = column_type.unit
        if like is None or unit == train_unit or not values.count():
            return
        size, train_size = (part[part != 0].abs().median() for part in (values, like.astype(float)))
        both_words = is_word_unit(unit) and is_word_unit(train_unit)
        # With only a few rows, the medians may differ by chance.
        comparable = "%" in (unit, train_unit) or min(values.count(), like.count()) > _MANY_VALUES
        if both_words or (comparable and (size > 30 * train_size or train_size > 30 * size)):
            raise KstackError(
                f"{self.where} has {values.name!r} in {unit or 'no unit'}, and the training table "
                f"in {train_unit or 'no unit'} (typically {size:g} against {train_size:g}). "
                "Write both in one unit."
            )


def _respell_levels(column: pd.Series, column_type: Categories, where: str) -> pd.Series:
    if not (holds_strings(column) or column.dtype == "category"):
        return column
    codes, texts = factorize_texts(column)
    if not (changes := column_type.respellings(pd.Index(texts, dtype=object))):
        return column
    if levels := [f"{old!r} as {new!r}" for old, new in changes.items() if isinstance(new, str)]:
        notice(
            f"{where} spells some levels of {column.name!r} differently. Reading {some(levels, 3)}."
        )
    respelled = np.array([*(changes.get(text, text) for text in texts), np.nan], object)
    return pd.Series(respelled[codes], column.index, object)


def _merge_unicode_forms(column: pd.Series) -> pd.Series:
    """Merge the levels that differ only in Unicode normal form (composed or decomposed accents)."""
    changes = _unicode_duplicates(column.dropna().unique()) if holds_strings(column) else {}
    return column.replace(changes) if changes else column


def _unicode_duplicates(levels: pd.Index | Array) -> dict[str, str]:
    """Map each level to its composed (NFC) form, where that is another of the levels."""
    texts = {text for text in levels.tolist() if not text.isascii()}
    forms = {text: unicodedata.normalize("NFC", text) for text in texts}
    return {text: form for text, form in forms.items() if form != text and form in texts}


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _sample_texts(column: pd.Series) -> pd.Series:
    """An evenly spaced sample of a column's distinct values, as text."""
    values = column.dropna().unique()
    return pd.Series(texts_of(values[:: 1 + len(values) // _SAMPLE_SIZE]), dtype=object)


def _are_rare_exceptions(unparsed: pd.Series, texts: pd.Series, column: pd.Series) -> bool:
    """Whether the ``unparsed`` among a column's distinct ``texts`` are rare enough to be typos."""
    if len(unparsed) > max(2, len(texts) / 100):
        return False
    if len(texts) > _MAX_LEVELS:
        return True
    share = 0.05 if len(texts) > _MANY_VALUES else 0.01
    few_rows = column.isin(unparsed).sum() <= max(1, share * len(column))
    return bool(few_rows and len(column) > _MANY_VALUES and len(texts) > len(unparsed) + 1)


def _seldom_repeats(column: pd.Series) -> bool:
    return bool(column.nunique() > max(len(column) / 2, _MANY_VALUES))


def _holds_text(column: pd.Series) -> bool:
    """Whether a column holds strings, perhaps among numbers, as a spreadsheet's column may."""
    if column.dtype.kind not in TEXT_KINDS:
        return False
    inferred = pd.api.types.infer_dtype(column)
    if inferred in ("mixed", "mixed-integer"):
        return all(issubclass(kind, str | Real) for kind in set(map(type, column.dropna())))
    return inferred == "string"


def _holds_numbers(column: pd.Series) -> bool:
    numeric = column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) == "boolean"
    return numeric and bool(column.count())
