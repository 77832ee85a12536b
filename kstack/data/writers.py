"""Writing files atomically, so that a failed or killed write leaves the old file as it was."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kstack._typing import FilePath
from kstack.exceptions import KstackError

#: The prefix of the temporary folder that holds a file while it is being written.
DRAFTS = ".writing-"


@contextmanager
def written_atomically(path: FilePath) -> Iterator[Path]:
    """Yield a path to write to, which replaces ``path`` only once it is whole."""
    with _draft_of(path) as draft:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(Path(path).expanduser())


def check_writable(path: FilePath) -> None:
    """Fail now if a file could not be written at ``path`` later."""
    with _draft_of(path) as draft:
        draft.touch()


@contextmanager
def _draft_of(path: FilePath) -> Iterator[Path]:
    final = Path(path).expanduser()
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=final.parent, prefix=DRAFTS) as folder:
            yield Path(folder, final.name)
    except OSError as error:
        raise KstackError(
            f"Cannot write {path}: {error.strerror or error}. Free the space or pick another path."
        ) from error
