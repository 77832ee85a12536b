"""Copying a member, so that later edits to what the user passed do not reach the stack."""

import copy
from contextlib import suppress
from dataclasses import fields
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.frozen import FrozenEstimator

from kstack._pickling import UNCOPYABLE
from kstack.engine.fingerprint import UnreadableError, fingerprint
from kstack.members.introspection import clone, parameters
from kstack.members.model import Model

T = TypeVar("T")

#: The last copy of each large object, by the original's id, for as long as a member holds it.
_copies = WeakValueDictionary[int, Any]()


def copy_member(member: T) -> T:
    """A copy of a `Model` or a combiner. Members that are given one table share one copy of it."""
    duplicate = copy.copy(member)
    if not isinstance(member, Model):
        vars(duplicate).update(_copy_value(vars(member)))
        return duplicate
    for name in (field.name for field in fields(member) if field.name != "estimator"):
        vars(duplicate)[name] = _copy_value(getattr(member, name))
    # What cannot be copied is refused when the member is planned, or fails in its fit.
    with suppress(*UNCOPYABLE):
        vars(duplicate)["estimator"] = _sharing_tables(member.estimator, clone(member.estimator))
    return duplicate


def _copy_value(value: Any) -> Any:
    """A deep copy, which unlike `clone` leaves a fitted estimator fitted."""
    if type(value) in (list, tuple):
        return type(value)(map(_copy_value, value))
    if type(value) is dict:
        return {key: _copy_value(item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    with suppress(UnreadableError, *UNCOPYABLE):
        if (earlier := _copies.get(id(value))) is not None and _equal(earlier, value):
            return earlier
        duplicate = copy.deepcopy(value)
        # The copy of a fitted booster loses some of its state, and would change the fit.
        if duplicate is not value and (_is_table(value) or _equal(duplicate, value)):
            with suppress(TypeError):  # Not every type has weak references.
                _copies[id(value)] = duplicate
            return duplicate
    return value


def _sharing_tables(original: Any, duplicate: Any) -> Any:
    """The result of `clone`, with shared copies of its tables and its frozen estimators."""
    if type(original) is not type(duplicate):
        return duplicate
    if _is_table(original) or isinstance(original, FrozenEstimator):
        return _copy_value(original)
    if type(original) in (list, tuple) and len(original) == len(duplicate):
        return type(duplicate)(map(_sharing_tables, original, duplicate))
    if type(original) is dict:
        return {key: _sharing_tables(original.get(key), item) for key, item in duplicate.items()}
    if duplicate is not original and hasattr(duplicate, "__dict__"):
        state = vars(duplicate)
        for name in state.keys() & vars(original).keys() & (parameters(original) or {}).keys():
            state[name] = _sharing_tables(vars(original)[name], state[name])
    return duplicate


def _is_table(value: object) -> bool:
    return isinstance(value, pd.DataFrame | pd.Series | np.ndarray) or sparse.issparse(value)


def _equal(first: object, second: object) -> bool:
    # A fingerprint leaves out how text and dates are stored.
    layouts = [
        (type(one), str(np.ravel(getattr(one, "dtypes", ())).tolist())) for one in (first, second)
    ]
    return layouts[0] == layouts[1] and fingerprint(first) == fingerprint(second)
