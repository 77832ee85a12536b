"""Reading and changing a member's parameters by name, whatever its library calls them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from kstack.messages import KstackError
from kstack.models.anatomy import fresh, is_pipeline, last_step
from kstack.models.boosters import booster_for
from kstack.models.model import Model

#: A `Model`, or a combiner, whose attributes are its constructor's arguments.
Editable = TypeVar("Editable")


def current_value(member: Any, name: str) -> Any:
    """A parameter of a member's last step, or of a combiner; None if it is unset or unknown."""
    last = last_step(member.estimator) if isinstance(member, Model) else member
    if booster := booster_for(last):
        return booster.setting(last, booster.names_for(name))[1]
    return getattr(last, name, None)


def edited(member: Editable, settings: Mapping[str, Any]) -> Editable:
    """A copy with other parameters. In a pipeline, a name without a step means the last step."""
    if not settings:
        return member
    try:
        if not isinstance(member, Model):
            return type(member)(**vars(member) | dict(settings))
        estimator = fresh(member.estimator)
        for name, value in settings.items():
            _set(estimator, name, fresh(value))
    except (TypeError, ValueError) as error:
        raise KstackError(str(error)) from error
    return replace(member, estimator=estimator)


def _set(estimator: Any, name: str, value: Any) -> None:
    if is_pipeline(estimator):
        step, _, rest = name.partition("__")
        if step not in estimator.named_steps and not rest:
            return _set(estimator.steps[-1][1], name, value)
        if step in estimator.named_steps and rest:
            return _set(estimator.named_steps[step], rest, value)
    if booster := booster_for(estimator):
        booster.clear(estimator, set(booster.names_for(name)) - {name})
    if hasattr(estimator, "set_params"):
        estimator.set_params(**{name: value})
    elif hasattr(estimator, name):
        setattr(estimator, name, value)
    else:
        raise KstackError(f"{type(estimator).__name__} has no attribute {name!r} to set.")
    return None
