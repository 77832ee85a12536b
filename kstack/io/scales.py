"""Recognising the scale of third-party predictions: probabilities, logits, ranks, labels, logs."""

import numpy as np

from kstack._typing import Array, Kind
from kstack.data.dataset import Dataset
from kstack.data.tables import subsample
from kstack.exceptions import KstackError
from kstack.members.imported import Imported
from kstack.messages import notice, suggest
from kstack.scoring.kinds import downcast, missing_rows, to_log
from kstack.scoring.predictions import some_covered

_REGRESSION_KINDS = ("value", "log", "margin", "rank")
#: The kind of prediction for each ``kind=`` of a classification.
_CLASSIFICATION_KINDS: dict[str, Kind] = {
    "probability": "probability",
    "margin": "margin",
    "logit": "margin",
    "rank": "rank",
    "label": "label",
}


def on_stack_scale(
    oof: Array, test: Array | None, dataset: Dataset, *, name: str, origin: str, kind: str | None
) -> Imported:
    """A member with both halves on the stack's scale. Unless ``kind`` is given, it is inferred."""
    allowed = _REGRESSION_KINDS if dataset.task == "regression" else _CLASSIFICATION_KINDS
    if kind not in (None, *allowed):
        raise KstackError(
            f"kind={kind!r} does not suit a {dataset.task} task. {suggest(kind, allowed)}"
        )
    refuse_infinities(oof, test, origin)
    found: Kind = "value"
    threshold, notes = 0.5, []
    only_order = kind is None and dataset.task == "regression" and dataset.metric.needs == "order"
    if only_order and not is_on_target_scale(oof, dataset):
        kind = "margin"
    if dataset.task != "regression" or kind in ("margin", "rank"):
        if kind is None and _are_percentages(oof, dataset):
            oof, test = oof / 100, None if test is None else test / 100
        found = (
            _infer_kind(oof, test, origin, dataset) if kind is None else _CLASSIFICATION_KINDS[kind]
        )
        if found == "rank":
            # The halves differ in length, so their ranks are comparable only as fractions.
            oof, test = _as_fractions(oof), None if test is None else _as_fractions(test)
        if found == "margin" and (kind == "logit" or not _are_regressor_scores(oof, dataset)):
            threshold = 0.0
    elif transform := _log_transform(oof, origin, dataset, kind):
        if kind is None:
            notice(f"{origin} is on the {transform} scale of the target, and is converted back.")
        oof, test = _undo_log(oof, test, transform)
        notes.append(f"converted from {transform}")
    return Imported(
        name=name,
        origin=origin,
        oof=downcast(oof),
        test=None if test is None else downcast(test),
        kind=found,
        threshold=threshold,
        notes=tuple(notes),
    )


def is_on_target_scale(oof: Array, dataset: Dataset) -> bool:
    """Whether the median of a regression's predictions lies about within the target's range."""
    truth = dataset.truth(subsample(np.arange(dataset.n_rows)))
    median, spread = np.nanmedian(subsample(oof), axis=0), truth.std(axis=0)
    low, high = np.quantile(truth, [0.01, 0.99], axis=0)
    return not np.any((median < low - spread / 2) | (median > high + spread / 2))


def refuse_infinities(oof: Array, test: Array | None, origin: str) -> None:
    """Raise if a half has an infinite prediction, or none at all."""
    for half, values in (("out-of-fold", oof), ("test", test)):
        if values is not None and (number := np.count_nonzero(np.isinf(values))):
            raise KstackError(f"{origin} has {number:,} infinite {half} predictions. Clip them.")
        if values is not None and np.isnan(values).all():
            raise KstackError(f"{origin} has no {half} predictions: all of them are missing.")


def _infer_kind(oof: Array, test: Array | None, origin: str, dataset: Dataset) -> Kind:
    """The kind of the out-of-fold half, with which the test half must agree."""
    kind = _kind_of(oof, dataset)
    if test is None:
        return kind
    test_kind = _kind_of(test, dataset)
    if not _same_scale(kind, test_kind, oof, test):
        raise KstackError(
            f"{origin} holds {kind}s, and its test half {test_kind}s. An upper level needs both on "
            "one scale: ask for the test predictions as the model gave them, or pass kind=."
        )
    return kind


def _kind_of(values: Array, dataset: Dataset) -> Kind:
    known = _predicted_rows(values)
    if np.isin(subsample(known), (0, 1)).all():
        return "label"
    if known.min() >= 0 and all(_are_ranks(column) for column in known.T):
        return "rank"
    sums_to_one = dataset.task != "multiclass" or np.abs(known.sum(axis=1) - 1).max() < 0.02
    in_range = known.min() >= 0 and known.max() <= 1 + 1e-6
    return "probability" if in_range and sums_to_one else "margin"


def _same_scale(kind: Kind, test_kind: Kind, oof: Array, test: Array) -> bool:
    if kind == test_kind or len(test) < 20:
        return True
    quartiles = [0.25, 0.5, 0.75]
    if kind == "rank" and np.abs(np.nanquantile(test, quartiles) - quartiles).max() > 0.1:
        return False
    # The mean of five folds' labels or ranks, or of a regressor's scores, looks like a probability.
    return test_kind == "probability" and (kind != "margin" or _near_unit_range(oof))


def _are_ranks(column: Array) -> bool:
    """Whether values are ranks, which are far more even than even a uniform sample."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) < 10:
        return False
    ranks = counts.cumsum() - (counts - 1) / 2
    fractions = values / (len(column) if values[-1] > 1 + 1e-6 else 1)
    return bool(
        np.abs(fractions - ranks / len(column)).max()
        < max(0.25 / len(column) ** 0.5, 1.01 / len(column))
    )


def _are_percentages(oof: Array, dataset: Dataset) -> bool:
    in_range = 0 <= np.nanmin(oof) <= 1 < np.nanmax(oof) - 1e-6 <= 100
    return bool(in_range) and _near_base_rate(oof / 100, dataset, 0.3)


def _are_regressor_scores(margins: Array, dataset: Dataset) -> bool:
    """Whether margins lie around 0 to 1, as a regressor's do. Logits lie around 0."""
    return _near_unit_range(margins) and _near_base_rate(margins, dataset)


def _near_unit_range(values: Array) -> bool:
    return bool(np.nanmin(values) > -1 and np.nanmax(values) < 2)


def _near_base_rate(oof: Array, dataset: Dataset, tolerance: float = 0.5) -> bool:
    """Whether the mean prediction is near the share of positive labels."""
    rate = dataset.truth(subsample(np.arange(dataset.n_rows))).mean()
    return bool(abs(np.nanmean(oof) - rate) < tolerance * min(rate, 1 - rate))


def _as_fractions(ranks: Array) -> Array:
    return ranks / len(_predicted_rows(ranks)) if np.nanmax(ranks) > 1 + 1e-6 else ranks


def _log_transform(oof: Array, origin: str, dataset: Dataset, kind: str | None) -> str | None:
    """The transform of the target that was predicted: "log", "log1p" or None."""
    rows = some_covered(oof)
    y_pred, truth = oof[rows], dataset.truth(rows)
    is_log = kind == "log"
    if kind is None and truth.min() >= 0:
        # Both errors are taken on the log scale, where neither can overflow.
        error_as_logs = np.mean((np.maximum(y_pred, 0) - np.log1p(truth)) ** 2)
        error_as_values = np.mean((to_log(y_pred) - np.log1p(truth)) ** 2)
        is_log = bool(error_as_logs < 0.5 * error_as_values)
        if not is_log and dataset.metric.log and error_as_logs < 0.9 * error_as_values:
            raise KstackError(
                f"{origin} may hold values or their log1p: the target's scale does not tell. "
                "Pass kind='value' or kind='log'."
            )
    if not is_log:
        return None
    # Only a bias that stands out from the noise tells log from log1p, the likelier of the two.
    bias = y_pred.mean() - np.log1p(truth).mean()
    bias_of_log = np.mean(np.log(truth) - np.log1p(truth)) if truth.min() > 0 else 0
    standard_error = np.std(y_pred - np.log1p(truth)) / len(y_pred) ** 0.5
    return "log" if bias < bias_of_log / 2 < -2 * standard_error else "log1p"


def _undo_log(oof: Array, test: Array | None, transform: str) -> tuple[Array, Array | None]:
    inverse = np.exp if transform == "log" else np.expm1
    if test is not None:
        # A test half that was written as a submission has been converted back already.
        centre, sample = oof[some_covered(oof)].mean(), subsample(_predicted_rows(test))
        if abs(sample.mean() - centre) <= abs(to_log(sample).mean() - centre):
            test = inverse(test.astype(float))
    return inverse(oof.astype(float)), test


def _predicted_rows(values: Array) -> Array:
    flat = values.reshape(len(values), -1)
    return np.asarray(flat[~missing_rows(values)])
