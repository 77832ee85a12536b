"""Notices, and the phrases that notices and errors share."""

import logging
import sys
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice


class _PlainHandler(logging.Handler):
    """Prints a record as one line on the current standard error, which a notebook may replace."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if sys.stderr not in streams:  # Or else the user's own handler prints it there.
            print(f"kstack: {record.getMessage()}", file=sys.stderr)


# Not `warnings`: many notebooks begin by ignoring all of those, and notices must still be seen.
_logger = logging.getLogger("kstack")
_logger.addHandler(_PlainHandler())
_logger.setLevel(logging.WARNING)


def notice(text: str) -> None:
    """Log something that the user must see, even under ``verbose=False``."""
    _logger.warning(text, stacklevel=2)


def some(items: Collection[object], most: int = 5) -> str:
    """List the first few items.

    >>> some(range(3)), some(range(9), most=2)
    ('0, 1, 2', '0, 1 and 7 more')
    """
    shown = ", ".join(str(item) for item in islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def count(number: int, noun: str) -> str:
    """A number and its noun.

    >>> count(1, "row"), count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggest(name: object, choices: Iterable[object]) -> str:
    """A sentence that points to the likely meaning of a name that is not among ``choices``.

    >>> suggest("lgmb", ["lgbm", "cat"])
    "Did you mean 'lgbm'?"
    """
    names = [str(choice) for choice in choices]
    close = get_close_matches(str(name), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {some(names, 20)}."
