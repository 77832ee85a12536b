"""What all the levels of one run share."""

import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kstack.engine.cache import Cache
from kstack.engine.keys import Digests
from kstack.engine.pool import Pool
from kstack.engine.progress import Progress
from kstack.engine.store import holds_a_store
from kstack.messages import KstackError
from kstack.problem.job import Fit


@dataclass(frozen=True)
class Session:
    cache: Cache | None
    pool: Pool
    progress: Progress
    #: None leaves all seeding to the user.
    seed: int | None
    #: The members to fit again whatever the cache holds.
    refresh: Collection[str] = ()
    keep_models: bool = False
    #: Fits that still have their models, by key. The cache holds none.
    kept: dict[str, Fit] = field(default_factory=dict)
    digests: Digests = field(default_factory=Digests)
    #: All that the user's code has read in this process so far, in fits that failed too.
    reads: dict[str, str] = field(default_factory=dict)
    began: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Resources:
    """What the user has given runs to work with."""

    #: The first is written to.
    caches: Sequence[Path]
    cores: int
    progress: Progress
    #: The most fits to run at once, if that is fewer than ``cores``.
    width: int | None = None

    @contextmanager
    def session(self, seed: int | None, **options: Any) -> Iterator[Session]:
        """Open the cache and the pool."""
        with (
            Cache(*self.caches) if self.caches else nullcontext() as cache,
            Pool(self.cores, self.width) as pool,
        ):
            session = Session(cache, pool, self.progress, seed, **options)
            if cache and session.refresh:
                cache.refresh(session.refresh)
            yield session


def cache_folders(cache: Any) -> list[Path]:
    """The folders in what was passed as ``cache=``, with ~ and $VARIABLE expanded."""
    folders = cache if isinstance(cache, list | tuple) else [] if cache is None else [cache]
    return [_expanded(Path(folder)).expanduser().absolute() for folder in folders]


def _expanded(folder: Path) -> Path:
    names = re.findall(r"\$\{?([A-Za-z_]\w*)", str(folder))
    if holds_a_store(folder.expanduser()):  # It really has this name.
        return folder
    if unset := [name for name in names if not os.getenv(name)]:
        raise KstackError(
            f"The cache's path {folder} names the environment variable {unset[0]}, which is not "
            "set. Set it, or give cache= (--cache) the folder's own path."
        )
    return Path(os.path.expandvars(folder))
