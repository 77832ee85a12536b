"""The classification report and the correlations of errors, and what plots share with them."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from kstack._typing import Array, Rows
from kstack.combiners.base import CombinerContext, MemberArrays, covariance
from kstack.combiners.weights import calibration
from kstack.data.dataset import Dataset, join_targets
from kstack.data.tables import subsample, take_optional
from kstack.engine.results import Results
from kstack.exceptions import KstackError
from kstack.messages import some, suggest
from kstack.scoring.kinds import to_log
from kstack.scoring.predictions import Predictions, common_rows

#: Enough rows to pin a correlation to three decimals, and few enough to hold for every member.
_MAX_RESIDUALS = 200_000


def classification_report(member: Predictions) -> pd.DataFrame:
    """Precision, recall, F1 and support for each class or binary target, and their averages."""
    from sklearn.metrics import precision_recall_fscore_support

    dataset = member.dataset
    require_classes(dataset, "A classification report")
    if len(dataset.targets) > 1 and dataset.task == "regression":
        raise KstackError(
            "A classification report takes one target, or several binary ones. Use "
            "plot.confusion_matrix(target=...)."
        )
    true, y_pred, weights = true_and_predicted(member)
    # A class that is neither there nor predicted would count as zero in the macro average.
    names = (
        dataset.columns if true.ndim == 2 else dataset.targets[0].labels[np.union1d(true, y_pred)]
    )
    by_class, *averages = (
        precision_recall_fscore_support(
            true, y_pred, average=average, sample_weight=weights, zero_division=0
        )
        for average in (None, "micro", "macro", "weighted")
    )
    return pd.DataFrame(
        [*zip(*by_class, strict=True), *((*scores[:3], by_class[3].sum()) for scores in averages)],
        index=pd.Index([*pd.Index(names), "micro avg", "macro avg", "weighted avg"], dtype=object),
        columns=["precision", "recall", "f1", "support"],
    )


def correlations(results: Results, level: int | None) -> pd.DataFrame:
    """The weighted correlation of each pair's residuals, on the rows that all of them cover."""
    members = list(
        results.select(None if level is None else results.levels[level].members).values()
    )
    rows = subsample(shared_rows(members), _MAX_RESIDUALS // members[0].oof[0].size)
    weights = members[0].dataset.weights
    weights = None if weights is None else weights[rows]
    residuals = MemberArrays([_residuals(member, rows, weights) for member in members])
    products = covariance(residuals.blocks(), weights)[1]
    spread, names = np.sqrt(products.diagonal()), [member.name for member in members]
    with np.errstate(invalid="ignore", divide="ignore"):
        return pd.DataFrame((products / np.outer(spread, spread)).clip(-1, 1), names, names)


def shared_rows(members: Sequence[Predictions]) -> Rows:
    """The rows that count: those with a value from every member, and a weight above zero."""
    weights = members[0].dataset.weights
    rows = np.flatnonzero(common_rows(members) & (True if weights is None else weights > 0))
    if not len(rows):
        raise KstackError(
            f"No row with a weight has an out-of-fold value from each of "
            f"{some([member.name for member in members])}. Choose members that cover the same rows."
        )
    return rows


def best_first(members: Sequence[Predictions]) -> list[Predictions]:
    """Members from the best score to the worst, and then those that have none."""
    sign = members[0].dataset.metric.sign
    return sorted(members, key=lambda member: np.nan_to_num(-sign * member.score, nan=np.inf))


def target_number(dataset: Dataset, target: Hashable | None) -> int:
    """The position of the target of that name, or of the only one."""
    names = [candidate.name for candidate in dataset.targets]
    if target is None and len(names) > 1:
        raise KstackError(f"The stack has several targets. Pass target= one of: {some(names, 20)}.")
    if target is not None and str(target) not in names:
        raise KstackError(f"The stack has no target {target!r}. {suggest(target, names)}")
    return 0 if target is None else names.index(str(target))


def require_classes(dataset: Dataset, what: str) -> None:
    """Refuse a regression, unless its metric scores ordered labels."""
    if dataset.targets[0].classes is None:
        raise KstackError(
            f"{what} needs classes, and this stack is a regression. Use plot.residuals()."
        )


def true_and_predicted(member: Predictions) -> tuple[Array, Array, Array | None]:
    """The true class codes, the member's, and the weights of its out-of-fold rows.

    Under a metric that takes labels, they are the very labels that the member is scored on.
    """
    dataset, rows = member.dataset, shared_rows([member])
    y_pred = member.oof_labels[rows]
    true = join_targets([target.codes(target.y[rows]) for target in dataset.targets])
    if true.ndim == 2:
        # A missing label becomes a true negative, which counts in neither precision nor recall.
        missing = ~dataset.has_labels(rows)
        true[missing], y_pred[missing] = 0, 0
    return true, y_pred, None if dataset.weights is None else dataset.weights[rows]


def _residuals(member: Predictions, rows: Rows, weights: Array | None) -> Array:
    dataset, y_pred, truth = member.dataset, member.oof[rows], member.dataset.truth(rows)
    if member.kind in ("margin", "rank"):
        # Only as probabilities are they on the scale of the truth.
        parts = []
        for target, values in zip(dataset.targets, dataset.by_target(y_pred), strict=True):
            arrays = MemberArrays([values])
            context = CombinerContext(target, [member.kind], [member.threshold])
            known = np.arange(len(rows))[target.has_label(rows)]
            model = calibration(
                arrays.take(known), 0, target.y[rows[known]], take_optional(weights, known), context
            )
            parts.append(model.combine(arrays))
        y_pred = join_targets(parts)
    residuals = to_log(y_pred) - np.log1p(truth) if dataset.metric.log else y_pred - truth
    if len(dataset.targets) > 1:
        residuals[~dataset.has_labels(rows)] = 0
    return np.asarray(residuals)
