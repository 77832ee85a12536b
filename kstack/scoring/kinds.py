"""Which kind of prediction serves which purpose, and how predictions are held."""

import numpy as np

from kstack._typing import Array, Kind, Need

#: The kinds that each need of a metric takes. It refuses the others.
TAKES: dict[Need, tuple[Kind, ...]] = {
    "probability": ("probability",),
    "order": ("probability", "margin", "rank", "label", "value"),
    "top": ("probability", "margin", "rank", "label"),
    "label": ("probability", "margin", "rank", "label", "value"),
    "value": ("value", "probability", "label"),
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

GET_PROBABILITIES = "Wrap a model that has no predict_proba in CalibratedClassifierCV"


def to_log(values: Array) -> Array:
    """Predictions on the scale where a log metric combines them."""
    return np.asarray(np.log1p(np.maximum(values, 0)))


def missing_rows(values: Array) -> Array:
    """Whether each row lacks a prediction."""
    return np.asarray(
        np.isnan(values)
        if values.ndim == 1
        else np.isnan(values @ np.ones(values.shape[1], values.dtype))
    )


def downcast(values: Array) -> Array:
    """Predictions in float32, which halves a large stack's memory, unless that would show."""
    if values.dtype == np.float32:
        return values
    some = values[:: max(1, len(values) // 1000)]
    if len(some := some[np.isfinite(some)]) and np.abs(some).max() > 1000 * some.std():
        return values  # Small differences on a large offset, as between timestamps.
    return values.astype(np.float32)
