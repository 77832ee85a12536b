"""Sending the user's code to a worker as it is in the caller's memory, and models back.

A worker that imported it instead would run whatever the file holds now, or held when the worker
started. Either may differ from what was fingerprinted, and would be cached under the wrong key.
"""

import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType
from typing import Any

import cloudpickle

from kstack.engine.fingerprint import Fingerprint, UnreadableError, fingerprint
from kstack.engine.origins import version_of
from kstack.engine.reads import named_files
from kstack.messages import KstackError

UNPICKLABLE = (TypeError, AttributeError, pickle.PicklingError)


class Parcel:
    """A job's recipe, which is itself in this process and a checked copy in any other."""

    def __init__(self, recipe: Any, mark: Fingerprint | None) -> None:
        self._recipe = recipe
        self.mark = mark and replace(mark, memoized=())
        #: The functions under `functools.lru_cache`, as the process that runs them has them.
        self.memoized = mark.memoized if mark else ()
        self._packed: bytes | None = None
        #: The classes and functions in the recipe, in the same order in both processes.
        self._code: list[Any] = []
        self.files = named_files(recipe)
        self.own_code = mark is None or bool(mark.code)
        #: Whether a fit may draw from global generators, as torch's layers and loaders all do.
        self.draws_globally = mark is None or self.own_code or "torch" in mark.libraries

    def pack(self) -> bool:
        """Get ready to travel, and say whether that is possible."""
        if self.mark is not None and self._packed is None:
            found: dict[int, Any] = {}

            def note(value: Any) -> None:
                if isinstance(value, type | FunctionType):
                    found[id(value)] = value

            try:
                with by_value(self.mark.modules):
                    dumps(self._recipe, note)
                    self._code = [c for c in found.values() if c.__module__ in self.mark.modules]
                    self._packed = cloudpickle.dumps((self._recipe, self._code))
            except UNPICKLABLE:
                return False
        return self._packed is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recipe": None, "_code": [], "memoized": ()}

    def open(self) -> Any:
        """The recipe, or None if what arrived is not the code that was sent."""
        if self._recipe is not None or self._packed is None or self.mark is None:
            return self._recipe
        try:
            recipe, self._code = pickle.loads(self._packed)
            if self.own_code:
                # Some code still goes by name: an import inside a function, or an lru_cache.
                arrived = fingerprint(recipe)
                if arrived.code != self.mark.code:
                    return None
                self.memoized = arrived.memoized
        except (ImportError, AttributeError, UnreadableError):
            return None
        for name, version in self.mark.libraries.items():
            if name in sys.modules and version_of(name) != version:
                raise KstackError(
                    f"The worker has {name} {version_of(name)}, and this process has {version}. "
                    "Install the same version in both, and restart them."
                )
        return recipe

    def has_changed(self) -> bool:
        """Whether fits in this process have changed something in it, such as a global."""
        try:
            return fingerprint(self._recipe) != self.mark
        except UnreadableError:
            return True

    def wrap(self, model: Any) -> bytes:
        """A fitted model for the way back. Its code stays behind: the caller has the original."""
        numbers = {id(code): number for number, code in enumerate(self._code)}
        return dumps(model, lambda value: numbers.get(id(value)))

    def unwrap(self, wrapped: bytes) -> Any:
        return loads(wrapped, self._code)


@contextmanager
def by_value(names: Iterable[str]) -> Iterator[None]:
    """Have cloudpickle take the code of these modules along, and not only its name."""
    wanted = set(names) - {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules[name] for name in wanted if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def dumps(value: Any, number_of: Callable[[Any], int | None]) -> bytes:
    """Pickle a value, less the parts of it that have a number."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        persistent_id = staticmethod(number_of)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(pickled: bytes, parts: Sequence[Any]) -> Any:
    """The reverse of `dumps`, given the parts by number."""

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(parts.__getitem__)

    return Unpickler(io.BytesIO(pickled)).load()
