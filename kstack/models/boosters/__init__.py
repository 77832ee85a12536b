"""One adapter for each gradient-boosting library."""

from importlib import import_module
from typing import Any

from kstack.models.boosters.base import Booster

_ADAPTERS = {"xgboost": "xgb", "lightgbm": "lgbm", "catboost": "cat"}


def booster_for(estimator: Any) -> Booster | None:
    """The adapter for an estimator from one of the three libraries, or for a subclass of one."""
    for cls in type(estimator).__mro__:
        if module := _ADAPTERS.get(cls.__module__.partition(".")[0]):
            adapter: Booster = import_module(f"{__name__}.{module}").ADAPTER
            return adapter
    return None
