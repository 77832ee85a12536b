"""Which members, rows and target a picture or a table shows."""

from collections.abc import Hashable, Sequence

import numpy as np

from kstack.messages import KstackError, some, suggest
from kstack.problem.predictions import Predictions, common_rows
from kstack.problem.problem import Problem
from kstack.problem.types import Rows


def shared_rows(members: Sequence[Predictions]) -> Rows:
    """The rows that count: those with a value from every member, and a weight above zero."""
    weights = members[0].problem.weights
    rows = np.flatnonzero(common_rows(members) & (True if weights is None else weights > 0))
    if not len(rows):
        raise KstackError(
            f"No row with a weight has an out-of-fold value from each of "
            f"{some([member.name for member in members])}. Choose members that cover the same rows."
        )
    return rows


def best_first(members: Sequence[Predictions]) -> list[Predictions]:
    """Members by their own scores, and last those that have none."""
    sign = -1 if members[0].problem.metric.greater_is_better else 1
    return sorted(members, key=lambda member: np.nan_to_num(sign * member.score, nan=np.inf))


def target_number(problem: Problem, target: Hashable | None) -> int:
    """The position of the target of that name, or of the only one."""
    names = [own.name for own in problem.targets]
    if target is None and len(names) > 1:
        raise KstackError(f"The stack has several targets. Pass target= one of: {some(names, 20)}.")
    if target is not None and str(target) not in names:
        raise KstackError(f"The stack has no target {target!r}. {suggest(target, names)}")
    return 0 if target is None else names.index(str(target))
