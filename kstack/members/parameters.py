"""Reading and changing a member's parameters by name, whatever its library calls them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

from kstack.exceptions import KstackError
from kstack.members.introspection import booster_for, clone, is_pipeline, parameters
from kstack.members.model import Model
from kstack.messages import some

#: A `Model` or a combiner.
Editable = TypeVar("Editable")


def get_param(member: Any, name: str) -> Any:
    """A parameter as `with_params` names it. None if it is unset, and ``...`` if unknown."""
    owner = member.estimator if isinstance(member, Model) else member
    while is_pipeline(owner):
        step, name = _route(owner, name)
        owner = owner.named_steps[step]
    if booster := booster_for(owner):
        return booster.value(owner, name) if name else owner
    return reduce(lambda own, part: getattr(own, part, ...), filter(None, name.split("__")), owner)


def _route(pipeline: Any, name: str) -> tuple[str, str]:
    """The step that a name is for, and the rest of the name."""
    step, _, rest = name.partition("__")
    return (step, rest) if step in pipeline.named_steps else (pipeline.steps[-1][0], name)


def with_params(member: Editable, settings: Mapping[str, Any]) -> Editable:
    """A copy with other parameters. In a pipeline, a name without a step means the last step."""
    if not settings:
        return member
    try:
        if not isinstance(member, Model):
            return type(member)(**(parameters(member) or vars(member)) | dict(settings))
        estimator = clone(member.estimator)
        _set(estimator, clone(dict(settings)))
    except (TypeError, ValueError) as error:
        raise KstackError(str(error)) from error
    return replace(member, estimator=estimator)


def _set(estimator: Any, settings: Mapping[str, Any]) -> None:
    if is_pipeline(estimator):
        by_step: dict[str, dict[str, Any]] = {}
        for name, value in settings.items():
            step, rest = _route(estimator, name)
            if rest:
                by_step.setdefault(step, {})[rest] = value
            else:
                estimator.set_params(**{step: value})
        for step, own in by_step.items():
            _set(estimator.named_steps[step], own)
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
