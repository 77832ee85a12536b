"""Sending the user's code to a worker as it is in the caller's memory.

A worker that imported it instead would run whatever the file holds now, or held when the worker
started. Either may differ from what was fingerprinted, and would be cached under the wrong key.
"""

import pickle
import sys
from typing import Any

import cloudpickle

from kstack.engine.fingerprint import Fingerprint, UnreadableError, fingerprint


class Parcel:
    """A job's recipe, which is itself in this process and a checked copy in any other."""

    def __init__(self, recipe: Any, mark: Fingerprint | None) -> None:
        self._recipe = recipe
        self._mark = mark
        self._packed: bytes | None = None
        self.own_code = mark is None or bool(mark.code)

    def pack(self) -> bool:
        """Get ready to travel, and say whether that is possible."""
        if self._mark is not None and self._packed is None:
            already = cloudpickle.list_registry_pickle_by_value()
            names = self._mark.modules - {"__main__", *already}
            modules = [sys.modules[name] for name in names if name in sys.modules]
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            try:
                self._packed = cloudpickle.dumps(self._recipe)
            except (TypeError, AttributeError, pickle.PicklingError):
                return False
            finally:
                for module in modules:
                    cloudpickle.unregister_pickle_by_value(module)
        return self._packed is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recipe": None}

    def open(self) -> Any:
        """The recipe, or None if what arrived is not the code that was sent."""
        if self._recipe is not None or self._packed is None or self._mark is None:
            return self._recipe
        try:
            recipe = pickle.loads(self._packed)
            # Some code still goes by name: an import inside a function, or an lru_cache.
            if self.own_code and fingerprint(recipe).code != self._mark.code:
                return None
        except (ImportError, AttributeError, UnreadableError):
            return None
        return recipe
