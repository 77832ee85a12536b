"""The error that kstack raises, its notices, and the phrases they share."""

import sys
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice


class KstackError(Exception):
    """A fault that is the user's to fix. The message names the cause and the cure."""


def notice(text: str) -> None:
    """Say something that the user must see even under ``verbose=False``."""
    print(f"kstack: {text}", file=sys.stderr)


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
