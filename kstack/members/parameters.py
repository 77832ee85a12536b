"""Reading and changing a member's parameters by name, whatever its library calls them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from kstack.exceptions import KstackError
from kstack.members.introspection import (
    booster_for,
    clone,
    is_function,
    is_pipeline,
    keywords,
    parameters,
    public_attributes,
)
from kstack.members.model import Model
from kstack.messages import some

#: A `Model` or a combiner.
MemberT = TypeVar("MemberT")


def get_param(member: object, name: str) -> Any:
    """A parameter as `with_params` names it. None if it is unset, and ``...`` if unknown."""
    owner: BaseEstimator = member.estimator if isinstance(member, Model) else member
    if is_function(owner):
        return keywords(owner).get(name, ...)
    while is_pipeline(owner):
        step, name = _route(owner, name)
        owner = owner.named_steps[step]
    if booster := booster_for(owner):
        return booster.value(owner, name) if name else owner
    for attribute in filter(None, name.split("__")):
        owner = getattr(owner, attribute, ...)
    return owner


def with_params(member: MemberT, settings: Mapping[str, object]) -> MemberT:
    """A copy with other parameters. In a pipeline, a name without a step means the last step."""
    if not settings:
        return member
    try:
        if not isinstance(member, Model):
            return type(member)(**(parameters(member) or vars(member)) | dict(settings))
        if is_function(member.estimator):
            return replace(member, estimator=_with_keywords(member.estimator, settings))
        estimator = clone(member.estimator)
        _set_params(estimator, clone(dict(settings)))
    except (TypeError, ValueError) as error:
        raise KstackError(str(error)) from error
    return replace(member, estimator=estimator)


def _with_keywords(function: Callable[..., object], settings: Mapping[str, object]) -> object:
    """A function with some keywords set, or a copy of a callable object with some attributes."""
    if settings.keys() <= public_attributes(function).keys():
        changed = copy.copy(function)
        vars(changed).update(settings)
        return changed
    try:
        inspect.signature(function).bind_partial(**settings)
    except TypeError as error:
        known = some(keywords(function), 12) or "none"
        raise KstackError(f"The function {error}. Its parameters are: {known}.") from error
    return partial(function, **settings)


def _route(pipeline: Pipeline, name: str) -> tuple[str, str]:
    """The step that a name is for, and the rest of the name."""
    step, _, rest = name.partition("__")
    return (step, rest) if step in pipeline.named_steps else (pipeline.steps[-1][0], name)


def _set_params(estimator: BaseEstimator, settings: Mapping[str, object]) -> None:
    if is_pipeline(estimator):
        by_step: dict[str, dict[str, object]] = {}
        for name, value in settings.items():
            step, rest = _route(estimator, name)
            if rest:
                by_step.setdefault(step, {})[rest] = value
            else:
                estimator.set_params(**{step: value})
        for step, step_settings in by_step.items():
            _set_params(estimator.named_steps[step], step_settings)
    elif hasattr(estimator, "set_params"):
        if booster := booster_for(estimator):
            synonyms = {other for name in settings for other in booster.names_for(name)}
            booster.clear(estimator, synonyms - set(settings))
        estimator.set_params(**settings)
    else:
        if unknown := [name for name in settings if not hasattr(estimator, name)]:
            raise KstackError(
                f"{type(estimator).__name__} has no attribute {some(unknown)} to set."
            )
        vars(estimator).update(settings)
