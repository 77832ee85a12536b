"""The kinds of prediction that metrics and averages accept, and helpers for their arrays."""

import numpy as np

from kstack._typing import Array, Kind, Need, TaskType

#: The kinds of prediction that a metric can score, by what the metric needs.
TAKES: dict[Need, tuple[Kind, ...]] = {
    "probability": ("probability",),
    "order": ("probability", "margin", "rank", "label", "value"),
    "top": ("probability", "margin", "rank", "label"),
    "label": ("probability", "margin", "rank", "label", "value"),
    "value": ("value", "probability", "label"),
}
#: The kinds of prediction that each task can have.
KINDS: dict[TaskType, tuple[Kind, ...]] = {
    "binary": ("probability", "margin", "rank", "label"),
    "multiclass": ("probability", "margin", "rank", "label"),
    "regression": ("value", "margin", "rank"),
}
#: The kind that a mean of each kind has. Only kinds with the same entry may be averaged together.
#: The combiners that learn take any mix, since they first turn each into probabilities or logits.
AVERAGES_AS: dict[Kind, Kind] = {
    "probability": "probability",
    "label": "probability",
    "margin": "margin",
    "rank": "rank",
    "value": "value",
}
#: The advice in errors about a member that has no probabilities.
GET_PROBABILITIES = "Wrap a model that has no predict_proba in CalibratedClassifierCV"


def to_log(values: Array) -> Array:
    """Predictions on the log1p scale, where they are combined under a metric such as rmsle."""
    return np.asarray(np.log1p(np.maximum(values, 0)))


def missing_rows(values: Array) -> Array:
    """Whether each row lacks a prediction."""
    if values.ndim > 1:
        # A row's sum is NaN if any of its values is, and this is faster than `any(axis=1)`.
        values = values @ np.ones(values.shape[1], values.dtype)
    return np.asarray(np.isnan(values))


def downcast(values: Array) -> Array:
    """Predictions in float32, which halves their memory, unless that would lose precision."""
    if values.dtype == np.float32:
        return values
    sample = values[:: max(1, len(values) // 1000)]
    sample = sample[np.isfinite(sample)]
    if len(sample) and np.abs(sample).max() > 1000 * sample.std():
        return values  # Small differences on a large offset, as between timestamps.
    return values.astype(np.float32)
