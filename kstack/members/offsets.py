"""``offset=``: another member's predictions, on the scale where a model adds to them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax
from sklearn.base import BaseEstimator

from kstack._typing import Array, Link
from kstack.data.target import Target
from kstack.exceptions import KstackError
from kstack.members.base import Inputs
from kstack.members.introspection import (
    booster_for,
    estimator_type,
    is_ranker,
    needs_positive_target,
    transforms_target,
)
from kstack.messages import suggest
from kstack.scoring.kinds import to_log

#: Probabilities and values are kept this far from where their margin is infinite.
_EPS = 1e-6


def link_of(estimator: BaseEstimator) -> Link:
    """The scale on which a last step adds to its offset. All but boosters learn residuals."""
    booster = booster_for(estimator)
    if booster is None or is_ranker(estimator):
        return "identity"
    return "logit" if estimator_type(estimator) == "classifier" else booster.link(estimator)


def check_offset(estimator: BaseEstimator, target: Target, fit_params: Mapping[str, Any]) -> None:
    """Refuse a last step whose predictions would not be the offset plus what it learns."""
    reason = None
    booster, classifies = booster_for(estimator), estimator_type(estimator) == "classifier"
    if classifies and target.task == "regression":
        reason = "The offset is a value, and it learns classes. Use a regressor."
    elif booster and fit_params.get(booster.warm_start_name) is not None:
        reason = "A warm start has margins of its own. Leave one of them out."
    elif booster and (option := booster.option_against_offset(estimator, target)):
        reason = f"It does not go with {option}. Leave one of them out."
    elif classifies and not booster:
        reason = "Use XGBoost, LightGBM or CatBoost, or a regressor, which learns the residuals."
    elif not booster and (needs_positive_target(estimator) or transforms_target(estimator)):
        reason = "It would learn residuals, which may be negative. Use a plain regressor."
    if reason:
        raise KstackError(f"{type(estimator).__name__} cannot start from an offset. {reason}")


def offset_for(
    name: str, inputs: Inputs, number: int | None, estimator: BaseEstimator, *, log: bool
) -> Array:
    """A member's predictions for target ``number``, or for all, as a last step's offset."""
    if name not in inputs.below:
        hint = suggest(name, inputs.below) if inputs.below else "Put it on a level above that one."
        raise KstackError(f"offset= names {name!r}, which its level does not see. {hint}")
    member, dataset, values = inputs.below[name], inputs.dataset, inputs.predictions[name]
    values = (values if number is None else dataset.by_target(values)[number]).astype(np.float64)
    if is_ranker(estimator):
        return values
    if member.kind in ("rank", "label"):
        raise KstackError(
            f"The {member.kind}s of {name!r} are no offset. Name a member that predicts "
            "probabilities, margins or values."
        )
    link, multiclass = link_of(estimator), dataset.task == "multiclass"
    if member.kind == "value" and log:
        values = to_log(values)
    # A regressor's margins on two classes lie around 0.5, and are read as probabilities.
    if member.kind == "margin" and member.threshold == 0 and dataset.task != "regression":
        return values if link == "logit" else np.asarray(expit(values))
    if link == "log" or (link == "logit" and multiclass):
        return np.asarray(np.log(np.maximum(values, _EPS)))
    return np.asarray(logit(np.clip(values, _EPS, 1 - _EPS))) if link == "logit" else values


def from_margins(margins: Array, link: Link, target: Target) -> Array:
    """The probabilities or values that some margins stand for."""
    if link != "logit":
        return np.exp(margins) if link == "log" else margins
    is_softmax = margins.ndim > target.y.ndim
    return np.asarray(softmax(margins, axis=1) if is_softmax else expit(margins))
