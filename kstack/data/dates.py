"""Dates that are written as text, in any common spelling. pandas parses them."""

import re
from collections.abc import Hashable
from functools import cached_property

import numpy as np
import pandas as pd

from kstack.data.ids import TEXT_KINDS, texts_of

#: The formats that depend on the order of day, month and year, with spaces for any separator.
DATE_ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d",),
}
_UNAMBIGUOUS_FORMATS = (
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%m %Y", "%b %Y", "%b %y"),
)
_TIME = (
    r"(?:(?<=\d)[T_]|(?<=\d{4}):|,? (?:at )?)"
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[AP]M)?"
    r" ?(?P<zone>Z|UTC|GMT)? ?(?P<offset>[-+]\d\d(?::?\d\d)?)?"
    # A zone's name, such as PST, does not determine its offset, so it is ignored.
    r"(?: ?(?-i:[A-Z]{2,4}T)| ?\([^)]+\)| ?\[[^]]+\])?"
)
_COMPACT_TIME = r"^(\d{8})[T_ ](\d\d)(\d\d)(\d\d)"
_WEEKDAY = r"\b(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b[.,]*"
_YEAR, _MONTH = r"(?:1[6-9]|2[0-2])\d\d", r"(?:0?[1-9]|1[0-2])"
_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
#: What a date looks like without its time. It keeps out versions, ranges and codes.
_DATE_PATTERNS = "|".join(
    (
        r"\d{4}[-/. 年] ?\d\d?[-/. 月] ?\d\d?[.日]?",
        r"\d\d?[-/. ] ?\d\d?[-/. ] ?\d{4}",
        r"\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d",
        rf"{_YEAR}[01]\d[0-3]\d",
        rf"{_YEAR}[-/]{_MONTH}|{_MONTH}[-/]{_YEAR}",
        # With the month's name in any language, so that one which pandas cannot read is reported.
        rf"{_DAY}(?:\.? |[-/])(?:de |of )?[^\W\d]{{3,}}[.,]*[-/ ](?:de )?{_YEAR}",
        rf"{_DAY}[-/. ]*{_MONTH_NAME}[-/, ]*(?:\d\d|\d{{4}})",
        rf"{_MONTH_NAME}[-/ ]{_DAY}[-/, ]+(?:\d\d|\d{{4}})",
        rf"\d{{4}}[-/ ]{_MONTH_NAME}[-/ ]\d\d?|{_MONTH_NAME}(?:[-/, ]+\d{{4}}|-\d\d)",
    )
)
#: Two-digit years are put in the century that brings their mean closest to this year.
_TYPICAL_YEAR = 1990


class DateTexts:
    """A parser for dates. It splits each text into a date, a time of day and a UTC offset.

    Examples
    --------
    >>> texts = DateTexts(pd.Series(["1/2/24 3:30 PM", "1/31/24"]))
    >>> texts.orders(), as_iso(texts.local_times("mdy")).tolist()
    (['mdy'], ['2024-01-02 15:30:00', '2024-01-31 00:00:00'])
    """

    def __init__(self, texts: pd.Series) -> None:
        texts = texts.astype(object).reset_index(drop=True).str.normalize("NFKC")
        pattern = rf"^(?P<date>.*?)(?:{_TIME}(?P<year> \d{{4}})?)?$"
        texts = texts.str.strip().str.replace(_COMPACT_TIME, r"\1T\2:\3:\4", regex=True)
        self._parts = texts.str.extract(pattern, flags=re.IGNORECASE)
        dates = self._parts["date"].fillna("") + self._parts["year"].fillna("")
        # Many times share a date, which is parsed once.
        self._codes, distinct = pd.factorize(dates)
        bare = pd.Series(distinct, dtype=object).str.lower().str.replace(_WEEKDAY, "", regex=True)
        self._dates = bare.str.strip().where(lambda dates: dates.str.fullmatch(_DATE_PATTERNS), "")

    @property
    def share_like_dates(self) -> float:
        """The share of the texts that have the shape of a date, whether or not they are valid."""
        return float((self._dates != "").to_numpy()[self._codes].mean())

    def orders(self) -> list[str]:
        """The date orders that parse the most texts. Empty if the order makes no difference."""
        parsed = {order: self._days(order) for order in DATE_ORDERS}
        most = max(days.count() for days in parsed.values())
        parsed = {order: days for order, days in parsed.items() if days.count() == most}
        first = next(iter(parsed.values()))
        if all(days.equals(first) for days in parsed.values()):
            return list(parsed) if len(parsed) == 1 else []
        # Most dates like 31/01/24 are also valid year first, but are then spread over decades.
        spans = {order: days.max() - days.min() for order, days in parsed.items()}
        if "ymd" in spans and spans["ymd"] > min(spans.values()):
            del parsed["ymd"]
        return list(parsed)

    def can_be(self, order: str) -> bool:
        """Whether no other order parses more of the texts."""
        return self._days(order).count() == max(self._days(other).count() for other in DATE_ORDERS)

    def mean_year(self, order: str | None) -> int:
        """The circular mean of the years modulo 100, so that their century does not matter."""
        years = self._days(order).dt.year.dropna().unique()
        angle = np.angle(np.exp(2j * np.pi * (years - _TYPICAL_YEAR) / 100).sum())
        return _TYPICAL_YEAR + round(float(angle) * 100 / (2 * np.pi))

    def local_times(self, order: str | None, mean_year: int = _TYPICAL_YEAR) -> pd.Series:
        """The times, ignoring offsets, or NaT. Two-digit years are put near ``mean_year``."""
        parts = self._parts
        hour, minute, second = (
            parts[unit].astype(float).fillna(0) for unit in ("hour", "minute", "second")
        )
        half = parts["half"].fillna("").str.upper()
        hour = hour.where(half == "", hour % 12 + 12 * (half == "PM"))
        seconds = (3600 * hour + 60 * minute + second).where((hour <= 24) & (minute < 60))
        days = self._days(order, mean_year).take(self._codes).reset_index(drop=True)
        return days + pd.to_timedelta((seconds * 1e6).round(), "us").astype("m8[us]")

    def offsets(self) -> pd.Series:
        """Each text's offset from UTC in minutes, or NaN where it states none."""
        digits = self._parts["offset"].fillna("").str.replace(":", "").str.ljust(5, "0")
        hours_and_minutes = digits.astype(int)
        minutes = np.sign(hours_and_minutes) * (
            hours_and_minutes.abs() // 100 * 60 + hours_and_minutes.abs() % 100
        )
        stated = self._parts["offset"].notna() | self._parts["zone"].notna()
        return pd.Series(minutes).where(stated)

    @cached_property
    def _normalised(self) -> pd.Series:
        """The dates with single spaces between their parts, and three-letter month names."""
        dates = self._dates.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", regex=True)
        dates = dates.str.replace(r"(?<=\d)(?:st|nd|rd|th)\b|\bof\b", "", regex=True)
        dates = dates.str.replace(r"([a-z]{3})[a-z]*", r" \1 ", regex=True)
        return dates.str.replace(r"[-/., 年月日]+", " ", regex=True).str.strip()

    def _days(self, order: str | None, mean_year: int | None = None) -> pd.Series:
        formats = (*_UNAMBIGUOUS_FORMATS, *DATE_ORDERS[order or "dmy"])
        days = pd.Series(pd.NaT, self._dates.index, dtype="M8[us]")
        for date_format in formats:
            unparsed = self._normalised[days.isna() & (self._normalised != "")]
            if unparsed.empty:
                break
            parsed = pd.to_datetime(unparsed, format=date_format, errors="coerce").dropna()
            if "%y" in date_format and mean_year is not None:
                parsed = parsed.mask(
                    parsed.dt.year > mean_year + 50, parsed - pd.DateOffset(years=100)
                )
            days[parsed.index] = parsed.astype("M8[us]")
        return days


def as_iso(times: pd.Series) -> pd.Series:
    """Times as ISO text, without a time of day if all are at midnight."""
    return times.astype(str).astype(object).where(times.notna())


def as_times(column: pd.Series) -> pd.Series:
    """A column of dates, periods or ISO text as times in UTC."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    return pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)


def is_iso(column: pd.Series) -> bool:
    """Whether a column of text holds dates in ISO form, and nothing else."""
    values = column.dropna()
    if values.empty or not re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?", values.iloc[0]):
        return False
    return bool(as_times(values).notna().all())


def holds_dates(column: pd.Series) -> bool:
    """Whether a column holds dates, after `ColumnTypes.convert` has put them in ISO form."""
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    if column.dtype.kind not in TEXT_KINDS:
        return False
    head = column.iloc[:100] if column.iloc[:100].count() else column
    inferred = pd.api.types.infer_dtype(head)
    return inferred in ("date", "datetime") or (inferred == "string" and is_iso(head))


def compact_date_columns(table: pd.DataFrame) -> list[Hashable]:
    """The columns of numbers that hold dates such as 20240131."""
    head = table.iloc[:100].select_dtypes("number", exclude=["timedelta", "complex"])
    numbers = head.to_numpy(np.float64, na_value=np.nan)
    in_range = (numbers >= 19_000_101) & (numbers <= 21_001_231)
    found = []
    for name in head.columns[in_range.any(axis=0) & (in_range | np.isnan(numbers)).all(axis=0)]:
        texts = texts_of(table[name].dropna().unique())
        if pd.to_datetime(texts, format="%Y%m%d", errors="coerce").notna().all():
            found.append(name)
    return found


def are_seasons(texts: pd.Series) -> bool:
    """Whether all texts are pairs of years, such as 2011-12, which look like year and month."""
    years = texts.str.extract(r"^(\d{4})[-/](\d\d)$").astype(float)
    return years[0].nunique() > 1 and bool(((years[0] + 1) % 100 == years[1]).all())


def may_be_date(text: str) -> bool:
    """A quick test that most text which is not a date fails."""
    return bool(re.search(r"\d\D+\d|\d{8}|[^\W\d]{3}\W+\d\d", text))
