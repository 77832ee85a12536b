"""What each column holds: numbers, dates or categories.

That is decided once, from the training and test tables together. Every table is then read by those
types, whichever way it spells its numbers and dates.
"""

import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from kstack._typing import Array, Rows
from kstack.data.amounts import DECIMAL_MARKS, Amounts, decimal_mark_of, is_amount, is_word
from kstack.data.dates import (
    ORDERS,
    DateTexts,
    are_seasons,
    as_iso,
    holds_dates,
    is_iso,
    may_be_date,
)
from kstack.data.ids import TEXT_KINDS, holds_strings, texts_of
from kstack.data.readers import MISSING
from kstack.exceptions import KstackError
from kstack.messages import count, notice, some, suggest

#: What people and spreadsheets put in place of a number or a date, in lower case.
_MARKERS = frozenset(
    {text.lower() for text in MISSING}
    | {"?", "??", "-", "--", "---", "\u2013", "\u2014", ".", "..", "...", "\\n", "nat", "nil"}
    | {"n.a.", "n.a", "n/d", "missing", "unknown", "not available", "0000-00-00"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "0000-00-00 00:00:00"}
)
#: A type is decided from this many distinct values, evenly spread.
_SAMPLE = 5000
#: A column with more distinct numbers or dates than this is a quantity, and not a set of codes.
MANY_VALUES = 20
#: A column with more distinct values than this is of little use as categories.
_MOST_LEVELS = 100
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
    #: Whether its offsets from UTC vary, so that each time is read as the local clock showed it.
    local: bool = False
    #: The time zone of that clock, if the column's dtype names one.
    zone: tzinfo | None = None
    #: Whether it has no time in UTC, so that one in another table is not a local time.
    never_utc: bool = False
    markers: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Categories:
    """A column of text or categories."""

    #: The training table's levels. Of text that seldom repeats, only those such as "None".
    levels: pd.Index
    has_missing: bool

    def respellings(self, texts: pd.Index) -> dict[str, str | float]:
        """What the training table calls those of ``texts`` that it spells in another way."""
        unseen = texts[~texts.isin(self.levels)]
        found = {text: self._by_folded.get(_folded(text)) for text in unseen.tolist()}
        missing = dict.fromkeys(unseen[unseen.isin(MISSING)], np.nan) if self.has_missing else {}
        return missing | {text: level for text, level in found.items() if level is not None}

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        levels = self.levels.tolist()
        folded = [_folded(level) for level in levels]
        counts = Counter(folded)
        return {key: level for key, level in zip(folded, levels, strict=True) if counts[key] == 1}


@dataclass(frozen=True, eq=False)
class ColumnTypes:
    """The user's options for reading tables, and the types that were found with them."""

    decimal: str | None = None
    date_order: str | None = None
    keep_raw: Collection[Hashable] = ()
    #: Columns that hold numbers in the training table as it was given have no entry.
    columns: Mapping[Hashable, Numbers | Dates | Categories] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for option, choices in (("decimal", DECIMAL_MARKS), ("date_order", ORDERS)):
            if (value := getattr(self, option)) not in (None, *choices):
                raise KstackError(f"There is no {option}={value!r}. {suggest(value, choices)}")

    def levels_like_missing(self, column: pd.Series) -> Collection[str]:
        """A training column's levels that a file would otherwise give as missing, like "None"."""
        found = self.columns.get(column.name)
        levels = found.levels if isinstance(found, Categories) else column.dropna().unique()
        return {level for level in MISSING[1:] if level in levels}

    def inferred(self, train: pd.DataFrame, test: Mapping[Hashable, pd.Series]) -> "ColumnTypes":
        """These options, with a type for each column. ``test`` has the columns of that name."""
        columns: dict[Hashable, Numbers | Dates | Categories] = {}
        for name, column in train.items():
            found = None if name in self.keep_raw else _quantity_type(column, test.get(name))
            if found or holds_strings(column) or column.dtype == "category":
                columns[name] = found or _categories(column)
        return replace(self, columns=columns)

    def convert(
        self, table: pd.DataFrame, where: str, like: pd.DataFrame | None = None
    ) -> pd.DataFrame:
        """A table with its numbers as floats, its dates in ISO form and its levels as in training.

        ``like`` is the converted training table, unless ``table`` is the training table itself.
        """
        types = {name: found for name, found in self.columns.items() if name in table}
        if like is not None:
            types |= self._types_of_clean_columns(table, like)
        converter = _Converter(table, where, self, types)
        converted = table.copy(deep=False)
        for name, found in types.items():
            column = table[name]
            if isinstance(found, Numbers):
                new = converter.numbers(column, found, None if like is None else like[name])
            elif isinstance(found, Dates):
                new = converter.dates(column, found)
            elif name in self.keep_raw:
                continue
            else:
                new = _composed(column) if like is None else _respelled(column, found, where)
            if new is not column:
                converted[name] = new
        return converted

    def _types_of_clean_columns(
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


def _quantity_type(column: pd.Series, test: pd.Series | None) -> Numbers | Dates | None:
    if column.dtype == "category":
        return None
    if column.dtype.kind == "M" or pd.api.types.infer_dtype(column) in ("date", "datetime"):
        return _date_type(_sample(column), column, test)
    if not _holds_text(column):
        return None
    texts = _sample(column)
    # A few values show that most text is neither, which saves reading the rest of it.
    examples = texts[:: 1 + len(texts) // 20].tolist()
    if any(map(may_be_date, examples)) and (dates := _date_type(texts, column, test)):
        return dates
    return _number_type(texts, column) if any(map(is_amount, examples)) else None


def _date_type(texts: pd.Series, column: pd.Series, test: pd.Series | None) -> Dates | None:
    texts = texts[~is_marker(texts)].reset_index(drop=True)
    if texts.empty or (dates := DateTexts(texts)).share_like_dates < 0.9 or are_seasons(texts):
        return None
    orders, offsets = dates.orders(), set(dates.offsets().fillna(np.inf))
    unread = texts[dates.local_times(next(iter(orders), None)).isna()]
    if len(unread) > len(texts) / 2 and not unread.str.contains(r"[^\W\d]").all():
        return None  # Codes such as 12-34-56.
    zone = column.dt.tz if column.dtype.kind == "M" and offsets != {np.inf} else None
    in_utc, never_utc = offsets == {0}, offsets.isdisjoint({0, np.inf})
    if test is not None and len(more := _sample(test)):
        test_dates = DateTexts(more[~is_marker(more)])
        orders = [order for order in orders if order in test_dates.orders()] or orders
        test_offsets = set(test_dates.offsets().fillna(np.inf))
        # Where the test table's local times are lost, both tables are read in UTC.
        in_utc = in_utc or (never_utc and zone is None and test_offsets == {0})
        offsets |= test_offsets
    return Dates(
        orders[0] if len(orders) == 1 else None,
        dates.mean_year(next(iter(orders), None)),
        local=len(offsets) > 1 and not in_utc,
        zone=zone,
        never_utc=never_utc,
        markers=frozenset(unread) if _are_strays(unread, texts, column) else frozenset(),
    )


def _number_type(texts: pd.Series, column: pd.Series) -> Numbers | None:
    texts = texts[~is_marker(texts)]
    amounts = Amounts(texts)
    marks = amounts.decimal_marks()
    values = amounts.values(next(iter(marks), "."))
    # Leading zeros mark a code.
    unread = texts[np.isnan(values) | texts.str.match(r"0\d")]
    if len(unread) and not _are_strays(unread, texts, column):
        if amounts.has_digits.all() and len(texts) > MANY_VALUES and 1 < len(amounts.units) <= 5:
            notice(
                f"Column {column.name!r} has several units ({some(amounts.units)}), so it is read "
                "as text. If it is a quantity, convert it to one unit."
            )
        return None
    if is_word(amounts.unit) and len(texts) <= MANY_VALUES:
        return None
    distinct = pd.Series(column.dropna().unique(), dtype=object)
    plain = pd.to_numeric(distinct[~distinct.isin(MISSING)], errors="coerce").notna().all()
    if plain and len(marks) < 2 and not ((values % 1).any() and _seldom_repeats(column)):
        return None  # Any reader gives numbers for these, so the user has made them text.
    return Numbers(marks[0] if len(marks) == 1 else None, amounts.unit, frozenset(unread))


def _categories(column: pd.Series) -> Categories:
    levels = texts_of(column.dropna().unique())
    if holds_strings(column) and (changes := _decomposed_twins(levels)):
        levels = levels.drop(list(changes))
    if len(levels) > max(len(column) / 2, 1000):
        return Categories(levels[levels.isin(MISSING)], column.hasnans)
    if 1 < len(levels) <= _MOST_LEVELS and holds_strings(column):
        alike = levels[levels.map(_folded).duplicated(keep=False)]
        if 0 < len(alike) <= 10 and alike.str.len().min() > 2:
            notice(
                f"Column {column.name!r} has levels that differ only in letter case or punctuation "
                f"({some(sorted(alike, key=_folded))}). They count as different levels."
            )
    return Categories(levels.unique(), column.hasnans)


class _Converter:
    """Converts the columns of one table, which has one way of writing numbers and of dates."""

    def __init__(
        self,
        table: pd.DataFrame,
        where: str,
        options: ColumnTypes,
        types: Mapping[Hashable, Numbers | Dates | Categories],
    ) -> None:
        self.table, self.where, self.options, self.types = table, where, options, types

    def numbers(self, column: pd.Series, found: Numbers, like: pd.Series | None) -> pd.Series:
        if column.dtype.kind in "biuf":
            self._check_unit(column, "", found, like)
            return column
        codes, texts = _factorize(column)
        truths = texts.str.lower().map({"true": 1.0, "false": 0.0}).to_numpy(np.float64)
        plain = pd.to_numeric(texts, errors="coerce").to_numpy(np.float64)
        # The digits of a long column are not taken apart only because it has a marker in it.
        rest = texts[np.isnan(plain)]
        if self.options.decimal != "," and self._decimal_mark != "," and is_marker(rest).all():
            values, unit = plain, ""
        else:
            amounts = Amounts(texts)
            values, unit = amounts.values(self._decimal_for(amounts, column, found)), amounts.unit
        values = np.where(np.isnan(truths), values, truths)
        self._report_unread(column, texts, np.isnan(values), found.markers, "numbers")
        converted = pd.Series(np.append(values, np.nan)[codes], column.index, name=column.name)
        self._check_unit(converted, unit, found, like)
        whole = not converted.hasnans and (np.abs(values) < 2**53).all() and not (values % 1).any()
        return converted.astype(np.int64) if whole else converted

    def dates(self, column: pd.Series, found: Dates) -> pd.Series:
        if column.dtype.kind == "M":
            return self._local_times(column, column.name, found) if found.local else column
        held = pd.api.types.infer_dtype(column)
        if not found.local and (
            held in ("date", "datetime") or (held == "string" and is_iso(column))
        ):
            return column
        codes, texts = _factorize(column)
        if texts.empty:
            return column
        dates = DateTexts(texts)
        times = dates.local_times(self._order_for(dates, column, found), found.mean_year)
        offsets = dates.offsets()
        in_utc = times - pd.to_timedelta(offsets.fillna(0), "min").astype("m8[us]")
        if not found.local:
            times = in_utc
        elif found.zone is not None or offsets.eq(0).all():
            local = self._local_times(in_utc.dt.tz_localize("UTC"), column.name, found)
            times = times.where(offsets.isna(), local)
        self._report_unread(column, texts, times.isna().to_numpy(), found.markers, "dates")
        iso = np.append(as_iso(times).to_numpy(object), np.nan)[codes]
        return pd.Series(iso, column.index, column.dtype if holds_strings(column) else object)

    def _local_times(self, times: pd.Series, name: Hashable, found: Dates) -> pd.Series:
        """Times without a zone, as the training table's clock shows them."""
        if times.dt.tz is None:
            return times
        if found.zone is not None:
            times = times.dt.tz_convert(found.zone)
        elif found.never_utc and str(times.dt.tz) == "UTC":
            raise KstackError(
                f"{self.where} has {name!r} in UTC, and the training table in local time. "
                "Write each time with its local offset from UTC."
            )
        return pd.Series(times.dt.tz_localize(None))

    def _decimal_for(self, amounts: Amounts, column: pd.Series, found: Numbers) -> str:
        marks = amounts.decimal_marks()
        if len(marks) < 2:
            return next(iter(marks), ".")
        hints = (self.options.decimal, self._decimal_mark, found.decimal)
        if mark := _first_known(*hints, amounts.usual_decimal_mark()):
            return mark
        example = next(text for text in _sample(column) if "," in text or "." in text)
        raise KstackError(
            f"{self.where} has numbers such as {example!r} in column {column.name!r}, where the "
            "mark may stand for decimals or thousands. Pass decimal='.' or decimal=',' (--decimal)."
        )

    def _order_for(self, dates: DateTexts, column: pd.Series, found: Dates) -> str | None:
        orders = dates.orders()
        if self.options.date_order and dates.can_be(self.options.date_order):
            return self.options.date_order
        if len(orders) < 2:
            return next(iter(orders), None)
        hints = (self._date_order, found.order)
        if order := _first_known(*(hint for hint in hints if hint in orders)):
            return order
        choices = " or ".join(f"date_order={order!r}" for order in orders)
        raise KstackError(
            f"{self.where} has dates such as {column.dropna().iloc[0]!r} in column "
            f"{column.name!r}, whose day, month and year cannot be told apart. Pass {choices} "
            f"(--date-order), or write them as 2024-12-31. If they are not dates, pass "
            f"{_KEEP_RAW.format(column.name)}."
        )

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark that the table's other columns show, if they agree."""
        names = [name for name, found in self.types.items() if isinstance(found, Numbers)]
        return decimal_mark_of(self.table, names)

    @cached_property
    def _date_order(self) -> str | None:
        """The order that the table's other columns show, if they agree."""
        names = [name for name, found in self.types.items() if isinstance(found, Dates)]
        each = [DateTexts(_sample(self.table[name])).orders() for name in names]
        shown = {orders[0] for orders in each if len(orders) == 1}
        return shown.pop() if len(shown) == 1 else None

    def _report_unread(
        self,
        column: pd.Series,
        texts: pd.Series,
        unread: Array,
        markers: Collection[str],
        what: str,
    ) -> None:
        """A few stray texts become missing values. More mean that the column is something else."""
        strays = texts[unread]
        is_text_in_training = column.name in self.options.columns
        keep = f" To take it as text, pass {_KEEP_RAW.format(column.name)}."
        cure = keep if is_text_in_training else ""
        unknown = strays[~is_marker(strays) & ~strays.isin(markers)]
        if len(unknown) and not _are_strays(unknown, texts, column):
            raise KstackError(
                f"Column {column.name!r} holds {what}, but {self.where[0].lower()}{self.where[1:]} "
                f"has {some([repr(text) for text in unknown], 3)} in it. Write all its {what} in "
                f"one way.{cure}"
            )
        if len(strays := strays[~strays.isin(MISSING)]):
            notice(
                f"{self.where} has {some([repr(text) for text in strays], 3)} among the {what} of "
                f"{column.name!r}, in {count(column.isin(strays).sum(), 'row')}. They count as "
                f"missing.{cure}"
            )

    def _check_unit(
        self, values: pd.Series, unit: str, found: Numbers, like: pd.Series | None
    ) -> None:
        """A unit that only one table states is harmless, unless it changes the scale."""
        if like is None or unit == found.unit or not values.count():
            return
        own, usual = (part[part != 0].abs().median() for part in (values, like.astype(float)))
        both_words = is_word(unit) and is_word(found.unit)
        # A few rows may be far from the usual size by chance.
        comparable = "%" in (unit, found.unit) or min(values.count(), like.count()) > MANY_VALUES
        if both_words or (comparable and (own > 30 * usual or usual > 30 * own)):
            raise KstackError(
                f"{self.where} has {values.name!r} in {unit or 'no unit'}, and the training table "
                f"in {found.unit or 'no unit'} (typically {own:g} against {usual:g}). Write both "
                "in one unit."
            )


def _respelled(column: pd.Series, found: Categories, where: str) -> pd.Series:
    if not (holds_strings(column) or column.dtype == "category"):
        return column
    codes, texts = _factorize(column)
    if not (changes := found.respellings(pd.Index(texts, dtype=object))):
        return column
    if levels := [f"{old!r} as {new!r}" for old, new in changes.items() if isinstance(new, str)]:
        notice(
            f"{where} spells some levels of {column.name!r} otherwise. Reading {some(levels, 3)}."
        )
    respelled = np.array([*(changes.get(text, text) for text in texts), np.nan], object)
    return pd.Series(respelled[codes], column.index, object)


def _composed(column: pd.Series) -> pd.Series:
    """A column that writes each accented level in one way, where it had both of Unicode's."""
    changes = _decomposed_twins(column.dropna().unique()) if holds_strings(column) else {}
    return column.replace(changes) if changes else column


def _decomposed_twins(levels: Any) -> dict[str, str]:
    texts = {text for text in levels.tolist() if not text.isascii()}
    forms = {text: unicodedata.normalize("NFC", text) for text in texts}
    return {text: form for text, form in forms.items() if form != text and form in texts}


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _factorize(column: pd.Series) -> tuple[Rows, pd.Series]:
    codes, values = pd.factorize(column)
    return codes, pd.Series(texts_of(values), dtype=object)


def _sample(column: pd.Series) -> pd.Series:
    """Some distinct values as text, from all over a column."""
    values = column.dropna().unique()
    return pd.Series(texts_of(values[:: 1 + len(values) // _SAMPLE]), dtype=object)


def is_marker(texts: pd.Series) -> pd.Series:
    """Whether each text is one that commonly stands for a missing number or date."""
    return texts.str.strip().str.lower().isin(_MARKERS)


def _are_strays(unread: pd.Series, texts: pd.Series, column: pd.Series) -> bool:
    """Whether some of a column's distinct ``texts`` are exceptions, and not levels of its own."""
    if len(unread) > max(2, len(texts) / 100):
        return False
    if len(texts) > _MOST_LEVELS:
        return True
    share = 0.05 if len(texts) > MANY_VALUES else 0.01
    few_rows = column.isin(unread).sum() <= max(1, share * len(column))
    return bool(few_rows and len(column) > MANY_VALUES and len(texts) > len(unread) + 1)


def _seldom_repeats(column: pd.Series) -> bool:
    return bool(column.nunique() > max(len(column) / 2, MANY_VALUES))


def _holds_text(column: pd.Series) -> bool:
    """Whether a column holds strings, perhaps among numbers, as a spreadsheet's column may."""
    if column.dtype.kind not in TEXT_KINDS:
        return False
    held = pd.api.types.infer_dtype(column)
    if held in ("mixed", "mixed-integer"):
        return all(issubclass(kind, str | Real) for kind in set(map(type, column.dropna())))
    return held == "string"


def _holds_numbers(column: pd.Series) -> bool:
    numeric = column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) == "boolean"
    return numeric and bool(column.count())


def _first_known(*hints: str | None) -> str | None:
    return next((hint for hint in hints if hint), None)
