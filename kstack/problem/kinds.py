"""Which kind of prediction serves which purpose, and how it is converted."""

import numpy as np

from kstack.problem.metrics import Scoring
from kstack.problem.target import Target
from kstack.problem.types import Array, Kind, Need

#: The kinds that each need of a metric takes. It refuses the others.
TAKES: dict[Need, tuple[Kind, ...]] = {
    "probability": ("probability",),
    "order": ("probability", "margin", "label"),
    "top": ("probability", "margin", "label"),
    "label": ("probability", "margin", "label", "value"),
    "value": ("value", "probability", "label"),
}

#: The kind that a mean of each kind has. Only kinds with the same entry may be averaged together.
AVERAGES_AS: dict[Kind, Kind] = {
    "probability": "probability",
    "label": "probability",
    "margin": "margin",
    "value": "value",
}

GET_PROBABILITIES = "Wrap a model that has no predict_proba in CalibratedClassifierCV"


def cut_points(target: Target) -> Array:
    """Where a value passes from one ordered label to the next."""
    return np.asarray((target.labels[:-1] + target.labels[1:]) / 2)


def convert(predicted: Array, threshold: float, target: Target, metric: Scoring) -> Array:
    """One target's predictions in the form that the metric needs; labels as class codes."""
    if metric.needs == "top":
        return np.argsort(-predicted, axis=1, kind="stable")[:, : metric.top]
    if metric.needs != "label":
        return np.maximum(predicted, 0) if metric.log else predicted
    if target.task == "regression":
        return np.searchsorted(cut_points(target), predicted)
    if target.task == "binary":
        return (predicted > threshold).astype(np.intp)
    return np.asarray(predicted.argmax(axis=1))


def to_log(values: Array) -> Array:
    """Predictions on the scale where a log metric combines them."""
    return np.asarray(np.log1p(np.maximum(values, 0)))
