"""Which of two labels is the positive class: the one whose probability is predicted."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from kstack.messages import KstackError, some
from kstack.problem.ids import text_of
from kstack.problem.target import Target

_PROBABILITY = "p|pr|prob|proba|probability|pred|predicted|prediction|score|likelihood"
#: Words that may stand beside a label in a column's name, and leave its meaning as it is.
_NEUTRAL = f"{_PROBABILITY}|is|has|was|of|flag|label|target|class|indicator|y"


def label_named(column: Hashable, labels: Iterable[Any]) -> Any | None:
    """The label that a column is named after, if there is just one.

    >>> [label_named(name, ["fraud", "legit"]) for name in ("isFraud", "P(legit)", "class")]
    ['fraud', 'legit', None]
    """
    name, found = _words(column), []
    for label in labels:
        text = " ?".join(_words(text_of(label)).split())
        pattern = f"({_PROBABILITY})( of)? {text}|{text} ({_PROBABILITY})"
        # A column called 0 or is_1 says nothing about the labels 0 and 1.
        if isinstance(label, str) and not label.isdecimal():
            pattern += f"|(({_NEUTRAL}) )*(is|has)?{text}( ({_NEUTRAL}))*"
        if text and re.fullmatch(pattern, name):
            found.append(label)
    return found[0] if len(found) == 1 else None


def with_positive_class(target: Target, pos_label: Any) -> Target:
    """The target with ``pos_label`` as its last class, or else any label that it is named after."""
    if target.task != "binary":
        if pos_label is not None:
            raise KstackError(
                f"pos_label= (--pos-label) is for two classes, and {target.name!r} is read as "
                f"{target.task}. Leave it out."
            )
        return target
    labels = target.labels.tolist()
    if pos_label is None:
        pos_label = label_named(target.name, labels)
    texts = [text_of(label) for label in labels]
    if pos_label is None or text_of(pos_label) == texts[1]:
        return target
    if text_of(pos_label) != texts[0]:
        raise KstackError(
            f"pos_label={pos_label!r} (--pos-label) is not a label of {target.name!r}. Choose "
            f"from: {some(texts)}."
        )
    return replace(target, y=1 - target.y, classes=target.labels[::-1].copy())


def _words(name: Hashable) -> str:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))
