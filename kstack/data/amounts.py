"""Numbers that are written as text: ``$20,377``, ``1.204,5``, ``(12.50)``, ``12%``, ``80 kg``."""

import re
import unicodedata
from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from kstack._typing import Array
from kstack.data.ids import texts_of

DECIMAL_MARKS = (".", ",")
_CURRENCY = r"(?:[A-Z]{0,2}\$|[£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?)"
_AMOUNT = rf"""^
    (?P<bracket>\()? (?P<sign>[-+])? [ ]? (?P<prefix>{_CURRENCY})? [ ]? (?P<inner_sign>[-(])?
    (?P<digits>[0-9.,' ]*[0-9]) (?P<exponent>[eE][-+]?[0-9]+)? (?P<trailing_sign>-)? \)? [ ]?
    (?P<suffix>%|{_CURRENCY}|°?[^\W\d]+(?:/[^\W\d]+)?[23]?)? \)?
$"""
_PLAIN_SIGNS = str.maketrans("\u2212\u2013\u2019", "--'")
#: By decimal mark: digits that are bare, in groups of three, or grouped as in India.
_DIGITS = {
    ".": r"(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d+)?",
    ",": r"(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,\d+)?",
}


class Amounts:
    """A parser for amounts. It splits each text into its sign, its digits and its unit.

    Examples
    --------
    >>> amounts = Amounts(pd.Series(["$1,204.5", "($20)", "?"]))
    >>> amounts.unit, amounts.decimal_marks(), amounts.values(".").tolist()
    ('$', ['.'], [1204.5, -20.0, nan])
    """

    def __init__(self, texts: pd.Series) -> None:
        texts = texts.astype(object).map(_normalised).astype(object)
        self._parts = texts.str.extract(_AMOUNT, flags=re.VERBOSE).fillna("")
        self._infinite = texts.str.fullmatch("(?i)[-+]?inf(inity)?").to_numpy(bool)
        self._parts.loc[self._infinite, "sign"] = texts[self._infinite].str[0]
        singular_suffix = self._parts["suffix"].str.replace("(?<=[a-z]{2})s$", "", regex=True)
        self._units = self._parts["prefix"] + singular_suffix
        counts = self._units[self._units != ""].value_counts()
        #: The currencies, units and per cent signs that occur, most frequent first.
        self.units: list[str] = counts.index.tolist()
        self.unit = self.units[0] if self.units else ""
        # A word beside only some of the numbers may scale them, as the k of 12k does.
        if is_word_unit(self.unit) and counts.iloc[0] < self.has_digits.sum() / 2:
            self.unit = ""

    @property
    def has_digits(self) -> Array:
        """Whether each text is an amount of some kind."""
        return (self._parts["digits"] != "").to_numpy(bool)

    def decimal_marks(self) -> list[str]:
        """The decimal marks that parse the most texts: two if ambiguous, none if none is used."""
        digits = self._parts["digits"]
        if not digits.str.contains("[.,]").any():
            return []
        counts = {mark: digits.str.fullmatch(_DIGITS[mark]).sum() for mark in DECIMAL_MARKS}
        return [mark for mark, count in counts.items() if count == max(counts.values())]

    def usual_decimal_mark(self) -> str | None:
        """The conventional decimal mark for this unit, to break a tie between the two."""
        if not self._parts["digits"].str.contains(",").any():
            return None if self.unit in ("€", "EUR") else "."
        return "." if self.unit in ("$", "US$", "USD", "£", "GBP", "¥", "₹") else None

    def values(self, decimal: str) -> Array:
        """The numbers. 12% is 0.12. A text that is no number, or has another unit, is NaN."""
        parts = self._parts
        bare_allowed = not is_word_unit(self.unit)
        same_unit = (self._units == self.unit) | ((self._units == "") & bare_allowed)
        readable = same_unit & parts["digits"].str.fullmatch(_DIGITS[decimal]).astype(bool)
        digits = parts["digits"].str.replace(f"[^0-9{decimal}]", "", regex=True)
        exponent = parts["exponent"].mask(self._units == "%", "e-2")
        plain = (digits.str.replace(",", ".") + exponent).where(readable)
        signs = parts["bracket"] + parts["sign"] + parts["inner_sign"] + parts["trailing_sign"]
        sign = np.where(signs.str.contains("[-(]"), -1.0, 1.0)
        magnitudes = pd.to_numeric(plain, errors="coerce").to_numpy(np.float64)
        return np.asarray(sign * np.where(self._infinite, np.inf, magnitudes))


def decimal_mark_of(table: pd.DataFrame, text_columns: Iterable[Hashable]) -> str | None:
    """A table's decimal mark, judging by its first rows: by ``text_columns``, or else by floats."""
    head = table.iloc[:1000]
    found_marks = set()
    for name in text_columns:
        texts = texts_of(head[name].dropna().unique())
        if not re.search(r"\d[.,]\d", "\n".join(texts.tolist())):
            continue
        amounts = Amounts(pd.Series(texts))
        marks = amounts.decimal_marks()
        if len(marks) == 1 and np.isfinite(amounts.values(marks[0])).mean() > 0.9:
            found_marks.add(marks[0])
    if not found_marks and (head.select_dtypes(float).astype(float) % 1 > 0).any(axis=None):
        return "."
    return found_marks.pop() if len(found_marks) == 1 else None


def is_amount(text: str) -> bool:
    """Whether a text is a number, perhaps with a sign, a currency or a unit."""
    return bool(re.match(_AMOUNT, _normalised(text), re.VERBOSE))


def is_word_unit(unit: str) -> bool:
    """Whether a unit is something other than a currency or a per cent sign."""
    return not re.fullmatch(f"|%|{_CURRENCY}", unit)


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().translate(_PLAIN_SIGNS)
