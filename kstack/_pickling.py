"""Pickling code by value, with some objects left out by persistent ids."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

UNPICKLABLE = (TypeError, AttributeError, pickle.PicklingError)


def dumps(value: object, id_of: Callable[[object], int | None]) -> bytes:
    """Pickle with persistent ids."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        persistent_id = staticmethod(id_of)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(pickled: bytes, persistent: Sequence[object]) -> Any:
    """The reverse of `dumps`, given the object for each persistent id."""

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(persistent.__getitem__)

    return Unpickler(io.BytesIO(pickled)).load()
