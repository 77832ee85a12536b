"""Pickling code by value, with some objects left out by persistent ids."""

import io
import pickle
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

UNPICKLABLE = (TypeError, AttributeError, pickle.PicklingError)
#: Some objects, such as a tensor inside a graph, refuse to be pickled in other ways.
UNCOPYABLE = (*UNPICKLABLE, ValueError, RuntimeError)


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


class Snapshot:
    """A value as it is now, with the closures and globals of any function that goes by value.

    Classes, modules, bytecode and the objects in ``shared`` are not copied.
    """

    def __init__(self, value: object, shared: Sequence[object] = ()) -> None:
        self._shared: list[object] = []

        def share(one: object) -> int | None:
            is_code = isinstance(one, type | ModuleType | CodeType)
            if not (is_code or any(one is other for other in shared)):
                return None
            self._shared.append(one)
            return len(self._shared) - 1

        self._pickled = dumps(value, share)

    def restore(self) -> Any:
        """A new copy of the value."""
        return loads(self._pickled, self._shared)
