"""A lock for settings that a library keeps once for the whole process."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from threading import Condition


class SharedLock:
    """Any number of threads may hold it at once, as long as they all give the same key."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._key: Hashable = None
        self._holders = 0

    @contextmanager
    def hold(self, key: Hashable) -> Iterator[None]:
        """Wait until no thread holds the lock under another key, and hold it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._holders or self._key == key)
            self._key = key
            self._holders += 1
        try:
            yield
        finally:
            with self._changed:
                self._holders -= 1
                self._changed.notify_all()
