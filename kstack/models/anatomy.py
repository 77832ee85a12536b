"""Copying an estimator and looking inside it, whether or not it follows scikit-learn's rules."""

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

BOOSTERS = ("xgboost", "lightgbm", "catboost")
#: Settings that live outside an estimator's parameters, and that a copy must keep.
_SETTINGS = ("_sklearn_output_config", "_metadata_request")
_SEED = re.compile("seed|random_state")


def fresh(value: Any) -> Any:
    """An unfitted copy.

    ``sklearn.clone`` would do, but it fails on CatBoost with a list parameter and silently drops
    the ``**kwargs`` of a user's class.
    """
    if type(value) in (list, tuple):
        return type(value)(fresh(item) for item in value)
    if type(value) is dict:
        return {key: fresh(item) for key, item in value.items()}
    if _clones_itself(value):
        return value.__sklearn_clone__()
    params = parameters(value)
    if params is None:
        return copy.deepcopy(value)
    params = fresh(params)
    made = type(value)(**params)
    if _inherits_get_params(value) and any(getattr(made, k) is not v for k, v in params.items()):
        # Its constructor reworks its arguments, and would now have done so twice.
        return copy.deepcopy(value)
    for name in _SETTINGS:
        if hasattr(value, name):
            setattr(made, name, copy.deepcopy(getattr(value, name)))
    return made


def parameters(value: Any) -> dict[str, Any] | None:
    """The arguments that would build ``value`` again, or None if it does not tell them all."""
    if isinstance(value, type) or not hasattr(value, "get_params"):
        return None
    if _inherits_get_params(value) and type(value).__init__ is not object.__init__:
        taken = inspect.signature(value.__init__).parameters.values()
        if any(one.kind is one.VAR_KEYWORD or not hasattr(value, one.name) for one in taken):
            return None
    return dict(value.get_params(deep=False))


def parts(value: Any) -> Iterator[Any]:
    """An estimator and every estimator or splitter inside it, less those that are frozen."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts(item)
    elif _is_part(value) and not (_clones_itself(value) and value.__sklearn_clone__() is value):
        yield value
        # A booster holds no other estimator, and takes a millisecond to list its parameters.
        params = {} if package_of(value) in BOOSTERS else parameters(value)
        yield from parts(getattr(value, "__dict__", {}) if params is None else params)


def describe(value: Any) -> Any:
    """An estimator's class and parameters as plain JSON values, less its seeds and any data."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if isinstance(value, list | tuple) and len(value) <= 100:
        return [describe(item) for item in value]
    if isinstance(value, dict):
        given = {str(name): item for name, item in value.items() if item is not None}
        return {name: describe(item) for name, item in given.items() if not _SEED.search(name)}
    if (params := parameters(value)) is not None:
        return {"class": type(value).__name__, "parameters": describe(params)}
    if _is_part(value):
        return {"class": type(value).__name__}
    return (
        str(value) if isinstance(value, float) else getattr(value, "__name__", type(value).__name__)
    )


def package_of(value: Any) -> str:
    """The top-level package that defines a value's class."""
    return type(value).__module__.partition(".")[0]


def is_pipeline(estimator: Any) -> bool:
    """Whether this is a pipeline that does no more than chain its steps."""
    return isinstance(estimator, Pipeline) and package_of(estimator) in ("sklearn", "imblearn")


def last_step(estimator: Any) -> Any:
    """The estimator that predicts, however many pipelines deep."""
    return last_step(estimator.steps[-1][1]) if is_pipeline(estimator) else estimator


def role_of(estimator: Any) -> str | None:
    """Whether it is a "classifier" or a "regressor", where the estimator says."""
    tags = _tags(estimator)
    role: str | None = (tags and tags.estimator_type) or getattr(estimator, "_estimator_type", None)
    return role


def takes_gaps(estimator: Any) -> bool:
    """Whether the estimator says that it accepts NaN."""
    tags = _tags(estimator)
    return bool(tags and tags.input_tags.allow_nan)


def _tags(estimator: Any) -> Any:
    try:
        return get_tags(estimator) if hasattr(estimator, "__sklearn_tags__") else None
    except AttributeError:  # A mixin without BaseEstimator, or a wrapper around a plain object.
        return None


def _is_part(value: Any) -> bool:
    return not isinstance(value, type) and (hasattr(value, "fit") or hasattr(value, "get_n_splits"))


def _inherits_get_params(value: Any) -> bool:
    return getattr(type(value), "get_params", None) is BaseEstimator.get_params


def _clones_itself(value: Any) -> bool:
    method = getattr(type(value), "__sklearn_clone__", None)
    return method is not None and method is not BaseEstimator.__sklearn_clone__
