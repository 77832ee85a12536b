"""The classes that a member names, against the true ones."""

import numpy as np
import pandas as pd

from kstack.messages import KstackError
from kstack.problem.predictions import Predictions
from kstack.problem.problem import Problem, side_by_side
from kstack.problem.types import Array
from kstack.report.choosing import shared_rows


def require_classes(problem: Problem, what: str) -> None:
    """Refuse a regression, unless its metric scores ordered labels."""
    if problem.targets[0].classes is None:
        raise KstackError(
            f"{what} needs classes, and this stack is a regression. Use plot.residuals()."
        )


def judged(member: Predictions) -> tuple[Array, Array, Array | None]:
    """The true class codes, the member's, and the weights of its out-of-fold rows.

    Under a metric that takes labels, they are the very labels that the member is scored on.
    """
    problem, rows = member.problem, shared_rows([member])
    said = member.oof_labels[rows]
    true = side_by_side([target.codes(target.y[rows]) for target in problem.targets])
    return true, said, None if problem.weights is None else problem.weights[rows]


def classification_report(member: Predictions) -> pd.DataFrame:
    """Precision, recall, F1 and support for each class or binary target, and their averages."""
    from sklearn.metrics import precision_recall_fscore_support

    problem = member.problem
    require_classes(problem, "A classification report")
    if len(problem.targets) > 1 and problem.task == "regression":
        raise KstackError(
            "A classification report takes one target, or several binary ones. Use "
            "plot.confusion_matrix(target=...)."
        )
    true, said, weights = judged(member)
    # A class that is neither there nor predicted would count as zero in the macro average.
    names = problem.columns if true.ndim == 2 else problem.targets[0].labels[np.union1d(true, said)]
    each, *averages = (
        precision_recall_fscore_support(
            true, said, average=average, sample_weight=weights, zero_division=0
        )
        for average in (None, "micro", "macro", "weighted")
    )
    return pd.DataFrame(
        [*zip(*each, strict=True), *((*scores[:3], each[3].sum()) for scores in averages)],
        index=pd.Index([*pd.Index(names), "micro avg", "macro avg", "weighted avg"], dtype=object),
        columns=["precision", "recall", "f1", "support"],
    )
